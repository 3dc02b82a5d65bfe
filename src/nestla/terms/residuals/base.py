"""The covariance R of standardised residuals, which is block diagonal with a block for each subject.

Its inverse is written AᵀFA. A is a fixed sparse matrix, and usually the identity. Each entry of the sparse F joins a
*pair* of rows of A, and the pairs fall into a few *classes* that share their entry at every θ. So sums over the rows
can be taken once for each class, and subjects with the same visits share all the work of a step in θ.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import DataContractError, plural
from nestla.families.base import AuxiliaryParameter
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Value
from nestla.parameters.parameter import Settings
from nestla.terms.random.grouping import Grouping
from nestla.terms.training import Training

RHO = "rho(residual)"
# The search starts at this correlation between neighbouring rows. At zero, a correlation that decays has no gradient.
TYPICAL_CORRELATION = 0.3


class Panel(NamedTuple):
    """The expressions in `correlation="ar1(visit|subject)"`. With no `subject`, the table is one series."""

    function: str
    visit: Node
    subject: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.visit, *self.subject

    @property
    def subject_name(self) -> str:
        return ":".join(node.text for node in self.subject)

    @property
    def name(self) -> str:
        return f"{self.function}({self.visit.text}{'|' * bool(self.subject)}{self.subject_name})"

    def subjects(self, table: Table, among: Table | None = None) -> Ints:
        """Return each row's subject (n,), numbered `among` those of a table, or else of its own. Any other is -1."""
        if not self.subject:
            return np.zeros(len(table), np.int64)
        known = table if among is None else among
        return Grouping.learn(self.subject, Training(known, known, None, Settings({}))).match(table)

    def arranged(self, table: Table, visits: Floats) -> "Arrangement":
        """Sort the rows of a table by subject and by their `visits` (n,), and refuse a visit that is repeated."""
        subjects = self.subjects(table)
        is_sorted = (np.where(np.diff(subjects), np.diff(subjects), np.diff(visits)) >= 0).all()
        order = np.arange(len(table)) if is_sorted else np.lexsort((visits, subjects))
        found = Arrangement(subjects, visits, order, np.flatnonzero(np.diff(subjects[order]) == 0) + 1)
        if (repeats := found.followers[found.gaps == 0]).size:
            rows = table.take(order[[repeats[0] - 1, repeats[0]]])
            values = " and ".join(f"{node.text} = {evaluate(node, rows).labels()[0]}" for node in self.inputs)
            within = f" within each '{self.subject_name}'" if self.subject else ""
            advice = "Name all the columns that tell series apart" if self.subject else "Name the series after a bar"
            raise DataContractError(
                f"{self.name} needs one row for each '{self.visit.text}'{within}, but {plural(repeats.size, 'row')} "
                f"repeat{'s' * (repeats.size == 1)} another (first: rows {rows.positions[0]} and {rows.positions[1]} "
                f"both have {values}). {advice}, as in {self.function}({self.visit.text}|"
                f"{self.subject_name + ':eye' if self.subject else 'id'}), or keep one row of each."
            )
        return found


class Arrangement(NamedTuple):
    """The n rows of a table, in the order of their subjects and visits."""

    subjects: Ints  # (n,), numbered from 0
    visits: Floats  # (n,)
    order: Ints  # (n,)
    followers: Ints  # the places in `order` of the rows that are not their subject's first

    @property
    def gaps(self) -> Floats:
        """Return the time since the subject's previous visit, for each of the `followers`."""
        return np.diff(self.visits[self.order])[self.followers - 1]


@dataclass(frozen=True, eq=False)
class Correlation(ABC):
    """A structure for the residuals of one subject, with what it learned of the visits. It holds no rows.

    Its `theta` (a,) are its own parameters, and it gives covariances as multiples of the square of sigma.
    """

    panel: Panel

    needs_subject: ClassVar[bool] = True
    is_markov: ClassVar[bool] = False  # whether a row depends on its subject's others only through its two neighbours
    has_variances: ClassVar[bool] = False  # whether it gives each visit a variance of its own

    @classmethod
    @abstractmethod
    def learn(cls, panel: Panel, data: Training) -> Self:
        """Return the structure for the training rows, which are in memory."""

    @property
    @abstractmethod
    def parameters(self) -> Sequence[AuxiliaryParameter]: ...

    @property
    @abstractmethod
    def initial(self) -> Sequence[float]:
        """Return a starting value for each parameter, on its own scale."""

    @property
    @abstractmethod
    def levels(self) -> pd.Index:
        """Return the distinct visits of the training rows, in order."""

    @abstractmethod
    def visits(self, table: Table) -> Floats:
        """Return each row's visit (n,), as a time or as the number of a level."""

    @abstractmethod
    def between(self, theta: Floats, first: Floats, second: Floats) -> Floats:
        """Return the covariance of one subject's residuals at two arrays of `visits`, which broadcast."""

    @abstractmethod
    def rows_of(self, table: Table) -> "CorrelatedRows":
        """Return the structure bound to the rows of a table."""

    def notes(self) -> list[str]:
        """Return the summary's remarks on what the parameters mean."""
        return []

    def sd_ratio(self, visits: Value, values: Sequence[Value]) -> Value:
        """Return the sd at some `visits` over sigma, given the `values` of the parameters on their own scales."""
        return 1.0

    def reported_thetas(self, thetas: Floats) -> Floats:
        """Return, for each row of `thetas` (k, a), the working values of the parameters that users read."""
        return thetas

    def arranged(self, table: Table) -> Arrangement:
        return self.panel.arranged(table, self.visits(table))


class WithCorrelation:
    """The base class of a family whose residuals can have a `correlation`."""

    correlation: Correlation | None


def require_repeats(panel: Panel, found: Arrangement) -> Arrangement:
    """Return the arrangement of the training rows, unless no subject has two of them."""
    if not found.followers.size:
        whose = f"some '{panel.subject_name}' with " if panel.subject else ""
        raise DataContractError(f"{panel.name} needs {whose}two or more rows to estimate a correlation from.")
    return found


class Entries(NamedTuple):
    """What each of c classes has at one θ, with the derivatives in a parameters."""

    precision: Floats  # (c,), the entry of F
    precision_derivatives: Floats  # (a, c)
    covariance: Floats  # (c,), the entry of ARAᵀ
    covariance_derivatives: Floats  # (a, c)
    log_det: float  # of R⁻¹


class CorrelatedRows(ABC):
    """A correlation structure bound to n rows. `pairs` lists each entry in one triangle of F once."""

    pairs: tuple[Ints, Ints]
    classes: Ints  # of the pairs, numbered from 0 with none left out
    combination: sparse.csr_array | None = None  # A, if it is not the identity
    _latest: "tuple[list[float], ResidualCovariance] | None" = None

    def __init__(self, structure: Correlation, arrangement: Arrangement) -> None:
        self.arrangement, self.size, self._count = arrangement, arrangement.order.size, len(structure.parameters)

    @abstractmethod
    def entries(self, theta: Floats) -> Entries:
        """Return the classes' entries at the structure's own parameters (a,)."""

    @abstractmethod
    def whitening(self, theta: Floats) -> sparse.csr_array:
        """Return a B, with n rows, for which BA turns the residuals into independent ones of variance 1."""

    @abstractmethod
    def multiply(self, theta: Floats, vectors: Floats) -> Floats:
        """Return R times a matrix (n, k)."""

    def at(self, theta: Floats) -> "ResidualCovariance":
        """Return the covariance at θ (a,), the response's hyperparameters. They begin with log σ² if that is one.

        The last is kept, since many x are tried at each θ.
        """
        if not (latest := self._latest) or latest[0] != theta.tolist():
            log_variance, own = np.split(theta.copy(), [-self._count])
            latest = self._latest = theta.tolist(), ResidualCovariance(self, log_variance, own)
        return latest[1]

    def combined(self, matrix: Any) -> Any:
        """Return A times a vector, or a dense or sparse matrix."""
        return matrix if self.combination is None else self.combination @ matrix

    def spread(self, matrix: Any) -> Any:
        """Return Aᵀ times a vector, or a dense or sparse matrix."""
        return matrix if self.combination is None else self._transposed @ matrix

    def links(self, entries: sparse.csr_array) -> tuple[Ints, Ints]:
        combined = self.combined(entries)
        linked = (combined.T @ (self.symmetric(np.ones(self.counts.size)) @ combined)).tocoo()
        return linked.row.astype(np.int64), linked.col.astype(np.int64)

    @cached_property
    def shares(self) -> Floats:
        """Return ½ for each pair of a row with itself, and 1 for any other, which F holds twice."""
        return np.where(self.pairs[0] == self.pairs[1], 0.5, 1.0)

    @cached_property
    def counts(self) -> Floats:
        """Return how many entries of F each class has."""
        return 2.0 * np.bincount(self.classes, self.shares)

    def symmetric(self, values: Floats) -> sparse.csr_array:
        """Return the matrix on the pattern of F that has these `values` (c,) for the classes."""
        template = self._template
        return sparse.csr_array((values[template.data], template.indices, template.indptr), template.shape)

    def class_products(self, vector: Floats) -> sparse.csr_array:
        """Return the matrix whose product with the classes' entries (c,) is F times a combined `vector`."""
        template = self._template
        return sparse.csr_array(
            (vector[template.indices], template.data, template.indptr), (vector.size, self.counts.size)
        )

    @cached_property
    def _template(self) -> sparse.csr_array:
        """Return the matrix that holds each entry's class in its place in F."""
        (first, second), is_twice = self.pairs, self.shares == 1
        places = np.append(first, second[is_twice]), np.append(second, first[is_twice])
        return sparse.csr_array((np.append(self.classes, self.classes[is_twice]), places))

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        assert self.combination is not None
        return sparse.csr_array(self.combination.T)


class ResidualCovariance:
    """R at one θ, times any constant variance. Derivatives are in all a hyperparameters of the response."""

    def __init__(self, rows: CorrelatedRows, log_variance: Floats, own: Floats) -> None:
        """Take a `log_variance` of shape (1,), or of shape (0,) if the residuals are already divided by sigma."""
        self.rows, self._own, self._has_variance = rows, own, log_variance.size
        self._variance = float(np.exp(log_variance.sum()))

    @cached_property
    def entries(self) -> Entries:
        found, variance, count = self.rows.entries(self._own), self._variance, self._has_variance
        return Entries(
            found.precision / variance,
            np.vstack([-found.precision] * count + [found.precision_derivatives]) / variance,
            found.covariance * variance,
            np.vstack([found.covariance] * count + [found.covariance_derivatives]) * variance,
            found.log_det - self.rows.size * np.log(variance),
        )

    @property
    def log_det_gradient(self) -> Floats:
        """Return the gradient (a,) of log|R⁻¹|."""
        return -self.entries.covariance_derivatives @ (self.rows.counts * self.entries.precision)

    @property
    def fisher_information(self) -> Floats:
        """Return the information (a, a) that the residuals would give if they were observed."""
        return -0.5 * self.entries.precision_derivatives * self.rows.counts @ self.entries.covariance_derivatives.T

    @property
    def conditional_sds(self) -> Floats:
        """Return the sd (n,) of each residual given all the others. A holds only ones, and joins no pair of F."""
        return np.asarray(self.rows.spread(self._precision.diagonal()) ** -0.5)

    def solve(self, matrix: Any) -> Any:
        """Return R⁻¹ times a vector (n,), or a dense or sparse matrix (n, k)."""
        return self.rows.spread(self._precision @ self.rows.combined(matrix))

    def precision_change(self, direction: Floats, matrix: Floats) -> Floats:
        """Return the derivative of R⁻¹ along a `direction` (a,), times a matrix (n, k)."""
        change = self.rows.symmetric(direction @ self.entries.precision_derivatives)
        return np.asarray(self.rows.spread(change @ self.rows.combined(matrix)))

    def precision_changes(self, vector: Floats) -> Floats:
        """Return the derivatives (n, a) of R⁻¹ times a vector (n,)."""
        products = self.rows.class_products(self.rows.combined(vector))
        return np.asarray(self.rows.spread(products @ self.entries.precision_derivatives.T))

    def multiply(self, vectors: Floats) -> Floats:
        """Return R times a matrix (n, k)."""
        return self._variance * self.rows.multiply(self._own, vectors)

    def whiten(self, matrix: Any) -> Any:
        """Return W times a vector (n,), or a dense or sparse matrix (n, k), where WRWᵀ = I."""
        return self._whitening @ self.rows.combined(matrix)

    def multiply_root(self, vectors: Floats) -> Floats:
        """Return W⁻¹ times a matrix (n, k), which gives standard normal columns the covariance R."""
        return self.multiply(self.rows.spread(self._whitening.T @ vectors))

    @cached_property
    def _precision(self) -> sparse.csr_array:
        return self.rows.symmetric(self.entries.precision)

    @cached_property
    def _whitening(self) -> sparse.csr_array:
        return self.rows.whitening(self._own) / np.sqrt(self._variance)
