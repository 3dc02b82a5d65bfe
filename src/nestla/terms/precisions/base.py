"""A prior precision Q(θ) gives its values and derivatives on a sparsity pattern that never changes.

In the shapes, p counts the coefficients, m the hyperparameters and nnz the entries of the pattern.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.entries import symmetric_product


class PrecisionValue(NamedTuple):
    """A precision and its derivatives at one θ."""

    entries: Floats  # (nnz,)
    derivatives: Floats  # (m, nnz), the Jacobian of the entries
    log_det: float  # on the block's constraint set, without its flat coefficients
    log_det_gradient: Floats  # (m,)
    workings: Any = None  # what the precision keeps for its own `solve_mixed` and `information`


class Precision(ABC):
    """A symmetric matrix Q(θ). `rows` and `cols` (nnz,) list each entry of one triangle once."""

    rows: Ints
    cols: Ints
    rank: int  # on the constraint set
    points: Floats | None = None  # (p, coordinates), if the coefficients are the vertices of a mesh
    is_scaled_by_first: ClassVar[bool] = False  # whether exp(-θ₀) multiplies every entry that depends on θ
    is_local: ClassVar[bool] = False  # whether it is diagonal, and its block of Σ is slight off the pattern of H

    @abstractmethod
    def at(self, theta: Floats) -> PrecisionValue:
        """Return the entries, the log determinant and their derivatives at `theta` (m,)."""

    def value_at(self, theta: Floats) -> PrecisionValue:
        """Return what `at` returns, but perhaps without the derivatives, if that is quicker."""
        return self.at(theta)

    def at_each(self, thetas: Floats) -> tuple[Floats, Floats]:
        """Return the entries (k, nnz) and the log determinant (k,) at each row of `thetas` (k, m)."""
        values = [self.value_at(theta) for theta in thetas]
        return np.array([value.entries for value in values]), np.array([value.log_det for value in values])

    @abstractmethod
    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        """Return Q⁻¹Qⱼx for each hyperparameter j, where Qⱼ = ∂Q/∂θⱼ.

        `x` has shape (p,), or (p, copies) in a Kronecker product. `mixed` holds the mixed derivatives of ½xᵀQx in
        θⱼ and x, which are Qⱼx. Like the result, it has a leading axis of length m and then the shape of `x`.
        """

    def multiply(self, matrices: Floats, x: Floats) -> Floats:
        """Return the products (k, p) of `x` (p,) with k symmetric `matrices` (k, nnz) on the pattern."""
        return np.array([symmetric_product(self.rows, self.cols, entries, x, len(x)) for entries in matrices])

    def information(self, value: PrecisionValue, posterior: Floats) -> Floats | None:
        """Return an approximation (m, m) to the Fisher information about θ, or None if the precision has none.

        `posterior` (nnz,) holds the posterior covariance Σ on the pattern.
        """
        return None

    def surprise(self, value: PrecisionValue, x: Floats, observed: Floats, expected: Floats, shrunk: float) -> Any:
        """Return xᵀQx over its expectation, for the part of Q that each hyperparameter governs.

        The result is a scalar or has shape (m,). `observed` (m,) holds -xᵀQⱼx / 2, `expected` (m,) holds its
        expectation, and `shrunk` is tr(ΣQ).
        """
        if self.is_scaled_by_first:
            return observed[0] / expected[0]
        return self.multiply(value.entries[None], x) @ x / (self.rank - shrunk)

    @property
    def diagonal_parts(self) -> Floats | None:
        """Return the parts (m, nnz) if Q = Σ diag(partⱼ) / varianceⱼ, and otherwise None. Such blocks can be merged."""
        return None


class Diagonal(Precision):
    """The precision Q = Σ diag(partⱼ) / varianceⱼ, for `parts` (m, p). Coefficients in no part are left out."""

    def __init__(self, parts: Floats) -> None:
        self.rows = self.cols = np.flatnonzero(parts.any(axis=0))
        self.parts, self.rank = parts[:, self.rows], self.rows.size

    def at(self, theta: Floats) -> PrecisionValue:
        derivatives = self.parts * -np.exp(-theta)[:, None]
        entries = -derivatives.sum(axis=0)
        return PrecisionValue(entries, derivatives, np.log(entries).sum(), derivatives @ (1 / entries))

    def at_each(self, thetas: Floats) -> tuple[Floats, Floats]:
        entries = np.exp(-thetas) @ self.parts
        return entries, np.log(entries).sum(axis=1)

    def multiply(self, matrices: Floats, x: Floats) -> Floats:
        if x.ndim > 1:
            return super().multiply(matrices, x)
        products = np.zeros((len(matrices), x.size))
        products[:, self.rows] = matrices * x[self.rows]
        return products

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        inverse = np.zeros(x.size)
        inverse[self.rows] = 1 / value.entries
        return mixed * inverse

    def surprise(self, value: PrecisionValue, x: Floats, observed: Floats, expected: Floats, shrunk: float) -> Floats:
        return observed / expected

    @property
    def diagonal_parts(self) -> Floats:
        return self.parts


class LocalDiagonal(Diagonal):
    """That of separate curves, each of which has rows and hyperparameters of its own."""

    is_local = True


class Constant(Precision):
    """A sparse precision with no hyperparameters."""

    def __init__(self, matrix: Any, log_det: float) -> None:
        matrix = matrix.tocoo()
        lower = matrix.row >= matrix.col
        self.rows, self.cols = (matrix.row[lower].astype(np.int64), matrix.col[lower].astype(np.int64))
        self._value = PrecisionValue(matrix.data[lower], np.zeros((0, self.rows.size)), log_det, np.zeros(0))
        self.log_det, self.shape = log_det, matrix.shape

    @property
    def lower_triangle(self) -> sparse.coo_array:
        return sparse.coo_array((self._value.entries, (self.rows, self.cols)), self.shape)

    def at(self, theta: Floats) -> PrecisionValue:
        return self._value

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return mixed


class Scaled(Constant):
    """The precision Q = R / variance, for a structure matrix R whose rank and log determinant are known."""

    def __init__(self, structure: Any, rank: int, log_det: float) -> None:
        super().__init__(structure, log_det)
        self.rank = rank

    @classmethod
    def diagonal(cls, entries: Floats) -> "Scaled":
        return cls(sparse.diags_array(entries), entries.size, float(np.log(entries).sum()))

    def at(self, theta: Floats) -> PrecisionValue:
        entries = self._value.entries * np.exp(-theta[0])
        log_det = self._value.log_det - self.rank * theta[0]
        return PrecisionValue(entries, -entries[None], log_det, np.array([-self.rank]))

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return -x[None]


class Summed(Precision):
    """The precision Q = fixed + Σ partⱼ / varianceⱼ, for a dense `fixed` (p, p) and dense `parts` (m, p, p).

    The parts' null spaces must lie along the axes, or a tiny variance would bury them in rounding.
    """

    def __init__(self, fixed: Floats, parts: Floats) -> None:
        self.rows, self.cols = np.tril_indices(len(fixed))
        self._fixed, self._parts, self.rank = fixed, parts, len(fixed)

    def at(self, theta: Floats) -> PrecisionValue:
        derivatives = self._parts * -np.exp(-theta)[:, None, None]
        matrix = self._fixed - derivatives.sum(axis=0)
        scale = matrix.diagonal() ** -0.5
        balanced = matrix * scale * scale[:, None]
        inverse = np.linalg.inv(balanced) * scale * scale[:, None]
        log_det = np.linalg.slogdet(balanced)[1] - 2 * np.log(scale).sum()
        own, traces = (self.rows, self.cols), (derivatives * inverse).sum(axis=(1, 2))
        return PrecisionValue(matrix[own], derivatives[:, *own], log_det, traces, (inverse, derivatives))

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return np.pad(mixed[:, : self.rank] @ value.workings[0], ((0, 0), (0, x.size - self.rank)))

    def information(self, value: PrecisionValue, posterior: Floats) -> Floats:
        inverse, derivatives = value.workings
        learned = inverse.copy()
        learned[self.rows, self.cols] = learned[self.cols, self.rows] = inverse[self.rows, self.cols] - posterior
        products = learned @ derivatives
        return np.asarray(0.5 * np.einsum("jab,kba->jk", products, products))


class Stacked(Precision):
    """A block-diagonal precision, in which each run of coefficients has a known structure and its own variance.

    Unless a subclass says otherwise, θ is the log variance of the first run, and the others have a variance of 1.
    """

    is_scaled_by_first = True

    def __init__(self, runs: Sequence[Scaled]) -> None:
        values, numbers = [run.at(np.zeros(1)) for run in runs], np.arange(len(runs))
        self._run_of = np.repeat(numbers, [run.rows.max() + 1 for run in runs])
        self._run_of_entry = np.repeat(numbers, [run.rows.size for run in runs])
        starts = np.searchsorted(self._run_of, self._run_of_entry)
        self.rows = starts + np.concatenate([run.rows for run in runs])
        self.cols = starts + np.concatenate([run.cols for run in runs])
        self._entries = np.concatenate([value.entries for value in values])
        self._log_det, self._ranks = sum(value.log_det for value in values), np.array([run.rank for run in runs])
        self.rank = int(self._ranks.sum())

    def log_variances(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return the log variance of each run (runs,), and its derivatives (m, runs)."""
        derivatives = np.eye(1, self._ranks.size)
        return theta @ derivatives, derivatives

    def at(self, theta: Floats) -> PrecisionValue:
        logs, derivatives = self.log_variances(theta)
        entries = self._entries * np.exp(-logs).take(self._run_of_entry)
        log_det = self._log_det - float(logs @ self._ranks)
        return PrecisionValue(
            entries, (-derivatives).take(self._run_of_entry, axis=1) * entries, log_det, -derivatives @ self._ranks
        )

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return np.array([(-row[self._run_of] * x.T).T for row in self.log_variances(theta)[1]])


def whitenings(covariances: Floats) -> Floats:
    """Return a lower triangular W with WΣWᵀ = I for each of some covariances (k, w, w)."""
    sds = np.sqrt(covariances.diagonal(0, 1, 2))[:, None]
    return np.asarray(np.linalg.inv(np.linalg.cholesky(covariances / sds / sds.mT)) / sds)


def group_information(whitening: Floats, derivatives: Floats, spreads: Floats) -> Floats:
    """Return the Fisher information (..., m, m) from independent groups, of posterior covariances (..., groups, w, w).

    `whitening` (..., w, w) whitens their prior, whose covariance then has these `derivatives`, (..., m, w, w).
    """
    stack, width = whitening.shape[:-2], whitening.shape[-1]
    square, fourfold = (*stack, width**2, width**2), (*stack, *[width] * 4)
    both = (whitening[..., :, None, :, None] * whitening[..., None, :, None, :]).reshape(square)
    learned = np.eye(width).ravel() - spreads.reshape(*stack, -1, width**2) @ both.mT
    products = np.moveaxis((learned.mT @ learned).reshape(fourfold), -4, -1).reshape(square)
    flat = derivatives.reshape(*stack, -1, width**2)
    return np.asarray(0.5 * flat @ products @ flat.mT)
