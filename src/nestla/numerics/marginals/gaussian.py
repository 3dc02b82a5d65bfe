"""Marginals that are normal, or mixtures of normals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from nestla.arguments import check_number
from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.calculus.roots import bracketed_newton
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI


@dataclass(frozen=True, eq=False)
class GaussianMarginals:
    """`LatentMarginals` that are normal."""

    mean: Floats
    variance: Floats

    def __post_init__(self) -> None:
        for name in ("mean", "variance"):
            object.__setattr__(self, name, read_only(np.array(getattr(self, name), dtype=np.float64)))
        if self.mean.ndim != 1 or self.mean.shape != self.variance.shape:
            raise ModelValidationError("mean and variance must be one-dimensional, and of one length.")
        if not (np.isfinite(self.mean + self.variance).all() and (self.variance >= 0).all()):
            raise ModelValidationError("mean and variance must be finite, and variance must not be negative.")

    @property
    def std(self) -> Floats:
        """Return the standard deviations."""
        return read_only(np.sqrt(self.variance))

    def quantile(self, probability: float) -> Floats:
        """Return each element's quantile at a probability."""
        return read_only(self.mean + ndtri(check_number(probability, "probability", 0, 1)) * self.std)


class NormalMixture(NamedTuple):
    """Mixtures of c normals for n elements. `weights` is (c,), and the others are (c, n). A NaN element stays NaN."""

    weights: Floats
    means: Floats
    sds: Floats

    @property
    def mean(self) -> Floats:
        return self.weights @ self.means

    @property
    def variance(self) -> Floats:
        return self.weights @ (np.square(self.sds) + np.square(self.means - self.mean))

    def above(self, x: Floats) -> Floats:
        return np.minimum(self.weights @ ndtr((self.means - x) / np.maximum(self.sds, 1e-300)), 1.0)

    def quantile(self, probability: float) -> Floats:
        own, sds = self.means + ndtri(probability) * self.sds, np.maximum(self.sds, 1e-150)
        if self.weights.size == 1:
            return np.asarray(own[0])

        def value_and_derivative(x: Floats) -> tuple[Floats, Floats]:
            densities = np.exp(-0.5 * np.square((x - self.means) / sds) - LOG_ROOT_TWO_PI) / sds
            return 1 - self.above(x) - probability, self.weights @ densities

        ends, tolerance = (own.min(axis=0), own.max(axis=0)), 1e-6 * (self.weights @ sds)
        return bracketed_newton(value_and_derivative, self.weights @ own, ends, tolerance)
