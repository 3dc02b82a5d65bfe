"""This module measures how uncertain the variance parameters are, and how the coefficients' posterior follows them.

The parameters are the auxiliary ones, those of random terms, and the coefficients of a `noise_formula`. Their
covariance is the inverse of the objective's Hessian. One on its boundary is taken as known, as in lmerTest
(Kuznetsova, Brockhoff and Christensen 2017).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from nestla.engines.laplace.derivatives import Derivatives, objective_derivatives
from nestla.engines.laplace.descent import SearchResult
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective, random_coefficients
from nestla.engines.laplace.quadrature import GroupQuadrature
from nestla.engines.laplace.reml import funnel_free_objective, marginal_objective
from nestla.engines.likelihoods.base import Likelihood, QuadraticApproximation, WorkingModel
from nestla.engines.likelihoods.choice import likelihood_of, pass_likelihood_of
from nestla.engines.likelihoods.least_squares import LeastSquares
from nestla.model.joint.problem import JointProblem
from nestla.model.problem import Problem, System
from nestla.numerics.arrays import Floats, Ints, Mask, covariance_root
from nestla.numerics.calculus.differences import differenced
from nestla.numerics.runtime.trace import tolerating
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance, Unbounded

# A longer difference suffers less from rounding, and more from truncation.
_SPACING = 1e-4
# Where the mode is searched for, a difference is this many standard errors long. A shorter one needs a closer search.
_SEARCHED_SPACING = 0.03
# Over this much of a term's θ the gradient is straight, so one that is known closely can take up to a standard error.
_STRAIGHT_SPACING = 0.01
# That search ends within this share of the difference's length. A smaller share costs more Newton steps.
_SEARCH_ERROR = 0.003
# A parameter with more degrees of freedom keeps the search's curvature. A higher limit costs more evaluations, and
# makes large degrees of freedom more exact, which no interval would show.
_AMPLE_DF = 500
# A parameter that adds a smaller share to every fixed effect's variance is differenced in the working model. A lower
# limit costs more passes over the rows.
_SLIGHT_INFLATION = 0.02
# The working model can understate that share by this factor, unless the random effects' posterior is nearly normal.
_UNDERSTATEMENT = 7.0
# Where the terms can pass through every row, the noise variance can be near zero, and its log then seems unbounded.
# The response's own variance bounds it, so it gets at least these degrees of freedom. More make intervals too narrow.
LEAST_NOISE_DF = 4
# A parameter with less information is taken as known. A lower limit admits more of those that only rounding informs.
_LEAST_INFORMATION = 1e-6
# The eigenvalues of the information, scaled to a unit diagonal, are raised to this. A lower floor is truer to a long
# ridge, and magnifies the differences' errors along a flat one.
_FLATTEST = 1e-5
# No log smoothing parameter gets a larger sd. A higher limit follows a flat likelihood further than a derivative holds.
_WIDEST_SD = 4.0
# A `noise_formula` with more coefficients moves in this many random directions. Each costs a pass and a saved Hessian.
_MOST_NOISE_DIRECTIONS = 24


class ThetaUncertainty(NamedTuple):
    """The variance parameters' error is a sum of r independent directions, each one standard error long.

    θ is in the coordinates of `Derivatives`, so its covariance there is `theta @ theta.T`.
    """

    theta: Floats  # (m, r): the change in θ along each direction
    x: Floats  # (p, r): dx_dtheta times that, if standard errors allow for it, and otherwise zero
    hessians: Floats  # (k, entries): the derivative of XᵀWX in each of k parameters that it depends on
    hessian_steps: Floats  # (k, r): the change in each of those along each direction

    @classmethod
    def none(cls, system: System) -> "ThetaUncertainty":
        """Return the uncertainty of a fit whose parameters are all taken as known."""
        m, pattern = len(system.parameters), system.pattern
        return cls(np.zeros((m, 0)), np.zeros((pattern.size, 0)), np.zeros((0, pattern.length)), np.zeros((0, 0)))


def theta_uncertainty(problem: Problem, found: SearchResult) -> ThetaUncertainty:
    """Return the uncertainty of all variance parameters, at the optimum that a search has found."""
    mode, is_chosen = found.mode, np.arange(found.mode.theta.size) < len(problem.response.parameters)
    # The smoothing parameters fix the unit of the mean, and so the size of a scale that has no unit of its own.
    is_relative = bool({*problem.response.noise_predictors} - {*problem.response.dispersions})
    for placed in problem.structure.blocks:
        is_chosen[placed.parameters] = placed.block.is_random or placed.block.shapes_the_mean or is_relative

    is_normal = GroupQuadrature.are_nearly_normal(problem, mode, random_coefficients(problem))

    def searched(gap: float) -> tuple[Objective, Mode]:
        start = found.last.x if found.last else mode.x
        if found.is_joint_mode:
            objective = Objective(problem)
        elif is_normal or not found.marginal:
            objective = funnel_free_objective(problem) if is_normal else marginal_objective(problem, mode)
        else:
            objective, centre = found.marginal
            return objective, centre if centre.decrement < gap else objective.mode(mode.theta, centre.x, gap)
        return objective, objective.mode(mode.theta, start, gap)

    of_theta = uncertainty_of(is_chosen & ~found.at_boundary, problem, mode, searched, is_normal)
    if not (hessians := _noise_hessians(problem, mode)):
        return of_theta
    theta, x = (np.pad(each, ((0, 0), (0, len(hessians)))) for each in of_theta[:2])
    steps = block_diag(of_theta.hessian_steps, np.eye(len(hessians)))
    return ThetaUncertainty(theta, x, np.vstack([of_theta.hessians, *hessians]), steps)


def uncertainty_of(
    is_chosen: Mask,
    problem: Problem,
    mode: Mode,
    exact: Callable[[float], tuple[Objective, Mode]],
    is_nearly_normal: bool = False,
) -> ThetaUncertainty:
    """Return the uncertainty of the chosen hyperparameters that are free, with the others held at their estimates.

    The analytic curvature serves where it cannot matter, and differences of the working model's gradient where only
    the degrees of freedom depend on it. The rest take passes over the rows, with the objective from `exact`, which
    also gives its mode to within a gap.
    """
    response, parameters = problem.response, problem.parameters
    chosen = np.flatnonzero(is_chosen & np.array([parameter.is_free for parameter in parameters], dtype=bool))
    if not chosen.size:
        return ThetaUncertainty.none(problem)
    working = Objective(problem, working_model(problem, mode))
    needs_rows = (np.arange(mode.theta.size) < len(response.parameters)) & (not response.is_least_squares)
    here = in_working = working.derivatives(mode)
    if needs_rows[chosen].any():
        here = objective_derivatives(mode, likelihood_of(problem))
    information, dx_dtheta = here.curvature.copy(), here.dx_dtheta.copy()
    chosen = chosen[information[chosen, chosen] > _LEAST_INFORMATION]

    # The standard errors of a Gaussian model are conditional on θ, as those of lm and lmerTest are.
    allows_for_theta = np.full(mode.theta.size, not response.family.is_least_squares)
    is_vague = 2 * information.diagonal() < _AMPLE_DF
    is_vague |= np.array([isinstance(p.scale, Unbounded) for p in parameters])  # Its information depends on its unit.
    for placed in problem.structure.blocks:  # The information about a correlation is no count of degrees of freedom.
        is_vague[placed.parameters] = is_vague[placed.parameters].any()
        allows_for_theta[placed.parameters] |= placed.block.shapes_the_mean
    is_exact = needs_rows & (is_vague | (not response.family.has_independent_rows))  # Correlations shape all of H.
    if allows_for_theta.any():
        inflation = _inflation(mode, dx_dtheta * allows_for_theta) * (1 if is_nearly_normal else _UNDERSTATEMENT)
        is_exact |= inflation > _SLIGHT_INFLATION * information.diagonal()
    sds, hessians = information.diagonal().clip(_LEAST_INFORMATION) ** -0.5, dict[int, Floats]()
    is_noisy = has_noisy_gradient(parameters, ~is_chosen)
    spacings = _SEARCHED_SPACING * sds.clip(max=1) if is_noisy else _SPACING * sds.clip(1, 10)
    with tolerating("Differencing the gradient of the marginal likelihood"):
        for j in chosen[(is_vague & ~is_exact)[chosen]]:
            column, dx_dtheta[:, j], _ = _differences(working, mode, in_working, j, spacings[j], np.inf)
            information[~needs_rows, j] = information[j, ~needs_rows] = column[~needs_rows]
        if (own := chosen[is_exact[chosen]]).size:
            lengths = np.maximum(_SEARCHED_SPACING * sds.clip(max=1), sds.clip(max=_STRAIGHT_SPACING) * ~needs_rows)
            lengths = spacings if response.is_quadratic else lengths  # That mode needs no search.
            gap = max(0.5 * (_SEARCH_ERROR * (lengths / sds)[own].min()) ** 2, 1e-14)
            objective, centre = exact(gap)
            here = objective.derivatives(centre)
            for j in own:
                column, dx_dtheta[:, j], hessian = _differences(objective, centre, here, j, lengths[j], gap)
                information[:, j] = information[j] = column
                hessians |= {j: hessian} if needs_rows[j] else {}
    for j in (j for j in chosen if parameters[j].prior):
        information[j, j] -= differenced(parameters[j].log_prior, mode.theta[j])[2]

    steps = np.zeros((mode.theta.size, chosen.size))
    steps[chosen] = inverse_root(information[np.ix_(chosen, chosen)])
    if can_interpolate(problem) and steps[0].any():
        least = min(LEAST_NOISE_DF, (problem.totals.frequency - fixed_coefficients(problem).size) / 2)
        information[0, 0] += max(least / 2 - 1 / (steps[0] @ steps[0]), 0)
        steps[chosen] = inverse_root(information[np.ix_(chosen, chosen)])
    stacked = np.reshape(list(hessians.values()), (len(hessians), problem.pattern.length))
    return ThetaUncertainty(steps, dx_dtheta * allows_for_theta @ steps, stacked, steps[list(hessians)])


def can_interpolate(problem: System) -> bool:
    """Return whether a least-squares model has so many coefficients that no row is left to show the noise alone."""
    return problem.response.is_least_squares and problem.pattern.size >= problem.totals.frequency


def has_noisy_gradient(parameters: Sequence[Parameter], at_boundary: Mask) -> Any:
    """Return whether a covariance matrix has lost two or more directions, for each mask (..., m).

    Rounding then reaches the gradient's third decimal, and would swamp a short difference.
    """
    found = np.zeros(at_boundary.shape[:-1], dtype=bool)
    for matrix in {parameter.matrix for parameter in parameters if parameter.matrix}:
        first = [parameter.matrix for parameter in parameters].index(matrix)
        lost = at_boundary[..., first : first + matrix.width].sum(axis=-1)
        found |= (lost > 1) & (lost < matrix.width)
    return found


def errors_of_each(
    problem: Problem,
    theta: Floats,
    is_chosen: Mask,
    gradient: Floats,
    curvature: Floats,
    at: Callable[[Floats], Floats],
) -> Floats:
    """Return the `ThetaUncertainty.theta` (k, m, m) of k least-squares fits, as `uncertainty_of` finds it for one.

    Their θ and `is_chosen` are (k, m), and `at` gives their gradients at any other θ.
    """
    information, own = curvature.copy(), curvature.diagonal(0, 1, 2)
    is_chosen, is_vague = is_chosen & (own > _LEAST_INFORMATION), 2 * own < _AMPLE_DF
    for placed in problem.structure.blocks:
        is_vague[:, placed.parameters] = is_vague[:, placed.parameters].any(axis=1, keepdims=True)
    lengths = _SPACING * np.nan_to_num(own.clip(_LEAST_INFORMATION) ** -0.5).clip(1, 10)
    for j, rows in enumerate((is_chosen & is_vague).T):
        if rows.any():
            step = lengths * (np.arange(theta.shape[1]) == j)
            beside = at(moved(problem.parameters, theta, step))
            column = _column(problem.parameters[j], j, gradient, beside, lengths[:, j, None])[0]
            information[rows, j] = information[rows, :, j] = column[rows]
    is_among = is_chosen[:, None] & is_chosen[..., None]
    return inverse_root(np.where(is_among, np.nan_to_num(information), np.eye(theta.shape[1]))) * is_chosen[..., None]


def inverse_root(information: Floats) -> Floats:
    """Return an R for which RRᵀ is the inverse of an information matrix, once that is made positive definite."""
    scale = np.abs(information.diagonal(0, -2, -1)).clip(_LEAST_INFORMATION)[..., None] ** -0.5
    values, vectors = np.linalg.eigh(information * scale.mT * scale)
    return np.asarray(scale * vectors / np.sqrt(np.abs(values).clip(_FLATTEST))[..., None, :])


def smoothing_root(information: Floats) -> Floats:
    """Return the `inverse_root` for log variances of penalised terms, whose likelihood can be flat."""
    return inverse_root(information + np.eye(len(information)) / _WIDEST_SD**2)


def moved(parameters: Sequence[Parameter], theta: Floats, step: Floats) -> Floats:
    """Return θ after a step of shape (..., m) in the coordinates of `Derivatives`.

    The step in a variance is the change in its log. In a covariance matrix those are the variances of its LDLᵀ form.
    """
    there = theta + step
    for matrix in dict.fromkeys(parameter.matrix for parameter in parameters if parameter.matrix):
        entries = [j for j, parameter in enumerate(parameters) if parameter.matrix is matrix]
        if (own := step[..., entries]).any():
            own[..., : matrix.width] = np.expm1(own[..., : matrix.width])
            there[..., entries] = matrix.frame(theta[..., entries]).moved(own)[..., *matrix.places]
    return there


def fixed_coefficients(system: System) -> Ints:
    """Return the positions in x of the fixed effects of all predictors."""
    numbers = np.arange(system.pattern.size)
    return np.concatenate([numbers[:0], *(numbers[p.coefficients] for p in system.structure.in_role("fixed"))])


def _differences(
    objective: Objective, mode: Mode, here: Derivatives, j: int, length: float, gap: float
) -> tuple[Floats, Floats, Floats]:
    """Return the derivatives in θⱼ of the gradient (m,), of x (p,) and of XᵀWX (entries,), by a forward step."""
    step, parameter = length * np.eye(mode.theta.size)[j], mode.problem.parameters[j]
    beside = objective.mode(moved(mode.problem.parameters, mode.theta, step), mode.x + here.dx_dtheta @ step, gap)
    column, length = _column(parameter, j, here.gradient, objective.derivatives(beside).gradient, length)
    hessian = beside.point.quadratic.hessian - mode.point.quadratic.hessian
    return column, (beside.x - mode.x) / length, hessian / length


def _column(parameter: Parameter, j: int, here: Floats, beside: Floats, length: Any) -> tuple[Floats, Any]:
    """Return the derivative (..., m) of the gradient in θⱼ from its two values, and the step's length."""
    if is_variance := isinstance(parameter.scale, LogVariance):
        length = -np.expm1(-length)  # A linear model's gradient is linear in the precision, so n - p comes out exactly.
    column = (beside - here) / length
    # What is left of the gradient would pass for curvature in the log of a variance that is near zero.
    column[..., j] -= here[..., j] * (is_variance and not parameter.prior)
    return column, length


def _inflation(mode: Mode, changes: Floats) -> Floats:
    """Return, for each column of changes in x, its greatest square over the variance among the fixed effects."""
    fixed = fixed_coefficients(mode.problem)
    variances = mode.covariance[mode.problem.pattern.locate(fixed, fixed)]
    return np.asarray((np.square(changes[fixed]) / variances[:, None].clip(1e-300)).max(axis=0, initial=0))


class _KnownSquares(LeastSquares):
    """The Gaussian likelihood, rebuilt from a mode's sums so that it needs no pass over the rows."""

    def __init__(self, problem: Problem, mode: Mode) -> None:
        (x, value, gradient, hessian), variance = mode.point.quadratic, np.exp(mode.theta[0])
        value += 0.5 * problem.totals.frequency * mode.theta[0]
        anchor = QuadraticApproximation(x, value * variance, gradient * variance, hessian * variance)
        WorkingModel.__init__(self, problem, anchor)


def working_model(problem: Problem, mode: Mode) -> Likelihood:
    """Return the Gaussian likelihood that a mode's sums give. For least squares it is exact at every θ."""
    if problem.response.is_least_squares:
        return _KnownSquares(problem, mode)
    return WorkingModel(problem, mode.point.quadratic)


def _noise_hessians(problem: Problem, mode: Mode) -> list[Floats]:
    """Return the change in XᵀWX along each independent direction of error in a `noise_formula`'s coefficients.

    These give the degrees of freedom of Welch (1947). There are none if every row's dispersion is known closely.
    """
    response, structure = problem.response, problem.structure
    is_noise = structure.mask_of(placed for placed in structure.blocks if placed.predictor in response.dispersions)
    if not is_noise.any() or isinstance(problem, JointProblem):  # Its rows have no one design to screen.
        return []
    design = problem.design.at(mode.x)
    spread, pairs = design.spread(mode.covariance), [design.predictor_pairs.index((k, k)) for k in response.dispersions]
    # The mean of this over a sample of one variance is 1 / df, and its fourth power lets the vaguest rows dominate.
    [total] = problem.sum(lambda chunk: [np.sum((2 * design.quadratic_forms(chunk.rows, spread)[pairs]) ** 4)])
    if (total / problem.totals.rows) ** 0.25 < 1 / _AMPLE_DF:
        return []
    if (count := int(is_noise.sum())) <= _MOST_NOISE_DIRECTIONS:
        units = np.zeros((is_noise.size, count))
        units[is_noise] = np.eye(count)
        directions = units @ covariance_root(mode.factor.solve(units)[is_noise])
    else:
        draws = np.random.default_rng(0).standard_normal((is_noise.size, _MOST_NOISE_DIRECTIONS))
        directions = mode.factor.multiply_root(draws) * is_noise[:, None] / np.sqrt(_MOST_NOISE_DIRECTIONS)
    likelihood = pass_likelihood_of(problem)
    centre = likelihood.quadratic_at(mode.x, mode.theta).hessian
    spacings = _SPACING / np.abs(directions).max(axis=0).clip(1)
    return [
        (likelihood.quadratic_at(mode.x + spacing * direction, mode.theta).hessian - centre) / spacing
        for spacing, direction in zip(spacings, directions.T, strict=True)
    ]
