"""The scales: further predictors, such as that of a `noise_formula`, which set how much each row says about the mean.

The joint mode of a mean and a scale is biased as maximum likelihood is, by the degrees of freedom that the mean takes.
If those are many it lies down a funnel, or does not exist. These likelihoods keep the engines out of there.
"""

from copy import copy

import numpy as np

from nestla.engines.laplace.likelihood import (
    Likelihood,
    QuadraticApproximation,
    RowLikelihood,
    Sensitivity,
    likelihood_of,
)
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.model.problem import Problem, System
from nestla.numerics.arrays import Floats, Mask


def scale_masks(problem: System) -> tuple[Mask, Mask]:
    """The scales' coefficients, and their hyperparameters."""
    coefficients, parameters = np.zeros(problem.pattern.size, bool), np.zeros(len(problem.parameters), bool)
    for placed in problem.structure.blocks:
        coefficients[placed.coefficients] = parameters[placed.parameters] = placed.predictor in problem.response.scales
    return coefficients, parameters


def entries_among(problem: System, is_chosen: Mask) -> Mask:
    """The entries of a matrix that pair up some coefficients."""
    pattern = problem.pattern
    panel = np.outer(is_chosen, is_chosen[pattern.sparse_size :])
    return np.append(is_chosen[pattern.rows] & is_chosen[pattern.cols], panel)


def is_crowded(mode: Mode) -> bool:
    return bool(mode.edf[~scale_masks(mode.problem)[0]].sum() > _most_edf(mode.problem))


def starts_crowded(problem: Problem, likelihood: Likelihood, theta: Floats, x: Floats) -> bool:
    if (~scale_masks(problem)[0]).sum() <= _most_edf(problem):
        return False
    return is_crowded(gaussian_mode(problem, likelihood.quadratic_at(x, theta, convex=True), theta))


def _most_edf(problem: System) -> float:
    """More would bias a normal's sigma by over 1%, and by over 1.4 of its standard errors."""
    rows = problem.totals.frequency
    return float(2 * np.sqrt(rows) + 0.02 * rows)


def likelihood_around(problem: Problem, mode: Mode, is_joint_mode: bool) -> Likelihood:
    """One of which an estimate's mode is the mode."""
    return likelihood_of(problem) if is_joint_mode else NearScales(problem, mode.point.quadratic)


class AtScales(RowLikelihood):
    """The likelihood of the other coefficients, with the scales' as they are in `x`. To an engine those are zero."""

    def __init__(self, problem: Problem, x: Floats) -> None:
        given = copy(problem)
        given.response = problem.response.given_scales
        super().__init__(given)
        self._is_scale, self._held = scale_masks(problem)[0], x

    def whole(self, x: Floats) -> Floats:
        return np.where(self._is_scale, self._held, x)

    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        found, own = super()._pass(self.whole(x), theta, convex), np.flatnonzero(self._is_scale)
        found.hessian[self._problem.pattern.locate(own, own)] = 1  # which only adds a constant to the evidence
        return found._replace(x=x, gradient=found.gradient * ~self._is_scale)

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        return super().sensitivity(at._replace(x=self.whole(at.x)), theta, covariance)


class NearScales(AtScales):
    """Exact in the other coefficients and in the dispersions. In the scales it is the Gaussian of a fit's `anchor`."""

    def __init__(self, problem: Problem, anchor: QuadraticApproximation) -> None:
        super().__init__(problem, anchor.x)
        self._anchor, self._is_among_others = anchor, entries_among(problem, ~self._is_scale)

    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        found, anchor = super()._pass(x, theta, convex), self._anchor
        step, slope = x - anchor.x, anchor.gradient * self._is_scale
        fall = self._problem.pattern.multiply(anchor.hessian * ~self._is_among_others, step)
        hessian = np.where(self._is_among_others, found.hessian, anchor.hessian)
        return QuadraticApproximation(
            x, found.value + float((slope - 0.5 * fall) @ step), found.gradient + slope - fall, hessian
        )
