"""An unstructured covariance, `us`, has a variance for each visit and a correlation for each pair of visits.

This is the mixed model for repeated measures (Mallinckrodt et al. 2008). Sigma is the sd at the first visit. The other
parameters are the later visits' sds as multiples of it, and then the partial correlations of `vine_root`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.families.base import AuxiliaryParameter
from nestla.formula.expressions import evaluate
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.memory import require_memory
from nestla.parameters.matrix import reported_entries, vine_root, vine_row_changes
from nestla.parameters.scales import CORRELATION, STANDARD_DEVIATION
from nestla.terms.residuals.base import CorrelatedRows, Correlation, Entries, Panel, require_repeats
from nestla.terms.training import Training
from nestla.terms.variables import Factor

# The number of hyperparameters grows as the square of the visits, and the cost of a fit as about its cube.
MOST_VISITS = 24


@dataclass(frozen=True, eq=False)
class Unstructured(Correlation):
    """The visits are the levels of a factor."""

    factor: Factor

    has_variances = True

    @classmethod
    def learn(cls, panel: Panel, data: Training) -> Self:
        assert isinstance(data.observed, Table)
        found = cls(panel, Factor.learn(panel.visit, data))
        if (count := len(found.levels)) > MOST_VISITS:
            raise ModelValidationError(
                f"{panel.name} would estimate a covariance for every pair of the {count:,} values of "
                f"'{panel.visit.text}', and can have {MOST_VISITS} at most. Use scheduled visits, or ar1() or exp()."
            )
        rows = require_repeats(panel, found.arranged(data.observed))
        seen = sparse.csr_array((np.ones(rows.order.size), (rows.subjects, rows.visits.astype(np.int64))))
        for a, b in np.argwhere((seen.T @ seen).toarray() == 0)[:1]:
            data.settings.warnings.append(
                f"No '{panel.subject_name}' has both of the visits {listing(found.levels[[a, b]])}, so the data say "
                f"nothing of their correlation in {panel.name}. The other estimates do not depend on it."
            )
        for later in found.parameters[2 * (count - 1) :]:
            if data.settings.mentions(later.name):
                raise ModelValidationError(
                    f"'{later.name}' can have no prior: only correlations with the first visit can."
                )
        return found

    @cached_property
    def parameters(self) -> list[AuxiliaryParameter]:
        visits = [f"{self.panel.visit.text}={level}" for level in self.factor.labels()]
        return [
            AuxiliaryParameter(name, scale, at_zero, keyword=None)
            for names, scale, at_zero in (
                ([f"sd_ratio({visit})" for visit in visits[1:]], STANDARD_DEVIATION, "that visit has no noise"),
                ([f"cor({a},{b})" for a, b in combinations(visits, 2)], CORRELATION, "the covariance is singular"),
            )
            for name in names
        ]

    @property
    def initial(self) -> list[float]:
        return [float(parameter.scale == STANDARD_DEVIATION) for parameter in self.parameters]

    @property
    def levels(self) -> pd.Index:
        return self.factor.levels

    def notes(self) -> list[str]:
        return [
            f"Sigma is the residual sd at {self.panel.visit.text}={self.levels[0]}, and each sd_ratio is a multiple of "
            "it. residual_covariance() gives the whole matrix."
        ]

    def visits(self, table: Table) -> Floats:
        visits = self.factor.match(table)
        advice = f"It has a variance only for {listing(self.levels)}."
        need = f"{self.panel.name} needs visits that the fit saw"
        table.require(visits >= 0, evaluate(self.factor.expression, table), need, advice, DataContractError)
        return visits * 1.0

    def root(self, theta: Floats) -> Floats:
        """Return the Cholesky factor (..., k, k) of the covariance of all k visits, for a θ of shape (..., a)."""
        return vine_root(np.insert(theta, 0, 0.0, axis=-1), len(self.levels))

    def between(self, theta: Floats, first: Floats, second: Floats) -> Floats:
        root = self.root(theta)
        return np.asarray((root @ root.T)[first.astype(np.int64), second.astype(np.int64)])

    def rows_of(self, table: Table) -> CorrelatedRows:
        return UnstructuredRows(self, table)

    def sd_ratio(self, visits: Value, values: Sequence[Value]) -> Value:
        return sum((values[k - 1] * (visits == k) for k in range(1, len(self.levels))), 1.0 * (visits == 0))

    def reported_thetas(self, thetas: Floats) -> Floats:
        return reported_entries(self.root(thetas))[:, 1:]


class UnstructuredRows(CorrelatedRows):
    """A class is a pair of visits, among the subjects who have one pattern of visits."""

    def __init__(self, structure: Unstructured, table: Table) -> None:
        super().__init__(structure, found := structure.arranged(table))
        self._structure, count = structure, len(structure.levels)
        rows = np.full((found.subjects.max() + 1, count), -1)
        rows[found.subjects, found.visits.astype(np.int64)] = np.arange(self.size)
        pattern_of, patterns = pd.factorize((rows >= 0) @ (1 << np.arange(count)))
        is_seen = (patterns[:, None] >> np.arange(count)) % 2 == 1
        self._is_paired = is_seen[:, :, None] & is_seen[:, None]
        is_class = np.tril(self._is_paired)
        self._places = is_class.nonzero()  # each class's pattern, later visit and earlier visit
        require_memory(8 * len(structure.parameters) * self._places[0].size, f"The patterns of {structure.panel.name}")
        subject, later, earlier = is_class[pattern_of].nonzero()
        self.pairs = rows[subject, later], rows[subject, earlier]
        self.classes = (is_class.cumsum() - 1).reshape(is_class.shape)[pattern_of[subject], later, earlier]

    def entries(self, theta: Floats) -> Entries:
        root, (pattern, a, b) = self._structure.root(theta), self._places
        whitening = self._inverse_roots(root)
        precisions = whitening.mT @ whitening * self._is_paired
        # A parameter changes one row of the root, so the covariance changes by euᵀ + ueᵀ for a unit vector e.
        changed, changes = (each[1:] for each in vine_row_changes(np.insert(theta, 0, 0.0), root))
        u = changes @ root.T
        solved_e, solved_u = precisions[:, :, changed], precisions @ u.T
        subjects = np.zeros(len(precisions))
        subjects[pattern[a == b]] = self.counts[a == b]
        return Entries(
            precisions[pattern, a, b],
            -(solved_e[pattern, a] * solved_u[pattern, b] + solved_u[pattern, a] * solved_e[pattern, b]).T,
            (root @ root.T)[a, b],
            (changed[:, None] == a) * u[:, b] + (changed[:, None] == b) * u[:, a],
            2 * float(subjects @ np.log(whitening.diagonal(axis1=1, axis2=2)).sum(axis=1)),
        )

    def whitening(self, theta: Floats) -> sparse.csr_array:
        """Return the matrix that gives each row's standardised innovation over its subject's earlier visits."""
        return sparse.csr_array(
            (self._inverse_roots(self._structure.root(theta))[self._places][self.classes], self.pairs)
        )

    def multiply(self, theta: Floats, vectors: Floats) -> Floats:
        return np.asarray(self.symmetric(self._structure.between(theta, *self._places[1:])) @ vectors)

    def _inverse_roots(self, root: Floats) -> Floats:
        """Return the inverse Cholesky factor (patterns, k, k) of each pattern's covariance, padded by the identity.

        The factors come from QR decompositions of the whole root, which do not fail however singular that is.
        """
        is_seen = self._is_paired.diagonal(axis1=1, axis2=2)[:, None]
        upper: Any = np.linalg.qr(np.concatenate([root.T * is_seen, np.eye(len(root)) * ~is_seen], axis=1), mode="r")
        return np.linalg.inv(upper * np.sign(upper.diagonal(axis1=1, axis2=2))[:, :, None]).mT
