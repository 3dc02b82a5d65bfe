"""This module turns an estimand into an estimate, a standard error, degrees of freedom and an interval.

An estimand is any function of the predictors. Summaries, predictions, contrasts, effects and curves each linearise
their own, and all get their numbers here, so one quantity has one interval wherever it appears. Posterior draws of
an estimand are summarised here too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc, fdtrc, ndtri, stdtr, stdtrit

from nestla.arguments import check_number
from nestla.engines.fitting.fit import Fit
from nestla.families.links import Link
from nestla.model.estimator import Estimator
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.marginals.gaussian import NormalMixture

ESTIMATE_COLUMNS = ("estimate", "std_error", "df", "ci_lower", "ci_upper", "p_value")

# Satterthwaite's formula is a first-order one, which falls towards zero where a variance is barely determined. A lower
# floor follows it further, to intervals that are thousands of standard errors wide.
_LEAST_DF = 1.0
# Any more degrees of freedom count as infinite. No digit of an interval shows them, and rounding alone can give them.
_MOST_DF = 1e8
# From this many on, a quantile of t comes from a series, ten times as fast. A lower limit would lose its tenth digit.
_SERIES_DF = 300
# The series is in 1 / df, highest power first (Abramowitz and Stegun 1964, 26.7.5).
# Each term is z times a polynomial in z², over a divisor.
_T_SERIES = (([79, 776, 1482, -1920, -945], 92160), ([3, 19, 17, -15], 384), ([5, 16, 3], 96), ([1, 1], 4), ([1], 1))
# A joint test leaves out a direction with less than this share of the greatest variance, as one that a constraint has
# fixed. A lower limit would test rounding errors.
_LEAST_VARIANCE = 1e-13


class Linearised(NamedTuple):
    """These are estimands of any shape at one θ, by the delta method."""

    value: Floats
    variance: Floats
    variance_derivatives: Sequence[Floats] | Floats = ()  # the layers that `Covariance` describes

    @property
    def df(self) -> Floats:
        """Return the degrees of freedom of Satterthwaite (1946), as Giesbrecht and Burns (1985) generalised them."""
        added, *errors = self.variance_derivatives if len(self.variance_derivatives) else [0.0]
        doubt = sum(map(np.square, errors), np.zeros(np.shape(self.variance)))
        squares = 2 * np.square(self.variance - added)
        is_finite = squares < _MOST_DF * doubt
        return np.divide(squares, doubt, out=np.full(doubt.shape, np.inf), where=is_finite).clip(_LEAST_DF)


class WaldTest(NamedTuple):
    """This is a joint test. Its statistic is F, or χ² if `den_df` is infinite."""

    num_df: float
    den_df: float
    statistic: float
    p_value: float

    @classmethod
    def of(cls, chi_square: float, num_df: float, den_df: float) -> "WaldTest":
        if np.isinf(den_df):
            return cls(num_df, den_df, chi_square, float(chdtrc(num_df, chi_square)))
        return cls(num_df, den_df, chi_square / num_df, float(fdtrc(num_df, den_df, chi_square / num_df)))

    def with_den_df(self, den_df: float) -> "WaldTest":
        """Return this χ² test with an F reference."""
        return self.of(self.statistic, self.num_df, den_df)


class JointEstimates(NamedTuple):
    """These are q estimands with their covariance, by the delta method."""

    value: Floats  # (q,)
    covariance: Floats  # (q, q)
    covariance_derivatives: Floats  # (·, q, q), the layers that `Covariance` describes
    estimator: Estimator = Estimator()

    @classmethod
    def of(cls, fit: Fit, gradients: sparse.csr_array, value: Floats) -> "JointEstimates":
        """Return the estimands with these values, and gradients (q, p) in x, over all of a fit's mixture components."""
        derivatives = fit.uncertainty.derivatives_among(gradients.T.toarray())
        return cls(value, fit.covariance(gradients, allow_large=True), derivatives, fit.structure.description.estimator)

    def combined(self, weights: Floats) -> "JointEstimates":
        """Return the linear combinations that have these weights, of shape (combinations, q)."""
        covariance, derivatives = (weights @ each @ weights.T for each in self[1:3])
        return JointEstimates(weights @ self.value, covariance, derivatives, self.estimator)

    def linearised(self, weights: Floats) -> Linearised:
        """Return those combinations one by one, without their covariances."""
        variance, *derivatives = (
            np.vecdot(weights @ each, weights) for each in (self.covariance, *self.covariance_derivatives)
        )
        return Linearised(weights @ self.value, variance, derivatives)

    def wald_test(self) -> WaldTest:
        """Test that all the estimands are zero.

        The denominator's degrees of freedom pool those of the principal components (Fai and Cornelius 1996), unless
        the estimator has a rule of its own.
        """
        variances, vectors = np.linalg.eigh(self.covariance - self.covariance_derivatives[:1].sum(axis=0))
        is_kept = variances > _LEAST_VARIANCE * variances.max(initial=0)
        if not (count := int(is_kept.sum())):
            return WaldTest(0, np.nan, np.nan, np.nan)
        whitened = self.combined((vectors[:, is_kept] / np.sqrt(variances[is_kept])).T)
        parts, errors = whitened.linearised(np.eye(count)), whitened.covariance_derivatives[1:]
        chi_square = float(whitened.value @ np.linalg.lstsq(whitened.covariance, whitened.value)[0])
        if np.isfinite(parts.df).any() and (self.estimator.has_sandwich or self.estimator.is_kenward_roger):
            moments = float(np.square(np.trace(errors, axis1=1, axis2=2)).sum()), float(np.square(errors).sum())
            factor, den_df = (_hotelling if self.estimator.has_sandwich else _kenward_roger)(count, *moments)
            if factor > 0 and den_df > 0:
                return WaldTest.of(factor * chi_square, count, max(den_df, _LEAST_DF))
            if self.estimator.has_sandwich:  # There are too few clusters for so many estimands.
                return WaldTest(count, np.nan, np.nan, np.nan)
        df = parts.df
        # The pooling matches the mean of F, which has none on 2 degrees of freedom or fewer.
        pooled = min(df.max(), 2) if df.min() <= 2 else np.inf if df.min() == np.inf else 2 + 1 / np.mean(1 / (df - 2))
        return WaldTest.of(chi_square, count, float(pooled))


def _hotelling(count: int, a1: float, a2: float) -> tuple[float, float]:
    """Return the factor on F and its denominator's degrees of freedom, for a sandwich (Pustejovsky and Tipton 2018).

    `a1` and `a2` add up, over the errors of the whitened covariance, their squared traces and their squared norms.
    """
    df = max(2 * count * (count + 1) / (a1 + a2), _LEAST_DF)
    return (df - count + 1) / df, df - count + 1


def _kenward_roger(count: int, a1: float, a2: float) -> tuple[float, float]:
    """Return the same by matching two moments of F, in the notation of Kenward and Roger (1997)."""
    b, g = (a1 + 6 * a2) / (2 * count), ((count + 1) * a1 - (count + 4) * a2) / ((count + 2) * a2)
    c1, c2, c3 = np.array([g, count - g, count + 2 - g]) / (3 * count + 2 * (1 - g))
    inverse_mean = 1 - a2 / count
    df = 4 + (count + 2) * (1 - c3 * b) / ((inverse_mean / (1 - c2 * b)) ** 2 * (1 + c1 * b) - (1 - c3 * b))
    return float(df * inverse_mean / (df - 2)), float(df)


class Estimates(NamedTuple):
    """These are q estimands. Each has a t distribution, or after integration a mixture of normal ones."""

    mixture: Any  # a `NormalMixture`, or `LatentMarginals` where neither `above` nor `with_noise` is needed
    df: Floats  # (q,)

    @classmethod
    def of(cls, weights: Floats, components: Sequence[Linearised]) -> "Estimates":
        """Mix the estimands of a fit's components, whose elements are flattened."""
        values, variances = np.stack([np.broadcast_arrays(*each[:2]) for each in components], axis=1)
        mixture = NormalMixture(
            weights, *(each.reshape(len(weights), -1) for each in (values, np.sqrt(variances.clip(0))))
        )
        return cls(mixture, np.broadcast_to(components[0].df, values.shape[1:]).ravel())

    @property
    def estimate(self) -> Floats:
        return self.mixture.mean

    @property
    def std_error(self) -> Floats:
        return np.sqrt(self.mixture.variance)

    @property
    def statistic(self) -> Floats:
        return self.estimate / self.std_error

    @property
    def p_value(self) -> Floats:
        """Return the two-sided p-value for the estimand being zero."""
        return np.asarray(2 * stdtr(self.df, -np.abs(self.statistic)))

    def with_noise(self, variance: float) -> "Estimates":
        """Return the estimands plus independent noise whose variance is known."""
        weights, means, sds = self.mixture
        total = NormalMixture(weights, means, np.sqrt(np.square(sds) + variance))
        return Estimates(total, self.df * np.square(1 + variance / self.mixture.variance.clip(1e-100)))

    def quantile(self, probability: Floats | float) -> Floats:
        if np.isinf(self.df).all():
            return self.mixture.quantile(probability)
        return self.estimate + t_quantile(self.df, probability) * self.std_error

    def limits(self, level: Floats | float) -> tuple[Floats, Floats]:
        """Return the lower and upper ends of the central interval."""
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    def columns(self, level: Floats | float, link: Link | None = None) -> dict[str, Floats]:
        """Return the columns of an estimate table, `transformed` by any link. Each row may have its own level."""
        numbers = self.estimate, self.std_error, self.df, *self.limits(level), self.p_value
        columns = dict(zip(ESTIMATE_COLUMNS, numbers, strict=True))
        return transformed(columns, link) if link else columns

    def above(self, threshold: Floats) -> Floats:
        """Return the probability that each estimand exceeds a threshold."""
        if np.isinf(self.df).all():
            return self.mixture.above(threshold)
        return np.asarray(stdtr(self.df, (self.estimate - threshold) / np.maximum(self.std_error, 1e-300)))


class DrawnEstimates(NamedTuple):
    """These are posterior draws (q, draws) of q estimands. As after integration, the p-value takes them as normal."""

    draws: Floats

    @property
    def df(self) -> Floats:
        return np.full(len(self.draws), np.inf)

    @property
    def p_value(self) -> Floats:
        return np.asarray(2 * stdtr(self.df, -np.abs(self.draws.mean(axis=1) / self.draws.std(axis=1, ddof=1))))

    def columns(self, level: Floats | float, link: Link | None = None) -> dict[str, Floats]:
        """Return the columns of an estimate table, for the draws or for their inverse link."""
        draws, levels = link.mean(self.draws) if link else self.draws, np.broadcast_to(level, len(self.draws))
        found = np.empty((3, len(draws)))
        for each in np.unique(levels):
            found[:, levels == each] = mean_and_limits(draws[levels == each], each)
        numbers = found[0], draws.std(axis=1, ddof=1), self.df, *found[1:], self.p_value
        return dict(zip(ESTIMATE_COLUMNS, numbers, strict=True))


def estimate_table(labels: pd.DataFrame, columns: dict[str, Floats]) -> pd.DataFrame:
    """Return the labels followed by the columns. A label that has the name of one of those gets an underscore."""
    return labels.rename(columns={name: f"{name}_" for name in columns}).reset_index(drop=True).assign(**columns)


def transformed(columns: dict[str, Floats], link: Link) -> dict[str, Floats]:
    """Return an estimate table's columns through the inverse of a link. The test stays that of zero on its scale."""
    mean = link.mean(Jet.variable(columns["estimate"], 0, 1))
    limits = dict(zip(("ci_lower", "ci_upper"), link.limits(columns["ci_lower"], columns["ci_upper"]), strict=True))
    return columns | {"estimate": mean.value, "std_error": columns["std_error"] * np.abs(mean[0])} | limits


def label_estimates(fit: Fit, placed: Placed) -> Estimates:
    """Return the estimates of one block's labelled values. After integration their marginals may be skewed."""
    if fit.structure.description.is_integrated:
        return Estimates(fit.marginals(placed.block.name, is_quick=True), np.full(placed.block.label_count, np.inf))
    return Estimates.of(
        fit.weights, [Linearised(fit.means([placed]), *fit.differentiated_variances(fit.report([placed])))]
    )


def tails(level: float) -> Floats:
    """Return the probabilities of the lower and upper limits of an equal-tailed interval."""
    level = check_number(level, "level", 0, 1)
    return np.array([1 - level, 1 + level]) / 2


def mean_and_limits(draws: Floats, level: float) -> Floats:
    """Return the mean, lower and upper limits (3, n) of `draws` (n, draws), which is sorted in place.

    The limits equal those of `np.quantile`, at a third of the cost.
    """
    if not (draws[:, :-1] <= draws[:, 1:]).all():
        draws.sort(axis=1)
    places = tails(level) * (draws.shape[1] - 1)
    below, above = draws[:, np.floor(places).astype(int)], draws[:, np.ceil(places).astype(int)]
    return np.vstack([draws.mean(axis=1), np.where(above == below, below, below + (places % 1) * (above - below)).T])


def from_draws(draws: Floats, level: float) -> Floats:
    """Return the mean, lower and upper limits, (3, ...), of estimands with draws of shape (draws, ...)."""
    by_estimand = np.array(draws.reshape(len(draws), -1).T, order="C")
    return mean_and_limits(by_estimand, level).reshape(3, *draws.shape[1:])


def t_quantile(df: Floats, probability: Floats | float) -> Floats:
    """Return the quantile of Student's t for each of some degrees of freedom, which may be infinite."""
    z = ndtri(probability)
    terms = [z * np.polyval(polynomial, z * z) / divisor for polynomial, divisor in _T_SERIES]
    found, is_few = np.polyval(terms, 1 / df), df < _SERIES_DF
    found[is_few] = stdtrit(df[is_few], np.broadcast_to(probability, df.shape)[is_few])
    return np.asarray(found)
