"""Maximum likelihood, which is the objective of REML with the unpenalised coefficients no longer integrated out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.correction import can_interpolate, smoothing_root, working_model
from nestla.engines.laplace.descent import Descent, SearchResult, held
from nestla.engines.laplace.newton import TOLERANCE, Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.reml import funnel_free_objective, marginal_objective
from nestla.errors import InferenceError, OptimizationError, UnsupportedEngineError
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.progress import progress
from nestla.parameters.parameter import Parameter


class Maximum(NamedTuple):
    """The greatest log-likelihood with the random effects integrated out, and what was estimated to reach it."""

    log_likelihood: float
    parameter_count: float

    @property
    def aic(self) -> float:
        return 2 * (self.parameter_count - self.log_likelihood)

    def bic(self, rows: float) -> float:
        return float(np.log(rows) * self.parameter_count - 2 * self.log_likelihood)


def under_its_method(problem: Problem) -> Problem:
    """Return the problem whose objective is the criterion that the user chose."""
    return _under_ml(problem, _fixed(problem)) if problem.structure.description.estimator.method == "ml" else problem


def objective_near(problem: Problem, mode: Mode) -> Objective:
    """Return the most exact objective around a fit. That of least squares is built from its sums, with no rows."""
    if problem.response.is_least_squares:
        return Objective(problem, working_model(problem, mode))
    return marginal_objective(problem, funnel_free_objective(problem).mode(mode.theta, mode.x, 1.0))


def by_maximum_likelihood(problem: Problem, found: SearchResult) -> SearchResult:
    """Go on from the optimum of REML to that of maximum likelihood."""
    better = _search(objective_near(under_its_method(problem), found.mode), found.mode, problem.parameters)
    return better._replace(
        mode=replace(better.mode, problem=problem),
        evaluations=found.evaluations + better.evaluations,
        is_exact_optimum=found.is_exact_optimum,
    )


def maximum(problem: Problem, near: Mode) -> Maximum:
    """Return the maximum of the likelihood, with no priors on the hyperparameters, from the mode of any fit.

    A smooth is not integrated out but taken at its estimate, once its smoothing parameters are found. It counts its
    effective degrees of freedom, with the first-order correction of Wood, Pya and Säfken (2016).
    """
    whole, parameters = _fixed(problem), [replace(parameter, prior=None) for parameter in problem.parameters]
    objective = objective_near(_under_ml(problem, whole), near)
    mode = (found := _search(objective, near, parameters)).mode
    count = 0.0
    if smooths := [p for p in problem.structure.blocks if p.block.role == "smooth" and not p.block.is_random]:
        count = _penalised_edf(found, smooths)
        parameters = held(parameters, {own.name for placed in smooths for own in placed.block.parameters})
        objective = objective_near(_under_ml(problem, whole := whole + smooths), mode)
        mode = _search(objective, mode, parameters).mode
    is_maximised = _maximised(problem, whole)
    count += is_maximised.sum() - round(float(problem.solver.normals.shares() @ is_maximised))
    count += sum(parameter.is_free for parameter in parameters) - problem.aliasing.coefficients.size
    return Maximum(_log_likelihood(objective, mode, whole), float(count))


def _fixed(problem: Problem) -> list[Placed]:
    """Return the blocks of fixed effects, except any whose prior has a variance to estimate."""
    return [placed for placed in problem.structure.in_role("fixed") if not placed.block.parameters]


def _maximised(problem: Problem, whole: Sequence[Placed]) -> Mask:
    """Mark the coefficients of the `whole` blocks, and all others that have a vague prior."""
    is_maximised = problem.structure.mask_of(whole)
    is_maximised[problem.structure.prior_pattern.flat] = True
    return is_maximised


def _under_ml(problem: Problem, whole: Sequence[Placed]) -> Problem:
    if problem.structure.imposed[:, is_maximised := _maximised(problem, whole)].any():
        raise UnsupportedEngineError(
            "Maximum likelihood, and so AIC, is not available with constraints on fixed effects. Write the "
            "constrained effects as fewer columns."
        )
    return problem.with_maximised(is_maximised)


def _search(objective: Objective, near: Mode, parameters: Sequence[Parameter]) -> SearchResult:
    problem = objective.problem
    with problem.solver.threads(), progress("Maximising the likelihood") as tick:
        descent = Descent.onwards(objective, tick, parameters)
        if not any(parameter.is_free for parameter in descent.parameters):
            return descent.finish(near.theta, near.x)
        try:
            return descent.finish_at(descent.descend(near.theta, near.x))
        except InferenceError as error:
            if not can_interpolate(problem):
                raise
            raise OptimizationError(
                "The likelihood has no maximum: the terms can pass through every row, so it grows without limit as "
                "sigma falls to zero. Keep to REML, and rank models with nestla.compare()."
            ) from error


def _log_likelihood(objective: Objective, near: Mode, whole: Sequence[Placed]) -> float:
    """Return the objective without the prior density of the coefficients that are maximised."""
    problem, theta = objective.problem, near.theta
    mode = objective.integral(objective.mode(theta, near.x, TOLERANCE))
    x, bounds = mode.x * _maximised(problem, whole), problem.structure.columns.bounds
    log_dets = [placed.block.precision.at(theta[placed.parameters]).log_det for placed in whole]
    log_prior = 0.5 * (problem.prior.vague_log_det + sum(log_dets) - x @ mode.prior.multiply(x))
    return float(mode.log_marginal_likelihood - log_prior - (bounds.log_prior(mode.x) if bounds else 0))


def _penalised_edf(found: SearchResult, smooths: Sequence[Placed]) -> float:
    """Return the smooths' corrected effective degrees of freedom, less their number of coefficients."""
    mode, problem = found.mode, found.mode.problem
    is_smooth, is_smoothing = problem.structure.mask_of(smooths), np.zeros(mode.theta.size, dtype=bool)
    for placed in smooths:
        is_smoothing[placed.parameters] = [parameter.is_free for parameter in placed.block.parameters]
    shrinkage = mode.prior.shrinkage(mode.covariance)
    shrinkage[problem.structure.prior_pattern.flat] = 0
    added = 0.0
    if found.last and (chosen := np.flatnonzero(is_smoothing & ~found.at_boundary)).size:
        derivatives = found.last.derivatives
        root = smoothing_root(derivatives.curvature[np.ix_(chosen, chosen)])
        errors: Floats = derivatives.dx_dtheta[:, chosen] @ root
        added = float(np.vdot(errors, mode.multiply_hessian(errors) - mode.prior.multiply(errors * is_smooth[:, None])))
    return added - float(shrinkage @ is_smooth)
