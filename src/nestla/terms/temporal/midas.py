"""A mixed-data sampling (MIDAS) term gives the lags of a covariate a smooth profile of coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.arguments import check_count, check_number
from nestla.data.table import Table
from nestla.errors import ArgumentTypeError, CompilationError, ModelValidationError, plural
from nestla.formula.expressions import checked, numbers
from nestla.formula.options import positive, whole
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import Setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import VAGUE_SD, Block
from nestla.terms.precisions.base import Scaled, Stacked
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.view import Dimension, View


@dataclass(frozen=True)
class LagTerm(StructuredTerm):
    """A term whose `columns` are the lags of a covariate."""

    columns: Sequence[str | Node]

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or not np.iterable(self.columns):
            raise ArgumentTypeError(f"The columns of '{self.name}' must be a list of names, not {self.columns!r}.")
        object.__setattr__(self, "columns", tuple(self.columns))
        super().__post_init__()
        if len(set(self.columns)) < len(self.columns):
            raise ModelValidationError(f"'{self.name}' lists a column twice.")

    @classmethod
    def _column_arguments(cls, call: Node) -> dict[str, Any]:
        return {"columns": tuple(map(checked, call.positional))}

    @property
    def _columns(self) -> tuple[str | Node, ...]:
        return tuple(self.columns)

    def learn_lags(self, data: Training) -> tuple[list[Node], float]:
        """Return the expression of each lag, and the root of the sum of their variances."""
        expressions = [data.settled(node) for node in self.inputs]
        if not (spread := float(np.linalg.norm([sd for _, sd in data.moments(*expressions)]))):
            raise CompilationError(f"The columns of '{self.name}' are all constant.")
        return expressions, spread


@dataclass(frozen=True)
class MIDAS(LagTerm):
    """A coefficient for each of `columns`, a covariate's lags. Their differences of the given `order` are
    N(0, 1/precision).

    That leaves their level free, and for the second order their slope. Those have a precision of `ridge`, or else
    the vague prior.
    """

    precision: Setting = 1.0
    order: int = 2
    ridge: float | None = None

    functions = ("midas",)
    options: ClassVar = {"order": whole(1, 2), "ridge": positive}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.order, f"The order of '{self.name}'", 1, 2)
        if len(self.columns) <= self.order:
            raise ModelValidationError(f"'{self.name}' needs more than {plural(self.order, 'column')} for its order.")
        if self.ridge is not None:
            check_number(self.ridge, f"The ridge of '{self.name}'", 0)

    def bind(self, data: Training) -> Block:
        return LagBlock.learn(self, data)


class LagBlock(Block):
    """The block of a MIDAS term. Its coefficients multiply the penalty's eigenvectors, with the null space last."""

    role = "random"

    def __init__(
        self,
        term: MIDAS,
        expressions: Sequence[Node],
        profiles: Floats,
        penalties: Floats,
        ridge: float,
        variance: Parameter,
    ) -> None:
        """Take the eigenvectors `profiles` (p, p), the `penalties` of the first, and the precision of the others."""
        self.name, self.size, self._labels = term.name, len(term.columns), [node.text for node in term.inputs]
        require(len(expressions) == self.size, "each lag needs an expression")
        require_shape(profiles, self.size, self.size)
        require_shape(penalties, self.size - term.order)
        self.expressions, self.profiles, self.penalties, self.ridge = expressions, profiles, penalties, ridge
        self.report, self.parameters = sparse.csr_array(profiles), (variance,)
        self.precision = Stacked([Scaled.diagonal(penalties), Scaled.diagonal(np.full(term.order, float(ridge)))])

    @classmethod
    def learn(cls, term: MIDAS, data: Training) -> Self:
        expressions, spread = term.learn_lags(data)
        _, singular, vectors = np.linalg.svd(np.diff(np.eye(len(expressions)), term.order, axis=0))
        profiles = vectors.T / spread  # so that a coefficient is in units of the predictor
        ridge = (VAGUE_SD * data.unit) ** -2 if term.ridge is None else term.ridge / spread**2
        variance = data.variance(term.precision, term.name, float(singular[-1] / spread) ** 2)
        return cls(term, expressions, profiles, (singular / spread) ** 2, ridge, variance)

    def encode(self, table: Table) -> list[Strip]:
        lags: Floats = np.column_stack([numbers(node, table) for node in self.expressions])
        return [Strip(0, lags @ self.profiles)]

    def labels(self) -> list[str]:
        return self._labels

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return [View(self.name, [Dimension("lag", "time", pd.Index(self._labels))], np.arange(self.size))]
