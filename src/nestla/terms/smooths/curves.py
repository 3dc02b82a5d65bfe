"""What the blocks of smooths share."""

from nestla.arrays import Mask
from nestla.terms.base import Block
from nestla.terms.variables import Factor


class PenalisedBlock(Block):
    role = "smooth"

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        return []  # it is routine for a smooth, and the edf show it


class CurvesBlock(PenalisedBlock):
    """One curve, or one for each level of a factor. Each has a run of `_run` coefficients."""

    _run: int

    def __init__(self, name: str, factor: Factor | None) -> None:
        self.name, self._factor, self.closed_factors = name, factor, [factor] if factor else []
        self._curves = [f"{name}[{level}]" for level in factor.labels()] if factor else [name]

    def labels(self) -> list[str]:
        return [str(index) for index in range(1, self.size + 1)]

    def coefficient_names(self) -> list[str]:
        return [f"{curve}.{index + 1}" for curve in self._curves for index in range(self._run)]

    def parts(self) -> dict[str, slice]:
        return {curve: slice(index * self._run, (index + 1) * self._run) for index, curve in enumerate(self._curves)}
