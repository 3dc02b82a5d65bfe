"""Arrow matrices, which are symmetric and sparse but for a dense border of last rows and columns.

Smooths and fixed effects interact with nearly every other coefficient. As a border they need no index for each entry,
and BLAS does their work. A small model is all border.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.choice import Analysis
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseCholesky
from nestla.numerics.linalg.elimination import bucket
from nestla.numerics.linalg.entries import add_row_products, symmetric_product
from nestla.numerics.runtime.kernel import kernel


@dataclass(frozen=True, eq=False)
class ArrowPattern:
    """The layout of an arrow matrix as one flat vector.

    First come the entries of the sparse part's lower triangle, sorted by column and row. Then
    comes the *panel*: the border's columns in full, row by row. Its last rows are the *corner*.
    """

    sparse_size: int
    border_size: int
    rows: Ints
    cols: Ints

    @classmethod
    def holding(cls, sparse_size: int, border_size: int, rows: Ints, cols: Ints) -> "ArrowPattern":
        """Return the smallest pattern with the given entries, which may repeat and lie in either triangle."""
        high, low = (end(rows, cols).astype(np.int64, copy=False).ravel() for end in (np.maximum, np.minimum))
        starts, by_row = bucket(high, sparse_size)
        by_row = by_row[: starts[sparse_size]]  # The rest lie in the border.
        starts, by_column = bucket(low[by_row], sparse_size)
        rows, cols = high[by_row[by_column]], np.repeat(np.arange(sparse_size), np.diff(starts))
        is_new = np.ones(rows.size, dtype=bool)
        is_new[1:] = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
        return cls(sparse_size, border_size, rows[is_new], cols[is_new])

    @cached_property
    def size(self) -> int:
        return self.sparse_size + self.border_size

    @property
    def length(self) -> int:
        return self.rows.size + self.size * self.border_size

    def split(self, values: Floats) -> tuple[Floats, Floats]:
        """Return views of a matrix's sparse entries and of its panel, (size, border_size)."""
        count = self.rows.size
        return values[:count], values[count:].reshape(self.size, self.border_size)

    def locate(self, rows: Ints, cols: Ints) -> Ints:
        """Return where the given entries are stored. Those of the corner are found in its upper triangle."""
        high, low = (end(rows, cols, dtype=np.int64, order="C") for end in (np.maximum, np.minimum))
        found = self.rows.size + low * self.border_size + (high - self.sparse_size)
        if self.sparse_size:
            _find_rows(self._column_starts, self.rows, high.ravel(), low.ravel(), found.ravel())
        return found

    @cached_property
    def _column_starts(self) -> Ints:
        return np.searchsorted(self.cols, np.arange(self.sparse_size + 1))

    def locate_both(self, rows: Ints, cols: Ints) -> Ints:
        """Return where entries and their mirror images are stored, along a new first axis. Only the corner's differ."""
        found = self.locate(rows, cols)
        high, low = np.maximum(rows, cols), np.minimum(rows, cols)
        return np.array([found, np.where(low < self.sparse_size, found, found + (high - low) * (self.border_size - 1))])

    def is_among(self, is_chosen: Mask) -> Mask:
        """Return whether each stored entry has both its row and its column among some chosen ones."""
        return self.scaled(1.0, is_chosen * 1.0) > 0

    def scaled(self, values: Floats | float, scale: Floats) -> Floats:
        """Return a matrix with its rows and its columns each multiplied by a vector (size,)."""
        products: Floats = np.append(scale[self.rows] * scale[self.cols], np.outer(scale, scale[self.sparse_size :]))
        return values * products

    def multiply(self, values: Floats, x: Floats) -> Floats:
        """Return a matrix on the pattern times x, of shape (size,) or (size, k)."""
        entries, panel = self.split(values)
        if not (edge := self.sparse_size):
            return panel.T @ x
        on_border = np.concatenate([panel[:edge] @ x[edge:], panel.T @ x])
        return on_border + symmetric_product(self.rows, self.cols, entries, x, self.size)

    def trace(self, left: Floats, right: Floats) -> float:
        """Return the trace of the product of two matrices on the pattern."""
        once = self.length - self.border_size**2  # what comes before the corner is one triangle
        diagonal = self._diagonal_entries
        return float(left @ right + left[:once] @ right[:once] - left[diagonal] @ right[diagonal])

    @cached_property
    def _diagonal_entries(self) -> Ints:
        return np.flatnonzero(self.rows == self.cols)

    def entries_among(self, values: Floats, chosen: Ints) -> tuple[Ints, Ints, Floats]:
        """Return one triangle of a principal submatrix, as rows, columns and values."""
        place = np.full(self.size, -1)
        place[chosen] = np.arange(chosen.size)
        entries, panel = self.split(values)
        kept = (place[self.rows] >= 0) & (place[self.cols] >= 0)
        border = chosen[chosen >= self.sparse_size]
        low, high = np.nonzero(chosen[:, None] <= border)
        return (
            np.concatenate([place[self.rows[kept]], low]),
            np.concatenate([place[self.cols[kept]], place[border[high]]]),
            np.concatenate([entries[kept], panel[chosen[low], border[high] - self.sparse_size]]),
        )

    def add_low_rank(self, values: Floats, left: Floats, right: Floats) -> None:
        """Add the symmetric `left @ right.T` to a matrix, on the pattern. Both factors are (size, rank)."""
        entries, panel = self.split(values)
        add_row_products(self.rows, self.cols, left, right, entries)
        panel += left @ right[self.sparse_size :].T


class ArrowCholesky:
    """The factor of H = [[A, B], [Bᵀ, G]]: A = LDLᵀ, and a dense one for the Schur complement G - BᵀA⁻¹B.

    Only the upper triangle of the corner G is read. Right-hand sides are (size,) or (size, k).
    """

    def __init__(self, pattern: ArrowPattern, analysis: Analysis | None, values: Floats) -> None:
        self.pattern = pattern
        entries, panel = pattern.split(values)
        corner = panel[pattern.sparse_size :]
        self._sparse = None if analysis is None else analysis.factorise(entries)
        if self._sparse:
            half = self._sparse.forward(panel[: pattern.sparse_size])
            self._border = self._sparse.divide(half)
            corner = corner - half.T @ self._border
        self._corner, failed = lapack.dpotrf(corner.T, lower=True)
        self._corner_log_det = 2 * float(np.log(self._corner.diagonal()).sum())
        if failed or not math.isfinite(self._corner_log_det):
            raise NotPositiveDefinite

    @property
    def log_det(self) -> float:
        return self._corner_log_det + (self._sparse.log_det if self._sparse else 0)

    def solve(self, right: Floats) -> Floats:
        if not self._sparse:
            return self._solve_corner(right)
        edge = self.pattern.sparse_size
        half = self._sparse.forward(right[:edge])
        tail = self._solve_corner(right[edge:] - self._border.T @ half)
        return np.concatenate([self._sparse.backward(self._sparse.divide(half) - self._border @ tail), tail])

    def whiten(self, right: Floats) -> Floats:
        """Return Rᵀ times a matrix, where RRᵀ = H⁻¹."""
        if not self._sparse:
            return self._corner_root @ right
        edge = self.pattern.sparse_size
        half = self._sparse.forward(right[:edge])
        tail = self._corner_root @ (right[edge:] - self._border.T @ half)
        return np.concatenate([self._sparse.divide_by_root(half), tail])

    def multiply_root(self, right: Floats) -> Floats:
        """Return R times a matrix, where RRᵀ = H⁻¹."""
        edge = self.pattern.sparse_size
        tail = self._corner_root.T @ right[edge:]
        if not self._sparse:
            return tail
        half = self._sparse.divide_by_root(right[:edge])
        return np.concatenate([self._sparse.backward(half - self._border @ tail), tail])

    def inverse(self, pattern: ArrowPattern) -> Floats:
        """Return the selected inverse on the factor's own pattern, or on another with the same border."""
        return self._inverse(pattern, self._corner_inverse)

    def gram(self, appended: sparse.csr_array) -> Floats:
        """Return CᵀH⁻¹C, for the columns C, (size, c), whose sparse part was appended in the analysis."""
        assert isinstance(self._sparse, SparseCholesky)
        half = self._corner_root @ self._on_border(appended)
        return np.asarray(self._sparse.appended_gram + half.T @ half)

    def updated_inverse(self, pattern: ArrowPattern, appended: sparse.csr_array, middle: Floats) -> Floats:
        """Return H⁻¹ + WNWᵀ on a pattern, for W = H⁻¹C and `middle` N, (c, c). Only the border of W is formed."""
        assert isinstance(self._sparse, SparseCholesky)
        edge, tail = pattern.sparse_size, self._corner_inverse @ self._on_border(appended)
        values = self._inverse(pattern, self._corner_inverse + tail @ middle @ tail.T, middle)
        entries, panel = pattern.split(values)
        cross = self._sparse.solve((appended @ (middle @ tail.T))[:edge])
        panel[:edge] += cross
        for left, right in (cross, self._regression), (self._regression, cross):
            add_row_products(pattern.rows, pattern.cols, left, right, entries)
        return values

    def _on_border(self, columns: sparse.csr_array) -> Floats:
        """Return the border's rows of some columns, after the sparse coefficients are eliminated."""
        return np.asarray(columns.T @ np.vstack([self._regression, np.eye(self.pattern.border_size)])).T

    def _inverse(self, pattern: ArrowPattern, corner: Floats, middle: Floats | None = None) -> Floats:
        values = np.empty(pattern.length)
        entries, panel = pattern.split(values)
        edge = pattern.sparse_size
        panel[edge:] = corner
        if self._sparse:
            if pattern is self.pattern:
                entries[:] = self._sparse.inverse_on_pattern(middle)
            else:
                entries[:] = self._sparse.inverse_at(pattern.rows, pattern.cols, middle)
            np.matmul(self._regression, corner, out=panel[:edge])
            add_row_products(pattern.rows, pattern.cols, self._regression, panel, entries)
        return values

    def _solve_corner(self, right: Floats) -> Floats:
        return lapack.dpotrs(self._corner, right, lower=True)[0] if right.size else right

    @cached_property
    def _corner_root(self) -> Floats:
        return lapack.dtrtri(self._corner, lower=True)[0] if self._corner.size else self._corner

    @cached_property
    def _corner_inverse(self) -> Floats:
        return self._corner_root.T @ self._corner_root

    @cached_property
    def _regression(self) -> Floats:
        """Return -A⁻¹B, the regression of the sparse coefficients on those of the border."""
        assert self._sparse
        return self._sparse.backward(-self._border)


def pairs_within_rows(starts: Ints, lengths: Ints) -> tuple[Ints, Ints, Ints]:
    """Return every ordered pair of entries within a row of a CSR matrix, as the row and the two positions."""
    row = np.repeat(np.arange(lengths.size), lengths**2)
    first, second = starts[row] + np.divmod(np.arange(row.size) - np.searchsorted(row, row), lengths[row])
    return row, first, second


@kernel
def _find_rows(starts: Ints, stored: Ints, rows: Ints, cols: Ints, found: Ints) -> None:
    """Find the entries of the sparse part by bisection within their columns, and leave the others as they are."""
    for entry in range(rows.size):
        if rows[entry] < starts.size - 1:
            low, high = starts[cols[entry]], starts[cols[entry] + 1]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if stored[middle] < rows[entry] else (low, middle)
            found[entry] = low
