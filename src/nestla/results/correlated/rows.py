"""This module linearises the residuals of any rows, and gives the variances of combinations of several rows."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.likelihoods.correlated import predicted_sigma
from nestla.errors import ModelValidationError
from nestla.families.base import Observations
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats
from nestla.numerics.design.pairs import PairProducts
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.results.prediction.predictors import unestimable
from nestla.terms.residuals.base import Correlation, WithCorrelation


def correlation_of(fit: Fit) -> Correlation | None:
    return fit.family.correlation if isinstance(fit.family, WithCorrelation) else None


def required_correlation(fit: Fit, subject: str) -> Correlation:
    """Return the structure of a fit's residuals, or raise an error that names the `subject` which needs one."""
    if not (correlation := correlation_of(fit)):
        raise ModelValidationError(f"{subject} is for a model that was fitted with correlation=, and this one was not.")
    return correlation


def response_theta(fit: Fit) -> Floats:
    """Return the response's hyperparameters, which end with those of the correlation."""
    return fit.theta[: len(fit.structure.response.parameters)]


class LinearisedRows(NamedTuple):
    """The main predictor of n rows, and the factor that turns a standardised residual into one of the response."""

    eta: Floats  # (n,), and NaN if it cannot be estimated
    design: sparse.csr_array  # (n, raw columns)
    new_level_variance: Floats  # (n,)
    scale: Floats  # (n,)

    @classmethod
    def of(cls, fit: Fit, table: Table, observations: Observations) -> "LinearisedRows":
        """Take rows that have every covariate. Only the weights of their `observations` are read."""
        structure, raw = fit.structure, fit.structure.columns.to_raw(fit.x)
        rows, variances = structure.project(table, fit.theta)
        designs = [rows.matrix(k, raw.size) for k in range(len(variances))]
        eta = offsets(structure.description, table) + [design @ raw for design in designs]
        eta[:, unestimable(fit, rows).any(axis=0)] = np.nan
        scale = predicted_sigma(structure.response, eta) / np.sqrt(observations.weight)
        return cls(eta[0], designs[0], variances[0], np.broadcast_to(scale, len(table)))


class CombinedRows:
    """The posterior covariances of combinations of the coefficients, given by the rows of some raw designs."""

    def __init__(self, fit: Fit, *designs: sparse.csr_array) -> None:
        """Find the entries of Σ that are needed to pair any row with the same row of any of the `designs`."""
        columns, self._fit = fit.structure.columns, fit
        edge = columns.sparse_size
        used = reduce(add, (abs(design[:, :edge]).sign() for design in designs))
        rows, cols = (each.astype(np.int64) for each in sparse.coo_array(used.T @ used).coords)
        self._pattern = ArrowPattern.holding(edge, columns.size - edge, rows, cols)
        self._products = PairProducts(self._pattern, columns.raw_size)
        self._covariance = fit.uncertainty.entries(self._pattern)

    def covariances(self, left: sparse.csr_array, right: sparse.csr_array) -> Floats:
        """Return the covariance (n,) of each row of one design with that of another."""
        return self._forms(left, right, [self._covariance])[0]

    def variance_derivatives(self, design: sparse.csr_array) -> Floats:
        """Return the derivatives (r, n) of the rows' variances along each direction of θ's error."""
        return self._forms(design, design, self._fit.uncertainty.entry_derivatives(self._pattern))

    def _forms(self, left: sparse.csr_array, right: sparse.csr_array, matrices: Iterable[Floats]) -> Floats:
        products, rows, columns = self._products, np.arange(left.shape[0]), self._fit.structure.columns.at(self._fit.x)
        forms = [products.forms(left, right, (rows, rows), products.to_raw(matrix, columns)) for matrix in matrices]
        return np.reshape(forms, (len(forms), rows.size))
