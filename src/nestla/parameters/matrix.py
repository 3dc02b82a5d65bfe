"""Working coordinates for an unstructured covariance matrix Σ of w random effects."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints, as_stack
from nestla.numerics.runtime.kernel import kernel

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
        """Factorise Σ = LDLᵀ, pivoting on the largest remaining variance. `theta` has shape (..., w(w + 1)/2)."""
        (rows, cols), shape = self.places, (*theta.shape[:-1], self.width)
        (left, loadings, pivots), (variances, floors) = np.zeros((3, *shape, self.width)), np.empty((2, *shape))
        left[..., rows, cols] = left[..., cols, rows] = theta
        stacks = as_stack(left, 2), as_stack(loadings, 2), as_stack(pivots, 2)
        _factorise_each(*stacks, as_stack(variances, 1), as_stack(floors, 1), self.smallest, np.empty(self.width))
        return PivotedLDL(loadings, variances, floors, pivots[..., rows[self.width :], :], cols[self.width :])


@kernel
def _factorise_each(
    matrices: Floats,
    loadings: Floats,
    pivots: Floats,
    variances: Floats,
    floors: Floats,
    smallest: float,
    least: Floats,
) -> None:
    """Use up k `matrices`. Row s of their `pivots` becomes the unit vector of the effect that stage s eliminates."""
    width = least.size
    for k in range(len(matrices)):
        left, lower = matrices[k], loadings[k]
        for i in range(width):
            least[i] = max(_SMALLEST_SHARE * left[i, i], smallest)  # and negative once the effect is eliminated
        for stage in range(width):
            pivot = -1
            for i in range(width):
                if not least[i] < 0 and (pivot < 0 or left[i, i] > left[pivot, pivot]):
                    pivot = i
            variance = variances[k, stage] = max(left[pivot, pivot], least[pivot])
            floors[k, stage], least[pivot], pivots[k, stage, pivot], lower[pivot, stage] = least[pivot], -1.0, 1.0, 1.0
            for i in range(width):
                if not least[i] < 0:
                    lower[i, stage] = min(max(left[i, pivot] / variance, -1.0), 1.0)
            for i in range(width):
                for j in range(width):
                    left[i, j] -= variance * (lower[i, stage] * lower[j, stage])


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
    of L within ±1, which no fixed order could do. For a stack of matrices, all but `stages` have a further first axis.
    """

    loadings: Floats  # L, (w, w)
    variances: Floats  # the diagonal of D, (w,)
    floors: Floats  # the least value of each variance, (w,)
    effects: Floats  # the row of each free entry of L, as a unit vector, (w(w - 1)/2, w)
    stages: Ints  # and its column

    def moved(self, step: Floats | None = None) -> Floats:
        """Return Σ, of shape (w, w), after an optional step of shape (w(w + 1)/2,) in the local coordinates."""
        loadings, variances, width = self.loadings, self.variances, self.variances.shape[-1]
        if step is not None:
            loadings = loadings + self.effects.mT * step[..., None, width:] @ np.eye(width)[self.stages]
            variances = variances * (1 + step[..., :width])
        return loadings * variances[..., None, :] @ loadings.mT

    def jacobian(self) -> Floats:
        """Return the derivative of Σ in each coordinate, with shape (w(w + 1)/2, w, w)."""
        scaled = self.loadings.mT * self.variances[..., None]
        halves = np.concatenate([0.5 * self.loadings.mT, self.effects], axis=-2)[..., None]
        halves = halves * np.concatenate([scaled, scaled[..., self.stages, :]], axis=-2)[..., None, :]
        return halves + halves.mT

    def bend(self, gradient: Floats) -> Floats:
        """Return the Hessian, in the free entries of L, of a function that is linear in Σ with this (w, w) gradient."""
        among = self.effects @ gradient @ self.effects.mT
        return np.asarray(2 * self.variances[..., None, self.stages] * among * (self.stages[:, None] == self.stages))
