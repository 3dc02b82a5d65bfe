"""Tests on residuals that should be independent standard normals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from nestla.numerics.arrays import Floats, Ints

_FEWEST_IN_A_CELL, _ROWS_FOR_A_SPREAD = 3, 20
_SHAPES = 6


class Test(NamedTuple):
    statistic: float
    p_value: float


def distance_from_normal(z: Floats) -> Test:
    """Neyman's smooth test. The distance is the root mean square of the probabilities' density around 1."""
    orders = np.arange(_SHAPES + 1)
    shapes = np.polynomial.legendre.legvander(2 * ndtr(z) - 1, _SHAPES).mean(axis=0)
    squares = float((np.square(shapes) * (2 * orders + 1))[1:].sum())
    return Test(squares**0.5, float(chdtrc(_SHAPES, squares * z.size)))


def excess_of(found: float, expected: float, variance: float) -> Test:
    """The ratio of two counts, and the chance of one so large if it is Poisson in shape but has this variance."""
    scale = max(variance, 1e-12) / max(expected, 1e-12)
    at_least = 1 - chdtrc(2 * found / scale, 2 * expected / scale) if found else 1.0
    return Test(found / max(expected, 1e-12), float(at_least))


def sizes_of(z: Floats) -> Floats:
    """The size of each residual, as a standard normal again."""
    return -ndtri((2 * ndtr(-np.abs(z))).clip(1e-16, 1 - 1e-6))


def cells_of(coordinates: Sequence[Floats], groups: Ints, wanted: float) -> Ints:
    """About so many boxes in each group, cut at the quantiles of each coordinate."""
    wanted = min(wanted, groups.size / (groups.max() + 1) / _FEWEST_IN_A_CELL)
    cuts, cells = max(round(wanted ** (1 / len(coordinates))), 2), groups
    for values in coordinates:
        cells = cells * cuts + np.searchsorted(np.quantile(values, np.arange(1, cuts) / cuts), values)
    return np.unique(cells, return_inverse=True)[1]


def pattern_among(cells: Ints, z: Floats, used: float, loadings: Floats | float = 1.0) -> Test:
    """The share of the variance that lies between cells beyond chance, given the degrees of freedom already `used`.

    A full cell is measured by its own spread, so that a changing spread is not taken for a pattern.
    """
    z = z - z.mean()
    squares = np.bincount(cells, np.square(loadings * z))
    pooled = np.bincount(cells, np.broadcast_to(np.square(loadings), z.shape)) * z.var()
    is_filled, trust = pooled > 0, np.bincount(cells) / (np.bincount(cells) + _ROWS_FOR_A_SPREAD)
    variances = trust * squares + (1 - trust) * pooled
    between = float((np.square(np.bincount(cells, loadings * z)) / variances)[is_filled].sum())
    freedom = max(is_filled.sum() - used, 1.0)
    return Test(max(between - freedom, 0) / z.size, float(chdtrc(freedom, between)))
