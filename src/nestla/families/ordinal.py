"""This module defines the family of ordered categories."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.errors import DataContractError, listing
from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.categorical import Categorical
from nestla.families.links import LINKS
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, in_rows, piecewise
from nestla.numerics.calculus.probabilities import Tails, log_between
from nestla.numerics.calculus.special import softplus

CUTPOINT = AuxiliaryParameter("", None, "it is not bounded by the data", None, "identity", takes_formula=True)


@dataclass(frozen=True)
class Ordinal(Categorical):
    """Ordered categories, with P(y ≤ k) the inverse link of cₖ - η (McCullagh 1980).

    The cutpoints cₖ take the place of the intercept. `levels` gives the order of the categories, lowest first. Numbers
    and ordered categoricals have one already.

    There can be 2 to 30 levels, and any that do not occur are left out. Simulated responses, limits and `exceed` use
    the levels' own values if they are numbers, and otherwise 1, 2, 3 and so on. If a slope has limits, the cutpoints
    are those at the covariates' means. `simulate` sorts any Laplace draws of them that cross.
    """

    key = "ordinal"
    links = ("logit", "probit", "cloglog")
    most_levels = 30  # each cutpoint is a predictor, so the cost grows with the square of this
    has_intercept, cdf_reads_one_auxiliary = False, True

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return tuple(CUTPOINT._replace(name=f"{low}|{high}") for low, high in pairwise(self.labels))

    def own_order(self, response: Column) -> pd.Index:
        levels = response.distinct()
        if response.kind not in ("text", "category"):
            return levels
        numbers = response.levels_as_numbers()[np.unique(response.values)]
        if np.isnan(numbers).any():
            raise DataContractError(
                f"The levels of '{response.name}' ({listing(levels)}) have no order. Number them, make the column an "
                "ordered categorical, or pass family=Ordinal(levels=[lowest, ..., highest]). For categories with no "
                "order use the multinomial family."
            )
        return levels[np.argsort(numbers)]

    def log_density(self, rows: Observations, eta: Value, *cuts: Value) -> Value:
        def of_level(k: int) -> tuple[np.ndarray, Value]:
            own = np.flatnonzero(rows.y == k)
            ends = (in_rows(cuts[j], own) if 0 <= j < len(cuts) else None for j in (k - 1, k))
            return own, self._log_between(in_rows(eta, own), *ends)

        return piecewise(rows.y.size, map(of_level, range(len(cuts) + 1)))

    def _log_between(self, eta: Value, low: Value, high: Value) -> Value:
        """Return the log probability that η plus an error lies between two cutpoints. None means infinite."""
        link = LINKS[self.link]
        if low is None or high is None:
            return link.log_mean(high - eta) if low is None else link.log_complement(low - eta)
        if self.link == "logit":
            return log_logistic_between(eta, low, high)
        return log_between(self._tails(low - eta), self._tails(high - eta))

    def _tails(self, gap: Value) -> Tails:
        return Tails(LINKS[self.link].log_mean(gap), LINKS[self.link].log_complement(gap))

    def log_tails(self, rows: Observations, eta: Value, *cuts: Value) -> Tails:
        return self._tails(sum(cut * (rows.y == k) for k, cut in enumerate(cuts)) - eta)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, *cuts: Value) -> Value:
        latent = eta + LINKS[self.link].eta(rng.random(eta.shape))
        return self.scores[sum(latent > cut for cut in cuts)]

    def cdf(self, rows: Observations, eta: Floats, *cuts: Value) -> Value:
        return LINKS[self.link].mean(self.turning_point(rows, *cuts)[0] - eta)

    def turning_point(self, rows: Observations, *cuts: Value) -> tuple[Value, Value]:
        width = 1.0 if self.link == "logit" else 0.5
        return np.select([rows.y == k for k in range(len(cuts))], cuts, np.inf), width

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(LINKS[self.link].eta(np.cumsum(self.counts)[:-1] / sum(self.counts)).tolist())

    def predictands(self, eta: Value, /, *cuts: Value) -> dict[str, Value]:
        def log_odds(low: Value, high: Value) -> Value:
            if low is None or high is None:
                return self._log_between(eta, low, high) - self._log_between(eta, high, low)
            below, above = self._log_between(eta, None, low), self._log_between(eta, high, None)
            return self._log_between(eta, low, high) - np.logaddexp(below, above)

        intervals = pairwise((None, *cuts, None))
        return {f"p_{label}": log_odds(*ends) for label, ends in zip(self.labels, intervals, strict=True)}

    def expectation(self, eta: Floats, /, *cuts: Value) -> Value:
        steps = zip(np.diff(self.scores), cuts, strict=True)
        return self.scores[0] + sum(step * np.exp(self._log_between(eta, cut, None)) for step, cut in steps)


def log_logistic_between(eta: Value, low: Value, high: Value) -> Value:
    """Return the log probability that η plus a logistic error lies between two cutpoints."""
    return np.log(-np.expm1(low - high)) - softplus(eta - high) - softplus(low - eta)
