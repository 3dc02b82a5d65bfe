"""B-splines as piecewise polynomials, and the monotone spline that is built on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.kernel import kernel


def polynomials(knots: Floats, degree: int) -> Floats:
    """Return the B-splines' polynomials, by the Cox-de Boor recursion, in each interval's coordinate from 0 to 1.

    The result has shape (intervals, degree + 1, degree + 1), indexed by interval, power and basis function.
    """
    intervals = np.arange(degree, knots.size - degree - 1)[:, None, None]
    left, width = knots[intervals], knots[intervals + 1] - knots[intervals]
    pieces = np.zeros((intervals.size, degree + 1, degree + 1))
    pieces[:, 0, 0] = 1
    for order in range(1, degree + 1):
        low, high = (knots[intervals + np.arange(1 - order, 1)], knots[intervals + np.arange(1, order + 1)])
        lower = pieces[:, :, :order]
        rising = lower * ((left - low) / (high - low))
        rising[:, 1:] += lower[:, :-1] * (width / (high - low))
        lower -= rising
        pieces[:, :, 1 : order + 1] += rising
    return pieces


def piece_of(knots: Floats, u: Floats) -> Ints:
    """Return the number of knots below each value of u. With few knots, counting is much faster than bisection."""
    counts = np.zeros(np.size(u), dtype=np.int64)
    _count_below(knots, np.ravel(u), counts)
    return counts.reshape(np.shape(u))


@kernel
def _count_below(knots: Floats, u: Floats, counts: Ints) -> None:
    for knot in knots:
        for at in range(u.size):
            counts[at] += knot < u[at]


def horner(pieces: Floats, piece: Ints, local: Floats) -> Floats:
    """Evaluate polynomials of shape (powers, pieces, functions) by Horner's rule, at `local` within each `piece`.

    The functions form a new last axis. It is the slowest in memory, so that each function's values are contiguous.
    """
    values = np.empty((pieces.shape[-1], np.size(local)))
    _fill_polynomials(tuple(np.ascontiguousarray(pieces)), np.ravel(piece), np.ravel(local), values)
    return np.moveaxis(values.reshape(len(values), *np.shape(local)), 0, -1)


@kernel
def _fill_polynomials(powers: tuple[Floats, ...], piece: Ints, local: Floats, out: Floats) -> None:
    """Fill `out` by Horner's rule. The powers are a tuple, whose known length lets the compiler unroll their loop."""
    for j in range(len(out)):
        for at in range(local.size):
            own = np.uint64(piece[at])
            value = powers[-1][own, j]
            for power in range(len(powers) - 2, -1, -1):
                value = value * local[at] + powers[power][own, j]
            out[j, at] = value


@dataclass(frozen=True, eq=False)
class MonotoneSpline:
    """Functions Bⱼ ≥ 0 that sum to 1 on the whole line, and their integrals Rⱼ from the `anchor`.

    Any positive mixture of the Rⱼ is an increasing natural cubic spline, and an even one is a straight line.
    """

    knots: Floats  # including the two boundary knots
    anchor: float

    @property
    def size(self) -> int:
        return max(self.knots.size - 1, 1)

    def functions(self, u: Floats, integrals: int = 0) -> Floats:
        """Return the Bⱼ along a new last axis, integrated `integrals` times. A negative number differentiates them."""
        return next(self.series(u, integrals))

    def series(self, u: Floats, integrals: int) -> Iterator[Floats]:
        """Yield `functions`, and then each of their derivatives."""
        piece = piece_of(self.knots, u)
        local = u - self._origins[piece]
        for order in range(integrals, -3, -1):
            yield horner(self._pieces[order], piece, local)

    @cached_property
    def _origins(self) -> Floats:
        return np.append(self.knots[0], self.knots)

    @cached_property
    def _pieces(self) -> dict[int, Floats]:
        """Return the polynomials of each order, (powers, pieces, functions), in the distance from a piece's origin."""
        widths, level = np.diff(self._origins), np.zeros((3, self.knots.size + 1, self.size))
        level[0, 0, 0] = level[0, -1, -1] = 1
        # These are the quadratic B-splines, with the two at each end added together so that they can level off.
        for piece, own in enumerate(polynomials(np.pad(self.knots, 2, mode="edge"), 2), 1):
            merged = np.eye(self.size)[np.clip(piece - 2 + np.arange(3), 0, self.size - 1)]
            level[:, piece] = own @ merged / widths[piece] ** np.arange(3)[:, None]
        pieces = {0: level, -1: level[1:] * np.array([1, 2])[:, None, None], -2: 2 * level[2:]}
        home, every = np.searchsorted(self.knots, [self.anchor]), np.arange(widths.size)
        for order in (1, 2):
            lower = pieces[order - 1]
            own = np.concatenate([0 * lower[:1], lower / np.arange(1, len(lower) + 1)[:, None, None]])
            own[0, 1:] = horner(own, every, widths).cumsum(axis=0)
            own[0] -= horner(own, home, self.anchor - self._origins[home])
            pieces[order] = own
        return pieces
