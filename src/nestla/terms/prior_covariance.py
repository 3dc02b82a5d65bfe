"""The covariance of a prior, before any data: what scaling needs, and the prediction of new cells."""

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

_BATCH_NUMBERS = 2**22


class PriorCovariance:
    """It comes from the sparse factor of the precision, on its constraints."""

    def __init__(
        self,
        size: int,
        precision: Precision,
        theta: Floats,
        constraints: Constraints | None,
        flat: Ints = NO_COEFFICIENTS,
    ) -> None:
        """`flat` coefficients have no precision. They are given a unit one, and must not be asked about."""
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
        pattern, every = self._factor.solver.pattern, np.arange(self._columns.size)
        return self._factor.inverse(pattern)[pattern.locate(every, every)]

    def variances(self, strips: list[Strip]) -> Floats:
        """Those of some rows of a design."""
        rows = self._packed(strips)
        design = Design(self._columns, 1, [rows])
        return np.maximum(design.quadratic_forms(rows, design.spread(self._factor.inverse(design.pattern)))[0], 0)

    def root(self, strips: list[Strip], purpose: str) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Some rows of a design, on the coefficients that they use, and a root of the covariance of those."""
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
