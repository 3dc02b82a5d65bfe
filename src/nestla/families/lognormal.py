"""This module defines the lognormal family."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr

from nestla.families.base import POSITIVE, Family, Moments, Observations
from nestla.families.gaussian import SIGMA
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import Tails, normal_tails
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI
from nestla.parameters.declared import Setting


@dataclass(frozen=True)
class LogNormal(Family):
    """Positive amounts whose log is normal, with mean η and standard deviation `sigma`."""

    sigma: Setting = 1.0
    link: str = field(default="log", kw_only=True)

    key, label, predictor_scale = "lognormal", "Lognormal", "mean of the log"
    links = ("log",)
    support = POSITIVE
    auxiliaries = (SIGMA,)
    weights_divide_dispersion, is_orthogonal = True, True

    def log_density(self, rows: Observations, eta: Value, sigma: Value) -> Value:
        return np.square(_score(rows, eta, sigma)) * -0.5 - np.log(sigma)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return rng.lognormal(eta, sigma / np.sqrt(rows.weight))

    def cdf(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return ndtr(_score(rows, eta, sigma))

    def log_tails(self, rows: Observations, eta: Value, sigma: Value) -> Tails:
        return normal_tails(_score(rows, eta, sigma))

    def log_constant(self, rows: Observations) -> Value:
        return 0.5 * np.log(rows.weight) - np.log(rows.y) - LOG_ROOT_TWO_PI

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (np.sqrt(np.log1p(moments.variance / (moments.mean or 1) ** 2) * moments.weight),)

    def deviance(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return np.square(_score(rows, eta, 1.0))

    def predictands(self, eta: Value, sigma: Value) -> dict[str, Value]:
        return {"mean": eta + 0.5 * np.square(sigma)}


def _score(rows: Observations, eta: Value, sigma: Value) -> Value:
    return (np.log(rows.y) - eta) * np.sqrt(rows.weight) / sigma
