"""Link functions. Each computes the log of the mean directly from η, so that the tails stay accurate."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.numerics.calculus.special import finite_exp, log_gumbel_cdf, log_normal_cdf, softplus

_MEAN_NODES = 16  # Gauss-Hermite nodes; more are slower, and accurate for a larger sd


class Link(ABC):
    """A link function. Every method works elementwise."""

    @abstractmethod
    def eta(self, mean: Floats) -> Floats:
        """Return the link of a mean."""

    @abstractmethod
    def log_mean(self, eta: Value) -> Value:
        """Return the log of the inverse link."""

    def mean(self, eta: Value) -> Value:
        return np.exp(self.log_mean(eta))

    def log_complement(self, eta: Value) -> Value:
        """Return log(1 - mean)."""
        return np.log(-np.expm1(self.log_mean(eta)))

    def log_sequence(self, eta: Value, successes: Floats, trials: Floats | float) -> Value:
        """Return the binomial log probability, without the binomial coefficient."""
        return self.log_mean(eta) * successes + self.log_complement(eta) * (trials - successes)

    def averaged_mean(self, eta: Value, sd: Floats | None) -> Value:
        """Return the mean averaged over a normal error in η with the given sd, or the plain mean if that is None."""
        if sd is None:
            return self.mean(eta)
        return sum(self.mean(eta + z * sd) * np.exp(log) for z, log in zip(*normal_nodes(_MEAN_NODES), strict=True))

    def fitted_mean(self, eta_mean: Floats, eta_variance: Floats) -> Value:
        """Return the declarative API's `fitted_mean`, which is a plug-in value unless the link has a closed form."""
        return self.mean(eta_mean)


class Identity(Link):
    def eta(self, mean: Floats) -> Floats:
        return mean

    def mean(self, eta: Value) -> Value:
        return eta

    def log_mean(self, eta: Value) -> Value:
        return np.log(eta)


class Log(Link):
    def eta(self, mean: Floats) -> Floats:
        return np.log(mean)

    def log_mean(self, eta: Value) -> Value:
        return eta

    def fitted_mean(self, eta_mean: Floats, eta_variance: Floats) -> Value:
        return np.exp(eta_mean + eta_variance / 2)


class Logit(Link):
    def eta(self, mean: Floats) -> Floats:
        return np.log(mean / (1 - mean))

    def log_mean(self, eta: Value) -> Value:
        return -softplus(-eta)

    def log_complement(self, eta: Value) -> Value:
        return -softplus(eta)

    def log_sequence(self, eta: Value, successes: Floats, trials: Floats | float) -> Value:
        return eta * successes - softplus(eta) * trials


class Probit(Link):
    def eta(self, mean: Floats) -> Floats:
        return special.ndtri(mean)

    def log_mean(self, eta: Value) -> Value:
        return log_normal_cdf(eta)

    def log_complement(self, eta: Value) -> Value:
        return log_normal_cdf(-eta)


class ComplementaryLogLog(Link):
    def eta(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))

    def log_mean(self, eta: Value) -> Value:
        return log_gumbel_cdf(eta)

    def log_complement(self, eta: Value) -> Value:
        return -finite_exp(eta)


LINKS: dict[str, Link] = {
    "identity": Identity(),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": ComplementaryLogLog(),
}
