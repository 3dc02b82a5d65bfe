"""Marginals that are mixtures of skew-normals. Each array has a row per element."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, owens_t

from nestla.arguments import check_number
from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.calculus.roots import bracketed_newton
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI
from nestla.numerics.marginals.base import Skewed

_HALF_NORMAL_MEAN = np.sqrt(2 / np.pi)
_MOST_SKEWNESS = 0.95  # a skew-normal cannot reach 1
_MOST_BETWEEN = 0.5  # the share of variance allowed between components; more makes the mixture multimodal


@dataclass(frozen=True, eq=False)
class SkewNormalMarginals(Skewed):
    """Mixtures of skew-normals, with a column per component."""

    weights: Floats
    location: Floats
    scale: Floats
    shape: Floats

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.scale < 0).any() or (self.weights < 0).any() or not self.weights.any(axis=1).all():
            raise ModelValidationError("scale and weights must not be negative, and each row needs some weight.")
        object.__setattr__(self, "weights", read_only(self.weights / self.weights.sum(axis=1, keepdims=True)))

    @classmethod
    def with_moments(cls, weights: Floats, means: Floats, variances: Floats, skewness: Floats) -> Self:
        """Build the mixtures from each component's weight, mean, variance and skewness, as (elements, components)."""
        ratio = np.cbrt(skewness.clip(-_MOST_SKEWNESS, _MOST_SKEWNESS) / (2 - np.pi / 2))  # of the shift to the sd
        scale = np.sqrt(variances * (1 + ratio**2))
        delta = ratio / np.sqrt(1 + ratio**2) / _HALF_NORMAL_MEAN
        location = means - ratio * np.sqrt(variances)
        return cls(np.broadcast_to(weights, means.shape), location, scale, delta / np.sqrt(1 - delta**2))

    @cached_property
    def _moments(self) -> tuple[Floats, Floats, Floats]:
        shift = self.scale * _HALF_NORMAL_MEAN * self.shape / np.hypot(1, self.shape)
        mean = np.vecdot(self.weights, self.location + shift)
        gap, variance = self.location + shift - mean[:, None], self.scale**2 - shift**2
        third = (2 - np.pi / 2) * shift**3 + 3 * gap * variance + gap**3
        return mean, np.vecdot(self.weights, variance + gap**2), np.vecdot(self.weights, third)

    def _scores(self, x: ArrayLike) -> tuple[Floats, Floats]:
        """Return x standardised for each component, and the scales.

        A scale of zero, for a fixed element, is floored.
        """
        scale = np.maximum(self.scale, 1e-150)
        return ((self._points(x)[..., None] - self.location) / scale).clip(-1e3, 1e3), scale

    def pdf(self, x: ArrayLike) -> Floats:
        """Return each element's density at `x`: one number, one for each element, or a grid for a single element."""
        z, scale = self._scores(x)
        return read_only(
            np.vecdot(self.weights, 2 * np.exp(-z * z / 2 - LOG_ROOT_TWO_PI) * ndtr(self.shape * z) / scale)
        )

    def cdf(self, x: ArrayLike) -> Floats:
        """Return each element's probability of lying below `x`."""
        z, _ = self._scores(x)
        below = ndtr(z) - 2 * owens_t(z, self.shape) if self.shape.any() else ndtr(z)
        return read_only(np.vecdot(self.weights, below).clip(0, 1))

    def quantile(self, probability: float) -> Floats:
        """Return each element's quantile at a probability."""
        score = ndtri(check_number(probability, "probability", 0, 1))
        reach = (abs(score) + 1) * self.scale
        ends = (self.location - reach).min(axis=1), (self.location + reach).max(axis=1)
        start, tolerance = self.mean + score * self.std, 1e-6 * self.std
        return read_only(bracketed_newton(lambda x: (self.cdf(x) - probability, self.pdf(x)), start, ends, tolerance))


def blended(weights: Floats, means: Floats, variances: Floats, thirds: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the means, variances and skewness of overlapping components with the same first three moments.

    A few components stand for a continuum, so their mixture would be falsely multimodal if they lay far apart.
    `weights` is (c,), and the other arrays are (elements, c).
    """
    gaps = means - (means @ weights)[:, None]
    between, within = (np.square(gaps) @ weights)[:, None], (variances @ weights)[:, None]
    kept = np.sqrt(np.minimum(_MOST_BETWEEN * (between + within) / np.maximum(between, 1e-300), 1))
    widened = variances + (1 - kept**2) * between
    lost = ((1 - kept**3) * gaps**3 + 3 * (1 - kept) * gaps * variances) @ weights
    return means - (1 - kept) * gaps, widened, (thirds + lost[:, None]) / np.maximum(widened, 1e-200) ** 1.5
