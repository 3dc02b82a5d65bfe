"""These tests take residuals that are independent standard normals if the model is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from nestla.numerics.arrays import Floats, Ints

_FEWEST_IN_A_CELL = 3  # Smaller cells find finer patterns, but make the χ² approximation worse.
_ROWS_FOR_A_SPREAD = 20  # The pooled variance counts as this many rows of a cell. More is steadier, and less robust.
_POLYNOMIALS = 6  # More Legendre polynomials find more kinds of departure, each with less power.


class Test(NamedTuple):
    statistic: float
    p_value: float


def distance_from_normal(z: Floats) -> Test:
    """Return the smooth test of Neyman (1937) for the residuals `z` (n,).

    The statistic is the root mean square distance between the density of Φ(z) and the uniform density.
    """
    orders = np.arange(_POLYNOMIALS + 1)
    shapes = np.polynomial.legendre.legvander(2 * ndtr(z) - 1, _POLYNOMIALS).mean(axis=0)
    squares = float((np.square(shapes) * (2 * orders + 1))[1:].sum())
    return Test(squares**0.5, float(chdtrc(_POLYNOMIALS, squares * z.size)))


def excess_of(found: float, expected: float, variance: float) -> Test:
    """Return the ratio of two counts, with its upper tail probability under a Poisson law scaled to this variance."""
    scale = max(variance, 1e-12) / max(expected, 1e-12)
    at_least = 1 - chdtrc(2 * found / scale, 2 * expected / scale) if found else 1.0
    return Test(found / max(expected, 1e-12), float(at_least))


def sizes_of(z: Floats) -> Floats:
    """Return |z| (n,), transformed to be standard normal again."""
    return -ndtri((2 * ndtr(-np.abs(z))).clip(1e-16, 1 - 1e-6))


def cells_of(coordinates: Sequence[Floats], groups: Ints, wanted: float) -> Ints:
    """Return each row's cell (n,), after cutting each of the `groups` (n,) into about `wanted` cells.

    The cuts are at the quantiles of each of the `coordinates` (n,).
    """
    wanted = min(wanted, groups.size / (groups.max() + 1) / _FEWEST_IN_A_CELL)
    cuts, cells = max(round(wanted ** (1 / len(coordinates))), 2), groups
    for values in coordinates:
        cells = cells * cuts + np.searchsorted(np.quantile(values, np.arange(1, cuts) / cuts), values)
    return np.unique(cells, return_inverse=True)[1]


def pattern_among(cells: Ints, z: Floats, used: float, loadings: Floats | float = 1.0) -> Test:
    """Test whether the mean of `z` (n,), times `loadings` (n,), differs between `cells` (n,).

    The statistic is the share of the variance that lies between cells beyond chance, after the fit took `used` degrees
    of freedom. A large cell is scaled by its own variance, so that unequal variances do not look like a pattern.
    """
    z = z - z.mean()
    squares = np.bincount(cells, np.square(loadings * z))
    pooled = np.bincount(cells, np.broadcast_to(np.square(loadings), z.shape)) * z.var()
    is_filled, trust = pooled > 0, np.bincount(cells) / (np.bincount(cells) + _ROWS_FOR_A_SPREAD)
    variances = trust * squares + (1 - trust) * pooled
    between = float((np.square(np.bincount(cells, loadings * z)) / variances)[is_filled].sum())
    freedom = max(is_filled.sum() - used, 1.0)
    return Test(max(between - freedom, 0) / z.size, float(chdtrc(freedom, between)))
