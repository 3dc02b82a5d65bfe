"""The space of hyperparameters, and the coordinates in which the search takes its steps.

A step is linear in a variance or a correlation, and is measured so that to first order it is the
change in θ. The objective is smooth in those coordinates right up to the boundary, so one step can
reach a variance of zero, or leave it. In θ the same journey is endless.
"""

import math
from collections.abc import Sequence

import numpy as np

from nestla.numerics.arrays import Floats, Mask, as_stack
from nestla.numerics.calculus.differences import differenced
from nestla.numerics.runtime.kernel import inlined, kernel
from nestla.parameters.matrix import CovarianceEntry
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Interval, LogVariance, Scale, Unbounded


class Chart:
    """Local coordinates for steps from one θ. A domain ends at a step of -1/`down` and at one of 1/`up`, or never.

    For a stack of θ, (k, m), every array has that further first axis.
    """

    def __init__(self, space: "Space", theta: Floats) -> None:
        self.theta, self._space = theta, space
        self.room = space.limits - theta[..., None, :]  # how far θ may change, down and up
        # `straight` are the coordinates in which every chart's steps are straight. `stretch` is their derivative in
        # the step, and `shrink` its inverse.
        self.down, self.up, self.straight = vectors = np.empty((3, *theta.shape))
        self.stretch, self.shrink = matrices = np.zeros((2, *theta.shape, theta.shape[-1]))
        stacks = *(as_stack(each, 1) for each in (theta, *vectors)), *(as_stack(each, 2) for each in matrices)
        _fill_charts(space.is_interval, space.is_in_logs, space.is_series, *stacks)
        self._frames = [(own, matrix, matrix.frame(theta[..., own])) for matrix, own in space.matrices.items()]
        for own, matrix, frame in self._frames:
            self.straight[..., own] = theta[..., own]
            self.stretch[..., own, own] = frame.jacobian()[..., *matrix.places].mT
            self.shrink[..., own, own] = np.linalg.inv(self.stretch[..., own, own])
            self.down[..., own] = np.arange(own.stop - own.start) < matrix.width
            self.room[..., 0, own][..., : matrix.width] = np.log(frame.floors / frame.variances)

    @property
    def jacobian(self) -> Floats:
        """Return the derivatives of one θ in the step, (m, m)."""
        jacobian, series = np.eye(self.theta.size), self._space.series
        jacobian[series, series + 1] = self.up[series + 1] - self.down[series + 1]
        return jacobian

    def change(self, step: Floats) -> Floats:
        """Return a step (m,) as a change in each log variance or logit correlation. It is NaN off the domain."""
        change = np.empty(step.shape)
        _fill_changes(step.ravel(), self.down.ravel(), self.up.ravel(), change.ravel())
        return change

    def add_bend(self, gradient: Floats, curvature: Floats) -> None:
        """Add the curvature that a function gains because steps within a matrix are not straight."""
        for own, matrix, frame in self._frames:
            half, pairs = np.zeros(frame.loadings.shape), slice(own.start + matrix.width, own.stop)
            half[..., *matrix.places] = 0.5 * np.vecmat(gradient[..., own], self.shrink[..., own, own])
            curvature[..., pairs, pairs] += frame.bend(half + half.mT)

    def moved(self, step: Floats) -> Floats:
        """Return θ after a step (m,)."""
        theta, (low, high) = self.theta + self.change(step), self._space.limits
        if (series := self._space.series).size:
            theta[..., series] -= np.log((1 + self.down * step) * (1 - self.up * step))[..., series + 1]
        theta = np.minimum(np.maximum(theta, low), high)
        for own, matrix, frame in self._frames:
            theta[..., own] = frame.moved(step[..., own])[..., *matrix.places]
        return theta


@inlined
def change_of(step: float, down: float, up: float) -> float:
    return math.log1p(down * step) - math.log1p(-up * step) if down else step


@inlined
def step_of(change: float, down: float, up: float) -> float:
    return math.expm1(change) / (down + up * math.exp(change)) if down else change


@kernel
def _fill_changes(step: Floats, down: Floats, up: Floats, out: Floats) -> None:
    for j in range(step.size):
        out[j] = change_of(step[j], down[j], up[j])


@kernel
def _fill_charts(
    is_interval: Mask, is_in_logs: Mask, is_series: Mask,
    theta: Floats, down: Floats, up: Floats, straight: Floats, stretch: Floats, shrink: Floats,
) -> None:  # fmt: skip
    for k in range(len(theta)):
        _fill_chart(theta[k], is_interval, is_in_logs, is_series, down[k], up[k], straight[k], stretch[k], shrink[k])


@inlined
def _fill_chart(
    theta: Floats, is_interval: Mask, is_in_logs: Mask, is_series: Mask,
    down: Floats, up: Floats, straight: Floats, stretch: Floats, shrink: Floats,
) -> None:  # fmt: skip
    for j in range(theta.size - 1, -1, -1):
        if is_interval[j]:
            down[j], up[j] = 1 / (1 + math.exp(theta[j])), 1 / (1 + math.exp(-theta[j]))
            straight[j] = up[j]
        else:
            down[j], up[j], straight[j] = (0.0, 0.0, theta[j]) if is_in_logs[j] else (1.0, 0.0, math.exp(theta[j]))
        # Data determine the innovations of a persistent series far better than its marginal variance, so those are
        # what a step changes.
        if is_series[j]:
            straight[j] *= up[j + 1] * down[j + 1]
        stretch[j, j] = straight[j] * down[j] if down[j] else 1.0
        shrink[j, j] = 1 / stretch[j, j]


def _steps_in_theta(scale: Scale) -> bool:
    return isinstance(scale, Unbounded) or (isinstance(scale, LogVariance) and scale.steps_in_logs)


class Space:
    """The limits of the hyperparameters, and the kind of step that each takes."""

    def __init__(self, parameters: Sequence[Parameter], start: Floats | None = None, hold: int = 0) -> None:
        """Lay out the hyperparameters. The first `hold` of them stay at their start, as fixed ones do."""
        self.parameters = parameters
        self.start = np.array([parameter.start for parameter in parameters]) if start is None else start
        self.is_free = np.array([parameter.is_free and j >= hold for j, parameter in enumerate(parameters)], dtype=bool)
        self.limits = np.where(self.is_free, np.reshape([p.limits for p in parameters], (-1, 2)).T, self.start)
        self.is_interval = np.array([isinstance(p.scale, Interval) and not p.matrix for p in parameters], dtype=bool)
        self.is_in_logs = np.array([_steps_in_theta(p.scale) for p in parameters], bool)
        # How far each may change for a unit of trust: correlations go more carefully.
        self.stride = np.array([0.4 if isinstance(parameter.scale, Interval) else 1.0 for parameter in parameters])
        self.is_series = np.array([p.is_marginal and p.is_free and not p.given_limits for p in parameters], dtype=bool)
        self.series = self.is_series.nonzero()[0]
        self.matrices: dict[CovarianceEntry, slice] = {}
        for j, parameter in enumerate(parameters):
            if parameter.matrix:
                self.matrices[parameter.matrix] = slice(self.matrices.get(parameter.matrix, slice(j, j)).start, j + 1)
        self._with_priors = [j for j, parameter in enumerate(parameters) if parameter.prior and self.is_free[j]]

    def add_priors(self, chart: Chart, gradient: Floats, curvature: Floats) -> float:
        """Add the derivatives of minus the log prior, in place, and return its value."""
        total = 0.0
        for j in self._with_priors:
            value, first, second = differenced(self.parameters[j].log_prior, chart.theta[j])
            gradient[j] -= first
            curvature[j, j] += max((chart.down[j] - chart.up[j]) * first - second, 0)
            total -= value
        return total
