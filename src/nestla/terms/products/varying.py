"""The option `by=` makes an effect the coefficient of a covariate (Hastie and Tibshirani 1993)."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
from scipy import sparse

from nestla.arguments import check_name
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import evaluate
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term, WrappingBlock
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.variables import Covariate, Multiplier, as_expression, is_factor, underlying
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
        return VaryingBlock(self.bind_effect(replace(data, multiplier=typical)), Multiplier(covariate, typical))


class VaryingBlock(WrappingBlock):
    """An effect times a covariate, whose units the engines do not see."""

    role = "random"

    def __init__(self, effect: Block, multiplier: Multiplier) -> None:
        self.original, self.multiplier, typical = effect, multiplier, multiplier.typical
        self.name, self.size, self.notes, self.flat = effect.name, effect.size, effect.notes, effect.flat
        self.precision, self.parameters, self.constraints = effect.precision, effect.parameters, effect.constraints
        self.report = (sparse.eye_array(self.size, format="csr") if effect.report is None else effect.report) / typical
        self.is_resizable, self.is_discretised = effect.is_resizable, effect.is_discretised

    def encode(self, table: Table) -> list[Strip]:
        return _times(self.original.encode(table), self.multiplier.values(table))

    def project(self, table: Table, theta: Floats) -> Projection:
        (strips, variance), values = self.original.project(table, theta), self.multiplier.values(table)
        return Projection(_times(strips, values), variance * values**2)

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        new = self.original.new_level_covariance(table, theta)
        values = sparse.diags_array(self.multiplier.values(table), format="csr")
        return new and new._replace(loadings=values @ new.loadings)

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        found = self.original.hidden_part(name, theta)
        return None if found is None else found / self.multiplier.typical

    def label_design(self, design: Floats) -> Floats:
        return self.original.label_design(design) * self.multiplier.typical

    def by_level(self, values: Floats) -> pd.DataFrame:
        return self.original.by_level(values).set_axis([self.multiplier.covariate.name], axis=1)

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        return self.original.larger(edf, score_sums, theta)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.multiplier.dimension(), *self.original.dimensions(horizon)]


def _times(strips: list[Strip], values: Floats) -> list[Strip]:
    return [Strip(first, own * values[:, None]) for first, own in strips]
