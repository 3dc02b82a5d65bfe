"""Elementwise special functions with three derivatives, written to stay accurate in their tails."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.elementary import exp_and_expm1, log_of_sum
from nestla.numerics.calculus.jet import Value, differentiable
from nestla.numerics.runtime.kernel import inlined, kernel

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

# Stirling's series Σ c / x^(2k+1), which is exact to rounding from _SERIES_FROM on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SERIES_FROM = 10.0
_SMALL = 0.2  # below this `log_exprel` uses its series, since the closed form would cancel
_LOG_EXPREL = np.polynomial.Polynomial(
    [0, 1 / 2, 1 / 24, 0, -1 / 2880, 0, 1 / 181440, 0, -1 / 9676800, 0, 1 / 479001600]
)


def compiled(fill: Callable[[Floats, Floats], None]) -> Callable[[Value], Value]:
    """Make a function of arrays and of Jets from a kernel, which fills in its value and derivatives (4, n)."""

    def series(x: Any) -> Iterator[Any]:
        points = np.array(x, dtype=np.float64, order="C", copy=None)
        fill(points.ravel(), (found := np.empty((4, *points.shape))).reshape(4, points.size))
        return iter(found)

    return differentiable(functools.wraps(fill, updated=())(series))


@inlined
def _logistic(x: float) -> tuple[float, float, float]:
    """Return exp(-|x|), the inverse logit, and its derivative."""
    small = exp_and_expm1(-abs(x))[0]
    larger = 1 / (1 + small)
    return small, larger if x >= 0 else small * larger, small * larger * larger


@compiled
@kernel
def softplus(points: Floats, out: Floats) -> None:
    """This is log(1 + eˣ)."""
    for at in range(points.size):
        x = points[at]
        small, probability, spread = _logistic(x)
        out[0, at], out[1, at] = max(x, 0.0) + log_of_sum(1.0, small), probability
        out[2, at], out[3, at] = spread, spread * (1 - 2 * probability)


@compiled
@kernel
def expit(points: Floats, out: Floats) -> None:
    for at in range(points.size):
        x = points[at]
        _, probability, spread = _logistic(x)
        out[0, at], out[1, at] = probability, spread
        out[2, at], out[3, at] = spread * (1 - 2 * probability), spread * (1 - 6 * spread)


@compiled
@kernel
def arcsinh(points: Floats, out: Floats) -> None:
    for at in range(points.size):
        x = points[at]
        size, squared = abs(x), 1 / (1 + x * x)
        first = math.sqrt(squared)
        rest = size * size * first / (1 + first) if size < 1e100 else size  # √(1 + x²) - 1
        out[0, at], out[1, at] = math.copysign(log_of_sum(1.0, size + rest), x), first
        out[2, at], out[3, at] = -x * first * squared, (2 - 3 * squared) * first * squared


@differentiable
def log_normal_cdf(x: Any) -> Iterator[Any]:
    yield special.log_ndtr(x)
    hazard = math.sqrt(2 / math.pi) / special.erfcx(-x / math.sqrt(2))
    yield hazard
    second = -hazard * (x + hazard)
    yield second
    yield -second * (x + hazard) - hazard * (1 + second)


@differentiable
def log_gumbel_cdf(x: Any) -> Iterator[Any]:
    """Return log(1 - exp(-eˣ))."""
    inside = np.clip(x, -600, 6.5)  # below this the function is x, and above it 0
    rate = np.exp(inside)
    yield np.log(-np.expm1(-rate)) + np.minimum(x - inside, 0)
    first = rate / np.expm1(rate)
    yield first
    second = first * (1 - rate - first)
    yield second
    yield second * (1 - rate - first) - first * (rate + second)


@differentiable
def normal_quantile_of_log(x: Any) -> Iterator[Any]:
    """Return Φ⁻¹(eˣ)."""
    yield (q := special.ndtri_exp(x))
    yield (ratio := math.sqrt(math.pi / 2) * special.erfcx(-q / math.sqrt(2)))
    rise = 1 + q * ratio
    yield ratio * rise
    yield ratio * (rise * rise + ratio * (ratio + q * rise))


@differentiable
def log_exprel(x: Any) -> Iterator[Any]:
    """Return log((eˣ - 1)/x), which is x/2 plus an even function."""
    is_small = np.abs(x) < _SMALL
    near, far = np.where(is_small, x, 0.0), np.where(is_small, 1.0, np.abs(x))
    sign, rest = np.sign(x), -np.expm1(-far)
    curvature = (1 - rest) / rest**2
    beyond = (
        np.maximum(x, 0) + np.log(rest / far),
        0.5 + sign * (1 / rest - 0.5 - 1 / far),
        far**-2.0 - curvature,
        sign * (curvature * (2 / rest - 1) - 2 * far**-3.0),
    )
    for order, values in enumerate(beyond):
        yield np.where(is_small, _LOG_EXPREL.deriv(order)(near), values)


@differentiable
def finite_exp(x: Any) -> Iterator[Any]:
    """Return eˣ, capped so that zero times it is zero."""
    yield from [np.exp(np.minimum(x, 600))] * 4


@compiled
@kernel
def stirling_error(points: Floats, series: Floats) -> None:
    """This is log Γ(x) - (x - ½) log x + x - ½ log 2π.

    Ratios of gamma functions that are written with it stay precise at large arguments.
    """
    for at in range(points.size):
        x = points[at] if points[at] > 0 else math.nan
        z, product, sum1, sum2, sum3 = x, 1.0, 0.0, 0.0, 0.0
        while z < _SERIES_FROM:  # Γ(x) = Γ(z) / (x (x + 1) ... (z - 1))
            inverse = 1 / z
            product *= z
            sum1, sum2, sum3 = sum1 + inverse, sum2 + inverse**2, sum3 + inverse**3
            z += 1
        w = 1 / z
        value, first, second, third, power, term = 0.0, 0.0, 0.0, 0.0, 1, w
        for coefficient in _STIRLING:
            value += coefficient * term
            first -= coefficient * power * term * w
            second += coefficient * power * (power + 1) * term * w**2
            third -= coefficient * power * (power + 1) * (power + 2) * term * w**3
            power, term = power + 2, term * w * w
        if z > x:
            v, log_x, log_z = 1 / x, math.log(x), math.log(z)
            value += (z - 0.5) * log_z - (x - 0.5) * log_x - (z - x) - math.log(product)
            first += log_z - log_x + 0.5 * (v - w) - sum1
            second += w - v + 0.5 * (w**2 - v**2) + sum2
            third += v**2 - w**2 + v**3 - w**3 - 2 * sum3
        series[0, at], series[1, at], series[2, at], series[3, at] = value, first, second, third
