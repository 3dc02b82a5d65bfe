"""From one start to the nearest optimum of the hyperparameters, by exact steps and by those of working models."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives, objective_derivatives
from nestla.engines.laplace.likelihood import Likelihood, WorkingModel
from nestla.engines.laplace.newton import MAX_ITERATIONS, Mode, Newton
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import Optimum, minimise
from nestla.errors import InferenceError, OptimizationError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Parameter


class SearchResult(NamedTuple):
    mode: Mode
    at_boundary: Mask
    information: Floats  # the average information about θ
    evaluations: int
    is_exact_optimum: bool = True  # and not that of a working model
    is_joint_mode: bool = True  # and not one whose scales were found in turns


# The search ends when it expects to gain less than this in log evidence.
TOLERANCE = 1e-8
# On this many rows no pass goes on confirming a step that promises so little. The step itself is still taken.
_LONG_ROWS, _LONG_TOLERANCE, _LAST_GAP = 50_000, 1e-6, 1e-10
_FAITHFUL_ROWS = 2_000  # to a coefficient, from which the optimum of a working model is all but the exact one
_OVERHEAD_FLOPS = 2e6  # of one evaluation
_LEAST_EDF, _MOST_MISSES = -1.0, 5
_STEPS_TO_JOINT_MODE = 25  # a search that needs more is on its way down a funnel
# A link's penalties can stand in for each other, so its evidence has long valleys that are level to within this.
_LEVEL_VALLEY = 0.005


def tolerance_for(problem: Problem, likelihood: Likelihood) -> float:
    is_long = not likelihood.is_quadratic and (problem.is_streamed or problem.totals.rows >= _LONG_ROWS)
    return _LONG_TOLERANCE if is_long else TOLERANCE


def settles_convex(problem: Problem) -> bool:
    """Whether working models do without the exact Hessian. Unless through an index, that uncouples the predictors."""
    return problem.response.may_have_several_modes and (problem.response.is_indexed or not _is_faithful(problem))


def _is_faithful(problem: Problem) -> bool:
    return problem.totals.rows > _FAITHFUL_ROWS * problem.pattern.size


class Descent:
    """A caller may narrow the `parameters` between descents."""

    def __init__(
        self, problem: Problem, likelihood: Likelihood, tick: Callable[[], None], tolerance: float, is_near: bool
    ) -> None:
        self.problem, self.likelihood, self.tolerance, self._tick = problem, likelihood, tolerance, tick
        self.parameters: Sequence[Parameter] = problem.parameters
        self.evaluations, self.auxiliaries = 0, len(problem.response.parameters)
        self.may_be_singular = problem.response.may_have_several_modes or bool(problem.structure.columns.bounds)
        self.of_link = _link_parameters(problem)
        self._patience = _STEPS_TO_JOINT_MODE if problem.response.scales else MAX_ITERATIONS
        pass_flops = problem.totals.rows * (problem.design.row_cost + 100)
        self.passes_are_expensive = not (likelihood.is_quadratic or is_near) and (
            problem.is_streamed or pass_flops > problem.solver.flops + _OVERHEAD_FLOPS
        )

    def descend(self, theta: Floats, x: Floats, known: float = np.inf) -> Optimum:
        """It ends early if it is about to arrive at the value of a `known` optimum."""
        if self.passes_are_expensive:
            rested, has_settled = self.settle_on_working_models(theta, x, rounds=8, enough=1.0)
            # Among several modes, rounds that do not settle can wander far from any good one.
            if rested and (has_settled or not self.may_be_singular):
                theta, x = rested.theta, rested.x
        return self.minimise(self.likelihood, theta, x, self.tolerance, known=known)

    def mode(self, theta: Floats, x: Floats) -> Mode:
        newton = Newton(self.problem, self.likelihood, theta)
        if self.tolerance == TOLERANCE:
            return newton.converge(x)
        return newton.approach(x, max(self.tolerance**2, _LAST_GAP))

    def finish(self, optimum: Optimum) -> SearchResult:
        mode = self.mode(optimum.theta, optimum.x)
        return SearchResult(mode, optimum.at_boundary, optimum.last.information, self.evaluations)

    def minimise(
        self, likelihood: Likelihood, theta: Floats, x: Floats, tolerance: float, hold: int = 0, known: float = np.inf
    ) -> Optimum:
        # Where the Hessian changes fast with the coefficients, the slopes need a closer mode.
        is_bent, misses = self.may_be_singular and not likelihood.is_quadratic, 0

        def objective(theta: Floats, x: Floats, gap: float) -> tuple[Floats, Derivatives]:
            nonlocal misses
            self.evaluations += likelihood is self.likelihood
            self._tick()
            if is_bent and misses > _MOST_MISSES:
                raise _SingularHessian
            misses += 1
            newton = Newton(self.problem, likelihood, theta)
            mode = newton.approach(x, max(gap / 100, 1e-14), self._patience) if is_bent else newton.approach(x, gap)
            if is_bent and least_edf(mode) < _LEAST_EDF:
                raise OptimizationError("The posterior has several modes, so its Laplace approximation breaks down.")
            if _is_overcorrected(mode, slopes := objective_derivatives(mode, likelihood)):
                slopes = objective_derivatives(mode := newton.approach(mode.x, _LAST_GAP), likelihood)
            misses -= 1
            record("step", "exact" if likelihood is self.likelihood else "on a working model", -slopes.value)
            return mode.x, slopes

        space = Space(self.parameters, theta, hold)
        return minimise(objective, space, x, tolerance, _LEVEL_VALLEY * self.of_link.any(), known)

    def settle_on_working_models(
        self, theta: Floats, x: Floats, rounds: int, enough: float, convex: bool = False
    ) -> tuple[Optimum | None, bool]:
        """Alternate a pass over the rows with optimising the Gaussian model that it leaves.

        It has settled when a Newton step promises no more than `enough`. It also ends at the first sign of trouble.
        """
        problem, best, convex = self.problem, None, convex or settles_convex(self.problem)
        here = self.likelihood.quadratic_at(x, theta, convex)
        tolerance = max(min(1e-2 * enough, _LONG_TOLERANCE if _is_faithful(problem) else np.inf), TOLERANCE)
        with tolerating("Penalised quasi-likelihood"):
            for _ in range(rounds):
                working = WorkingModel(problem, here)
                found = self.minimise(working, theta, here.x, tolerance, self.auxiliaries)
                newton = Newton(problem, self.likelihood, found.theta, convex)
                mode = newton.mode_from(here)
                if mode.decrement < enough:
                    return found._replace(x=mode.x), True
                if (ahead := newton.line_search(mode)) is None:
                    break
                theta, here, best = found.theta, ahead.quadratic, found._replace(x=ahead.quadratic.x)
        return best, False


def least_edf(mode: Mode) -> float:
    """Of any term. Near a pole the posterior is wider than the prior in some direction, and so this is negative."""
    edf = mode.edf
    return min(float(edf[placed.coefficients].sum()) for placed in mode.problem.structure.blocks)


def _is_overcorrected(mode: Mode, slopes: Derivatives) -> bool:
    """Whether the step that was not taken would change the Hessian too much for a correction of the first order."""
    return (slopes.value + mode.log_marginal_likelihood) ** 2 > max(2 * mode.decrement * mode.step.size, 1)


class _SingularHessian(InferenceError):
    """The search is being drawn to where the Hessian is singular."""


def _link_parameters(problem: Problem) -> Mask:
    """Those of the predictors that shape an index, and that no formula gives."""
    response, is_of_link = problem.response, np.zeros(len(problem.parameters), dtype=bool)
    for placed in problem.structure.blocks if response.is_indexed else ():
        is_of_link[placed.parameters] = placed.predictor and not response.predicted[placed.predictor - 1].keyword
    return is_of_link
