"""The log slopes of a flexible link are estimated as coefficients. Each is a predictor that all rows share."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.formula.tree import Node
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.smooths.blocks import PenalisedBlock
from nestla.terms.smooths.roughness import Roughness, Wiggle
from nestla.terms.training import Training
from nestla.terms.view import View


@dataclass(frozen=True)
class LinkSlopes(Term):
    """The term `linkwiggle()`, with `count` log slopes under a difference penalty."""

    count: int
    pinned: int  # the index of the log slope that is held at zero, and so has no coefficient
    wiggle: Wiggle

    name = "linkwiggle"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def bind(self, data: Training) -> Block:
        return LinkBlock(self, Roughness.of(self.name, self.count, self.wiggle, data.settings, pinned=self.pinned))


class LinkBlock(PenalisedBlock):
    is_testable = False

    def __init__(self, term: LinkSlopes, roughness: Roughness) -> None:
        self.name, self.basis_size, self._pinned = term.name, term.count + 1, term.pinned
        self.size = self.span = term.count - 1
        roughness.require_size(self.size)
        self.roughness, self.precision, self.parameters = roughness, roughness.precision(), roughness.parameters
        self.basis, self.report = [roughness.rotation], sparse.csr_array(roughness.rotation)

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(j, np.ones((len(table), 1))) for j in range(self.size)]

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        raise ModelValidationError("The link belongs to the family, so a prediction cannot leave it out.")

    def labels(self) -> list[str]:
        return [str(j + 1) for j in range(self.size + 1) if j != self._pinned]

    def coefficient_names(self) -> list[str]:
        return [f"link:omega.{label}" for label in self.labels()]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return []
