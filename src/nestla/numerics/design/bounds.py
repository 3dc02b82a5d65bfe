"""The coefficient map, which keeps some coefficients within bounds, so that no engine meets an inequality."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from nestla.numerics.arrays import Floats, Ints, Mask


class Bounds(NamedTuple):
    """β = base + scale · f(γ) at some `places`, where f is exp, or expit for an interval.

    The engines see x, with γ = `rotation` @ x, so that a penalty's null space can lie along its axes.
    """

    places: Ints
    rotation: Floats  # orthogonal
    base: Floats
    scale: Floats
    is_interval: Mask
    is_uniform: Mask  # β has a flat prior, whose density in γ is |dβ/dγ|

    @classmethod
    def multiples(cls, rotation: Floats, scale: float) -> "Bounds":
        """The first coefficients of a block are positive multiples of `scale`, and have a prior in γ."""
        size = len(rotation)
        return cls(np.arange(size), rotation, np.zeros(size), np.full(size, scale), *np.zeros((2, size), dtype=bool))

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, "Bounds"]]) -> "Bounds":
        """Each part comes with the place of its block."""
        places, rotations, *others = zip(
            *(part._replace(places=start + part.places) for start, part in parts), strict=True
        )
        return cls(np.concatenate(places), block_diag(*rotations), *map(np.concatenate, others))

    def apply(self, x: Floats) -> Floats:
        """β for a vector, or for each column of a matrix. Other entries are kept."""
        gamma, values = self._gamma(x), x.copy()
        values[self.places] = (self.base + self.scale * np.where(self.is_interval, expit(gamma), np.exp(gamma))).T
        return values

    def jacobian(self, x: Floats) -> Floats:
        """∂β/∂x among the `places`."""
        return self._slopes(self._gamma(x))[:, None] * self.rotation

    def log_prior(self, x: Floats) -> Floats:
        """Of the uniform coefficients. That of an interval is a logit row with one success and one failure."""
        gamma = self._gamma(x)
        return np.asarray((gamma - 2 * self.is_interval * np.logaddexp(0, gamma)) @ self.is_uniform)

    def pulled_back(self, x: Floats, gradients: Floats) -> Floats:
        """The gradient in x of `log_prior` plus a function whose gradient in β is given, for each column."""
        gamma, pulled = self._gamma(x), gradients.copy()
        own = self._slopes(gamma) * gradients[self.places].T + self.is_uniform * (1 - 2 * self._share(gamma))
        pulled[self.places] = (own @ self.rotation).T
        return pulled

    def bend(self, x: Floats, gradient: Floats, convex: bool = False) -> Floats:
        """What the map and `log_prior` add to a negative Hessian among the `places`, given the whole gradient in x."""
        bends = self._bends(self._share(self._gamma(x)), gradient)[0]
        return self.rotation.T * (np.abs(bends) if convex else bends) @ self.rotation

    def pull(self, x: Floats, gradient: Floats, hessian: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        """What the map adds to the gradient of ½ log|H| in x. The matrices are given by their columns at the `places`.

        Also w, for which any other change in the gradient, by -f, adds w·f to ½ log|H|.
        """
        share, rotation = self._share(self._gamma(x)), self.rotation
        bends, third = self._bends(share, gradient)
        straight = hessian @ rotation.T  # the Hessian as if the map were its tangent, between x and γ
        straight[self.places] -= rotation.T * bends
        across = covariance @ rotation.T
        ratio, variances = 1 - 2 * share, np.vecdot(rotation, across[self.places].T)
        pull, weights = straight @ (0.5 * ratio * variances), np.zeros(x.size)
        pull[self.places] += (ratio * np.vecdot(straight.T, across.T) + 0.5 * third * variances) @ rotation
        weights[self.places] = (0.5 * ratio * variances) @ rotation
        return pull, weights

    def _bends(self, share: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        """-(β″g + P″) and -(β‴g + P‴) in each γ, where g is the gradient in β and P is `log_prior`."""
        ratio, spread = 1 - 2 * share, share * (1 - share)
        own, of_prior = self.rotation @ gradient[self.places] - self.is_uniform * ratio, 2 * spread * self.is_uniform
        return of_prior - ratio * own, of_prior * ratio - (1 - 6 * spread) * own

    def _gamma(self, x: Floats) -> Floats:
        return x[self.places].T @ self.rotation.T

    def _share(self, gamma: Floats) -> Floats:
        return np.where(self.is_interval, expit(gamma), 0.0)

    def _slopes(self, gamma: Floats) -> Floats:
        return self.scale * np.where(self.is_interval, expit(gamma) * expit(-gamma), np.exp(gamma))
