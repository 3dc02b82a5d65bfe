"""Polynomial pieces: those of B-splines, and the values of any."""

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.runtime.kernel import kernel


def polynomials(knots: Floats, degree: int) -> Floats:
    """The Cox-de Boor recursion on polynomials in each interval's own coordinate, from 0 to 1.

    The result is indexed by interval, power and basis function.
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
    """How many knots lie below each value. Counting a few has no branches, and is many times faster than bisecting."""
    counts = np.zeros(np.size(u), dtype=np.int64)
    _count_below(knots, np.ravel(u), counts)
    return counts.reshape(np.shape(u))


@kernel
def _count_below(knots: Floats, u: Floats, counts: Ints) -> None:
    for knot in knots:
        for at in range(u.size):
            counts[at] += knot < u[at]


def horner(pieces: Floats, piece: Ints, local: Floats) -> Floats:
    """Functions along a new last axis, from their polynomials by power, piece and function.

    That axis is the slowest in memory, so that each function's values lie together.
    """
    values = np.empty((pieces.shape[-1], np.size(local)))
    _fill_polynomials(tuple(np.ascontiguousarray(pieces)), np.ravel(piece), np.ravel(local), values)
    return np.moveaxis(values.reshape(len(values), *np.shape(local)), 0, -1)


@kernel
def _fill_polynomials(powers: tuple[Floats, ...], piece: Ints, local: Floats, out: Floats) -> None:
    """The compiler knows a tuple's length, and so unrolls the loop over powers."""
    for j in range(len(out)):
        for at in range(local.size):
            own = np.uint64(piece[at])
            value = powers[-1][own, j]
            for power in range(len(powers) - 2, -1, -1):
                value = value * local[at] + powers[power][own, j]
            out[j, at] = value
