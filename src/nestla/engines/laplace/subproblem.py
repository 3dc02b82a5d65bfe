"""The trust-region subproblem: a quadratic model of the objective, and its best step within a box.

There are few hyperparameters, so NumPy would spend its time being called. The arithmetic is in kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.space import Chart, Space, change_of, step_of
from nestla.numerics.arrays import Floats, Mask, as_stack
from nestla.numerics.runtime.kernel import inlined, kernel

# Near a boundary a large change in θ is a small one to the model. So a step may leap by this many standard errors for
# each unit of radius, whatever that is in θ. More reaches a variance of zero sooner, and overshoots more often.
_ERRORS_PER_RADIUS = 0.25
# The longest such leap in standard errors, however large the radius
_MOST_ERRORS = 0.5
# The longest in θ, which takes a typical variance to where it no longer matters
_LONGEST_LEAP = 14.0
# A variance whose gradient is this small has become zero. Any smaller, and rounding could hide a change of sign.
_NEGLIGIBLE_GRADIENT = 5e-9
# A θ this near a limit is on it, but for rounding.
_AT_LIMIT = 1e-6
# A secant shows the curvature here if it starts within this relative change of every parameter,
_SHORT_CHANGE = 0.4
# or within this many squared standard errors. Longer ones would bring in the curvature of other places.
_SHORT_STEP = 0.2


class Visit(NamedTuple):
    """The objective with its priors at one θ, and its derivatives in the coordinates of the chart there."""

    chart: Chart
    x: Floats
    value: float
    gradient: Floats
    straight_gradient: Floats  # in the coordinates that all charts share
    straight_omitted: Floats
    curvature: Floats
    information: Floats
    dx_dtheta: Floats
    derivatives: Derivatives  # in θ itself, and without the priors


class Proposal(NamedTuple):
    theta: Floats
    felt: Floats  # the change in θ that the mode follows
    promised: Any  # Like the next two, it is a number for each θ.
    expected: Any  # a more modest gain, to judge the step by
    reach: Any  # the smallest radius that allows the step

    def is_full(self, radius: Any) -> Any:
        """Return whether the radius did not cut the step short."""
        return self.reach < 0.9 * radius


class Subproblem:
    """The model at the θ of a chart, or the models at each of a stack of θ."""

    def __init__(
        self, space: Space, chart: Chart, gradient: Floats, curvature: Floats, places: Floats, gradients: Floats
    ) -> None:
        """Correct the curvature by the secants of the last steps.

        `places` and `gradients` (steps, m) are those of the path to here, in the straight coordinates.
        """
        self._space, self._chart, self._gradient, self._curvature = space, chart, gradient, curvature.copy()
        places = (places - chart.straight[..., None, :]) @ chart.shrink.mT
        stacks = (as_stack(each, 2) for each in (places, gradients @ chart.stretch, self._curvature))
        _add_secants_to_each(*stacks, *np.empty((3, space.stride.size)))
        chart.add_bend(gradient, self._curvature)

    def propose(self, radius: Any, may_leap: Any = True) -> Proposal:
        chart, (step, felt) = self._chart, np.zeros((2, *self._gradient.shape))
        vectors = as_stack(self._gradient, 1), as_stack(chart.down, 1), as_stack(chart.up, 1)
        outputs = as_stack(step, 1), as_stack(felt, 1)
        limits = np.array(radius, float, ndmin=1), np.array(may_leap, ndmin=1), self._space.stride
        verdict, scratch = np.empty((3, *step.shape[:-1])), np.empty((4, step.shape[-1]))
        matrices = as_stack(self._curvature, 2), as_stack(chart.room, 2)
        _propose_each(*matrices, *vectors, *outputs, *limits, verdict.reshape(3, -1), scratch)
        return Proposal(chart.moved(step), felt, *verdict)

    def at_boundary(self, final: Floats) -> Mask:
        """Return whether each of the `final` θ is at a limit, or a Newton step would reach one or leave the domain."""
        (down, up), (low, high) = self._chart.room.swapaxes(0, -2), self._space.limits
        change = self._chart.change(-self._gradient / np.abs(self._curvature.diagonal(0, -2, -1)))
        is_inside = (down < change) & (change < up) & (low + _AT_LIMIT < final) & (final < high - _AT_LIMIT)
        return self._space.is_free & ~is_inside


def made_positive(curvature: Floats, is_free: Mask) -> Floats:
    """Return matrices (..., m, m) with their eigenvalues made positive, and with the fixed parameters uncoupled."""
    scale, scaled = np.empty(curvature.shape[:-1]), np.empty(curvature.shape)
    _each_to_correlations(
        as_stack(np.ascontiguousarray(curvature), 2), is_free, as_stack(scale, 1), as_stack(scaled, 2)
    )
    eigenvalues, vectors = np.linalg.eigh(scaled, "U")
    vectors *= scale[..., None]
    return np.asarray((vectors * np.maximum(np.abs(eigenvalues), 1e-6)[..., None, :]) @ vectors.mT)


@kernel
def _each_to_correlations(matrices: Floats, is_free: Mask, scales: Floats, out: Floats) -> None:
    for k in range(len(out)):
        _to_correlations(matrices[k], is_free, scales[k], out[k])


@kernel
def _add_secants_to_each(
    places: Floats, gradients: Floats, curvatures: Floats, step: Floats, seen: Floats, predicted: Floats
) -> None:
    for k in range(len(places)):
        _add_secants(places[k], gradients[k], curvatures[k], step, seen, predicted)


@kernel
def _propose_each(
    curvature: Floats, room: Floats, gradient: Floats, down: Floats, up: Floats, step: Floats, felt: Floats,
    radius: Floats, may_leap: Mask, stride: Floats, verdict: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Fill the `step` and `felt` (k, m) of k models, and the `verdict` (3, k) with what `_weigh` returns."""
    low, high, nearby, slope = scratch[0], scratch[1], scratch[2], scratch[3]
    for k in range(len(step)):
        _fill_box(curvature[k], gradient[k], down[k], up[k], stride, room[k], radius[k], may_leap[k], low, high, nearby)
        for j in range(slope.size):
            slope[j] = gradient[k, j]
        _descend_by_coordinates(curvature[k], slope, low, high, step[k])
        found = _weigh(curvature[k], gradient[k], down[k], up[k], stride, nearby, step[k], felt[k])
        verdict[0, k], verdict[1, k], verdict[2, k] = found


@inlined
def _to_correlations(matrix: Floats, is_free: Mask, scale: Floats, out: Floats) -> None:
    for j in range(scale.size):
        scale[j], out[j, j] = math.sqrt(max(abs(matrix[j, j]), 1e-60)) if is_free[j] else 1.0, 1.0
        for k in range(j):
            correlation = min(max(matrix[k, j] / scale[j] / scale[k], -1.0), 1.0)
            out[j, k] = out[k, j] = correlation if is_free[j] and is_free[k] else 0.0


@inlined
def _form(matrix: Floats, vector: Floats, product: Floats) -> float:
    """Return vᵀMv, and leave Mv in `product`."""
    total = 0.0
    for j in range(vector.size):
        product[j] = 0
        for k in range(vector.size):
            product[j] += matrix[j, k] * vector[k]
        total += vector[j] * product[j]
    return total


@inlined
def _add_secants(
    places: Floats, gradients: Floats, curvature: Floats, step: Floats, seen: Floats, predicted: Floats
) -> None:
    """Update the curvature (m, m) by BFGS from the short steps among `places` (k, m). The last three are scratch."""
    for index in range(1, len(places)):
        farthest = 0.0
        for j in range(step.size):
            farthest = max(farthest, abs(places[index - 1, j]))
        if not (farthest < _SHORT_CHANGE or _form(curvature, places[index - 1], predicted) < _SHORT_STEP):
            continue
        found = 0.0
        for j in range(step.size):
            step[j], seen[j] = places[index, j] - places[index - 1, j], gradients[index, j] - gradients[index - 1, j]
            found += step[j] * seen[j]
        expected = _form(curvature, step, predicted)
        if not expected > 1e-14:
            continue
        if found < 0.1 * expected:  # Powell's damping keeps the model convex
            for j in range(step.size):
                seen[j] = predicted[j] + (seen[j] - predicted[j]) * (0.9 * expected / (expected - found))
            found = 0.1 * expected
        for j in range(step.size):
            for k in range(step.size):
                curvature[j, k] += seen[j] * (seen[k] / found) - predicted[j] * (predicted[k] / expected)


@inlined
def _fill_box(
    curvature: Floats, gradient: Floats, down: Floats, up: Floats, stride: Floats, room: Floats,
    radius: float, may_leap: bool, low: Floats, high: Floats, nearby: Floats,
) -> None:  # fmt: skip
    """Fill `low` and `high` with the limits of a step, and `nearby` with how far it may leap for each unit of radius.

    A leap is a share of a standard error, and of a correlation's own range.
    """
    for j in range(gradient.size):
        nearby[j] = may_leap * min(_ERRORS_PER_RADIUS / math.sqrt(abs(curvature[j, j])), 0.02 / (up[j] * down[j]))
        vanishing = min(max(math.log(abs(gradient[j]) / _NEGLIGIBLE_GRADIENT), 0.0), _LONGEST_LEAP)
        for sign, ends in ((-1.0, low), (1.0, high)):
            is_outward = sign * (down[j] - up[j]) < 0
            change = sign * (vanishing if is_outward else _LONGEST_LEAP if down[j] else 2.0)
            limit = step_of(min(max(change, room[0, j]), room[1, j]), down[j], up[j])
            trusted = abs(step_of(sign * radius * stride[j], down[j], up[j]))
            trusted = max(trusted, min(radius, _MOST_ERRORS / _ERRORS_PER_RADIUS) * nearby[j])
            ends[j] = min(max(limit, -trusted), trusted)


@inlined
def _weigh(
    curvature: Floats, gradient: Floats, down: Floats, up: Floats, stride: Floats,
    nearby: Floats, step: Floats, felt: Floats,
) -> tuple[float, float, float]:  # fmt: skip
    """Return the last three fields of a step's `Proposal`. Leave in `felt` the change in θ that x follows."""
    promised, tempered, reach = -0.5 * _form(curvature, step, felt), 0.0, 0.0
    for j in range(step.size):
        change = change_of(step[j], down[j], up[j])
        # Coefficients shrink in proportion to a falling variance, and saturate under a rising one.
        felt[j] = step[j] if abs(step[j]) < abs(change) else change
        promised -= gradient[j] * step[j]
        # The gain from raising a variance levels off, which the model does not know.
        tempered -= gradient[j] * step[j] / (1 + max(down[j] * step[j], -up[j] * step[j], 0.0))
        reach = max(reach, min(abs(change) / stride[j], abs(step[j]) / nearby[j] if nearby[j] else math.inf))
    return promised, min(promised, abs(tempered)), reach


@inlined
def _descend_by_coordinates(curvature: Floats, gradient: Floats, low: Floats, high: Floats, step: Floats) -> None:
    """Minimise a quadratic within a box by coordinate descent. The result is left in `step`."""
    total = 0.0
    for _ in range(20_000):
        progress = 0.0
        for j in range(step.size):
            if curvature[j, j] > 0:
                move = min(max(step[j] - gradient[j] / curvature[j, j], low[j]), high[j]) - step[j]
            else:
                move = (low[j] if gradient[j] > 0 else high[j]) - step[j]
            step[j] += move
            progress += move * move * abs(curvature[j, j])
            for k in range(step.size):
                gradient[k] += move * curvature[j, k]
        total += progress
        if progress <= 1e-14 * total:
            break
