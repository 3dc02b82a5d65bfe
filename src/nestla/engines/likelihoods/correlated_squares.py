"""The likelihood of correlated Gaussian residuals from sums that are taken once, so that a step in θ needs no pass.

With the residuals e at some anchor as a last column of the design, Z = [X, e], the log-likelihood depends on the rows
only through ZᵀR⁻¹Z. That is a weighted total of one small matrix for each class of pairs of rows.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nestla.engines.likelihoods.base import QuadraticApproximation, Sensitivity
from nestla.engines.likelihoods.correlated import WholeTable
from nestla.engines.likelihoods.least_squares import MOST_CANCELLATION
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.design.pairs import PairProducts
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.runtime.threads import parallel_map
from nestla.terms.residuals.base import CorrelatedRows

# The sums may hold this many numbers. More spare the passes of more models, and take more memory.
_MOST_NUMBERS = 2**22
# The search's curvature here is the expected one, which ignores what the coefficients take from the residuals. So each
# needs this many rows. With fewer, the search would take more steps than the passes that it spares are worth.
_ROWS_PER_COEFFICIENT = 10
# Threads share the pairs in batches. More and smaller ones keep more threads busy, and each holds a copy of the sums.
_MOST_BATCHES, _LEAST_BATCH = 4, 20_000


class _Sums(NamedTuple):
    anchor: Floats  # (p,)
    products: Floats  # (classes, p + 1, p + 1)


# The stages of a fit each ask for the likelihood, with copies of one problem. All start from the same sums.
_FIRST_SUMS: WeakKeyDictionary[CorrelatedRows, _Sums] = WeakKeyDictionary()


class CorrelatedSquares:
    """The likelihood of a linear mean and a constant sigma, with few coefficients and few classes."""

    is_quadratic = True

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.dependence, CorrelatedRows)
        self._problem, self._rows, self._count = problem, problem.dependence, len(problem.response.parameters)
        if self._rows not in _FIRST_SUMS:
            _FIRST_SUMS[self._rows] = _sums_at(problem, np.zeros(problem.pattern.size))
        self._sums = _FIRST_SUMS[self._rows]

    @staticmethod
    def suits(problem: Problem) -> bool:
        rows, columns = problem.dependence, problem.structure.columns
        if not (isinstance(rows, CorrelatedRows) and problem.response.is_quadratic) or columns.sparse_size:
            return False
        is_small = rows.counts.size * (columns.raw_size + 1) ** 2 <= _MOST_NUMBERS
        return is_small and rows.size >= _ROWS_PER_COEFFICIENT * columns.size

    def quadratic_at(self, x: Floats, theta: Floats, convex: bool = False) -> QuadraticApproximation:
        entries = self._rows.at(theta[: self._count]).entries
        total = np.tensordot(entries.precision, self._sums.products, 1)
        pulls = total @ (step := self._step(x))
        if total[-1, -1] > max(MOST_CANCELLATION, 2 * step @ pulls) and step[:-1].any():
            self._sums = _sums_at(self._problem, x)
            return self.quadratic_at(x, theta)
        value = 0.5 * float(entries.log_det - step @ pulls)
        return QuadraticApproximation(x, value, pulls[:-1], total[:-1, :-1].ravel())

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        residuals, products, step = self._rows.at(theta[: self._count]), self._sums.products, self._step(at.x)
        precision, derivatives = residuals.entries.precision, residuals.entries.precision_derivatives
        pulls = products @ step
        traces = np.tensordot(products, np.pad(covariance.reshape(at.x.size, -1), (0, 1)), 2)
        squares = pulls @ step
        information = 2 * residuals.fisher_information * (precision @ squares) / self._rows.size
        return Sensitivity(
            np.zeros(at.x.size),
            -derivatives @ pulls[:, :-1],
            0.5 * (residuals.log_det_gradient - derivatives @ squares),
            0.5 * derivatives @ traces,
            0.5 * information.diagonal(),
            information=information,
            surprise=float(precision @ squares / (self._rows.size - precision @ traces)),
        )

    def _step(self, x: Floats) -> Floats:
        """Return the u for which Zu is the residuals at x."""
        return np.append(self._sums.anchor - x, 1)


def _sums_at(problem: Problem, x: Floats) -> _Sums:
    table, columns, nothing = WholeTable(problem), problem.design.columns, np.zeros(0, np.int64)
    rows, y, weight, size = table.correlated, table.observations.y, table.observations.weight, columns.raw_size + 1
    raw = columns.to_raw(x)
    residuals = y - np.concatenate(problem.each(lambda chunk: problem.predictors(chunk, raw)[0]))
    design = rows.combined(table.scaled([np.sqrt(weight)], np.sqrt(weight) * residuals))
    products = PairProducts(ArrowPattern(0, size, nothing, nothing), size)
    (first, second), shares, sums = rows.pairs, rows.shares, np.zeros((rows.counts.size, size, size))
    step = max(_LEAST_BATCH, -(-first.size // _MOST_BATCHES))

    def of_batch(own: slice) -> Floats:
        return products.sums(design, design, (first[own], second[own]), shares[own], rows.classes[own])

    for part in parallel_map(of_batch, [slice(start, start + step) for start in range(0, first.size, step)]):
        sums[: len(part)] += part.reshape(-1, size, size)
    basis = np.pad(columns.to_raw(np.eye(x.size)), (0, 1))
    basis[-1, -1] = 1
    return _Sums(x, basis.T @ sums @ basis)
