from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import gammaln, pdtr

from nestla.families.base import COUNTS, Family, Observations
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.cumulative import count_cdf
from nestla.numerics.calculus.jet import Value


@dataclass(frozen=True)
class CountFamily(Family):
    """The base class of the families of counts. Exposure enters as an offset."""

    link: str = field(default="log", kw_only=True)

    links: ClassVar[tuple[str, ...]] = ("log", "identity")
    support = COUNTS

    def log_constant(self, rows: Observations) -> Value:
        return -gammaln(rows.y + 1)

    def initial_mean(self, rows: Observations) -> Floats:
        return rows.y + 0.3


@dataclass(frozen=True)
class Poisson(CountFamily):
    """Counts whose variance equals their mean."""

    key = "poisson"

    def log_density(self, rows: Observations, eta: Value) -> Value:
        return self.link_function.log_mean(eta) * rows.y - self.link_function.mean(eta)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats) -> Value:
        return draw_counts(rng, self.response_mean(eta))

    def cdf(self, rows: Observations, eta: Floats) -> Value:
        mean = self.response_mean(eta).clip(0, 1e300)
        return count_cdf(rows.y, np.exp(-mean), 0, mean, pdtr, mean)


def draw_counts(rng: np.random.Generator, rate: Floats) -> Value:
    """Draw a Poisson count for each rate.

    NumPy refuses a rate near 2⁶³. There the rate itself is returned, which a count matches to nine digits.
    """
    return np.where(rate < 1e18, rng.poisson(rate.clip(0, 1e18)), rate)
