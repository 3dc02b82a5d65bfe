"""This module tests whether a smooth is zero everywhere."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats, Ints

# A larger term is tested on this many of its smoothest functions, which keeps the dense algebra quick.
_MOST_TESTED = 600
# Relative to the smoothest function, no other is penalised more, or rounding would hide it from the test.
_STIFFEST = 1e7
_NULL_DRAWS = 4000  # more make a p-value more precise, and a summary slower
_BATCH_NUMBERS = 2**20  # larger batches of solves are quicker, and take more memory


class SmoothTest(NamedTuple):
    reference_df: float
    statistic: float
    p_value: float


def smooth_test(fit: Fit, coefficients: slice, residual_df: float) -> SmoothTest:
    """Test the smooth with these coefficients.

    A term that can shrink to zero is a variance on its boundary, where a Wald test rejects far too seldom. So it gets a
    likelihood ratio test.
    """
    own = np.arange(coefficients.start, coefficients.stop)
    placed = next(p for p in fit.structure.blocks if p.coefficients.start <= own[0] < p.coefficients.stop)
    precision = placed.block.precision
    if (parts := precision.diagonal_parts) is not None:
        parts = parts[:, np.isin(placed.coefficients.start + precision.rows, own)]
        if parts.shape[1] == own.size:
            # The smoothest function under each penalty gets the same prior variance.
            penalties = sum(part / part[part > 0].min() for part in parts if part.any())
            tested = np.argsort(penalties, kind="stable")[:_MOST_TESTED]
            return _variance_test(fit, own[tested], np.minimum(penalties, _STIFFEST)[tested], residual_df)
    return _wald_test(fit, own, residual_df)


def _variance_test(fit: Fit, own: Ints, penalties: Floats, residual_df: float) -> SmoothTest:
    """Apply the restricted likelihood ratio test of Crainiceanu and Ruppert (2004) to the working Gaussian model.

    The term's own smoothing parameters play no part in the p-value. The statistic shown is Wald's.
    """
    mode, pattern, quadratic = fit.mode, fit.problem.pattern, fit.mode.point.quadratic
    covariance, learned = np.empty((2, own.size, own.size))
    for batch in np.array_split(np.arange(own.size), min(1 + own.size * pattern.size // _BATCH_NUMBERS, own.size)):
        units = np.zeros((pattern.size, batch.size))
        units[own[batch], np.arange(batch.size)] = 1
        for row, column in zip(batch, np.ascontiguousarray(mode.factor.solve(units).T), strict=True):
            covariance[row], learned[row] = column[own], pattern.multiply(quadratic.hessian, column)[own]
    # With the other terms integrated out, the data's information is Σ⁻¹ - Q over these coefficients. That
    # difference is lost to rounding once a term has shrunk away, so it is taken as Σ⁻¹(ΣXᵀWX).
    scale = np.sqrt(covariance.diagonal())
    correlation = covariance / scale / scale[:, None]
    information = np.linalg.solve(correlation, learned / scale[:, None]) / scale[:, None]
    score = information @ mode.x[own] + (quadratic.gradient - pattern.multiply(quadratic.hessian, mode.step))[own]

    root = penalties**-0.5
    signals, directions = np.linalg.eigh(root * (information + information.T) / 2 * root[:, None])
    spread = np.zeros(pattern.size)
    spread[own] = root
    alone = pattern.multiply(quadratic.hessian, spread)[own] @ root  # the scale of rounding errors
    usable = signals > 1e-10 * max(signals[-1], 1e-2 * alone)
    if not usable.any():
        return SmoothTest(1.0, 0.0, 1.0)
    squares = np.square((root * score) @ directions[:, usable]) / signals[usable]
    p_value = _ratio_tail(signals[usable], squares, residual_df)
    return SmoothTest(float(usable.sum()), max(float(score @ mode.x[own]), 0.0), p_value)


def _ratio_tail(signals: Floats, squares: Floats, residual_df: float) -> float:
    """Return the p-value for τ = 0, given the squares of independent scores whose variances are 1 + τ · signals.

    Directions are drawn from a mixture of alternatives and reweighted, so that small p-values are resolved too.
    """
    taus = np.exp(np.arange(np.log(0.1 / np.linalg.norm(signals)), np.log(100 / signals.min()), 0.5))
    variances = 1 + np.append(0, taus)[:, None] * signals
    shares, costs = 1 - 1 / variances, np.log(variances).sum(axis=1)
    observed = (shares @ squares - costs).max()
    if observed <= 0:
        return 1.0
    if np.isfinite(residual_df):  # from the square of a t to χ²
        observed = (residual_df - 0.5) * np.log1p(observed / residual_df)
    mixture = 1 / np.arange(1, len(variances) + 1)
    counts = np.ceil(_NULL_DRAWS * mixture / mixture.sum()).astype(np.int64)
    draws = np.square(np.random.default_rng(0).standard_normal((counts.sum(), signals.size)))
    draws *= variances.repeat(counts, axis=0)
    directions = draws / draws.sum(axis=1, keepdims=True)
    # Along a direction the ratio only rises, so the chance of passing the observed one is a χ² tail.
    reach = ((observed + costs[1:]) / (directions @ shares[1:].T)).min(axis=1)
    log_odds = -0.5 * (costs + signals.size * np.log(directions @ (1 / variances).T))
    peaks = log_odds.max(axis=1)
    weights = np.exp(-peaks) / (np.exp(log_odds - peaks[:, None]) @ counts)
    return float(weights @ chdtrc(signals.size, reach) / weights.sum())


def _wald_test(fit: Fit, own: Ints, residual_df: float) -> SmoothTest:
    """Apply the Wald test of Wood (2013, Biometrika 100) to the curve at the data, at the rank that the fit uses."""
    mode, pattern = fit.mode, fit.problem.pattern
    border = own - pattern.sparse_size
    columns = pattern.split(mode.covariance)[1][:, border]
    # The rank is tr(2F - F²) = tr(I - (ΣQ)²), with F = I - ΣQ, over the smooth's own coefficients.
    penalties = mode.prior.multiply(np.isin(np.arange(pattern.size), own) * 1.0)[own]
    squares = [column @ mode.prior.multiply(column) for column in np.ascontiguousarray(columns.T)]
    rank = float(np.clip(own.size - penalties @ squares, 1, own.size))

    weights, vectors = np.linalg.eigh(pattern.split(mode.point.quadratic.hessian)[1][own][:, border])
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
