"""Prior precisions Q(θ): values and derivatives on a pattern that never changes."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.linalg.arrow import symmetric_product


class PrecisionValue(NamedTuple):
    entries: Floats
    slopes: Floats  # ∂entries/∂θ, a row per parameter
    log_det: float  # on the block's constraint set, without its flat coefficients
    log_det_slopes: Floats


class Precision(ABC):
    """`rows` and `cols` list each entry of one triangle once."""

    rows: Ints
    cols: Ints
    rank: int  # on the constraint set

    @abstractmethod
    def at(self, theta: Floats) -> PrecisionValue: ...

    @abstractmethod
    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        """Q⁻¹Qⱼx for each parameter j, given the `forces` Qⱼx."""

    def multiply(self, matrices: Floats, x: Floats) -> Floats:
        """x times each of some matrices on the pattern."""
        return np.array([symmetric_product(self.rows, self.cols, entries, x, x.size) for entries in matrices])

    def information(self, theta: Floats, posterior: Floats) -> Floats | None:
        """Roughly Fisher's information about θ, if the posterior covariance on the pattern tells it."""
        return None


class Diagonal(Precision):
    """Q = Σ diag(partⱼ) / varianceⱼ. Coefficients that no part covers are left out."""

    def __init__(self, parts: Floats) -> None:
        self.rows = self.cols = np.flatnonzero(parts.any(axis=0))
        self.parts, self.rank = parts[:, self.rows], self.rows.size

    def at(self, theta: Floats) -> PrecisionValue:
        slopes = self.parts * -np.exp(-theta)[:, None]
        entries = -slopes.sum(axis=0)
        return PrecisionValue(entries, slopes, np.log(entries).sum(), slopes @ (1 / entries))

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        inverse = np.zeros(x.size)
        inverse[self.rows] = 1 / value.entries
        return forces * inverse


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

    def at(self, theta: Floats) -> PrecisionValue:
        entries = self._value.entries * np.exp(-theta[0])
        log_det = self._value.log_det - self.rank * theta[0]
        return PrecisionValue(entries, -entries[None], log_det, np.array([-self.rank]))

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        return -x[None]
