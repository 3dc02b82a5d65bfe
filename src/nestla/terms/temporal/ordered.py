"""The blocks along an ordered index share their design and their prediction of new times."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError
from nestla.numerics.arrays import Floats, Ints, covariance_root
from nestla.numerics.design.strips import Strip
from nestla.numerics.runtime.memory import require_memory
from nestla.parameters.declared import Setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, NewLevelCovariance, Projection
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.training import Training
from nestla.terms.view import Dimension

# The most unobserved steps that a series may span. More would admit sparser data, but the condition number of a
# second-order walk grows as the fourth power of its gaps.
MAX_SKIPPED_STEPS = 20_000


class Gap(NamedTuple):
    """For each of some times, the steps `since` the node before it and `until` the node after it.

    Beyond either end of the series there is no such node, and the distance is infinite.
    """

    since: Floats
    until: Floats


def on_pair(first: Ints, left: Floats, right: Floats) -> list[Strip]:
    """Return the strips that give the weight `left` (n,) to node `first` (n,), and `right` (n,) to the next node.

    A zero weight is moved to the other node, so that a known time needs no covariance that the fit does not hold.
    """
    return [Strip(first + (left == 0), left[:, None]), Strip(first + (right != 0), right[:, None])]


def series_variance(name: str, precision: Setting, data: Training, share: float) -> Parameter:
    """Return the variance, with a smooth start at `share` of the predictor's and an undersmoothed second start."""
    return replace(data.variance(precision, name, share), undersmoothed=2 * math.log(data.unit))


class OrderedBlock(Block):
    """A Markov process with a coefficient at each node. Given the nodes, times in different gaps are independent."""

    role, is_indicator = "random", True

    def __init__(self, times: Timeline, *parameters: Parameter) -> None:
        self.times, self._nodes, self.parameters = times, times.positions, parameters
        self.name, self.size, self.notes = times.term, self._nodes.size, [times.note()]

    @abstractmethod
    def _interpolation(self, positions: Floats, theta: Floats) -> list[Strip]:
        """Return the design that gives the conditional mean at `positions` (n,), given the nodes."""

    @abstractmethod
    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """Return the covariance of two times in one gap, given the nodes and at unit variance.

        The times are `apart` steps from each other. The arguments broadcast, and the result has their shape.
        """

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self.times.levels_of(table), np.ones((len(table), 1)))]

    def project(self, table: Table, theta: Floats) -> Projection:
        positions = self.times.positions_of(table)
        gap = self._locate(positions)[1]
        return Projection(
            self._interpolation(positions, theta), np.exp(theta[0]) * self._covariance(gap, gap, 0.0, theta)
        )

    def _nearest_pair(self, positions: Floats) -> tuple[Ints, Floats]:
        """Return the first of the two nodes nearest to each position, and the fraction of the way to the second.

        All three arrays have shape (n,).
        """
        nodes = self._nodes
        first = (self._locate(positions)[0] - 1).clip(0, nodes.size - 2)
        return first, (positions - nodes[first]) / (nodes[first + 1] - nodes[first])

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        positions = self.times.positions_of(table)
        new = np.flatnonzero(~np.isin(positions, self._nodes))
        if not new.size:
            return None
        times, time_of = np.unique(positions[new], return_inverse=True)
        roots = []
        for together in np.split(times, np.flatnonzero(np.diff(self._locate(times)[0])) + 1):
            require_memory(12 * together.size**2, f"Drawing {together.size:,} new times of '{self.name}' jointly")
            early, late = np.minimum.outer(together, together), np.maximum.outer(together, together)
            covariance = self._covariance(self._locate(early)[1], self._locate(late)[1], late - early, theta)
            roots.append(covariance_root(np.exp(theta[0]) * covariance))
        loadings = sparse.csr_array((np.ones(new.size), (new, time_of)), shape=(len(table), times.size))
        return NewLevelCovariance(loadings, sparse.block_diag([sparse.coo_array(root) for root in roots], "csr"))

    def _locate(self, positions: Floats) -> tuple[Ints, Gap]:
        """Return the number of nodes at or before each position, and its gap, all in the shape of `positions`."""
        index = np.searchsorted(self._nodes, positions, side="right")
        fenced = np.concatenate([[-np.inf], self._nodes, [np.inf]])
        return index, Gap(positions - fenced[index], fenced[index + 1] - positions)

    def labels(self) -> list[str]:
        return self.times.labels()

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.times.dimension(horizon)]


class PatternedBlock(OrderedBlock):
    """A process whose precision has a null space of patterns, such as a line. Their coefficients follow the nodes.

    Whole steps that the data skip are nodes too, but have no label.
    """

    def __init__(self, times: Timeline, variance: Parameter) -> None:
        super().__init__(times, variance)
        positions = times.positions
        if times.is_whole and np.ptp(positions) - positions.size > MAX_SKIPPED_STEPS:
            raise CompilationError(
                f"{times.note()} Its data skip {np.ptp(positions) + 1 - positions.size:,.0f} "
                f"steps, and the limit is {MAX_SKIPPED_STEPS:,}. Round the index to a coarser "
                "step, or use a smooth."
            )
        self._nodes = np.arange(positions[0], positions[-1] + 1) if times.is_whole else positions
        self._node_of = np.searchsorted(self._nodes, positions)
        self._within = self._node_of[times.span]  # the nodes that constraints cover

    @abstractmethod
    def _patterns(self, positions: Floats) -> Floats:
        """Return the patterns at `positions` (n,), with shape (n, patterns)."""

    def _append_patterns(self) -> None:
        patterns = self._patterns(self.times.positions)
        field = sparse.eye_array(self._nodes.size, format="csr")[self._node_of]
        self.size = self._nodes.size + patterns.shape[1]
        self.report = sparse.hstack([field, sparse.csr_array(patterns)], format="csr")

    def _pattern_strips(self, positions: Floats) -> list[Strip]:
        return [Strip(self._nodes.size, self._patterns(positions))] if self.size > self._nodes.size else []

    def encode(self, table: Table) -> list[Strip]:
        node = self._node_of[self.times.levels_of(table)]
        return [Strip(node, np.ones((len(table), 1))), *self._pattern_strips(self._nodes[node])]

    def project(self, table: Table, theta: Floats) -> Projection:
        strips, variance = super().project(table, theta)
        return Projection(strips + self._pattern_strips(self.times.positions_of(table)), variance)

    def label_design(self, design: Floats) -> Floats:
        """Return the columns of the labelled nodes, whose reported values include the patterns already."""
        if np.delete(design[:, : self._nodes.size], self._node_of, axis=1).any():
            raise DataContractError(
                f"Some of these times of '{self.name}' depend on skipped steps, which have no label."
            )
        return design[:, self._node_of]
