"""The Cholesky factors of a stack of small matrices that have one sparsity pattern."""

import numpy as np

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.cholesky import SparseAnalysis
from nestla.numerics.linalg.elimination import inverse_permutation
from nestla.numerics.linalg.supernodal import factorise, invert, solve_lower, solve_upper
from nestla.numerics.linalg.symbolic import Supernodes
from nestla.numerics.runtime.kernel import kernel


class StackAnalysis:
    """The symbolic analysis of a pattern. Each matrix is stored as its factor will be, in `length` numbers."""

    def __init__(self, size: int, rows: Ints, cols: Ints) -> None:
        # The analysis would keep an order with a little fill, which is negligible only in a single small matrix.
        by_degree = np.argsort(np.bincount(np.concatenate([rows, cols]), minlength=size), kind="stable")
        self._rank = inverse_permutation(by_degree)
        self.sparse = SparseAnalysis(size, self._rank[rows], self._rank[cols])
        self.order, self.place = by_degree[self.sparse.order], self.sparse.place[self._rank]
        self.nodes = np.arange(self.sparse.layout.eliminated)
        self.length = int(self.sparse.layout.panel_at[-1])

    def locate(self, rows: Ints, cols: Ints) -> Ints:
        """Return where some entries are stored, in the shape to which `rows` and `cols` broadcast."""
        rows, cols = np.broadcast_arrays(self._rank[rows], self._rank[cols])
        return self.sparse.locate(rows.ravel(), cols.ravel()).reshape(rows.shape)


class StackedCholesky:
    """The factors of k matrices (k, length), which they overwrite. One that has none gets a `log_det` of NaN."""

    def __init__(self, analysis: StackAnalysis, values: Floats) -> None:
        self._analysis, self._sparse, self._factors = analysis, analysis.sparse, values
        exists = np.empty(len(values), dtype=bool)
        _factorise_each(self._sparse.layout, analysis.nodes, values, np.empty(self._sparse.tallest**2), exists)
        self.log_det = np.where(exists, 2 * np.log(values.take(self._sparse.diagonal, axis=1)).sum(axis=1), np.nan)

    def whiten(self, right: Floats) -> Floats:
        """Return L⁻¹P times each of k matrices, (k, size, c)."""
        return self._sweep(right, False)

    def solve(self, right: Floats) -> Floats:
        return self._sweep(right, True).take(self._analysis.place, axis=1)

    def inverse(self) -> Floats:
        """Return the selected inverses, (k, length)."""
        inverses, work = np.empty_like(self._factors), (self._sparse.tallest**2, self._sparse.largest_panel)
        _invert_each(self._sparse.layout, self._analysis.nodes, self._factors, inverses, *map(np.empty, work))
        return inverses

    def _sweep(self, right: Floats, and_back: bool) -> Floats:
        x, (count, size, columns) = right.take(self._analysis.order, axis=1), right.shape
        flat, work = x.reshape(count, size * columns), np.empty(self._sparse.tallest * columns)
        _solve_each(self._sparse.layout, self._analysis.nodes, self._factors, flat, columns, and_back, work)
        return x


# Each matrix is its own spill, so the ends that the sweeps are given do not matter.
@kernel
def _factorise_each(layout: Supernodes, nodes: Ints, values: Floats, work: Floats, exists: Mask) -> None:
    for k in range(len(values)):
        exists[k] = factorise(layout, nodes, nodes, values[k], values[k], work)


@kernel
def _invert_each(
    layout: Supernodes, nodes: Ints, factors: Floats, values: Floats, gathered: Floats, work: Floats
) -> None:
    for k in range(len(values)):
        invert(layout, nodes, factors[k], values[k], gathered, work)


@kernel
def _solve_each(
    layout: Supernodes, nodes: Ints, values: Floats, x: Floats, count: int, and_back: bool, work: Floats
) -> None:
    for k in range(len(values)):
        solve_lower(layout, nodes, nodes, values[k], x[k], x[k], count, work)
        if and_back:
            solve_upper(layout, nodes, values[k], x[k], count, work)
