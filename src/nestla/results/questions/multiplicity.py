"""This module adjusts the p-values and intervals of a family of comparisons for their number."""

from functools import lru_cache

import numpy as np
from scipy.special import fdtrc, ndtri

from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.calculus.quadrature import even_points
from nestla.results.estimates import t_quantile

ADJUSTMENTS = ("auto", "holm", "bonferroni", "none")
_DIRECTIONS = 2**14  # More give an adjusted p-value more digits, and take longer.
_BINS = 160  # More hold the directions' reach more finely, and each costs a tail of F for every comparison.
# Half of the directions are stretched by this towards one comparison each. More resolves smaller p-values, at the cost
# of moderate ones.
_STRETCH = 6.0
_BATCH_NUMBERS = 2**21  # Larger batches of directions are quicker, and take more memory.
_DF_POINTS = 4  # A critical value is interpolated between this many degrees of freedom, which each cost a search.
_SEARCH_POINTS = 12  # It is read from this many tail probabilities. More give it more digits.


def adjusted(adjust: str, p_values: Floats, df: Floats, loadings: Floats, level: float) -> tuple[Floats, Floats]:
    """Return the adjusted p-values of q comparisons, and the level at which each has its simultaneous interval.

    The comparisons' errors are the `loadings` (q, r) times independent ones. Holm's (1979) method has no intervals of
    its own, and takes Bonferroni's.
    """
    count = p_values.size
    if adjust == "none" or count < 2:
        return p_values, np.full(count, level)
    bonferroni, levels = np.minimum(count * p_values, 1), np.full(count, 1 - (1 - level) / count)
    if adjust == "bonferroni":
        return bonferroni, levels
    if adjust == "holm":
        order, stepped = np.argsort(p_values), np.empty(count)
        stepped[order] = np.maximum.accumulate(p_values[order] * np.arange(count, 0, -1))
        return np.minimum(stepped, 1), levels
    largest, statistics = LargestT(loadings), -t_quantile(df, np.maximum(p_values / 2, 1e-300))
    return largest.tail(statistics, df).clip(p_values, bonferroni), 1 - largest.level_of_each(1 - level, df)


class LargestT:
    """This is the distribution of the largest absolute value in a multivariate t, as in Tukey's and Dunnett's tests.

    The errors are a radius times a direction (Genz and Bretz 2009). The radius is integrated exactly, by the F
    distribution, and the directions by fixed quasi-random points. So the same call always gives the same numbers.
    """

    def __init__(self, loadings: Floats) -> None:
        units = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)
        self._count, self._rank = units.shape
        points = _normal_points(self._rank)
        batches = np.array_split(np.arange(_DIRECTIONS), 1 + _DIRECTIONS * self._count // _BATCH_NUMBERS)
        reach, weights = np.concatenate([self._reach(units, points[own], own) for own in batches], axis=1)
        # Each direction is shared between its two nearest bins, so that the result is continuous in the loadings.
        self._reaches = np.linspace(reach.min() * (1 - 1e-9), 1, _BINS)
        places = np.interp(reach, self._reaches, np.arange(_BINS))
        below = np.minimum(places.astype(np.int64), _BINS - 2)
        shares = np.bincount(below, weights * (below + 1 - places), _BINS)
        shares += np.bincount(below + 1, weights * (places - below), _BINS)
        self._weights = shares / shares.sum()

    def _reach(self, units: Floats, points: Floats, numbers: np.ndarray) -> Floats:
        """Return each direction's largest cosine with a comparison, and its importance weight, as (2, directions)."""
        towards, is_stretched = units[numbers % self._count], numbers >= _DIRECTIONS // 2
        points = points + ((_STRETCH - 1) * is_stretched * np.vecdot(points, towards))[:, None] * towards
        squares = np.square(points / np.linalg.norm(points, axis=1, keepdims=True) @ units.T)
        # A stretched direction has the angular central Gaussian density (Tyler 1987).
        densities = (1 - (1 - _STRETCH**-2) * squares) ** (-self._rank / 2) / _STRETCH
        return np.array([np.sqrt(squares.max(axis=1)), 1 / (1 + densities.mean(axis=1))])

    def tail(self, statistics: Floats, df: Floats) -> Floats:
        """Return the probability that the largest exceeds each of some statistics, on its degrees of freedom."""
        ratios = np.square(statistics[:, None] / self._reaches) / self._rank
        return np.asarray(fdtrc(self._rank, np.minimum(df, 1e9)[:, None], ratios) @ self._weights)

    def level_of_each(self, alpha: float, df: Floats) -> Floats:
        """Return, for each df, the unadjusted p-value of the statistic that the largest exceeds with chance alpha."""
        inverses, logs = np.linspace(1 / df.max(), 1 / df.min(), _DF_POINTS), []
        candidates = np.geomspace(alpha / self._count, alpha, _SEARCH_POINTS)
        for inverse in (inverses := np.unique(inverses.round(6))):
            own = np.full(_SEARCH_POINTS, 1 / inverse if inverse else np.inf)
            tails = self.tail(-t_quantile(own, candidates / 2), own)
            logs.append(np.interp(np.log(alpha), np.log(tails), np.log(candidates)))
        return np.asarray(np.exp(np.interp(1 / df, inverses, logs)))


@lru_cache(maxsize=4)
def _normal_points(size: int) -> Floats:
    return read_only(ndtri(even_points(2 * _DIRECTIONS, size)[::2]))
