"""Transformation models, in which a monotone spline M of the response has a known distribution.

See Hothorn, Möst and Bühlmann (2018), "Most likely transformations".
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nestla.families.base import REALS, AuxiliaryParameter, Family, Observations
from nestla.families.curves import CurveFamily, Survival
from nestla.families.indexed import SCALE, SCORE, SLOPE, conditional_on_score
from nestla.families.late_entry import SinceEntry
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, finite_exp, log_normal_cdf, softplus

BASELINE, _RATE, _AT_ENTRY, _AT_EARLIEST = (
    AuxiliaryParameter(name, None, "the responses do not bound it", None, "identity")
    for name in ("baseline", "baseline's slope", "baseline at entry", "baseline at the interval's start")
)
# A row can gain a quarter over this from a negative hazard. A higher value leaves less, and makes a sharper bend.
_STIFFNESS = 10.0


def _normal(v: Value, event: Value, exposure: Value) -> Value:
    censored = exposure - event
    density = (np.square(v) * -0.5 - LOG_ROOT_TWO_PI) * event if np.any(event) else 0.0
    return log_normal_cdf(-v) * censored + density if np.any(censored) or not np.any(event) else density


# Each link names a distribution of the error v. Its function returns `event` times the log hazard at v, plus `exposure`
# times the log survivor function.
LAWS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "cloglog": lambda v, event, exposure: v * event - finite_exp(v) * exposure,
    "logit": lambda v, event, exposure: v * event - softplus(v) * (event + exposure),
    "probit": _normal,
}


@dataclass(frozen=True)
class Transformation(CurveFamily):
    """The error v = stretch · M(u) + shift has a known distribution. Covariates set the stretch and the shift."""

    links: ClassVar[tuple[str, ...]] = tuple(LAWS)

    @abstractmethod
    def error(self, baseline: Value, eta: Value, *further: Value) -> tuple[Value, Value]:
        """Return v and the log of the stretch, given `baseline` = M(u)."""

    @property
    def further(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the auxiliary parameters that depend on covariates."""
        return ()

    @property
    def of_spline(self) -> tuple[AuxiliaryParameter, ...]:
        return BASELINE, _RATE

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return *self.of_spline, *self.further

    @property
    def is_jointly_concave(self) -> bool:  # type: ignore[override]
        return self.is_concave and not self.further

    def standardised(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.error(auxiliaries[0], eta, *auxiliaries[len(self.of_spline) :])[0]

    def log_likelihood(self, u: Floats, event: Value, exposure: Value, eta: Value, /, *auxiliaries: Value) -> Value:
        v, log_stretch = self.error(auxiliaries[0], eta, *auxiliaries[len(self.of_spline) :])
        density = LAWS[self.link](v, event, exposure)
        return (
            density + np.log(auxiliaries[1] * event + (1 - event)) + log_stretch * event if np.any(event) else density
        )


@dataclass(frozen=True)
class RoystonParmar(Transformation, Survival):
    """The log cumulative hazard is M(log t) + η (Royston and Parmar 2002)."""

    entry: Node | None = None
    link: str = field(default="cloglog", kw_only=True)

    key = "transformation"
    label = "Royston-Parmar"
    predictor_scale = "log hazard"

    @property
    def of_spline(self) -> tuple[AuxiliaryParameter, ...]:
        return BASELINE, _RATE, *(_AT_ENTRY,) * (self.entry is not None), *(_AT_EARLIEST,) * self.gives_probabilities

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        density = super().log_density(rows, eta, *auxiliaries)
        if self.entry is None:
            return density
        # With `tv()` the spline can fall between entry and exit, and survival above 1 would gain without limit.
        falls = (value_of(auxiliaries[2]) > value_of(auxiliaries[0])) & (np.asarray(rows.entry) > 0)
        if not falls.any():
            return density
        gain = where(falls, Survival.log_density(self, rows._replace(event=0.0), eta, *auxiliaries), 0.0)
        return density - np.square(gain) * _STIFFNESS

    def near(self, eta: Value, /, *auxiliaries: Value) -> Family:
        if self.entry is None:
            return self
        from_zero = RoystonParmar(self.event, grid=self.grid, background_hazard=self.background_hazard)
        return SinceEntry(self, from_zero, (eta, *auxiliaries), link=self.link)

    def at_entry(self, *auxiliaries: Value) -> tuple[Value, ...]:
        return auxiliaries[2], *auxiliaries[1:]

    def at_earliest(self, *auxiliaries: Value) -> tuple[Value, ...]:
        return auxiliaries[len(self.of_spline) - 1], *auxiliaries[1:]

    def error(self, baseline: Value, eta: Value, *further: Value) -> tuple[Value, Value]:
        return baseline + eta, 0.0


@dataclass(frozen=True)
class LocationScale(Transformation):
    """The error is v = (M(u) - η)/σ. The slope of M sets the overall scale, so log σ has no intercept."""

    has_scale: bool = field(default=False, kw_only=True)

    default_sampler = "laplace"
    predictor_scale = "location"

    @property
    def further(self) -> tuple[AuxiliaryParameter, ...]:
        return (SCALE,) * self.has_scale

    def error(self, baseline: Value, eta: Value, *scale: Value) -> tuple[Value, Value]:
        return ((baseline - eta) / scale[0], -np.log(scale[0])) if scale else (baseline - eta, 0.0)


@dataclass(frozen=True)
class SurvivalLocationScale(LocationScale, RoystonParmar):
    """A location-scale model for a transformed log time. A positive coefficient lengthens survival."""

    key = "location-scale"
    label = "Survival Location-Scale"
    model_class = "survival location-scale"

    @property
    def title(self) -> str:
        return f"{self.label} {self.link.capitalize()}"


@dataclass(frozen=True)
class SurvivalMarginalSlope(RoystonParmar):
    """Averaged over a standard normal score, survival is Φ(-M(log t) - η), whatever the score's slope."""

    frailty_sd: float = 0.0
    link: str = field(default="probit", kw_only=True)

    key = "marginal-slope"
    label = "Survival Marginal-Slope"
    model_class = "survival marginal-slope"
    predictor_scale = "probit of failure"
    further = (SLOPE, SCORE)

    def error(self, baseline: Value, eta: Value, *further: Value) -> tuple[Value, Value]:
        return conditional_on_score(baseline + eta, further[0], further[1], self.frailty_sd)


@dataclass(frozen=True)
class TransformationNormal(LocationScale):
    """A response of any shape, for which (M(y) - η)/σ is standard normal."""

    link: str = field(default="probit", kw_only=True)

    key = model_class = "transformation-normal"
    label = title = "Transformation-Normal"
    support = REALS

    @property
    def clock_unit(self) -> float:
        return float(np.ptp(self.spline.knots)) if self.spline else 1.0

    def clock(self, y: Floats) -> Floats:
        return y

    def response_at(self, u: Floats) -> Floats:
        return u

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.log_likelihood(rows.y, 1.0, 1.0, eta, *auxiliaries)
