"""A grouping assigns rows to the groups of a random effect."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.levels import looked_up
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, require, require_within
from nestla.numerics.design.strips import Strip
from nestla.terms.base import NewLevelCovariance, Projection
from nestla.terms.training import Training
from nestla.terms.variables import Factor
from nestla.terms.view import Dimension


class Grouping:
    """The combinations of some factors' levels that occur in the training rows."""

    def __init__(self, factors: Sequence[Factor], cells: Ints | None) -> None:
        """Take the sorted `cells` that occur in the table of several factors' levels. One factor needs none."""
        self.factors, self._shape = factors, tuple(len(factor.levels) for factor in factors)
        self.name = ":".join(factor.name for factor in factors)
        if math.prod(self._shape) >= 2**62:
            raise CompilationError(f"'{self.name}' has too many possible levels. Combine them in one column.")
        require((cells is None) == (len(factors) == 1), "several factors need their cells, and one needs none")
        if cells is not None:
            require_within(math.prod(self._shape), cells)
            require((np.diff(cells) > 0).all(), "the cells must be in order")
        self.cells = None if cells is None else pd.Index(cells)
        self.size = self._shape[0] if cells is None else len(cells)

    @classmethod
    def learn(cls, nodes: Sequence[Node], data: Training, sort_as_strings: bool = False) -> Self:
        factors = [Factor.learn(node, data) for node in nodes]
        if sort_as_strings:
            factors = [replace(f, levels=f.levels[np.argsort(f.labels())]) for f in factors]
        if len(factors) == 1:
            return cls(factors, None)
        empty, examples = cls(factors, np.zeros(0, np.int64)), data.examples(*(f.expression for f in factors))
        return cls(factors, np.sort(pd.unique(empty._cell(examples))))

    def _cell(self, table: Table) -> Ints:
        """Return each row's index (n,) in the full table of the factors' levels, or -1 if any of its levels is new."""
        codes = [factor.match(table) for factor in self.factors]
        return np.where(np.min(codes, axis=0) < 0, -1, np.ravel_multi_index(codes, self._shape, mode="clip"))

    def match(self, table: Table) -> Ints:
        """Return each row's group (n,), or -1 for a new group."""
        if self.cells is None:
            return self.factors[0].match(table).astype(np.int64, copy=False)
        return looked_up(pd.Index(self._cell(table)), self.cells)

    def number(self, table: Table) -> Ints:
        """Return a number (n,) from 0 for each row's group, whether or not the fit saw that group."""
        values = pd.DataFrame({index: evaluate(f.expression, table).values for index, f in enumerate(self.factors)})
        return values.groupby(list(values)).ngroup().to_numpy()

    def new_level_covariance(self, table: Table, loadings: Callable[[Table], Floats]) -> NewLevelCovariance | None:
        """Return the prior covariance of the rows' new groups, or None if they have none.

        `loadings(rows)` must return the weights (n, effects) of each row on its group's standard normal effects.
        """
        new = np.flatnonzero(self.match(table) < 0)
        if not new.size:
            return None
        values = loadings(rows := table.take(new))
        width = values.shape[1]
        places = width * self.number(rows)[:, None] + np.arange(width)
        matrix = sparse.csr_array((values.ravel(), (new.repeat(width), places.ravel())), (len(table), places.max() + 1))
        return NewLevelCovariance(matrix, sparse.eye_array(matrix.shape[1], format="csr"))

    def dimension(self) -> Dimension:
        """Return the groups as an axis. With several factors it has no expression, since no single one gives them."""
        return Dimension(self.name, "level", self.levels(), self.factors[0].expression if self.cells is None else None)

    def levels(self) -> pd.Index:
        if self.cells is None:
            return pd.Index(self.factors[0].levels, name=self.name)
        codes = np.unravel_index(self.cells.to_numpy(), self._shape)
        labels = (
            np.array(factor.labels(), dtype=object)[code] for factor, code in zip(self.factors, codes, strict=True)
        )
        return pd.Index([":".join(cell) for cell in zip(*labels, strict=True)], name=self.name)


def random_projection(strip: Strip, covariance: Floats) -> Projection:
    """Return the projection of a strip in which a negative start marks a new group.

    The effects of a new group have mean 0 and this `covariance` (effects, effects).
    """
    first, values = strip
    is_new, variance = np.asarray(first < 0), np.zeros(len(values))
    variance[is_new] = (values[is_new] @ covariance * values[is_new]).sum(axis=1)
    return Projection([Strip(np.maximum(first, 0), values * ~is_new[:, None])], variance)
