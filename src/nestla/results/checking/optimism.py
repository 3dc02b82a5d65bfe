"""A left-out row is flattered by hyperparameters that were estimated with it. This measures that, to first order.

The log marginal likelihood without some rows is that of all rows, less their log density given the others. So along a
direction of θ that is one standard error long, leaving them out moves the estimate by minus that density's derivative.
"""

from collections.abc import Callable

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.correction import moved
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.laplace.reml import funnel_free_objective
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.results.checking.criteria import row_criteria

# The hyperparameters are differenced over this many standard errors. A shorter step needs a closer mode.
_SPACING = 0.01


def optimism(fit: Fit, problem: Problem, scores: Callable[[Mode], Floats]) -> Floats | float:
    """Return the fall in each row's log density (n,) as θ moves to its estimate without that row.

    `scores` gives, at any mode, each row's log density and that of all that is left out with it, (2, n). They are NaN
    for a row that the others cannot predict.
    """
    directions, total = fit.uncertainty.directions.T, 0.0
    if fit.joint or not directions.size:
        return total
    here = scores(balanced_mode(problem, fit))
    for direction in directions:
        spacing = _SPACING / max(np.abs(direction).max(), 1)
        there = scores(balanced_mode(problem, fit, moved(problem.parameters, fit.theta, spacing * direction)))
        total += np.nan_to_num((there - here).prod(axis=0), posinf=0, neginf=0) / spacing**2
    return total


def optimism_of_rows(fit: Fit, problem: Problem) -> Floats | float:
    """Return the `optimism` of each row's log CPO."""

    def scores(mode: Mode) -> Floats:
        *_, log_cpo, _, is_informed = row_criteria(problem, Fit(mode, fit.record))
        return np.where(is_informed, [log_cpo, log_cpo], np.nan)

    return optimism(fit, problem, scores)


def balanced_mode(problem: Problem, fit: Fit, theta: Floats | None = None) -> Mode:
    """Return the mode at the fit's θ or another. There the rows' scores balance the prior of each random effect."""
    objective, theta = funnel_free_objective(problem), fit.theta if theta is None else theta
    quadratic = objective.likelihood.quadratic_at(objective.mode(theta, fit.mode.x, 1e-12).x, theta)
    return Newton(problem, objective.likelihood, theta).mode_from(quadratic)
