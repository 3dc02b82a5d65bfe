"""These precisions have no closed form for their determinant, so each keeps a sparse factor of its own."""

from collections.abc import Sequence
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


def cholesky_of(matrix: sparse.csr_array, purpose: str = "The factor") -> SparseCholesky:
    """Return the factor of a symmetric matrix. An error that it is too large names its `purpose`."""
    lower = sparse.tril(matrix, format="coo")
    rows, cols = lower.row.astype(np.int64), lower.col.astype(np.int64)
    return SparseCholesky(SparseAnalysis(matrix.shape[0], rows, cols, purpose), lower.data)


class SharedPattern:
    """Symmetric matrices on the union of their patterns, so that one symbolic analysis serves every weighted sum."""

    def __init__(self, matrices: Sequence[Any], points: Floats | None = None) -> None:
        """Take the matrices, and if they are those of a mesh the `points` of its vertices."""
        self._points = points
        union = sparse.tril(sum(abs(matrix) for matrix in matrices), format="coo")
        self.size, self.rows, self.cols = union.shape[0], union.row.astype(np.int64), union.col.astype(np.int64)
        self.entries = np.array([sparse.csr_array(matrix)[self.rows, self.cols] for matrix in matrices])

    @cached_property
    def _analysis(self) -> SparseAnalysis:
        return SparseAnalysis(self.size, self.rows, self.cols, points=self._points)

    def analysed(self) -> "SharedPattern":
        """Return this pattern, with the analysis done that its first factor would wait for."""
        _ = self._analysis
        return self

    def factorise(self, weights: Floats) -> SparseCholesky:
        """Return the Cholesky factor of the sum of the matrices with these `weights` (matrices,)."""
        return SparseCholesky(self._analysis, weights @ self.entries)

    def factorise_prior(self, weights: Floats, shapes: Sequence[Parameter], working: Floats) -> SparseCholesky:
        """Return the same factor, and blame a failure on the parameters `shapes` at their `working` values."""
        try:
            return self.factorise(weights)
        except NotPositiveDefinite:
            values = (f"'{own.name}' at {own.scale.natural(working[j]):.8g}" for j, own in enumerate(shapes))
            raise InferenceConvergenceError(
                f"With {' and '.join(values)} the prior is singular to rounding. Choose a less extreme value."
            ) from None

    def traces(self, factor: SparseCholesky) -> Floats:
        """Return tr(A⁻¹S) for each matrix S, where `factor` factorises A. The result has shape (matrices,)."""
        return self.entries @ (factor.inverse_on_pattern() * np.where(self.rows == self.cols, 1, 2))


class PowerSeries(Precision):
    """The precision Q = Σₖ Sₖ Πⱼ shapeⱼ^powerₖⱼ / variance. θ is the log variance and the shapes' working values."""

    is_scaled_by_first = True

    def __init__(self, matrices: SharedPattern, powers: Any, *shapes: Parameter) -> None:
        self._matrices, self._shapes = matrices, shapes
        self._powers = np.array(powers, dtype=np.float64).reshape(-1, len(shapes))
        self.rows, self.cols, self.rank = matrices.rows, matrices.cols, matrices.size

    def at(self, theta: Floats) -> PrecisionValue:
        weights = self._weights(theta[1:])
        entries, *by_shape = np.exp(-theta[0]) * weights @ self._matrices.entries
        factor = self._matrices.factorise_prior(weights[0], self._shapes, theta[1:])
        log_det = 2 * np.log(factor.pivots).sum() - self.rank * theta[0]
        gradient = np.append(-self.rank, weights[1:] @ self._matrices.traces(factor))
        return PrecisionValue(entries, np.stack([-entries, *by_shape]), log_det, gradient, factor.solve)

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return np.stack([-x, *(np.exp(theta[0]) * value.workings(each) for each in mixed[1:])])

    def _weights(self, working: Floats) -> Floats:
        """Return the matrices' weights and their derivatives in the `working` values, as (1 + shapes, matrices)."""
        shapes = [own.scale.natural(Jet.variable(working[j], 0, 1)) for j, own in enumerate(self._shapes)]
        values, powers = np.array([shape.value for shape in shapes]), self._powers
        lowered = (values ** (powers - unit).clip(0) for unit in np.eye(values.size))
        slopes = (shapes[j][0] * powers[:, j] * each.prod(axis=1) for j, each in enumerate(lowered))
        return np.stack([(values**powers).prod(axis=1), *slopes])
