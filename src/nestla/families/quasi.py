"""Families that state only how the variance follows the mean (Wedderburn 1974)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import betainc, betaincc, betaln, gammainc, xlogy

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.base import AMOUNTS, Family, Moments, Observations, PilotFit, Support
from nestla.families.binomial import WithTrials
from nestla.families.inverse_gaussian import VARIANCE
from nestla.families.poisson import draw_counts
from nestla.formula.expressions import numbers
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, snapped
from nestla.numerics.calculus.counts import beta_binomial_cdf
from nestla.numerics.calculus.jet import Value
from nestla.parameters.declared import Estimate, Hyperparameter, Setting

_LEAST_EXCESS = 1e-7  # A stand-in's dispersion is this far from the Poisson's or binomial's. Less would lose digits.
# The least scale is this share of the margin, which for counts is 1. A higher share would raise a phi of about 1.
_LEAST_SCALE = 0.75
_SHARPNESS = 12  # of the bend there. A sharper one alters a larger phi less, and is harder to search across.


@dataclass(frozen=True)
class QuasiFamily(Family):
    """The extended quasi-likelihood of Nelder and Pregibon (1987), with its scale `phi` set by Pearson's statistic.

    That likelihood alone gives the mean deviance, which is biased where counts are low. So a pilot fit sets the
    `log_scale_weight` at which the two estimates agree.

    No distribution is assumed. For new responses and quantile residuals, one with the same two moments stands in.
    """

    phi: Setting = 1.0
    log_scale_weight: float = field(default=1.0, kw_only=True, repr=False)
    is_whole: bool = field(default=False, kw_only=True, repr=False)  # whether every training response is a count
    margin: float = field(default=0.0, kw_only=True, repr=False)  # the least distance from one to an end of the support
    least_scale: float = field(default=0.0, kw_only=True, repr=False)  # below which a row at an end gains nothing

    auxiliaries = (VARIANCE,)
    weights_divide_dispersion, has_likelihood, is_orthogonal = True, False, True

    @abstractmethod
    def variance(self, rows: Observations, mean: Floats) -> Value:
        """Return the variance at a scale and a weight of 1, given the mean for one trial."""

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        def census(part: Table) -> Floats:
            rows = Observations(snapped(numbers(response, part)), self.read_trials(part))
            gaps = np.minimum(rows.y, self.highest(rows) - rows.y)
            return np.array(
                [np.all(rows.y % 1 == 0) and np.all(rows.trials % 1 == 0), gaps.min(initial=1, where=gaps > 0)]
            )

        is_whole, margin = observed.gather(census, np.minimum)
        return replace(self, is_whole=bool(is_whole), margin=float(margin), least_scale=_LEAST_SCALE * float(margin))

    def calibrated(self, fitted_with: Callable[[Family], PilotFit]) -> Self:
        if not isinstance(self.phi, Estimate | Hyperparameter):
            return self
        rows, eta, _, _, (phi,), edf, count, is_penalised = fitted_with(self)
        mean, shares = self.response_mean(eta), rows.frequency / phi
        squares = rows.weight * np.square(rows.y - mean * rows.trials) / np.maximum(self.variance(rows, mean), 1e-300)
        ratio = np.sum(self.deviance(rows, eta, phi) * shares) / np.sum(squares * shares)
        weight = (ratio * max(count - edf, 0) + edf) / count
        least_scale = self.least_scale * is_penalised  # Without penalties nothing can take the place of phi.
        return replace(self, log_scale_weight=float(weight) if 0 < weight < np.inf else 1.0, least_scale=least_scale)

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        log_scale = np.log(phi) + np.log1p(self._shortfall(rows, phi)) / _SHARPNESS
        return (self.deviance(rows, eta, phi) / phi + log_scale * self.log_scale_weight) * -0.5

    def _shortfall(self, rows: Observations, phi: Value) -> Value:
        """Return a power of how far phi is below the least scale of each row at an end of the support, or else zero.

        Such a row has a probability, which is at most 1. As a density it would reward a field for taking phi to zero.
        """
        is_at_end = (rows.y == 0) | (rows.y == self.highest(rows))
        return (is_at_end * (self.least_scale * rows.weight) / phi) ** _SHARPNESS

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        """Read a fractional response at an end of its support as anything within half the `margin` of that end."""
        if self.is_whole:
            return super().bracket(rows, cdf)
        highest = self.highest(rows)
        reached = cdf(rows._replace(y=rows.y.clip(self.margin / 2, highest - self.margin / 2)))
        return np.where(rows.y > 0, reached, 0), np.where(rows.y < highest, reached, 1)


@dataclass(frozen=True)
class QuasiPoisson(QuasiFamily):
    """Counts or amounts with mean μ and variance phi·μ.

    An estimated `phi` is Pearson's. Beside a smooth or random term, zeros cannot draw it much below the smallest
    response above zero, or below 1 for counts. A distribution with the same two moments stands in for new responses.
    For counts it is negative binomial, or binomial if phi is below 1, and for amounts it is gamma.
    """

    link: str = field(default="log", kw_only=True)

    key, label = "quasipoisson", "Quasi-Poisson"
    links = ("log", "identity")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return AMOUNTS._replace(is_discrete=self.is_whole)

    def variance(self, rows: Observations, mean: Floats) -> Value:
        return mean

    def deviance(self, rows: Observations, eta: Value, phi: Value) -> Value:
        link = self.link_function
        return (link.mean(eta) - link.log_mean(eta) * rows.y + (xlogy(rows.y, rows.y) - rows.y)) * (2 * rows.weight)

    def _stand_in(self, rows: Observations, eta: Floats, phi: Value) -> tuple[Floats, Floats, Floats]:
        """Return the mean, the excess of the variance over it as a share of it, and the size of a count."""
        mean, excess = self.response_mean(eta).clip(1e-300, 1e100), phi / rows.weight - 1
        excess = np.where(np.abs(excess) < _LEAST_EXCESS, _LEAST_EXCESS, excess)
        return mean, excess, np.where(excess > 0, mean / excess, np.ceil(mean / -excess))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        mean, excess, size = self._stand_in(rows, eta, phi)
        if not self.is_whole:
            return rng.gamma(mean / (1 + excess), 1 + excess)
        fewer = rng.binomial(size.clip(1, 1e18).astype(np.int64), (mean / size).clip(0, 1))
        return np.where(excess > 0, draw_counts(rng, rng.gamma(size, mean / size)), fewer)

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        mean, excess, size = self._stand_in(rows, eta, phi)
        if not self.is_whole:
            return gammainc(mean / (1 + excess), rows.y / (1 + excess))
        rest, share = (
            np.where(excess > 0, size, size - rows.y),
            np.where(excess > 0, excess / (1 + excess), mean / size),
        )
        return np.where(rest > 0, betaincc(rows.y + 1, rest, share), 1.0)

    def initial_mean(self, rows: Observations) -> Floats:
        return np.asarray(rows.y + 0.1 * (rows.y.mean() or 1))

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (moments.weight * moments.variance / (moments.mean or 1),)


@dataclass(frozen=True)
class QuasiBinomial(QuasiFamily, WithTrials):
    """Proportions, or successes among `trials`, whose variance is `phi` times the binomial's.

    `phi` is estimated as in `QuasiPoisson`. The distribution that stands in for new whole numbers is beta-binomial, or
    binomial if they vary less than that. For other responses it is beta.
    """

    trials: str | Node | None = None
    link: str = field(default="logit", kw_only=True)

    key, label = "quasibinomial", "Quasi-Binomial"
    links = ("logit", "probit", "cloglog", "log", "identity")
    means, has_whole_trials = (0, 1), False

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Support(
            "successes from 0 to the number of trials" if self.trials else "proportions from 0 to 1",
            lambda rows: (rows.y >= 0) & (rows.y <= rows.trials),
            "For counts of successes give their trials, and for counts with no limit use the quasipoisson family.",
            (0, np.inf if self.trials or self.is_whole else 1),
            self.is_whole,
        )

    def highest(self, rows: Observations) -> Value:
        return rows.trials

    def variance(self, rows: Observations, mean: Floats) -> Value:
        return rows.trials * mean * (1 - mean)

    def deviance(self, rows: Observations, eta: Value, phi: Value) -> Value:
        y, trials = rows.y, rows.trials
        saturated = xlogy(y, y) + xlogy(trials - y, trials - y) - xlogy(trials, trials)
        return (saturated - self.link_function.log_sequence(eta, y, trials)) * (2 * rows.weight)

    def _shapes(self, rows: Observations, eta: Floats, phi: Value) -> tuple[Floats, Floats]:
        """Return the shapes of the stand-in's beta distribution."""
        share = (phi / rows.weight - self.is_whole) / np.maximum(rows.trials - self.is_whole, _LEAST_EXCESS)
        precision = 1 / np.clip(share, _LEAST_EXCESS, 0.99) - 1
        mean = self.response_mean(eta).clip(1e-15, 1 - 1e-15)
        return precision * mean, precision * (1 - mean)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        chance = rng.beta(*self._shapes(rows, eta, phi))
        return rng.binomial(np.asarray(rows.trials, dtype=np.int64), chance) if self.is_whole else chance * rows.trials

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        a, b = self._shapes(rows, eta, phi)
        if not self.is_whole:
            return betainc(a, b, np.fmin(rows.y / rows.trials, 1))
        return beta_binomial_cdf(rows.y, rows.trials, a, b, betaln(a, b + rows.trials) - betaln(a, b))

    def initial_mean(self, rows: Observations) -> Floats:
        return (rows.y + 0.05) / (rows.trials + 0.1)

    def perfect_mean(self, rows: Observations) -> Floats:
        return np.clip(rows.y / np.maximum(rows.trials, 1e-300), 1e-300, 1 - 1e-15)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (1.0,)
