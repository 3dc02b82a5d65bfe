"""Chooses between a diagonal factor, a sparse one and the iterative solver, by the pattern alone."""

from contextlib import suppress
from itertools import islice

import numpy as np
from scipy import sparse

from nestla.errors import InferenceError
from nestla.numerics.arrays import Ints
from nestla.numerics.linalg.cholesky import SparseAnalysis
from nestla.numerics.linalg.diagonal import DiagonalAnalysis
from nestla.numerics.linalg.elimination import Adjacency, eliminate
from nestla.numerics.linalg.iterative import IterativeAnalysis
from nestla.numerics.linalg.krylov import conjugate_gradients

# A factor whose dense block is no wider than this takes a tenth of a second, and is exact.
_WIDEST_EXACT = 2_000
# A factor that costs more takes seconds at each step of a search, so it gives way even where iterating is slow.
_MOST_FLOPS = 1e11
# A graph whose Laplacian is solved in so few steps has no small separators (Cheeger), so no order avoids the fill.
_STEPS_IF_WELL_LINKED = 25
# A prior that ties more coefficients together, as a field's or a pedigree's does, would need too many probes.
_MOST_TIED = 1_000

Analysis = DiagonalAnalysis | SparseAnalysis | IterativeAnalysis


def cheapest_analysis(size: int, rows: Ints, cols: Ints, purpose: str, prior: tuple[Ints, Ints]) -> Analysis:
    """Analyse a pattern, which is sorted by column. `prior` lists the rows and columns of the prior's entries."""
    if rows.size == size:
        return DiagonalAnalysis(size)
    if size <= 2 * _WIDEST_EXACT or not _may_fill_in(size, rows, cols) or _most_tied(size, *prior) > _MOST_TIED:
        return SparseAnalysis(size, rows, cols, purpose)
    iterative = IterativeAnalysis(size, rows, cols)
    if not _is_well_linked(iterative):
        with suppress(InferenceError):  # for want of memory
            if (exact := SparseAnalysis(size, rows, cols, purpose)).flops < _MOST_FLOPS:
                return exact
    return iterative


def _may_fill_in(size: int, rows: Ints, cols: Ints) -> bool:
    """Return whether elimination in order of degree fills in. A part of the pattern often shows that for less."""
    order = np.argsort(np.bincount(rows, minlength=size) + np.bincount(cols, minlength=size), kind="stable")
    parts = (Adjacency.from_links(size, rows[:stop], cols[:stop]) for stop in (rows.size // 8, rows.size))
    return any(eliminate(part, order).entries > 3 * rows.size + _WIDEST_EXACT**2 // 2 for part in parts)


def _most_tied(size: int, rows: Ints, cols: Ints) -> int:
    if not (is_link := (rows != cols) & (np.maximum(rows, cols) < size)).any():
        return 1
    links = sparse.coo_array((np.ones(is_link.sum()), (rows[is_link], cols[is_link])), (size, size))
    return int(np.bincount(sparse.csgraph.connected_components(links, directed=False)[1]).max())


def _is_well_linked(analysis: IterativeAnalysis) -> bool:
    rows, cols = analysis.rows, analysis.cols
    laplacian = np.full(rows.size, -1.0)
    laplacian[rows == cols] = np.bincount(rows) + np.bincount(cols) - 1.99  # The excess makes it definite.
    right = np.random.default_rng(0).standard_normal((analysis.size - analysis.edge, 1))
    steps = conjugate_gradients(analysis.factorise(laplacian).multiply, right)
    return next(islice(steps, _STEPS_IF_WELL_LINKED, None), None) is None
