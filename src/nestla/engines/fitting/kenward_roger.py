"""This module adjusts the covariance of a Gaussian model's fixed effects, as Kenward and Roger (1997) do.

With Φ for that covariance and V for the responses', the adjustment is -Σ ∂²Φ along each direction of θ's error, on a
path that is straight in V. So it has no term in V's second derivatives, and does not depend on the parameterisation.
On that path a precision P, of the prior or of the residuals, has the second derivative 2P′P⁻¹P′. So with H′ and H″ from
those, it is the fixed effects' part of

    Σ (H″ - 2H′ΣH′) Σ.
"""

import numpy as np

from nestla.engines.fitting.adjustment import Adjustment, loadings_of
from nestla.engines.fitting.covariance import Covariance
from nestla.engines.laplace.correction import ThetaUncertainty, inverse_root, working_model
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.likelihoods.correlated import CorrelatedLikelihood
from nestla.errors import ModelValidationError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints
from nestla.parameters.scales import LogVariance

# A difference is this many standard errors long. A longer one suffers less from rounding, and more from truncation.
_SPACING = 1e-5


def kenward_roger(problem: Problem, mode: Mode, observed: ThetaUncertainty) -> tuple[ThetaUncertainty, Adjustment]:
    """Return the method's own uncertainty of θ, given that from the observed information, and its adjustment."""
    _require_linear_model(problem)
    uncertainty, chosen = observed, np.flatnonzero(observed.theta.any(axis=1))
    if chosen.size and not problem.dependence and _is_linear_in(problem, chosen):
        root, sds = np.zeros_like(observed.theta), np.linalg.norm(observed.theta, axis=1)
        root[chosen] = inverse_root(_expected_information(problem, mode, chosen, sds))
        uncertainty = observed._replace(theta=root)
    loadings = loadings_of(mode, problem.structure.mask_of(problem.structure.in_role("fixed")))
    x = np.ascontiguousarray(loadings[: mode.x.size])
    excess = _half_second_derivatives(problem, mode, x, uncertainty.theta)
    for change in Covariance(mode, uncertainty, None, is_conditional=False).precision_changes(x):
        excess -= change.T @ mode.factor.solve(change)
    return uncertainty, Adjustment(loadings, excess + excess.T, np.zeros((0, *excess.shape)))


def _require_linear_model(problem: Problem) -> None:
    response = problem.response
    if not response.is_quadratic or problem.structure.imposed.size:
        raise ModelValidationError(
            "ddf='kenward-roger' is for a Gaussian family with the identity link, and with no noise_formula, bounds or "
            f"constraints. For this {response.family.title} model leave it out, to get Satterthwaite's method."
        )


def _half_second_derivatives(problem: Problem, mode: Mode, x: Floats, directions: Floats) -> Floats:
    """Return the sum of xᵀP′P⁻¹P′x over both precisions and all `directions` (m, r), for x of shape (p, k)."""
    pattern = problem.pattern
    if problem.dependence:
        total = CorrelatedLikelihood(problem).half_second_derivatives(mode.x, mode.theta, x, directions)
    else:
        total = np.square(directions[0]).sum() * x.T @ pattern.multiply(mode.point.quadratic.hessian, x)
    shape = x.shape[1], len(directions), len(x)  # There may be no fixed effects.
    solved = np.reshape([mode.prior.solved_derivatives(column) for column in x.T.copy()], shape)
    for direction in directions.T:
        change = mode.prior.with_derivative(np.zeros(pattern.length), direction)
        total += direction @ solved @ pattern.multiply(change, x)
    return np.asarray(total)


def _is_linear_in(problem: Problem, chosen: Ints) -> bool:
    """Return whether V is linear in the chosen parameters, and none has a prior.

    The information is then the expected one, as in pbkrtest. Otherwise it stays the observed one, as in SAS and mmrm.
    """
    is_linear = np.array([bool(p.matrix) or isinstance(p.scale, LogVariance) for p in problem.parameters])
    for block, _, _, parameters in problem.structure.blocks:
        is_linear[parameters] &= bool(block.group_size) or len(block.parameters) == 1
    return bool(is_linear[chosen].all()) and not any(problem.parameters[j].prior for j in chosen)


def _expected_information(problem: Problem, mode: Mode, chosen: Ints, sds: Floats) -> Floats:
    """Return Fisher's information about the chosen parameters, in the coordinates of `Derivatives`.

    Where V is linear, that is minus the Hessian of REML's log determinants, whose gradient is known exactly.
    """
    objective, space = Objective(problem, working_model(problem, mode)), Space(problem.parameters)
    chart = Chart(space, mode.theta)

    def gradient(step: Floats) -> Floats:
        there = objective.mode(chart.moved(step), mode.x, np.inf)
        found = there.prior.derivatives(there.x, there.covariance).expected
        of_rows = objective.likelihood.sensitivity(there.point.quadratic, there.theta, there.covariance).expected
        found[: of_rows.size] = of_rows
        return np.asarray(found @ Chart(space, there.theta).shrink @ chart.stretch)[chosen]

    here, steps = gradient(np.zeros(sds.size)), np.diag(_SPACING * sds)
    information = np.array([(here - gradient(steps[j])) / steps[j, j] for j in chosen])
    return (information + information.T) / 2
