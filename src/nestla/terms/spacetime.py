"""This module builds the four space-time interactions of Knorr-Held (2000)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from nestla.arguments import check_choice, check_count, check_flag
from nestla.errors import ModelValidationError
from nestla.formula.options import flag, whole, word
from nestla.formula.tree import Node
from nestla.parameters.declared import Setting
from nestla.terms.base import Block, Term
from nestla.terms.prior_covariance import PriorCovariance
from nestla.terms.products.copies import exchangeable
from nestla.terms.products.kronecker import ProductBlock
from nestla.terms.products.varying import VaryingTerm
from nestla.terms.spatial.areal import IndependentAreasBlock, checked_graph, graph_name, learn_areas, named_graph
from nestla.terms.spatial.besag import Besag, BesagBlock
from nestla.terms.temporal.random_walks import RW1Block, RW2Block
from nestla.terms.training import Training

_INTERACTIONS = ("I", "II", "III", "IV")
_MAIN_EFFECTS = {"space": "a Besag, ProperCAR or BYM2", "time": "an RW1, RW2 or AR1"}


@dataclass(frozen=True)
class SpaceTime(VaryingTerm):
    """An effect for each area at each time.

    Type "I" is exchangeable, "II" a random walk of the given `order` in each area, "III" a `Besag` field at each
    time, and "IV" both at once. It is orthogonal to all that its precision leaves free.

    Types "III" and "IV" allow no islands. The walk and the field are both scaled, and gaps and forecasts are those of
    `RW1` and `RW2`. Labels read `area|time`.

    Many copies of a short series are written in a local basis of the constraint set. That holds for up to about 500
    times in a first-order walk and 40 in a second-order one, but only for 30 in type "IV". The effect's columns of
    `design_matrix` are then centred, which changes no product with its coefficients.
    """

    space: str | Node
    time: str | Node
    graph: Any = None
    interaction: str = "IV"
    order: int = 1
    precision: Setting = 1.0
    scale: bool = True

    functions = ("spacetime",)
    takes = "two columns, the area and the time"
    column_fields = ("space", "time")
    options: ClassVar = {
        **VaryingTerm.options,
        "graph": graph_name,
        "interaction": word(_INTERACTIONS),
        "order": whole(1, 2),
        "scale": flag,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag(self.scale, "scale")
        if self.space == self.time:
            raise ModelValidationError(f"'{self.name}' needs different columns for space and time.")
        check_choice(self.interaction, "interaction", _INTERACTIONS)
        check_count(self.order, f"The order of '{self.name}'", 1, 2)
        if self.graph is not None:
            object.__setattr__(self, "graph", checked_graph(self.graph))
        elif self.interaction in ("III", "IV"):
            raise ModelValidationError(f"'{self.name}' is of type {self.interaction}, which needs a graph.")

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs[:1]

    def with_graphs(self, graphs: Mapping[str, Any]) -> Self:
        return self if self.graph is None else replace(self, graph=named_graph(self.graph, graphs))

    def warnings(self, terms: Sequence[Term]) -> list[str]:
        if self.by:
            return super().warnings(terms)
        present = [term.main_effect() for term in terms]
        lacking = [
            f"{effects} effect on '{column.text}'"
            for (kind, effects), column in zip(_MAIN_EFFECTS.items(), self.inputs, strict=True)
            if (kind, column) not in present
        ]
        message = f"'{self.name}' is an interaction that lacks a main effect. Add {' and '.join(lacking)}."
        return [message] if lacking else []

    def bind_effect(self, data: Training) -> Block:
        plain = replace(data, multiplier=1.0)
        (times, log_scale), areas = self._times(plain), self._areas(plain)
        # The product holds its outer variance fixed, so that variance can carry the scaling of the random walk.
        areas.parameters = (replace(areas.parameters[0], start=-log_scale),)
        times.parameters = (data.variance(self.precision, self.name),)
        return ProductBlock.of(areas, times, "|")

    def _areas(self, data: Training) -> Block:
        if self.graph is None:
            return exchangeable(self.name, self.inputs[0], data)
        field = Besag(self.name, self.space, self.graph, scale=self.scale)
        if self.interaction in ("III", "IV"):
            return BesagBlock.learn(field, data, "Link them, or use an interaction of type I or II.")
        return IndependentAreasBlock(self.name, self.graph, learn_areas(field, data), data.variance(1.0, self.name))

    def _times(self, data: Training) -> tuple[Block, float]:
        """Return the block for time, and the log of the factor that scales its precision (Sørbye and Rue 2014)."""
        if self.interaction in ("I", "III"):
            return exchangeable(self.name, self.inputs[1], data), 0.0
        if self.order == 1:
            walk: Block = RW1Block.learn(self.name, self.inputs[1], 1.0, data)
        else:
            walk = RW2Block.learn(self.name, self.inputs[1], 1.0, data, has_slope=False)
        if not self.scale:
            return walk, 0.0
        assert walk.constraints
        variances = PriorCovariance.of(walk, np.zeros(1)).diagonal()
        return walk, float(np.log(variances[walk.constraints.matrix[0] > 0]).mean())
