"""Cavity distributions approximate the leave-one-out posterior of each row's predictors (Vehtari et al. 2016)."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.results.prediction.predictors import Forms, Predictors

# A row whose cavity keeps less than this share of the posterior precision counts as unpredictable from the other rows.
# A lower value scores more rows, but with cavities that are mostly rounding error.
LEAST_SHARE = 1e-4
# Where the noise is all but zero, a row outweighs the others however well they predict it. So a share down to this is
# accepted if the cavity's sd is within the next limit, in units of the predictor, which a vague prior's never is.
_LEAST_EXACT_SHARE = 1e-11
WIDEST_SD = 10.0


class Cavity(NamedTuple):
    """The posterior of each row's predictors with that row's site divided out."""

    predictors: Predictors
    log_scale: Floats  # (n,) minus the log of the site's mean under the cavity
    share: Floats  # (n,) the cavity's precision over the posterior's, in the direction where that is least

    def is_informed(self, unit: float) -> Mask:
        """Mark the rows that the other rows can predict, given the natural scale of the main predictor."""
        is_narrow = self.predictors.forms[0, 0] < (WIDEST_SD * unit) ** 2
        return np.asarray(self.share > np.where(is_narrow, _LEAST_EXACT_SHARE, LEAST_SHARE))


class Site(NamedTuple):
    """The Gaussian factor that approximates each row's likelihood, in whitened coordinates.

    Under the posterior a row's predictors are η + root · ξ for standard normal ξ, and its site is exp(aᵀξ - ½ξᵀbξ).
    """

    eta: Floats  # (K, n)
    root: Floats  # (n, K, K)
    a: Floats  # (n, K)
    b: Floats  # (n, K, K)

    @classmethod
    def of(cls, eta: Floats, forms: Sequence[Floats], gradients: Sequence[Floats], weights: Sequence[Floats]) -> "Site":
        """Return the sites at `eta` (K, n), from the K gradients (n,) of the log density.

        `forms` and `weights` hold an array (n,) for each pair k ≤ m of predictors: the posterior covariance, doubled
        where k < m, and the negative Hessian of the log density.
        """
        size, count = eta.shape

        def symmetric(entries: Sequence[Floats]) -> Floats:
            matrices = np.empty((count, size, size))
            for (k, m), entry in zip(_pairs(size), entries, strict=True):
                matrices[:, k, m] = matrices[:, m, k] = entry
            return matrices

        variances, axes = _eigh(symmetric(forms) * (1 + np.eye(size)) / 2)
        root = axes * np.sqrt(variances.clip(0))[:, None]
        a = np.einsum("rkm,kr->rm", root, [np.broadcast_to(gradient, count) for gradient in gradients])
        return cls(eta, root, a, root.mT @ symmetric(weights) @ root)

    def take(self, rows: Ints) -> "Site":
        return Site(self.eta[:, rows], self.root[rows], self.a[rows], self.b[rows])

    def strength(self, sd: Floats) -> Floats:
        """Return how far each row's integrands are from constant (n,).

        That is the largest of the posterior `sd` of what the family reads, the norm of a, and the root of b's norm.
        """
        gradient, curvature = (np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in (self.a, self.b))
        return np.maximum(sd, np.maximum(gradient, np.sqrt(curvature)))

    def cavity(self) -> Cavity:
        """Return the cavity distributions, which are the posterior divided by each site."""
        size = len(self.eta)
        wider, shift, log_scale, share = divided_out(self.a, self.b)
        cavity_root = self.root @ wider
        covariance = cavity_root @ cavity_root.mT
        forms: Forms = {(k, m): covariance[:, k, m] * (1 + (m > k)) for k, m in _pairs(size)}
        predictors = Predictors(self.eta - np.einsum("rkm,rm->kr", cavity_root, shift), forms)
        return Cavity(predictors, log_scale, share)


def divided_out(a: Floats, b: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Divide standard normal ξ (n, d) by the sites exp(aᵀξ - ½ξᵀbξ). Then ξ = R(z - s), for standard normal z.

    Return R (n, d, d) and s (n, d), with the `log_scale` and `share` of a `Cavity`.
    """
    precisions, axes = _eigh(np.eye(a.shape[1]) - b)
    kept = precisions.clip(1e-12)
    wider = axes / np.sqrt(kept)[:, None]
    shift = np.einsum("rkm,rk->rm", wider, a)
    return wider, shift, 0.5 * (np.log(kept) - shift**2).sum(axis=1), precisions[:, 0]


def _pairs(size: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(size), 2))


def _eigh(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of matrices (n, K, K). For K = 1, skip LAPACK, whose calls are slow."""
    return (matrices[:, 0], np.ones_like(matrices)) if matrices.shape[1] == 1 else np.linalg.eigh(matrices)
