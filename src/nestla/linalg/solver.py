"""The solver as the engines see it: a precision matrix, factorised on the set where Ax = 0."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.linalg.arrow import ArrowCholesky, ArrowPattern
from nestla.linalg.cholesky import NotPositiveDefinite, SparseAnalysis
from nestla.runtime.memory import require_memory


class Constraints(NamedTuple):
    """Ax = 0, for a matrix that may be singular off that set.

    Adding weight to the diagonal at the `pins` must make the matrix positive definite.
    """

    matrix: Floats
    pins: Ints

    @classmethod
    def none(cls, size: int) -> "Constraints":
        return cls(np.zeros((0, size)), np.zeros(0, dtype=np.int64))


def require_room_for_constraints(count: int, size: int, term: str) -> None:
    """Each constraint and each pin is a dense vector, of which every live factor holds a few."""
    require_memory(20 * count * size, f"Imposing {count:,} constraints on the {size:,} coefficients of '{term}'")


class Solver:
    """What all matrices on one pattern share: its analysis and the constraints."""

    def __init__(self, pattern: ArrowPattern, constraints: Constraints, purpose: str = "The factor") -> None:
        self.pattern = pattern
        edge, border = pattern.sparse_size, pattern.border_size
        self.analysis = SparseAnalysis(edge, pattern.rows, pattern.cols, purpose) if edge else None
        self.flops = (self.analysis.flops if self.analysis else 0) + (edge + border / 3) * border**2
        self.constraint_count = len(constraints.matrix)
        self.normals: Floats = constraints.matrix.T
        if self.constraint_count:
            self.normals = np.linalg.qr(self.normals)[0]
        self.pins = constraints.pins
        self.pinned_entries = pattern.locate(self.pins, self.pins)

    def factorise(self, values: Floats) -> "Factor":
        """Factorise a matrix, which is overwritten. Raises `NotPositiveDefinite`."""
        return Factor(self, values)

    def project(self, x: Floats) -> Floats:
        """The nearest vector that satisfies the constraints."""
        return x - self.normals @ (x @ self.normals) if self.constraint_count else x


class Factor:
    """Σ = B(BᵀHB)⁻¹Bᵀ and log|BᵀHB|, where B is an orthonormal basis of the constraint set.

    The pinned matrix H̃ = H + UUᵀ is factorised. With C = [Aᵀ U], W = H̃⁻¹C and
    M = CᵀW - diag(0, I), one correction imposes the constraints and takes the pins out again:
    Σ = H̃⁻¹ - WM⁻¹Wᵀ, and |BᵀHB| = |H̃| |det M|.
    """

    def __init__(self, solver: Solver, values: Floats) -> None:
        self.solver = solver
        stiffness = values[solver.pinned_entries]
        values[solver.pinned_entries] += stiffness
        self._pinned = ArrowCholesky(solver.pattern, solver.analysis, values)
        self.log_det = self._pinned.log_det
        if solver.constraint_count:
            self._correct(stiffness)

    def _correct(self, stiffness: Floats) -> None:
        count, pins = self.solver.constraint_count, self.solver.pins
        directions = np.hstack([self.solver.normals, np.zeros((self.solver.pattern.size, pins.size))])
        pinned = count + np.arange(pins.size)
        directions[pins, pinned] = np.sqrt(stiffness)
        solved = self._pinned.solve(directions)
        middle = directions.T @ solved
        scale = 1 / np.sqrt(middle.diagonal())  # terms in very different units share this matrix
        middle[pinned, pinned] -= 1
        eigenvalues, vectors = np.linalg.eigh(middle * scale * scale[:, None])
        if (eigenvalues > 0).sum() != count or (eigenvalues < 0).sum() != pins.size:
            raise NotPositiveDefinite
        self._directions, self._eigenvalues = directions @ (scale[:, None] * vectors), eigenvalues
        self._left = solved @ (scale[:, None] * vectors)
        self._right = self._left / -eigenvalues
        self.log_det += float(np.log(np.abs(eigenvalues)).sum() - 2 * np.log(scale).sum())

    def solve(self, right: Floats) -> Floats:
        """Σ times a vector or matrix."""
        solved = self._pinned.solve(right)
        if self.solver.constraint_count:
            solved += self._left @ (self._right.T @ right)
        return solved

    def colour(self, z: Floats) -> Floats:
        """R times a matrix, where RRᵀ = Σ. So standard normal columns become draws from N(0, Σ)."""
        return self._pinned.colour(self._stretch(z))

    def whiten(self, gradients: Floats) -> Floats:
        """Rᵀ times a matrix."""
        return self._stretch(self._pinned.whiten(gradients))

    @property
    def idle(self) -> Floats:
        """An orthonormal basis of the z that R takes to zero: one for each constraint."""
        count = self.solver.constraint_count
        return self._root_correction[0][:, :count] if count else self.solver.normals

    def _stretch(self, z: Floats) -> Floats:
        if not self.solver.constraint_count:
            return z
        basis, stretches = self._root_correction
        return z + basis @ (stretches[:, None] * (basis.T @ z))

    @cached_property
    def _root_correction(self) -> tuple[Floats, Floats]:
        """Whitened by H̃, Σ is the identity but in a few directions: those, and its root less 1 in each."""
        basis, triangle = np.linalg.qr(self._pinned.whiten(self._directions))
        changes, vectors = np.linalg.eigh(triangle / -self._eigenvalues @ triangle.T)
        changes[: self.solver.constraint_count] = -1
        return basis @ vectors, np.sqrt(1 + changes) - 1

    def inverse(self, pattern: ArrowPattern) -> Floats:
        """The entries of Σ on a pattern: the solver's own, or another with the same border."""
        values = self._pinned.inverse(pattern)
        if self.solver.constraint_count:
            pattern.add_low_rank(values, self._left, self._right)
        return values
