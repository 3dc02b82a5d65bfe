"""Taking each row's own part out of the posterior of its predictors."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.results.prediction.predictors import Predictors

# If the other rows give less than this share of what is known of a row's predictor, they cannot predict it.
LEAST_SHARE = 1e-4


class Cavity(NamedTuple):
    """What the other rows say of each."""

    predictors: Predictors
    log_scale: Floats  # minus the log of the stand-in's mean under that
    share: Floats


class Site(NamedTuple):
    """A row's predictors are η + root · ξ for standard normal ξ, and its density has the stand-in exp(aᵀξ - ½ξᵀbξ)."""

    eta: Floats
    root: Floats
    a: Floats
    b: Floats

    @classmethod
    def of(cls, eta: Floats, forms: Sequence[Floats], slopes: Sequence[Floats], weights: Sequence[Floats]) -> "Site":
        """`forms` and the curvature's `weights` have an entry for each pair of predictors."""
        size, count = eta.shape

        def symmetric(entries: Sequence[Floats]) -> Floats:
            matrices = np.empty((count, size, size))
            for (k, m), entry in zip(_pairs(size), entries, strict=True):
                matrices[:, k, m] = matrices[:, m, k] = entry
            return matrices

        variances, axes = _eigh(symmetric(forms) * (1 + np.eye(size)) / 2)
        root = axes * np.sqrt(variances.clip(0))[:, None]
        a = np.einsum("rkm,kr->rm", root, [np.broadcast_to(slope, count) for slope in slopes])
        return cls(eta, root, a, root.mT @ symmetric(weights) @ root)

    def take(self, rows: Ints) -> "Site":
        return Site(self.eta[:, rows], self.root[rows], self.a[rows], self.b[rows])

    def strength(self, unit: float) -> Floats:
        """How far each row's integrands are from constant: the largest of its predictors' spread and its pulls."""
        spread, pull, bend = (np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in self[1:])
        return np.maximum(spread / unit, np.maximum(pull, np.sqrt(bend)))

    def removed(self) -> Cavity:
        size = len(self.eta)
        rest, turn = _eigh(np.eye(size) - self.b)  # the precision without the row
        kept, pull = rest.clip(1e-12), np.einsum("rkm,rk->rm", turn, self.a)
        without = self.root @ turn / np.sqrt(kept)[:, None]
        covariance = without @ without.mT
        forms = {(k, m): covariance[:, k, m] * (1 + (m > k)) for k, m in _pairs(size)}
        predictors = Predictors(self.eta - np.einsum("rkm,rm->kr", without, pull / np.sqrt(kept)), forms)
        return Cavity(predictors, 0.5 * (np.log(kept) - pull**2 / kept).sum(axis=1), rest[:, 0])


def _pairs(size: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(size), 2))


def _eigh(matrices: Floats) -> tuple[Floats, Floats]:
    """LAPACK is slow to be called on a million single numbers."""
    return (matrices[:, 0], np.ones_like(matrices)) if matrices.shape[1] == 1 else np.linalg.eigh(matrices)
