"""These precisions have no closed form for their determinant, so each keeps a sparse factor of its own."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from nestla.errors import InferenceConvergenceError
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis, SparseCholesky
from nestla.parameters.parameter import Parameter
from nestla.terms.precisions.base import Precision, PrecisionValue


class SharedPattern:
    """Symmetric matrices on the union of their patterns, so that one symbolic analysis serves every weighted sum."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        union = sparse.tril(sum(abs(matrix) for matrix in matrices), format="coo")
        self.size, self.rows, self.cols = union.shape[0], union.row.astype(np.int64), union.col.astype(np.int64)
        self.entries = np.array([sparse.csr_array(matrix)[self.rows, self.cols] for matrix in matrices])

    @cached_property
    def _analysis(self) -> SparseAnalysis:
        return SparseAnalysis(self.size, self.rows, self.cols)

    def factorise(self, weights: Floats) -> SparseCholesky:
        """Return the Cholesky factor of the sum of the matrices with these `weights` (matrices,)."""
        return SparseCholesky(self._analysis, weights @ self.entries)

    def factorise_prior(self, weights: Floats, shape: Parameter, working: float) -> SparseCholesky:
        """Return the same factor, and blame a failure on the parameter `shape` at its `working` value."""
        try:
            return self.factorise(weights)
        except NotPositiveDefinite:
            raise InferenceConvergenceError(
                f"With '{shape.name}' at {shape.scale.natural(working):.8g} the prior is singular to rounding. Choose "
                "a less extreme value."
            ) from None

    def traces(self, factor: SparseCholesky) -> Floats:
        """Return tr(A⁻¹S) for each matrix S, where `factor` factorises A. The result has shape (matrices,)."""
        return self.entries @ (factor.inverse_on_pattern() * np.where(self.rows == self.cols, 1, 2))


class PowerSeries(Precision):
    """The precision Q = Σ shapeᵏ Sₖ / variance, over some powers k. θ is (log variance, working value of shape)."""

    is_scaled_by_first = True

    def __init__(self, matrices: SharedPattern, powers: Iterable[float], shape: Parameter) -> None:
        self._matrices, self._powers, self._shape = matrices, np.fromiter(powers, dtype=np.float64), shape
        self.rows, self.cols, self.rank = matrices.rows, matrices.cols, matrices.size

    def at(self, theta: Floats) -> PrecisionValue:
        weights = self._weights(theta[1])
        entries, by_shape = np.exp(-theta[0]) * weights @ self._matrices.entries
        factor = self._matrices.factorise_prior(weights[0], self._shape, theta[1])
        log_det = 2 * np.log(factor.pivots).sum() - self.rank * theta[0]
        gradient = np.array([-self.rank, weights[1] @ self._matrices.traces(factor)])
        return PrecisionValue(entries, np.stack([-entries, by_shape]), log_det, gradient, factor.solve)

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return np.stack([-x, np.exp(theta[0]) * value.workings(mixed[1])])

    def _weights(self, working: float) -> Floats:
        """Return the matrices' weights and their derivatives in the shape's working value, as (2, matrices)."""
        shape, powers = self._shape.scale.natural(Jet.variable(working, 0, 1)), self._powers
        return np.stack([shape.value**powers, shape[0] * powers * shape.value ** np.where(powers == 0, 0, powers - 1)])
