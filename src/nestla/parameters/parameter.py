"""Hyperparameters as the engines see them, each with its scale, start, bounds and prior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nestla.arguments import check_number
from nestla.errors import CompilationError, ModelValidationError, suggestion
from nestla.parameters.declared import Estimate, Hyperparameter, Setting
from nestla.parameters.matrix import CovarianceEntry
from nestla.parameters.scales import PRECISION, STANDARD_DEVIATION, LogVariance, Scale
from nestla.priors import LKJ, HalfNormal, HalfStudentT, Horseshoe, PCPrecision, PCRange, Prior

# A declared start is moved to within this distance of the typical θ. Further out, the log marginal likelihood is flat
# to rounding, so the optimiser could not leave the start.
_FARTHEST_START = 12.0


@dataclass(frozen=True)
class Parameter:
    """One hyperparameter. `start` and the limits are working values, and a fixed parameter stays at its start."""

    name: str
    scale: Scale
    start: float
    limits: tuple[float, float]
    is_free: bool = True
    given_limits: tuple[float, ...] = ()
    prior: Prior | None = None
    prior_scale: Scale | None = None
    matrix: CovarianceEntry | None = None  # set if θ is an entry of a covariance matrix; `scale` then does not apply
    undersmoothed: float | None = None  # a restart, for a term whose marginal likelihood may be bimodal
    is_range: bool = False  # whether it is the range of a spatial field
    lifts_intercepts: bool = False  # whether that restart must raise the other variances as well
    is_marginal: bool = False  # whether it is the variance of a series; the next is then its autocorrelation
    is_autocorrelation: bool = False
    marginal_share: float | None = None  # the typical marginal variance of the term's values, divided by exp(θ)
    default_prior: Prior | None = None  # replaces the usual default prior under integration
    uniform_over: tuple[float, float] | None = None  # the support of a declared parameter's flat prior
    is_linear: bool = False  # whether that prior is flat on the parameter's own scale rather than the log scale
    typical: float | None = None  # a θ that suits the data, where `start` is the user's and so may be far from it
    is_borrowed: bool = False  # whether a submodel only reads it, and another term reports it

    @property
    def is_precision(self) -> bool:
        return isinstance(self.scale, LogVariance) and self.scale.power == PRECISION.power

    @property
    def is_free_variance(self) -> bool:
        """Return whether it is the log variance of a term, and is estimated."""
        return bool(self.is_free and self.marginal_share and not self.matrix)

    def within(self, low: float = -np.inf, high: float = np.inf) -> "Parameter":
        """Return a copy with narrower limits, unless the user has fixed or bounded the parameter."""
        if self.given_limits or not self.is_free:
            return self
        low, high = max(self.limits[0], low), min(self.limits[1], high)
        return replace(self, start=min(max(self.start, low), high), limits=(low, high))

    def log_prior(self, theta: float) -> float:
        """Return the log prior density at θ. It is a density on the prior's own scale, with no Jacobian."""
        assert self.prior is not None
        return float(self.prior.logpdf(float((self.prior_scale or self.scale).natural(theta))))


def borrowed(parameters: Sequence[Parameter], prefix: str = "") -> list[Parameter]:
    """Return another block's hyperparameters for a block that reads them. Any matrix among them becomes a new one."""
    matrices = {own.matrix: own.matrix and replace(own.matrix) for own in parameters}
    return [replace(own, name=prefix + own.name, matrix=matrices[own.matrix], is_borrowed=True) for own in parameters]


class Settings:
    """Matches each hyperparameter with what the user declared for it, or gave under its name in `priors`."""

    def __init__(self, priors: Mapping[str, object], is_integrated: bool = False) -> None:
        self.is_integrated = is_integrated
        self._priors = {squeezed(name): prior for name, prior in priors.items()}
        self._unclaimed = {squeezed(name): name for name in priors}
        self.known: list[str] = []
        self.warnings: list[str] = []  # these are held back until it is known which stage of a fit is kept

    def mentions(self, name: str) -> bool:
        return squeezed(name) in self._priors

    def claim(self, name: str) -> object:
        """Return what `priors` gives for a coefficient or hyperparameter, or None, and mark the name as used."""
        self.known.append(name)
        self._unclaimed.pop(squeezed(name), None)
        return self._priors.get(squeezed(name))

    def require_all_claimed(self) -> None:
        for name in self._unclaimed.values():
            raise ModelValidationError(
                f"priors names '{name}', which is no fixed effect or hyperparameter of this model. "
                + suggestion(name, self.known)
            )

    def bind(self, setting: Setting, name: str, scale: Scale, typical: float, is_auxiliary: bool = False) -> Parameter:
        """Return the parameter for a setting. `name` is its default name, and `typical` a θ that suits the data.

        A parameter that `is_auxiliary` belongs to the family, so it is no precision even if it has that scale.
        """
        parameter = self._bound(setting, Parameter(name, scale, typical, scale.limits(typical)))
        _require_suitable(parameter)
        if isinstance(parameter.prior, HalfNormal | HalfStudentT) and parameter.is_precision and not is_auxiliary:
            return replace(parameter, prior_scale=replace(STANDARD_DEVIATION, unit=float(scale.natural(0.0)) ** -0.5))
        return parameter

    def _bound(self, setting: Setting, default: Parameter) -> Parameter:
        name, scale, typical = default.name, default.scale, default.start
        given = self.claim(name) if isinstance(setting, Estimate) else setting
        if given is None:
            return default
        if isinstance(given, Hyperparameter):
            return _declared(given, default)
        if isinstance(given, PCPrecision) and isinstance(scale, LogVariance) and scale.power == 2:
            return replace(default, prior=given, prior_scale=replace(PRECISION, unit=scale.unit**-2))
        if isinstance(given, Horseshoe):
            raise ModelValidationError(f"{given!r} is a prior of coefficients, and '{name}' is a hyperparameter.")
        if isinstance(given, Prior):
            return replace(default, prior=given)
        return replace(default, start=_working(given, name, scale), is_free=False, typical=typical)


def _require_suitable(parameter: Parameter) -> None:
    """Refuse a prior that is meant for values which the parameter does not have."""
    prior, name, scale = parameter.prior, parameter.name, parameter.scale
    if isinstance(prior, LKJ) and not -1 <= scale.low < 0 < scale.high <= 1:
        raise ModelValidationError(f"{prior!r} is a prior of correlations, and '{name}' is not one.")
    if isinstance(prior, HalfNormal | HalfStudentT | PCPrecision | PCRange) and scale.low < 0:
        raise ModelValidationError(f"{prior!r} is a prior of positive values, and '{name}' can be negative.")
    if isinstance(prior, PCPrecision | PCRange) and scale.high <= 1:
        raise ModelValidationError(f"{prior!r} is a prior of any positive value, and '{name}' cannot exceed 1.")


def _declared(given: Hyperparameter, default: Parameter) -> Parameter:
    """Return the parameter that a `Hyperparameter` declares, with its start and bounds as working values."""
    scale, name = default.scale, given.name
    if given.transform not in scale.transforms:
        raise CompilationError(
            f"'{name}' has transform='{given.transform}', but its slot needs '{scale.transforms[0]}'."
        )
    lower, upper = given.lower, given.upper
    if given.transform == "identity" and not scale.low and (given.initial - 10 if lower is None else lower) <= 0:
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
        typical=default.start,
    )


def _declared_range(given: Hyperparameter, scale: Scale) -> tuple[float, float]:
    """Return the working bounds of a flat prior. A missing bound is set relative to the initial value."""
    value = given.initial
    ends = (value - 10, value + 10) if given.transform == "identity" else (value * 1e-3, value * 1e3)
    bounds = (end if bound is None else bound for bound, end in zip((given.lower, given.upper), ends, strict=True))
    low, high = sorted(map(scale.working, bounds))
    return low, high


def _working(value: object, name: str, scale: Scale) -> float:
    try:
        return scale.working(check_number(value, f"The value of '{name}'", scale.low, scale.high))
    except (TypeError, ValueError) as error:
        raise CompilationError(str(error)) from None


def checked_priors(priors: object) -> dict[str, object]:
    """Return a copy of what a user gave as `priors`, which must be a mapping or None."""
    if not isinstance(priors, Mapping | None):
        raise ModelValidationError("priors must map names to priors, as in {'x': GaussianPrior(0, 1)}.")
    return dict(priors or {})


def squeezed(name: object) -> str:
    """Return a name without its spaces, so that `sd(1 | g)` matches `sd(1|g)`."""
    return "".join(str(name).split())
