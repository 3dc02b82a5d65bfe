"""The test that a smooth is zero everywhere, from Wood (2013), Biometrika 100, 221-228."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from nestla.results.fit import Fit


class SmoothTest(NamedTuple):
    reference_df: float
    statistic: float
    p_value: float


def smooth_test(fit: Fit, coefficients: slice, residual_df: float) -> SmoothTest:
    """A Wald test of the curve at the data, with its covariance cut to the rank that the fit uses."""
    mode, pattern = fit.mode, fit.problem.pattern
    own = np.arange(coefficients.start, coefficients.stop)
    border = own - pattern.sparse_size
    columns = pattern.split(mode.covariance)[1][:, border]
    # The rank is tr(2F - F²) = tr(I - (ΣQ)²), with F = I - ΣQ, over the smooth's own coefficients.
    penalties = mode.prior.multiply(np.isin(np.arange(pattern.size), own) * 1.0)[own]
    squares = [column @ mode.prior.multiply(column) for column in np.ascontiguousarray(columns.T)]
    rank = float(np.clip(own.size - penalties @ squares, 1, own.size))

    weights, vectors = np.linalg.eigh(pattern.split(mode.point.expansion.hessian)[1][own][:, border])
    root = (vectors * np.sqrt(np.maximum(weights, 0))).T
    variances, directions = np.linalg.eigh(root @ columns[own] @ root.T)
    usable = np.flatnonzero(variances > 1e-13 * variances.max())[::-1]
    if not usable.size:
        return SmoothTest(rank, 0.0, 1.0)
    scores = np.append((fit.x[own] @ root.T @ directions)[usable] / np.sqrt(variances[usable]), 0)
    rank = min(rank, usable.size)
    whole, part = int(rank), rank % 1
    statistic = scores[:whole] @ scores[:whole] + part * scores[whole] ** 2
    # A cross term gives the statistic the variance of χ² at a fractional rank. Its sign is
    # arbitrary, as those of eigenvectors are, so both are tried.
    both = statistic + np.array([-1, 1]) * np.sqrt(2 * part * (1 - part)) * scores[whole - 1] * scores[whole]
    tails = chdtrc(rank, both) if np.isinf(residual_df) else fdtrc(rank, residual_df, both / rank)
    return SmoothTest(rank, float(statistic), float(tails.mean()))
