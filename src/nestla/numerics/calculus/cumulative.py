"""Distribution functions computed as short sums, which is much faster than through special functions."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import gammainc

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.kernel import kernel

MOST_AMOUNTS = 50.0  # the largest rate that `poisson_gamma_cdf` takes
_LARGEST_SUMMED_COUNT = 100  # beyond this, the special function is faster than the sum
# In √x a Gamma distribution function is a sigmoid of one width, whatever its shape. Six points this far apart
# interpolate it to 1e-8.
_SPACING = 0.05
_POINTS = 6
_AMOUNTS_TABULATED = 105  # must cover the Poisson tail at the largest rate; more make the table slower to build
_NEGLIGIBLE = 1e-10  # the sum stops at terms below this, which trades accuracy for time


def count_cdf(y: Value, first: Value, a: Value, b: Value, beyond: Callable[..., Floats], *parameters: Value) -> Floats:
    """Return P(Y ≤ y), where P(0) is `first` and P(k) = (a + b/k) P(k - 1), the recursion of Panjer (1981).

    All arguments broadcast together. A large y is left to `beyond(y, *parameters)`.
    """
    shape = np.broadcast_shapes(*map(np.shape, (y, first, a, b)))
    y, first, a, b = (np.full(shape, each, dtype=float) for each in (y, first, a, b))
    is_large = ~(y <= _LARGEST_SUMMED_COUNT)
    _add_counts(np.where(is_large, 0, y).ravel(), a.ravel(), b.ravel(), first.reshape(-1))
    first[is_large] = beyond(*(np.broadcast_to(each, shape)[is_large] for each in (y, *parameters)))
    return first


@kernel
def _add_counts(y: Floats, a: Floats, b: Floats, total: Floats) -> None:
    for row in range(y.size):
        term = running = total[row]
        for k in range(1, int(max(y[row], 0)) + 1):
            term *= a[row] + b[row] / k
            running += term
        total[row] = 1.0 if running > 1 else running


def poisson_gamma_cdf(rate: Floats, reach: Floats, shape: float) -> Floats:
    """Return the chance that a Poisson number of standard Gamma amounts sum to at most `reach`. Arrays are (n,)."""
    table = _gamma_table(float(shape))
    places = np.fmin(np.sqrt(reach) / _SPACING + 0.5, len(table) - _POINTS)
    total = np.exp(-rate)
    _add_amounts(table, places, rate * (-np.expm1(-reach)) ** shape, total)
    return total


@lru_cache(maxsize=64)
def _gamma_table(shape: float) -> Floats:
    """Return P(a, x) / (1 - e⁻ˣ)ᵃ, which unlike P is smooth at zero, with a row per √x and a column per a."""
    shapes = shape * np.arange(1, _AMOUNTS_TABULATED + 1)
    x = np.square(np.arange(-2.5 * _SPACING, math.sqrt(shapes[-1]) + 5, _SPACING))[:, None]
    return np.asarray(gammainc(shapes, x) / np.maximum((-np.expm1(-x)) ** shapes, 1e-300))


@kernel
def _add_amounts(table: Floats, places: Floats, rates: Floats, total: Floats) -> None:
    for row in range(places.size):
        i = int(places[row])
        # These are Lagrange's weights, for a position between the third point and the fourth.
        t = places[row] - i
        outer, middle, inner = (t + 2) * (t - 3), (t + 1) * (t - 2), t * (t - 1)
        w0, w5 = middle * inner * (3 - t) / 120, middle * inner * (t + 2) / 120
        w1, w4 = outer * inner * (t - 2) / 24, outer * inner * (t + 1) / -24
        w2, w3 = outer * middle * (1 - t) / 12, outer * middle * t / 12
        weight = running = total[row]
        for j in range(table.shape[1]):
            weight *= rates[row] / (j + 1)
            within = w0 * table[i, j] + w1 * table[i + 1, j] + w2 * table[i + 2, j]
            within += w3 * table[i + 3, j] + w4 * table[i + 4, j] + w5 * table[i + 5, j]
            running += weight * within
            if within < _NEGLIGIBLE or (weight < _NEGLIGIBLE and j > rates[row]):
                break
        total[row] = running
