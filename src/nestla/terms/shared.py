"""Scalars of a family that are estimated as coefficients, and the fixed effects whose intercept they replace."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.arrays import Floats, Ints, Mask
from nestla.data.table import Table
from nestla.design.strips import Strip
from nestla.errors import ModelValidationError
from nestla.linalg.solver import Constraints
from nestla.syntax.tree import Node
from nestla.terms.base import Block, Term
from nestla.terms.coding import Coding
from nestla.terms.fixed import Fixed, FixedBlock
from nestla.terms.precision import Constant
from nestla.terms.training import Training

# Far vaguer than other coefficients, since it must make up for covariates whose origin is far from their values.
_SHARED_PRECISION = 1e-24


@dataclass(frozen=True)
class Shared(Term):
    """One coefficient, which is the whole of a predictor."""

    name: str

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def bind(self, data: Training) -> Block:
        return SharedBlock(self.name, data.center)


class SharedBlock(Block):
    role, size = "fixed", 1

    def __init__(self, name: str, center: float) -> None:
        self.name, self.center, self.report = name, center, sparse.eye_array(1, format="csr")
        self.precision = Constant(self.report * _SHARED_PRECISION, np.log(_SHARED_PRECISION))

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(0, np.ones((len(table), 1)))]

    def project_without(self, table: Table, pieces: Collection[str]) -> list[Strip]:
        raise ModelValidationError(f"'{self.name}' belongs to the family, so a prediction cannot leave it out.")

    def labels(self) -> list[str]:
        return [self.name]

    def coefficient_names(self) -> list[str]:
        return self.labels()


def without_intercept(term: Term) -> Term:
    if not isinstance(term, Fixed):
        return term
    return Slopes(((), *filter(None, term.products)), term.prior_precision, prefix=term.prefix)


@dataclass(frozen=True)
class Slopes(Fixed):
    """Fixed effects that are coded, and checked for aliasing, beside an intercept, which is then held at zero."""

    def bind(self, data: Training) -> Block | None:
        coding = Coding(self.products, data)
        return SlopesBlock(FixedBlock(self, coding, data)) if coding.size > 1 else None


class SlopesBlock(Block):
    role = "fixed"

    def __init__(self, whole: FixedBlock) -> None:
        """The first coefficient of the `whole` is its intercept."""
        self._whole, self.name, self.size, self.notes = whole, whole.name, whole.size, whole.notes
        self.precision, self.closed_factors = whole.precision, whole.closed_factors
        self.flat, self.report = whole.flat[whole.flat > 0], whole.report[1:]
        intercept = whole.report[:1].toarray()
        self.constraints = Constraints(intercept, np.zeros(1, dtype=np.int64))
        self.center = np.array(whole.center)
        self.center[0] -= intercept[0] @ self.center

    @property
    def parametric(self) -> Ints:
        return self._whole.parametric

    def encode(self, table: Table) -> list[Strip]:
        return self._whole.encode(table)

    def project_without(self, table: Table, pieces: Collection[str]) -> list[Strip]:
        return self._whole.project_without(table, pieces)

    def label_design(self, design: Floats) -> Floats:
        return self._whole.label_design(design)[:, 1:]

    def labels(self) -> list[str]:
        return self._whole.labels()[1:]

    def coefficient_names(self) -> list[str]:
        return self._whole.coefficient_names()[1:]

    def unsupported_levels(self, table: Table, lost: Mask) -> list[str]:
        return self._whole.unsupported_levels(table, lost)
