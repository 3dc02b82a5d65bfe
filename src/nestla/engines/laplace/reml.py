"""The estimator: REML for the hyperparameters, and maximum marginal likelihood for the fixed effects."""

from collections.abc import Collection, Mapping
from copy import copy

import numpy as np

from nestla.engines.laplace.descent import Descent, SearchResult, held, tolerance_for, uses_convex_working_model
from nestla.engines.laplace.newton import Mode, Newton, Subset, gaussian_mode
from nestla.engines.laplace.objective import Objective, random_coefficients
from nestla.engines.laplace.quadrature import GroupQuadrature
from nestla.engines.laplace.search import Search
from nestla.engines.laplace.space import Space
from nestla.engines.likelihoods.base import Likelihood, WorkingModel
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.engines.likelihoods.least_squares import pilot_quadratic
from nestla.errors import InferenceError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.trace import record, tolerating

# The search on a sample of the rows only finds a start, so it ends with this much still to gain.
_SAMPLE_TOLERANCE = 1.0
# A term is stiff when its log variance is this far below the typical one. Further down, it has less of a gradient.
_STIFF_START = 5.0
# The vague prior holds a coefficient at zero once its variance is multiplied by this.
_HOLDING = 1e-12
# Exact steps on a sample follow a ridge between predictors. If these do not reach its mode, the convex steps' is used.
_EXACT_STEPS = 15
# A shift of the fixed effects by fewer standard errors than this is not worth a second search.
_NEGLIGIBLE_SHIFT = 0.1


def estimate(problem: Problem, starts: Mapping[str, float]) -> SearchResult:
    """Run the first search, with its restarts. Free hyperparameters begin at any working values in `starts`.

    It is at the joint mode of fixed and random effects, which is quick. Where a further predictor can trade the noise
    against the random effects, that mode may lie down a funnel, and then they are integrated out from the start.
    """
    space = Space(problem.parameters, np.array([starts.get(p.name, p.start) for p in problem.parameters]))
    theta, joint = space.start.clip(*space.limits), Objective(problem)
    with problem.solver.threads(), progress("Fitting") as tick:
        theta = _with_auxiliaries_of_sample(problem, _with_settled_scale(problem, theta, starts.keys()), starts.keys())
        theta, x = _with_constant_scales(problem, theta, starts.keys())
        x = first_guess(problem, joint.likelihood, theta) if x is None else x
        search = Search(joint, tick, tolerance_for(joint))
        if problem.response.scales and random_coefficients(problem).any():
            with tolerating("The search at the joint mode"):
                return search.exactly(theta, x)
            search = Search(objective := Objective(problem, integrates_random=True), tick, tolerance_for(objective))
        try:
            return search.run(theta, x)
        except InferenceError as error:
            if not problem.structure.description.is_integrated:
                raise
            # Integration only needs a start, and its priors can give an optimum where the likelihood alone has none.
            record("failure", f"The search for a start of the integration failed. {error}")
            return search.held_at(theta, x)


def funnel_free_objective(problem: Problem) -> Objective:
    """Return the cheapest objective that is sound at any θ: at the joint mode, unless that could lie down a funnel."""
    return Objective(problem, integrates_random=bool(problem.response.noise_predictors))


def marginal_objective(problem: Problem, near: Mode) -> Objective:
    """Return the objective with the random effects integrated out, by quadrature where this mode needs it."""
    quadratures = GroupQuadrature.where_needed(problem, near, random_coefficients(problem))
    return Objective(problem, integrates_random=True, quadratures=quadratures)


def marginalised(problem: Problem, found: SearchResult) -> SearchResult:
    """Go on from the first search to the optimum of the `marginal_objective`, unless that would move nothing."""
    if not random_coefficients(problem).any():
        return found
    objective, theta = marginal_objective(problem, found.mode), found.mode.theta
    if not objective.quadratures and _shift(problem, found) < _NEGLIGIBLE_SHIFT:
        return found
    with problem.solver.threads(), progress("Fitting") as tick:
        descent = Descent.onwards(objective, tick, problem.parameters)
        is_held = [not parameter.is_free for parameter in descent.parameters]
        with tolerating("The search with the random effects integrated out"):
            better = descent.finish_at(descent.descend(theta, found.mode.x))
            return better._replace(
                at_boundary=np.where(is_held, found.at_boundary, better.at_boundary),
                evaluations=found.evaluations + better.evaluations,
                is_exact_optimum=found.is_exact_optimum,
            )
        return found._replace(
            mode=descent.finish(theta, found.mode.x).mode, is_exact_optimum=False, is_joint_mode=False
        )


def _shift(problem: Problem, found: SearchResult) -> float:
    """Return about how many standard errors any combination of fixed effects would move by, from a joint mode."""
    if found.last is None:
        return np.inf
    mode, gradient = found.mode, found.last.derivatives.log_det_gradient
    within = gaussian_mode(problem, mode.point.quadratic, mode.theta, Subset(problem, random_coefficients(problem)))
    return float(np.sqrt(abs((mode.factor.solve(gradient) - within.factor.solve(gradient)) @ gradient)))


def mode_again(problem: Problem, fitted: Mode, is_joint_mode: bool, is_start: bool) -> Mode:
    """Return a fit's Gaussian approximation on rows that may differ from its own, at the same hyperparameters.

    One that `is_start` of an exact method needs no quadrature.
    """
    theta, objective = fitted.theta, funnel_free_objective(problem)
    if is_joint_mode:
        return Newton(problem, objective.likelihood, theta).converge(fitted.x)
    if not is_start:
        objective = marginal_objective(problem, objective.mode(theta, fitted.x, 1.0))
    return Descent.onwards(objective, lambda: None, ()).finish(theta, fitted.x).mode


def first_guess(problem: Problem, likelihood: Likelihood, theta: Floats) -> Floats:
    """Return the mode of a sample of the rows, the pilot's solution, or a constant: the first that is a valid start."""
    origin, convex = np.zeros(problem.pattern.size), problem.response.may_have_several_modes
    if likelihood.is_quadratic:
        return origin
    known = np.full(origin.size, np.nan) if problem.start is None else problem.start
    if (is_known := ~np.isnan(known)).all():
        return known
    if thinned := problem.thinned():
        with tolerating("Starting from a sample of the rows"):
            on_sample = likelihood_of(thinned)
            start = first_guess(thinned, on_sample, theta)
            mode = Newton(thinned, on_sample, theta, convex).approach(start, origin.size)
            if convex and not problem.response.is_indexed:  # uncoupled predictors crawl along any ridge between them
                with tolerating("Newton's method on a sample of the rows"):
                    mode = Newton(thinned, on_sample, theta).approach(mode.x, origin.size, _EXACT_STEPS)
            # An outlying row that the sample missed can make its mode a very bad start.
            expected = mode.point.quadratic.value
            value = likelihood.quadratic_at(mode.x, theta, uses_convex_working_model(problem)).value
            if value > expected - 0.2 * (abs(expected) + problem.totals.frequency):
                return mode.x

    def solution(start: Floats, unknown: Subset | None, level: float | None = None) -> Floats:
        pilot = WorkingModel(problem, pilot_quadratic(problem, start, level=level))
        return Newton(problem, pilot, theta, subset=unknown).approach(start, np.inf).x

    x = solution(np.nan_to_num(known), Subset(problem, ~is_known) if is_known.any() else None)
    family = problem.response.family
    if np.isfinite(likelihood.quadratic_at(x, theta, convex).value):
        return x
    totals = problem.sum(lambda chunk: [family.initial_mean(chunk.observations).sum(), len(chunk.rows)])
    return solution(origin, None, float(family.link_function.eta(totals[0] / totals[1])))


def _with_constant_scales(problem: Problem, theta: Floats, known: Collection[str]) -> tuple[Floats, Floats | None]:
    """Return θ and x after a search from stiff terms, with the further predictors held at zero.

    From a cold start the terms can pass through a few rows, and a scale then shrinks around those.
    """
    further = [placed for placed in problem.structure.blocks if placed.predictor in problem.response.scales]
    if not further or problem.start is not None:  # A simpler fit has done this.
        return theta, None
    is_new = np.array([p.is_free_variance and p.name not in known for p in problem.parameters], dtype=bool)
    stiff = (theta - _STIFF_START * is_new).clip(*Space(problem.parameters, theta).limits)
    constant = problem.with_vaguer_prior(np.where(problem.structure.mask_of(further), _HOLDING, 1.0))
    names = {own.name for placed in further for own in placed.block.parameters}
    return _start_from(constant.thinned() or constant, stiff, names)


def _with_settled_scale(problem: Problem, theta: Floats, known: Collection[str]) -> Floats:
    """Search with the shapes beside a scale held, since they would run off to make up for a scale that is far out."""
    auxiliaries = problem.response.estimated
    shapes = {each.name for each in auxiliaries if not each.is_scale} - {*known}
    if not (shapes and auxiliaries[0].is_scale):
        return theta
    return _start_from(problem.thinned() or problem, theta, shapes)[0]


def _with_auxiliaries_of_sample(problem: Problem, theta: Floats, known: Collection[str]) -> Floats:
    """Start auxiliary parameters at their estimates on a sample, since each exact step in one costs several passes."""
    sought = [p.name for p in problem.response.parameters if p.is_free and p.name not in known]
    if sought and (thinned := problem.thinned()):
        return _start_from(thinned, theta, {p.name for p in problem.parameters} - {*sought})[0]
    return theta


def _start_from(problem: Problem, theta: Floats, names: Collection[str]) -> tuple[Floats, Floats | None]:
    """Return θ and any x after a coarse search with the named parameters held. One at its boundary goes back."""
    problem = copy(problem)
    problem.parameters = held(problem.parameters, names)
    with tolerating("The search for a start"):
        search = Search(objective := Objective(problem), lambda: None, _SAMPLE_TOLERANCE, is_near=True)
        found = search.exactly(theta, first_guess(problem, objective.likelihood, theta))
        return np.where(found.at_boundary, theta, found.mode.theta), found.mode.x
    return theta, None
