"""The block of a random effect has the same few coefficients for each group."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Mask, require
from nestla.numerics.design.strips import Strip
from nestla.parameters.matrix import reported_entries, vine_root
from nestla.parameters.parameter import Parameter
from nestla.priors import LKJ
from nestla.terms.base import Block, NewLevelCovariance, Projection
from nestla.terms.parametric.coding import INTERCEPT, Coding
from nestla.terms.precisions.base import Diagonal, Scaled
from nestla.terms.precisions.covariance import MARGINS, Correlated, PartialCorrelations, Unstructured
from nestla.terms.random.grouping import Grouping, random_projection
from nestla.terms.view import Dimension, View


class GroupBlock(Block):
    """A block of effects by group. Each group's coefficients are adjacent, so a row of the design is one strip."""

    role = "random"

    def __init__(
        self, name: str, groups: Grouping, coding: Coding, parameters: Sequence[Parameter], prefix: str, count: int
    ) -> None:
        """Set up all but the precision, which a subclass builds with `count` hyperparameters."""
        require(len(parameters) == count, f"it needs {count} hyperparameters")
        self.name, self.size, self.parameters = name, groups.size * coding.size, tuple(parameters)
        self.groups, self.coding, self.prefix, self.closed_factors = groups, coding, prefix, coding.factors

    @property
    def group_size(self) -> int:  # type: ignore[override]
        return self.coding.size

    @cached_property
    def report(self) -> Any:
        if self.coding.names == ["Intercept"]:
            return None
        return sparse.kron(sparse.eye_array(self.groups.size), self.coding.report(), format="csr")

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self.groups.match(table) * self.coding.size, self._effects(table))]

    def project(self, table: Table, theta: Floats) -> Projection:
        return random_projection(self.encode(table)[0], self._covariance(theta))

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return {self.groups.name: self.groups.match(table) < 0}

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        return self.groups.new_level_covariance(
            table, lambda rows: self._effects(rows) @ np.linalg.cholesky(self._covariance(theta))
        )

    def population_variance(self, table: Table, theta: Floats) -> Floats:
        effects = self._effects(table)
        return np.asarray(np.vecdot(effects @ self._covariance(theta), effects))

    def _effects(self, table: Table) -> Floats:
        """Return the design (n, effects) within each row's own group."""
        return self.coding.strips(table, all_dense=True)[0].values

    def _covariance(self, theta: Floats) -> Floats:
        """Return the prior covariance (effects, effects) of one group's coefficients at `theta` (m,)."""
        return np.diag(np.exp(theta))

    def labels(self) -> list[str]:
        return [level + effect for level in map(str, self.groups.levels()) for effect in self._suffixes()]

    def coefficient_names(self) -> list[str]:
        stem, suffixes = f"{self.prefix}group({self.groups.name})", self._suffixes()
        return [f"{stem}[{level}]{effect}" for level in self.groups.levels() for effect in suffixes]

    def _suffixes(self) -> list[str]:
        return ["" if effect == "Intercept" else f":{effect}" for effect in self.coding.names]

    @property
    def grouping(self) -> str:
        return self.prefix + self.groups.name

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.groups.dimension()]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        effects = [Dimension("effect", "panel", pd.Index(self.coding.names))] * (self.coding.size > 1)
        return [View(self.name, self.dimensions(horizon) + effects, np.arange(self.size))]

    def by_level(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(self.groups.size, -1), self.groups.levels(), self.coding.names)

    @property
    def level_count(self) -> int:
        return self.groups.size


class IndependentBlock(GroupBlock):
    """A block whose effects are independent, each with a variance of its own."""

    def __init__(
        self, name: str, groups: Grouping, coding: Coding, parameters: Sequence[Parameter], prefix: str = ""
    ) -> None:
        super().__init__(name, groups, coding, parameters, prefix, coding.size)
        self.precision = Diagonal(np.tile(np.eye(coding.size), groups.size))

    def group_covariances(self, thetas: Floats) -> tuple[Floats, Floats]:
        covariances = np.exp(thetas)[..., None] * (identity := np.eye(self.coding.size))
        return covariances, covariances[:, None] * identity[..., None]


class ExchangeableBlock(GroupBlock):
    """A block of one effect for each group, whose precision can be a side of a Kronecker product."""

    def __init__(self, name: str, groups: Grouping, variance: Parameter) -> None:
        super().__init__(name, groups, INTERCEPT, [variance], "", 1)
        self.precision = Scaled(sparse.eye_array(groups.size), groups.size, 0.0)


class CorrelatedBlock(GroupBlock):
    """A block whose effects are correlated within each group."""

    precision: Correlated

    def __init__(
        self,
        name: str,
        groups: Grouping,
        coding: Coding,
        parameters: Sequence[Parameter],
        prefix: str,
        margins: Sequence[float] = MARGINS,
    ) -> None:
        super().__init__(name, groups, coding, parameters, prefix, coding.size * (coding.size + 1) // 2)
        if entry := parameters[0].matrix:
            self.precision = Unstructured(groups.size, entry, margins)
        else:
            self.precision = PartialCorrelations(groups.size, coding.size, margins)

    def _covariance(self, theta: Floats) -> Floats:
        return self.precision.covariance(theta)[0]

    @property
    def integrated_parameters(self) -> Sequence[Parameter]:
        """Return the hyperparameters with an LKJ prior of the matrix as those of its partial correlations.

        They differ by the Jacobian of the C-vine (Lewandowski, Kurowicka and Joe 2009), which a mode leaves out.
        """
        width = self.coding.size
        stages = [0] * width + np.triu_indices(width, 1)[0].tolist()
        return [
            replace(own, prior=LKJ(own.prior.eta + (width - 2 - stage) / 2)) if isinstance(own.prior, LKJ) else own
            for own, stage in zip(self.parameters, stages, strict=True)
        ]


class CentredBlock(CorrelatedBlock):
    """A correlated block that reports plain correlations, at the user's own origin of the covariates.

    Its hyperparameters, and so their priors, are partial correlations, at the origin that its coding has.
    """

    precision: PartialCorrelations

    @property
    def prior_remark(self) -> str:
        return ", with its covariates counted from their means" * (self.coding.report().nnz > self.coding.size)

    def reported_thetas(self, thetas: Floats) -> Floats:
        """Move the origins back. The parameters' own scales restore the units."""
        report = self.coding.report().toarray()
        return reported_entries(report / report.diagonal()[:, None] @ vine_root(thetas, self.coding.size))


class UnstructuredBlock(CorrelatedBlock):
    """A correlated block whose hyperparameters are the entries of a covariance matrix, for centred covariates."""

    def group_covariances(self, thetas: Floats) -> tuple[Floats, Floats]:
        return self.precision.covariance(thetas)

    def estimates(self, theta: Floats) -> list[Any]:
        report = self.coding.report().toarray()
        covariance = report @ self._covariance(theta) @ report.T
        sds, (rows, cols) = np.sqrt(covariance.diagonal(0, -2, -1)), np.triu_indices(len(report), 1)
        return [*sds.T.tolist(), *(covariance[..., rows, cols] / sds[..., cols] / sds[..., rows]).T.tolist()]

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        if not at_boundary[: self.coding.size].any():
            return []
        return [
            f"The covariance of {self.name} is singular, on the boundary of its range: a variance "
            "is 0 or a correlation ±1."
        ]
