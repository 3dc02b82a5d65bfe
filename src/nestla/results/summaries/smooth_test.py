"""This module tests whether a smooth is zero everywhere."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri, fdtrc, fdtri, ndtri

from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats, Ints, Mask, read_only
from nestla.numerics.calculus.quadrature import even_points
from nestla.results.estimates import JointEstimates

# A larger term is tested on this many of its smoothest functions, which keeps the dense algebra quick.
_MOST_TESTED = 600
# Relative to the smoothest function, no other is penalised more, or rounding would hide it from the test.
_STIFFEST = 1e7
# Up to this many scores are simply added. A higher limit is fairer to the weaker ones, and dilutes the stronger.
_FEW_SCORES = 3
# A part whose best known function has less precision, in units of the predictor, is spanned by the fixed effects. A
# lower limit would test what only their vague prior leaves over.
_LEAST_SIGNAL = 1e-3
# With a sandwich, so many of the best determined functions are tested. More would find finer wiggles, and would need
# more clusters.
_SANDWICH_SCORES = 4
_NULL_DRAWS = 1500  # more make a p-value more precise, and a summary slower
_WHOLE_NULL_DRAWS = 4000  # which is part of the convention that `tests_smooths_whole`
_BATCH_NUMBERS = 2**20  # larger batches of solves are quicker, and take more memory


class SmoothTest(NamedTuple):
    reference_df: float
    statistic: float
    p_value: float


_NOTHING = SmoothTest(1.0, 0.0, 1.0)  # for a term that the others span


def smooth_test(fit: Fit, coefficients: slice, residual_df: float) -> SmoothTest:
    """Test the smooth with these coefficients.

    A term that can shrink to zero is a variance on its boundary, where a Wald test rejects far too seldom. So it gets a
    likelihood ratio test.
    """
    fit, coefficients = fit.as_estimated(coefficients)
    own = np.arange(coefficients.start, coefficients.stop)
    placed = next(p for p in fit.structure.blocks if p.coefficients.start <= own[0] < p.coefficients.stop)
    precision, has_sandwich = placed.block.precision, fit.structure.description.estimator.has_sandwich
    if (parts := precision.diagonal_parts) is not None:
        parts = parts[:, np.isin(placed.coefficients.start + precision.rows, own)]
        parts = parts[parts.any(axis=1)]
        if parts.shape[1] == own.size:
            # The smoothest function under each penalty gets the same prior variance.
            penalties = sum(part / part[part > 0].min() for part in parts)
            tested = np.argsort(penalties, kind="stable")[:_MOST_TESTED]
            is_null = sum(part > 0 for part in parts if np.unique(part[part > 0]).size == 1) == (parts > 0).sum(axis=0)
            scores = _scores(fit, own[tested], np.minimum(penalties, _STIFFEST)[tested])
            if has_sandwich:
                return _sandwich_test(fit, own[tested], scores)
            if fit.record.conventions.tests_smooths_whole:
                return _whole_test(scores, fit.mode.x[own[tested]], residual_df)
            return _split_test(scores, is_null[tested], fit.structure.units[own[0]], residual_df)
    if has_sandwich:  # A coefficient with a vague prior counts as one of the smoothest.
        penalties = fit.mode.prior.multiply(np.isin(np.arange(fit.x.size), own) * 1.0)[own]
        least = penalties[~np.isin(own, fit.structure.prior_pattern.flat)].min(initial=np.inf)
        return _sandwich_test(fit, own, _scores(fit, own, (penalties / least).clip(1, _STIFFEST)))
    return _wald_test(fit, own, residual_df)


class _Scores(NamedTuple):
    """These are the scores of q coefficients at zero, in the working Gaussian model with other terms integrated out.

    The term's own smoothing parameters play no part in them.
    """

    score: Floats  # (q,)
    information: Floats  # (q, q)
    root: Floats  # (q,): the coefficients' prior sds, up to a common factor
    noise: float  # a signal below this may be rounding error

    def independent(self, among: Mask) -> tuple[Floats, Floats]:
        """Return the signals (k,) of some coefficients, and the weights (q, k) of their independent unit scores."""
        root = self.root[among]
        signals, directions = np.linalg.eigh(root * self.information[np.ix_(among, among)] * root[:, None])
        usable = signals > max(1e-10 * signals.max(initial=0), self.noise)
        weights = np.zeros((among.size, usable.sum()))
        weights[among] = root[:, None] * directions[:, usable] / np.sqrt(signals[usable])
        return signals[usable], weights


def _split_test(scores: _Scores, is_null: Mask, unit: float, residual_df: float) -> SmoothTest:
    """Test the null space, such as a line, and then the rest given that, and add the χ² of the two (Lancaster 1961).

    A single variance for both would let the better determined one hide the other.
    """
    statistic, df = 0.0, 0
    for among in (is_null, ~is_null):
        signals, weights = scores.independent(among)
        if signals.max(initial=0) * unit**2 < _LEAST_SIGNAL:
            continue
        units, shared = scores.score @ weights, scores.information @ weights
        if signals.size <= _FEW_SCORES:
            statistic, df = statistic + float(units @ units), df + signals.size
        else:
            ratio = _log_ratio(signals, np.square(units))
            tail = _ratio_tail(signals, ratio)
            statistic, df = statistic + (float(chdtri(1, tail)) if tail > 1e-290 else ratio), df + 1
        scores = scores._replace(
            score=scores.score - shared @ units, information=scores.information - shared @ shared.T
        )
    return SmoothTest(float(df), statistic, float(_tail(df, statistic, residual_df))) if df else _NOTHING


def _sandwich_test(fit: Fit, own: Ints, scores: _Scores) -> SmoothTest:
    """Test the leading scores by their sandwich covariance. The statistic is the χ² that has the same p-value."""
    weights = scores.independent(np.ones(own.size, dtype=bool))[1][:, -_SANDWICH_SCORES:]
    if not (count := weights.shape[1]):
        return _NOTHING
    gradients = np.zeros((fit.x.size, count))
    gradients[own] = weights
    gradients[own] = scores.information @ weights + fit.mode.prior.multiply(gradients)[own]
    layers, estimator = fit.uncertainty.derivatives_among(gradients), fit.structure.description.estimator
    leading = JointEstimates(scores.score @ weights, np.eye(count) + layers[0], layers, estimator)
    while np.isnan(p_value := leading.wald_test().p_value) and count > 1:  # There are too few clusters for so many.
        leading, count = leading.combined(np.eye(count)[1:]), count - 1
    return SmoothTest(float(count), float(chdtri(count, max(p_value, 1e-290))), p_value)


def _whole_test(scores: _Scores, x: Floats, residual_df: float) -> SmoothTest:
    """Test one variance for all the coefficients x. The statistic is Wald's, from which the p-value does not follow."""
    signals, weights = scores.independent(np.ones(x.size, dtype=bool))
    if not signals.size:
        return _NOTHING
    ratio = _log_ratio(signals, np.square(scores.score @ weights))
    if np.isfinite(residual_df):  # from the square of a t to χ²
        ratio = (residual_df - 0.5) * np.log1p(max(ratio, 0) / residual_df)
    return SmoothTest(
        float(signals.size),
        max(float(scores.score @ x), 0.0),
        _ratio_tail(signals, ratio, _WHOLE_NULL_DRAWS, _random_squares) if ratio > 0 else 1.0,
    )


def _tail(df: float, statistic: Floats | float, residual_df: float) -> Floats:
    return np.asarray(chdtrc(df, statistic) if np.isinf(residual_df) else fdtrc(df, residual_df, statistic / df))


def _scores(fit: Fit, own: Ints, penalties: Floats) -> _Scores:
    mode, pattern, quadratic = fit.mode, fit.problem.pattern, fit.mode.point.quadratic
    covariance, learned = np.empty((2, own.size, own.size))
    for batch in np.array_split(np.arange(own.size), min(1 + own.size * pattern.size // _BATCH_NUMBERS, own.size)):
        units = np.zeros((pattern.size, batch.size))
        units[own[batch], np.arange(batch.size)] = 1
        columns = mode.factor.solve(units)
        covariance[batch], learned[batch] = columns[own].T, pattern.multiply(quadratic.hessian, columns)[own].T
    # With the other terms integrated out, the data's information is Σ⁻¹ - Q over these coefficients. That
    # difference is lost to rounding once a term has shrunk away, so it is taken as Σ⁻¹(ΣXᵀWX).
    scale = np.sqrt(covariance.diagonal())
    correlation = covariance / scale / scale[:, None]
    information = np.linalg.solve(correlation, learned / scale[:, None]) / scale[:, None]
    score = information @ mode.x[own] + (quadratic.gradient - pattern.multiply(quadratic.hessian, mode.step))[own]

    root, spread = penalties**-0.5, np.zeros(pattern.size)
    spread[own] = root
    alone = pattern.multiply(quadratic.hessian, spread)[own] @ root  # the scale of rounding errors
    return _Scores(score, (information + information.T) / 2, root, 1e-12 * float(alone))


def _alternatives(signals: Floats) -> Floats:
    """Return the scores' variances 1 + τ · signals, with a row for τ = 0 and then for each τ on a grid."""
    taus = np.exp(np.arange(np.log(0.1 / np.linalg.norm(signals)), np.log(100 / signals.min()), 0.5))
    return 1 + np.append(0, taus)[:, None] * signals


def _log_ratio(signals: Floats, squares: Floats) -> float:
    """Return twice the greatest log likelihood ratio of a τ > 0 to τ = 0, given the squares of independent scores.

    This is the statistic of Crainiceanu and Ruppert (2004), but that it goes on below zero where theirs stops.
    """
    variances = _alternatives(signals)[1:]
    return float(((1 - 1 / variances) @ squares - np.log(variances).sum(axis=1)).max())


@lru_cache(maxsize=4)
def _even_squares(count: int, size: int) -> Floats:
    """Return squares (count, size) of normal scores, spread evenly by a Kronecker sequence."""
    return read_only(np.square(ndtri(0.5 + 0.5 * even_points(2 * count, size)[::2])))


def _random_squares(count: int, size: int) -> Floats:
    return np.square(np.random.default_rng(0).standard_normal((count, size)))


def _ratio_tail(
    signals: Floats, observed: float, count: int = _NULL_DRAWS, squares: Callable[[int, int], Floats] = _even_squares
) -> float:
    """Return the probability that `_log_ratio` exceeds its observed value, if τ = 0.

    Directions are drawn from a mixture of alternatives and reweighted, so that small p-values are resolved too.
    """
    variances = _alternatives(signals)
    shares, costs = 1 - 1 / variances, np.log(variances).sum(axis=1)
    mixture = 1 / np.arange(1, len(variances) + 1)
    counts = np.ceil(count * mixture / mixture.sum()).astype(np.int64)
    draws = squares(count + 2 ** len(variances).bit_length(), signals.size)[: counts.sum()] * variances.repeat(
        counts, axis=0
    )
    directions = (draws / draws.sum(axis=1, keepdims=True)).T
    # Along a direction the ratio only rises, so the chance of passing the observed one is a χ² tail.
    reach = ((observed + costs[1:, None]) / (shares[1:] @ directions)).min(axis=0)
    log_odds = -0.5 * (costs[:, None] + signals.size * np.log(1 / variances @ directions))
    peaks = log_odds.max(axis=0)
    weights = np.exp(-peaks) / (counts @ np.exp(log_odds - peaks))
    return min(float(weights @ chdtrc(signals.size, reach) / weights.sum()), 1.0)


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
    p_value = float(_tail(rank, both, residual_df).mean())
    if p_value > 1e-290 and not fit.record.conventions.tests_smooths_whole:  # the one statistic with that mean tail
        statistic = chdtri(rank, p_value) if np.isinf(residual_df) else rank / fdtri(residual_df, rank, p_value)
    return SmoothTest(rank, float(statistic), p_value)
