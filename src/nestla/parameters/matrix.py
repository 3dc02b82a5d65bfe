"""The working coordinates of a whole covariance matrix."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints

# Less of an effect's variance than this cannot be told from rounding in the matrix's entries.
_SMALLEST_SHARE = 1e-13


@dataclass(frozen=True, eq=False)
class CovarianceEntry:
    """θ holds the variances and then the covariances. The entries of one matrix share one instance."""

    width: int
    smallest: float  # a variance that stands for zero

    @property
    def places(self) -> tuple[Ints, Ints]:
        """The row and column of each entry, in the lower triangle."""
        return _places(self.width)

    def frame(self, theta: Floats) -> "PivotedLDL":
        """Σ = LDLᵀ, taking the effect with the most variance left at each stage."""
        rows, cols = self.places
        left = np.empty((self.width, self.width))
        left[rows, cols] = left[cols, rows] = theta
        floors = np.maximum(_SMALLEST_SHARE * left.diagonal(), self.smallest)
        waiting, order = np.ones(self.width, dtype=bool), []
        loadings, variances = np.zeros_like(left), np.zeros(self.width)
        for stage in range(self.width):
            order.append(pivot := int(np.where(waiting, left.diagonal(), -np.inf).argmax()))
            variances[stage] = max(left[pivot, pivot], floors[pivot])
            loadings[waiting, stage] = (left[waiting, pivot] / variances[stage]).clip(-1, 1)
            loadings[pivot, stage], waiting[pivot] = 1, False
            left -= variances[stage] * np.outer(loadings[:, stage], loadings[:, stage])
        pairs = slice(self.width, None)
        return PivotedLDL(loadings, variances, floors[order], np.array(order)[rows[pairs]], cols[pairs])


@cache
def _places(width: int) -> tuple[Ints, Ints]:
    diagonal, (cols, rows) = np.arange(width), np.triu_indices(width, 1)
    return np.concatenate([diagonal, rows]), np.concatenate([diagonal, cols])


class PivotedLDL(NamedTuple):
    """Local coordinates: a relative change in each entry of D, and then a change in each of L.

    Σ is linear in D, so a singular matrix is just a variance of zero. Pivoting afresh at every
    point keeps L's entries within ±1, where no fixed order could.
    """

    loadings: Floats
    variances: Floats
    floors: Floats
    effects: Ints  # the row of each free entry of L
    stages: Ints  # and its column

    def moved(self, step: Floats | None = None) -> Floats:
        """Σ, after any step."""
        loadings, variances = self.loadings.copy(), self.variances
        if step is not None:
            loadings[self.effects, self.stages] += step[variances.size :]
            variances = variances * (1 + step[: variances.size])
        return loadings * variances @ loadings.T

    def jacobian(self) -> Floats:
        """The derivative of Σ in each coordinate."""
        columns, scaled = self.loadings.T, (self.loadings * self.variances).T
        halves = np.concatenate([0.5 * columns, np.eye(len(columns))[self.effects]])[:, :, None]
        halves = halves * np.concatenate([scaled, scaled[self.stages]])[:, None, :]
        return halves + halves.mT

    def bend(self, slope: Floats) -> Floats:
        """The second derivatives in L of a function that is linear in Σ, with the given slope."""
        width, same_stage = self.variances.size, self.stages[:, None] == self.stages
        bend = np.zeros((width + self.effects.size,) * 2)
        bend[width:, width:] = 2 * self.variances[self.stages] * slope[np.ix_(self.effects, self.effects)] * same_stage
        return bend
