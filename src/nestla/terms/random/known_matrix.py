"""Read a known covariance or precision matrix, with the labels of its rows, from the forms in which users have it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from nestla.data.column import Column
from nestla.errors import ArgumentTypeError, ModelValidationError, listing, plural
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.precisions.factorised import cholesky_of

# Two mirrored entries may differ by this share of their diagonal's size. More would forgive a coarser file, and a slip.
_ASYMMETRY = 1e-6
# A pivot below this share of its diagonal entry is zero but for rounding. A lower limit admits more singular matrices.
_LEAST_PIVOT = 1e-10
# An entry of an inverse below this share of its diagonal's size is rounding. Dropping it keeps the inverse sparse.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class LabelledPrecision:
    """A sparse precision `matrix`, whose rows and columns belong to the `labels`.

    `log_det` is its log determinant, and `mean_variance` the mean of its inverse's diagonal.
    """

    labels: pd.Index
    matrix: sparse.csr_array
    log_det: float
    mean_variance: float

    def __post_init__(self) -> None:
        require_shape(self.matrix, len(self.labels), len(self.labels))
        require((self.matrix.diagonal() > 0).all(), "a precision needs a positive diagonal")

    def __repr__(self) -> str:
        return f"<precision of {plural(len(self.labels), 'level')}>"

    def to_frame(self) -> pd.DataFrame:
        """Return the matrix as a dense table."""
        require_memory(len(self.labels) ** 2, f"A dense table of {self!r}")
        return pd.DataFrame(self.matrix.toarray(), self.labels, self.labels)


def from_covariance(given: Any, what: str) -> LabelledPrecision:
    """Return the inverse of a covariance matrix. `what` names that in errors."""
    if isinstance(given, LabelledPrecision):
        raise ModelValidationError(
            f"{what} is a precision, as pedigree() returns. Give it as one, not as a covariance."
        )
    labels, matrix = _labelled(given, what)
    require_memory(5 * len(labels) ** 2, f"{what}, when it is inverted,")
    covariance = matrix.toarray()
    root, failed = lapack.dpotrf(covariance, lower=True)
    if (lost := failed or _first_lost(root.diagonal(), covariance.diagonal())) > 0:
        raise _not_positive_definite(what, labels[lost - 1])
    lower = lapack.dpotri(root, lower=True)[0]
    lower[np.abs(lower) < _NEGLIGIBLE * np.sqrt(np.outer(lower.diagonal(), lower.diagonal()))] = 0
    precision, log_det = sparse.csr_array(lower + np.tril(lower, -1).T), -2 * np.log(root.diagonal()).sum()
    return LabelledPrecision(labels, precision, float(log_det), float(covariance.diagonal().mean()))


def from_precision(given: Any, what: str) -> LabelledPrecision:
    """Return a precision matrix, once it is known to be positive definite. `what` names it in errors."""
    if isinstance(given, LabelledPrecision):
        return given
    labels, matrix = _labelled(given, what)
    try:
        factor = cholesky_of(matrix, what)
    except NotPositiveDefinite:
        raise _not_positive_definite(what) from None
    if lost := _first_lost(factor.pivots, matrix.diagonal()):
        raise _not_positive_definite(what, labels[lost - 1])
    every = np.arange(len(labels))
    variances = factor.inverse_at(every, every)
    return LabelledPrecision(labels, matrix, 2 * float(np.log(factor.pivots).sum()), float(variances.mean()))


def _first_lost(pivots: Floats, diagonal: Floats) -> int:
    """Return the number, from 1, of the first pivot of a Cholesky factor that is only rounding, or else 0."""
    is_lost = pivots**2 < _LEAST_PIVOT * diagonal
    return int(is_lost.argmax()) + 1 if is_lost.any() else 0


def _not_positive_definite(what: str, label: object = None) -> ModelValidationError:
    where = "" if label is None else f", as the row of '{label}' shows"
    return ModelValidationError(
        f"{what} is not positive definite{where}. If it is singular, as a genomic matrix often is, add a little to its "
        "diagonal, such as 1% of that diagonal's mean."
    )


def _labelled(given: Any, what: str) -> tuple[pd.Index, sparse.csr_array]:
    """Return the labels and the symmetric matrix of a labelled table, or of a pair of a matrix and its labels."""
    if not (isinstance(given, pd.DataFrame) or (isinstance(given, tuple) and len(given) == 2)):
        raise ArgumentTypeError(
            f"{what} needs labels that say which row belongs to which level, and a {type(given).__name__} has none. "
            "Give a DataFrame with the labels as its index and columns, or the pair (matrix, labels)."
        )
    values, names = (given, given.index) if isinstance(given, pd.DataFrame) else given
    try:
        if isinstance(values, pd.DataFrame) and all(isinstance(each, pd.SparseDtype) for each in values.dtypes):
            values = values.sparse.to_coo()
        matrix = sparse.csr_array(values if sparse.issparse(values) else np.asarray(values, np.float64), dtype=float)
        column = Column.from_series(what, pd.Series(pd.Index(names)))
    except (TypeError, ValueError):
        raise ModelValidationError(f"{what} must hold only numbers, and have its labels apart from them.") from None
    labels = column.labels()
    if matrix.shape != (len(labels),) * 2 or not len(labels):
        raise ModelValidationError(
            f"{what} needs a row and a column for each of its {len(labels):,} labels, but its shape is {matrix.shape}."
        )
    if (is_bad := column.missing | labels.duplicated()).any():
        raise ModelValidationError(
            f"{what} has labels that are missing or repeated: {listing(pd.Index(names)[is_bad])}."
        )
    if isinstance(given, pd.DataFrame):
        matrix = _in_order(matrix, labels, given.columns, what)
    return labels, _symmetric(matrix, labels, what)


def _in_order(matrix: sparse.csr_array, labels: pd.Index, columns: pd.Index, what: str) -> sparse.csr_array:
    """Return the matrix with its `columns` in the order of the `labels` of its rows."""
    places = Column.from_series(what, pd.Series(columns)).match(labels)
    if (lacking := np.setdiff1d(np.arange(len(labels)), places)).size:
        raise ModelValidationError(
            f"{what} needs the same labels on its rows and columns, but no column is {listing(labels[lacking], 5)}. "
            f"Its columns are {listing(columns, 5)}."
        )
    return sparse.csr_array(matrix[:, np.argsort(places)])


def _symmetric(matrix: sparse.csr_array, labels: pd.Index, what: str) -> sparse.csr_array:
    entries, diagonal = matrix.tocoo(), matrix.diagonal()
    for row in entries.row[~np.isfinite(entries.data)][:1]:
        raise ModelValidationError(f"{what} has a missing or infinite value in the row of '{labels[row]}'.")
    for row in np.flatnonzero(diagonal <= 0)[:1]:
        raise _not_positive_definite(what, labels[row])
    gaps = (matrix - matrix.T).tocoo()
    for at in np.flatnonzero(np.abs(gaps.data) > _ASYMMETRY * np.sqrt(diagonal[gaps.row] * diagonal[gaps.col]))[:1]:
        a, b = gaps.row[at], gaps.col[at]
        raise ModelValidationError(
            f"{what} must be symmetric, but between '{labels[a]}' and '{labels[b]}' it has {matrix[a, b]:g} one way "
            f"and {matrix[b, a]:g} the other."
        )
    return sparse.csr_array((matrix + matrix.T) / 2)
