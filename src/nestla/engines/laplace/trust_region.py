"""A trust-region Newton method for the hyperparameters (Nocedal and Wright 2006), with an approximate Hessian."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.laplace.subproblem import Proposal, Subproblem, Visit, made_positive
from nestla.errors import InferenceConvergenceError, OptimizationError
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.trace import tolerating

# About ten steps are usual. The rest are for curved valleys, at the cost of a slow failure.
MAX_STEPS = 200
# Searches that step together wait this long for the slowest. More steps leave fewer to be run alone.
_MOST_STEPS_TOGETHER = 40
# A step is accepted if it gains this share of what was expected. More would refuse steps that help.
_ACCEPTED = 0.01
# After this many refusals in a row, steps stay within the radius and no longer leap.
_LEAPS = 2
# The radius is a change in a log variance. A larger first one arrives sooner, and is refused more often.
_FIRST_RADIUS = 2.5
# A larger radius could step over an optimum.
_LARGEST_RADIUS = 4.0
# Below this radius a refused step is put down to rounding.
_SMALLEST_RADIUS = 1e-4
# So is one that promised less than this.
_LEAST_PROMISE = 1e-6
# A smaller gain can be hidden by rounding in the values, so the gradients judge it.
_ROUNDING = 1e-4
# An ill-conditioned objective is noisy. Up to this much noise, its optimum still means something.
_MOST_ROUNDING = 0.3
# More secants learn more of the curvature, but the oldest were taken elsewhere.
_SECANTS = 3
# The most that the coefficients may leave to gain. More spares passes, and blurs the gradient.
_WIDEST_GAP = 1.0
# A smaller gain than this changes no inference, so a search that crawls or stalls within it has converged.
_IMMATERIAL = 0.05
# A step that promises less than this is predicted well enough to recognise a known optimum.
_NEAR = 0.1

# It takes θ, a start for the coefficients and the gap to their mode, and returns that mode and the derivatives.
Evaluate = Callable[[Floats, Floats, float], tuple[Floats, Derivatives]]


class Optimum(NamedTuple):
    theta: Floats
    x: Floats  # a prediction of the mode there
    at_boundary: Mask
    last: Visit  # within the tolerance of θ


def minimise(
    evaluate: Evaluate,
    space: Space,
    x: Floats,
    tolerance: float,
    level: float = 0,
    known: float = np.inf,
    noise: float = 0,
) -> Optimum:
    """Stop when a full step promises less than `tolerance`. That last step is still taken.

    Also stop once a few steps together have gained less than `level`, if the next promises little more, and once the
    next would arrive at the value of a `known` optimum. Gains below `noise` are judged by the gradients.
    """
    values: list[float] = []
    path, radius = [_visit(evaluate, space, space.start, x, _WIDEST_GAP)], _FIRST_RADIUS
    steepest, refusals = 0.0, 0  # the most that any step from here has changed the value, and how many have failed
    for _ in range(MAX_STEPS):
        here, trail = path[-1], np.array([(visit.chart.straight, visit.straight_gradient) for visit in path])
        model = Subproblem(space, here.chart, here.gradient, here.curvature, trail[:, 0], trail[:, 1])
        proposal = model.propose(radius, may_leap=refusals < _LEAPS)
        # Near its limit a correlation can leap to where the vague prior begins to matter, so that needs checking.
        is_leap = (np.abs(proposal.theta - here.chart.theta) * space.is_interval > _FIRST_RADIUS).any()
        if proposal.promised < tolerance and proposal.is_full(radius) and not is_leap:
            return Optimum(proposal.theta, _predicted(here, proposal), model.at_boundary(proposal.theta), here)
        values.append(here.value)
        is_level = len(values) > _SECANTS and values[-1 - _SECANTS] - here.value < level
        is_arriving = abs(here.value - known - proposal.promised) < 0.3 * proposal.promised < 0.3 * _NEAR
        if (is_level and proposal.promised < 4 * level) or is_arriving:
            return _stopped(model, here)
        trial = _try(evaluate, space, proposal, here)
        gain = _gain(here, trial, proposal, max(noise, _ROUNDING))
        steepest, refusals = max(steepest, abs(gain)), refusals + 1
        is_stuck = proposal.promised < _LEAST_PROMISE or radius < _SMALLEST_RADIUS
        if trial and gain > _ACCEPTED * proposal.expected:
            trial = _with_secant(here, trial, proposal.felt) if noise else trial
            path, steepest, refusals = [*path[-_SECANTS:], trial], 0.0, 0
        elif is_stuck or proposal.promised < tolerance:
            rounding = min(abs(trial.value - here.value), _MOST_ROUNDING) if trial else 0
            # The gradient of a variance at zero can be all rounding, and then steps of every length find level ground.
            promised = model.propose(_FIRST_RADIUS).promised
            if promised <= _IMMATERIAL + 5 * rounding or (steepest <= _IMMATERIAL and promised <= 1):
                return _stopped(model, here)
            if is_stuck:
                break
        radius = float(_next_radius(radius, proposal, gain))
    else:
        # This is a curved and level valley, such as that of a singular covariance, or of variances under separation.
        if values[-MAX_STEPS // 4] - here.value < _IMMATERIAL:
            return _stopped(model, here)
    worst = space.parameters[int(np.abs(path[-1].gradient).argmax())]
    raise OptimizationError(
        f"The marginal likelihood has no optimum that can be reached: '{worst.name}' does not settle. The terms may "
        "reproduce the response exactly. Remove one, or fix this parameter or give it a prior."
    )


def minimise_each(
    evaluate: Callable[[Ints, Floats], tuple[Floats, Floats, Floats]], space: Space, count: int, tolerance: float
) -> tuple[Mask, Floats, Mask]:
    """Take the steps of `minimise` for many exact objectives at once, in a space with no priors or series.

    `evaluate` takes the numbers (k,) of some and their θ (k, m), and returns their values, gradients and curvatures.
    The result is whether each has converged, its θ, and which of that is on the boundary. Any that has not converged
    needs `minimise`, which has more ways to stop.
    """
    optimum = np.tile(space.start, (count, 1))
    has_converged, at_boundary = np.zeros(count, dtype=bool), np.zeros(optimum.shape, dtype=bool)
    active, theta, radius, refusals = np.arange(count), optimum.copy(), np.full(count, _FIRST_RADIUS), np.zeros(count)
    (value, gradient, curvature), trail = evaluate(active, theta), np.zeros((count, 0, 2, theta.shape[1]))
    for _ in range(_MOST_STEPS_TOGETHER):
        chart = Chart(space, theta)
        here = np.stack([chart.straight, np.vecmat(gradient, chart.shrink)], axis=1)[:, None]
        trail = trail if trail.size else here.repeat(_SECANTS + 1, axis=1)
        trail = np.where(refusals[:, None, None, None] > 0, trail, np.concatenate([trail[:, 1:], here], axis=1))
        positive = made_positive(np.nan_to_num(curvature), space.is_free)
        model = Subproblem(space, chart, gradient, positive, trail[:, :, 0], trail[:, :, 1])
        proposal = model.propose(radius, may_leap=refusals < _LEAPS)
        is_sound = np.isfinite(value + proposal.theta.sum(axis=1) + curvature.sum(axis=(1, 2)))
        is_done = is_sound & (proposal.promised < tolerance) & proposal.is_full(radius)
        done, is_going = active[is_done], is_sound & ~is_done & (radius >= _SMALLEST_RADIUS)
        has_converged[done], optimum[done] = True, proposal.theta[is_done]
        at_boundary[done] = model.at_boundary(proposal.theta)[is_done]
        if not is_going.any():
            break
        state = active, theta, value, gradient, curvature, trail, radius, refusals
        active, theta, value, gradient, curvature, trail, radius, refusals = (each[is_going] for each in state)
        proposal = Proposal._make(each[is_going] for each in proposal)
        trial = evaluate(active, proposal.theta)
        gain = np.fmax(value - trial[0], -np.inf)
        is_better = gain > _ACCEPTED * proposal.expected
        for old, new in zip((theta, value, gradient, curvature), (proposal.theta, *trial), strict=True):
            old[is_better] = new[is_better]
        radius, refusals = _next_radius(radius, proposal, gain), np.where(is_better, 0, refusals + 1)
    return has_converged, optimum, at_boundary


def _next_radius(radius: Any, proposal: Proposal, gain: Any) -> Floats:
    may_grow = (gain > 0.5 * proposal.expected) & ~proposal.is_full(radius)
    grown = np.minimum(radius * (1 + may_grow), _LARGEST_RADIUS)
    return np.where(gain < 0.2 * proposal.expected, proposal.reach / 3, grown)


def _predicted(here: Visit, proposal: Proposal) -> Floats:
    return here.x + here.dx_dtheta @ proposal.felt


def _with_secant(here: Visit, there: Visit, step: Floats) -> Visit:
    """Add to a rough `dx_dtheta` what it has missed of the mode's move over the last step, as Broyden (1965) does."""
    missed = there.x - here.x - 0.5 * (here.derivatives.dx_dtheta @ here.chart.jacobian + there.dx_dtheta) @ step
    pull = there.curvature @ step
    return there._replace(dx_dtheta=there.dx_dtheta + np.outer(missed, pull / (pull @ step + 1e-300)))


def _stopped(model: Subproblem, here: Visit) -> Optimum:
    return Optimum(here.chart.theta, here.x, model.at_boundary(here.chart.theta), here)


def _visit(evaluate: Evaluate, space: Space, theta: Floats, x: Floats, gap: float) -> Visit:
    """Evaluate the objective, add the priors, and express the derivatives in the chart at θ."""
    x, derivatives = evaluate(theta, x, gap)
    chart = Chart(space, theta)
    own = derivatives._replace(gradient=derivatives.gradient.copy(), curvature=derivatives.curvature.copy())
    value = own.value + space.add_priors(chart, own.gradient, own.curvature)
    _, gradient, curvature, information, dx_dtheta, _, omitted = (
        own.through(chart.jacobian) if space.series.size else own
    )
    gradient = np.where(space.is_free, gradient, 0)
    if not math.isfinite(value + gradient.sum() + curvature.sum()):
        raise OptimizationError("The marginal likelihood, or a prior, is not finite at the initial hyperparameters.")
    shared = gradient @ chart.shrink, omitted @ chart.shrink
    return Visit(
        chart, x, value, gradient, *shared, made_positive(curvature, space.is_free), information, dx_dtheta, derivatives
    )


def _try(evaluate: Evaluate, space: Space, proposal: Proposal, here: Visit) -> Visit | None:
    """Visit a proposal, or return None if it has no mode. The nearer the optimum, the more exact that must be."""
    gap = min(max(0.03 * proposal.promised, 1e-14), _WIDEST_GAP)
    for start in (_predicted(here, proposal), here.x):
        with tolerating("A trial step", (InferenceConvergenceError, OptimizationError)):
            return _visit(evaluate, space, proposal.theta, start, gap)
    return None


def _gain(here: Visit, trial: Visit | None, proposal: Proposal, noise: float) -> float:
    """Return what a step gained. Where noise could hide that, the trapezoid rule on the gradients measures it."""
    if trial is None:
        return -np.inf
    step = trial.chart.straight - here.chart.straight
    gain = here.value - trial.value + 0.5 * float((here.straight_omitted + trial.straight_omitted) @ step)
    if proposal.promised < noise and abs(gain) < 10 * noise:
        return -0.5 * float((here.straight_gradient + trial.straight_gradient) @ step)
    return gain
