"""The option `by=` makes an effect the coefficient of a covariate (Hastie and Tibshirani 1993)."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.arguments import check_name
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import evaluate
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.variables import Covariate, as_expression, is_factor, underlying
from nestla.terms.view import Dimension


def _multiplier(node: Node) -> str | Node:
    return str(node.value) if node.kind == "string" else node


@dataclass(frozen=True)
class VaryingTerm(StructuredTerm):
    """A term that, with `by`, is the coefficient of that column. A formula adds the column as a fixed effect."""

    by: str | Node | None = field(default=None, kw_only=True)

    options: ClassVar[Mapping[str, Callable[[Node], Any]]] = {"by": _multiplier}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.by, Node | None):
            check_name(self.by, f"The by of '{self.name}'")

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        term, by = super().from_call(call, prefix), Options(call, cls.options).get("by", _multiplier, None)
        return term if by is None else term.spelled_out(f"{term.name}:{underlying(as_expression(by)).text}")

    @property
    def inputs(self) -> tuple[Node, ...]:
        return super().inputs + (() if self.by is None else (underlying(as_expression(self.by)),))

    def factor_needing_means(self, table: Table) -> Node | None:
        return None if self.by is None else as_expression(self.by)

    def warnings(self, terms: Sequence[Term]) -> list[str]:
        by = self.by and underlying(as_expression(self.by))
        if not by or any(by in term.inputs for term in terms if not isinstance(term, VaryingTerm)):
            return []
        return [f"'{self.name}' lets the slope of '{by.text}' vary about zero. For its mean, add it as a fixed effect."]

    @abstractmethod
    def bind_effect(self, data: Training) -> Block:
        """Return the block of the effect, before it multiplies anything."""

    def bind(self, data: Training) -> Block:
        if self.by is None:
            return self.bind_effect(data)
        by, head = as_expression(self.by), data.observed.head
        covariate = Covariate.learn(by, data)
        if is_factor(by, head) and (by.function or evaluate(covariate.expression, head).kind != "boolean"):
            raise CompilationError(
                f"In '{self.name}', by= needs numbers, but '{by.text}' is a factor. For a copy of the effect in each "
                f"level write group={underlying(by).text}, or for numerals by=linear({underlying(by).text})."
            )
        if not (typical := math.hypot(*data.moments(covariate.expression)[0])):
            raise CompilationError(f"In '{self.name}', '{by.text}' is zero in every row, so it has no coefficient.")
        return VaryingBlock(self.bind_effect(replace(data, multiplier=typical)), covariate, typical)


class VaryingBlock(Block):
    """An `effect` times a covariate. That is divided by its `typical` size, so the engines do not see its units."""

    role = "random"

    def __init__(self, effect: Block, covariate: Covariate, typical: float) -> None:
        self.effect, self.covariate, self.typical = effect, covariate, typical
        self.name, self.size, self.notes, self.flat = effect.name, effect.size, effect.notes, effect.flat
        self.precision, self.parameters, self.constraints = effect.precision, effect.parameters, effect.constraints
        self.report = (sparse.eye_array(self.size, format="csr") if effect.report is None else effect.report) / typical
        self.is_resizable, self.is_discretised = effect.is_resizable, effect.is_discretised

    def _values(self, table: Table) -> Floats:
        return self.covariate.values(table) / self.typical

    def encode(self, table: Table) -> list[Strip]:
        return _times(self.effect.encode(table), self._values(table))

    def project(self, table: Table, theta: Floats) -> Projection:
        (strips, variance), values = self.effect.project(table, theta), self._values(table)
        return Projection(_times(strips, values), variance * values**2)

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        new = self.effect.new_level_covariance(table, theta)
        return new and new._replace(loadings=sparse.diags_array(self._values(table), format="csr") @ new.loadings)

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        found = self.effect.hidden_part(name, theta)
        return None if found is None else found / self.typical

    def label_design(self, design: Floats) -> Floats:
        return self.effect.label_design(design) * self.typical

    def labels(self) -> list[str]:
        return self.effect.labels()

    def by_level(self, values: Floats) -> pd.DataFrame:
        return self.effect.by_level(values).set_axis([self.covariate.name], axis=1)

    def reported_thetas(self, thetas: Floats) -> Floats:
        return self.effect.reported_thetas(thetas)

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        return self.effect.larger(edf, score_sums, theta)

    def warnings(self, table: Table) -> list[str]:
        return self.effect.warnings(table)

    def is_undefined(self, table: Table) -> Mask:
        return self.effect.is_undefined(table)

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return self.effect.new_groups(table)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.covariate.dimension(np.ones(1))._replace(kind="multiplier"), *self.effect.dimensions(horizon)]


def _times(strips: list[Strip], values: Floats) -> list[Strip]:
    return [Strip(first, own * values[:, None]) for first, own in strips]
