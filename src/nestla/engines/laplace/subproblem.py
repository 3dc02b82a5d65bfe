"""The trust-region subproblem: a quadratic model of the objective, and its best step within a box.

There are few hyperparameters, so NumPy would spend its time being called. The arithmetic is in kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.space import Chart, Space, change_of, step_of
from nestla.numerics.arrays import Floats, Mask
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
    x: Floats  # a prediction of the mode there
    promised: float
    expected: float  # a more modest gain, to judge the step by
    reach: float  # the smallest radius that allows the step


class Subproblem:
    def __init__(self, path: Sequence[Visit], space: Space) -> None:
        """Build the model at the end of a path, with the curvature corrected by the secants of its last steps."""
        self.here, self._space = path[-1], space
        chart, self._curvature = self.here.chart, self.here.curvature.copy()
        places = (np.array([visit.chart.straight for visit in path]) - chart.straight) @ chart.shrink.T
        gradients = np.array([visit.straight_gradient for visit in path]) @ chart.stretch
        _add_secants(places, gradients, self._curvature, *np.empty((3, chart.theta.size)))
        chart.add_bend(self.here.gradient, self._curvature)

    def propose(self, radius: float, may_leap: bool = True) -> Proposal:
        here, chart, stride = self.here, self.here.chart, self._space.stride
        model = self._curvature, here.gradient, chart.down, chart.up, stride
        low, high, nearby, step, felt = np.zeros((5, stride.size))
        _fill_box(*model, chart.room, radius, may_leap, low, high, nearby)
        _descend_by_coordinates(self._curvature, here.gradient.copy(), low, high, step)
        verdict = _weigh(*model, nearby, step, felt)
        return Proposal(chart.moved(step), here.x + here.dx_dtheta @ felt, *verdict)

    def at_boundary(self, final: Floats) -> Mask:
        """Return whether each of the `final` θ is at a limit, or a Newton step would reach one or leave the domain."""
        chart, (low, high) = self.here.chart, self._space.limits
        change = chart.change(-self.here.gradient / np.abs(self._curvature.diagonal()))
        is_inside = (
            (chart.room[0] < change) & (change < chart.room[1]) & (low + _AT_LIMIT < final) & (final < high - _AT_LIMIT)
        )
        return self._space.is_free & ~is_inside


def made_positive(curvature: Floats, is_free: Mask) -> Floats:
    """Return an (m, m) matrix with its eigenvalues made positive, and with the fixed parameters uncoupled."""
    scale, scaled = np.empty(is_free.size), np.empty(curvature.shape)
    _to_correlations(np.ascontiguousarray(curvature), is_free, scale, scaled)
    eigenvalues, vectors, _ = lapack.dsyevd(scaled)
    vectors *= scale[:, None]
    return (vectors * np.maximum(np.abs(eigenvalues), 1e-6)) @ vectors.T


@kernel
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


@kernel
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


@kernel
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


@kernel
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


@kernel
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
