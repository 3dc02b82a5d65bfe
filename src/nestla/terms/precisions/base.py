"""Prior precisions Q(θ): values and derivatives on a pattern that never changes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import symmetric_product


class PrecisionValue(NamedTuple):
    entries: Floats
    derivatives: Floats  # ∂entries/∂θ, a row per parameter
    log_det: float  # on the block's constraint set, without its flat coefficients
    log_det_gradient: Floats
    workings: Any = None  # what the precision keeps for its own `displacements` and `information`


class Precision(ABC):
    """`rows` and `cols` list each entry of one triangle once."""

    rows: Ints
    cols: Ints
    rank: int  # on the constraint set
    is_scaled_by_first: ClassVar[bool] = False  # θ₀ is the log variance of all that any parameter governs

    @abstractmethod
    def at(self, theta: Floats) -> PrecisionValue: ...

    @abstractmethod
    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        """Q⁻¹Qⱼx for each parameter j, given the `forces` Qⱼx. In a Kronecker product, x is a matrix."""

    def multiply(self, matrices: Floats, x: Floats) -> Floats:
        """x times each of some matrices on the pattern."""
        return np.array([symmetric_product(self.rows, self.cols, entries, x, len(x)) for entries in matrices])

    def information(self, value: PrecisionValue, posterior: Floats) -> Floats | None:
        """Roughly Fisher's information about θ, if the posterior covariance on the pattern tells it."""
        return None

    def surprise(self, value: PrecisionValue, x: Floats, observed: Floats, expected: Floats, shrunk: float) -> Any:
        """xᵀQx over its expectation, for the part of Q that each parameter governs. `shrunk` is tr(ΣQ)."""
        if self.is_scaled_by_first:
            return observed[0] / expected[0]
        return self.multiply(value.entries[None], x) @ x / (self.rank - shrunk)

    @property
    def diagonal_parts(self) -> Floats | None:
        """Those of a Q that is Σ diag(partⱼ) / varianceⱼ on its `rows`. Several such blocks can be handled as one."""
        return None


class Diagonal(Precision):
    """Q = Σ diag(partⱼ) / varianceⱼ. Coefficients that no part covers are left out."""

    def __init__(self, parts: Floats) -> None:
        self.rows = self.cols = np.flatnonzero(parts.any(axis=0))
        self.parts, self.rank = parts[:, self.rows], self.rows.size

    def at(self, theta: Floats) -> PrecisionValue:
        derivatives = self.parts * -np.exp(-theta)[:, None]
        entries = -derivatives.sum(axis=0)
        return PrecisionValue(entries, derivatives, np.log(entries).sum(), derivatives @ (1 / entries))

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        inverse = np.zeros(x.size)
        inverse[self.rows] = 1 / value.entries
        return forces * inverse

    def surprise(self, value: PrecisionValue, x: Floats, observed: Floats, expected: Floats, shrunk: float) -> Floats:
        return observed / expected

    @property
    def diagonal_parts(self) -> Floats:
        return self.parts


class Constant(Precision):
    """A sparse matrix with no parameters."""

    def __init__(self, matrix: Any, log_det: float) -> None:
        matrix = matrix.tocoo()
        lower = matrix.row >= matrix.col
        self.rows, self.cols = (matrix.row[lower].astype(np.int64), matrix.col[lower].astype(np.int64))
        self._value = PrecisionValue(matrix.data[lower], np.zeros((0, self.rows.size)), log_det, np.zeros(0))

    def at(self, theta: Floats) -> PrecisionValue:
        return self._value

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        return forces


class Scaled(Constant):
    """Q = R / variance, for a structure R whose rank and log determinant are known."""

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

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        return -x[None]


class Summed(Precision):
    """Q = fixed + Σ partⱼ / varianceⱼ, for a few dense matrices.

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

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        return np.pad(forces[:, : self.rank] @ value.workings[0], ((0, 0), (0, x.size - self.rank)))

    def information(self, value: PrecisionValue, posterior: Floats) -> Floats:
        inverse, derivatives = value.workings
        learned = inverse.copy()
        learned[self.rows, self.cols] = learned[self.cols, self.rows] = inverse[self.rows, self.cols] - posterior
        products = learned @ derivatives
        return np.asarray(0.5 * np.einsum("jab,kba->jk", products, products))


class Stacked(Precision):
    """Independent runs of coefficients, each a known structure over a variance of its own.

    Unless a subclass says otherwise, θ is the log variance of the first run, and the others have 1.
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
        """That of each run, and its derivatives with a row per parameter."""
        derivatives = np.eye(1, self._ranks.size)
        return theta @ derivatives, derivatives

    def at(self, theta: Floats) -> PrecisionValue:
        logs, derivatives = self.log_variances(theta)
        entries = self._entries * np.exp(-logs)[self._run_of_entry]
        log_det = self._log_det - float(logs @ self._ranks)
        return PrecisionValue(
            entries, -derivatives[:, self._run_of_entry] * entries, log_det, -derivatives @ self._ranks
        )

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        return np.array([(-slope[self._run_of] * x.T).T for slope in self.log_variances(theta)[1]])
