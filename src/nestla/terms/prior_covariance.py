"""Compute with the covariance of a block's prior, to scale a field or to predict new cells of a product."""

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.columns import Columns
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Constraints, Solver
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.base import NO_COEFFICIENTS, Block
from nestla.terms.precisions.base import Precision

# The numbers in one batch of right-hand sides. Larger batches need fewer solves but more memory.
_BATCH_NUMBERS = 2**22


class PriorCovariance:
    """The inverse of a prior precision on its constraint set, held as a sparse factor."""

    def __init__(
        self,
        size: int,
        precision: Precision,
        theta: Floats,
        constraints: Constraints | None,
        flat: Ints = NO_COEFFICIENTS,
    ) -> None:
        """Factorise the precision at `theta` (m,).

        The `flat` coefficients have no precision. They are given a precision of 1, so their variances mean nothing.
        """
        self._columns = Columns([size], [()])
        rows, cols, edge = np.append(precision.rows, flat), np.append(precision.cols, flat), self._columns.sparse_size
        pattern = ArrowPattern.holding(edge, size - edge, rows, cols)
        values = np.zeros(pattern.length)
        values[pattern.locate(rows, cols)] = np.append(precision.at(theta).entries, np.ones(flat.size))
        self._factor = Solver(pattern, constraints or Constraints.none(size)).factorise(values)
        self.log_det = self._factor.log_det  # of the precision

    @classmethod
    def of(cls, block: Block, theta: Floats) -> "PriorCovariance":
        return cls(block.size, block.precision, theta, block.constraints, block.flat)

    def diagonal(self) -> Floats:
        """Return the prior variance of each coefficient, with shape (p,)."""
        pattern, every = self._factor.solver.pattern, np.arange(self._columns.size)
        return self._factor.inverse(pattern)[pattern.locate(every, every)]

    def variances(self, strips: list[Strip]) -> Floats:
        """Return the prior variance (n,) of each row of a design."""
        rows = self._packed(strips)
        design = Design(self._columns, 1, [rows])
        return np.maximum(design.quadratic_forms(rows, design.spread(self._factor.inverse(design.pattern)))[0], 0)

    def root(self, strips: list[Strip], purpose: str) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the q columns (n, q) that a design uses, and a root (q, p) of their coefficients' covariance."""
        size = self._columns.size
        design = self._packed(strips).matrix(0, size)
        design.eliminate_zeros()
        used, parts = np.unique(design.indices), []
        for some in np.array_split(used, 1 + used.size * size // _BATCH_NUMBERS):
            units = np.zeros((size, some.size))
            units[some, np.arange(some.size)] = 1
            parts.append(sparse.csr_array(self._factor.whiten(units).T))
            require_memory(4 * sum(part.nnz for part in parts), purpose)
        return design[:, used], sparse.csr_array(sparse.vstack(parts))

    def _packed(self, strips: list[Strip]) -> Rows:
        return Rows.pack(self._columns, len(strips[0].values), [(range(1), strips)])
