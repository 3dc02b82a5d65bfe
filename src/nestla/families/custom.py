"""A family made from a user's own log density."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

import nestla.numerics.calculus.rules  # noqa: F401  (lets a Jet pass through the functions that users call)
from nestla.arguments import check_name, check_number
from nestla.data.column import Column
from nestla.data.source import Source
from nestla.errors import DataContractError, ModelValidationError, plural, suggestion
from nestla.families.base import (
    AMOUNTS,
    COUNTS,
    POSITIVE,
    PROPORTIONS,
    REALS,
    AuxiliaryParameter,
    Family,
    Moments,
    Observations,
    Support,
)
from nestla.families.links import LINKS
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, NotDifferentiable, Value
from nestla.parameters.declared import ESTIMATE, Code, Hyperparameter, Setting
from nestla.parameters.scales import Interval, LogVariance

_SUPPORTS = {"real": REALS, "positive": POSITIVE, "nonnegative": AMOUNTS, "counts": COUNTS, "proportions": PROPORTIONS}
# The mean's range under each link. The other links give probabilities.
_RANGES = {"identity": (-np.inf, np.inf), **dict.fromkeys(("log", "inverse", "inverse-squared"), (0, np.inf))}


@dataclass(frozen=True)
class CustomFamily(Family):
    """A family whose log density is `logpdf(y, eta, *parameters)`, written with NumPy and SciPy ufuncs.

    The arguments broadcast against each other. `y` is a plain array, to which anything may be done. `eta` and the
    parameters carry derivatives, through arithmetic, comparisons and these functions:

    - From `numpy`: `exp`, `expm1`, `log`, `log1p`, `log2`, `log10`, `logaddexp`, `sqrt`, `square`, `power`,
      `reciprocal`, `hypot`, `abs`, `sign`, `maximum`, `minimum`, `clip`, `where`, `sin`, `cos`, `arctan`, `sinh`,
      `cosh`, `tanh` and `arcsinh`.
    - From `scipy.special`: `gamma`, `gammaln`, `loggamma`, `digamma`, `betaln`, `expit`, `log_expit`, `logit`, `ndtr`,
      `log_ndtr`, `erf`, `erfc`, `xlogy`, `xlog1py` and `i0e`.

    Weights multiply the log density, and the deviance is -2 times the log-likelihood. Under integration a positive
    parameter has the vague log-normal prior of other dispersions, and one with a range is uniform in it.

    Args:
        name: What summaries and errors call it.
        logpdf: Each row's log density or log probability.
        link: Its inverse takes η to what predictions report as `mean`.
        responses: "real", "positive", "nonnegative", "counts" or "proportions".
        estimate: Each further parameter's name, in order, with a starting value or a `Hyperparameter`. `priors=` gives
            a plain one a prior or fixes it.
        ranges: The two ends of the range of any parameter that is not simply positive. A `noise_formula` describes the
            log of the first that has none.
        sampler: `sampler(rng, eta, *parameters)` draws a response for each η, for `simulate`.
        distribution: `distribution(y, eta, *parameters)` is P(Y ≤ y), for `predict(observation=True)`.
    """

    name: str
    logpdf: Callable[..., Any]
    link: str = field(default="identity", kw_only=True)
    responses: str = field(default="real", kw_only=True)
    estimate: Mapping[str, float | Hyperparameter] = field(default_factory=dict, kw_only=True)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, kw_only=True)
    sampler: Callable[..., Any] | None = field(default=None, kw_only=True)
    distribution: Callable[..., Any] | None = field(default=None, kw_only=True)

    is_concave = False

    def __post_init__(self) -> None:
        check_name(self.name, "A family's name")
        for what, given, known in (("link", self.link, LINKS), ("kind of responses", self.responses, _SUPPORTS)):
            if not (isinstance(given, str) and given in known):
                raise ModelValidationError(f"Unknown {what} {given!r}. {suggestion(given, known)}")
        for argument in ("logpdf", "sampler", "distribution"):
            if not isinstance(function := getattr(self, argument), Code) and (
                function is not None or argument == "logpdf"
            ):
                object.__setattr__(self, argument, Code(function or (), f"{argument} of the {self.name} family"))  # type: ignore[arg-type]
        if not isinstance(self.estimate, Mapping) or {"eta", "mean"} & self.estimate.keys():
            raise ModelValidationError("estimate must map names other than 'eta' and 'mean' to starting values.")
        if not isinstance(self.ranges, Mapping):
            raise ModelValidationError(f"ranges must map names in estimate to (low, high), not {self.ranges!r}.")
        for name, ends in self.ranges.items():
            if name not in self.estimate or np.array(ends, dtype=object).shape != (2,):
                raise ModelValidationError(f"ranges must map names in estimate to (low, high), not {name!r} to {ends}.")
            check_number(ends[1], f"The upper end of '{name}'", check_number(ends[0], f"The lower end of '{name}'"))
        for name, start in zip(self.estimate, self._starts, strict=True):
            check_name(name, "A parameter's name")
            check_number(start, f"The starting value of '{name}'", *self.ranges.get(name, (0, np.inf)))

    @property
    def key(self) -> str:  # type: ignore[override]
        return self.name

    @property
    def label(self) -> str:
        return self.name

    @property
    def links(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.link,)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return _SUPPORTS[self.responses]

    @property
    def means(self) -> tuple[float, float]:  # type: ignore[override]
        return _RANGES.get(self.link, (0, 1))

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the estimated parameters. A `noise_formula` applies to the first that has no stated range."""
        return tuple(
            AuxiliaryParameter(name, Interval(*self.ranges[name]), "it is at its lower end", "formulas", "logit")
            if name in self.ranges
            else AuxiliaryParameter(name, LogVariance(1), "it tends to zero or to infinity")
            for name in self.estimate
        )

    @property
    def _starts(self) -> tuple[float, ...]:
        return tuple(given.initial if isinstance(given, Hyperparameter) else given for given in self.estimate.values())

    def setting(self, name: str) -> Setting:
        given = self.estimate[name]
        return given if isinstance(given, Hyperparameter) else ESTIMATE

    def estimating(self, names: object = None) -> Self:
        return self

    def with_link(self, link: str) -> Self:
        if link != self.link:
            raise ModelValidationError(f"The {self.name} family is written for the {self.link} link, not {link!r}.")
        return self

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        observed.gather(lambda part: self._check_density(evaluate(response, part)), lambda *_: None)
        return self

    def _check_density(self, response: Column) -> None:
        """Evaluate the density at the start, so that a mistake in it is not reported as a failure to converge."""
        rows = Observations(response.numbers())
        if self.support.holds(rows).all():
            starts = (self.link_function.eta(self.initial_mean(rows)), *self._starts)
            density = self.log_density(rows, *(Jet.variable(start, k, 2) for k, start in enumerate(starts)))
            if not isinstance(density, Jet) or np.shape(density.value) != rows.y.shape or (0,) not in density.partials:
                raise ModelValidationError(f"The {self.name} family needs a logpdf for each row that depends on eta.")
            if (bad := ~np.isfinite(sum(density.partials.values(), density.value))).any():
                raise DataContractError(
                    f"The logpdf of the {self.name} family, or a derivative of it, is not finite at the start for "
                    f"{plural(int(bad.sum()), 'value')} of '{response.name}' (first: {rows.y[bad][0]:g}). "
                    "Check the responses, the link and the starting values."
                )

    def log_density(self, rows: Observations, eta: Value, *parameters: Value) -> Value:
        try:
            return self.logpdf(rows.y, eta, *parameters)
        except NotDifferentiable as error:
            raise ModelValidationError(
                f"The logpdf of the {self.name} family cannot be differentiated: {error} Write it with arithmetic, "
                "np.where and ufuncs such as np.log and scipy.special.gammaln, without math or scipy.stats."
            ) from error

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, *parameters: Value) -> Value:
        if self.sampler is None:
            raise ModelValidationError(f"To simulate responses, give the {self.name} family a sampler=.")
        if np.shape(drawn := self.sampler(rng, eta, *parameters)) != eta.shape:
            raise ModelValidationError(f"The sampler of the {self.name} family must return the shape of eta.")
        return drawn

    def cdf(self, rows: Observations, eta: Floats, *parameters: Value) -> Value:
        if self.distribution is None:
            raise ModelValidationError(f"For observation=True, give the {self.name} family a distribution=.")
        return self.distribution(rows.y, eta, *parameters)

    def initial_mean(self, rows: Observations) -> Floats:
        if self.link == "identity" and self.responses == "real":
            return rows.y
        low, high = (0.0, 1.0) if self.means == (0, 1) else (0.0, np.inf)
        inside = rows.y.clip(low, high)
        return np.asarray(0.9 * inside + 0.1 * (0.5 if high == 1 else np.median(inside) or inside.mean() or 1))

    def perfect_mean(self, rows: Observations) -> Floats:
        return rows.y.clip(self.means[0] + 1e-300, self.means[1] - 1e-15)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(map(float, self._starts))

    def deviance(self, rows: Observations, eta: Floats, *parameters: Value) -> Value:
        """Return -2 times the log density, since the saturated model is not known."""
        return -2 * self.log_density(rows, eta, *parameters)
