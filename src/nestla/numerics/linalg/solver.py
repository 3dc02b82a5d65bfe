"""The solver that the engines use, which factorises a precision matrix on the subspace where Ax = 0."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import ArrowCholesky, ArrowPattern, pairs_within_rows
from nestla.numerics.linalg.choice import Analysis, cheapest_analysis
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis
from nestla.numerics.linalg.iterative import IterativeAnalysis
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import threads_for_block


class DenseNormals:
    """The row space of A, held as a dense orthonormal basis."""

    log_det = 0.0  # of AAᵀ

    def __init__(self, matrix: Floats) -> None:
        self._basis = np.linalg.qr(matrix.T)[0] if len(matrix) else matrix.T

    def part_of(self, x: Floats) -> Floats:
        """Return the projection of a vector, (p,), on the row space."""
        return np.asarray(self._basis @ (x @ self._basis))

    def shares(self) -> Floats:
        """Return the diagonal of that projection, (p,)."""
        return np.asarray(np.square(self._basis).sum(axis=1))

    def beside_units(self, at: Ints) -> Floats:
        """Return Aᵀ, with the unit vectors at the given indices as further columns."""
        units = np.zeros((len(self._basis), at.size))
        units[at, np.arange(at.size)] = 1
        return np.hstack([self._basis, units])


class SparseNormals:
    """The row space of A, held as its own sparse rows, since an orthonormal basis would be dense."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._columns = sparse.csr_array(matrix.T)
        root = linalg.cholesky((matrix @ self._columns).toarray())
        self._inverse = linalg.cho_solve((root, False), np.eye(len(root)))
        self.log_det = 2 * float(np.log(root.diagonal()).sum())

    def part_of(self, x: Floats) -> Floats:
        return np.asarray(self._columns @ (self._inverse @ (x @ self._columns)))

    def shares(self) -> Floats:
        columns = self._columns
        row, first, second = pairs_within_rows(columns.indptr, np.diff(columns.indptr))
        between = self._inverse[columns.indices[first], columns.indices[second]]
        return np.asarray(
            np.bincount(row, columns.data[first] * between * columns.data[second], columns.shape[0]), float
        )

    def beside_units(self, at: Ints) -> sparse.csr_array:
        units = sparse.eye_array(self._columns.shape[0], format="csc")[:, at]
        return sparse.csr_array(sparse.hstack([self._columns, units]))


FEW_CONSTRAINTS = 30  # up to this many, dense vectors are faster than appending them to the sparse factor
_NONE: Any = np.zeros(0, dtype=np.int64)


class Constraints(NamedTuple):
    """Ax = 0, for a matrix that may be singular off that set.

    Adding weight to the diagonal at the `pins` must make the matrix positive definite.
    """

    matrix: Floats | sparse.csr_array
    pins: Ints

    @classmethod
    def none(cls, size: int) -> "Constraints":
        return cls(np.zeros((0, size)), np.zeros(0, dtype=np.int64))

    @classmethod
    def joined(cls, size: int, parts: Iterable[tuple[int, "Constraints"]]) -> "Constraints":
        """Join constraints, each given with its first column. The matrix is sparse if it is large and mostly zeros."""
        pieces, count = [(_NONE, _NONE, np.zeros(0), _NONE)], 0
        for start, (matrix, own_pins) in parts:
            row, col = matrix.nonzero()
            if row.size:
                pieces.append((count + row, start + col, matrix[row, col], start + own_pins))
            count += matrix.shape[0]
        rows, cols, entries, pins = map(np.concatenate, zip(*pieces, strict=True))
        if count > FEW_CONSTRAINTS and 4 * entries.size < count * size:
            return cls(sparse.csr_array((entries, (rows, cols)), (count, size)), pins)
        dense = np.zeros((count, size))
        dense[rows, cols] = entries
        return cls(dense, pins)

    def without(self, coefficients: Ints) -> "Constraints":
        kept = np.ones(self.matrix.shape[1])
        kept[coefficients] = 0
        matrix = self.matrix * kept
        return self._replace(matrix=matrix if isinstance(matrix, np.ndarray) else matrix.tocsr())

    @property
    def dense(self) -> Floats:
        return self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()


def require_room_for_constraints(count: int, size: int, term: str) -> None:
    """Check that there is memory for the square matrices that each factor holds, with a row per constraint and pin."""
    require_memory(100 * count**2, f"Imposing {count:,} constraints on the {size:,} coefficients of '{term}'")


class Solver:
    """The symbolic analysis and the constraints, which all matrices on one pattern share."""

    def __init__(
        self,
        pattern: ArrowPattern,
        constraints: Constraints,
        purpose: str = "The factor",
        prior: tuple[Ints, Ints] | None = None,
        points: Floats | None = None,
    ) -> None:
        """Analyse the pattern. The solver may be iterative if it is told the rows and columns of the `prior`.

        If the sparse part is that of a mesh, `points` are its vertices.
        """
        self.pattern, self.pins, self.constraint_count = pattern, constraints.pins, constraints.matrix.shape[0]
        edge, border = pattern.sparse_size, pattern.border_size
        has_many = self.constraint_count > FEW_CONSTRAINTS
        self.is_bordered = bool(edge) and has_many and sparse.issparse(constraints.matrix)
        self.normals = SparseNormals(constraints.matrix) if self.is_bordered else DenseNormals(constraints.dense)
        self.directions = self.normals.beside_units(self.pins)
        self.analysis: Analysis | None = None
        if edge and prior and points is None and not self.is_bordered:
            self.analysis = cheapest_analysis(edge, pattern.rows, pattern.cols, purpose, prior)
        elif edge:
            appended = self.directions[:edge] if self.is_bordered else None
            self.analysis = SparseAnalysis(edge, pattern.rows, pattern.cols, purpose, appended, points)
        self.is_iterative = isinstance(self.analysis, IterativeAnalysis)  # Then traces and log|H| are estimates.
        self.flops = (self.analysis.flops if self.analysis else 0) + (edge + border / 3) * border**2
        self.pinned_entries = pattern.locate(self.pins, self.pins)

    def factorise(self, values: Floats) -> "Factorisation":
        """Factorise a matrix, which is overwritten. Raises `NotPositiveDefinite`."""
        with self.threads():
            return (BorderedFactorisation if self.is_bordered else Factorisation)(self, values)

    def threads(self) -> AbstractContextManager[None]:
        """Return a context that sets the threads of BLAS. Rounding depends on them, so only the pattern decides."""
        return threads_for_block(max(self.pattern.border_size, self.constraint_count))

    def project(self, x: Floats) -> Floats:
        """Return the nearest vector, (p,), that satisfies the constraints."""
        return x - self.normals.part_of(x) if self.constraint_count else x


class Factorisation:
    """Σ = B(BᵀHB)⁻¹Bᵀ and log|BᵀHB|, where B is an orthonormal basis of the constraint set.

    The pinned matrix H̃ = H + UKUᵀ is factorised, for unit vectors U and their stiffness K. With C = [Aᵀ U],
    W = H̃⁻¹C and M = CᵀW - diag(0, K⁻¹), one correction imposes the constraints and takes the pins out again:
    Σ = H̃⁻¹ - WM⁻¹Wᵀ, and |BᵀHB| = |H̃| |K| |det M| / |AAᵀ|.
    """

    def __init__(self, solver: Solver, values: Floats) -> None:
        self.solver = solver
        if (stiffness := values[solver.pinned_entries]).size:
            stiffness[stiffness == 0] = 1  # a prior may say nothing of a coefficient that only a constraint holds
            values[solver.pinned_entries] += stiffness
        self._pinned = ArrowCholesky(solver.pattern, solver.analysis, values)
        self._log_det_change = 0.0
        if solver.constraint_count:
            middle, count = self._gram(), solver.constraint_count
            middle.flat[count * (len(middle) + 1) :: len(middle) + 1] -= 1 / stiffness
            self._root, self._signs, log_det = _signed_inverse_root(middle, count)
            self._log_det_change = log_det + float(np.log(stiffness).sum()) - solver.normals.log_det

    @cached_property
    def log_det(self) -> float:
        return self._pinned.log_det + self._log_det_change

    def _gram(self) -> Floats:
        self._solved = self._pinned.solve(self.solver.directions)
        return np.asarray(self.solver.directions.T @ self._solved)

    @cached_property
    def _correction(self) -> tuple[Floats, Floats]:
        """Return two factors whose product is -WM⁻¹Wᵀ."""
        left = self._solved @ self._root
        return left, left * -self._signs

    def solve(self, right: Floats) -> Floats:
        """Return Σ times a vector, (p,), or a matrix, (p, k)."""
        solved = self._pinned.solve(right)
        if self.solver.constraint_count:
            left, signed = self._correction
            solved += left @ (signed.T @ right)
        return solved

    def multiply_root(self, z: Floats) -> Floats:
        """Return Rz for z of shape (p, k), where RRᵀ = Σ. Standard normal columns become draws from N(0, Σ)."""
        return self._pinned.multiply_root(self._stretch(z))

    def whiten(self, gradients: Floats) -> Floats:
        """Return Rᵀ times a matrix, (p, k)."""
        return self._stretch(self._pinned.whiten(gradients))

    @property
    def idle(self) -> Floats:
        """Return an orthonormal basis of the null space of R, with shape (p, constraints)."""
        count = self.solver.constraint_count
        return self._root_correction[0][:, :count] if count else self.solver.directions

    def _stretch(self, z: Floats) -> Floats:
        if not self.solver.constraint_count:
            return z
        basis, stretches = self._root_correction
        return z + basis @ (stretches[:, None] * (basis.T @ z))

    @cached_property
    def _root_correction(self) -> tuple[Floats, Floats]:
        """Return the few directions in which Σ, whitened by H̃, is not the identity, and its root minus 1 in each."""
        basis, triangle = np.linalg.qr(self._pinned.whiten(self.solver.directions @ self._root))
        changes, vectors = np.linalg.eigh(triangle * -self._signs @ triangle.T)
        changes[: self.solver.constraint_count] = -1
        return basis @ vectors, np.sqrt(1 + changes) - 1

    def inverse(self, pattern: ArrowPattern) -> Floats:
        """Return the entries of Σ on a pattern: the solver's own, or another with the same border."""
        with self.solver.threads():
            return self._inverse(pattern)

    def _inverse(self, pattern: ArrowPattern) -> Floats:
        values = self._pinned.inverse(pattern)
        if self.solver.constraint_count:
            pattern.add_low_rank(values, *self._correction)
        return values


class BorderedFactorisation(Factorisation):
    """A factorisation for many sparse constraints. C is appended to the sparse factor, and W is never formed."""

    def _gram(self) -> Floats:
        return self._pinned.gram(self.solver.directions)

    def solve(self, right: Floats) -> Floats:
        solved, directions = self._pinned.solve(right), self.solver.directions
        multipliers = self._root * self._signs @ (self._root.T @ (directions.T @ solved))
        return solved - self._pinned.solve(directions @ multipliers)

    def _inverse(self, pattern: ArrowPattern) -> Floats:
        return self._pinned.updated_inverse(pattern, self.solver.directions, self._root * -self._signs @ self._root.T)


def _signed_inverse_root(matrix: Floats, positive: int) -> tuple[Floats, Floats, float]:
    """Return R and signs S with M⁻¹ = RSRᵀ, and log|det M|.

    The first `positive` rows and columns of M are positive definite, and their Schur complement negative definite.
    """
    root, signs = np.zeros_like(matrix), np.ones(len(matrix))
    first = root[:positive, :positive] = _inverse_root(matrix[:positive, :positive])
    if positive < len(matrix):
        link = first.T @ matrix[:positive, positive:]
        second = root[positive:, positive:] = _inverse_root(link.T @ link - matrix[positive:, positive:])
        root[:positive, positive:], signs[positive:] = -first @ link @ second, -1
    return root, signs, -2 * float(np.log(root.diagonal()).sum())


def _inverse_root(matrix: Floats) -> Floats:
    upper, failed = lapack.dpotrf(matrix)
    if failed or not np.isfinite(upper[-1, -1]):
        raise NotPositiveDefinite
    return np.asarray(lapack.dtrtri(upper)[0])
