"""REML: maximise the Laplace evidence, with every coefficient integrated out."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.errors import InferenceError
from nestla.laplace.likelihood import Likelihood, WorkingModel, likelihood_of, pilot_expansion
from nestla.laplace.mode import Mode, Newton, Point
from nestla.laplace.slopes import Slopes, evidence_slopes
from nestla.laplace.space import Space
from nestla.laplace.trust_region import Objective, minimise
from nestla.model.problem import Problem
from nestla.runtime.progress import progress
from nestla.runtime.threads import blas_threads

# The search ends when it expects to gain less than this in log evidence.
TOLERANCE = 1e-8
_WORKING_ROUNDS = 8
# One evaluation's own overhead, and the size of a factor that repays waking BLAS's threads, in flops.
_OVERHEAD_FLOPS, _THREADED_FLOPS = 2e6, 3e7


class Estimate(NamedTuple):
    mode: Mode
    at_boundary: Mask
    evaluations: int


def estimate(problem: Problem) -> Estimate:
    """The mode at the best hyperparameters. Those that are fixed stay where they are."""
    with blas_threads(2**20 if problem.solver.flops > _THREADED_FLOPS else 1), progress("Fitting") as tick:
        likelihood, space = likelihood_of(problem), Space(problem.parameters)
        theta, x = space.start, first_guess(problem, likelihood, space.start)
        if not space.is_free.any():
            return Estimate(Newton(problem, likelihood, theta).converge(x), space.is_free, 0)
        pass_flops = problem.row_count * (problem.design.row_cost + 100)
        if not likelihood.is_quadratic and pass_flops > problem.solver.flops + _OVERHEAD_FLOPS:
            theta, x = _settle_on_working_models(problem, likelihood, theta, x, tick)
        optimum = minimise(_objective(problem, likelihood, tick), Space(problem.parameters, theta), x, TOLERANCE)
        mode = Newton(problem, likelihood, optimum.theta).converge(optimum.x)
        return Estimate(mode, optimum.at_boundary, optimum.evaluations)


def first_guess(problem: Problem, likelihood: Likelihood, theta: Floats) -> Floats:
    """The pilot's solution, unless that leaves the link's range: then the nearest thing to a constant."""
    origin = np.zeros(problem.design.pattern.size)
    if likelihood.is_quadratic:
        return origin

    def solution(level: float | None) -> Floats:
        pilot = WorkingModel(problem, pilot_expansion(problem, origin, level=level))
        return Newton(problem, pilot, theta).approach(origin, np.inf).x

    x, family = solution(None), problem.response.family
    if family.link == family.links[0] or np.isfinite(likelihood.expand(x, theta).value):
        return x
    [total] = problem.sum(lambda chunk: [family.rough_mean(chunk.observations).sum()])
    return solution(float(family.link_function.eta(total / problem.row_count)))


def _objective(problem: Problem, likelihood: Likelihood, tick: Callable[[], None]) -> Objective:
    def evaluate(theta: Floats, start: Floats, gap: float) -> tuple[Floats, Slopes]:
        mode = Newton(problem, likelihood, theta).approach(start, gap)
        tick()
        return mode.x, evidence_slopes(mode, likelihood)

    return evaluate


def _settle_on_working_models(
    problem: Problem, likelihood: Likelihood, theta: Floats, x: Floats, tick: Callable[[], None]
) -> tuple[Floats, Floats]:
    """Where a pass costs more than a factor, optimise on the Gaussian model that each pass leaves.

    This only finds a start for the exact search, so it ends at the first sign of trouble.
    """
    held, here = len(problem.response.parameters), likelihood.expand(x, theta)
    with suppress(InferenceError):
        for _ in range(_WORKING_ROUNDS):
            working = WorkingModel(problem, here)
            optimum = minimise(_objective(problem, working, tick), Space(problem.parameters, theta, held), here.x, 1e-3)
            mode = Newton(problem, working, optimum.theta).approach(here.x, np.inf)
            if mode.decrement < 1:
                return optimum.theta, mode.x
            ahead = likelihood.expand(mode.x, optimum.theta)
            if not Point.at(problem, mode.prior, ahead).value > mode.point.value:
                break
            theta, here = optimum.theta, ahead
    return theta, here.x
