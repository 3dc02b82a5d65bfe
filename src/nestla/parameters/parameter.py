"""A hyperparameter bound to its slot: what the engines need to know about it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nestla.arguments import check_number
from nestla.errors import CompilationError, ModelValidationError, suggestion
from nestla.parameters.declared import Estimate, Hyperparameter, Setting
from nestla.parameters.matrix import CovarianceEntry
from nestla.parameters.scales import PRECISION, LogVariance, Scale
from nestla.priors import PCPrecision, Prior

# A declared start is moved to within this of the typical θ. Further out the evidence is flat to
# rounding, and would not say which way to go.
_FARTHEST_START = 12.0


@dataclass(frozen=True)
class Parameter:
    """`start` and the limits are working values. A fixed parameter stays at its start."""

    name: str
    scale: Scale
    start: float
    limits: tuple[float, float]
    is_free: bool = True
    given_limits: tuple[float, ...] = ()
    prior: Prior | None = None
    prior_scale: Scale | None = None
    matrix: CovarianceEntry | None = None  # if θ is an entry of one, in place of the scale's θ
    undersmoothed: float | None = None  # a second start, for a term whose evidence may have a second peak
    is_range: bool = False  # of a field, which is rougher for a lower one
    lifts_intercepts: bool = False  # whether other variances must start as high, for that peak to be found
    is_marginal: bool = False  # the variance of a series, whose autocorrelation is the next parameter
    is_autocorrelation: bool = False
    marginal_share: float | None = None  # of a term's variance: the typical variance of its values, over exp(θ)
    default_prior: Prior | None = None  # for integration alone, in place of the usual one
    uniform_over: tuple[float, float] | None = None  # the range of a declared parameter, when it is integrated over
    is_linear: bool = False  # whether it is uniform there on its own scale, and not on the log scale

    @property
    def is_precision(self) -> bool:
        return self.scale == PRECISION

    def within(self, low: float = -np.inf, high: float = np.inf) -> "Parameter":
        """The same parameter with a narrower range, unless the user has settled that."""
        if self.given_limits or not self.is_free:
            return self
        low, high = max(self.limits[0], low), min(self.limits[1], high)
        return replace(self, start=min(max(self.start, low), high), limits=(low, high))

    def log_prior(self, theta: float) -> float:
        assert self.prior is not None
        return float(self.prior.logpdf(float((self.prior_scale or self.scale).natural(theta))))


class Settings:
    """Binds each slot to what the user declared in it, or gave for its name in `priors`."""

    def __init__(self, priors: Mapping[str, object], is_integrated: bool = False) -> None:
        self.is_integrated = is_integrated
        self._priors = {squeezed(name): prior for name, prior in priors.items()}
        self._unclaimed = {squeezed(name): name for name in priors}
        self._known: list[str] = []
        self.cautions: list[str] = []  # warnings, held back until it is known which stage of a fit is kept

    def mentions(self, name: str) -> bool:
        return squeezed(name) in self._priors

    def claim(self, name: str) -> object:
        """What was given for a coefficient or hyperparameter, or None."""
        self._known.append(name)
        self._unclaimed.pop(squeezed(name), None)
        return self._priors.get(squeezed(name))

    def require_all_claimed(self) -> None:
        for name in self._unclaimed.values():
            raise ModelValidationError(
                f"priors names '{name}', which is no fixed effect or hyperparameter of this model. "
                + suggestion(name, self._known)
            )

    def bind(self, setting: Setting, name: str, scale: Scale, typical: float) -> Parameter:
        """`name` is the slot's default name, and `typical` a working value that suits the data."""
        default = Parameter(name, scale, typical, scale.limits(typical))
        given = self.claim(name) if isinstance(setting, Estimate) else setting
        if given is None:
            return default
        if isinstance(given, Hyperparameter):
            return _declared(given, default)
        if isinstance(given, PCPrecision) and isinstance(scale, LogVariance) and scale.power == 2:
            return replace(default, prior=given, prior_scale=replace(PRECISION, unit=scale.unit**-2))
        if isinstance(given, Prior):
            return replace(default, prior=given)
        return replace(default, start=_working(given, name, scale), is_free=False)


def _declared(given: Hyperparameter, default: Parameter) -> Parameter:
    scale, name = default.scale, given.name
    if given.transform not in scale.transforms:
        raise CompilationError(
            f"'{name}' has transform='{given.transform}', but its slot needs '{scale.transforms[0]}'."
        )
    lower, upper = given.lower, given.upper
    if given.transform == "identity" and (given.initial - 10 if lower is None else lower) <= 0:
        raise CompilationError(f"'{name}' must stay positive, so transform='identity' needs a positive lower bound.")
    if given.transform == "logit":  # the ends of the interval itself are no bounds
        lower, upper = (None if bound in (scale.low, scale.high) else bound for bound in (lower, upper))
    start = _working(given.initial, name, scale)
    bounds = [_working(bound, name, scale) for bound in (lower, upper) if bound is not None]
    low = next((bound for bound in bounds if bound < start), min(default.limits[0], start))
    high = next((bound for bound in bounds if bound > start), max(default.limits[1], start))
    start = np.clip(np.clip(start, default.start - _FARTHEST_START, default.start + _FARTHEST_START), low, high)
    return Parameter(
        name,
        scale,
        float(start),
        (low, high),
        given_limits=tuple(bounds),
        prior=given.prior,
        uniform_over=None if given.transform == "logit" else _declared_range(given, scale),
        is_linear=given.transform == "identity",
    )


def _declared_range(given: Hyperparameter, scale: Scale) -> tuple[float, float]:
    value = given.initial
    ends = (value - 10, value + 10) if given.transform == "identity" else (value * 1e-3, value * 1e3)
    low, high = sorted(map(scale.working, (given.lower or ends[0], given.upper or ends[1])))
    return low, high


def _working(value: object, name: str, scale: Scale) -> float:
    try:
        return scale.working(check_number(value, f"The value of '{name}'", scale.low, scale.high))
    except (TypeError, ValueError) as error:
        raise CompilationError(str(error)) from None


def squeezed(name: object) -> str:
    """Names are matched whatever their spacing: `sd(1 | g)` is `sd(1|g)`."""
    return "".join(str(name).split())
