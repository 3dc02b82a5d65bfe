"""What the effects along an ordered index share."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from nestla.arrays import Floats, Ints
from nestla.checks import check_name
from nestla.data.table import Table
from nestla.design.strips import Strip
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.runtime.memory import require_memory
from nestla.syntax.expressions import checked
from nestla.syntax.options import Options
from nestla.syntax.tree import Node
from nestla.terms.base import Block, Novelty, Projection, Term
from nestla.terms.timeline import Timeline
from nestla.terms.training import Training
from nestla.terms.variables import as_expression


@dataclass(frozen=True)
class OrderedTerm(Term):
    name: str
    index: str | Node
    precision: Setting = 1.0

    fewest_levels: ClassVar[int] = 2
    estimated: ClassVar[tuple[str, ...]] = ("precision",)

    def __post_init__(self) -> None:
        check_name(self.name, "An effect's name")
        if not isinstance(self.index, Node):
            check_name(self.index, f"The index of '{self.name}'")
        check_setting(self.precision, f"The precision of '{self.name}'")

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        Options(call, ())
        if len(call.args) != 1:
            raise call.error(f"{call.function}() takes one column, the index.")
        return cls(prefix + call.text, checked(call.args[0]), **dict.fromkeys(cls.estimated, ESTIMATE))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (as_expression(self.index),)


class Gap(NamedTuple):
    """How many steps times lie after the node before them, and before the node after them.

    Beyond the ends there is no such node, and the distance is infinite.
    """

    since: Floats
    until: Floats


class OrderedBlock(Block):
    """A Markov process. Given its nodes, times in different gaps between them are independent."""

    role = "random"

    def __init__(self, term: OrderedTerm, data: Training) -> None:
        self._times = Timeline(term.name, term.inputs[0], term.fewest_levels, data)
        self._nodes = self._times.positions
        self.name, self.size, self.notes = term.name, self._nodes.size, [self._times.note()]

    def _variance(self, term: OrderedTerm, data: Training, share: float, marginal: float | None = None) -> Parameter:
        """It starts smooth, at that share of the predictor's variance, and is also tried with each step free."""
        return replace(
            data.variance(term.precision, term.name, share), rough=2 * math.log(data.unit), marginal_share=marginal
        )

    @abstractmethod
    def _weights(self, gap: Gap, share: Floats, theta: Floats) -> tuple[Floats, Floats]:
        """The mean at new times, as weights on the two nearest nodes. Those lie at a `share` of 0 and 1."""

    @abstractmethod
    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        """That of two times in one gap, given the nodes and at unit variance."""

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self._times.levels_of(table), np.ones((len(table), 1)))]

    def project(self, table: Table, theta: Floats) -> Projection:
        positions, nodes = self._times.positions_of(table), self._nodes
        index, gap = self._locate(positions)
        first = (index - 1).clip(0, nodes.size - 2)
        weights = self._weights(gap, (positions - nodes[first]) / (nodes[first + 1] - nodes[first]), theta)
        variance = np.exp(theta[0]) * self._covariance(gap, gap, 0.0, theta)
        return Projection([Strip(first, np.column_stack(weights))], variance)

    def novelty(self, table: Table, theta: Floats) -> Novelty | None:
        positions = self._times.positions_of(table)
        new = np.flatnonzero(~np.isin(positions, self._nodes))
        if not new.size:
            return None
        times, time_of = np.unique(positions[new], return_inverse=True)
        roots = []
        for together in np.split(times, np.flatnonzero(np.diff(self._locate(times)[0])) + 1):
            require_memory(12 * together.size**2, f"Drawing {together.size:,} new times of '{self.name}' jointly")
            early, late = np.minimum.outer(together, together), np.maximum.outer(together, together)
            covariance = self._covariance(self._locate(early)[1], self._locate(late)[1], late - early, theta)
            variances, vectors = np.linalg.eigh(np.exp(theta[0]) * covariance)
            roots.append(vectors * np.sqrt(variances.clip(0)))
        loadings = sparse.csr_array((np.ones(new.size), (new, time_of)), shape=(len(table), times.size))
        return Novelty(loadings, sparse.csr_array(sparse.block_diag(roots)))

    def _locate(self, positions: Floats) -> tuple[Ints, Gap]:
        """How many nodes each position has reached, and its gap."""
        index = np.searchsorted(self._nodes, positions, side="right")
        fenced = np.concatenate([[-np.inf], self._nodes, [np.inf]])
        return index, Gap(positions - fenced[index], fenced[index + 1] - positions)

    def labels(self) -> list[str]:
        return self._times.labels()
