"""This module defines the Conway-Maxwell-Poisson family."""

from dataclasses import dataclass

import numpy as np

from nestla.families.base import AuxiliaryParameter, Observations
from nestla.families.poisson import CountFamily
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.counts import com_poisson_cumulated, com_poisson_log_probability
from nestla.numerics.calculus.jet import Value
from nestla.parameters.declared import Setting
from nestla.parameters.scales import LogVariance

# Beyond these limits the counts are all but constant, or all but geometric, and the sums lose precision or grow long.
_PHI = AuxiliaryParameter("phi", LogVariance(1), "the counts hardly vary", limits=(1e-3, 1e3))


@dataclass(frozen=True)
class COMPoisson(CountFamily):
    """Conway-Maxwell-Poisson counts with mean μ (Huang 2017), and a variance of roughly phi·μ.

    P(y) is proportional to λʸ/(y!)^(1/phi). A `phi` below 1 gives less spread than the Poisson's.
    """

    phi: Setting = 1.0

    key, label = "com-poisson", "COM-Poisson"
    special_cases = (("poisson", 0),)
    links = ("log",)
    auxiliaries, is_orthogonal = (_PHI,), True

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        return com_poisson_log_probability(rows.y, self._log_count(rows, eta), 1 / phi)

    def log_constant(self, rows: Observations) -> Value:
        return 0.0

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return com_poisson_cumulated(self._count(rows, eta), 1 / phi, share=rng.random(eta.shape))[0]

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        return com_poisson_cumulated(self._count(rows, eta), 1 / phi, rows.y)[1]

    def perfect_mean(self, rows: Observations) -> Floats:
        return super().perfect_mean(rows).clip(1e-30)
