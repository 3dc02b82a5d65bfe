"""This module defines the family of unordered categories."""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.categorical import Categorical
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, value_of

_LEVEL = AuxiliaryParameter("", None, "that level is certain or impossible there", None, "identity", takes_formula=True)


@dataclass(frozen=True)
class Multinomial(Categorical):
    """Unordered categories. Each but the first has a predictor, which is its log odds against the first.

    `levels` gives the categories, with the one to compare against first. By default they are in the column's own order.

    There can be 2 to 20 levels.
    """

    key = "multinomial"
    links = ("logit",)
    most_levels = 20  # each level is a predictor, and the derivatives grow with the cube of this
    is_ordered = False
    residual_kinds = ("quantile",)

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the log odds of the third level and of those after it. That of the second is η."""
        return tuple(_LEVEL._replace(name=label) for label in self.labels[2:])

    @property
    def shares_terms(self) -> tuple[str, ...]:
        return tuple(self.labels[1:]) if self.counts else ()

    def own_order(self, response: Column) -> pd.Index:
        return response.distinct()

    def log_density(self, rows: Observations, /, *odds: Value) -> Value:
        return sum(each * (rows.y == k) for k, each in enumerate(odds, 1)) - _log_total(0.0, *odds)

    def draw(self, rng: np.random.Generator, rows: Observations, /, *odds: Value) -> Value:
        shares = rng.random(odds[0].shape)
        return self.scores[sum(shares > below for below in _cumulative(*odds)[:-1])]

    def cdf(self, rows: Observations, /, *odds: Value) -> Value:
        """Return the chance of this level or an earlier one. Any order serves for a randomised quantile residual."""
        return np.select([rows.y == k for k in range(len(odds))], _cumulative(*odds)[:-1], 1.0)

    def turning_point(self, rows: Observations, /, *others: Value) -> tuple[Value, Value]:
        return _log_total(np.zeros(rows.y.shape), *others), 1.0

    def pilot(self, rows: Observations, /, *others: Value) -> tuple[Value, Value]:
        share = self.counts[1] / sum(self.counts)
        return np.log(self.counts[1] / self.counts[0]), share * (1 - share)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(np.log(count / self.counts[0]) for count in self.counts[2:])

    def predictands(self, /, *odds: Value) -> dict[str, Value]:
        every = (0.0, *odds)
        return {f"p_{label}": every[k] - _log_total(*every[:k], *every[k + 1 :]) for k, label in enumerate(self.labels)}

    def expectation(self, /, *odds: Value) -> Value:
        """Return the probability of the second level, whose predictor is η, as for a binary response."""
        return np.exp(odds[0] - _log_total(0.0, *odds))


def _log_total(*logs: Value) -> Value:
    top = reduce(np.maximum, map(value_of, logs))
    return np.log(sum(np.exp(each - top) for each in logs)) + top


def _cumulative(*odds: Floats) -> list[Floats]:
    total = _log_total(0.0, *odds)
    return list(accumulate(np.exp(each - total) for each in (0.0, *odds)))
