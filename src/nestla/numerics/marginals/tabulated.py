"""Marginals that are known on a grid. Each array has a row per element."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nestla.arguments import check_number
from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.marginals.base import Skewed


@dataclass(frozen=True, eq=False)
class TabulatedMarginals(Skewed):
    """Densities that are linear between the points of an increasing grid `x`, and zero outside it."""

    x: Floats
    density: Floats

    def __post_init__(self) -> None:
        super().__post_init__()
        if (np.diff(self.x) <= 0).any() or (self.density < 0).any() or not self.density.any(axis=1).all():
            raise ModelValidationError("x must increase along each row, and density must be a multiple of a density.")
        object.__setattr__(
            self, "density", read_only(self.density / np.reshape(np.trapezoid(self.density, self.x), (-1, 1)))
        )

    @cached_property
    def _moments(self) -> tuple[Floats, Floats, Floats]:
        mean = np.asarray(np.trapezoid(self.x * self.density, self.x))
        second, third = (np.trapezoid((self.x - mean[:, None]) ** power * self.density, self.x) for power in (2, 3))
        return mean, np.asarray(second), np.asarray(third)

    @cached_property
    def _masses(self) -> Floats:
        """Return the probability below each grid point."""
        cells = np.diff(self.x) * (self.density[:, 1:] + self.density[:, :-1]) / 2
        return np.cumulative_sum(cells, axis=1, include_initial=True)

    def _cell(self, ordered: Floats, value: ArrayLike) -> tuple[Floats, Floats, Floats, Floats]:
        """Find the cell in which each row of `ordered` reaches a value.

        Return its left end, the cumulative mass and the density there, and the density's slope.
        """
        left = np.clip((ordered <= np.asarray(value)[..., None]).sum(axis=-1) - 1, 0, self.x.shape[1] - 2)
        at, after = (np.arange(len(self.x)), left), (np.arange(len(self.x)), left + 1)
        slope = (self.density[after] - self.density[at]) / (self.x[after] - self.x[at])
        return self.x[at], self._masses[at], self.density[at], slope

    def pdf(self, x: ArrayLike) -> Floats:
        """Return each element's density at `x`: one number, one for each element, or a grid for a single element."""
        inside = np.clip(self._points(x), self.x[:, 0], self.x[:, -1])
        start, _, density, slope = self._cell(self.x, inside)
        return read_only((density + slope * (inside - start)) * (inside == x))

    def cdf(self, x: ArrayLike) -> Floats:
        """Return each element's probability of lying below `x`."""
        inside = np.clip(self._points(x), self.x[:, 0], self.x[:, -1])
        start, mass, density, slope = self._cell(self.x, inside)
        return read_only(np.minimum(mass + (inside - start) * (density + 0.5 * slope * (inside - start)), 1))

    def quantile(self, probability: float) -> Floats:
        """Return each element's quantile at a probability."""
        start, mass, density, slope = self._cell(self._masses, check_number(probability, "probability", 0, 1))
        rest = probability - mass
        return read_only(start + 2 * rest / (density + np.sqrt(np.maximum(density**2 + 2 * slope * rest, 0)) + 1e-300))
