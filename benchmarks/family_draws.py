"""Draws from the distributions that NumPy lacks, written apart from the families that are tested on them."""

from collections.abc import Callable

import numpy as np
from scipy import stats
from scipy.special import expit, gammaln, softmax

Generator = np.random.Generator


def com_poisson(rng: Generator, mean: np.ndarray, phi: np.ndarray | float) -> np.ndarray:
    """Return counts with this mean, from a table of their probabilities whose rate is found by Newton's method."""
    counts = np.arange(30 + np.max(mean + 12 * np.sqrt(mean * phi) + 10 * phi))[:, None]
    log_rate, log_weights = np.log(mean) / np.where(mean > 1, phi, 1), -gammaln(counts + 1) / phi
    for _ in range(12):
        shares = softmax(counts * log_rate + log_weights, axis=0)
        reached = counts[:, 0] @ shares
        log_rate += np.clip(np.log(mean / reached) * reached / (counts[:, 0] ** 2 @ shares - reached**2), -1, 1)
    return (shares.cumsum(axis=0) < rng.random(mean.size)).sum(axis=0)


def above(rng: Generator, law: stats.rv_discrete | stats.rv_continuous, low: np.ndarray | float = 0.0) -> np.ndarray:
    """Return a draw from each of SciPy's frozen distributions, given that it is above `low`."""
    beyond = law.sf(low)
    return law.isf(beyond * rng.uniform(1e-9, 1 - 1e-9, beyond.shape))


def nbinomial(mean: np.ndarray, size: np.ndarray | float) -> stats.rv_discrete:
    return stats.nbinom(size, size / (size + mean))


# Each gives the distribution of a hurdle's positive part, from exp(η) and a precision.
PAST_A_HURDLE: dict[str, Callable] = {
    "poisson": lambda mean, _: stats.poisson(mean),
    "nbinomial": nbinomial,
    "gamma": lambda mean, phi: stats.gamma(phi, scale=mean / phi),
    "lognormal": lambda median, phi: stats.lognorm(phi**-0.5, scale=median),
}


def ordered_beta(rng: Generator, eta: np.ndarray, phi: np.ndarray | float, cuts: tuple[float, float]) -> np.ndarray:
    latent, inside = rng.logistic(eta), rng.beta(expit(eta) * phi, expit(-eta) * phi).clip(1e-12, 1 - 1e-12)
    return np.select([latent < cuts[0], latent > cuts[1]], [0.0, 1.0], inside)


def shash(z: np.ndarray, skew: np.ndarray | float, tail: float) -> np.ndarray:
    """Return the standard sinh-arcsinh errors that have these normal scores."""
    return tail * np.sinh((np.arcsinh(z) + skew) / tail)
