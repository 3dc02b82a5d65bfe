"""This module defines the ordered beta family."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import expit

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.families.base import AuxiliaryParameter, Moments, Observations, Support
from nestla.families.beta import Beta
from nestla.families.ordinal import CUTPOINT, log_logistic_between
from nestla.formula.expressions import numbers
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import Tails
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import softplus

_CUTS = {0: CUTPOINT._replace(name="lower_cut"), 1: CUTPOINT._replace(name="upper_cut")}
_ABSENT = {0: -700.0, 1: 700.0}  # The cutpoint of an end that never occurs leaves it a chance that is lost to rounding.


@dataclass(frozen=True)
class OrderedBeta(Beta):
    """Proportions with exact zeros and ones (Kubinec 2023).

    A response is 0 with probability expit(lower_cut - η), 1 with probability expit(η - upper_cut), and otherwise beta
    with mean expit(η) and precision `phi`. An end that the training rows lack has no cutpoint.
    """

    ends: tuple[int, ...] = field(default=(0, 1), kw_only=True, repr=False)

    key = "ordered-beta"
    links = ("logit",)
    is_jointly_concave = True
    residual_kinds = ("quantile", "response")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Support(
            "proportions between 0 and 1, or at an end that its training rows have",
            lambda rows: ((rows.y > 0) & (rows.y < 1)) | np.isin(rows.y, self.ends),
            "Divide percentages by 100. For successes out of a number of trials use the beta-binomial family.",
            (0, 1),
        )

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:  # type: ignore[override]
        return *Beta.auxiliaries, *(_CUTS[end] for end in self.ends)

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        def census(part: Table) -> Floats:
            y = numbers(response, part)
            return np.array([np.any(y == 0), np.any(y == 1), np.any((y > 0) & (y < 1))])

        *has_ends, has_others = observed.gather(census, np.logical_or)
        if not has_others:
            raise DataContractError(
                f"Ordered Beta needs some responses strictly between 0 and 1, but '{response.text}' has none. "
                "For a response that is 0 or 1 use the binomial family."
            )
        return replace(self, ends=tuple(np.flatnonzero(has_ends).tolist()))

    def _cuts(self, cuts: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple((_ABSENT | dict(zip(self.ends, cuts, strict=True))).values())

    def log_density(self, rows: Observations, eta: Value, phi: Value, *cuts: Value) -> Value:
        low, high = self._cuts(cuts)
        inside = super().log_density(_inside(rows), eta, phi) + log_logistic_between(eta, low, high)
        return where(rows.y == 0, -softplus(eta - low), where(rows.y == 1, -softplus(high - eta), inside))

    def log_constant(self, rows: Observations) -> Value:
        return super().log_constant(_inside(rows)) * (rows.y % 1 != 0)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value, *cuts: Value) -> Value:
        latent, (low, high) = rng.logistic(eta), self._cuts(cuts)
        return np.select([latent < low, latent > high], [0.0, 1.0], super().draw(rng, rows, eta, phi))

    def cdf(self, rows: Observations, eta: Floats, phi: Value, *cuts: Value) -> Value:
        of_zero, below_one = (expit(cut - eta) for cut in self._cuts(cuts))
        return np.where(rows.y < 1, of_zero + (below_one - of_zero) * super().cdf(rows, eta, phi), 1.0)

    def log_tails(self, rows: Observations, eta: Value, phi: Value, *cuts: Value) -> Tails:
        (low, high), (below, above) = self._cuts(cuts), super().log_tails(_inside(rows), eta, phi)
        inside, of_zero = log_logistic_between(eta, low, high), -softplus(eta - low)
        return Tails(
            where(rows.y == 0, of_zero, np.logaddexp(of_zero, inside + below)),
            where(rows.y == 0, -softplus(low - eta), np.logaddexp(-softplus(high - eta), inside + above)),
        )

    def predictands(self, eta: Value, phi: Value, *cuts: Value) -> dict[str, Value]:
        low, high = self._cuts(cuts)
        inside = log_logistic_between(eta, low, high)
        log_mean = np.logaddexp(-softplus(high - eta), inside - softplus(-eta))
        return {"mean": log_mean - np.logaddexp(-softplus(eta - low), inside - softplus(eta))}

    def turning_point(self, rows: Observations, phi: Value, *cuts: Value) -> tuple[Value, Value]:
        eta, width = Beta().turning_point(_inside(rows), phi)
        return np.where(rows.y == 0, self._cuts(cuts)[0], eta), np.where(rows.y == 0, 1.0, width)

    def pilot(self, rows: Observations, phi: Value, *cuts: Value) -> tuple[Value, Value]:
        return Beta().pilot(rows._replace(y=rows.y.clip(0.05, 0.95)), phi)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *super().initial_auxiliaries(moments), *(4.0 * end - 2 for end in self.ends)

    def deviance(self, rows: Observations, eta: Floats, phi: Value, *cuts: Value) -> Value:
        return self.minus_twice_log_likelihood(rows, eta, phi, *cuts)


def _inside(rows: Observations) -> Observations:
    return rows._replace(y=np.where(rows.y % 1 == 0, 0.5, rows.y))
