"""The term `absorb(f)` gives each level of a factor a fixed effect that is not reported."""

from dataclasses import dataclass

import numpy as np

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.formula.algebra import Product, products
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.precisions.base import Diagonal
from nestla.terms.random.grouping import Grouping
from nestla.terms.training import Training
from nestla.terms.variables import underlying
from nestla.terms.view import Dimension, View


@dataclass(frozen=True)
class Absorbed(Term):
    """A fixed effect for each level of a factor, or for each combination of several that occurs, but the first."""

    group: Product
    prefix: str = ""

    functions, needs_intercept = ("absorb",), True

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        Options(call, ())
        groups = products(call.positional[0]) if len(call.positional) == 1 else []
        if len(groups) != 1 or not groups[0]:
            raise call.error("absorb() takes one factor, or a:b. For several write absorb(a) + absorb(b).")
        return cls(groups[0], prefix)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.prefix}absorb({':'.join(node.text for node in self.group)})"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(map(underlying, self.group))

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs

    def bind(self, data: Training) -> Block | None:
        groups = Grouping.learn(self.group, data)
        return AbsorbedBlock(self.name, groups) if groups.size > 1 else None


class AbsorbedBlock(Block):
    """The block of absorbed effects, which are differences from the first level. It stays sparse at any size."""

    role, is_absorbed = "fixed", True

    def __init__(self, name: str, groups: Grouping) -> None:
        self.name, self.groups, self.size, self.closed_factors = name, groups, groups.size - 1, groups.factors
        self.flat, self.precision = np.arange(self.size), Diagonal(np.zeros((0, self.size)))

    def encode(self, table: Table) -> list[Strip]:
        codes = self.groups.match(table)
        if (codes < 0).any():
            for factor in self.groups.factors:
                factor.codes(table)  # raises for a new level
            raise DataContractError(
                f"Row {table.positions[codes < 0][0]} has a combination of '{self.groups.name}' that the fit never "
                f"saw, so {self.name} has no effect for it."
            )
        return [Strip(np.maximum(codes - 1, 0), 1.0 * (codes > 0)[:, None])]

    def labels(self) -> list[str]:
        return list(map(str, self.groups.levels()[1:]))

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.groups.dimension()]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return [View(self.name, self.dimensions(horizon), np.arange(-1, self.size))]
