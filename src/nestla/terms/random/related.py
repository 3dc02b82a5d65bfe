"""A random effect whose levels have a known covariance, as in an animal model or a phylogenetic one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from nestla.data.table import Table
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.formula.expressions import evaluate
from nestla.formula.options import entry_name, entry_of
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import ESTIMATE, Setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block
from nestla.terms.precisions.base import Scaled
from nestla.terms.random.known_matrix import LabelledPrecision, from_covariance, from_precision
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.view import Dimension


@dataclass(frozen=True)
class Related(StructuredTerm):
    """An effect for each label of a known matrix, with the covariance A / `precision`. `index` gives each row's label.

    Give A as `covariance`, or its `inverse`, such as `pedigree` returns. Either may be a DataFrame with the labels as
    its index and columns, or a pair of a dense or sparse matrix and its labels. It is not rescaled.
    """

    index: str
    precision: Setting = 1.0
    covariance: Any = field(default=None, kw_only=True)
    inverse: Any = field(default=None, kw_only=True)

    functions = ("related",)
    options: ClassVar = dict.fromkeys(("covariance", "precision"), partial(entry_name, "matrices"))

    def __post_init__(self) -> None:
        """Keep only the inverse. A formula's name for a matrix stands in for it until `with_matrices`."""
        super().__post_init__()
        if (self.covariance is None) == (self.inverse is None):
            raise ModelValidationError(f"'{self.name}' needs one matrix: its covariance, or the inverse of that.")
        if not (isinstance(self.covariance, Node) or isinstance(self.inverse, Node)):
            given = self.inverse if self.covariance is None else self.covariance
            object.__setattr__(self, "inverse", self._read(given, f"The matrix of '{self.name}'"))
            object.__setattr__(self, "covariance", None)

    def _read(self, given: Any, what: str) -> LabelledPrecision:
        return (from_precision if self.covariance is None else from_covariance)(given, what)

    @classmethod
    def _arguments(cls, call: Node) -> dict[str, Any]:
        arguments = super()._arguments(call)
        keywords = {arg.value: arg.args[0] for arg in call.args if arg.kind == "keyword"}
        if len(keywords) != 1:
            raise call.error("related() needs either covariance= or precision=, as in related(animal, covariance=A).")
        return arguments | {"inverse": keywords.get("precision"), "precision": ESTIMATE}

    def with_matrices(self, matrices: Mapping[str, Any]) -> Self:
        if not isinstance(node := self.covariance or self.inverse, Node):
            return self
        known = self._read(entry_of("matrices", node, matrices, "matrix"), f"The matrix '{node.value}' of {self.name}")
        return replace(self, covariance=None, inverse=known)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs

    def bind(self, data: Training) -> Block:
        variance = data.variance(self.precision, self.name, 0.25 / self.inverse.mean_variance)
        block = RelatedBlock(self.name, self.inverse, data.settled(self.inputs[0]), variance)
        block.encode(data.examples(block.expression))  # This checks the rows that are only predicted, too.
        return block


class RelatedBlock(Block):
    """A block with a coefficient for every label of the matrix, whether or not it has rows."""

    is_indicator = True
    role = "random"

    def __init__(self, name: str, known: LabelledPrecision, expression: Node, variance: Parameter) -> None:
        self.name, self.size, self.parameters = name, len(known.labels), (variance,)
        self.expression, self._levels, self._mean_variance = expression, known.labels, known.mean_variance
        self.precision = Scaled(known.matrix, self.size, known.log_det)

    def encode(self, table: Table) -> list[Strip]:
        column = evaluate(self.expression, table)
        levels = column.match(self._levels).astype(np.int64, copy=False)
        if (outside := levels < 0).any():
            raise DataContractError(
                f"'{column.name}' has values that are not among the labels of the matrix of {self.name}: "
                f"{listing(column.take(outside).distinct())} (first in row {table.positions[outside][0]}). Its labels "
                f"are {listing(self._levels, 5)}. Fit with a matrix or a pedigree that has them all."
            )
        return [Strip(levels, np.ones((len(table), 1)))]

    def population_variance(self, table: Table, theta: Floats) -> Floats:
        """Return the variance of a typical level, which in a pedigree is 1 + F times that of the founders."""
        return np.full(len(table), self._mean_variance * np.exp(theta[0]))

    def labels(self) -> list[str]:
        return list(map(str, self._levels))

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [Dimension(self.expression.text, "level", self._levels, self.expression)]

    def by_level(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame({"Intercept": values}, self._levels.rename(self.expression.text))
