"""The term `s(x, g, bs="fs")` gives each level of a factor a random curve (Pedersen et al. 2019, PeerJ 7)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term
from nestla.terms.precisions.base import Diagonal
from nestla.terms.random.grouping import Grouping, random_projection
from nestla.terms.smooths.axis import Axis, learn_axis
from nestla.terms.smooths.blocks import PenalisedBlock
from nestla.terms.smooths.margin import OPTIONS, Margin, read_single
from nestla.terms.smooths.smoothing import read_by, smooth_name, smoothing_parameter
from nestla.terms.training import Training
from nestla.terms.variables import Multiplier, is_factor, underlying
from nestla.terms.view import Dimension

# The basis size of each curve. More functions follow finer detail, and every level pays for them.
_DEFAULT_K = 10


@dataclass(frozen=True)
class FactorSmooth(Term):
    """Random curves that share their smoothing parameters. They are not centred, and every function is penalised."""

    name: str
    margin: Margin
    group: Node
    by: Node | None = None

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        options = Options(call, (*OPTIONS, "by"))
        if not 2 <= len(call.positional) <= 5:
            raise call.error("bs='fs' takes from one to four covariates and then a factor, as in s(x, g, bs='fs').")
        *covariates, group = call.positional
        underlying(group)
        margin = read_single(options, covariates, _DEFAULT_K, None)
        return cls(smooth_name(options, prefix), margin, group, read_by(options))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(underlying(node) for node in (*self.margin.nodes, self.group, self.by) if node)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return (underlying(self.group),)

    def bind(self, data: Training) -> Block | None:
        for node in (*self.margin.nodes, self.by):
            if node and is_factor(node, data.observed.head):
                raise CompilationError(
                    f"{self.name} takes one factor, after its covariates, so '{node.text}' must hold numbers."
                )
        axis = learn_axis(self.margin, data, self.name)
        return FactorSmoothBlock.learn(self, axis, data) if axis else None


class FactorSmoothBlock(PenalisedBlock):
    """The block of random curves. No row involves two levels, so H stays sparse with thousands of levels."""

    def __init__(
        self,
        name: str,
        axis: Axis,
        groups: Grouping,
        multiplier: Multiplier | None,
        vectors: Floats,
        penalties: Floats,
        parameters: Sequence[Parameter],
    ) -> None:
        """Take each level's functions `vectors` (raw columns, k), and the diagonals (m, k) of their `penalties`."""
        require_shape(vectors, axis.size, axis.k)
        require_shape(penalties, len(parameters), axis.k)
        require(penalties.any(axis=0).all(), "every function needs a penalty")
        self.name, self.axis, self.groups, self.multiplier = name, axis, groups, multiplier
        self.vectors, self.penalties, self.parameters = vectors, penalties, tuple(parameters)
        self.basis_size, self.size, self.notes = axis.k, axis.k * groups.size, axis.notes(name)
        self.precision = Diagonal(np.tile(penalties, groups.size))

    @classmethod
    def learn(cls, term: FactorSmooth, axis: Axis, data: Training) -> Self:
        groups, multiplier = Grouping.learn([term.group], data), Multiplier.learn(term.by, data) if term.by else None
        vectors, penalties = axis.spectrum()
        # Levels may differ much in height and little in slope, so each free function has a variance of its own.
        parts = {"": penalties} if penalties.any() else {}
        parts |= {f", null {j + 1}": np.eye(axis.k)[j] for j in np.flatnonzero(penalties == 0)}
        parameters = [
            smoothing_parameter(f"lambda({term.name}{suffix})", part, bool(suffix), groups.size, data)
            for suffix, part in parts.items()
        ]
        return cls(term.name, axis, groups, multiplier, vectors, np.array(list(parts.values())), parameters)

    @property
    def is_random(self) -> bool:
        return True

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self.groups.match(table) * self.basis_size, self._functions(table))]

    def project(self, table: Table, theta: Floats) -> Projection:
        return random_projection(self.encode(table)[0], np.diag(self._variances(theta)))

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return {self.groups.name: self.groups.match(table) < 0}

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        return self.groups.new_level_covariance(
            table, lambda rows: self._functions(rows) * np.sqrt(self._variances(theta))
        )

    def population_variance(self, table: Table, theta: Floats) -> Floats:
        return np.square(self._functions(table)) @ self._variances(theta)

    def _functions(self, table: Table) -> Floats:
        """Return the design (n, k) within each row's own level."""
        values = self.axis.evaluate(table).times(self.vectors)
        return values * self.multiplier.values(table)[:, None] if self.multiplier else values

    def _variances(self, theta: Floats) -> Floats:
        """Return the prior variances (k,) of one level's coefficients at `theta` (m,)."""
        return 1 / (np.exp(-theta) @ self.penalties)

    def labels(self) -> list[str]:
        return [f"{level}.{index + 1}" for level in self.groups.levels() for index in range(self.basis_size)]

    def coefficient_names(self) -> list[str]:
        levels = self.groups.levels()
        return [f"{self.name}[{level}].{index + 1}" for level in levels for index in range(self.basis_size)]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        by = [variable.dimension() for variable in (self.groups, self.multiplier) if variable]
        return by + self.axis.dimensions()
