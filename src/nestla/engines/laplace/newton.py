"""Damped Newton's method for the mode of the coefficients, at fixed hyperparameters."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nestla.engines.likelihoods.base import Likelihood, QuadraticApproximation, WorkingModel
from nestla.errors import InferenceConvergenceError
from nestla.model.prior import PriorValue
from nestla.model.problem import System
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Factorisation

# More steps let a hopeless model run longer. A concave one needs under twenty.
MAX_ITERATIONS = 100
# The gradient, and the gain still to be had, at which a mode is final. Less is lost to rounding.
TOLERANCE = 1e-8
# A line search gives up below this share of the Newton step, where rounding hides every gain.
_SHORTEST_STEP = 1e-10
# If even this share of a step gives some row a mean that the family cannot have, the search is at that edge.
_EDGE_STEP = 1e-4
# The shares of a convex Hessian that are blended into an indefinite one, in turn. Less keeps more of Newton's speed.
_CONVEX_SHARES = (0.02, 0.1, 0.4, 1.0)
# The precision that holds a coefficient still, in units of its predictor. More would swamp a constraint that it shares.
_HOLDING_PRECISION = 1e10


class Subset:
    """Some of a system's coefficients, with the others held still.

    A matrix is restricted to them within the system's own pattern, so one symbolic factorisation serves every subset.
    """

    def __init__(self, system: System, is_free: Mask) -> None:
        """Keep free the coefficients that the mask `is_free` (p,) marks."""
        self.is_free, self.entries = is_free, system.pattern.is_among(is_free)
        held = np.flatnonzero(~is_free)
        self._diagonal = system.pattern.locate(held, held)
        self._holding = _HOLDING_PRECISION / system.structure.units[held] ** 2
        self.held_log_det = float(np.log(self._holding) @ (1 - system.solver.normals.shares()[held]))

    def restrict(self, matrix: Floats) -> Floats:
        """Cut the held coefficients out of a matrix on the pattern, in place, and return it."""
        matrix *= self.entries
        matrix[self._diagonal] = self._holding
        return matrix


def within(subset: Subset | None, x: Floats) -> Floats:
    """Return a vector (p,) or matrix (p, c) with zeros for the coefficients that a subset holds. None holds none."""
    return (x.T * subset.is_free).T if subset else x


@dataclass(frozen=True)
class Point:
    """The log posterior at some coefficients, up to a constant, and its gradient within the constraint set."""

    quadratic: QuadraticApproximation
    value: float
    gradient: Floats

    @classmethod
    def at(cls, problem: System, prior: PriorValue, quadratic: QuadraticApproximation) -> "Point":
        penalty, penalty_gradient = prior.penalty(quadratic.x)
        value = quadratic.value - float(penalty)
        return cls(quadratic, value, problem.solver.project(quadratic.gradient - penalty_gradient))


@dataclass(frozen=True)
class Mode:
    """The Gaussian approximation near the mode. One more Newton `step` from its `point` would gain `decrement`."""

    problem: System
    theta: Floats
    prior: PriorValue
    point: Point
    factor: Factorisation
    step: Floats
    decrement: float
    iterations: int
    subset: Subset | None = None  # the coefficients that the step and the factor are for, if not all
    is_exact: bool = True  # whether the factor is of the exact Hessian, and not of a convex blend
    correction: float = 0.0  # what the log marginal likelihood has beyond Laplace's approximation here

    @cached_property
    def x(self) -> Floats:
        """Return the mode (p,). It is always the same array, by which a likelihood knows a point it has just seen."""
        return self.point.quadratic.x + self.step

    @property
    def log_marginal_likelihood(self) -> float:
        """Return the log of the integral over the coefficients, by Laplace's approximation and any `correction`."""
        peak = self.point.value + self.decrement + self.problem.totals.log_constant
        return float(peak + 0.5 * (self.prior.log_det - self.factor.log_det) + self.correction)

    @property
    def gradient_norm(self) -> float:
        """Return the largest component of the gradient, in units of the predictors."""
        return float(np.abs(self.point.gradient * self.problem.structure.units).max())

    @cached_property
    def covariance(self) -> Floats:
        """Return the entries of Σ on the problem's pattern, which are zero for coefficients that are held."""
        covariance = self.factor.inverse(self.problem.pattern)
        return covariance * self.subset.entries if self.subset else covariance

    @property
    def edf(self) -> Floats:
        """Return each coefficient's effective degrees of freedom (p,), the share of it that the data determine."""
        shrinkage = self.prior.shrinkage(self.covariance)
        return np.asarray(1 - shrinkage - self.problem.solver.normals.shares())

    def respond(self, change: Floats) -> Floats:
        """Return how far the mode moves if the gradient changes by a vector (p,), or by each column of a matrix."""
        return within(self.subset, self.factor.solve(within(self.subset, change)))

    def multiply_hessian(self, x: Floats) -> Floats:
        """Return H times a vector (p,), or times each column of a matrix."""
        if x.ndim > 1:
            return np.reshape([self.multiply_hessian(column) for column in x.T.copy()], x.shape[::-1]).T
        return self.problem.pattern.multiply(self.point.quadratic.hessian, x) + self.prior.multiply(x)


def gaussian_mode(
    system: System,
    quadratic: QuadraticApproximation,
    theta: Floats,
    subset: Subset | None = None,
    prior: PriorValue | None = None,
) -> Mode:
    """Return the posterior under the Gaussian likelihood that a quadratic approximation describes."""
    return Newton(system, WorkingModel(system, quadratic), theta, False, subset, prior).mode_from(quadratic)


class Newton:
    """The search for the mode at one θ, in all coefficients or in a `subset`.

    With `convex` it uses the likelihood's convex Hessian throughout, as Fisher scoring does. A `prior` replaces the
    problem's own at θ.
    """

    def __init__(
        self,
        problem: System,
        likelihood: Likelihood,
        theta: Floats,
        convex: bool = False,
        subset: Subset | None = None,
        prior: PriorValue | None = None,
    ) -> None:
        self._problem, self.likelihood, self._theta, self._convex = problem, likelihood, theta, convex
        self._prior, self._subset = prior or problem.prior.at(theta), subset
        self.is_exact = True  # whether the last factor was of the exact Hessian
        self._is_at_edge = False  # whether the last line search was stopped by the range of the mean

    def approach(self, start: Floats, gap: float, max_iterations: int = MAX_ITERATIONS) -> Mode:
        """Stop within `gap` of the maximum, or as near as rounding allows."""
        mode = self._first(start)
        if self.likelihood.is_quadratic and mode.decrement > gap:
            arrived = self._point(mode.x)  # the one step is exact, so nothing is left to solve for
            return replace(mode, point=arrived, step=np.zeros(start.size), decrement=0.0, iterations=1)
        while mode.decrement > gap or not mode.is_exact:
            better = self._next(mode) if mode.iterations < max_iterations else None
            if better is None or (mode.decrement < 1e-6 and better.decrement >= mode.decrement):
                return self._accepted(mode, max(gap, 1e-6))
            mode = better
        return mode

    def converge(self, start: Floats, max_iterations: int = MAX_ITERATIONS, tolerance: float = TOLERANCE) -> Mode:
        """Stop when the gradient vanishes.

        Large counts can put that below rounding error, so once progress stalls a small decrement is enough.
        """
        mode = self._first(start)
        max_iterations = min(max_iterations, 3) if self.likelihood.is_quadratic else max_iterations
        while mode.gradient_norm >= tolerance or mode.decrement >= tolerance or not mode.is_exact:
            # The last step is always taken. Where a pass is a job on a cluster, one so short is not also checked.
            at_rounding = mode.decrement < (1e-10 if self._problem.is_streamed else 1e-20)
            better = None if at_rounding or mode.iterations >= max_iterations else self._next(mode)
            if better is None or (mode.decrement < tolerance and better.decrement > 0.9 * mode.decrement):
                return self._accepted(mode, tolerance)
            mode = better
        return mode

    def mode_from(self, quadratic: QuadraticApproximation) -> Mode:
        """Return the Newton step from a quadratic approximation that is already at hand."""
        point = Point.at(self._problem, self._prior, quadratic)
        if not np.isfinite(point.value):
            raise not_converged(self._problem, "no starting point gives every row a valid mean")
        return self._mode(point, self.factorise(quadratic, self._subset), 0)

    def line_search(self, mode: Mode) -> Point | None:
        """Return a better point along the Newton step, by backtracking, or None if there is none."""
        here, length, self._is_at_edge = mode.point, 1.0, False
        while length > _SHORTEST_STEP:
            trial = self._point(here.quadratic.x + length * mode.step)
            self._is_at_edge |= length < _EDGE_STEP and not np.isfinite(trial.value)
            gain, promised = trial.value - here.value, 2 * length * mode.decrement
            # Where rounding hides the gain, the gradients at the two ends still measure it.
            hidden = abs(gain) < 1e-3 + 1e-13 * abs(here.value)
            if gain > 1e-4 * promised or (hidden and trial.gradient @ mode.step > -1.9 * mode.decrement):
                return trial if mode.is_exact or length < 1 else self._further(here, trial)
            if mode.decrement < 1e-12:
                break
            length *= 0.5 if gain > -10 * promised else 0.2
        return None

    def factorise(self, quadratic: QuadraticApproximation, subset: Subset | None) -> Factorisation:
        """Factorise H. Away from the mode it may be indefinite, and then a convex blend still points uphill."""
        hessian, convex = quadratic.hessian, None
        for share in (0.0, *(() if self.likelihood.is_quadratic else _CONVEX_SHARES)):
            if share:
                if convex is None:
                    convex = self.likelihood.quadratic_at(quadratic.x, self._theta, True).hessian
                hessian = convex if share == 1 else quadratic.hessian + share * (convex - quadratic.hessian)
            matrix, self.is_exact = self._prior.added_to(hessian), not share
            try:
                return self._problem.solver.factorise(subset.restrict(matrix) if subset else matrix)
            except NotPositiveDefinite:
                continue
        raise not_converged(
            self._problem, "its terms overlap so much, or differ so much in precision, that rounding hides the answer"
        )

    def _further(self, here: Point, trial: Point) -> Point:
        """Double a step while it gains at over half its first rate. A blended Hessian would crawl off a saddle."""
        step = trial.quadratic.x - here.quadratic.x
        while trial.gradient @ step > 0.5 * (here.gradient @ step):
            if not (further := self._point(trial.quadratic.x + step)).value > trial.value:
                break
            trial, step = further, 2 * step
        return trial

    def _accepted(self, mode: Mode, tolerance: float) -> Mode:
        if self.likelihood.is_quadratic:  # its step is exact, so all that is left is rounding
            tolerance = max(tolerance, 1e-3)
        if mode.decrement < tolerance and mode.is_exact:
            return mode
        if self._is_at_edge and (family := self._problem.response.family).link != family.links[0]:
            raise InferenceConvergenceError(
                f"The best fit of the {family.title} model lies on the edge of the range of its mean, which the "
                f"{family.link} link does not keep it within, so it has no standard errors. Use the {family.links[0]} "
                "link, and get ratios or differences of means from contrast()."
            )
        raise not_converged(
            self._problem, f"after {mode.iterations} steps the log posterior could still gain {mode.decrement:.2g}"
        )

    def _point(self, x: Floats) -> Point:
        return Point.at(self._problem, self._prior, self.likelihood.quadratic_at(x, self._theta, self._convex))

    def _first(self, start: Floats) -> Mode:
        return self.mode_from(self.likelihood.quadratic_at(start, self._theta, self._convex))

    def _mode(self, point: Point, factor: Factorisation, iterations: int) -> Mode:
        gradient = within(self._subset, point.gradient)
        step = within(self._subset, self._problem.solver.project(factor.solve(gradient)))
        decrement = abs(0.5 * float(step @ gradient))
        if not np.isfinite(decrement):
            raise not_converged(self._problem, "the gradient overflowed")
        return Mode(
            self._problem,
            self._theta,
            self._prior,
            point,
            factor,
            step,
            decrement,
            iterations,
            self._subset,
            self.is_exact,
        )

    def _next(self, mode: Mode) -> Mode | None:
        if (point := self.line_search(mode)) is None:
            return None
        factor = mode.factor if self.likelihood.is_quadratic else self.factorise(point.quadratic, self._subset)
        return self._mode(point, factor, mode.iterations + 1)


def not_converged(problem: System, reason: str) -> InferenceConvergenceError:
    """Return the error for coefficients that did not converge, with advice that suits the model."""
    advice = "Check that the family and link suit the response, or simplify the model."
    for k, auxiliary in enumerate(problem.response.predicted, 1):
        # A lone intercept is one that the user did not ask for, or cannot simplify.
        if auxiliary.keyword and sum(p.block.size for p in problem.structure.blocks if p.predictor == k) > 1:
            advice = (
                f"There may be too few rows to keep '{auxiliary.name}' from running off in some of them. Simplify the "
                f"{auxiliary.keyword}, or give its coefficients priors."
            )
    return InferenceConvergenceError(
        f"The coefficients of the {problem.response.family.title} model did not converge: {reason}. {advice}"
    )
