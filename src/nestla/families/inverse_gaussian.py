"""This module defines the inverse Gaussian family."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_ndtr, ndtr

from nestla.families.base import POSITIVE, AuxiliaryParameter, Family, Moments, Observations
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI
from nestla.parameters.declared import Setting
from nestla.parameters.scales import LogVariance

VARIANCE = AuxiliaryParameter("phi", LogVariance(1), "the terms account for all of the variation", is_scale=True)


@dataclass(frozen=True)
class InverseGaussian(Family):
    """Positive amounts with mean μ and variance phi·μ³."""

    phi: Setting = 1.0
    link: str = field(default="log", kw_only=True)

    key = "inverse-gaussian"
    links = ("log", "identity", "inverse", "inverse-squared")
    support = POSITIVE
    auxiliaries = (VARIANCE,)
    weights_divide_dispersion, is_concave, is_orthogonal = True, False, True

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        return (self.deviance(rows, eta, phi) / phi + np.log(phi)) * -0.5

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return rng.wald(self.response_mean(eta).clip(1e-300, 1e100), rows.weight / phi)

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        shape, mean = rows.weight / phi, self.response_mean(eta).clip(1e-100)
        root, ratio = np.sqrt(shape / rows.y), rows.y / mean
        return ndtr(root * (ratio - 1)) + np.exp(np.minimum(2 * shape / mean + log_ndtr(-root * (ratio + 1)), 0))

    def log_constant(self, rows: Observations) -> Value:
        return 0.5 * np.log(rows.weight) - 1.5 * np.log(rows.y) - LOG_ROOT_TWO_PI

    def initial_mean(self, rows: Observations) -> Floats:
        """Return no mean below the median response. A row's information grows as its mean falls, without bound."""
        return np.maximum(rows.y, np.median(rows.y))

    def pilot(self, rows: Observations, phi: Value) -> tuple[Value, Value]:
        return super().pilot(rows._replace(y=self.initial_mean(rows)), phi)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (moments.weight * moments.variance / moments.mean**3,)

    def deviance(self, rows: Observations, eta: Value, phi: Value) -> Value:
        return np.square(np.expm1(np.log(rows.y) - self.link_function.log_mean(eta))) * (rows.weight / rows.y)
