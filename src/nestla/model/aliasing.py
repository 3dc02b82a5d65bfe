"""Finds the unpenalised columns that are linear combinations of earlier ones, or nearly so."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis, SparseCholesky
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.base import Block

# A column is aliased if earlier ones leave less than this share of its sum of squares. A larger value drops columns
# that the data determine, and a smaller one keeps columns that differ only by rounding.
_TOLERANCE = 1e-10
_JITTER = 1e-13  # lets the factorisation pass an aliased column, and must be well below the tolerance
_WORTH_A_SPARSE_TRY = 300  # with more columns, a sparse factor is tried first, which usually spares the dense one
_BATCH_LEVELS = 4096  # larger batches of absorbed levels make fewer calls, and take more memory
# Beyond this variance inflation factor, a coefficient's vague prior widens in proportion. With a larger value it would
# shrink more, and with a smaller one ordinary correlations would change the marginal likelihood.
_HARMLESS_INFLATION = 100.0


class Aliasing(NamedTuple):
    """The aliased `coefficients` are held at zero. A new row is estimable if it is orthogonal to `probe`, (p,).

    The coefficients of nearly collinear columns are large, and so are their errors. So that the vague prior does not
    shrink them, its variances are multiplied by `inflation`, (p,).
    """

    coefficients: Ints
    probe: Floats | None = None
    inflation: Floats | None = None


def find_aliasing(structure: Structure, pattern: ArrowPattern, gram: Callable[[Sequence[int]], Floats]) -> Aliasing:
    """Return the aliased coefficients. `gram` gives XᵀX among some blocks, with no products between predictors."""
    # Fixed effects go first, so that they keep whatever they share with another term, and absorbed ones before all.
    blocks = sorted(enumerate(structure.blocks), key=lambda item: _priority(item[1].block))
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
    # Many columns that each have few rows add up their shrinkage, so each is allowed less.
    crowding = np.maximum(chosen.size / norms**2, 1)
    if chosen.size > _WORTH_A_SPARSE_TRY and not empty.any():
        with suppress(NotPositiveDefinite):
            factor, every = SparseCholesky(SparseAnalysis(chosen.size, rows, cols), values), np.arange(chosen.size)
            if factor.pivots.min() ** 2 > 1e3 * _TOLERANCE:
                factors = crowding * factor.inverse_at(every, every)
                return Aliasing(every[:0], None, _inflation(factors, chosen, pattern.size))

    # The levels of an absorbed factor are orthogonal, so they are eliminated first and only the rest is dense.
    first = blocks[0][1].block
    lead = first.size if first.is_absorbed else 0
    size, is_dense = chosen.size - lead, np.minimum(rows, cols) >= lead
    require_memory(3 * size**2, f"Finding the aliased ones among {size:,} fixed effects")
    matrix, i, j = np.zeros((size, size)), rows[is_dense] - lead, cols[is_dense] - lead
    matrix[i, j] = matrix[j, i] = values[is_dense]
    shared: Any = np.zeros((0, size))
    if lead:
        is_shared = ~is_dense & (rows != cols)
        places = np.minimum(rows, cols)[is_shared], np.maximum(rows, cols)[is_shared] - lead
        shared = sparse.csr_array((values[is_shared], places), shape=(lead, size))
        matrix -= (shared.T @ shared).toarray() * (1 - _JITTER)
    redundant, root = _redundant(matrix, empty[lead:])
    kept, redundant = ~redundant, np.append(empty[:lead], redundant)
    unestimable = redundant & flat[chosen] & fixed[chosen]
    probe = None
    if unestimable.any():
        # One random combination of the null vectors stands for them all, as no row is orthogonal to it by chance.
        combination = np.zeros(chosen.size)
        combination[unestimable] = np.random.default_rng(0).uniform(1, 2, unestimable.sum()) * norms[unestimable]
        rest = combination[lead:]
        rest[kept] = -np.linalg.solve(matrix[np.ix_(kept, kept)], matrix[kept] @ rest)
        combination[:lead] -= shared @ rest
        probe = np.zeros(pattern.size)
        probe[chosen] = combination / norms
    inverse = linalg.lapack.dtrtri(root, lower=True)[0] if root.size else root
    batches = (shared[start : start + _BATCH_LEVELS][:, kept] @ inverse.T for start in range(0, lead, _BATCH_LEVELS))
    factors = np.concatenate([*(1 + np.vecdot(own, own) for own in batches), np.square(inverse).sum(axis=0)])
    inflation = _inflation(
        crowding[~redundant] * factors[np.append(~empty[:lead], kept[kept])], chosen[~redundant], pattern.size
    )
    return Aliasing(chosen[redundant & flat[chosen]], probe, inflation)


def _priority(block: Block) -> tuple[bool, int]:
    return block.role != "fixed", -block.size * block.is_absorbed


def _inflation(factors: Floats, coefficients: Ints, size: int) -> Floats | None:
    """Return `Aliasing.inflation` from some coefficients' variance inflation `factors`, or None if it is all 1."""
    if factors.max(initial=0) <= _HARMLESS_INFLATION:
        return None
    inflation = np.ones(size)
    inflation[coefficients] = np.maximum(factors / _HARMLESS_INFLATION, 1)
    return inflation


def _redundant(matrix: Floats, empty: Mask) -> tuple[Mask, Floats]:
    """Return a mask of the columns whose Cholesky pivots vanish, and the lower Cholesky factor of the others.

    `matrix` is a square Gram matrix with a unit diagonal.
    """
    redundant = empty.copy()
    while True:
        kept = np.flatnonzero(~redundant)
        root, failed_at = linalg.lapack.dpotrf(matrix[np.ix_(kept, kept)], lower=True)
        vanishes = root.diagonal()[: failed_at or None] ** 2 < _TOLERANCE
        if failed_at:
            vanishes[-1] = True
        if not vanishes.any():
            return redundant, root
        redundant[kept[: vanishes.size]] = vanishes
