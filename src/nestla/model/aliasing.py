"""Finds the unpenalised columns that are linear combinations of earlier ones, or nearly so."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import linalg

from nestla.model.levels import LevelGram
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis, SparseCholesky
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import threads_for_block
from nestla.terms.base import Block

# A column is aliased if earlier ones leave less than this share of its sum of squares. A larger value drops columns
# that the data determine, and a smaller one keeps columns that differ only by rounding.
_TOLERANCE = 1e-10
_JITTER = 1e-13  # lets the factorisation pass an aliased column, and must be well below the tolerance
_WORTH_A_SPARSE_TRY = 300  # with more columns, a sparse factor is tried first, which usually spares the dense one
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
    # Large absorbed factors are eliminated first, and only the rest is dense.
    absorbed = [placed.block.size for _, placed in blocks if placed.block.is_absorbed]
    lead = sum(size for size in absorbed if size > _WORTH_A_SPARSE_TRY)
    if (size := chosen.size - lead) > _WORTH_A_SPARSE_TRY and not empty.any():
        with suppress(NotPositiveDefinite):
            factor, every = SparseCholesky(SparseAnalysis(chosen.size, rows, cols), values), np.arange(chosen.size)
            if factor.pivots.min() ** 2 > 1e3 * _TOLERANCE:
                factors = crowding * factor.inverse_at(every, every)
                return Aliasing(every[:0], None, _inflation(factors, chosen, pattern.size))

    require_memory(3 * size * chosen.size, f"Finding the aliased ones among {chosen.size:,} fixed effects")
    low, high = np.minimum(rows, cols), np.maximum(rows, cols)
    panel, is_dense = np.zeros((chosen.size, size)), high >= lead
    panel[low[is_dense], high[is_dense] - lead] = values[is_dense]
    shared, matrix = panel[:lead], panel[lead:] + np.triu(panel[lead:], 1).T
    regression: Floats = shared
    redundant = empty.copy()
    if lead:
        levels = LevelGram(high[~is_dense], low[~is_dense], values[~is_dense], empty[:lead], _JITTER)
        regression, redundant[:lead] = levels.regression(shared), levels.redundant
        # The second product is zero but for the solver's error, which it cancels to first order.
        matrix -= shared.T @ regression + regression.T @ (shared - levels.multiply(regression))
    redundant[lead:], root = _redundant(matrix, empty[lead:])
    kept, unestimable, probe = ~redundant[lead:], redundant & flat[chosen] & fixed[chosen], None
    if unestimable.any():
        # One random combination of the null vectors stands for them all, as no row is orthogonal to it by chance.
        combination = np.zeros(chosen.size)
        combination[unestimable] = np.random.default_rng(0).uniform(1, 2, unestimable.sum()) * norms[unestimable]
        rest = combination[lead:]
        rest[kept] = -np.linalg.solve(matrix[np.ix_(kept, kept)], matrix[kept] @ rest)
        if lead:
            own = combination[:lead]
            own -= regression @ rest + levels.regression(levels.multiply(own[:, None]))[:, 0]
        probe = np.zeros(pattern.size)
        probe[chosen] = combination / norms
    inverse = linalg.lapack.dtrtri(root, lower=True)[0] if root.size else root
    factors = np.ones(chosen.size)
    factors[:lead] += np.square(regression[:, kept] @ inverse.T).sum(axis=1)
    factors[lead:][kept] = np.square(inverse).sum(axis=0)
    inflation = _inflation((crowding * factors)[~redundant], chosen[~redundant], pattern.size)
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
        with threads_for_block(kept.size):
            root, failed_at = linalg.lapack.dpotrf(matrix[np.ix_(kept, kept)], lower=True)
        vanishes = root.diagonal()[: failed_at or None] ** 2 < _TOLERANCE
        if failed_at:
            vanishes[-1] = True
        if not vanishes.any():
            return redundant, root
        redundant[kept[: vanishes.size]] = vanishes
