"""What the blocks that hold the slopes of a monotone spline share."""

import numpy as np

from nestla.arrays import Ints
from nestla.calculus.monotone import MonotoneSpline
from nestla.data.table import Table
from nestla.design.bounds import Bounds
from nestla.errors import CompilationError
from nestla.terms.smooths.curves import CurvesBlock
from nestla.terms.smooths.roughness import MAX_SLOPES, Roughness
from nestla.terms.variables import Factor


class MonotoneBlock(CurvesBlock):
    """Positive slopes, in a run for each level of a factor or in just one."""

    is_testable = False

    def __init__(
        self, name: str, spline: MonotoneSpline, factor: Factor | None, roughness: Roughness, slope: float
    ) -> None:
        """`slope` is where the prior centres them."""
        super().__init__(name, factor)
        self._spline, self._run, self.parameters = spline, spline.size, roughness.parameters
        self.size, self.basis_size = len(self._curves) * spline.size, spline.size + 1
        if self.size > MAX_SLOPES:
            raise CompilationError(
                f"{name} would have {len(self._curves):,} × {spline.size} coefficients, and the limit is "
                f"{MAX_SLOPES:,}. Give it fewer knots, or make the factor a random effect."
            )
        self.bounds = Bounds.multiples(np.kron(np.eye(len(self._curves)), roughness.rotation), slope)
        self.precision, self.basis = roughness.precision(len(self._curves)), [np.eye(self.size)]

    def _curve_of(self, table: Table) -> Ints | int:
        return self._factor.codes(table) if self._factor else 0
