"""Random walks of the first and second order."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.arrays import Floats
from nestla.data.table import Table
from nestla.design.strips import Strip
from nestla.errors import CompilationError
from nestla.linalg.solver import Constraints
from nestla.terms.base import Block, Projection
from nestla.terms.precision import Scaled
from nestla.terms.timeline import OrderedTerm, Timeline, neighbours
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


class RW1Block(Block):
    role = "random"

    def __init__(self, term: RW1, data: Training) -> None:
        times = self._times = Timeline(term, data)
        self.name, self.size, self.notes = term.name, times.positions.size, [times.note()]
        gaps, within = np.diff(times.positions), np.zeros((1, self.size))
        within[0, times.span] = 1
        self.constraints = Constraints(within, np.array([times.span.start]))
        steps = _differences(self.size)
        log_det = np.log(within.sum()) - np.log(gaps).sum()
        self.precision = Scaled(steps.T @ sparse.diags_array(1 / gaps) @ steps, self.size - 1, log_det)
        self.parameters = (data.variance(term.precision, term.name, 1 / float(np.ptp(times.positions[times.span]))),)

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self._times.levels_of(table), np.ones((len(table), 1)))]

    def project(self, table: Table, theta: Floats) -> Projection:
        """A Brownian bridge between two times, and a free walk beyond the last."""
        first, since, until = neighbours(self._times.positions, self._times.positions_of(table))
        share = np.clip(since / (since + until), 0, 1)
        beyond = np.maximum(-np.minimum(since, until), 0)
        variance = np.exp(theta[0]) * (share * (1 - share) * (since + until) + beyond)
        return Projection([Strip(first, np.column_stack([1 - share, share]))], variance)

    def labels(self) -> list[str]:
        return self._times.labels()


class RW2Block(Block):
    """The coefficients are a field with no level and no trend, and then the slope.

    Whole steps that the data skip are nodes of the field too, with no label. Other spacings use
    the continuous-time form of Lindgren and Rue (2008), which is the same on a regular grid.
    """

    role = "random"

    def __init__(self, term: RW2, data: Training) -> None:
        times = self._times = Timeline(term, data)
        positions = times.positions
        if times.is_whole and np.ptp(positions) - positions.size > MAX_SKIPPED_STEPS:
            raise CompilationError(
                f"{times.note()} Its data skip {np.ptp(positions) + 1 - positions.size:,.0f} "
                f"steps, and the limit is {MAX_SKIPPED_STEPS:,}. Round the index to a coarser "
                "step, or use a smooth."
            )
        nodes = self._nodes = np.arange(positions[0], positions[-1] + 1) if times.is_whole else positions
        self.name, self.size, self.notes = term.name, nodes.size + 1, [times.note()]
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
        variance = data.variance(term.precision, term.name, 400 / float(np.ptp(nodes[within])) ** 3)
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
        """The line through the two nearest nodes. Beyond the last, each further step may bend it."""
        positions = self._times.positions_of(table)
        first, since, until = neighbours(self._nodes, positions)
        share, beyond = since / (since + until), np.maximum(-np.minimum(since, until), 0)
        strips = [
            Strip(first, np.column_stack([1 - share, share])),
            Strip(self.size - 1, self._trend(positions)[:, None]),
        ]
        return Projection(strips, np.exp(theta[0]) * beyond * (beyond + 1) * (2 * beyond + 1) / 6)

    def labels(self) -> list[str]:
        return self._times.labels()


def _differences(size: int) -> sparse.csr_array:
    return sparse.csr_array(sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size))
