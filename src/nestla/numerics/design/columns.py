"""The numbering of a model's coefficients, and of the raw columns of its design."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats
from nestla.numerics.design.bounds import Bounds
from nestla.numerics.linalg.elimination import offsets

_SMALL_BLOCK = 64  # a block up to this size joins the dense border, where BLAS outweighs the stored zeros
_BORDER_BUDGET = 4_000_000  # the most numbers that such a block may add, which limits memory in a wide model


class Columns:
    """Where each block's coefficients, and the raw columns of its strips, lie in the whole model.

    A block with a *basis* T has raw coefficients Tx. Its rows stay sparse, because T is applied to
    their sums. Blocks with a basis, and small ones, come last and form the border.

    A block with `Bounds` has raw coefficients Tβ(x). That is not linear, so sums and covariances need
    the columns `at` some x.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        bases: Sequence[Sequence[Floats]],
        bounds: Sequence[Bounds | None] = (),
        dense: Collection[int] = (),
    ) -> None:
        """Lay out blocks of the given sizes. One with bounds must have a basis. The `dense` ones join the border."""
        self.size = sum(sizes)
        small = min(_SMALL_BLOCK, _BORDER_BUDGET // max(self.size, 1))
        self.in_border = [bool(bases[j]) or size <= small or j in dense for j, size in enumerate(sizes)]
        raw_sizes = [sum(map(len, basis)) or size for size, basis in zip(sizes, bases, strict=True)]
        order = np.argsort(self.in_border, kind="stable")
        place = np.argsort(order)
        starts = offsets(np.take(sizes, order))[place].tolist()
        self.slices = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.raw_starts: list[int] = offsets(np.take(raw_sizes, order))[place].tolist()
        self.raw_size = sum(raw_sizes)
        self.sparse_size = sum(size for size, border in zip(sizes, self.in_border, strict=True) if not border)
        self._basis: Any = None
        if any(bases):
            border = [block for block in order if self.in_border[block]]
            self._basis = _block_diagonal([part for b in border for part in bases[b] or [np.eye(sizes[b])]])
        bounded = [(start, part) for start, part in zip(starts, bounds, strict=False) if part]
        self.bounds = Bounds.joined(bounded) if bounded else None

    @property
    def linear(self) -> "Columns":
        """Return the columns without their bounds, so that they act on β."""
        linear = copy(self)
        linear.bounds = None
        return linear

    def at(self, x: Floats) -> "Columns":
        """Return the columns linearised at x."""
        if self.bounds is None:
            return self
        tangent, own = self.linear, self.bounds.places - self.sparse_size
        tangent._basis = self._basis.toarray() if sparse.issparse(self._basis) else self._basis.copy()
        tangent._basis[:, own] = tangent._basis[:, own] @ self.bounds.jacobian(x)
        return tangent

    def to_raw(self, x: Floats) -> Floats:
        """Return the raw coefficients, (raw_size,) or (raw_size, k), for x of shape (p,) or (p, k)."""
        x = self.bounds.apply(x) if self.bounds else x
        return x if self._basis is None else self._map_border(self._basis, x)

    def from_raw(self, sums: Floats) -> Floats:
        """Return Tᵀ times a vector, (raw_size,), or a matrix, (raw_size, k)."""
        assert self.bounds is None
        return sums if self._basis is None else self._map_border(self._basis.T, sums)

    def panel_to_raw(self, panel: Floats) -> Floats:
        """Return the panel of TΣTᵀ, given that of Σ. A panel holds the columns of the border."""
        assert self.bounds is None
        return panel if self._basis is None else self.to_raw(panel @ self._basis.T)

    def panel_from_raw(self, panel: Floats) -> Floats:
        """Return the panel of TᵀGT, given that of G."""
        return panel if self._basis is None else self.from_raw(panel @ self._basis)

    def _map_border(self, matrix: Any, x: Floats) -> Floats:
        border = matrix @ x[self.sparse_size :]
        return np.concatenate([x[: self.sparse_size], border]) if self.sparse_size else border


def _block_diagonal(parts: list[Floats]) -> Any:
    """Return a block-diagonal matrix, in whichever of dense and sparse storage multiplies faster."""
    rows, cols = (offsets(np.array([part.shape[axis] for part in parts])) for axis in (0, 1))
    if rows[-1] * cols[-1] > 16 * sum(part.size for part in parts) + 10_000:
        return sparse.block_diag([sparse.coo_array(part) for part in parts], "csr")
    matrix = np.zeros((rows[-1], cols[-1]))
    for index, part in enumerate(parts):
        matrix[rows[index] : rows[index + 1], cols[index] : cols[index + 1]] = part
    return matrix
