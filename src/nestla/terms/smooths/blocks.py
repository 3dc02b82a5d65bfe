"""The blocks of smooths share these base classes."""

import numpy as np

from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.numerics.arrays import Ints, Mask
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.bounds import Bounds
from nestla.terms.base import Block
from nestla.terms.smooths.roughness import MAX_SLOPES, Roughness
from nestla.terms.variables import Factor


class PenalisedBlock(Block):
    """A block that summaries list among the smooths."""

    role = "smooth"

    def labels(self) -> list[str]:
        return [str(index) for index in range(1, self.size + 1)]

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        return []  # a smoothing parameter often reaches its limit, and the edf show that


def curve_names(name: str, factor: Factor | None) -> list[str]:
    """Return the name of a smooth's curve for each level of its factor, or of its only one."""
    return [f"{name}[{level}]" for level in factor.labels()] if factor else [name]


class CurvesBlock(PenalisedBlock):
    """A block of one curve, or of one for each level of a factor. Each curve has `_run` adjacent coefficients."""

    _run: int

    def __init__(self, name: str, factor: Factor | None, first_level: int = 0) -> None:
        """Name a curve for each level of the `factor`, from `first_level` on."""
        self.name, self.factor, self.closed_factors = name, factor, [factor] if factor else []
        self.first_level, self._curves = first_level, curve_names(name, factor)[first_level:]

    def coefficient_names(self) -> list[str]:
        return [f"{curve}.{index + 1}" for curve in self._curves for index in range(self._run)]

    def parts(self) -> dict[str, slice]:
        return {curve: slice(index * self._run, (index + 1) * self._run) for index, curve in enumerate(self._curves)}


class MonotoneBlock(CurvesBlock):
    """A block of the positive slopes of one monotone spline, or of one for each level of a factor."""

    is_testable = False

    def __init__(
        self, name: str, spline: MonotoneSpline, factor: Factor | None, roughness: Roughness, slope: float
    ) -> None:
        """Centre the prior of every slope on `slope`."""
        super().__init__(name, factor)
        roughness.require_size(spline.size)
        self.roughness, self.slope = roughness, slope
        self.spline, self._run, self.parameters = spline, spline.size, roughness.parameters
        self.size, self.basis_size = len(self._curves) * spline.size, spline.size + 1
        if self.size > MAX_SLOPES:
            raise CompilationError(
                f"{name} would have {len(self._curves):,} × {spline.size} coefficients, and the limit is "
                f"{MAX_SLOPES:,}. Give it fewer knots, or make the factor a random effect."
            )
        self.bounds = Bounds.multiples(np.kron(np.eye(len(self._curves)), roughness.rotation), slope)
        self.precision, self.basis = roughness.precision(len(self._curves)), [np.eye(self.size)]

    def _curve_of(self, table: Table) -> Ints | int:
        return self.factor.codes(table) if self.factor else 0
