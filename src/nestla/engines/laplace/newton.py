"""Damped Newton's method for the mode of the coefficients, at fixed hyperparameters."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nestla.engines.laplace.likelihood import Likelihood, QuadraticApproximation, WorkingModel
from nestla.errors import InferenceConvergenceError
from nestla.model.prior import PriorValue
from nestla.model.problem import System
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Factorisation

MAX_ITERATIONS, TOLERANCE = 100, 1e-8
_SHORTEST_STEP = 1e-10
_CONVEX_SHARES = (0.02, 0.1, 0.4, 1.0)


@dataclass(frozen=True)
class Point:
    """The log posterior at some coefficients, up to a constant."""

    quadratic: QuadraticApproximation
    value: float
    gradient: Floats  # within the constraint set

    @classmethod
    def at(cls, problem: System, prior: PriorValue, quadratic: QuadraticApproximation) -> "Point":
        penalty, force = prior.penalty(quadratic.x)
        value = quadratic.value - float(penalty)
        return cls(quadratic, value, problem.solver.project(quadratic.gradient - force))


@dataclass(frozen=True)
class Mode:
    """The Gaussian approximation near the mode. One more Newton `step` would gain `decrement`."""

    problem: System
    theta: Floats
    prior: PriorValue
    point: Point
    factor: Factorisation
    step: Floats
    decrement: float
    iterations: int

    @cached_property
    def x(self) -> Floats:
        """Always the same array, by which a likelihood knows a point that it has just expanded."""
        return self.point.quadratic.x + self.step

    @property
    def log_marginal_likelihood(self) -> float:
        peak = self.point.value + self.decrement + self.problem.totals.log_constant
        return float(peak + 0.5 * (self.prior.log_det - self.factor.log_det))

    @property
    def gradient_norm(self) -> float:
        """The largest component, in standardised coordinates."""
        return float(np.abs(self.point.gradient * self.problem.structure.units).max())

    @cached_property
    def covariance(self) -> Floats:
        """Σ on the problem's pattern."""
        return self.factor.inverse(self.problem.pattern)

    @property
    def edf(self) -> Floats:
        """The share of each coefficient that the data determine."""
        shrinkage = self.prior.shrinkage(self.covariance)
        return np.asarray(1 - shrinkage - self.problem.solver.normals.shares())


def gaussian_mode(system: System, quadratic: QuadraticApproximation, theta: Floats) -> Mode:
    """The posterior under the Gaussian likelihood that an expansion describes."""
    return Newton(system, WorkingModel(system, quadratic), theta).mode_from(quadratic)


class Newton:
    """The search at one θ."""

    def __init__(self, problem: System, likelihood: Likelihood, theta: Floats, convex: bool = False) -> None:
        self._problem, self._likelihood, self._theta, self._convex = (problem, likelihood, theta, convex)
        self._prior = problem.prior.at(theta)

    def approach(self, start: Floats, gap: float, max_iterations: int = MAX_ITERATIONS) -> Mode:
        """Stop within `gap` of the maximum, or as near as rounding allows."""
        mode = self._first(start)
        if self._likelihood.is_quadratic and mode.decrement > gap:
            arrived = self._point(mode.x)  # the one step is exact, so nothing is left to solve for
            return replace(mode, point=arrived, step=np.zeros(start.size), decrement=0.0, iterations=1)
        while mode.decrement > gap or not self._is_exact:
            better = self._next(mode) if mode.iterations < max_iterations else None
            if better is None or (mode.decrement < 1e-6 and better.decrement >= mode.decrement):
                return self._accepted(mode, max(gap, 1e-6))
            mode = better
        return mode

    def converge(self, start: Floats, max_iterations: int = MAX_ITERATIONS, tolerance: float = TOLERANCE) -> Mode:
        """Stop when the gradient vanishes. Large counts can put that below rounding error, so once
        progress stalls a small decrement is enough.
        """
        mode = self._first(start)
        max_iterations = min(max_iterations, 3) if self._likelihood.is_quadratic else max_iterations
        while mode.gradient_norm >= tolerance or mode.decrement >= tolerance or not self._is_exact:
            # The last step is always taken. Where a pass is a job on a cluster, one so short is not also checked.
            at_rounding = mode.decrement < (1e-10 if self._problem.is_streamed else 1e-20)
            better = None if at_rounding or mode.iterations >= max_iterations else self._next(mode)
            if better is None or (mode.decrement < tolerance and better.decrement > 0.9 * mode.decrement):
                return self._accepted(mode, tolerance)
            mode = better
        return mode

    def _accepted(self, mode: Mode, tolerance: float) -> Mode:
        if self._likelihood.is_quadratic:  # its step is exact, so all that is left is rounding
            tolerance = max(tolerance, 1e-3)
        if mode.decrement < tolerance and self._is_exact:
            return mode
        raise self._failure(f"after {mode.iterations} steps the log posterior could still gain {mode.decrement:.2g}")

    def _failure(self, reason: str) -> InferenceConvergenceError:
        response = self._problem.response
        advice = "Check that the family and link suit the response, or simplify the model."
        for slot in (slot for slot in response.predicted if slot.keyword):
            advice = (
                f"There may be too few rows to keep '{slot.name}' from running off in some of them. Simplify the "
                f"{slot.keyword}, or give its coefficients priors."
            )
        return InferenceConvergenceError(
            f"The coefficients of the {response.family.title} model did not converge: {reason}. {advice}"
        )

    def _point(self, x: Floats) -> Point:
        return Point.at(self._problem, self._prior, self._likelihood.quadratic_at(x, self._theta, self._convex))

    def _first(self, start: Floats) -> Mode:
        return self.mode_from(self._likelihood.quadratic_at(start, self._theta, self._convex))

    def mode_from(self, quadratic: QuadraticApproximation) -> Mode:
        """The Newton step from an expansion that is already at hand."""
        point = Point.at(self._problem, self._prior, quadratic)
        if not np.isfinite(point.value):
            raise self._failure("no starting point gives every row a valid mean")
        return self._mode(point, self._factorise(point), 0)

    def _factorise(self, point: Point) -> Factorisation:
        """Away from the mode the Hessian may be indefinite. A convex one still points uphill."""
        solver, prior = self._problem.solver, self._prior
        try:
            self._is_exact = True
            return solver.factorise(prior.added_to(point.quadratic.hessian))
        except NotPositiveDefinite:
            self._is_exact = False
        if not self._likelihood.is_quadratic:
            exact, convex = (
                point.quadratic.hessian,
                self._likelihood.quadratic_at(point.quadratic.x, self._theta, True).hessian,
            )
            for share in _CONVEX_SHARES:
                with suppress(NotPositiveDefinite):
                    return solver.factorise(prior.added_to(convex if share == 1 else exact + share * (convex - exact)))
        raise self._failure("its terms overlap so much, or differ so much in precision, that rounding hides the answer")

    def _mode(self, point: Point, factor: Factorisation, iterations: int) -> Mode:
        step = self._problem.solver.project(factor.solve(point.gradient))
        decrement = abs(0.5 * float(step @ point.gradient))
        if not np.isfinite(decrement):
            raise self._failure("the gradient overflowed")
        return Mode(self._problem, self._theta, self._prior, point, factor, step, decrement, iterations)

    def _next(self, mode: Mode) -> Mode | None:
        if (point := self.line_search(mode)) is None:
            return None
        return self._mode(
            point, mode.factor if self._likelihood.is_quadratic else self._factorise(point), mode.iterations + 1
        )

    def line_search(self, mode: Mode) -> Point | None:
        """A better point along the Newton step, if there is one."""
        here, length = mode.point, 1.0
        while length > _SHORTEST_STEP:
            trial = self._point(here.quadratic.x + length * mode.step)
            gain, promised = trial.value - here.value, 2 * length * mode.decrement
            # Where rounding hides the gain, the slopes at the two ends still measure it.
            hidden = abs(gain) < 1e-3 + 1e-13 * abs(here.value)
            if gain > 1e-4 * promised or (hidden and trial.gradient @ mode.step > -1.9 * mode.decrement):
                return trial
            if mode.decrement < 1e-12:
                break
            length *= 0.5 if gain > -10 * promised else 0.2
        return None
