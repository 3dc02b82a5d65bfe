"""The third cumulants of linear combinations of x, as in the simplified Laplace approximation.

Each is Σⱼ gⱼ cⱼ³, where gⱼ is row j's third derivative and cⱼ is the covariance of its predictor with the combination
(Rue, Martino and Chopin 2009).
"""

from typing import Any

import numpy as np
from scipy import sparse

from nestla.engines.inla.expectation_propagation import Sites
from nestla.engines.laplace.newton import Mode
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.linalg.arrow import pairs_within_rows

# Up to this many coefficients times rows, every row counts for every combination. That is exact, but costs a solve and
# a pass over the rows for each.
_SMALL_MODEL = 4e5
_BATCH_NUMBERS = 2**21  # larger batches take more memory and fewer passes
# A coefficient in more combinations than this, such as a random walk's slope, does not make a row local to them. A
# larger limit is more accurate, and pairs more rows with each combination.
_MOST_SHARERS = 64


def third_cumulants(problem: Problem, mode: Mode, sites: list[Sites], combinations: sparse.csr_array) -> Floats:
    """Return the third cumulants, (k,), of the combinations in the rows of a (k, p) matrix.

    In a large model, a combination of sparse coefficients uses only the rows that those coefficients enter.
    """
    pattern, rows = problem.pattern, problem.totals.rows
    within = combinations[:, : pattern.sparse_size]
    is_common = np.bincount(within.indices, minlength=pattern.sparse_size) > _MOST_SHARERS
    is_local = np.diff(within[:, ~is_common].indptr) > 0
    is_local &= pattern.size * (rows + pattern.size) > _SMALL_MODEL
    cumulants, others = np.zeros(is_local.size), np.flatnonzero(~is_local)
    for batch in np.array_split(others, 1 + others.size * (rows + pattern.size) // _BATCH_NUMBERS):
        if batch.size:
            cumulants[batch] = _from_all_rows(problem, mode.factor.solve(combinations[batch].toarray().T), sites)
    if is_local.any():
        cumulants[is_local] = _from_own_rows(problem, mode, sites, within[is_local], is_common)
    return cumulants


def _from_all_rows(problem: Problem, covariances: Floats, sites: list[Sites]) -> Floats:
    raws = np.ascontiguousarray(problem.design.columns.to_raw(covariances).T)

    def of_chunk(chunk: Chunk, own: Sites) -> Floats:
        with_rows = problem.design.multiply(chunk.rows, raws)[:, 0]
        return np.asarray(with_rows * with_rows * with_rows @ own.third)

    return np.asarray(sum(problem.each(of_chunk, sites)))


def _from_own_rows(
    problem: Problem, mode: Mode, sites: list[Sites], combinations: sparse.csr_array, is_common: Mask
) -> Floats:
    """Return the cumulants from the selected inverse, which has each predictor's covariance with its coefficients."""
    columns, pattern, edge = problem.design.columns, problem.pattern, problem.pattern.sparse_size
    panel = columns.panel_to_raw(pattern.split(mode.covariance)[1])
    particular, common = combinations[:, ~is_common].T, combinations[:, is_common]

    def of_chunk(chunk: Chunk, own: Sites) -> Any:
        design = chunk.rows.matrix(0, columns.raw_size)
        local, border = design[:, :edge], design[:, edge:].toarray()
        local.eliminate_zeros()
        _, first, second = pairs_within_rows(local.indptr[:-1], np.diff(local.indptr))
        between = mode.covariance[pattern.locate(*(local.indices[at].astype(np.int64) for at in (first, second)))]
        through_border = np.vecdot(panel[local.indices], border.repeat(np.diff(local.indptr), axis=0))
        local.data = np.bincount(first, between * local.data[second], local.nnz) + through_border
        pairs = (local[:, ~is_common] @ particular).tocoo()
        whole = pairs.data + (local[:, is_common][pairs.row] * common[pairs.col]).sum(axis=1)
        return np.bincount(pairs.col, own.third[pairs.row] * whole * whole * whole, combinations.shape[0])

    return np.asarray(sum(problem.each(of_chunk, sites)))
