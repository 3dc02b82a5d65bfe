"""The exact distributions of every family, against which the tests of families and of their wrappers compare."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.special import expit, gammaln, logsumexp, softmax

from nestla.families import FAMILIES
from nestla.families.base import Observations

MEANS, TRIALS, WEIGHTS = np.array([0.1, 0.4, 0.55, 0.8]), np.array([1.0, 5, 12, 40]), np.array([0.5, 1, 2, 3])
DISPERSION, ZERO, POWER, DF, CUTS, SKEW, TAIL, SHAPE = 1.7, 0.3, 1.4, 3.5, (-0.6, 0.2, 1.5), 0.5, 0.8, 0.15
LAWS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
ETA = {"identity": lambda m: m, "log": np.log, "inverse": np.reciprocal, "inverse-squared": lambda m: m**-2}
ETA |= {link: law.ppf for link, law in LAWS.items()}
DISPERSIONS = {
    "bernoulli": [], "binomial": [], "poisson": [], "student-t": [DISPERSION, DF], "tweedie": [DISPERSION, POWER],
    "zero-inflated-poisson": [ZERO], "zero-inflated-nbinomial": [DISPERSION, ZERO], "ordinal": CUTS,
    "hurdle-poisson": [ZERO], **{f"hurdle-{key}": [DISPERSION, ZERO] for key in ("nbinomial", "gamma")},
    "hurdle-lognormal": [0.6, ZERO], "lognormal": [0.6], "ordered-beta": [DISPERSION, CUTS[0], CUTS[2]],
    "multinomial": CUTS[:2], "shash": [DISPERSION, SKEW, TAIL], "gev": [DISPERSION, SHAPE],
}  # fmt: skip


class Tabulated(NamedTuple):
    """Counts from 0, with a column of probabilities for each row."""

    shares: np.ndarray

    def pmf(self, y):
        return self.shares[y.astype(int), range(4)]

    def cdf(self, y):
        return self.shares.cumsum(axis=0)[y.astype(int), range(4)]

    def ppf(self, p):
        return (self.shares.cumsum(axis=0) < p).sum(axis=0) * 1.0

    def mean(self):
        return np.arange(len(self.shares)) @ self.shares


def com_poisson(mean, phi, most=200):
    counts = np.arange(most)

    def shares(log_rate):
        return softmax(counts * log_rate - gammaln(counts + 1) / phi)

    return shares(optimize.brentq(lambda a: np.log(shares(a) @ counts / mean), -40, 40 / phi, xtol=1e-14))


class Shash(stats.rv_continuous):
    def _cdf(self, z):
        return stats.norm.cdf(np.sinh(TAIL * np.arcsinh(z / TAIL) - SKEW))

    def _pdf(self, z):
        angle = TAIL * np.arcsinh(z / TAIL) - SKEW
        return stats.norm.pdf(np.sinh(angle)) * np.cosh(angle) / np.hypot(1, z / TAIL)

    def _ppf(self, p):
        return TAIL * np.sinh((np.arcsinh(stats.norm.ppf(p)) + SKEW) / TAIL)

    def _stats(self):
        return 0.848093785145, None, None, None  # gamlss.dist: the integral of y * dSHASHo2(y, 0, 1, 0.5, 0.8)


def distribution(key, link, weights=WEIGHTS):
    """SciPy's distribution of the four rows, for a family that has no extra mass at an end."""
    size, eta = MEANS / DISPERSION, ETA[link](MEANS)
    shapes = MEANS * DISPERSION, (1 - MEANS) * DISPERSION
    return {
        "gaussian": lambda: stats.norm(MEANS, DISPERSION / np.sqrt(weights)),
        "bernoulli": lambda: stats.bernoulli(MEANS),
        "binomial": lambda: stats.binom(TRIALS, MEANS),
        "poisson": lambda: stats.poisson(MEANS),
        "nbinomial": lambda: stats.nbinom(DISPERSION, DISPERSION / (DISPERSION + MEANS)),
        "gamma": lambda: stats.gamma(DISPERSION * weights, scale=MEANS / (DISPERSION * weights)),
        "beta": lambda: stats.beta(*shapes),
        "student-t": lambda: stats.t(DF, MEANS, DISPERSION),
        "beta-binomial": lambda: stats.betabinom(TRIALS, *shapes),
        "nbinomial1": lambda: stats.nbinom(size, 1 / (1 + DISPERSION)),
        "com-poisson": lambda: Tabulated(np.transpose([com_poisson(mean, DISPERSION) for mean in MEANS])),
        "lognormal": lambda: stats.lognorm(0.6 / np.sqrt(weights), scale=MEANS),
        "inverse-gaussian": lambda: stats.invgauss(MEANS * DISPERSION / weights, scale=weights / DISPERSION),
        "shash": lambda: Shash()(MEANS, DISPERSION),
        "gev": lambda: stats.genextreme(-SHAPE, MEANS, DISPERSION),
        "ordinal": lambda: Tabulated(np.diff(LAWS[link].cdf(np.c_[[-np.inf, *CUTS, np.inf]] - eta), axis=0)),
        "multinomial": lambda: Tabulated(softmax(np.broadcast_arrays(0, eta, *CUTS[:2]), axis=0)),
    }[key]()


def poisson_gamma(y, mean, phi, power):
    """The Tweedie log density and distribution function, summed over the number of amounts."""
    rate, shape = mean ** (2 - power) / (phi * (2 - power)), (2 - power) / (power - 1)
    counts = np.arange(1, 400 + 3 * np.max(rate))[:, None]
    weights = stats.poisson.logpmf(counts, rate)
    total = stats.gamma(counts * shape, scale=phi * (power - 1) * mean ** (power - 1))
    density = np.where(y > 0, logsumexp(weights + total.logpdf(np.where(y > 0, y, 1)), axis=0), -rate)
    return density, np.exp(-rate) + (np.exp(weights) * total.cdf(y)).sum(axis=0)


def exact(key, link):
    """Some responses, with their log density, distribution function and mean."""
    if key == "tweedie":
        y = np.array([0.7, 0, 0.01, 4])
        return y, *poisson_gamma(y, MEANS, DISPERSION / WEIGHTS, POWER), MEANS
    if key == "ordered-beta":
        y, inside = np.array([0.3, 0, 1, 0.9]), distribution("beta", link)
        zero, one = expit(CUTS[0] - ETA[link](MEANS)), expit(ETA[link](MEANS) - CUTS[2])
        density = np.select([y == 0, y == 1], [zero, one], (1 - zero - one) * inside.pdf(y))
        return (
            y,
            np.log(density),
            zero + (1 - zero - one) * inside.cdf(y) + one * (y == 1),
            one + (1 - zero - one) * MEANS,
        )
    base = key.removeprefix("zero-inflated-").removeprefix("hurdle-")
    law, zero = distribution(base, link, WEIGHTS if base == key else 1), ZERO * (base != key)
    hidden = law.cdf(0) if key.startswith("hurdle") else 0
    y = law.ppf(hidden + (1 - hidden) * np.array([0.95, 0.2, 0.6, 0.99]))
    y[1] *= not key.startswith("hurdle")
    is_discrete, share = hasattr(getattr(law, "dist", law), "pmf"), (1 - zero) / (1 - hidden)
    density = (law.pmf if is_discrete else law.pdf)(y) * share
    density = np.where(y == 0, zero + (0 if key.startswith("hurdle") else density), density)
    mean = distribution(base, link, 1).mean() if base == "lognormal" else law.mean()
    return y, np.log(density), zero + share * (law.cdf(y) - hidden), share * mean


def example(kind, link):
    """A family, the four rows' trials and weights, and the values of its parameters."""
    arguments = {"ordinal": [range(4)], "multinomial": [range(4)]}.get(kind.key, [])
    has_trials = kind.key in ("binomial", "beta-binomial", "quasibinomial")
    family = kind(trials="n", link=link) if has_trials else kind(*arguments, link=link)
    rows = Observations(np.ones(4), TRIALS if has_trials else 1.0, WEIGHTS if family.weights_divide_dispersion else 1.0)
    return family, rows, [ETA[link](MEANS), *DISPERSIONS.get(kind.key, [DISPERSION])]


EVERY_LINK = [(kind, link) for kind in FAMILIES for link in kind.links]
WITH_LIKELIHOOD = [(kind, link) for kind, link in EVERY_LINK if kind.has_likelihood]


def named(case):
    return f"{case[0].key}-{case[1]}"
