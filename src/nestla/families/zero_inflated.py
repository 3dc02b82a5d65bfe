"""Counts with extra zeros (Lambert 1992)."""

from dataclasses import dataclass

import numpy as np

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.negative_binomial import SIZE, NegativeBinomial
from nestla.families.poisson import CountFamily, Poisson
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import expit, softplus
from nestla.numerics.calculus.subsets import Subset
from nestla.parameters.declared import Setting
from nestla.parameters.scales import Interval

_IMPOSSIBLE = -200.0  # a log probability that is negligible beside the smallest share of extra zeros
_ZERO = AuxiliaryParameter(
    "zero", Interval(0, 1), "there are no extra zeros", "zero_formula", link="logit", trades_with_mean=True
)


def share_of_zeros(eta: Value) -> Value:
    """Return the inverse logit, kept strictly inside (0, 1) so that derivatives exist even under separation."""
    return expit(eta) * (1 - 1e-12) + 1e-30


@dataclass(frozen=True)
class ZeroInflation(CountFamily):
    """A mixin that adds the auxiliary parameter `zero`. It goes before a count family among a class's bases."""

    links = ("log",)
    is_concave = False

    def log_density(self, rows: Observations, eta: Value, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        counted = super().log_density(rows, eta, *own) + np.log1p(-zero)  # type: ignore[safe-super]
        # For a zero, `counted` cancels below. A huge value would lose the extra zeros' term to rounding.
        if (is_extra := (rows.y == 0) & (value_of(counted) < _IMPOSSIBLE)).any():
            counted = where(is_extra, _IMPOSSIBLE, counted)
        zeros = Subset(rows.y == 0, counted)
        return counted + zeros.placed(softplus(np.log(zeros.of(zero)) - zeros.of(counted)))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        return np.where(rng.random(eta.shape) < zero, 0.0, super().draw(rng, rows, eta, *own))  # type: ignore[safe-super]

    def cdf(self, rows: Observations, eta: Floats, *auxiliaries: Value) -> Value:
        *own, zero = auxiliaries
        return zero + (1 - zero) * super().cdf(rows, eta, *own)  # type: ignore[safe-super]

    @property
    def label(self) -> str:
        return super().label.replace("Zero ", "Zero-")

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *super().initial_auxiliaries(moments)[:-1], 0.2

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return share_of_zeros(eta) if auxiliary == _ZERO else super().auxiliary_from(auxiliary, eta, moments)

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        return {"mean": eta + np.log1p(-auxiliaries[-1])}


@dataclass(frozen=True)
class ZeroInflatedPoisson(ZeroInflation, Poisson):
    """Zero with probability `zero`, and otherwise a Poisson count.

    Without a `zero_formula`, an estimated `zero` is the coefficient `zero:Intercept`, so that intervals allow for it.
    If the data show no extra zeros, it is instead a hyperparameter on its boundary, and the summary says so. If the
    coefficient cannot be estimated although they do, it is a hyperparameter within its range.
    """

    zero: Setting = 0.1

    key = "zero-inflated-poisson"
    special_cases = (("poisson", 1),)
    auxiliaries = (_ZERO,)


@dataclass(frozen=True)
class ZeroInflatedNegativeBinomial(ZeroInflation, NegativeBinomial):
    """Zero with probability `zero`, and otherwise a negative binomial count.

    `zero` is estimated as in `ZeroInflatedPoisson`.
    """

    zero: Setting = 0.1

    key, is_orthogonal = "zero-inflated-nbinomial", False
    special_cases = (("poisson", 2), ("nbinomial", 1), ("zero-inflated-poisson", 1))
    auxiliaries = (SIZE, _ZERO)
