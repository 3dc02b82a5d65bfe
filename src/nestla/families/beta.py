from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import betainc

from nestla.families.base import PROPORTIONS, AuxiliaryParameter, Family, Moments, Observations
from nestla.families.tails import summed_tails
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.calculus.probabilities import Tails
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, stirling_error
from nestla.parameters.declared import Setting
from nestla.parameters.scales import PRECISION


@dataclass(frozen=True)
class Beta(Family):
    """Proportions with mean μ and variance μ(1 - μ)/(1 + phi) (Ferrari and Cribari-Neto 2004)."""

    phi: Setting = 1.0
    link: str = field(default="logit", kw_only=True)

    key = "beta"
    links: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog")
    support, is_orthogonal = PROPORTIONS, False
    auxiliaries = (AuxiliaryParameter("phi", PRECISION, "the terms account for all of the variation", is_scale=True),)

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        def side(log_share: Value, log_observed: Floats) -> Value:
            shape = np.exp(log_share) * phi
            return 0.5 * log_share - shape * (log_share - log_observed) - stirling_error(shape)

        link = self.link_function
        sides = side(link.log_mean(eta), np.log(rows.y)) + side(link.log_complement(eta), np.log1p(-rows.y))
        return sides + (0.5 * np.log(phi) + stirling_error(phi))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return rng.beta(phi * self.response_mean(eta), phi * np.exp(self.link_function.log_complement(eta)))

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        return betainc(phi * self.response_mean(eta), phi * np.exp(self.link_function.log_complement(eta)), rows.y)

    def log_tails(self, rows: Observations, eta: Value, phi: Value) -> Tails:
        """Sum an upper tail as the lower one of 1 - y, since floats cannot follow a density that is infinite at 1."""
        is_upper, link = Beta.cdf(self, rows, value_of(eta), value_of(phi)) > 0.5, self.link_function
        log_odds = (link.log_mean(eta) - link.log_complement(eta)) * np.where(is_upper, -1.0, 1.0)
        near, far = summed_tails(Beta(), rows._replace(y=np.where(is_upper, 1 - rows.y, rows.y)), [log_odds, phi])
        return Tails(where(is_upper, far, near), where(is_upper, near, far))

    def log_constant(self, rows: Observations) -> Value:
        return -np.log(rows.y) - np.log1p(-rows.y) - LOG_ROOT_TWO_PI

    def initial_mean(self, rows: Observations) -> Floats:
        return np.clip(rows.y, 1e-3, 1 - 1e-3)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (max(moments.mean * (1 - moments.mean) / moments.variance - 1, 0.5),)

    def deviance(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        """Return the absolute deviance. It can be negative, as a mean of y does not quite maximise this density."""
        return np.abs(super().deviance(rows, eta, phi))
