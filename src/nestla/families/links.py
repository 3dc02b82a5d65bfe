"""Link functions. Each computes the log of the mean directly from η, so that the tails stay accurate."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.numerics.calculus.special import (
    finite_exp,
    log_gumbel_cdf,
    log_normal_cdf,
    normal_quantile_of_log,
    softplus,
)

_MEAN_NODES = 16  # Gauss-Hermite nodes; more are slower, and accurate for a larger sd
_NEAREST_END = 1e-3  # A start is at least this share away from a parameter's limit. Nearer, its gradient vanishes.


class Link(ABC):
    """A link function. Every method works elementwise."""

    is_increasing = True

    @abstractmethod
    def eta(self, mean: Floats) -> Floats:
        """Return the link of a mean."""

    @abstractmethod
    def log_mean(self, eta: Value) -> Value:
        """Return the log of the inverse link."""

    def mean(self, eta: Value) -> Value:
        return np.exp(self.log_mean(eta))

    def limits(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the lower and the upper limit of the mean, given those of η."""
        return self.mean(low), self.mean(high)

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
        return normal_quantile_of_log(np.log(mean)) if isinstance(mean, Jet) else special.ndtri(mean)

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


class InversePower(Link):
    """η is 1/mean to some power. The mean is taken to be infinite where η is not positive."""

    is_increasing = False

    def __init__(self, power: float) -> None:
        self._power = power

    def eta(self, mean: Floats) -> Floats:
        return np.maximum(mean, 1e-150) ** -self._power

    def log_mean(self, eta: Value) -> Value:
        return np.log(np.maximum(eta, 0.0)) / -self._power

    def limits(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.mean(high), self.mean(low)

    def averaged_mean(self, eta: Value, sd: Floats | None) -> Value:
        """Return the average to second order in the sd. The exact one is infinite, as a normal error can reach zero."""
        curvature = (1 + self._power) / (2 * self._power**2)
        return self.mean(eta) if sd is None else self.mean(eta) * (1 + curvature * np.square(sd / eta))


class ScaledLogit(Link):
    """η is the logit of a parameter's place between two ends."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._width = low, high - low

    def eta(self, mean: Floats) -> Floats:
        return Logit().eta(np.clip((mean - self._low) / self._width, _NEAREST_END, 1 - _NEAREST_END))

    def mean(self, eta: Value) -> Value:
        return Logit().mean(eta) * self._width + self._low

    def log_mean(self, eta: Value) -> Value:
        return np.log(self.mean(eta))


class LevelledLog(ScaledLogit):
    """η is the log of a parameter's excess over a lower limit, until that levels off near an upper one."""

    def eta(self, mean: Floats) -> Floats:
        excess = np.clip(mean - self._low, _NEAREST_END * self._low, (1 - _NEAREST_END) * self._width)
        return -np.log(1 / excess - 1 / self._width)

    def mean(self, eta: Value) -> Value:
        return super().mean(eta - np.log(self._width))


LINKS: dict[str, Link] = {
    "identity": Identity(),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": ComplementaryLogLog(),
    "inverse": InversePower(1),
    "inverse-squared": InversePower(2),
}
