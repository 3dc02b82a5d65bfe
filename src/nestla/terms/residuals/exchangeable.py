"""Compound symmetry, `cs`, gives all pairs of a subject's residuals one correlation, which may be negative.

The inverse of a subject's block is a multiple of the identity plus one of 11ᵀ. So A appends each subject's sum to the
rows, F is diagonal, and the cost does not grow with the square of a subject's size.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.families.base import AuxiliaryParameter
from nestla.formula.expressions import evaluate
from nestla.numerics.arrays import Floats
from nestla.parameters.scales import Interval
from nestla.terms.residuals.base import (
    RHO,
    TYPICAL_CORRELATION,
    CorrelatedRows,
    Correlation,
    Entries,
    Panel,
    require_repeats,
)
from nestla.terms.training import Training
from nestla.terms.variables import Factor


@dataclass(frozen=True, eq=False)
class Exchangeable(Correlation):
    """The visits only label a subject's rows."""

    factor: Factor
    most_rows: int  # of any subject in the fit, which bounds a negative correlation

    @classmethod
    def learn(cls, panel: Panel, data: Training) -> Self:
        assert isinstance(data.observed, Table)
        factor = Factor.learn(panel.visit, data)
        found = require_repeats(panel, panel.arranged(data.observed, factor.match(data.observed) * 1.0))
        return cls(panel, factor, int(np.bincount(found.subjects).max()))

    @property
    def scale(self) -> Interval:
        return Interval(-1 / (self.most_rows - 1), 1)

    @property
    def parameters(self) -> list[AuxiliaryParameter]:
        return [AuxiliaryParameter(RHO, self.scale, "a subject's residuals add up to zero", keyword=None)]

    @property
    def initial(self) -> list[float]:
        return [TYPICAL_CORRELATION]

    @property
    def levels(self) -> pd.Index:
        return self.factor.levels

    def visits(self, table: Table) -> Floats:
        """Number a new level by a hash of its text, so that it has one number in every table."""
        visits = self.factor.match(table) * 1.0
        new = evaluate(self.factor.expression, table).take(visits < 0).labels()
        visits[visits < 0] = -1.0 - (pd.util.hash_array(new.astype(str).to_numpy(object)) >> 12)
        return visits

    def between(self, theta: Floats, first: Floats, second: Floats) -> Floats:
        return np.where(first == second, 1.0, self.scale.natural(theta[0]))

    def rows_of(self, table: Table) -> CorrelatedRows:
        return ExchangeableRows(self, table)


class ExchangeableRows(CorrelatedRows):
    """The rows form one class, and the sums a class for each size of subject."""

    def __init__(self, structure: Exchangeable, table: Table) -> None:
        super().__init__(structure, found := structure.arranged(table))
        self._structure = structure
        self._sizes, self._size_of = np.unique(np.bincount(found.subjects), return_inverse=True)
        self._sums = sparse.csr_array((np.ones(self.size), (found.subjects, np.arange(self.size))))
        self.combination = sparse.vstack([sparse.eye_array(self.size), self._sums], "csr")
        self.pairs = (np.arange(self.size + self._size_of.size),) * 2
        self.classes = np.append(np.zeros(self.size, np.int64), 1 + self._size_of)

    def entries(self, theta: Floats) -> Entries:
        (rho, within, of_mean), sizes, scale = self._eigenvalues(theta), self._sizes, self._structure.scale
        change = (rho - scale.low) * within / (1 - scale.low)
        return Entries(
            np.append(1 / within, -rho / (within * of_mean)),
            change * np.append(within**-2, -((sizes - 1) / of_mean**2 + within**-2) / sizes)[None],
            np.append(1, sizes * of_mean),
            change * np.append(0, sizes * (sizes - 1))[None],
            -float(self.counts[1:] @ ((sizes - 1) * np.log(within) + np.log(of_mean))),
        )

    def whitening(self, theta: Floats) -> sparse.csr_array:
        """Return the symmetric root of R⁻¹, which scales the deviations from a subject's mean and that mean apart."""
        _, within, of_mean = self._eigenvalues(theta)
        of_sums = sparse.diags_array(((of_mean**-0.5 - within**-0.5) / self._sizes)[self._size_of])
        return sparse.hstack([within**-0.5 * sparse.eye_array(self.size), self._sums.T @ of_sums], "csr")

    def multiply(self, theta: Floats, vectors: Floats) -> Floats:
        rho, within, _ = self._eigenvalues(theta)
        return np.asarray(within * vectors + rho * (self._sums @ vectors)[self.arrangement.subjects])

    def _eigenvalues(self, theta: Floats) -> tuple[float, float, Floats]:
        """Return rho, the eigenvalue of contrasts within a subject, and that of the mean for each size of subject."""
        rho = float(self._structure.scale.natural(theta[0]))
        if (of_mean := 1 + (self._sizes - 1) * rho).min() <= 0:
            panel = self._structure.panel
            raise DataContractError(
                f"{panel.name} has a correlation of {rho:.3g}, which {self._sizes[-1]:,} rows of one "
                f"'{panel.subject_name}' cannot all have with each other."
            )
        return rho, 1 - rho, of_mean
