"""Responses that are known only to lie in an interval."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nestla.data.table import Table
from nestla.families.base import Observations
from nestla.families.tails import log_probability
from nestla.families.wrapper import Wrapper
from nestla.formula.expressions import evaluate, interval_ends
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, snapped
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.subsets import Subset


@dataclass(frozen=True)
class Censored(Wrapper):
    """A row counts by the `base` family's probability from `lower` to `upper`, or its density if those are equal.

    A row's y is a value in its interval, which serves for starting values. Predictions are those of the base.
    """

    residual_kinds = ("quantile",)

    def observed(self, rows: Observations, response: Node, table: Table) -> Observations:
        support, column = self.support, evaluate(response, table)
        low, high = interval_ends(response, table)
        if self.scores is not None:
            low, high = _levels_between(self.scores, low, high)
        elif support.is_discrete:
            low, high = np.ceil(snapped(low)), np.floor(snapped(high))
        low, high = np.maximum(low, support.limits[0]), np.minimum(high, self.highest(rows))
        y = np.where(low == high, low, _inside(low, high, support.limits[0]))
        rows = rows._replace(y=np.floor(y) if support.is_discrete else y, lower=low, upper=high)
        need = f"{self.label} needs intervals that hold {support.description}"
        table.require((low < high) | ((low == high) & support.holds(rows)), column, need, support.advice)
        return self.base.completed(rows, column, table)

    def _below(self, rows: Observations) -> Floats:
        """Return the y for which Y > y says the same as Y ≥ `lower`."""
        return np.where(rows.lower > self.support.limits[0], rows.lower - self.support.is_discrete, -np.inf)

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        total, is_censored = 0.0 * eta, np.asarray(rows.lower < rows.upper)
        if exact := Subset(~is_censored, rows.y, eta, *auxiliaries):
            own = Observations(*map(exact.of, rows))
            total = total + exact.placed(self.base.log_density(own, *map(exact.of, (eta, *auxiliaries))))
        if censored := Subset(is_censored, eta, *auxiliaries):
            own = Observations(*map(censored.of, rows))
            found = log_probability(self.base, own, self._below(own), own.upper, *map(censored.of, (eta, *auxiliaries)))
            total = total + censored.placed(found)
        return total

    def log_constant(self, rows: Observations) -> Value:
        return np.where(rows.lower < rows.upper, 0, self.base.log_constant(rows))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.draw(rng, rows, eta, *auxiliaries)

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.cdf(rows, eta, *auxiliaries)

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        low, high = (rows._replace(y=np.where(np.isfinite(end), end, rows.y)) for end in (rows.lower, rows.upper))
        below, above = self.base.bracket(low, cdf)[0], cdf(high)
        return np.where(rows.lower > -np.inf, below, 0), np.where(rows.upper < np.inf, above, 1)

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        return self.base.predictands(eta, *auxiliaries)

    def expectation(self, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.expectation(eta, *auxiliaries)

    def fitted_mean(self, eta: Floats, variance: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.fitted_mean(eta, variance, *auxiliaries)

    @property
    def title(self) -> str:
        return f"Censored {self.base.title}"


def _levels_between(scores: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the first and last level in each interval. They are reversed if it holds none, or skips one."""
    is_within = (low[:, None] <= scores) & (scores <= high[:, None])
    first, last = is_within.argmax(axis=1), scores.size - 1 - is_within[:, ::-1].argmax(axis=1)
    return first * 1.0, np.where(is_within.sum(axis=1) > last - first, last, -1.0)


def _inside(low: Floats, high: Floats, lowest: float) -> Floats:
    """Return the middle of each interval, or its one finite end. One that holds the whole support gets 1."""
    with np.errstate(invalid="ignore"):
        return np.select(
            [(low > -np.inf) & (high < np.inf), high < np.inf, low > lowest], [(low + high) / 2, high, low], 1
        )
