"""From one start to the nearest optimum of the hyperparameters, by exact steps and by those of working models."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.newton import MAX_ITERATIONS, Mode, Newton
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.subproblem import Visit
from nestla.engines.laplace.trust_region import Optimum, minimise
from nestla.errors import InferenceError, OptimizationError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Parameter

# The search ends when it expects to gain less than this in log marginal likelihood. The last step is still taken.
TOLERANCE = 1e-8
# From this many rows and coefficients a pass is too expensive to spend on confirming a step. The next tolerance holds.
_LONG_ROWS = 50_000
_LONG_TOLERANCE = 1e-6
# That of a noisy objective, whose steps are also costly. It leaves an estimate within 0.01 standard errors.
_NOISY_TOLERANCE = 1e-4
# Another mesh would move a field's log marginal likelihood by a hundred times this, and its steps are costly too.
_MESH_TOLERANCE = 0.01
# On a large mesh it would move by several hundred times this for each vertex.
_TOLERANCE_PER_VERTEX = 2.5e-6
# Below this gain a noisy objective's steps are judged by its gradients, whose error could hide the gain in its values.
NOISE = 0.1
# A costly last step is not taken if it would change no θ by more than this, which is 0.1% of a standard deviation.
# That limit grows with a tolerance above `_MESH_TOLERANCE`.
_SAME = 2e-3
# What a final mode may leave to gain where it is not confirmed by a further pass
_LAST_GAP = 1e-10
# From this many rows to a coefficient, the optimum of a working model is all but the exact one.
_ROWS_FOR_EXACT_WORKING_MODEL = 2_000
# The Python overhead of one evaluation. A pass that costs less than this is not worth sparing.
_OVERHEAD_FLOPS = 2e6
# Its work on vectors adds this much for each coefficient.
_FLOPS_PER_COEFFICIENT = 300
# A term with fewer degrees of freedom than this is near a singular Hessian. Slightly negative ones occur in sound fits.
_LEAST_EDF = -1.0
# With a further predictor, a search for the mode that needs more steps than this is on its way down a funnel.
_STEPS_TO_FUNNEL = 25
# After this many failed evaluations, a search is taken to be drawn towards a singular Hessian.
_MOST_FAILURES = 5
# A link's penalties can stand in for each other, so its objective has long valleys that are level to within this.
_LEVEL_VALLEY = 0.005


class SearchResult(NamedTuple):
    """This holds what a search for the hyperparameters finds."""

    mode: Mode
    at_boundary: Mask  # (m,)
    last: Visit | None  # near the optimum, unless nothing was searched for
    evaluations: int
    is_exact_optimum: bool = True  # and not that of a working model
    is_joint_mode: bool = True  # of all coefficients
    marginal: tuple[Objective, Mode] | None = None  # an objective that integrates the random effects, and its own mode


def tolerance_for(objective: Objective) -> float:
    """Return the gain in log marginal likelihood below which a search of this objective ends."""
    problem = objective.problem
    if objective.is_noisy:
        return _NOISY_TOLERANCE
    if vertices := _vertices(problem):
        return max(_MESH_TOLERANCE, _TOLERANCE_PER_VERTEX * vertices)
    is_long = not objective.likelihood.is_quadratic and problem.totals.rows + problem.pattern.size >= _LONG_ROWS
    return _LONG_TOLERANCE if is_long else TOLERANCE


def uses_convex_working_model(problem: Problem) -> bool:
    """Return whether working models use the convex Hessian. Unless through an index, that uncouples predictors."""
    response = problem.response
    return response.may_have_several_modes and (response.is_indexed or not _has_exact_working_model(problem))


def _vertices(problem: Problem) -> int:
    return sum(placed.block.size for placed in problem.structure.blocks if placed.block.is_discretised)


def _has_exact_working_model(problem: Problem) -> bool:
    return problem.totals.rows > _ROWS_FOR_EXACT_WORKING_MODEL * problem.pattern.size


class Descent:
    """Local searches of one objective. A caller may narrow the `parameters` between them."""

    def __init__(self, objective: Objective, tick: Callable[[], None], tolerance: float, is_near: bool) -> None:
        """Set up the searches. Those that start `is_near` their optimum skip the working models."""
        problem = self.problem = objective.problem
        self.objective, self.tolerance, self._tick = objective, tolerance, tick
        self.parameters: Sequence[Parameter] = problem.parameters
        self.evaluations, self.auxiliaries = 0, len(problem.response.parameters)
        self.may_be_singular = problem.response.may_have_several_modes or bool(problem.structure.columns.bounds)
        self._latest: Mode | None = None  # of an objective for which solving again is expensive
        self.of_link = _link_parameters(problem)
        evaluation_flops = problem.solver.flops + _OVERHEAD_FLOPS + _FLOPS_PER_COEFFICIENT * problem.pattern.size
        # Where a nested search ends depends on its path, so streamed rows must take the one that they would in memory.
        self.passes_are_expensive = not (objective.likelihood.is_quadratic or is_near) and (
            (problem.is_streamed and not objective.is_nested) or problem.pass_flops > evaluation_flops
        )

    @classmethod
    def onwards(cls, objective: Objective, tick: Callable[[], None], parameters: Sequence[Parameter]) -> "Descent":
        """Return the searches that go on from the optimum of a simpler objective."""
        # Likelihood ratios are differences between these optima, so even a large mesh gets the closer tolerance.
        descent = cls(objective, tick, min(tolerance_for(objective), _MESH_TOLERANCE), is_near=True)
        # Smoothing parameters could follow a singular Hessian here that the first search kept clear of.
        smooths = objective.problem.structure.in_role("smooth") * descent.may_be_singular
        descent.parameters = held(parameters, {own.name for placed in smooths for own in placed.block.parameters})
        return descent

    def descend(self, theta: Floats, x: Floats, known: float = np.inf) -> Optimum:
        """Find the nearest optimum, but end early if the search is about to arrive at the value of a `known` one."""
        if self.passes_are_expensive:
            rested, is_steady = self.penalised_quasi_likelihood(theta, x, rounds=8, enough=1.0)
            # Among several modes, rounds that are not steady can wander far from any good one.
            if rested and (is_steady or not self.may_be_singular):
                theta, x = rested.theta, rested.x
        return self.minimise(self.objective, theta, x, self.tolerance, known=known)

    def finish(self, theta: Floats, x: Floats, optimum: Optimum | None = None) -> SearchResult:
        """Return the result at an optimum, or at a θ that was not searched for."""
        objective, mode, same = self.objective, self._latest, _SAME * max(self.tolerance / _MESH_TOLERANCE, 1)
        gap = self.tolerance if optimum and objective.is_noisy else _LAST_GAP
        if self.tolerance == TOLERANCE and not objective.is_noisy:
            mode = Newton(self.problem, objective.likelihood, theta).converge(x)
        elif not (optimum and mode and mode.decrement < gap and np.allclose(mode.theta, theta, 0, same)):
            mode = objective.mode(theta, x, gap)
        marginal, mode = (objective, mode) if objective.integrates_random else None, objective.gaussian(mode)
        at_boundary = optimum.at_boundary if optimum else np.zeros(theta.size, dtype=bool)
        last = optimum.last if optimum else None
        return SearchResult(mode, at_boundary, last, self.evaluations, True, not objective.is_nested, marginal)

    def finish_at(self, optimum: Optimum) -> SearchResult:
        return self.finish(optimum.theta, optimum.x, optimum)

    def minimise(
        self, objective: Objective, theta: Floats, x: Floats, tolerance: float, hold: int = 0, known: float = np.inf
    ) -> Optimum:
        """Run the trust-region search on this objective or a working one, with the first `hold` parameters fixed."""
        is_watched, failures = self.may_be_singular and not objective.likelihood.is_quadratic, 0
        is_kept = objective is self.objective and (objective.is_noisy or _vertices(self.problem) > 0)

        def evaluate(theta: Floats, x: Floats, gap: float) -> tuple[Floats, Derivatives]:
            nonlocal failures
            self.evaluations += objective is self.objective
            self._tick()
            if is_watched and failures > _MOST_FAILURES:
                raise _SingularHessian("The search is being drawn to where the Hessian is singular.")
            failures += 1
            # Where the Hessian changes fast with the coefficients, the gradient needs a closer mode.
            gap = max(gap / 100, 1e-14) if is_watched and not objective.is_nested else gap
            gap, self._latest = 0.0 if is_kept and objective.likelihood.is_quadratic else gap, None
            mode = objective.mode(theta, x, gap, _STEPS_TO_FUNNEL if self.problem.response.scales else MAX_ITERATIONS)
            integral = objective.integral(mode)
            if is_watched and (least_edf(integral) < _LEAST_EDF or not integral.is_exact):
                raise OptimizationError("The posterior has several modes, so its Laplace approximation breaks down.")
            derivatives = objective.derivatives(mode, integral)
            if _is_overcorrected(integral, derivatives):
                derivatives = objective.derivatives(mode := objective.mode(theta, mode.x, _LAST_GAP))
            failures, self._latest = failures - 1, mode if is_kept else None
            record("step", "exact" if objective is self.objective else "on a working model", -derivatives.value)
            return mode.x, derivatives

        space, level = Space(self.parameters, theta, hold), _LEVEL_VALLEY * self.of_link.any()
        return minimise(evaluate, space, x, tolerance, level, known, NOISE * objective.is_noisy)

    def penalised_quasi_likelihood(
        self, theta: Floats, x: Floats, rounds: int, enough: float, convex: bool = False
    ) -> tuple[Optimum | None, bool]:
        """Alternate a pass over the rows with optimising the Gaussian model that it leaves (Breslow and Clayton 1993).

        The rounds end when a Newton step promises less than `enough`, or at the first failure. Return the last optimum,
        and whether they were steady: they either settled, or went on to the last with less left to gain each time.
        """
        problem, likelihood, best, left = self.problem, self.objective.likelihood, None, []
        convex = convex or uses_convex_working_model(problem)
        here = likelihood.quadratic_at(x, theta, convex)
        tolerance = max(min(1e-2 * enough, _LONG_TOLERANCE if _has_exact_working_model(problem) else np.inf), TOLERANCE)
        with tolerating("Penalised quasi-likelihood"):
            for _ in range(rounds):
                found = self.minimise(self.objective.working(here), theta, here.x, tolerance, self.auxiliaries)
                newton = Newton(problem, likelihood, found.theta, convex)
                mode = newton.mode_from(here)
                if mode.decrement < enough:
                    return found._replace(x=mode.x), True
                if (ahead := newton.line_search(mode)) is None:
                    break
                theta, here, best = found.theta, ahead.quadratic, found._replace(x=ahead.quadratic.x)
                left.append(mode.decrement)
        return best, len(left) == rounds and left == sorted(left, reverse=True)


def held(parameters: Sequence[Parameter], names: Collection[str]) -> list[Parameter]:
    """Return the parameters with the named ones fixed, so that a search leaves them where it starts."""
    return [replace(parameter, is_free=False) if parameter.name in names else parameter for parameter in parameters]


def least_edf(mode: Mode) -> float:
    """Return the least edf of any term. It is negative near a singular H, where the posterior outgrows the prior."""
    edf = mode.edf
    return min(float(edf[placed.coefficients].sum()) for placed in mode.problem.structure.blocks)


def _is_overcorrected(mode: Mode, derivatives: Derivatives) -> bool:
    """Return whether the step that was not taken would change the Hessian too much for a first-order correction."""
    return abs(derivatives.value + mode.log_marginal_likelihood) > max(2 * mode.decrement * mode.step.size, 1) ** 0.5


class _SingularHessian(InferenceError):
    """This ends a search, where its subclasses that a trial step raises only shorten the step."""


def _link_parameters(problem: Problem) -> Mask:
    """Return the hyperparameters of a flexible link: those of predictors that shape an index and have no formula."""
    response, is_of_link = problem.response, np.zeros(len(problem.parameters), dtype=bool)
    for placed in problem.structure.blocks if response.is_indexed else ():
        is_of_link[placed.parameters] = placed.predictor and not response.predicted[placed.predictor - 1].keyword
    return is_of_link
