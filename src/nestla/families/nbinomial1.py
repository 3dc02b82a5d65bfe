"""This module defines the negative binomial family whose variance is proportional to its mean."""

from dataclasses import dataclass

import numpy as np

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.negative_binomial import SIZE, NegativeBinomial, size_from
from nestla.families.poisson import Poisson
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.parameters.scales import LogVariance


@dataclass(frozen=True)
class NegativeBinomial1(NegativeBinomial):
    """Counts with mean μ and variance μ(1 + phi). It tends to the Poisson as `phi` falls to zero."""

    key, label = "nbinomial1", "Negative Binomial 1"
    auxiliaries = (SIZE._replace(scale=LogVariance(1)),)
    is_concave, is_orthogonal = False, False

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        return super().log_density(rows, eta, self._size(rows, eta, phi))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return super().draw(rng, rows, eta, self._size(rows, eta, phi).clip(1e-60))

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        return super().cdf(rows, eta, self._size(rows, eta, phi).clip(1e-60))

    def _size(self, rows: Observations, eta: Value, phi: Value) -> Value:
        """Return the size of the usual negative binomial. It stays above where its derivatives would overflow."""
        return self._count(rows, eta) / phi + 1e-60

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return 1 / size_from(-eta)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (max(0.5 * (moments.variance / (moments.mean or 1) - 1), 0.5),)

    def pilot(self, rows: Observations, phi: Value) -> tuple[Value, Value]:
        targets, weights = Poisson(link=self.link, exposure=self.exposure).pilot(rows)
        return targets, weights / (1 + phi)

    def deviance(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        """Return the absolute deviance. It can be negative, as a mean of y does not quite maximise this density."""
        return np.abs(super().deviance(rows, eta, phi))
