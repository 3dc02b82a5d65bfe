"""This module defines the generalised extreme value family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import exprel, gammaln, zeta

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.gaussian import SIGMA, LocationFamily
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, differentiable, value_of
from nestla.numerics.calculus.probabilities import Tails
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import log_exprel, log_gumbel_cdf, softplus
from nestla.parameters.declared import Setting
from nestla.parameters.scales import Unbounded

# Below a shape of -1 the likelihood has no maximum (Smith 1985), and at -1 nothing keeps rows within the support.
_LEAST_SHAPE = -0.95
_BEND = 0.025  # A predicted shape levels off at that over this width. A narrower bend is harder for Newton's method.
_SHAPE = AuxiliaryParameter(
    "shape", Unbounded(), "the responses end abruptly", "formulas", "identity", (_LEAST_SHAPE, 3)
)
# From where 1 + shape·z falls below this, the log density goes on as a parabola. So a search can start with rows that
# are outside the support. A smaller value alters fewer rows near its end, and makes the way back steeper.
_EDGE = 0.01
_LOWEST_GUMBEL = -6.0  # The same holds below this Gumbel score, whose chance is 10⁻¹⁷⁵.
_SMALL = 0.05  # Below this, ratios that are 0/0 at a shape of zero use series, as their closed forms would cancel.
_LOG1P_RATIO = np.polynomial.Polynomial([(-1) ** k / (k + 1) for k in range(16)])
_LOG_GAMMA_RATIO = [np.euler_gamma, *(zeta(k) / k for k in range(2, 14))]  # the series of log Γ(1 - x) / x


@dataclass(frozen=True)
class GEV(LocationFamily):
    """Maxima with location η: P(Y ≤ y) = exp(-(1 + shape·z)^(-1/shape)), where z = (y - η)/sigma.

    A positive `shape` gives a heavy upper tail, a negative one an upper end, and zero the Gumbel distribution.

    An estimated `shape` stays above -0.95.
    """

    shape: Setting = 0.0

    key, predictor_scale = "gev", "location"
    links = ("identity",)
    auxiliaries = (SIGMA, _SHAPE)
    is_concave = False
    residual_kinds = ("quantile", "response")

    def log_density(self, rows: Observations, eta: Value, sigma: Value, shape: Value) -> Value:
        score = _gumbel_score(rows, eta, sigma, shape)
        return -(score * (1 + shape) + _falling_exp(score) + np.log(sigma))

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        if auxiliary != _SHAPE:
            return super().auxiliary_from(auxiliary, eta, moments)
        return eta + softplus((_LEAST_SHAPE - eta) / _BEND) * _BEND

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value, shape: Value) -> Value:
        score = rng.gumbel(size=eta.shape)
        return eta + sigma * score * exprel(shape * score)

    def cdf(self, rows: Observations, eta: Floats, sigma: Value, shape: Value) -> Value:
        return np.exp(-np.exp(-_gumbel_score(rows, eta, sigma, shape)))

    def log_tails(self, rows: Observations, eta: Value, sigma: Value, shape: Value) -> Tails:
        score = _gumbel_score(rows, eta, sigma, shape)
        return Tails(-_falling_exp(score), log_gumbel_cdf(-score))

    def predictands(self, eta: Value, sigma: Value, shape: Value) -> dict[str, Value]:
        """Return the mean, η + sigma·(Γ(1 - shape) - 1)/shape, which is infinite from a shape of 1."""
        series = sum(shape**k * coefficient for k, coefficient in enumerate(_LOG_GAMMA_RATIO))
        ratio = where(np.abs(value_of(shape)) < _SMALL, series, gammaln(1 - shape) / (shape + 1e-300))
        return {"mean": eta + sigma * where(value_of(shape) < 1, ratio * np.exp(log_exprel(ratio * shape)), np.inf)}

    def turning_point(self, rows: Observations, sigma: Value, shape: Value) -> tuple[Value, Value]:
        return rows.y, 0.7 * sigma * np.ones(rows.y.shape)

    def pilot(self, rows: Observations, sigma: Value, shape: Value) -> tuple[Value, Value]:
        """Return the responses, lowered by the Gumbel's mean and with any heavy tail cut short."""
        low, high = np.quantile(rows.y, [0.1, 0.9])
        return np.minimum(rows.y, high + (high - low)) - np.euler_gamma * np.minimum(sigma, high - low), sigma**-2.0

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return np.sqrt(6 * moments.variance) / np.pi, 0.0

    deviance = LocationFamily.minus_twice_log_likelihood


def _gumbel_score(rows: Observations, eta: Value, sigma: Value, shape: Value) -> Value:
    """Return log(1 + shape·z)/shape, which has the standard Gumbel distribution."""
    z = (rows.y - eta) / sigma
    return z * _log1p_ratio(z * shape)


@differentiable
def _log1p_ratio(x: Any) -> Iterator[Any]:
    """Return log(1 + x)/x, with the log continued as a parabola beyond the edge."""
    is_small = np.abs(x) < _SMALL
    near, far = np.where(is_small, x, 0.0), np.where(is_small, 1.0, x)
    inverse, beyond = 1 / np.maximum(1 + far, _EDGE), np.minimum(1 + far - _EDGE, 0) / _EDGE
    logs = (
        beyond - 0.5 * beyond**2 - np.log(inverse),
        inverse * (1 - beyond),
        -(inverse**2),
        2 * inverse**3 * (beyond == 0),
    )
    ratio = 0.0
    for order, log in enumerate(logs):
        ratio = (log - order * ratio) / far
        yield np.where(is_small, _LOG1P_RATIO.deriv(order)(near), ratio)


@differentiable
def _falling_exp(x: Any) -> Iterator[Any]:
    """Return exp(-x), continued as a parabola below the lowest score."""
    level, beyond = np.exp(-np.maximum(x, _LOWEST_GUMBEL)), np.maximum(_LOWEST_GUMBEL - x, 0)
    yield from (level * (1 + beyond + 0.5 * beyond**2), -level * (1 + beyond), level, -level * (beyond == 0))
