from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import betainc

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.poisson import CountFamily, draw_counts
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.cumulative import count_cdf
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import log_rising
from nestla.numerics.calculus.special import softplus
from nestla.parameters.declared import Setting
from nestla.parameters.scales import PRECISION

SIZE = AuxiliaryParameter("phi", PRECISION, "no extra dispersion was found, so the counts are Poisson")
_LARGEST_SIZE = 1e40  # A larger one has a cube that comes near to overflow, and no count could tell the two apart.


@dataclass(frozen=True)
class NegativeBinomial(CountFamily):
    """Counts with mean μ and variance μ + μ²/phi. It tends to the Poisson as `phi` grows."""

    phi: Setting = 1.0

    key, is_orthogonal = "nbinomial", True
    special_cases: ClassVar[tuple[tuple[str, int], ...]] = (("poisson", 1),)
    auxiliaries: ClassVar[tuple[AuxiliaryParameter, ...]] = (SIZE,)

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:
        y, log_mean = rows.y, self._log_count(rows, eta)
        log_spread = softplus(log_mean - np.log(phi))  # of the variance over the mean
        if not np.any(y):
            return log_spread * -phi
        return log_mean * y - log_spread * (phi + y) + log_rising(phi, y)

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return size_from(eta) if auxiliary == SIZE else super().auxiliary_from(auxiliary, eta, moments)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:
        return draw_counts(rng, rng.gamma(phi, self._count(rows, eta).clip(0) / phi))

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        mean = self._count(rows, eta).clip(0, 1e300)
        share, at_zero = mean / (mean + phi), np.exp(-phi * np.log1p(mean / phi))
        return count_cdf(rows.y, at_zero, share, (phi - 1) * share, _beta_cdf, mean, phi)


def size_from(eta: Value) -> Value:
    """Return exp(η), levelled off far beyond the Poisson limit, before its powers overflow and feign information."""
    return 1 / (np.exp(-eta) + 1 / _LARGEST_SIZE)


def _beta_cdf(y: Floats, mean: Floats, phi: Floats) -> Floats:
    """Return the cdf as an incomplete beta function of the smaller of p and 1 - p, which keeps its precision."""
    is_small, share = mean < phi, np.minimum(mean, phi) / (mean + phi)
    tail = betainc(np.where(is_small, y + 1, phi), np.where(is_small, phi, y + 1), share)
    return np.where(is_small, 1 - tail, tail)
