"""A trust-region Newton method for the hyperparameters, with an approximate Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.errors import InferenceConvergenceError, OptimizationError
from nestla.laplace.slopes import Slopes
from nestla.laplace.space import Chart, Space
from nestla.runtime.kernel import kernel

MAX_STEPS = 200
_FIRST_RADIUS, _LARGEST_RADIUS = 2.5, 6.0
# Within this many standard errors per unit of radius, a step may change θ by up to _LONGEST_LEAP.
_ERRORS_PER_RADIUS, _LONGEST_LEAP = 0.25, 14.0
# A variance whose slope is this small has become zero. Any smaller, and rounding could hide a
# change of sign that calls it back.
_NEGLIGIBLE_SLOPE = 1e-9
_SECANTS = 3

# Called with θ, a start for the coefficients, and how near their mode must be.
Objective = Callable[[Floats, Floats, float], tuple[Floats, Slopes]]


class Visit(NamedTuple):
    chart: Chart
    x: Floats
    value: float
    gradient: Floats
    curvature: Floats
    moves: Floats


class Optimum(NamedTuple):
    theta: Floats
    x: Floats  # a prediction of the mode there
    at_boundary: Mask
    evaluations: int


def minimise(objective: Objective, space: Space, x: Floats, tolerance: float, gap: float = 1e-2) -> Optimum:
    """Stop when a full step promises less than `tolerance`. That last step is still taken."""
    path, radius = [_visit(objective, space, space.start, x, gap)], _FIRST_RADIUS
    for evaluations in range(1, MAX_STEPS):
        here = path[-1]
        curvature = _with_secants(_positive(here.curvature, space.is_free), path, space.is_free)
        step = _best_in_box(curvature, here.gradient, *_box(here, curvature, space, radius))
        promised = -float(step @ (here.gradient + 0.5 * curvature @ step))
        change = here.chart.change(step)
        theta = np.clip(here.chart.theta + change, space.lower, space.upper)
        # Coefficients shrink in proportion to a falling variance, and saturate under a rising one.
        x = here.x + here.moves @ np.where(np.abs(step) < np.abs(change), step, change)
        reach = float(np.minimum(np.abs(change), np.abs(step) * np.sqrt(curvature.diagonal()) / _ERRORS_PER_RADIUS).max())
        if promised < tolerance and reach < 0.9 * radius:
            return Optimum(theta, x, _at_boundary(here, curvature, space, theta), evaluations)
        trial = _try(objective, space, theta, x, here.x, min(gap, max(1e-3 * promised, 1e-14)))
        gain = -np.inf if trial is None else _gain(here, trial, step, promised)
        if trial is not None and gain > 0.01 * promised:
            path = [*path[-_SECANTS:], trial]
        elif promised < max(tolerance, 1e-6):  # all that is left is rounding
            full = _best_in_box(curvature, here.gradient, *_box(here, curvature, space, _FIRST_RADIUS))
            if -full @ here.gradient > 0.1:
                break
            return Optimum(here.chart.theta, here.x, _at_boundary(here, curvature, space, here.chart.theta), evaluations + 1)
        if gain < 0.2 * promised:
            radius = reach / 3
        elif gain > 0.6 * promised and reach > 0.9 * radius:
            radius = min(2 * radius, _LARGEST_RADIUS)
    raise _unsettled(path[-1], space)


def _visit(objective: Objective, space: Space, theta: Floats, x: Floats, gap: float) -> Visit:
    x, (value, gradient, curvature, moves) = objective(theta, x, gap)
    chart = space.chart(theta)
    value += space.add_priors(chart, gradient, curvature)
    gradient = np.where(space.is_free, gradient, 0)
    if not np.isfinite(value + gradient.sum() + curvature.sum()):
        raise OptimizationError("The marginal likelihood, or a prior, is not finite at the initial hyperparameters.")
    return Visit(chart, x, value, gradient, curvature, moves)


def _try(objective: Objective, space: Space, theta: Floats, x: Floats, safe_x: Floats, gap: float) -> Visit | None:
    for start in (x, safe_x):
        try:
            return _visit(objective, space, theta, start, gap)
        except (InferenceConvergenceError, OptimizationError):
            continue
    return None


def _gain(here: Visit, trial: Visit, step: Floats, promised: float) -> float:
    """Where rounding could hide the gain, the slopes at the two ends measure it."""
    gain = here.value - trial.value
    if promised < 1e-4 and abs(gain) < 1e-3:
        return -0.5 * float(step @ (here.gradient + trial.gradient * here.chart.stretch / trial.chart.stretch))
    return gain


def _positive(curvature: Floats, is_free: Mask) -> Floats:
    """The nearest safely positive definite matrix, with the fixed parameters cut loose."""
    scale = np.sqrt(np.maximum(np.abs(curvature.diagonal()), 1e-30))
    scaled = curvature / scale / scale[:, None] * (is_free & is_free[:, None])
    np.fill_diagonal(scaled, 1)
    eigenvalues, vectors = np.linalg.eigh(scaled.clip(-1, 1))
    vectors *= scale[:, None]
    return (vectors * np.maximum(np.abs(eigenvalues), 1e-6)) @ vectors.T


def _with_secants(curvature: Floats, path: list[Visit], is_free: Mask) -> Floats:
    """Correct the curvature by what the last short steps saw of it, as BFGS does."""
    here = path[-1].chart
    steps = [here.step(visit.chart.theta - here.theta) for visit in path]
    slopes = [visit.gradient * here.stretch / visit.chart.stretch for visit in path]
    for index in range(1, len(path)):
        if steps[index - 1] @ curvature @ steps[index - 1] > 1:
            continue
        step, seen = steps[index] - steps[index - 1], slopes[index] - slopes[index - 1]
        foreseen = curvature @ step
        if step @ seen > 0.02 * (step @ foreseen) > 0:
            curvature = curvature + np.outer(seen, seen / (step @ seen)) - np.outer(foreseen, foreseen / (step @ foreseen))
    return curvature


def _box(here: Visit, curvature: Floats, space: Space, radius: float) -> tuple[Floats, Floats]:
    """A step may go as far as the radius in θ, or further if that is still a few standard errors."""
    chart, signs = here.chart, np.array([[-1.0], [1.0]])
    leap = np.log(np.maximum(np.abs(here.gradient) / _NEGLIGIBLE_SLOPE, 1)).clip(max=_LONGEST_LEAP)
    outward = signs * (chart.down - chart.up) < 0
    change = signs * np.where(outward, leap, _LONGEST_LEAP)
    limit = chart.step(change.clip(space.lower - chart.theta, space.upper - chart.theta))
    trusted = np.maximum(np.abs(chart.step(signs * radius)), radius * _ERRORS_PER_RADIUS / np.sqrt(curvature.diagonal()))
    low, high = limit.clip(-trusted, trusted)
    return low, high


def _best_in_box(curvature: Floats, gradient: Floats, low: Floats, high: Floats) -> Floats:
    step = np.zeros(gradient.size)
    _descend_by_coordinates(np.ascontiguousarray(curvature), gradient.copy(), low, high, step)
    return step


@kernel
def _descend_by_coordinates(curvature: Floats, slope: Floats, low: Floats, high: Floats, step: Floats) -> None:
    """Minimise a convex quadratic within a box."""
    total = 0.0
    for _ in range(20_000):
        progress = 0.0
        for j in range(step.size):
            move = min(max(step[j] - slope[j] / curvature[j, j], low[j]), high[j]) - step[j]
            step[j] += move
            progress += move * move * curvature[j, j]
            for k in range(step.size):
                slope[k] += move * curvature[j, k]
        total += progress
        if progress <= 1e-14 * total:
            break


def _at_boundary(here: Visit, curvature: Floats, space: Space, theta: Floats) -> Mask:
    """At a limit, or so near the end of the domain that a Newton step would pass it."""
    step = -here.gradient / curvature.diagonal()
    passes = (step * here.chart.down <= -1) | (step * here.chart.up >= 1)
    return space.is_free & (passes | (np.minimum(theta - space.lower, space.upper - theta) < 1e-6))


def _unsettled(here: Visit, space: Space) -> OptimizationError:
    worst = int(np.abs(here.gradient).argmax())
    parameter = space.parameters[worst]
    return OptimizationError(
        f"The marginal likelihood has no optimum that can be reached: '{parameter.name}' was still moving at "
        f"{parameter.scale.natural(here.chart.theta[worst]):.3g}. The terms may reproduce the response exactly. "
        "Remove one, or fix this parameter or give it a prior."
    )
