"""This is the seasonal model of Rue and Held (2005, chapter 3), whose pattern may drift over time."""

from typing import Self

import numpy as np
from scipy import sparse

from nestla.errors import CompilationError, DataContractError
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, require
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import Constraints, require_room_for_constraints
from nestla.parameters.declared import Setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import VAGUE_SD
from nestla.terms.contrasts import CONTRASTS
from nestla.terms.precisions.base import Scaled, Stacked
from nestla.terms.temporal.ordered import Gap, PatternedBlock, series_variance
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.training import Training


class SeasonalBlock(PatternedBlock):
    """The block of a seasonal term: a drift with no periodic part, and then that part in all phases but the last."""

    is_indicator = False  # Its patterns are not flat.

    def __init__(self, times: Timeline, variance: Parameter, period: int, ridge: float) -> None:
        """Build the block, with the precision `ridge` for the patterns that repeat exactly."""
        super().__init__(times, variance)
        if not times.is_whole:
            raise CompilationError(
                f"'{self.name}' needs whole steps, but the gaps of '{times.expression.text}' are not all multiples of "
                "the smallest. Round it, or use a cyclic smooth."
            )
        nodes, within = self._nodes, self._within
        self._period, self.ridge, free = period, ridge, period - 1
        require(within.size > period, "it needs more levels than its period")
        require_room_for_constraints(free, nodes.size, self.name)
        if _lacks_phases(times, period):
            within = np.arange(within[0], within[-1] + 1)
        self._append_patterns()
        constraints = np.zeros((free, self.size))
        constraints[:, within] = self._patterns(nodes[within]).T
        gram = constraints @ constraints.T
        log_volume = float(np.linalg.slogdet(gram)[1])
        self.constraints = Constraints(constraints, within[0] + np.arange(free))

        sums = sparse.diags_array([1.0] * period, offsets=range(period), shape=(nodes.size - free, nodes.size))
        # The sums have a unit Jacobian given the first period - 1 nodes, which leaves the volume of the patterns.
        drift = Scaled(sums.T @ sums, nodes.size - free, log_volume)
        patterns = Scaled(sparse.coo_array(ridge * gram), free, log_volume + free * np.log(ridge))
        self.precision = Stacked([drift, patterns])

    @classmethod
    def learn(
        cls, name: str, index: Node, period: int, precision: Setting, ridge: float | None, data: Training
    ) -> Self:
        times = Timeline.learn(name, index, period + 1, data)
        observed = times.positions[times.span]
        count = int(np.ptp(observed)) + 1 if _lacks_phases(times, period) else observed.size  # of constrained nodes
        variance = series_variance(name, precision, data, 0.25 * period / count)
        vague = (VAGUE_SD * data.unit) ** -2 / count
        return cls(times, variance, period, vague if ridge is None else ridge / data.multiplier**2)

    def _patterns(self, positions: Floats) -> Floats:
        return _continuation(positions.astype(np.int64), self._period)

    def _interpolation(self, positions: Floats, theta: Floats) -> list[Strip]:
        """Return the design for whole steps. Beyond either end, the drift repeats its nearest period."""
        if (positions != np.rint(positions)).any():
            raise DataContractError(f"'{self.name}' cannot be predicted between its steps.")
        steps, count = (positions - self._nodes[0]).astype(np.int64), self._nodes.size
        nearest = steps.clip(0, count - 1)
        is_inside, first = (steps == nearest)[:, None], np.where(steps < 0, 0, count - self._period + 1)
        return [Strip(nearest, 1.0 * is_inside), Strip(first, _continuation(steps - first, self._period) * ~is_inside)]

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """Return the covariance of forecasts. An innovation is reversed one step later, and both recur every period."""
        steps = np.where(np.isinf(early.since + early.until), np.minimum(early.since, late.until), 0)

        def response(lag: Floats | float) -> Floats:
            return np.asarray(1.0 * (lag % self._period == 0) - (lag % self._period == 1))

        shocks, returns = np.ceil(steps / self._period), np.ceil((steps - 1) / self._period)
        return shocks * response(apart) - returns * response(apart + 1)


def _lacks_phases(times: Timeline, period: int) -> bool:
    """Return whether the observed levels alone cannot tell the periodic patterns apart."""
    return np.unique(times.positions[times.span] % period).size < period - 1


def _continuation(steps: Ints, period: int) -> Floats:
    """Return weights (n, period - 1) that give a zero-sum periodic pattern at `steps` (n,) from its first values."""
    return CONTRASTS["sum"].matrix(period)[steps % period]
