"""The local quadratic model of -log evidence, and its best step within a region of trust.

There are few hyperparameters, so NumPy would spend its time being called. The arithmetic is in kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from nestla.engines.laplace.space import Chart, Space, change_of, step_of
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.kernel import inlined, kernel

# Within this many standard errors per unit of radius, a step may change θ by up to _LONGEST_LEAP.
_ERRORS_PER_RADIUS, _MOST_ERRORS, _LONGEST_LEAP = 0.25, 0.5, 14.0
# A variance whose slope is this small has become zero. Any smaller, and rounding could hide a
# change of sign that calls it back.
_NEGLIGIBLE_SLOPE = 5e-9
_AT_LIMIT = 1e-6
_SHORT_STEP = 0.2  # in squared standard errors


class Visit(NamedTuple):
    chart: Chart
    x: Floats
    value: float
    gradient: Floats
    straight_gradient: Floats  # in the coordinates that all charts share
    curvature: Floats
    information: Floats
    dx_dtheta: Floats


class Proposal(NamedTuple):
    theta: Floats
    x: Floats  # a prediction of the mode there
    promised: float
    expected: float  # a more modest gain, to judge the step by
    reach: float  # the smallest radius that allows the step


class Subproblem:
    def __init__(self, path: Sequence[Visit], space: Space) -> None:
        """The model at the end of a path, corrected by what its last steps saw."""
        self.here, self._space = path[-1], space
        chart, self._curvature = self.here.chart, self.here.curvature.copy()
        places = (np.array([visit.chart.straight for visit in path]) - chart.straight) @ chart.shrink.T
        slopes = np.array([visit.straight_gradient for visit in path]) @ chart.stretch
        _add_secants(places, slopes, self._curvature, *np.empty((3, chart.theta.size)))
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
        """The `final` θ is at a limit, or a Newton step would reach one, or the end of the domain."""
        chart, (low, high) = self.here.chart, self._space.limits
        change = chart.change(-self.here.gradient / np.abs(self._curvature.diagonal()))
        is_inside = (
            (chart.room[0] < change) & (change < chart.room[1]) & (low + _AT_LIMIT < final) & (final < high - _AT_LIMIT)
        )
        return self._space.is_free & ~is_inside


def made_positive(curvature: Floats, is_free: Mask) -> Floats:
    """The nearest safely positive definite matrix, with the fixed parameters cut loose."""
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
    """vᵀMv. It leaves Mv in `product`."""
    total = 0.0
    for j in range(vector.size):
        product[j] = 0
        for k in range(vector.size):
            product[j] += matrix[j, k] * vector[k]
        total += vector[j] * product[j]
    return total


@kernel
def _add_secants(
    places: Floats, slopes: Floats, curvature: Floats, step: Floats, seen: Floats, foreseen: Floats
) -> None:
    """Correct the curvature by what the last short steps saw of it, as BFGS does. The last three are scratch."""
    for index in range(1, len(places)):
        if not _form(curvature, places[index - 1], foreseen) < _SHORT_STEP:
            continue
        found = 0.0
        for j in range(step.size):
            step[j], seen[j] = places[index, j] - places[index - 1, j], slopes[index, j] - slopes[index - 1, j]
            found += step[j] * seen[j]
        expected = _form(curvature, step, foreseen)
        if not expected > 1e-14:
            continue
        if found < 0.1 * expected:  # Powell's damping keeps the model convex
            for j in range(step.size):
                seen[j] = foreseen[j] + (seen[j] - foreseen[j]) * (0.9 * expected / (expected - found))
            found = 0.1 * expected
        for j in range(step.size):
            for k in range(step.size):
                curvature[j, k] += seen[j] * (seen[k] / found) - foreseen[j] * (foreseen[k] / expected)


@kernel
def _fill_box(
    curvature: Floats, gradient: Floats, down: Floats, up: Floats, stride: Floats, room: Floats,
    radius: float, may_leap: bool, low: Floats, high: Floats, nearby: Floats,
) -> None:  # fmt: skip
    """A step may go as far as the radius. Near a boundary a large change in θ is a small one to the model.

    So it may also leap by a step that is `nearby`: a share of a standard error, and of a correlation's own range.
    """
    for j in range(gradient.size):
        nearby[j] = may_leap * min(_ERRORS_PER_RADIUS / math.sqrt(abs(curvature[j, j])), 0.02 / (up[j] * down[j]))
        vanishing = min(max(math.log(abs(gradient[j]) / _NEGLIGIBLE_SLOPE), 0.0), _LONGEST_LEAP)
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
    """The last fields of a step's `Proposal`. It leaves in `felt` the change in θ that the coefficients follow."""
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
def _descend_by_coordinates(curvature: Floats, slope: Floats, low: Floats, high: Floats, step: Floats) -> None:
    """Minimise a quadratic within a box."""
    total = 0.0
    for _ in range(20_000):
        progress = 0.0
        for j in range(step.size):
            if curvature[j, j] > 0:
                move = min(max(step[j] - slope[j] / curvature[j, j], low[j]), high[j]) - step[j]
            else:
                move = (low[j] if slope[j] > 0 else high[j]) - step[j]
            step[j] += move
            progress += move * move * abs(curvature[j, j])
            for k in range(step.size):
                slope[k] += move * curvature[j, k]
        total += progress
        if progress <= 1e-14 * total:
            break
