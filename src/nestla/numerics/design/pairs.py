"""Products between pairs of different rows of a design, which correlated rows need."""

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.columns import Columns
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.runtime.kernel import inlined, kernel

# A CSR matrix as the kernels take it: where each row starts, and its columns and values
Compressed = tuple[Ints, Ints, Floats]
# An arrow pattern as they take it: where each sparse column starts, the rows of its entries, and the border's size
Layout = tuple[Ints, Ints, int]


class PairProducts:
    """Sums of outer products, and bilinear forms, over pairs of rows in the raw columns.

    A pair is row `first[k]` of a left matrix and row `second[k]` of a right one. The pattern must hold its product.
    """

    def __init__(self, pattern: ArrowPattern, raw_size: int) -> None:
        edge = pattern.sparse_size
        self.raw = ArrowPattern(edge, raw_size - edge, pattern.rows, pattern.cols)
        self._pattern = pattern
        self._layout = np.searchsorted(pattern.cols, np.arange(edge + 1)), _wide(pattern.rows), raw_size - edge

    def sums(
        self,
        left: sparse.csr_array,
        right: sparse.csr_array,
        pairs: tuple[Ints, Ints],
        weights: Floats,
        classes: Ints | None = None,
    ) -> Floats:
        """Return Σ weight · (abᵀ + baᵀ) on the `raw` pattern, with a row for each of the pairs' `classes`."""
        classes = np.zeros(weights.size, np.int64) if classes is None else classes
        sums = np.zeros((classes.max(initial=0) + 1, self.raw.length))
        _add_products(_compressed(left), _compressed(right), *pairs, weights, classes, self._layout, sums)
        sums[:, np.flatnonzero(self.raw.rows == self.raw.cols)] *= 2
        size = self.raw.border_size
        corners = sums[:, self.raw.length - size**2 :].reshape(len(sums), size, size)
        corners += corners.mT
        return sums

    def forms(
        self, left: sparse.csr_array, right: sparse.csr_array, pairs: tuple[Ints, Ints], matrix: Floats
    ) -> Floats:
        """Return aᵀMb for each pair, for a symmetric `matrix` on the `raw` pattern."""
        forms = np.empty(pairs[0].size)
        _fill_forms(_compressed(left), _compressed(right), *pairs, self._layout, matrix, forms)
        return forms

    def from_raw(self, matrix: Floats, columns: Columns) -> Floats:
        """Return TᵀMT on the pattern of the coefficients, for an M on the `raw` one."""
        entries, panel = self.raw.split(matrix)
        return np.concatenate([entries, columns.panel_from_raw(panel).ravel()])

    def to_raw(self, covariance: Floats, columns: Columns) -> Floats:
        """Return TΣTᵀ on the `raw` pattern, for a Σ on that of the coefficients."""
        entries, panel = self._pattern.split(covariance)
        return np.concatenate([entries, columns.panel_to_raw(panel).ravel()])


def _wide(indices: Ints) -> Ints:
    return np.ascontiguousarray(indices, np.int64)


def _compressed(matrix: sparse.csr_array) -> Compressed:
    return _wide(matrix.indptr), _wide(matrix.indices), matrix.data


@inlined
def _place(layout: Layout, a: int, b: int) -> np.uint64:
    """Return where entry (a, b) is stored. Both triangles of the corner are."""
    starts, rows, border = layout
    edge = starts.size - 1
    if b >= edge:
        return np.uint64(rows.size + a * border + b - edge)
    if a >= edge:
        return np.uint64(rows.size + b * border + a - edge)
    low, high, row = starts[min(a, b)], starts[min(a, b) + 1] - 1, max(a, b)
    while low < high:
        middle = (low + high) // 2
        if rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return np.uint64(low)


@kernel
def _add_products(
    left: Compressed, right: Compressed, first: Ints, second: Ints,
    weights: Floats, classes: Ints, layout: Layout, sums: Floats,
) -> None:  # fmt: skip
    for pair in range(first.size):
        i, j, out = first[pair], second[pair], sums[classes[pair]]
        columns, values = right[1][right[0][j] : right[0][j + 1]], right[2][right[0][j] :]
        for at in range(left[0][i], left[0][i + 1]):
            a, scaled = left[1][at], weights[pair] * left[2][at]
            if scaled:
                for other in range(columns.size):
                    out[_place(layout, a, columns[other])] += scaled * values[other]


@kernel
def _fill_forms(
    left: Compressed, right: Compressed, first: Ints, second: Ints, layout: Layout, matrix: Floats, out: Floats
) -> None:
    for pair in range(first.size):
        i, j, form = first[pair], second[pair], 0.0
        columns, values = right[1][right[0][j] : right[0][j + 1]], right[2][right[0][j] :]
        for at in range(left[0][i], left[0][i + 1]):
            if left[2][at]:
                product = 0.0
                for other in range(columns.size):
                    product += matrix[_place(layout, left[1][at], columns[other])] * values[other]
                form += left[2][at] * product
        out[pair] = form
