"""This module defines the Poisson family, and the base class that it shares with other families of counts."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import gammaln, pdtr

from nestla.data.table import Table
from nestla.families.base import COUNTS, Family, Observations
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.cumulative import count_cdf
from nestla.numerics.calculus.jet import Value


@dataclass(frozen=True)
class CountFamily(Family):
    """The base class of the families of counts. Exposure enters as an offset."""

    link: str = field(default="log", kw_only=True)
    # If the response was given as rates, this is their exposure. It stands where a binomial's trials do.
    exposure: Node | None = field(default=None, kw_only=True, repr=False)

    links: ClassVar[tuple[str, ...]] = ("log", "identity")
    support = COUNTS

    def log_constant(self, rows: Observations) -> Value:
        return -gammaln(rows.y + 1)

    def initial_mean(self, rows: Observations) -> Floats:
        return (rows.y + 0.3) / rows.trials

    def perfect_mean(self, rows: Observations) -> Floats:
        return super().perfect_mean(rows._replace(y=rows.y / rows.trials))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.exposure,) if self.exposure else ()

    def read_trials(self, table: Table) -> Floats | float:
        if self.exposure is None:
            return 1.0
        column = evaluate(self.exposure, table)
        table.require(column.numbers() >= 0, column, "Exposures cannot be negative")
        return column.numbers()

    def _log_count(self, rows: Observations, eta: Value) -> Value:
        """Return the log of each row's expected count."""
        log_mean = self.link_function.log_mean(eta)
        return log_mean + np.log(rows.trials) if self.exposure else log_mean

    def _count(self, rows: Observations, eta: Value) -> Value:
        """Return each row's expected count."""
        mean = self.link_function.mean(eta)
        return mean * rows.trials if self.exposure else mean


@dataclass(frozen=True)
class Poisson(CountFamily):
    """Counts whose variance equals their mean."""

    key = "poisson"

    def log_density(self, rows: Observations, eta: Value) -> Value:
        return self._log_count(rows, eta) * rows.y - self._count(rows, eta)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats) -> Value:
        return draw_counts(rng, self._count(rows, eta))

    def cdf(self, rows: Observations, eta: Floats) -> Value:
        mean = self._count(rows, eta).clip(0, 1e300)
        return count_cdf(rows.y, np.exp(-mean), 0, mean, pdtr, mean)


def draw_counts(rng: np.random.Generator, rate: Floats) -> Value:
    """Draw a Poisson count for each rate.

    NumPy refuses a rate near 2⁶³. There the rate itself is returned, which a count matches to nine digits.
    """
    return np.where(rate < 1e18, rng.poisson(rate.clip(0, 1e18)), rate)
