"""Correlated effects in independent groups have the precision I ⊗ Σ⁻¹. Here Σ is their prior covariance."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from nestla.numerics.arrays import Floats
from nestla.parameters.matrix import CovarianceEntry, vine_root, vine_row_changes
from nestla.terms.precisions.base import Precision, PrecisionValue, group_information, whitenings

# The best Σ is often singular, so each variance is raised by this share of itself. A larger share leaves Σ⁻¹ more
# digits, but stops a correlation that much further short of ±1.
_OWN_MARGIN = 1e-6
# Each is also raised by this share of the total variance, which does the same for a variance of zero.
_SHARED_MARGIN = 1e-8
MARGINS = (_OWN_MARGIN, _SHARED_MARGIN)


class Correlated(Precision):
    """The precision of `width` correlated effects in each group. θ has an entry per effect, then one per pair."""

    def __init__(self, groups: int, width: int, margins: Sequence[float]) -> None:
        self._groups, self._width, self.margins = groups, width, margins
        self._triangle, self.rank = np.tril_indices(width), groups * width
        starts = width * np.arange(groups)[:, None]
        self.rows, self.cols = ((starts + index).ravel() for index in self._triangle)
        self._places = np.tile(np.ravel_multi_index(self._triangle, (width, width)), groups)  # of the entries in Σ⁻¹

    @abstractmethod
    def _exact_covariance(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return what `covariance` returns, before the margins are added."""

    def covariance(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return Σ (width, width) and its derivatives (m, width, width)."""
        covariance, derivatives = self._exact_covariance(theta)
        return _raised(covariance, *self.margins), _raised(derivatives, *self.margins)

    def at(self, theta: Floats) -> PrecisionValue:
        """Also keep Σ, a W with WΣWᵀ = I, and the derivatives of Σ whitened by W, which suffer little cancellation."""
        covariance, derivatives = self.covariance(theta)
        entries, log_det, whitening = self._inverted(covariance)
        derivatives = whitening @ derivatives @ whitening.T
        return PrecisionValue(
            entries,
            np.tile((-whitening.T @ derivatives @ whitening)[:, *self._triangle], self._groups),
            log_det,
            -self._groups * np.trace(derivatives, axis1=1, axis2=2),
            (covariance, whitening, derivatives),
        )

    def _inverted(self, covariance: Floats) -> tuple[Floats, float, Floats]:
        """Return the entries and the log determinant of the precision, and a W with WΣWᵀ = I."""
        sds = np.sqrt(covariance.diagonal())
        whitening = lapack.dtrtri(np.linalg.cholesky(covariance / sds / sds[:, None]), lower=True)[0] / sds
        entries = (whitening.T @ whitening).take(self._places)
        return entries, 2 * self._groups * np.log(whitening.diagonal()).sum(), whitening

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        return (mixed.reshape(-1, self._width) @ value.workings[0]).reshape(mixed.shape)

    def information(self, value: PrecisionValue, posterior: Floats) -> Floats:
        """Approximate the Fisher information by treating the groups' posteriors as independent."""
        (_, whitening, derivatives), width = value.workings, self._width
        spreads = np.empty((self._groups, width, width))
        spreads[:, *self._triangle] = spreads.mT[:, *self._triangle] = posterior.reshape(self._groups, -1)
        return group_information(whitening, derivatives, spreads)


class Unstructured(Correlated):
    """A covariance whose entries are θ. Derivatives are taken in the local coordinates of its frame at θ."""

    def __init__(self, groups: int, entry: CovarianceEntry, margins: Sequence[float]) -> None:
        super().__init__(groups, entry.width, margins)
        self._entry = entry

    def _exact_covariance(self, theta: Floats) -> tuple[Floats, Floats]:
        frame = self._entry.frame(theta)
        return frame.moved(), frame.jacobian()


class PartialCorrelations(Correlated):
    """A covariance whose θ holds the log variances and partial correlations of `vine_root`, which can have priors."""

    def value_at(self, theta: Floats) -> PrecisionValue:
        root = vine_root(theta, self._width)
        entries, log_det, _ = self._inverted(_raised(root @ root.T, *self.margins))
        return PrecisionValue(entries, np.zeros((0, entries.size)), log_det, np.zeros(0))

    def at_each(self, thetas: Floats) -> tuple[Floats, Floats]:
        roots = vine_root(thetas, self._width)
        whitening = whitenings(_raised(roots @ roots.mT, *self.margins))
        entries = (whitening.mT @ whitening).reshape(len(thetas), -1).take(self._places, axis=1)
        return entries, 2 * self._groups * np.log(whitening.diagonal(0, 1, 2)).sum(axis=1)

    def _exact_covariance(self, theta: Floats) -> tuple[Floats, Floats]:
        root = vine_root(theta, self._width)
        rows, changes = vine_row_changes(theta, root)
        halves = np.eye(self._width)[rows, :, None] * (changes @ root.T)[:, None]
        return root @ root.T, halves + halves.mT


def _raised(matrices: Floats, own: float, shared: float) -> Floats:
    """Return `matrices` (..., width, width) with the margins added to their diagonals."""
    variances = matrices.diagonal(axis1=-2, axis2=-1)
    margins = own * variances + shared * variances.sum(axis=-1, keepdims=True)
    return matrices + margins[..., None] * np.eye(matrices.shape[-1])
