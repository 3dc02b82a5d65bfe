"""Estimating the scales in turns with everything else.

Their coefficients maximise the evidence with the others integrated out, as a dispersion does in REML. Their own
hyperparameters are those of the Gaussian model that agrees with that evidence.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.descent import SearchResult
from nestla.engines.laplace.likelihood import QuadraticApproximation, RowLikelihood, WorkingModel
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.engines.laplace.scales import AtScales, entries_among, scale_masks
from nestla.engines.laplace.search import Search
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.runtime.trace import tolerating

_ENOUGH, _TOLERANCE = 1e-3, 1e-5  # the log evidence left to gain at the end, and within a turn
_STALLED = 0.05  # turns that end with more than this still promised have found no optimum
_MOST_ROUNDS, _SECANTS = 40, 5
_MARGIN = 0.2  # the exact Hessian is used if it is at least this share of the convex one, in every direction
_LENGTHS = 0.4 ** np.arange(4)


class _Round(NamedTuple):
    theta: Floats
    x: Floats
    given_scales: SearchResult


class AlternatingSearch:
    def __init__(self, problem: Problem, tick: Callable[[], None]) -> None:
        self._problem, self._tick, self._likelihood = problem, tick, RowLikelihood(problem)
        self._is_scale, self._is_of_scale = scale_masks(problem)
        self._of_others, self._of_scales = holding(problem, self._is_of_scale), holding(problem, ~self._is_of_scale)
        self._of_others.response = problem.response.given_scales
        self._is_among_others = entries_among(problem, ~self._is_scale)

    def run(self, theta: Floats, x: Floats) -> SearchResult:
        here, secants = self._others(theta, x, is_near=False), list[_Secant]()
        quadratic, evaluations = self._adjusted(here), here.given_scales.evaluations
        for turn in range(_MOST_ROUNDS):
            theta, working = here.theta, WorkingModel(self._problem, quadratic)
            scales = Search(self._of_scales, working, self._tick, _TOLERANCE, turn > 0).run(theta, here.x)
            mode = gaussian_mode(self._problem, quadratic, scales.mode.theta)
            step = self._quasi_newton(mode, secants)
            if (promised := max(0.5 * float(step @ mode.point.gradient), mode.decrement)) < _ENOUGH:
                theta = mode.theta
                break
            if (there := self._along(step, mode, here)) is None:
                if not secants:
                    break
                secants = []
                continue
            ahead, moved = self._adjusted(there), (there.x - here.x) * self._is_scale
            secants = [*secants[-_SECANTS:], _secant(mode, step, moved, quadratic.gradient - ahead.gradient)]
            here, quadratic, evaluations = there, ahead, evaluations + there.given_scales.evaluations
        else:
            theta = here.theta
        given, is_of_scale = here.given_scales, self._is_of_scale
        return SearchResult(
            self._settled(quadratic, theta),
            np.where(is_of_scale, scales.at_boundary, given.at_boundary),
            np.where(is_of_scale | is_of_scale[:, None], scales.information, given.information),
            evaluations,
            given.is_exact_optimum and promised < _STALLED,
            is_joint_mode=False,
        )

    def _settled(self, quadratic: QuadraticApproximation, theta: Floats) -> Mode:
        """The Gaussian centred here. It has the exact Hessian, unless that is near to singular."""
        problem, prior = self._problem, self._problem.prior.at(theta)
        exact = self._likelihood.quadratic_at(quadratic.x, theta).hessian
        with suppress(NotPositiveDefinite):
            problem.solver.factorise(prior.added_to(exact) - _MARGIN * prior.added_to(quadratic.hessian))
            quadratic = quadratic._replace(hessian=exact)
        return gaussian_mode(problem, quadratic._replace(gradient=prior.penalty(quadratic.x)[1]), theta)

    def _quasi_newton(self, mode: Mode, secants: list["_Secant"]) -> Floats:
        """The Newton step, corrected by what the last turns saw of the curvature, as in limited-memory BFGS."""
        whole = [(moved, (seen + mode.prior.multiply(moved)) * self._is_scale) for moved, seen in secants]
        pairs = [(moved, seen, 1 / (moved @ seen)) for moved, seen in whole if moved @ seen > 0]
        slope, shares = mode.point.gradient.copy(), []
        for moved, seen, weight in reversed(pairs):
            shares.append(weight * (moved @ slope))
            slope -= shares[-1] * seen
        step = mode.factor.solve(slope)
        for (moved, seen, weight), share in zip(pairs, reversed(shares), strict=True):
            step += moved * (share - weight * (seen @ step))
        return self._problem.solver.project(step)

    def _others(self, theta: Floats, x: Floats, is_near: bool) -> _Round:
        likelihood = AtScales(self._problem, x)
        start = np.where(self._is_of_scale, [parameter.start for parameter in self._problem.parameters], theta)
        found = Search(self._of_others, likelihood, self._tick, _TOLERANCE, is_near).run(start, x * ~self._is_scale)
        return _Round(np.where(self._is_of_scale, theta, found.mode.theta), likelihood.whole(found.mode.x), found)

    def _adjusted(self, here: _Round) -> QuadraticApproximation:
        """A convex expansion whose slope in the scales is that of the evidence."""
        problem, given = self._problem, here.given_scales.mode
        exact = self._likelihood.quadratic_at(here.x, given.theta)
        pull = self._likelihood.sensitivity(exact, given.theta, given.covariance * self._is_among_others).pull
        pull -= problem.pattern.multiply(exact.hessian, given.factor.solve(pull * ~self._is_scale))
        hessian = self._likelihood.quadratic_at(here.x, given.theta, convex=True).hessian
        if not problem.response.is_indexed:
            hessian = np.where(self._is_among_others, given.point.quadratic.hessian, hessian)
        gradient = np.where(self._is_scale, exact.gradient - pull, given.prior.penalty(given.x)[1])
        return exact._replace(gradient=gradient, hessian=hessian)

    def _along(self, step: Floats, mode: Mode, here: _Round) -> _Round | None:
        def height(turn: _Round) -> float:
            return turn.given_scales.mode.log_marginal_likelihood - float(
                mode.prior.penalty(turn.x * self._is_scale)[0]
            )

        for length in _LENGTHS:
            with tolerating("A step in the further predictors"):
                there = self._others(mode.theta, here.x + length * step, is_near=True)
                if height(there) > height(here) + 0.1 * length * step @ mode.point.gradient:
                    return there
        return None


class _Secant(NamedTuple):
    moved: Floats
    seen: Floats  # the fall in the slope, without the prior's part, which changes from turn to turn


def _secant(mode: Mode, step: Floats, moved: Floats, seen: Floats) -> _Secant:
    """With Powell's damping, so that where the evidence is not concave the steps grow by a bounded factor."""
    force, slope = mode.prior.multiply(moved), mode.point.gradient
    foreseen = slope * (moved @ slope) / (step @ slope)
    expected, found = moved @ foreseen, moved @ (seen + force)
    if found < 0.2 * expected:
        seen = foreseen + (seen + force - foreseen) * (0.8 * expected / (expected - found)) - force
    return _Secant(moved, seen)


def holding(problem: Problem, is_held: Mask) -> Problem:
    held = copy(problem)
    held.parameters = [
        replace(p, is_free=p.is_free and not h) for p, h in zip(problem.parameters, is_held, strict=True)
    ]
    return held
