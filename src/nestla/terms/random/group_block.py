"""The block of a random effect has the same few coefficients for each group."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, NewLevelCovariance, Projection
from nestla.terms.parametric.coding import Coding
from nestla.terms.precisions.base import Precision
from nestla.terms.precisions.covariance import Correlated
from nestla.terms.random.grouping import Grouping, random_projection
from nestla.terms.view import Dimension, View


class GroupBlock(Block):
    """A block of effects by group. Each group's coefficients are adjacent, so a row of the design is one strip."""

    role = "random"

    def __init__(
        self,
        name: str,
        grouping: Grouping,
        coding: Coding,
        precision: Precision,
        parameters: Sequence[Parameter],
        prefix: str = "",
    ) -> None:
        self.name, self.size, self.parameters = name, grouping.size * coding.size, tuple(parameters)
        self._grouping, self._coding, self._prefix = grouping, coding, prefix
        self.precision, self.closed_factors = precision, coding.factors

    @cached_property
    def report(self) -> Any:
        if self._coding.names == ["Intercept"]:
            return None
        return sparse.kron(sparse.eye_array(self._grouping.size), self._coding.report(), format="csr")

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self._grouping.match(table) * self._coding.size, self._effects(table))]

    def project(self, table: Table, theta: Floats) -> Projection:
        return random_projection(self.encode(table)[0], self._covariance(theta))

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        return self._grouping.new_level_covariance(
            table, lambda rows: self._effects(rows) @ np.linalg.cholesky(self._covariance(theta))
        )

    def _effects(self, table: Table) -> Floats:
        """Return the design (n, effects) within each row's own group."""
        return self._coding.strips(table, all_dense=True)[0].values

    def _covariance(self, theta: Floats) -> Floats:
        """Return the prior covariance (effects, effects) of one group's coefficients at `theta` (m,)."""
        return np.diag(np.exp(theta))

    def labels(self) -> list[str]:
        return [level + effect for level in map(str, self._grouping.levels()) for effect in self._suffixes()]

    def coefficient_names(self) -> list[str]:
        stem, suffixes = f"{self._prefix}group({self._grouping.name})", self._suffixes()
        return [f"{stem}[{level}]{effect}" for level in self._grouping.levels() for effect in suffixes]

    def _suffixes(self) -> list[str]:
        return ["" if effect == "Intercept" else f":{effect}" for effect in self._coding.names]

    @property
    def grouping(self) -> str:
        return self._prefix + self._grouping.name

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self._grouping.dimension()]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        effects = [Dimension("effect", "panel", pd.Index(self._coding.names))] * (self._coding.size > 1)
        return [View(self.name, self.dimensions(horizon) + effects, np.arange(self.size))]

    def by_level(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(self._grouping.size, -1), self._grouping.levels(), self._coding.names)

    @property
    def level_count(self) -> int:
        return self._grouping.size


class CorrelatedBlock(GroupBlock):
    """A block whose effects are correlated within each group."""

    precision: Correlated

    def _covariance(self, theta: Floats) -> Floats:
        return self.precision.covariance(theta)[0]


class UnstructuredBlock(CorrelatedBlock):
    """A correlated block whose hyperparameters are the entries of a covariance matrix, for centred covariates."""

    def estimates(self, theta: Floats) -> list[float]:
        report = self._coding.report().toarray()
        covariance = report @ self._covariance(theta) @ report.T
        sds = np.sqrt(covariance.diagonal())
        return [*sds.tolist(), *(covariance / sds / sds[:, None])[np.triu_indices(sds.size, 1)].tolist()]

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        if not at_boundary[: self._coding.size].any():
            return []
        return [
            f"The covariance of {self.name} is singular, on the boundary of its range: a variance "
            "is 0 or a correlation ±1."
        ]
