"""This module builds a B-spline basis in one covariate, and its difference penalty (Eilers and Marx 1996)."""

import math
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy import linalg

from nestla.data.source import Ranked
from nestla.numerics.arrays import Floats, Ints, read_only
from nestla.numerics.calculus.splines import polynomials
from nestla.numerics.linalg.lanes import FOUR, axpy
from nestla.numerics.runtime.kernel import inlined, kernel

# A lookup table with this many cells finds a value's interval. A larger one needs fewer search steps but more cache.
_CELLS = 1024


class Spectrum(NamedTuple):
    """Orthonormal functions in which the penalty is diagonal. The first is the constant 1."""

    vectors: Floats  # (raw columns, k)
    penalties: Floats  # (k,), in increasing order


class BSpline:
    """B-splines on increasing `breaks`. Beyond the ends they repeat if cyclic, and otherwise continue linearly."""

    def __init__(self, breaks: Floats, degree: int, is_cyclic: bool) -> None:
        self._breaks, self.degree, self.is_cyclic = breaks, degree, is_cyclic
        self.size = breaks.size - 1 + degree
        self._origin, self._range = breaks[0], breaks[-1] - breaks[0]
        breaks = (breaks - self._origin) / self._range
        outer = np.arange(1, degree + 1)
        knots = np.concatenate([-outer[::-1] * breaks[1], breaks, 1 + outer * (1 - breaks[-2])])
        self._sites = np.convolve(knots[1:-1], np.full(degree, 1 / degree), "valid")  # the Greville abscissae
        # Piece 0 and the last piece are the lines beyond the ends.
        pieces, widths = polynomials(knots, degree), np.diff(breaks)
        self._pieces = np.zeros((len(pieces) + 2, degree + 1, degree + 1))
        self._pieces[1:-1], self._pieces[0, :2] = pieces, pieces[0, :2]
        self._pieces[-1, :2] = pieces[-1].sum(axis=0), np.arange(degree + 1) @ pieces[-1]
        self._starts = np.concatenate([[0], breaks, [np.nan]])
        self._guesses = np.searchsorted(breaks, np.arange(-1, _CELLS + 1) / _CELLS, side="right")
        self._rates = 1 / np.concatenate([widths[:1], widths, widths[-1:]])

    def __getstate__(self) -> tuple[Floats, int, bool]:
        return self._breaks, self.degree, self.is_cyclic

    def __setstate__(self, state: tuple[Floats, int, bool]) -> None:
        """Rebuild the kernel's tables, which would be most of a small model's pickle."""
        BSpline.__init__(self, *state)

    @property
    def breaks(self) -> Floats:
        return self._breaks

    def evaluate(self, x: Floats) -> tuple[Ints, Floats]:
        """Return the index (n,) of the first B-spline that is nonzero at `x` (n,), and the values (n, degree + 1)."""
        scaled = self._scaled(x)
        first, values = np.empty(x.size, dtype=np.int64), np.empty((x.size, self.degree + 1))
        _evaluate(
            self.degree + 1,
            self._guesses,
            self._starts,
            self._rates,
            self._pieces.ravel(),
            scaled,
            first,
            values.reshape(-1),
        )
        return first, values

    def cells(self, x: Floats, per_interval: int) -> tuple[Ints, int]:
        """Cut each interval into equal cells. Return the cell (n,) of each of `x` (n,), and the number of cells."""
        interval = self.evaluate(x)[0]
        places = interval + (self._scaled(x) - self._starts[1:].take(interval)) * self._rates[1:].take(interval)
        return (per_interval * places).astype(np.int64), per_interval * self._breaks.size

    def _scaled(self, x: Floats) -> Floats:
        scaled = (x - self._origin) / self._range
        return scaled - np.floor(scaled) if self.is_cyclic else scaled

    def spectrum(self, order: int) -> Spectrum:
        """Return the Demmler and Reinsch (1975) basis for a penalty on differences of this `order`."""
        if np.ptp(self._rates) < 1e-11 * self._rates[0]:
            return _even_spectrum(self._breaks.size, self.degree, self.is_cyclic, order)
        return self._of_differences(order)

    def _of_differences(self, order: int) -> Spectrum:
        """Return the spectrum of a penalty on the differences of the coefficients.

        Uneven spacing is divided out, which leaves lines unpenalised. Wide intervals then weigh more, because the
        effect of a skewed covariate bends most where its values crowd, and little in its tail.
        """
        size = self.size - self.degree * self.is_cyclic
        folding = np.eye(size)[np.arange(self.size) % size]
        if self.is_cyclic:
            differences = np.linalg.matrix_power(np.roll(np.eye(size), 1, axis=1) - np.eye(size), order)
            free: Floats = np.ones((size, 1))
        else:
            differences, free = self.differences(order), self._powers(order)
        return self._diagonalised(folding, differences, free)

    def differences(self, order: int) -> Floats:
        """Return the matrix (size - order, size) of the penalised differences, if the spline is not cyclic."""
        sites, differences = self._sites * (self.size - self.degree), np.eye(self.size)
        for lag in range(1, order + 1):
            spacing = ((sites[lag:] - sites[:-lag]) / lag)[:, None]
            differences = np.diff(differences, axis=0) / spacing
        return np.asarray(differences * spacing ** (order - 0.5))

    def _powers(self, count: int) -> Floats:
        """Return coefficients (size, count) that are powers of their sites.

        The first two give 1 and a straight line.
        """
        return np.vander(self._sites - 0.5, count, increasing=True)

    def _diagonalised(self, space: Floats, roughness: Floats, free: Floats) -> Spectrum:
        """Return the spectrum of the splines `space @ c` under the penalty |roughness @ c|².

        `space` has shape (size, k), `roughness` (any, k), and `free` (k, nullity) spans the penalty's null space.
        """
        root, size = np.linalg.cholesky(space.T @ self._gram() @ space, upper=True), space.shape[1]
        inverse, rank = np.linalg.inv(root), size - free.shape[1]
        _, singular, penalised = np.linalg.svd(roughness @ inverse, full_matrices=False)
        free, triangle = np.linalg.qr(root @ free)
        vectors = np.hstack([free * np.sign(triangle.diagonal()), penalised[:rank][::-1].T])
        penalties = np.concatenate([np.zeros(size - rank), singular[:rank][::-1] ** 2])
        return Spectrum(space @ inverse @ vectors, penalties)

    def _gram(self) -> Floats:
        """Return the mean products (size, size) of the basis functions, with every interval weighing the same."""
        pieces, powers = self._pieces[1:-1], np.arange(self.degree + 1)
        tiles = pieces.mT @ (1 / (powers[:, None] + powers + 1)) @ pieces / len(pieces)
        functions, gram = np.arange(len(pieces))[:, None] + powers, np.zeros((self.size, self.size))
        np.add.at(gram, (functions[:, :, None], functions[:, None, :]), tiles)
        return gram


@lru_cache(maxsize=16)
def _even_spectrum(breaks: int, degree: int, is_cyclic: bool, order: int) -> Spectrum:
    """Return the spectrum for evenly spaced breaks. It is cached, since most smooths share it."""
    return Spectrum(*map(read_only, BSpline(np.linspace(0, 1, breaks), degree, is_cyclic)._of_differences(order)))


def quantile_breaks(distinct: Ranked, intervals: int) -> Floats:
    """Return breaks (intervals + 1,) at evenly spaced quantiles of the distinct values."""
    places = np.linspace(0, len(distinct) - 1, intervals + 1)
    ranks = np.array(sorted({whole(place) for place in places.tolist() for whole in (math.floor, math.ceil)}))
    return np.interp(places, ranks, distinct[ranks])


def choose_breaks(distinct: Ranked, intervals: int) -> Floats:
    """Return even breaks (intervals + 1,), or quantiles if the values are so skewed or clumped as to waste those."""
    # A tail shifts the quantiles little. Skew and clumps crowd most of them into part of the range.
    quantiles = quantile_breaks(distinct, 16)
    if (quantiles[-1] - quantiles[0]) / 16 / median(np.diff(quantiles).tolist()) > 2.5:
        return quantile_breaks(distinct, intervals)
    return np.linspace(quantiles[0], quantiles[-1], intervals + 1)


@inlined
def _evaluate_rows(
    width: int, guesses: Ints, starts: Floats, rates: Floats, pieces: Floats, x: Floats, first: Ints, values: Floats
) -> None:
    for row in range(x.size):
        piece = guesses[np.uint64(min(x[row] * _CELLS + 1, _CELLS + 1)) if x[row] >= 0 else np.uint64(0)]
        while x[row] >= starts[np.uint64(piece + 1)]:
            piece += 1
        first[row] = min(max(piece - 1, 0), starts.size - 4)
        u = (x[row] - starts[np.uint64(piece)]) * rates[np.uint64(piece)]
        for j in range(width):
            values[np.uint64(row * width + j)] = 0
        monomial = 1.0
        for power in range(width):
            axpy(width, monomial, pieces, (piece * width + power) * width, values, row * width)
            monomial *= u


@kernel
def _evaluate(
    width: int, guesses: Ints, starts: Floats, rates: Floats, pieces: Floats, x: Floats, first: Ints, values: Floats
) -> None:
    """Fill `first` (n,) and `values` (n * width,) for the scaled `x` (n,). The cubic case is compiled separately."""
    if width == 4:
        _evaluate_rows(FOUR, guesses, starts, rates, pieces, x, first, values)
    else:
        _evaluate_rows(width, guesses, starts, rates, pieces, x, first, values)


class NaturalSpline(BSpline):
    """Cubic splines with no curvature at the ends. They have a coefficient for each break."""

    def __init__(self, breaks: Floats) -> None:
        super().__init__(breaks, 3, is_cyclic=False)

    def spectrum(self, order: int) -> Spectrum:
        """Return the spectrum of the integrated squared curvature, with the mean interval as the unit of length."""
        intervals = self.size - self.degree
        widths, each = intervals / self._rates[1:-1, None], np.arange(intervals)[:, None]
        # In an interval the curvature is a line, which its mean and its rise describe.
        quadratic, cubic = self._pieces[1:-1, 2], self._pieces[1:-1, 3]
        mean, rise = np.zeros((2, intervals, self.size))
        mean[each, each + np.arange(4)], rise[each, each + np.arange(4)] = 2 * quadratic + 3 * cubic, 6 * cubic
        natural = linalg.null_space(np.array([mean[0] - rise[0] / 2, mean[-1] + rise[-1] / 2]))
        roughness = np.vstack([mean / widths**1.5, rise / widths**1.5 / np.sqrt(12)])
        return self._diagonalised(natural, roughness @ natural, natural.T @ self._powers(2))
