"""A custom term is made from a user's own design and structure matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from nestla.arguments import check_name
from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError, ModelValidationError
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats, Ints, require, require_shape, require_within
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Constraints
from nestla.parameters.declared import ESTIMATE, Code, Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, Term
from nestla.terms.precisions.base import Scaled
from nestla.terms.precisions.null_space import null_space
from nestla.terms.training import Training

# Rows that use more than this share of the columns are stored dense, which multiplies faster but stores zeros.
_DENSE_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class CustomTerm(Term):
    """The effect Zx, where x is normal with the precision matrix `precision · structure`.

    Any matrix may be dense or sparse. Under integration the default prior is on the typical sd of Zx, which past 128
    coefficients is estimated from random probes with a fixed seed.

    Args:
        name: What summaries and `exclude=` call it.
        columns: The column, or the columns, that it reads.
        design: A function from those columns to the rows of Z. It is called on parts of tables, from any thread, so
            each row must depend only on its own values. If Z is sparse, a new row can have no more entries than some
            training row. It can also be Z itself, with the rows that you will predict. The one column then holds each
            row's place in it, from 0.
        structure: A symmetric, positive semidefinite matrix, or None for the identity. Its null space has a flat prior,
            less any direction that the fixed effects already hold. An eigenvalue under 10⁻¹³ of the largest counts as
            zero.
        precision: A number or a `Hyperparameter`. By default it is estimated, and reported as `sd(name)`.
    """

    name: str
    columns: str | Sequence[str]
    design: Any = field(repr=False)
    structure: Any = field(default=None, repr=False)
    precision: Setting = ESTIMATE

    def __post_init__(self) -> None:
        check_name(self.name, "An effect's name")
        check_setting(self.precision, f"The precision of '{self.name}'")
        columns = tuple(self.columns) if isinstance(self.columns, list | tuple) else (self.columns,)
        for column in columns or (None,):
            check_name(column, f"A column of '{self.name}'")
        object.__setattr__(self, "columns", columns)
        if not callable(self.design):
            object.__setattr__(self, "design", _matrix(self.design, f"The design of '{self.name}'"))
            if len(columns) != 1:
                raise ModelValidationError(f"The design of '{self.name}' is a matrix, so it takes one column of rows.")
        elif not isinstance(self.design, Code):
            object.__setattr__(self, "design", Code(self.design, f"design of '{self.name}'"))
        if self.structure is not None:
            matrix = _matrix(self.structure, f"The structure of '{self.name}'")
            if matrix.shape[0] != matrix.shape[1] or abs(matrix - matrix.T).max() > 1e-8 * abs(matrix).max():
                raise ModelValidationError(f"The structure of '{self.name}' must be square and symmetric.")
            object.__setattr__(self, "structure", (matrix + matrix.T) / 2)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(map(name, self.columns))

    def bind(self, data: Training) -> Block:
        return CustomBlock.learn(self, data)

    def rows_of(self, table: Table) -> sparse.csr_array:
        """Return the rows of Z for a table, with shape (n, columns of Z)."""
        columns = [table[column] for column in self.columns]
        if isinstance(self.design, Code):
            given = self.design(*(np.array(c.labels() if c.is_factor else c.values) for c in columns))
            rows = _matrix(given, f"What the design of '{self.name}' returns")
            if rows.shape[0] != len(table):
                raise ModelValidationError(
                    f"The design of '{self.name}' returned {rows.shape[0]:,} rows for {len(table):,}. "
                    "It is called on parts of the table, and must give a row for each of theirs."
                )
            return rows
        places, count = columns[0].numbers(), self.design.shape[0]
        valid = (places >= 0) & (places < count) & (places == np.rint(places))
        table.require(valid, columns[0], f"'{self.name}' needs row numbers of its design, from 0 to {count - 1:,}")
        return self.design[places.astype(np.int64)]


class CustomBlock(Block):
    """The block of a custom term.

    Its coefficients are a field that is constrained to be orthogonal to the null space of the structure, and then one
    flat coefficient for each direction of that null space.
    """

    role = "random"

    def __init__(
        self, term: CustomTerm, basis: Floats, pins: Ints, log_det: float, free: Floats, width: int, variance: Parameter
    ) -> None:
        """Take the parts of the structure's `NullSpace`, and the `free` directions in it, in the shape of its `basis`.

        No row of the design has more than `width` entries.
        """
        self.name, self._term, self.parameters = term.name, term, (variance,)
        self.null_basis, self.pins, self.free, self.width = basis, pins, free, width
        self._count, nullity = basis.shape
        require_shape(free, self._count, nullity)
        require_shape(pins, nullity)
        require_within(self._count, pins, width - 1)
        require(isinstance(term.design, Code) or term.design.shape[1] == self._count, "its design has other columns")
        self.size, self.flat = self._count + nullity, self._count + np.arange(nullity)
        self.precision = Scaled(_structure(term, self._count), self._count - nullity, log_det)
        # With one entry in each row and a diagonal structure, it is an ordinary random effect.
        self.is_indicator = width == 1 <= _DENSE_SHARE * self._count
        self.group_size = int(self.is_indicator and self.precision.rows.size == self.size)
        if nullity:
            self.constraints = Constraints(np.pad(basis.T, ((0, 0), (0, nullity))), pins)
            self.report = sparse.hstack([sparse.eye_array(self._count), sparse.csr_array(free)], format="csr")

    @classmethod
    def learn(cls, term: CustomTerm, data: Training) -> Self:
        rows = data.observed
        structure = _structure(term, term.rows_of(rows.sample(1 + len(rows) // 1000)).shape[1])
        try:
            if structure.diagonal().max() <= 0:
                raise NotPositiveDefinite
            null = null_space(structure)
        except NotPositiveDefinite:
            raise CompilationError(
                f"The structure of '{term.name}' must be positive semidefinite, and not all zero."
            ) from None
        squares, total_variance, widest, triangle = rows.gather(partial(_survey, term, null.root, null.basis), _joined)
        variance = data.variance(term.precision, term.name, 0.25 / (total_variance / len(rows) or 1))
        width = max(1, widest, int(np.diff(term.design.indptr).max()) if sparse.issparse(term.design) else 0)
        free = _free_directions(term, triangle, null.basis, squares, len(rows)) if null.pins.size else null.basis
        return cls(term, null.basis, null.pins, null.log_det, free, width, variance)

    def encode(self, table: Table) -> list[Strip]:
        rows = _rows_of(self._term, self._count, table)
        free = [Strip(self._count, rows @ self.free)] if self.free.size else []
        if self.width > _DENSE_SHARE * self._count:
            return [Strip(0, rows.toarray()), *free]
        lengths = np.diff(rows.indptr)
        if (is_long := lengths > self.width).any():
            raise DataContractError(
                f"Row {table.positions[is_long][0]} has {lengths[is_long][0]} entries in the design of "
                f"'{self.name}', and no training row had more than {self.width}. Give the design as a matrix."
            )
        # A short row is padded with zeros in a column that it already has, which adds nothing to the pattern.
        columns, values = np.append(rows.indices, 0).astype(np.int64), np.append(rows.data, 0.0)
        places = (rows.indptr[:-1] + k * (k < lengths) for k in range(self.width))
        return [Strip(columns[at], (values[at] * (k < lengths))[:, None]) for k, at in enumerate(places)] + free

    def label_design(self, design: Floats) -> Floats:
        return design[:, : self._count]

    def labels(self) -> list[str]:
        return list(map(str, range(self._count)))


class _Survey(NamedTuple):
    """Summaries of the design of some rows, which can be merged across parts of a table."""

    squares: float  # the sum of the squared entries
    total_variance: float  # the sum of the rows' variances at unit precision
    widest: int  # the most entries in a row
    triangle: Floats  # the R of a QR factorisation of the null space's columns and a constant


def _structure(term: CustomTerm, count: int) -> sparse.csr_array:
    """Return the term's structure, for a design of `count` columns."""
    structure = sparse.eye_array(count, format="csr") if term.structure is None else term.structure
    if structure.shape[0] != count:
        raise CompilationError(
            f"The design of '{term.name}' has {count:,} columns, but its structure {structure.shape[0]:,}."
        )
    return structure


def _survey(term: CustomTerm, root: Floats, basis: Floats, part: Table) -> _Survey:
    """Summarise the design of some rows, given the `root` and `basis` of the structure's `NullSpace`."""
    chunks = [_rows_of(term, len(basis), chunk) for chunk in part.chunks()]
    design = sparse.vstack(chunks, format="csr")
    total_variance = sum(np.square(rows @ root).sum() for rows in chunks)
    triangle = np.linalg.qr(np.column_stack([design @ basis, np.ones(len(part))])).R
    return _Survey(design.data @ design.data, total_variance, int(np.diff(design.indptr).max()), triangle)


def _free_directions(term: CustomTerm, triangle: Floats, basis: Floats, squares: float, rows: int) -> Floats:
    """Return a basis (columns of Z, nullity) of the null space whose design columns have a mean square of 1.

    The first direction is the nearest to a constant, so that it is the one dropped if the model has an intercept.
    """
    columns = triangle[:, :-1]
    nearest, _, _, singular = np.linalg.lstsq(columns, triangle[:, -1])
    if singular.size < basis.shape[1] or singular[-1] <= 1e-8 * (squares / len(basis)) ** 0.5:
        raise CompilationError(
            f"Neither the rows nor the structure of '{term.name}' say anything of some of its coefficients. "
            "Drop those, or add a little to the structure's diagonal."
        )
    rotation = np.linalg.qr(np.column_stack([nearest, np.eye(nearest.size)]))[0]
    return np.asarray(basis @ rotation / np.sqrt(np.square(columns @ rotation).sum(axis=0) / rows))


def _rows_of(term: CustomTerm, count: int, table: Table) -> sparse.csr_array:
    rows = term.rows_of(table) if len(table) else sparse.csr_array((0, count))
    if rows.shape[1] != count:
        raise ModelValidationError(
            f"The design of '{term.name}' returned {rows.shape[1]:,} columns here, and {count:,} in the fit."
        )
    return rows


def _joined(a: _Survey, b: _Survey) -> _Survey:
    triangle = np.linalg.qr(np.vstack([a.triangle, b.triangle])).R
    return _Survey(a.squares + b.squares, a.total_variance + b.total_variance, max(a.widest, b.widest), triangle)


def _matrix(given: Any, what: str) -> sparse.csr_array:
    try:
        matrix = sparse.csr_array(given if sparse.issparse(given) else np.asarray(given), dtype=np.float64, copy=True)
    except (TypeError, ValueError):
        matrix = None
    if matrix is None or matrix.ndim != 2 or 0 in matrix.shape or not np.isfinite(matrix.data).all():
        raise ModelValidationError(f"{what} must be a dense or sparse matrix of finite numbers.")
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
