"""The monotone spline, which serves baselines, transformations of a response, link corrections and shapes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nestla.arrays import Floats
from nestla.calculus.pieces import horner, piece_of, polynomials


@dataclass(frozen=True, eq=False)
class MonotoneSpline:
    """Functions Bⱼ ≥ 0 that sum to 1 on the whole line, and their integrals Rⱼ from the `anchor`.

    Any positive mixture of the Rⱼ is an increasing natural cubic spline, and an even one is a straight line.
    """

    knots: Floats  # those at the boundary too
    anchor: float

    @property
    def size(self) -> int:
        return max(self.knots.size - 1, 1)

    def functions(self, u: Floats, integrals: int = 0) -> Floats:
        """The Bⱼ along a new last axis, integrated some number of times. A negative number differentiates them."""
        return next(self.series(u, integrals))

    def series(self, u: Floats, integrals: int) -> Iterator[Floats]:
        """`functions`, and then each of their derivatives."""
        piece = piece_of(self.knots, u)
        local = u - self._origins[piece]
        for order in range(integrals, -3, -1):
            yield horner(self._pieces[order], piece, local)

    @cached_property
    def _origins(self) -> Floats:
        return np.append(self.knots[0], self.knots)

    @cached_property
    def _pieces(self) -> dict[int, Floats]:
        """Polynomials in the distance from each piece's origin, by power, piece and function."""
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
