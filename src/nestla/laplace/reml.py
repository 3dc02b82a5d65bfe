"""REML: maximise the Laplace evidence, with every coefficient integrated out."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.errors import InferenceError
from nestla.laplace.likelihood import Likelihood, WorkingModel, likelihood_of, pilot_expansion
from nestla.laplace.mode import Mode, Newton
from nestla.laplace.slopes import Slopes, evidence_slopes
from nestla.laplace.space import Space
from nestla.laplace.trust_region import Optimum, minimise
from nestla.model.problem import Problem
from nestla.runtime.progress import progress
from nestla.runtime.threads import blas_threads

# The search ends when it expects to gain less than this in log evidence.
TOLERANCE = 1e-8
# One evaluation's own overhead, and the size of a factor that repays waking BLAS's threads, in flops.
_OVERHEAD_FLOPS, _THREADED_FLOPS = 2e6, 3e7


class Estimate(NamedTuple):
    mode: Mode
    at_boundary: Mask
    evaluations: int
    is_exact_optimum: bool = True


def estimate(problem: Problem) -> Estimate:
    """The mode at the best hyperparameters. Those that are fixed stay where they are."""
    with blas_threads(2**20 if problem.solver.flops > _THREADED_FLOPS else 1), progress("Fitting") as tick:
        return _Search(problem, tick).run()


class _Search:
    def __init__(self, problem: Problem, tick: Callable[[], None]) -> None:
        self._problem, self._tick, self._evaluations = problem, tick, 0
        self._likelihood, self._parameters = likelihood_of(problem), problem.parameters

    def run(self) -> Estimate:
        problem, likelihood, space = self._problem, self._likelihood, Space(self._parameters)
        start = Optimum(space.start, first_guess(problem, likelihood, space.start), np.zeros_like(space.is_free))
        if not space.is_free.any():
            return self._finish(start)
        pass_flops = problem.totals.rows * (problem.design.row_cost + 100)
        nearer = start
        if not likelihood.is_quadratic and pass_flops > problem.solver.flops + _OVERHEAD_FLOPS:
            nearer = self._settle_on_working_models(start, rounds=8, enough=1.0)
        try:
            return self._finish(self._minimise(likelihood, nearer, TOLERANCE))
        except InferenceError:
            if problem.response.is_least_squares:
                return self._without_noise(start)
            if problem.response.predictors > 1:
                return self._among_several_modes(start)
            raise

    def _without_noise(self, start: Optimum) -> Estimate:
        """Where overlapping terms reproduce the response, rounding stops the variance short of its limit."""
        noise, *others = self._parameters
        self._parameters = [noise.within(low=noise.start - 20), *others]
        return self._finish(self._minimise(self._likelihood, start, TOLERANCE))

    def _among_several_modes(self, start: Optimum) -> Estimate:
        """With several predictors the posterior can have several modes. Where one is about to
        vanish the Laplace evidence has a pole, which draws the search in. The working model's has
        none.
        """
        x = Newton(self._problem, self._likelihood, start.theta, convex=True).approach(start.x, 1.0).x
        settled = self._settle_on_working_models(start._replace(x=x), rounds=50, enough=1e-8)
        return self._finish(settled)._replace(is_exact_optimum=False)

    def _finish(self, optimum: Optimum) -> Estimate:
        mode = Newton(self._problem, self._likelihood, optimum.theta).converge(optimum.x)
        return Estimate(mode, optimum.at_boundary, self._evaluations)

    def _minimise(self, likelihood: Likelihood, start: Optimum, tolerance: float, hold: int = 0) -> Optimum:
        def objective(theta: Floats, x: Floats, gap: float) -> tuple[Floats, Slopes]:
            self._evaluations += likelihood is self._likelihood
            self._tick()
            mode = Newton(self._problem, likelihood, theta).approach(x, gap)
            return mode.x, evidence_slopes(mode, likelihood)

        return minimise(objective, Space(self._parameters, start.theta, hold), start.x, tolerance)

    def _settle_on_working_models(self, best: Optimum, rounds: int, enough: float) -> Optimum:
        """Alternate a pass over the rows with optimising the Gaussian model that it leaves.

        It ends when a Newton step promises no more than `enough`, or at the first sign of trouble.
        """
        problem, likelihood, held = (self._problem, self._likelihood, len(self._problem.response.parameters))
        convex = problem.response.predictors > 1
        here = likelihood.expand(best.x, best.theta, convex)
        with suppress(InferenceError):
            for _ in range(rounds):
                working = WorkingModel(problem, here)
                found = self._minimise(working, best, max(1e-2 * enough, TOLERANCE), held)
                newton = Newton(problem, likelihood, found.theta, convex)
                mode = newton.mode_from(here)
                if mode.decrement < enough:
                    return found._replace(x=mode.x)
                if (ahead := newton.line_search(mode)) is None:
                    break
                here, best = ahead.expansion, found._replace(x=ahead.expansion.x)
        return best


def first_guess(problem: Problem, likelihood: Likelihood, theta: Floats) -> Floats:
    """The mode of a sample of the rows, the pilot's solution, or a constant: the first that is valid."""
    origin, convex = np.zeros(problem.pattern.size), problem.response.predictors > 1
    if likelihood.is_quadratic:
        return origin
    if thinned := problem.thinned():
        with suppress(InferenceError):
            on_sample = likelihood_of(thinned)
            mode = Newton(thinned, on_sample, theta, convex).approach(
                first_guess(thinned, on_sample, theta), origin.size
            )
            x, foreseen = mode.x, mode.point.expansion.value
            # An outlying row that the sample missed can make its mode a very bad start.
            if likelihood.expand(x, theta, convex).value > foreseen - 0.2 * (abs(foreseen) + problem.totals.frequency):
                return x

    def solution(level: float | None) -> Floats:
        pilot = WorkingModel(problem, pilot_expansion(problem, origin, level=level))
        return Newton(problem, pilot, theta).approach(origin, np.inf).x

    x, family = solution(None), problem.response.family
    if np.isfinite(likelihood.expand(x, theta, convex).value):
        return x
    totals = problem.sum(lambda chunk: [family.rough_mean(chunk.observations).sum(), len(chunk.rows)])
    return solution(float(family.link_function.eta(totals[0] / totals[1])))
