"""Random walks of the first and second order."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.arrays import Floats
from nestla.data.table import Table
from nestla.design.strips import Strip
from nestla.errors import CompilationError, DataContractError
from nestla.linalg.solver import Constraints
from nestla.terms.base import Block, Projection
from nestla.terms.ordered import Gap, OrderedBlock, OrderedTerm
from nestla.terms.precision import Scaled
from nestla.terms.training import Training

# The condition of a second-order walk grows as the fourth power of the gaps that it must bridge.
MAX_SKIPPED_STEPS, _ALWAYS_ACCURATE = 20_000, 5_000


@dataclass(frozen=True)
class RW1(OrderedTerm):
    """A series whose steps are independent N(0, 1/precision). It sums to zero."""

    functions = ("rw1",)

    def bind(self, data: Training) -> Block:
        return RW1Block(self, data)


@dataclass(frozen=True)
class RW2(OrderedTerm):
    """A series whose second differences are independent N(0, 1/precision). It sums to zero.

    It has a free slope of its own, unless the fixed effects already hold that trend.
    """

    functions = ("rw2",)
    fewest_levels = 3

    def bind(self, data: Training) -> Block:
        return RW2Block(self, data)


class RW1Block(OrderedBlock):
    def __init__(self, term: RW1, data: Training) -> None:
        super().__init__(term, data)
        times = self._times
        gaps, within = np.diff(times.positions), np.zeros((1, self.size))
        within[0, times.span] = 1
        self.constraints = Constraints(within, np.array([times.span.start]))
        steps = _differences(self.size)
        log_det = np.log(within.sum()) - np.log(gaps).sum()
        self.precision = Scaled(steps.T @ sparse.diags_array(1 / gaps) @ steps, self.size - 1, log_det)
        length = float(np.ptp(times.positions[times.span]))
        self.parameters = (self._variance(term, data, 1 / length, length / 6),)

    def _weights(self, gap: Gap, share: Floats, theta: Floats) -> tuple[Floats, Floats]:
        return 1 - share.clip(0, 1), share.clip(0, 1)

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """A Brownian bridge between two nodes, and a free walk beyond the last."""
        span = early.since + early.until
        return np.where(np.isinf(span), np.minimum(early.since, late.until), early.since * late.until / span)


class RW2Block(OrderedBlock):
    """The coefficients are a field with no level and no trend, and then the slope.

    Whole steps that the data skip are nodes of the field too, with no label. Other spacings use
    the continuous-time form of Lindgren and Rue (2008), which is the same on a regular grid.
    """

    def __init__(self, term: RW2, data: Training) -> None:
        super().__init__(term, data)
        times, positions = self._times, self._times.positions
        if times.is_whole and np.ptp(positions) - positions.size > MAX_SKIPPED_STEPS:
            raise CompilationError(
                f"{times.note()} Its data skip {np.ptp(positions) + 1 - positions.size:,.0f} "
                f"steps, and the limit is {MAX_SKIPPED_STEPS:,}. Round the index to a coarser "
                "step, or use a smooth."
            )
        nodes = self._nodes = np.arange(positions[0], positions[-1] + 1) if times.is_whole else positions
        self.size = nodes.size + 1
        self._node_of = np.searchsorted(nodes, positions)
        within = self._node_of[times.span]
        self._middle, self._spread = float(nodes[within].mean()), float(nodes[within].std(ddof=1))
        self.flat = np.array([nodes.size])
        constraints = np.zeros((2, self.size))
        constraints[:, within] = [np.ones(within.size), self._trend(nodes[within])]
        self.constraints = Constraints(constraints, within[[0, -1]])

        gaps = np.diff(nodes)
        bends = _differences(nodes.size - 1) @ sparse.diags_array(1 / gaps) @ _differences(nodes.size)
        weights = 2 / (gaps[1:] + gaps[:-1])
        # |BᵀRB| = |R without its first two nodes| · det(AN)² / det(AAᵀ), for the lines N through those two.
        log_det = np.log(weights).sum() - 2 * np.log(gaps).sum() + np.log(within.size**2 * nodes[within].var())
        self.precision = Scaled(bends.T @ sparse.diags_array(weights) @ bends, nodes.size - 2, log_det)
        cube = float(np.ptp(nodes[within])) ** 3
        variance = self._variance(term, data, 400 / cube, cube / 420)
        if nodes.size > _ALWAYS_ACCURATE:  # a prior much stiffer than this swamps the data in rounding
            variance = variance.within(low=float(np.log(1e-13 * nodes.size / data.information)))
        self.parameters = (variance,)
        field = sparse.eye_array(nodes.size, format="csr")[self._node_of]
        self.report = sparse.hstack([field, sparse.csr_array(self._trend(positions)[:, None])], format="csr")

    def _trend(self, positions: Floats) -> Floats:
        return (positions - self._middle) / self._spread

    def encode(self, table: Table) -> list[Strip]:
        node = self._node_of[self._times.levels_of(table)]
        return [Strip(node, np.ones((len(table), 1))), Strip(self.size - 1, self._trend(self._nodes[node])[:, None])]

    def project(self, table: Table, theta: Floats) -> Projection:
        strips, variance = super().project(table, theta)
        return Projection(
            [*strips, Strip(self.size - 1, self._trend(self._times.positions_of(table))[:, None])], variance
        )

    def _weights(self, gap: Gap, share: Floats, theta: Floats) -> tuple[Floats, Floats]:
        return 1 - share, share

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """Beyond the last node, each further step may bend the line."""
        steps = np.where(np.isinf(early.since + early.until), np.minimum(early.since, late.until), 0)
        return steps * (steps + 1) * (2 * steps + 1 + 3 * apart) / 6

    def label_design(self, design: Floats) -> Floats:
        """A label holds its share of the slope already."""
        if np.delete(design[:, :-1], self._node_of, axis=1).any():
            raise DataContractError(
                f"Some of these times of '{self.name}' depend on skipped steps, which have no label."
            )
        return design[:, self._node_of]


def _differences(size: int) -> sparse.csr_array:
    return sparse.csr_array(sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size))
