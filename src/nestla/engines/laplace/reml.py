"""REML: maximise the Laplace evidence, with every coefficient integrated out."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from nestla.engines.laplace.alternating import AlternatingSearch, holding
from nestla.engines.laplace.descent import SearchResult, settles_convex, tolerance_for
from nestla.engines.laplace.likelihood import Likelihood, WorkingModel, likelihood_of, pilot_quadratic
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.laplace.scales import is_crowded, starts_crowded
from nestla.engines.laplace.search import Search
from nestla.engines.laplace.space import Space
from nestla.errors import InferenceError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.trace import record, tolerating

_SAMPLE_TOLERANCE = 1.0


def estimate(problem: Problem, starts: Mapping[str, float], avoid_singularities: bool = False) -> SearchResult:
    """The mode at the best hyperparameters. Free ones begin at any working values in `starts`."""
    space = Space(problem.parameters, np.array([starts.get(p.name, p.start) for p in problem.parameters]))
    theta, likelihood = space.start.clip(*space.limits), likelihood_of(problem)
    with problem.solver.threads(), progress("Fitting") as tick:
        theta = _with_auxiliaries_of_sample(problem, theta, starts.keys())
        search = Search(problem, likelihood, tick, tolerance_for(problem, likelihood))
        x = first_guess(problem, likelihood, theta)
        try:
            if not problem.response.scales:
                return search.run(theta, x)
            if not (avoid_singularities or starts_crowded(problem, likelihood, theta, x)):
                with tolerating("The search at the joint mode"):
                    if not is_crowded((joint := search.exactly(theta, x)).mode):
                        return joint
            return AlternatingSearch(problem, tick).run(theta, x)
        except InferenceError as error:
            if not problem.structure.description.is_integrated:
                raise
            record("failure", f"The search for a start of the integration failed. {error}")
            # Integration only needs a start, and its priors can give an optimum where the evidence alone has none.
            return search.held_at(theta, x)


def _with_auxiliaries_of_sample(problem: Problem, theta: Floats, known: Collection[str]) -> Floats:
    """No working model can move a dispersion, so each step in one costs a long table several passes."""
    sought = [p.name for p in problem.response.parameters if p.is_free and p.name not in known]
    if sought and (thinned := problem.thinned()):
        sample = holding(thinned, np.array([p.name not in sought for p in problem.parameters]))
        with tolerating("The search on a sample of the rows"):
            search = Search(sample, likelihood := likelihood_of(sample), lambda: None, _SAMPLE_TOLERANCE, is_near=True)
            found = search.exactly(theta, first_guess(sample, likelihood, theta))
            return np.where(found.at_boundary, theta, found.mode.theta)
    return theta


def mode_again(problem: Problem, theta: Floats, x: Floats, is_joint_mode: bool) -> Mode:
    """An estimate's mode on rows that may differ from its own, at the same hyperparameters."""
    if is_joint_mode:
        return Newton(problem, likelihood_of(problem), theta).converge(x)
    fixed = holding(problem, np.ones(theta.size, dtype=bool))
    return replace(AlternatingSearch(fixed, lambda: None).run(theta, x).mode, problem=problem)


_EXACT_STEPS = 15


def first_guess(problem: Problem, likelihood: Likelihood, theta: Floats) -> Floats:
    """The mode of a sample of the rows, the pilot's solution, or a constant: the first that is valid."""
    origin, convex = np.zeros(problem.pattern.size), problem.response.may_have_several_modes
    if likelihood.is_quadratic:
        return origin
    if thinned := problem.thinned():
        with tolerating("Starting from a sample of the rows"):
            on_sample = likelihood_of(thinned)
            mode = Newton(thinned, on_sample, theta, convex).approach(
                first_guess(thinned, on_sample, theta), origin.size
            )
            if convex and not problem.response.is_indexed:  # uncoupled predictors crawl along any ridge between them
                with tolerating("Newton's method on a sample of the rows"):
                    mode = Newton(thinned, on_sample, theta).approach(mode.x, origin.size, _EXACT_STEPS)
            x, foreseen = mode.x, mode.point.quadratic.value
            # An outlying row that the sample missed can make its mode a very bad start.
            if likelihood.quadratic_at(x, theta, settles_convex(problem)).value > foreseen - 0.2 * (
                abs(foreseen) + problem.totals.frequency
            ):
                return x

    def solution(level: float | None) -> Floats:
        pilot = WorkingModel(problem, pilot_quadratic(problem, origin, level=level))
        return Newton(problem, pilot, theta).approach(origin, np.inf).x

    x, family = solution(None), problem.response.family
    if np.isfinite(likelihood.quadratic_at(x, theta, convex).value):
        return x
    totals = problem.sum(lambda chunk: [family.initial_mean(chunk.observations).sum(), len(chunk.rows)])
    return solution(float(family.link_function.eta(totals[0] / totals[1])))
