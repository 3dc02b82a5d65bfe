"""This module defines the sinh-arcsinh family."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.gaussian import SIGMA, LocationFamily
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.elementary import exp_and_expm1, log_of_sum
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import Tails, normal_tails
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, compiled
from nestla.numerics.runtime.kernel import kernel
from nestla.parameters.declared import Setting
from nestla.parameters.scales import LogVariance, Unbounded
from nestla.priors import GaussianPrior

# Towards these limits the distribution stops changing, so wider ones would only lengthen a flat ridge. On few rows the
# likelihood can rise all the way along it, to an abrupt end at which standard errors fail. The priors prevent that.
_SKEW = AuxiliaryParameter(
    "skew", Unbounded(), "the family cannot be more skewed", "formulas", "identity", (-4, 4), prior=GaussianPrior(0, 1)
)
_TAIL = AuxiliaryParameter(
    "tail",
    LogVariance(1, steps_in_logs=True),
    "the tails cannot be heavier",
    "formulas",
    limits=(0.1, 20),
    prior=GaussianPrior(1, 1),
)
# The trapezoid rule in the asinh of a normal variable, which gives the mean to ten digits at any `tail`
_POINTS = np.arange(0, 3, 0.15)
_SHARES = np.exp(-0.5 * np.sinh(_POINTS) ** 2) * np.cosh(_POINTS) * (1 + (_POINTS > 0))


@dataclass(frozen=True)
class Shash(LocationFamily):
    """The sinh-arcsinh distribution of Jones and Pewsey (2009), with location η and scale `sigma`.

    sinh(tail · asinh((y - η)/(sigma · tail)) - skew) is standard normal. A positive `skew` lengthens the right tail,
    and a `tail` below 1 makes both heavier than a normal's.

    An estimated `skew` has a N(0, 1) prior and an estimated `tail` a N(1, 1) prior, unless they have formulas.
    """

    skew: Setting = 0.0
    tail: Setting = 1.0

    key, predictor_scale = "shash", "location"
    special_cases = (("gaussian", 0),)
    links = ("identity",)
    auxiliaries = (SIGMA, _SKEW, _TAIL)
    is_concave = False
    residual_kinds = ("quantile", "response")

    def log_density(self, rows: Observations, eta: Value, sigma: Value, skew: Value, tail: Value) -> Value:
        error = (rows.y - eta) / (sigma * tail)
        return _of_normal_angle(np.arcsinh(error) * tail - skew) - _log_hypotenuse(error) - np.log(sigma)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        sigma, skew, tail = auxiliaries
        return eta + sigma * tail * np.sinh((np.arcsinh(rng.standard_normal(eta.shape)) + skew) / tail)

    def cdf(self, rows: Observations, eta: Floats, sigma: Value, skew: Value, tail: Value) -> Value:
        return ndtr(np.sinh(_angle(rows, eta, sigma, tail) * tail - skew))

    def log_tails(self, rows: Observations, eta: Value, sigma: Value, skew: Value, tail: Value) -> Tails:
        return normal_tails(np.sinh(_angle(rows, eta, sigma, tail) * tail - skew))

    def log_constant(self, rows: Observations) -> Value:
        return -LOG_ROOT_TWO_PI

    def predictands(self, eta: Value, sigma: Value, skew: Value, tail: Value) -> dict[str, Value]:
        stretch = sum(np.cosh(point / tail) * share for point, share in zip(_POINTS, _SHARES, strict=True))
        return {"mean": eta + sigma * tail * np.sinh(skew / tail) * stretch / _SHARES.sum()}

    def turning_point(self, rows: Observations, sigma: Value, skew: Value, tail: Value) -> tuple[Value, Value]:
        return rows.y - sigma * tail * np.sinh(skew / tail), sigma * np.ones(rows.y.shape)

    def pilot(self, rows: Observations, sigma: Value, skew: Value, tail: Value) -> tuple[Value, Value]:
        return rows.y - self.expectation(np.zeros(1), sigma, skew, tail), sigma**-2.0

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return np.sqrt(moments.variance), 0.0, 1.0

    deviance = LocationFamily.minus_twice_log_likelihood


def _angle(rows: Observations, eta: Value, sigma: Value, tail: Value) -> Value:
    return np.arcsinh((rows.y - eta) / (sigma * tail))


@compiled
@kernel
def _log_hypotenuse(points: Floats, out: Floats) -> None:
    """This is log √(1 + x²)."""
    for at in range(points.size):
        x = points[at]
        inverse = 1 / (1 + x * x)
        out[0, at], out[1, at] = 0.5 * log_of_sum(1.0, x * x), x * inverse
        out[2, at], out[3, at] = inverse * (2 * inverse - 1), x * inverse * inverse * (2 - 8 * inverse)


@compiled
@kernel
def _of_normal_angle(points: Floats, out: Floats) -> None:
    """This is the log density of the asinh of a standard normal variable, without its constant."""
    for at in range(points.size):
        x = points[at]
        half = 0.5 * exp_and_expm1(x)[0]
        sinh, cosh = half - 0.25 / half, half + 0.25 / half
        product, inverse = sinh * cosh, 1 / (cosh * cosh)
        out[0, at], out[1, at] = log_of_sum(cosh, 0.0) - 0.5 * sinh * sinh, product * (inverse - 1)
        out[2, at], out[3, at] = inverse - 2 * cosh * cosh + 1, product * (-4 - 2 * inverse * inverse)
