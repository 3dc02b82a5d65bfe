"""These precisions have no closed form for their determinant, so each keeps a sparse factor of its own."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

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

    def traces(self, factor: SparseCholesky) -> Floats:
        """Return tr(A⁻¹S) for each matrix S, where `factor` factorises A. The result has shape (matrices,)."""
        return self.entries @ (factor.inverse_on_pattern() * np.where(self.rows == self.cols, 1, 2))


class Factorised(NamedTuple):
    """The log determinant and the solver of a precision at unit variance."""

    log_det: float
    derivative: float  # the derivative of `log_det` in the working value of the shape
    solve: Callable[[Floats], Floats]


class PowerSeries(Precision):
    """The precision Q = Σ shapeᵏ Sₖ / variance, over some powers k. θ is (log variance, working value of shape)."""

    is_scaled_by_first = True

    def __init__(self, matrices: SharedPattern, powers: Iterable[float], shape: Parameter) -> None:
        self._matrices, self._powers, self._shape = matrices, np.fromiter(powers, dtype=np.float64), shape
        self.rows, self.cols, self.rank = matrices.rows, matrices.cols, matrices.size

    def at(self, theta: Floats) -> PrecisionValue:
        entries, by_shape = np.exp(-theta[0]) * self._weights(theta[1]) @ self._matrices.entries
        log_det, derivative, solve = self._factorised(theta[1])
        derivatives = np.stack([-entries, by_shape])
        return PrecisionValue(
            entries, derivatives, log_det - self.rank * theta[0], np.array([-self.rank, derivative]), solve
        )

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return np.stack([-x, np.exp(theta[0]) * value.workings(mixed[1])])

    def _weights(self, working: float) -> Floats:
        """Return the matrices' weights and their derivatives in the shape's working value, as (2, matrices)."""
        shape, powers = self._shape.scale.natural(Jet.variable(working, 0, 1)), self._powers
        return np.stack([shape.value**powers, shape[0] * powers * shape.value ** np.where(powers == 0, 0, powers - 1)])

    def _factorised(self, working: float) -> Factorised:
        weights, changes = self._weights(working)
        try:
            factor = self._matrices.factorise(weights)
        except NotPositiveDefinite:
            raise InferenceConvergenceError(
                f"With '{self._shape.name}' at {self._shape.scale.natural(working):.8g} the prior is singular to "
                "rounding. Choose a less extreme value."
            ) from None
        return Factorised(2 * np.log(factor.pivots).sum(), changes @ self._matrices.traces(factor), factor.solve)


class SquaredSeries(PowerSeries):
    """The precision Q = KD⁻¹K / variance, for a diagonal D and K = shapeᵃ D + shapeᵇ S.

    Only K is factorised, since it is far sparser than Q.
    """

    def __init__(self, diagonal: Floats, matrix: Any, powers: tuple[float, float], shape: Parameter) -> None:
        (a, b), first = powers, sparse.diags_array(diagonal)
        products = SharedPattern([first, 2 * matrix, matrix @ sparse.diags_array(1 / diagonal) @ matrix])
        super().__init__(products, (2 * a, a + b, 2 * b), shape)
        self._diagonal, self._root = diagonal, PowerSeries(SharedPattern([first, matrix]), powers, shape)

    def _factorised(self, working: float) -> Factorised:
        log_det, derivative, solve = self._root._factorised(working)
        return Factorised(2 * log_det - np.log(self._diagonal).sum(), 2 * derivative, partial(self._solve_twice, solve))

    def _solve_twice(self, solve: Callable[[Floats], Floats], x: Floats) -> Floats:
        return solve((self._diagonal * solve(x).T).T)
