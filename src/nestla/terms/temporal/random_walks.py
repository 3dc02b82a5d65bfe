"""These are the random walks of the first and second order (Rue and Held 2005, chapter 3)."""

from typing import Self

import numpy as np
from scipy import sparse

from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import Constraints
from nestla.parameters.declared import Setting
from nestla.parameters.parameter import Parameter
from nestla.terms.precisions.base import Scaled
from nestla.terms.temporal.ordered import Gap, OrderedBlock, PatternedBlock, on_pair, series_variance
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.training import Training

# A second-order walk with more nodes than this gets a floor under its variance. That rules out the very smoothest
# fits, whose prior would swamp the data in rounding.
_ALWAYS_ACCURATE = 5_000


class RW1Block(OrderedBlock):
    """The block of a first-order random walk, which sums to zero over the span of the observed times."""

    def __init__(self, times: Timeline, variance: Parameter) -> None:
        super().__init__(times, variance)
        gaps, within = np.diff(times.positions), np.zeros((1, self.size))
        within[0, times.span] = 1
        self.constraints = Constraints(within, np.array([times.span.start]))
        steps = _differences(self.size)
        log_det = np.log(within.sum()) - np.log(gaps).sum()
        self.precision = Scaled(steps.T @ sparse.diags_array(1 / gaps) @ steps, self.size - 1, log_det)

    @classmethod
    def learn(cls, name: str, index: Node, precision: Setting, data: Training) -> Self:
        times = Timeline.learn(name, index, 2, data)
        return cls(times, series_variance(name, precision, data, 1.5 / float(np.ptp(times.positions[times.span]))))

    def _interpolation(self, positions: Floats, theta: Floats) -> list[Strip]:
        first, share = self._nearest_pair(positions)
        return on_pair(first, 1 - share.clip(0, 1), share.clip(0, 1))

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """Return the covariance of a Brownian bridge between two nodes, or of a free walk beyond the ends."""
        span = early.since + early.until
        return np.where(np.isinf(span), np.minimum(early.since, late.until), early.since * late.until / span)


class RW2Block(PatternedBlock):
    """The block of a second-order random walk: a field with no level and no trend, and then a flat slope.

    Spacings that are not whole steps use the continuous-time form of Lindgren and Rue (2008), which is the same on a
    regular grid.
    """

    def __init__(self, times: Timeline, variance: Parameter, has_slope: bool) -> None:
        super().__init__(times, variance)
        nodes, within, self.has_slope = self._nodes, self._within, has_slope
        self._middle, self._spread = float(nodes[within].mean()), float(nodes[within].std(ddof=1))
        self._append_patterns()
        self.flat = np.arange(nodes.size, self.size)
        constraints = np.zeros((2, self.size))
        constraints[:, within] = [np.ones(within.size), self._trend(nodes[within])]
        self.constraints = Constraints(constraints, within[[0, -1]])

        gaps = np.diff(nodes)
        second_differences = _differences(nodes.size - 1) @ sparse.diags_array(1 / gaps) @ _differences(nodes.size)
        weights = 2 / (gaps[1:] + gaps[:-1])
        # |BᵀRB| = |R without its first two nodes| · det(AN)² / det(AAᵀ), for the lines N through those two.
        log_det = np.log(weights).sum() - 2 * np.log(gaps).sum() + np.log(within.size**2 * nodes[within].var())
        self.precision = Scaled(
            second_differences.T @ sparse.diags_array(weights) @ second_differences, nodes.size - 2, log_det
        )

    @classmethod
    def learn(cls, name: str, index: Node, precision: Setting, data: Training, has_slope: bool = True) -> Self:
        times = Timeline.learn(name, index, 3, data)
        variance = series_variance(name, precision, data, 105 / float(np.ptp(times.positions[times.span])) ** 3)
        nodes = np.ptp(times.positions) + 1 if times.is_whole else times.positions.size
        if nodes > _ALWAYS_ACCURATE:  # a prior much stiffer than this swamps the data in rounding
            variance = variance.within(low=float(np.log(1e-13 * nodes / data.information)))
        return cls(times, variance, has_slope)

    def _trend(self, positions: Floats) -> Floats:
        return (positions - self._middle) / self._spread

    def _patterns(self, positions: Floats) -> Floats:
        return self._trend(positions)[:, None][:, : int(self.has_slope)]

    def _interpolation(self, positions: Floats, theta: Floats) -> list[Strip]:
        first, share = self._nearest_pair(positions)
        return on_pair(first, 1 - share, share)

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """Return the covariance of the accumulated innovations beyond the ends, and zero between the nodes."""
        steps = np.where(np.isinf(early.since + early.until), np.minimum(early.since, late.until), 0)
        return steps * (steps + 1) * (2 * steps + 1 + 3 * apart) / 6


def _differences(size: int) -> sparse.csr_array:
    return sparse.csr_array(sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size))
