"""This module builds the low-rank thin-plate splines of Wood (2003, JRSS B 65, 95-114)."""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
import scipy

from nestla.data.source import Ranked
from nestla.data.table import sorted_distinct
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.terms.smooths.bspline import BSpline, Spectrum

# Knots are chosen among at most this many points. More points represent the data better, and take longer to search.
_CANDIDATES = 10_000
# This many distances are computed at a time. Larger batches need fewer calls, but fall out of the cache.
_BATCH = 2**15
# Functions whose energy is below this share of the largest are dropped. A lower share keeps more, with more rounding.
_NEGLIGIBLE = 1e-13


def polynomial_count(dimensions: int, order: int) -> int:
    """Return how many polynomials a penalty on derivatives of this order leaves unpenalised."""
    return math.comb(order + dimensions - 1, dimensions)


def candidates(distinct: Ranked, extremes: Callable[[], Floats]) -> Floats:
    """Return the points (points, dimensions) on which to build a thin plate.

    They are all the distinct points or, if those are many, a sample of them and the `extremes`.
    """
    if len(distinct) <= _CANDIDATES:
        return distinct[np.arange(len(distinct))].reshape(len(distinct), -1)
    sample = distinct[np.random.default_rng(0).choice(len(distinct), _CANDIDATES, replace=False)]
    return sorted_distinct(np.concatenate([sample, extremes()]).reshape(-1, sample[0].size))


def outermost(points: Floats) -> Floats:
    """Return the rows of `points` (n, d) with the least and greatest value of each coordinate, as (2d, d).

    Ties are broken by the other coordinates, so that the order of the rows does not matter.
    """
    return np.array(
        [sorted_distinct(points[values == end])[0] for values in points.T for end in (values.min(), values.max())]
    )


class ThinPlate:
    """At most `k` functions that are orthonormal over `points` (n, d) and diagonalise the penalty. The first is 1.

    They span the polynomials and the leading eigenvectors of the radial functions' matrix. If the points outnumber the
    knots, each knot weighs as much as the points nearest to it (Nyström's method).
    """

    def __init__(
        self, order: int, center: Floats, radius: float, scaled_knots: Floats, weights: Floats, penalties: Floats
    ) -> None:
        """Take `weights` (knots + monomials, k) on the radial functions and the monomials, and `penalties` (k,)."""
        require(len(scaled_knots) and 2 * order > center.size, "a thin plate needs knots, and a high enough order")
        require_shape(scaled_knots, len(scaled_knots), center.size)
        require_shape(weights, len(scaled_knots) + polynomial_count(center.size, order), penalties.size)
        self.order, self.center, self.radius = order, center, radius
        self.scaled_knots, self.weights, self.penalties = scaled_knots, weights, penalties

    @classmethod
    def learn(cls, points: Floats, k: int, order: int, most_knots: int) -> Self:
        center = points.mean(axis=0)
        radius = np.abs(points - center).max()  # one for all covariates, which share a unit
        knots, shares = _spread_knots((points - center) / radius, most_knots)
        root = np.sqrt(shares)[:, None]

        monomials = _monomials(knots, order)
        to_free = _orthonormalising(monomials, shares)
        free = root * monomials @ to_free
        radial = root * _radial(knots, knots, order) * root.T
        values, vectors = np.linalg.eigh(radial)
        leading = vectors[:, np.argsort(-np.abs(values))[:k]]
        # Only sums of radial functions whose weights are orthogonal to the polynomials have a finite penalty.
        allowed = leading @ np.linalg.svd(free.T @ leading)[2][free.shape[1] :].T
        energies, rotation = np.linalg.eigh(allowed.T @ radial @ allowed)
        distinct = energies > _NEGLIGIBLE * np.abs(values).max()
        penalised = allowed @ rotation[:, distinct] / np.sqrt(energies[distinct])
        overlap = free.T @ radial @ penalised
        _, sizes, rotation = np.linalg.svd(radial @ penalised - free @ overlap, full_matrices=False)
        weights = np.block(
            [
                [np.zeros(free.shape), root * penalised @ rotation.T / sizes],
                [to_free, -to_free @ overlap @ rotation.T / sizes],
            ]
        )
        return cls(order, center, radius, knots, weights, np.concatenate([np.zeros(free.shape[1]), sizes**-2]))

    def evaluate(self, points: Floats) -> Floats:
        """Return the functions' values (n, k) at `points` (n, d)."""
        points, count = (points - self.center) / self.radius, len(self.scaled_knots)
        values, step = _monomials(points, self.order) @ self.weights[count:], max(_BATCH // count, 32)
        for start in range(0, len(points), step):
            radial = _radial(points[start : start + step], self.scaled_knots, self.order)
            values[start : start + step] += radial @ self.weights[:count]
        return values

    @property
    def knots(self) -> Floats:
        return self.center + self.radius * self.scaled_knots


def _monomials(points: Floats, order: int) -> Floats:
    powers = (combinations_with_replacement(range(points.shape[1]), degree) for degree in range(order))
    return np.column_stack([points[:, factors].prod(axis=1) for each in powers for factors in each])


def _radial(points: Floats, knots: Floats, order: int) -> Floats:
    """Return the penalty's Green function (n, knots) from `points` (n, d) to the knots, up to a factor."""
    dimensions = points.shape[1]
    squares = scipy.spatial.distance.cdist(points, knots, "sqeuclidean")
    squares += np.finfo(float).tiny
    values = np.sqrt(squares) if dimensions % 2 else np.log(squares)
    for _ in range((2 * order - dimensions) // 2):
        values *= squares
    return values if (order + (dimensions - 1) // 2) % 2 == 0 else -values


class ThinPlateCurve(BSpline):
    """A thin-plate spline in one covariate. It is a polynomial between its knots, so B-splines give it sparse rows."""

    def __init__(self, distinct: Ranked, k: int, order: int, most_knots: int) -> None:
        points = candidates(distinct, lambda: distinct[[0, -1]])
        plate, degree = ThinPlate.learn(points, k, order, most_knots), 2 * order - 1
        breaks = np.sort(plate.knots[:, 0])
        super().__init__(breaks, degree, is_cyclic=False)
        # Interpolation at averages of neighbouring knots is stable however uneven those are.
        sites = np.convolve(np.pad(breaks, degree - 1, "edge"), np.full(degree, 1 / degree), "valid")
        rows = Strip(*self.evaluate(sites)).times(np.eye(self.size))
        self._spectrum = Spectrum(np.linalg.solve(rows, plate.evaluate(sites[:, None])), plate.penalties)

    def spectrum(self, order: int) -> Spectrum:
        return self._spectrum


def _spread_knots(points: Floats, most: int) -> tuple[Floats, Floats]:
    """Choose up to `most` knots among `points` (n, d), by farthest-point sampling (Gonzalez 1985).

    Return the knots (knots, d), and the share (knots,) of the points that is nearest to each.
    """
    if len(points) <= most:
        return points, np.full(len(points), 1 / len(points))
    chosen, nearest, gaps = [0], np.zeros(len(points), dtype=np.int64), np.full(len(points), np.inf)
    # On a grid distances tie, and the tie must not be left to rounding, which depends on the units.
    tilt = 1 + 1e-6
    for index in range(most):
        squares = scipy.spatial.distance.cdist(points[chosen[-1:]], points, "sqeuclidean")[0]
        nearest[squares * tilt < gaps] = index
        np.minimum(gaps, squares, out=gaps)
        chosen.append(int(np.argmax(gaps * tilt >= gaps.max())))
    shares = np.bincount(nearest, minlength=most) / len(points)
    return points[chosen[:most]][shares > 0], shares[shares > 0]


def _orthonormalising(monomials: Floats, shares: Floats) -> Floats:
    """Return combinations (q, rank) of `monomials` (knots, q) that are orthonormal under the weights `shares`.

    The first is the constant 1. The rank is below q if the points lie on a line, for instance.
    """
    means = shares @ monomials[:, 1:]
    centred = np.sqrt(shares)[:, None] * (monomials[:, 1:] - means)
    norms = np.linalg.norm(centred, axis=0) + np.finfo(float).tiny
    _, sizes, rotation = np.linalg.svd(centred / norms, full_matrices=False)
    others = rotation[sizes > 1e-7].T / sizes[sizes > 1e-7] / norms[:, None]
    return np.block([[np.ones((1, 1)), -means[None] @ others], [np.zeros((len(others), 1)), others]])
