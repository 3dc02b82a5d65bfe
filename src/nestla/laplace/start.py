"""Where the search for the coefficients' mode begins."""

from contextlib import suppress

import numpy as np

from nestla.arrays import Floats
from nestla.errors import InferenceError
from nestla.laplace.descent import settles_convex
from nestla.laplace.likelihood import Likelihood, WorkingModel, likelihood_of, pilot_expansion
from nestla.laplace.mode import Newton
from nestla.model.problem import Problem

_EXACT_STEPS = 15


def first_guess(problem: Problem, likelihood: Likelihood, theta: Floats) -> Floats:
    """The mode of a sample of the rows, the pilot's solution, or a constant: the first that is valid."""
    origin, convex = np.zeros(problem.pattern.size), problem.response.may_have_several_modes
    if likelihood.is_quadratic:
        return origin
    if thinned := problem.thinned():
        with suppress(InferenceError):
            on_sample = likelihood_of(thinned)
            mode = Newton(thinned, on_sample, theta, convex).approach(
                first_guess(thinned, on_sample, theta), origin.size
            )
            if convex and not problem.response.is_indexed:  # uncoupled predictors crawl along any ridge between them
                with suppress(InferenceError):
                    mode = Newton(thinned, on_sample, theta).approach(mode.x, origin.size, _EXACT_STEPS)
            x, foreseen = mode.x, mode.point.expansion.value
            # An outlying row that the sample missed can make its mode a very bad start.
            if likelihood.expand(x, theta, settles_convex(problem)).value > foreseen - 0.2 * (
                abs(foreseen) + problem.totals.frequency
            ):
                return x

    def solution(level: float | None) -> Floats:
        pilot = WorkingModel(problem, pilot_expansion(problem, origin, level=level))
        return Newton(problem, pilot, theta).approach(origin, np.inf).x

    x, family = solution(None), problem.response.family
    if np.isfinite(likelihood.expand(x, theta, convex).value):
        return x
    totals = problem.sum(lambda chunk: [family.rough_mean(chunk.observations).sum(), len(chunk.rows)])
    return solution(float(family.link_function.eta(totals[0] / totals[1])))
