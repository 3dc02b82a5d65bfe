"""This module defines the gamma family."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import gammainc

from nestla.families.base import POSITIVE, AuxiliaryParameter, Family, Moments, Observations
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, stirling_error
from nestla.parameters.declared import Setting
from nestla.parameters.scales import PRECISION


@dataclass(frozen=True)
class Gamma(Family):
    """Positive amounts with mean μ and variance μ²/phi."""

    phi: Setting = 1.0
    link: str = field(default="log", kw_only=True)

    key = "gamma"
    links = ("log", "identity", "inverse")
    support = POSITIVE
    auxiliaries = (AuxiliaryParameter("phi", PRECISION, "the terms account for all of the variation", is_scale=True),)
    weights_divide_dispersion, is_orthogonal = True, True

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        shape = phi * rows.weight
        return self._half_deviance(rows, eta) * -shape + (0.5 * np.log(shape) - stirling_error(shape))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return rng.gamma(phi * rows.weight, self.response_mean(eta) / (phi * rows.weight))

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        shape = phi * rows.weight
        return gammainc(shape, shape * rows.y / self.response_mean(eta).clip(1e-300))

    def log_constant(self, rows: Observations) -> Value:
        return -np.log(rows.y) - LOG_ROOT_TWO_PI

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (max(moments.mean**2 / moments.variance, 0.5) / moments.weight,)

    def deviance(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        return 2 * rows.weight * self._half_deviance(rows, eta)

    def _half_deviance(self, rows: Observations, eta: Value) -> Value:
        log_ratio = np.log(rows.y) - self.link_function.log_mean(eta)
        return np.expm1(log_ratio) - log_ratio
