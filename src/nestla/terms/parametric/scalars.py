"""Some scalar parameters of a family are estimated as coefficients, through these terms."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.formula.tree import Node
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.parametric.fixed import Fixed
from nestla.terms.precisions.base import Constant
from nestla.terms.training import Training

# The prior sd of a scalar. It is far vaguer than that of other coefficients, at some cost in conditioning, because a
# scalar must offset covariates whose origin is far from their values.
_VAGUEST_SD = 1e12


@dataclass(frozen=True)
class Scalar(Term):
    """A single coefficient that is the whole of a predictor."""

    name: str
    prior_sd: float = _VAGUEST_SD
    unit: float = 1.0

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def bind(self, data: Training) -> Block:
        return ScalarBlock(self, data.center)


class ScalarBlock(Block):
    role, size = "fixed", 1

    def __init__(self, term: Scalar, center: float) -> None:
        one = sparse.eye_array(1, format="csr")
        self.name, self.center, self.report = term.name, center, one * term.unit
        self._is_flat = term.prior_sd == _VAGUEST_SD
        self.precision = Constant(one / term.prior_sd**2, -2 * np.log(term.prior_sd))

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(0, np.ones((len(table), 1)))]

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        raise ModelValidationError(f"'{self.name}' belongs to the family, so a prediction cannot leave it out.")

    def flat_names(self) -> list[str]:
        return [self.name] * self._is_flat

    def labels(self) -> list[str]:
        return [self.name]

    def coefficient_names(self) -> list[str]:
        return self.labels()


def intercept_of(auxiliary: str) -> Term:
    """Return the intercept-only term for the predictor of an auxiliary parameter."""
    return Fixed("1", prefix=f"{auxiliary}:")
