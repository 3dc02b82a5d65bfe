"""The term `copy(other, term)` is another submodel's term, read on this one's rows and multiplied by a number."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.formula.options import Options, number
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask, require
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import ESTIMATE
from nestla.parameters.parameter import Parameter, borrowed
from nestla.parameters.scales import Unbounded
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term, WrappingBlock
from nestla.terms.precisions.base import Diagonal
from nestla.terms.training import Training
from nestla.terms.view import View


@dataclass(frozen=True)
class CopyCall(Term):
    """A copy as a formula spells it, before the term that it names has been looked up."""

    call: Node
    scale: float | None
    prefix: str

    functions = ("copy",)

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        if len(call.positional) != 2 or call.positional[0].kind not in ("name", "string"):
            raise call.error("copy() takes the name of a submodel and one of its terms, as in copy(marker, (1|id)).")
        if (scale := Options(call, ("scale",)).get("scale", number, None)) == 0:
            raise call.error("A copy with scale=0 adds nothing. Remove it.")
        return cls(call, scale, prefix)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.prefix + self.call.text

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def bind(self, data: Training) -> Block:
        raise self.call.error("copy() takes a term from another response, so it needs nestla.fit_joint.")


@dataclass(frozen=True)
class Copy(Term):
    """The `term` of the submodel `source`, times a multiplier that is estimated unless `scale` fixes it."""

    source: str
    term: Term
    scale: float | None = None
    prefix: str = ""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.prefix}copy({self.source}, {self.term.name})"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.term.inputs

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.term.label_inputs

    def factor_needing_means(self, table: Table) -> Node | None:
        return self.term.factor_needing_means(table)

    def bind(self, data: Training) -> None:
        """Give no coefficients to a submodel that is fitted alone, as it is for a start."""

    def bind_to(self, original: Block, unit: float, data: Training) -> "CopyBlock":
        """Return the copy of a block, whose own predictor has the natural scale `unit`."""
        if self.scale is not None and data.settings.mentions(self.name):
            raise ModelValidationError(f"'{self.name}' has both a scale= and an entry in priors. Give only one.")
        scale = Unbounded(data.unit / unit if self.scale is None else 1.0)
        multiplier = data.settings.bind(ESTIMATE, self.name, scale, 0.0)
        if self.scale is not None:
            multiplier = replace(multiplier, start=scale.working(self.scale), is_free=False)
        return CopyBlock(self, original, multiplier)


class CopyBlock(WrappingBlock):
    """Its coefficients are the original's times the multiplier. θ is that multiplier and then the original's own θ."""

    is_copy, is_testable = True, False

    def __init__(self, term: Copy, original: Block, multiplier: Parameter) -> None:
        require(isinstance(multiplier.scale, Unbounded), "a multiplier must be unbounded")
        is_one = not multiplier.is_free and np.isclose(multiplier.scale.natural(multiplier.start), 1, 0, 1e-12)
        if (original.bounds or np.any(original.center)) and not is_one:
            raise ModelValidationError(
                f"{term.term.name} has a shape or a prior mean that a multiplier would change, so {term.name} needs "
                "scale=1."
            )
        self.term, self.original, self.multiplier = term, original, multiplier
        self.name, self.size = term.name, original.size
        self.role = "random" if original.role == "random" else "copy"  # type: ignore[misc]
        self.parameters = multiplier, *borrowed(original.parameters, f"{term.source}:")
        self.precision = Diagonal(np.zeros((len(self.parameters), self.size)))  # Its prior is the original's.
        self.center, self.basis, self.bounds = original.center, original.basis, original.bounds
        self.report, self.closed_factors, self.group_size = (
            original.report,
            original.closed_factors,
            original.group_size,
        )

    def _multiplier(self, theta: Floats) -> float:
        return float(self.multiplier.scale.natural(theta[0]))

    def encode(self, table: Table) -> list[Strip]:
        return self.original.encode(table)

    def project(self, table: Table, theta: Floats) -> Projection:
        strips, variance = self.original.project(table, theta[1:])
        return Projection(strips, variance * self._multiplier(theta) ** 2)

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        found = self.original.new_level_covariance(table, theta[1:])
        return found and found._replace(loadings=found.loadings * self._multiplier(theta))

    @property
    def is_random(self) -> bool:
        return self.original.is_random

    def population_variance(self, table: Table, theta: Floats) -> Floats | None:
        variance = self.original.population_variance(table, theta[1:])
        return None if variance is None else variance * self._multiplier(theta) ** 2

    def label_design(self, design: Floats) -> Floats:
        return self.original.label_design(design)

    def reported_thetas(self, thetas: Floats) -> Floats:
        return np.hstack([thetas[:, :1], self.original.reported_thetas(thetas[:, 1:])])

    def estimates(self, theta: Floats) -> list[float]:
        return [self._multiplier(theta), *self.original.estimates(theta[1:])]

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        if not at_boundary[1:2].any():
            return []
        return [
            f"The variance of {self.term.source}:{self.term.term.name} is on its boundary, so its copy says little."
        ]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return [view._replace(name=self.name) for view in self.original.views(horizon, rows)]

    @property
    def grouping(self) -> str:
        return self.original.grouping

    @property
    def level_count(self) -> int:
        return self.original.level_count

    def by_level(self, values: Floats) -> pd.DataFrame:
        return self.original.by_level(values).add_prefix(f"{self.term.source}:")
