"""Responses that are either zero or, past a hurdle, positive (Cragg 1971; Mullahy 1986)."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from nestla.families.base import AMOUNTS, COUNTS, AuxiliaryParameter, Family, Moments, Observations
from nestla.families.gamma import Gamma
from nestla.families.lognormal import LogNormal
from nestla.families.negative_binomial import NegativeBinomial
from nestla.families.poisson import Poisson
from nestla.families.tails import tails_at
from nestla.families.truncated import Truncated
from nestla.families.zero_inflated import share_of_zeros
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.subsets import Subset
from nestla.parameters.declared import Setting

_ZERO = AuxiliaryParameter(
    "zero", None, "none of them is zero, or all are", "zero_formula", link="logit", trades_with_mean=True
)


@dataclass(frozen=True)
class Hurdle(Family):
    """Zero with probability `zero`, and otherwise a response of the family `kind`, given that it is above zero."""

    link: str = field(default="log", kw_only=True)

    kind: ClassVar[type[Family]]
    links = ("log",)
    is_concave, is_jointly_concave = False, True
    residual_kinds = ("quantile", "response")

    @cached_property
    def _base(self) -> Family:
        return self.kind(link=self.link)

    @cached_property
    def _positive(self) -> Family:
        return Truncated(self._base, 0.0, link=self.link) if self.support.is_discrete else self._base

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return *self._base.auxiliaries, _ZERO

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        is_positive = rows.y > 0
        past = Subset(is_positive, eta, *own)
        positive = self._positive.log_density(Observations(*map(past.of, rows)), *map(past.of, (eta, *own)))
        return past.placed(positive) + np.log(zero * (1 - 2.0 * is_positive) + is_positive)

    def log_constant(self, rows: Observations) -> Value:
        return self._base.log_constant(_without_zeros(rows)) * (rows.y > 0)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        return np.where(rng.random(eta.shape) < zero, 0.0, self._positive.draw(rng, rows, eta, *own))

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        return zero + (1 - zero) * (rows.y > 0) * self._positive.cdf(_without_zeros(rows), eta, *own)

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        *own, zero = auxiliaries
        log_past = tails_at(self._base, Observations(np.zeros(1)), 0.0, eta, *own).log_sf
        return {"mean": self._base.predictands(eta, *own)["mean"] - log_past + np.log1p(-zero)}

    def turning_point(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        return self._base.turning_point(_without_zeros(rows), *auxiliaries[:-1])

    def initial_mean(self, rows: Observations) -> Floats:
        is_positive = rows.y > 0
        return np.where(is_positive, rows.y, rows.y.sum() / is_positive.sum() if is_positive.any() else 1)

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """Return the base's problem, in which the zeros have almost no weight."""
        targets, weights = self._base.pilot(rows._replace(y=self.initial_mean(rows)), *auxiliaries[:-1])
        return targets, weights * np.where(rows.y > 0, 1, 1e-3)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *self._base.initial_auxiliaries(moments), 0.5

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return share_of_zeros(eta) if auxiliary == _ZERO else self._base.auxiliary_from(auxiliary, eta, moments)

    deviance = Family.minus_twice_log_likelihood

    @property
    def label(self) -> str:
        return f"Hurdle {self._base.label}"


def _without_zeros(rows: Observations) -> Observations:
    return rows._replace(y=np.where(rows.y > 0, rows.y, 1.0))


@dataclass(frozen=True)
class HurdlePoisson(Hurdle):
    """Zero with an estimated probability, and otherwise a Poisson count that is above zero."""

    key, kind, support = "hurdle-poisson", Poisson, COUNTS


@dataclass(frozen=True)
class HurdleNegativeBinomial(Hurdle):
    """Zero with an estimated probability, and otherwise a negative binomial count that is above zero."""

    phi: Setting = 1.0

    key, kind, support = "hurdle-nbinomial", NegativeBinomial, COUNTS
    special_cases, has_level_ridge = (("hurdle-poisson", 1),), True  # It leads to the logarithmic distribution.


@dataclass(frozen=True)
class HurdleGamma(Hurdle):
    """Zero with an estimated probability, and otherwise a gamma amount."""

    phi: Setting = 1.0

    key, kind, support = "hurdle-gamma", Gamma, AMOUNTS


@dataclass(frozen=True)
class HurdleLogNormal(Hurdle):
    """Zero with an estimated probability, and otherwise a lognormal amount."""

    sigma: Setting = 1.0

    key, kind, support = "hurdle-lognormal", LogNormal, AMOUNTS
