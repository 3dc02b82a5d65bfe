from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from nestla.families.base import REALS, AuxiliaryParameter, Family, Moments, Observations
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import Tails, normal_tails
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI
from nestla.parameters.declared import Setting
from nestla.parameters.scales import STANDARD_DEVIATION

SIGMA = AuxiliaryParameter("sigma", STANDARD_DEVIATION, "the terms account for all of the variation", is_scale=True)

# A predicted sigma stays above this share of the constant one. A lower floor admits a wider range of noise, but if
# some rows have none at all, their weights then swamp the others' in rounding.
_SIGMA_FLOOR = 1e-6
# Rounded responses can tie with no noise between them, so there the floor rises to this share of the rounding step, or
# of the constant sigma if that is less. A lower floor lets the fit chase ties, and a higher one hides small noise.
_ROUNDING_FLOOR = 0.03


@dataclass(frozen=True)
class LocationFamily(Family):
    """The base class of the families with symmetric errors around the mean."""

    sigma: Setting = 1.0
    link: str = field(default="identity", kw_only=True)
    sigma_floor: float = field(default=_SIGMA_FLOOR, kw_only=True, repr=False)  # a share of the response's sd

    support, means = REALS, (-np.inf, np.inf)

    def given_constant_fit(
        self, estimates: Mapping[str, float], has_no_noise: bool, moments: Moments, responses: Floats
    ) -> Self:
        """Tie the floor to the noise. The response's own spread can be far larger, from signal or from an outlier."""
        sigma, gaps = estimates["sigma"], np.diff(np.sort(responses))
        step = 0.0 if gaps.all() else float(gaps[gaps > 0].min(initial=sigma))
        # A constant sigma at its limit is already as small as rounding allows.
        floor = sigma if has_no_noise else max(_SIGMA_FLOOR * sigma, _ROUNDING_FLOOR * step)
        return replace(self, sigma_floor=floor / self.initial_auxiliaries(moments)[0])

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        """Return sigma, with a floor that keeps the likelihood bounded where some rows have no noise at all."""
        if auxiliary != SIGMA:
            return super().auxiliary_from(auxiliary, eta, moments)
        return np.exp(eta) + self.sigma_floor * self.initial_auxiliaries(moments)[0]


@dataclass(frozen=True)
class Gaussian(LocationFamily):
    """Normal errors with standard deviation `sigma`."""

    key = "gaussian"
    links = ("identity", "log", "inverse")
    auxiliaries = (SIGMA,)
    weights_divide_dispersion, is_orthogonal = True, True
    class_with_noise = "gaussian location-scale"

    def log_density(self, rows: Observations, eta: Value, sigma: Value) -> Value:
        return np.square((self.link_function.mean(eta) - rows.y) / sigma) * (-0.5 * rows.weight) - np.log(sigma)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return rng.normal(self.response_mean(eta), sigma / np.sqrt(rows.weight))

    def cdf(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return ndtr((rows.y - self.response_mean(eta)) * np.sqrt(rows.weight) / sigma)

    def log_tails(self, rows: Observations, eta: Value, sigma: Value) -> Tails:
        return normal_tails((rows.y - self.link_function.mean(eta)) * np.sqrt(rows.weight) / sigma)

    def log_constant(self, rows: Observations) -> Value:
        return 0.5 * np.log(rows.weight) - LOG_ROOT_TWO_PI

    def initial_mean(self, rows: Observations) -> Floats:
        return rows.y if self.link == "identity" else np.maximum(rows.y, 0.01 * np.abs(rows.y).mean())

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (np.sqrt(moments.variance * moments.weight),)

    def deviance(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return rows.weight * np.square(rows.y - self.link_function.mean(eta))

    @property
    def is_least_squares(self) -> bool:
        return self.link == "identity"
