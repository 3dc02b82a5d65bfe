"""The local quadratic model of -log evidence, and its best step within a region of trust."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from nestla.arrays import Floats, Mask
from nestla.laplace.space import Chart, Space
from nestla.runtime.kernel import kernel

# Within this many standard errors per unit of radius, a step may change θ by up to _LONGEST_LEAP.
_ERRORS_PER_RADIUS, _MOST_ERRORS, _LONGEST_LEAP = 0.25, 0.5, 14.0
# A variance whose slope is this small has become zero. Any smaller, and rounding could hide a
# change of sign that calls it back.
_NEGLIGIBLE_SLOPE = 5e-9
_SHORT_STEP = 0.2  # in squared standard errors
_BOTH_WAYS = np.array([[-1.0], [1.0]])


class Visit(NamedTuple):
    chart: Chart
    x: Floats
    value: float
    gradient: Floats
    curvature: Floats
    information: Floats
    moves: Floats


class Proposal(NamedTuple):
    theta: Floats
    x: Floats  # a prediction of the mode there
    promised: float
    expected: float  # a more modest gain, to judge the step by
    reach: float  # the smallest radius that allows the step


class Quadratic:
    def __init__(self, path: Sequence[Visit], space: Space, is_wary: bool = False) -> None:
        """The model at the end of a path, corrected by what its last steps saw. A wary one makes no leaps."""
        self.here, self._space = path[-1], space
        self._curvature = _with_secants(self.here.curvature, path) + self.here.chart.bend(self.here.gradient)
        # Near a boundary a large change in θ is a small one to the model, so the radius also allows
        # a share of a standard error. For a correlation it must be small on its own scale, too.
        chart = self.here.chart
        self._nearby = np.minimum(
            _ERRORS_PER_RADIUS / np.sqrt(np.abs(self._curvature.diagonal())), 0.02 / (chart.up * chart.down)
        ) * (1e-9 if is_wary else 1)

    def propose(self, radius: float) -> Proposal:
        here, chart, step = self.here, self.here.chart, np.zeros(self.here.gradient.size)
        _descend_by_coordinates(self._curvature, here.gradient.copy(), *self._box(radius), step)
        promised = -float(step @ (here.gradient + 0.5 * self._curvature @ step))
        change = chart.change(step)
        # Coefficients shrink in proportion to a falling variance, and saturate under a rising one.
        x = here.x + here.moves @ np.where(np.abs(step) < np.abs(change), step, change)
        reach = np.minimum(np.abs(change) / self._space.stride, np.abs(step) / self._nearby).max()
        # The gain from raising a variance levels off, which the model does not know.
        tempered = -float(here.gradient @ (step / (1 + np.maximum(chart.down * step, -chart.up * step).clip(0))))
        return Proposal(chart.moved(step), x, promised, min(promised, abs(tempered)), float(reach))

    def _box(self, radius: float) -> tuple[Floats, Floats]:
        """A step may go as far as the radius, or further if that is within a standard error or so."""
        chart, space = self.here.chart, self._space
        leap = np.log(np.abs(self.here.gradient) / _NEGLIGIBLE_SLOPE).clip(0, _LONGEST_LEAP)
        outward = _BOTH_WAYS * (chart.down - chart.up) < 0
        change = _BOTH_WAYS * np.where(outward, leap, np.where(chart.is_endless, 2, _LONGEST_LEAP))
        limit = chart.step(change.clip(*chart.room))
        nearby = min(radius, _MOST_ERRORS / _ERRORS_PER_RADIUS) * self._nearby
        trusted = np.maximum(np.abs(chart.step(_BOTH_WAYS * radius * space.stride)), nearby)
        low, high = limit.clip(-trusted, trusted)
        return low, high

    def at_boundary(self) -> Mask:
        """A Newton step would reach a limit, or the end of the domain."""
        chart = self.here.chart
        low, high = chart.step(chart.room.clip(-100, 100))
        step = -self.here.gradient / np.abs(self._curvature.diagonal())
        return self._space.is_free & ((step <= low) | (step >= high))


def made_positive(curvature: Floats, is_free: Mask) -> Floats:
    """The nearest safely positive definite matrix, with the fixed parameters cut loose."""
    scale = np.sqrt(np.maximum(np.abs(curvature.diagonal()), 1e-60)) * is_free + ~is_free
    scaled = (curvature / scale / scale[:, None] * (is_free & is_free[:, None])).clip(-1, 1)
    scaled.flat[:: scale.size + 1] = 1
    eigenvalues, vectors, _ = lapack.dsyevd(scaled)
    vectors *= scale[:, None]
    return (vectors * np.maximum(np.abs(eigenvalues), 1e-6)) @ vectors.T


def _with_secants(curvature: Floats, path: Sequence[Visit]) -> Floats:
    """Correct the curvature by what the last short steps saw of it, as BFGS does."""
    here = path[-1].chart
    steps = [here.shrink @ (visit.chart.straight - here.straight) for visit in path]
    slopes = [visit.gradient @ visit.chart.shrink @ here.stretch for visit in path]
    for index in range(1, len(path)):
        if not steps[index - 1] @ curvature @ steps[index - 1] < _SHORT_STEP:
            continue
        step, seen = steps[index] - steps[index - 1], slopes[index] - slopes[index - 1]
        foreseen = curvature @ step
        expected, found = step @ foreseen, step @ seen
        if not expected > 1e-14:
            continue
        if found < 0.1 * expected:  # Powell's damping keeps the model convex
            seen = foreseen + (seen - foreseen) * (0.9 * expected / (expected - found))
        curvature = curvature + seen[:, None] * (seen / (step @ seen)) - foreseen[:, None] * (foreseen / expected)
    return curvature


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
