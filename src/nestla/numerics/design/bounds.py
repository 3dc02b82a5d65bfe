"""A reparameterisation that keeps some coefficients within bounds, so that the engines need no inequalities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from nestla.numerics.arrays import Floats, Ints, Mask, require, require_shape


class Bounds(NamedTuple):
    """β = base + scale · f(γ) at b `places`, where f is exp, or expit for an interval.

    The engines see x, with γ = `rotation` @ x, so that a penalty's null space can lie along its axes. `rotation` is (b,
    b), and the other fields are (b,).
    """

    places: Ints
    rotation: Floats  # orthogonal
    base: Floats
    scale: Floats
    is_interval: Mask
    is_uniform: Mask  # β has a flat prior, whose density in γ is |dβ/dγ|

    @classmethod
    def multiples(cls, rotation: Floats, scale: float) -> "Bounds":
        """Return bounds that make a block's first coefficients positive multiples of `scale`, with a prior on γ."""
        size = len(rotation)
        return cls(np.arange(size), rotation, np.zeros(size), np.full(size, scale), *np.zeros((2, size), dtype=bool))

    @classmethod
    def uniform(cls, places: Ints, base: Floats, scale: Floats, is_interval: Mask) -> "Bounds":
        """Return bounds on separate coefficients, each with a flat prior on its range. All arguments are (b,)."""
        for values in (base, scale, is_interval):
            require_shape(values, np.unique(places).size)
        require(places.size == base.size > 0 and scale.all(), "each bounded coefficient needs one range")
        return cls(places, np.eye(places.size), base, scale, is_interval, np.ones(places.size, dtype=bool))

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, "Bounds"]]) -> "Bounds":
        """Join the bounds of several blocks, each given with the index of its first coefficient."""
        places, rotations, *others = zip(
            *(part._replace(places=start + part.places) for start, part in parts), strict=True
        )
        return cls(np.concatenate(places), block_diag(*rotations), *map(np.concatenate, others))

    def apply(self, x: Floats) -> Floats:
        """Return x, of shape (p,) or (p, k), with its bounded entries replaced by β."""
        gamma, values = self._gamma(x), x.copy()
        values[self.places] = (self.base + self.scale * np.where(self.is_interval, expit(gamma), np.exp(gamma))).T
        return values

    def jacobian(self, x: Floats) -> Floats:
        """Return ∂β/∂x among the `places`, with shape (b, b)."""
        return self._first_derivatives(self._gamma(x))[:, None] * self.rotation

    def log_prior(self, x: Floats) -> Floats:
        """Return the log density in γ of the coefficients with a flat prior on β, which is their log Jacobian."""
        gamma = self._gamma(x)
        return np.asarray((gamma - 2 * self.is_interval * np.logaddexp(0, gamma)) @ self.is_uniform)

    def pulled_back(self, x: Floats, gradients: Floats) -> Floats:
        """Return the gradient in x of `log_prior` plus a function with the given gradient in β, (p,) or (p, k)."""
        gamma, pulled = self._gamma(x), gradients.copy()
        own = self._first_derivatives(gamma) * gradients[self.places].T + self.is_uniform * (1 - 2 * self._share(gamma))
        pulled[self.places] = (own @ self.rotation).T
        return pulled

    def bend(self, x: Floats, gradient: Floats, convex: bool = False) -> Floats:
        """Return what the map and `log_prior` add to the negative Hessian, (b, b), given the gradient in x, (p,)."""
        second = self._higher_derivatives(self._share(self._gamma(x)), gradient)[0]
        return self.rotation.T * (np.abs(second) if convex else second) @ self.rotation

    def log_det_gradient(
        self, x: Floats, gradient: Floats, hessian: Floats, covariance: Floats
    ) -> tuple[Floats, Floats]:
        """Return what the map adds to the gradient of ½ log|H| in x, and a vector w, both (p,).

        Any other change -f in the gradient adds w·f to ½ log|H|. `hessian` and `covariance` are the columns of H and Σ
        at the `places`, with shape (p, b).
        """
        share, rotation = self._share(self._gamma(x)), self.rotation
        second, third = self._higher_derivatives(share, gradient)
        straight = hessian @ rotation.T  # the Hessian as if the map were its tangent, between x and γ
        straight[self.places] -= rotation.T * second
        across = covariance @ rotation.T
        ratio, variances = 1 - 2 * share, np.vecdot(rotation, across[self.places].T)
        added, weights = straight @ (0.5 * ratio * variances), np.zeros(x.size)
        added[self.places] += (ratio * np.vecdot(straight.T, across.T) + 0.5 * third * variances) @ rotation
        weights[self.places] = (0.5 * ratio * variances) @ rotation
        return added, weights

    def _higher_derivatives(self, share: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        """Return -(β″g + P″) and -(β‴g + P‴) in each γ, where g is the gradient in β and P is `log_prior`."""
        ratio, spread = 1 - 2 * share, share * (1 - share)
        own, of_prior = self.rotation @ gradient[self.places] - self.is_uniform * ratio, 2 * spread * self.is_uniform
        return of_prior - ratio * own, of_prior * ratio - (1 - 6 * spread) * own

    def _gamma(self, x: Floats) -> Floats:
        return x[self.places].T @ self.rotation.T

    def _share(self, gamma: Floats) -> Floats:
        return np.where(self.is_interval, expit(gamma), 0.0)

    def _first_derivatives(self, gamma: Floats) -> Floats:
        return self.scale * np.where(self.is_interval, expit(gamma) * expit(-gamma), np.exp(gamma))
