"""Coefficients that maximise the likelihood once those of an inner level are integrated out.

With g the gradient of the log posterior and s that of ½ log|H| over the inner level, they solve g = s along the path on
which the inner coefficients stay at their own solution. H gives the steps, and secants supply what it leaves out, which
is the curvature of that log determinant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.newton import Mode, Newton, Subset, not_converged, within
from nestla.engines.laplace.quadrature import GroupIntegrals
from nestla.engines.likelihoods.base import Likelihood, Sensitivity
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.solver import Factorisation
from nestla.numerics.runtime.trace import tolerating

# The shares of a step that are tried in turn. Each costs a solution of all inner levels.
_LENGTHS = 0.4 ** np.arange(6)
# Under ten trials are usual. Each solves all inner levels, so more would make a failure slow.
_MOST_TRIALS = 40
# More secants learn more of the curvature, but the oldest were taken elsewhere.
_SECANTS = 6
# A level that stalls with more than this still to gain has no optimum. Less can be the error of its gradient.
_STALLED = 1e-3
# No step moves a dispersion's coefficient by more than this, or than its own size. More would overshoot more often.
_LONGEST_STEP = 4.0


class Level(NamedTuple):
    """The coefficients of a level and of all inside it, and a factor for each entry of XᵀWX in its log determinant."""

    subset: Subset | None  # None is all of them
    weights: Floats | None = None

    def weighted(self, matrix: Floats) -> Floats:
        """Return a matrix on the pattern times the `weights`."""
        return matrix if self.weights is None else matrix * self.weights

    def factorise(self, newton: Newton, mode: Mode) -> Factorisation:
        quadratic = mode.point.quadratic
        return newton.factorise(quadratic._replace(hessian=self.weighted(quadratic.hessian)), self.subset)


@dataclass(frozen=True, kw_only=True)
class NestedMode(Mode):
    """The state of one level. Its `step` and `decrement` include those of the `inner` level, whose point it shares."""

    inner: Mode
    level: Level
    integrals: GroupIntegrals | None
    inner_log_det_gradient: Floats  # s, less the gradient of the quadrature's correction
    profile_value: float  # the log marginal likelihood that this level maximises
    profile_gradient: Floats

    def respond(self, change: Floats) -> Floats:
        if self.level.weights is None:
            return super().respond(change)
        response = self.inner.respond(change)
        move = super().respond(change - self.inner.multiply_hessian(response))
        return response + _with_inner_response(self.inner, move)


def sensitivity_of(
    mode: Mode, likelihood: Likelihood, covariance: Floats, integrals: GroupIntegrals | None
) -> Sensitivity:
    """Return the likelihood's part in the derivatives of ½ log|H| - c, where c is the correction of any `integrals`."""
    quadratic = mode.point.quadratic._replace(x=mode.x)
    if integrals is None:
        return likelihood.sensitivity(quadratic, mode.theta, covariance)
    # Each group's exact expectations take the place of those that Laplace's variance gives to first order.
    rows = likelihood.sensitivity(quadratic, mode.theta, covariance - integrals.laplace_variance)
    through_mean = mode.problem.pattern.multiply(quadratic.hessian, integrals.mean)
    return rows._replace(
        log_det_gradient=rows.log_det_gradient - integrals.gradient_change - through_mean,
        observed=rows.observed + integrals.auxiliary_change + rows.mixed @ integrals.mean,
    )


class NestedNewton:
    """The quasi-Newton search of one level. It keeps its secants from one θ to the next."""

    def __init__(self, level: Level, integrate: Callable[[Mode], GroupIntegrals | None]) -> None:
        self.level, self._integrate = level, integrate
        self._secants: Sequence[tuple[Floats, Floats]] = ()  # steps, and the falls in the gradient that H leaves out

    def approach(
        self, newton: Newton, solve_inner: Callable[[Floats, float], Mode], start: Floats, gap: float
    ) -> NestedMode:
        """Stop within `gap` of the solution. `solve_inner` takes a start and a gap."""
        here = self._linearised(newton, solve_inner(start, gap / 2), 0)
        while here.decrement > gap and here.iterations < _MOST_TRIALS:
            if there := self._line_search(newton, solve_inner, here, max(gap / 2, min(here.decrement / 1000, 1))):
                here = there
            elif self._secants:
                self._secants = ()
                here = self._linearised(newton, here.inner, here.iterations + _LENGTHS.size)
            else:
                break
        if here.decrement > max(gap, _STALLED):
            raise not_converged(here.problem, f"the marginal likelihood could still gain {here.decrement:.2g}")
        return here

    def _line_search(
        self, newton: Newton, solve_inner: Callable[[Floats, float], Mode], here: NestedMode, gap: float
    ) -> NestedMode | None:
        full = _bounded(here.inner, here.step - here.inner.step)
        for trials, length in enumerate(_LENGTHS if here.decrement > _STALLED else _LENGTHS[:2], here.iterations + 1):
            step, secants = length * full, self._secants
            with tolerating("A step in the coefficients of the marginal likelihood"):
                there = self._linearised(newton, solve_inner(here.inner.x + step, gap), trials, (here, step))
                # Near the solution, the values cannot show a gain that the gradients do.
                if there.decrement < here.decrement < 1 or there.profile_value > here.profile_value + gap:
                    return there
            self._secants = secants
        return None

    def _linearised(
        self, newton: Newton, inner: Mode, iterations: int, arrival: tuple[NestedMode, Floats] | None = None
    ) -> NestedMode:
        """Return the state of this level at an inner solution. `arrival` is the last state, and the step from it."""
        if isinstance(inner, NestedMode):
            integrals, counted, value = inner.integrals, inner.inner_log_det_gradient, 0.0
            covariance = inner.level.weighted(inner.covariance)
        else:
            integrals, counted, covariance = self._integrate(inner), np.zeros(inner.step.size), inner.covariance
            value = integrals.value if integrals else 0.0
        assert isinstance(newton.likelihood, PassLikelihood)
        slope = sensitivity_of(inner, newton.likelihood.holding_auxiliaries(), covariance, integrals).log_det_gradient
        value += inner.log_marginal_likelihood - float((slope - counted) @ inner.step)
        whole = inner.point.gradient - slope
        gradient = within(self.level.subset, whole - inner.multiply_hessian(inner.respond(whole)))
        if arrival:
            last, step = arrival
            of_hessian = 0.5 * (last.multiply_hessian(step) + inner.multiply_hessian(step))
            self._secants = [*self._secants[1 - _SECANTS :], (step, last.profile_gradient - gradient - of_hessian)]
        factor = self.level.factorise(newton, inner)
        own = self._quasi_newton_step(inner, factor, gradient)
        step, decrement = inner.step + own, inner.decrement + abs(0.5 * float(own @ gradient))
        if not np.isfinite(decrement + value):
            raise not_converged(inner.problem, "the gradient overflowed")
        gain = float((whole - 0.5 * inner.multiply_hessian(step)) @ step)
        return NestedMode(
            *(
                inner.problem,
                inner.theta,
                inner.prior,
                inner.point,
                factor,
                step,
                decrement,
                iterations,
                self.level.subset,
            ),
            correction=gain - decrement + (integrals.value if integrals else 0.0),
            inner=inner,
            level=self.level,
            integrals=integrals,
            inner_log_det_gradient=slope,
            profile_value=value,
            profile_gradient=gradient,
            is_exact=newton.is_exact,
        )

    def _quasi_newton_step(self, inner: Mode, factor: Factorisation, gradient: Floats) -> Floats:
        """Return the Newton step, corrected by the two loops of limited-memory BFGS (Nocedal 1980)."""
        falls = ((step, excess + inner.multiply_hessian(step)) for step, excess in self._secants)
        secants, shares = [(step, fall) for step, fall in falls if step @ fall > 0], []
        for step, fall in reversed(secants):
            shares.append(step @ gradient / (step @ fall))
            gradient = gradient - shares[-1] * fall
        move = within(self.level.subset, factor.solve(gradient))
        for (step, fall), share in zip(secants, reversed(shares), strict=True):
            move += step * (share - fall @ move / (step @ fall))
        return inner.problem.solver.project(_with_inner_response(inner, move))


def _bounded(mode: Mode, step: Floats) -> Floats:
    """Shorten a step (p,) that moves a dispersion too far. Far above its estimate, its log has almost no curvature."""
    own = [p.coefficients for p in mode.problem.structure.blocks if p.predictor in mode.problem.outer_predictors]
    excess = (np.max(np.abs(step[each]) / np.maximum(np.abs(mode.x[each]), _LONGEST_STEP)) for each in own)
    return step / max([1.0, *excess])


def _with_inner_response(inner: Mode, move: Floats) -> Floats:
    """Return a move whose inner coefficients follow the others exactly."""
    return move - inner.respond(inner.multiply_hessian(move))
