"""The likelihood of independent Gaussian rows, and the least-squares problem that starts any other."""

from typing import Any

import numpy as np

from nestla.engines.likelihoods.base import QuadraticApproximation, Sensitivity, WorkingModel, entries_among
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats

# Sums of squares may lose this many times the rounding error before they are taken afresh, at the cost of a pass.
MOST_CANCELLATION = 1e7
# The precision that holds a bounded coefficient still in the pilot. It swamps any other.
_HELD = 1e30


class LeastSquares(WorkingModel):
    """The Gaussian likelihood, whose working model is exact: one pass serves every x and variance."""

    _problem: Problem

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, pilot_quadratic(problem, np.zeros(problem.pattern.size)))

    def quadratic_at(self, x: Floats, theta: Floats, convex: bool = False) -> QuadraticApproximation:
        precision, unit = float(np.exp(-theta[0])), super().quadratic_at(x, theta)
        lost = abs(unit.value - self.anchor.value)
        if lost * precision > MOST_CANCELLATION and lost > abs(unit.value):
            self.anchor = unit = pilot_quadratic(self._problem, x, self.anchor.hessian)
        value = precision * unit.value - 0.5 * self._problem.totals.frequency * theta[0]
        return QuadraticApproximation(x, value, precision * unit.gradient, precision * unit.hessian)

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        count = self._problem.totals.frequency
        half_squares = -np.exp(-theta[:1]) * super().quadratic_at(at.x, theta).value
        residual_df = count - self._problem.pattern.trace(covariance, at.hessian)
        return Sensitivity(
            np.zeros(at.x.size), at.gradient[None], half_squares, np.array([residual_df / 2]), half_squares
        )


def pilot_quadratic(
    problem: Problem, x: Floats, hessian: Floats | None = None, level: float | None = None
) -> QuadraticApproximation:
    """Return the least-squares problem that gives a first guess, expanded at x. With `level`, it aims at that one η.

    Bounded coefficients are not linear, so it holds them where they are.
    """
    design, raw = problem.design.at(x), problem.design.columns.to_raw(x)
    within, is_moved = [index for index, (k, m) in enumerate(design.predictor_pairs) if k == m], raw.any()

    def sums(chunk: Chunk) -> list[Any]:
        targets, weights = problem.response.pilot(chunk.observations)
        if level is not None:
            targets[0] = level
        residuals = targets - (problem.predictors(chunk, raw) if is_moved else chunk.offset)
        scores = weights * residuals
        shares = [-0.5 * float(np.vdot(scores, residuals)), design.multiply_transposed(chunk.rows, scores)]
        if hessian is not None:
            return shares
        paired = np.zeros((len(design.predictor_pairs), len(chunk.rows)))
        paired[within] = weights
        return [*shares, design.cross_products(chunk.rows, paired)]

    value, gradient, *products = problem.sum(sums)
    gradient, hessian = design.columns.from_raw(gradient), design.assemble(*products) if hessian is None else hessian
    if bounds := problem.design.columns.bounds:
        hessian[entries_among(problem, bounds.places).diagonal()] += _HELD
    for held in (np.arange(x.size)[p.coefficients] for p in problem.structure.blocks if p.block.starts_at_zero):
        hessian[problem.pattern.locate(held, held)] += _HELD
    return QuadraticApproximation(x, value, gradient, hessian)
