"""Working coordinates for an unstructured covariance matrix Σ of w random effects."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints

# A conditional variance below this share of the effect's variance is lost to rounding in the entries of Σ.
_SMALLEST_SHARE = 1e-13


@dataclass(frozen=True, eq=False)
class CovarianceEntry:
    """Marks a hyperparameter as an entry of Σ. All entries of one matrix share one instance.

    θ holds the w variances, followed by the covariances.
    """

    width: int
    smallest: float  # a variance that stands for zero

    @property
    def places(self) -> tuple[Ints, Ints]:
        """Return the row and the column of each entry in the lower triangle, each of shape (w(w + 1)/2,)."""
        return _places(self.width)

    def frame(self, theta: Floats) -> "PivotedLDL":
        """Factorise Σ = LDLᵀ, pivoting on the largest remaining variance. `theta` has shape (w(w + 1)/2,)."""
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


def vine_root(thetas: Floats, width: int) -> Floats:
    """Return the Cholesky factor (..., w, w) of Σ, from the w log variances and the logits of partial correlations.

    The correlation of i < j is conditional on all before i, so every θ gives a valid Σ. This is the C-vine of
    Lewandowski, Kurowicka and Joe (2009).
    """
    rows, cols = (index[width:] for index in _places(width))
    halves = np.zeros((*thetas.shape[:-1], width, width))
    halves[..., rows, cols] = thetas[..., width:] / 2
    kept = 1 / np.cosh(halves)  # the root of 1 - r², which keeps its digits as r nears ±1
    return np.exp(thetas[..., :width, None] / 2) * kept.cumprod(axis=-1) / kept * (np.tanh(halves) + np.eye(width))


def vine_row_changes(theta: Floats, root: Floats) -> tuple[Ints, Floats]:
    """Return the one row (m,) of a `vine_root` that each entry of θ (m,) changes, and its derivative there, (m, w)."""
    width = len(root)
    rows, cols = _places(width)
    pairs, partials = np.arange(width, rows.size), np.tanh(theta[width:, None] / 2)
    later = root[rows[pairs]] * (np.arange(width) > cols[pairs, None])
    changes = 0.5 * np.vstack([root, -partials * later])
    changes[pairs, cols[pairs]] = 0.5 * np.linalg.norm(later, axis=1) / np.cosh(theta[width:] / 2)
    return rows, changes


def reported_entries(roots: Floats) -> Floats:
    """Return the log variances and the logits of the correlations, (k, m), of the Σ that have these roots (k, w, w)."""
    sds = np.linalg.norm(roots, axis=2, keepdims=True)
    rows, cols = np.triu_indices(roots.shape[1], 1)
    first, second = (roots / sds)[:, rows], (roots / sds)[:, cols]
    # For unit vectors this ratio is (1 + r)/(1 - r), and it keeps its digits as r nears ±1.
    odds = np.square(first + second).sum(axis=2) / np.square(first - second).sum(axis=2)
    return np.log(np.hstack([np.square(sds[..., 0]), odds]))


class PivotedLDL(NamedTuple):
    """Local coordinates for Σ = LDLᵀ: a relative change in each entry of D, then a change in each free entry of L.

    Σ is linear in D, so a singular matrix is just a variance of zero. Pivoting again at every point keeps the entries
    of L within ±1, which no fixed order could do.
    """

    loadings: Floats  # L, (w, w)
    variances: Floats  # the diagonal of D, (w,)
    floors: Floats  # the least value of each variance, (w,)
    effects: Ints  # the row of each free entry of L
    stages: Ints  # and its column

    def moved(self, step: Floats | None = None) -> Floats:
        """Return Σ, of shape (w, w), after an optional step of shape (w(w + 1)/2,) in the local coordinates."""
        loadings, variances = self.loadings.copy(), self.variances
        if step is not None:
            loadings[self.effects, self.stages] += step[variances.size :]
            variances = variances * (1 + step[: variances.size])
        return loadings * variances @ loadings.T

    def jacobian(self) -> Floats:
        """Return the derivative of Σ in each coordinate, with shape (w(w + 1)/2, w, w)."""
        columns, scaled = self.loadings.T, (self.loadings * self.variances).T
        halves = np.concatenate([0.5 * columns, np.eye(len(columns))[self.effects]])[:, :, None]
        halves = halves * np.concatenate([scaled, scaled[self.stages]])[:, None, :]
        return halves + halves.mT

    def bend(self, gradient: Floats) -> Floats:
        """Return the Hessian, in the entries of L, of a function that is linear in Σ with the given (w, w) gradient.

        The result has a row and a column for every coordinate, and those for D are zero.
        """
        width, same_stage = self.variances.size, self.stages[:, None] == self.stages
        hessian = np.zeros((width + self.effects.size,) * 2)
        hessian[width:, width:] = (
            2 * self.variances[self.stages] * gradient[np.ix_(self.effects, self.effects)] * same_stage
        )
        return hessian
