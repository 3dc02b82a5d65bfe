"""A trust-region Newton method for the hyperparameters, with an approximate Hessian."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.laplace.subproblem import Proposal, Subproblem, Visit, made_positive
from nestla.errors import InferenceConvergenceError, OptimizationError
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.trace import tolerating

MAX_STEPS = 200
_FIRST_RADIUS, _LARGEST_RADIUS, _SMALLEST_RADIUS = 2.5, 4.0, 1e-4
# An ill-conditioned evidence is noisy. Up to this much noise, its optimum still means something.
_MOST_ROUNDING = 0.3
_SECANTS, _WIDEST_GAP, _CRAWL, _NEAR = 3, 0.1, 0.05, 0.1

# Called with θ, a start for the coefficients, and how near their mode must be.
Objective = Callable[[Floats, Floats, float], tuple[Floats, Derivatives]]


class Optimum(NamedTuple):
    theta: Floats
    x: Floats  # a prediction of the mode there
    at_boundary: Mask
    last: Visit  # within the tolerance of θ


def minimise(
    objective: Objective, space: Space, x: Floats, tolerance: float, level: float = 0.0, known: float = np.inf
) -> Optimum:
    """Stop when a full step promises less than `tolerance`. That last step is still taken.

    Also stop once a few steps together have gained less than `level`, if the next promises little more, and once
    the next would arrive at the value of a `known` optimum.
    """
    values: list[float] = []
    path, radius = [_visit(objective, space, space.start, x, _WIDEST_GAP)], _FIRST_RADIUS
    steepest, refusals = 0.0, 0  # the most that any step from here has changed the evidence, and how many have failed
    for _ in range(MAX_STEPS):
        model = Subproblem(path, space)
        here, proposal = model.here, model.propose(radius, may_leap=refusals < 2)
        is_full = proposal.reach < 0.9 * radius
        if proposal.promised < tolerance and is_full:
            return Optimum(proposal.theta, proposal.x, model.at_boundary(proposal.theta), here)
        values.append(here.value)
        is_level = len(values) > _SECANTS and values[-1 - _SECANTS] - here.value < level
        is_arriving = (
            proposal.promised < _NEAR and abs(here.value - known - proposal.promised) < 0.3 * proposal.promised
        )
        if (is_level and proposal.promised < 4 * level) or is_arriving:
            return _resting(model)
        trial = _try(objective, space, proposal, here)
        gain = _gain(here, trial, proposal)
        steepest, refusals = max(steepest, abs(gain)), refusals + 1
        if trial and gain > 0.01 * proposal.expected:
            path, steepest, refusals = [*path[-_SECANTS:], trial], 0.0, 0
        elif proposal.promised < max(tolerance, 1e-6) or radius < _SMALLEST_RADIUS:
            rounding = min(abs(trial.value - here.value), _MOST_ROUNDING) if trial else 0
            # The slope of a vanished variance can be all rounding, and then steps of every length find level ground.
            promised = model.propose(_FIRST_RADIUS).promised
            if promised > 0.05 + 5 * rounding and (steepest > 0.05 or promised > 1):
                break
            return _resting(model)  # only rounding is left
        if gain < 0.2 * proposal.expected:
            radius = proposal.reach / 3
        elif gain > 0.5 * proposal.expected and not is_full:
            radius = min(2 * radius, _LARGEST_RADIUS)
    else:
        # Along a curved and level valley, such as that of a singular covariance, or of variances under separation
        if values[-MAX_STEPS // 4] - here.value < _CRAWL:
            return _resting(model)
    raise _unsettled(path[-1], space)


def _resting(model: Subproblem) -> Optimum:
    here = model.here
    return Optimum(here.chart.theta, here.x, model.at_boundary(here.chart.theta), here)


def _visit(objective: Objective, space: Space, theta: Floats, x: Floats, gap: float) -> Visit:
    x, (value, gradient, curvature, information, dx_dtheta) = objective(theta, x, gap)
    chart = Chart(space, theta)
    value += space.add_priors(chart, gradient, curvature)
    if space.series.size:
        slopes = chart.jacobian
        gradient, dx_dtheta = gradient @ slopes, dx_dtheta @ slopes
        curvature, information = (slopes.T @ matrix @ slopes for matrix in (curvature, information))
    gradient = np.where(space.is_free, gradient, 0)
    if not math.isfinite(value + gradient.sum() + curvature.sum()):
        raise OptimizationError("The marginal likelihood, or a prior, is not finite at the initial hyperparameters.")
    curvature = made_positive(curvature, space.is_free)
    return Visit(chart, x, value, gradient, gradient @ chart.shrink, curvature, information, dx_dtheta)


def _try(objective: Objective, space: Space, proposal: Proposal, here: Visit) -> Visit | None:
    """The nearer the optimum, the more exact the mode must be."""
    gap = min(max(0.02 * proposal.promised, 1e-14), _WIDEST_GAP)
    for start in (proposal.x, here.x):
        with tolerating("A trial step", (InferenceConvergenceError, OptimizationError)):
            return _visit(objective, space, proposal.theta, start, gap)
    return None


def _gain(here: Visit, trial: Visit | None, proposal: Proposal) -> float:
    """Where rounding could hide the gain, the slopes at the two ends measure it."""
    if trial is None:
        return -np.inf
    gain = here.value - trial.value
    if proposal.promised < 1e-4 and abs(gain) < 1e-3:
        slopes = here.straight_gradient + trial.straight_gradient
        return -0.5 * float(slopes @ (trial.chart.straight - here.chart.straight))
    return gain


def _unsettled(here: Visit, space: Space) -> OptimizationError:
    worst = space.parameters[int(np.abs(here.gradient).argmax())]
    return OptimizationError(
        f"The marginal likelihood has no optimum that can be reached: '{worst.name}' does not "
        "settle. The terms may reproduce the response exactly. Remove one, or fix this parameter "
        "or give it a prior."
    )
