"""Finds the unpenalised columns that are linear combinations of earlier ones."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import linalg

from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis, SparseCholesky
from nestla.numerics.runtime.memory import require_memory

# A column is aliased if earlier ones leave less than this share of its sum of squares. A larger value drops columns
# that the data determine, and a smaller one keeps columns that differ only by rounding.
_TOLERANCE = 1e-10
_JITTER = 1e-13  # lets the factorisation pass an aliased column, and must be well below the tolerance
_WORTH_A_SPARSE_TRY = 300  # with more columns, a sparse factor is tried first, which usually spares the dense one


class Aliasing(NamedTuple):
    """The aliased `coefficients` are held at zero. A new row is estimable if it is orthogonal to `probe`, (p,)."""

    coefficients: Ints
    probe: Floats | None = None


def find_aliasing(structure: Structure, pattern: ArrowPattern, gram: Callable[[Sequence[int]], Floats]) -> Aliasing:
    """Return the aliased coefficients. `gram` gives XᵀX among some blocks, with no products between predictors."""
    # Fixed effects go first, so that they keep whatever they share with another term.
    blocks = sorted(enumerate(structure.blocks), key=lambda item: item[1].block.role != "fixed")
    blocks = [(index, placed) for index, placed in blocks if placed.block.parametric.size]
    flat, fixed = np.zeros((2, pattern.size), dtype=bool)
    for _, (block, _, coefficients, _) in blocks:
        flat[coefficients.start + block.flat], fixed[coefficients] = True, block.role == "fixed"
    if not flat.any() or all(placed.block.is_intercept for _, placed in blocks):
        return Aliasing(np.zeros(0, dtype=np.int64))

    chosen = np.concatenate([placed.coefficients.start + placed.block.parametric for _, placed in blocks])
    rows, cols, values = pattern.entries_among(gram([index for index, _ in blocks]), chosen)
    norms = np.sqrt(np.bincount(rows, values * (rows == cols), chosen.size))
    empty = norms == 0
    norms[empty] = 1
    values = values / norms[rows] / norms[cols] + _JITTER * (rows == cols)
    if chosen.size > _WORTH_A_SPARSE_TRY and not empty.any():
        with suppress(NotPositiveDefinite):
            if SparseCholesky(SparseAnalysis(chosen.size, rows, cols), values).pivots.min() ** 2 > 1e3 * _TOLERANCE:
                return Aliasing(np.zeros(0, dtype=np.int64))

    require_memory(3 * chosen.size**2, f"Finding the aliased ones among {chosen.size:,} fixed effects")
    matrix = np.zeros((chosen.size, chosen.size))
    matrix[rows, cols] = matrix[cols, rows] = values
    redundant = _redundant(matrix, empty)
    unestimable = redundant & flat[chosen] & fixed[chosen]
    probe = None
    if unestimable.any():
        # One random combination of the null vectors stands for them all, as no row is orthogonal to it by chance.
        combination, kept = np.zeros(chosen.size), ~redundant
        combination[unestimable] = np.random.default_rng(0).uniform(1, 2, unestimable.sum()) * norms[unestimable]
        combination[kept] = -np.linalg.solve(matrix[np.ix_(kept, kept)], matrix[kept] @ combination)
        probe = np.zeros(pattern.size)
        probe[chosen] = combination / norms
    return Aliasing(chosen[redundant & flat[chosen]], probe)


def _redundant(matrix: Floats, empty: Mask) -> Mask:
    """Return a mask of the columns whose Cholesky pivots vanish, in a square Gram matrix with a unit diagonal."""
    redundant = empty.copy()
    while True:
        kept = np.flatnonzero(~redundant)
        root, failed_at = linalg.lapack.dpotrf(matrix[np.ix_(kept, kept)], lower=True)
        if not failed_at:
            redundant[kept] = root.diagonal() ** 2 < _TOLERANCE
            return redundant
        redundant[kept[:failed_at]] = root.diagonal()[:failed_at] ** 2 < _TOLERANCE
        redundant[kept[failed_at - 1]] = True
