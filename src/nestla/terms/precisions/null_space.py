"""Find the null space and the generalised determinant of a user's structure matrix numerically."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.precisions.factorised import cholesky_of

# An eigenvalue below this share of the largest counts as zero, once the diagonal is scaled to 1. A larger share
# tolerates more rounding, but takes the smooth directions of a long series for null ones.
_NEGLIGIBLE = 1e-13
# The steps of inverse iteration. Each sharpens the null vectors and costs one solve.
_ITERATIONS = 4
# Random probes estimate the prior variance of a large matrix, which sets a starting value. More are more accurate,
# and each costs a solve. There are as many as fit in `_PROBE_NUMBERS` numbers, within these two limits.
_FEWEST_PROBES = 8
_MOST_PROBES = 128
_PROBE_NUMBERS = 2**22


class NullSpace(NamedTuple):
    basis: Floats  # (p, nullity), with orthonormal columns
    pins: Ints  # (nullity,); without these rows and columns the matrix is definite
    log_det: float  # the sum of the logs of the positive eigenvalues
    root: Floats  # R (p, probes); RRᵀ is the pseudo-inverse, exactly for a small matrix and otherwise on average


def null_space(matrix: sparse.csr_array) -> NullSpace:
    """Return the null space of a symmetric `matrix` (p, p). A negative eigenvalue raises `NotPositiveDefinite`."""
    rng, size = np.random.default_rng(0), matrix.shape[0]
    basis = _null_vectors(matrix, rng)
    pins = linalg.qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]] if basis.size else np.zeros(0)
    pins = pins.astype(np.int64)
    kept = np.delete(np.arange(size), pins)
    factor, probes = cholesky_of(matrix[kept][:, kept]), _probes(kept.size, rng)
    root = np.zeros((size, probes.shape[1]))
    root[kept] = factor.backward(probes)
    log_det = 2 * (np.log(factor.pivots).sum() - np.linalg.slogdet(basis[pins])[1])
    return NullSpace(basis, pins, float(log_det), root - basis @ (basis.T @ root))


def _probes(size: int, rng: np.random.Generator) -> Floats:
    """Return the identity with random signs, folded into fewer columns if it is large. The shape is (size, probes)."""
    count = min(size, _MOST_PROBES, max(_PROBE_NUMBERS // size, _FEWEST_PROBES))
    return np.eye(count)[np.arange(size) % count] * rng.choice([-1.0, 1.0], (size, 1))


def _null_vectors(matrix: sparse.csr_array, rng: np.random.Generator) -> Floats:
    """Return null vectors (p, nullity), by inverse iteration on a block that grows until some of it is not null."""
    diagonal, size = matrix.diagonal(), matrix.shape[0]
    scale = sparse.diags_array(np.where(diagonal > 0, diagonal, diagonal.max()) ** -0.5)
    scaled = scale @ matrix @ scale
    tolerance, width = _NEGLIGIBLE * abs(scaled).sum(axis=1).max(), 4
    factor = cholesky_of(scaled + tolerance * sparse.eye_array(size))
    while True:
        require_memory(4 * size * width, f"A null space of {width // 4:,} or more dimensions")
        block = rng.standard_normal((size, min(width, size)))
        for _ in range(_ITERATIONS):
            block = np.linalg.qr(factor.solve(block))[0]
        eigenvalues, vectors = np.linalg.eigh(block.T @ (scaled @ block))
        if eigenvalues[-1] > tolerance:
            return np.linalg.qr(scale @ block @ vectors[:, eigenvalues <= tolerance])[0]
        width *= 4
