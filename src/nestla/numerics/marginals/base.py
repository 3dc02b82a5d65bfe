"""The interface and base class of marginal posteriors."""

from dataclasses import dataclass, fields, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, read_only


@runtime_checkable
class LatentMarginals(Protocol):
    """Marginal posteriors. Every kind has `mean`, `variance`, `std` and `quantile`, with an entry per element."""

    @property
    def mean(self) -> Floats:
        """Return the posterior means."""

    @property
    def variance(self) -> Floats:
        """Return the posterior variances."""

    @property
    def std(self) -> Floats:
        """Return the posterior standard deviations."""

    def quantile(self, probability: float) -> Floats:
        """Return each element's quantile at a probability."""


@dataclass(frozen=True, eq=False)
class Skewed:
    """The base class of skewed marginals. A subclass's fields are matrices of one shape, with a row per element."""

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        for name in names:
            object.__setattr__(self, name, read_only(np.array(getattr(self, name), dtype=np.float64)))
        arrays = [getattr(self, name) for name in names]
        if not all(a.ndim == 2 and a.shape == arrays[0].shape and np.isfinite(a).all() for a in arrays):
            raise ModelValidationError(f"{', '.join(names)} must be finite matrices of one shape, a row per element.")

    @property
    def _moments(self) -> tuple[Floats, Floats, Floats]:
        """Return the mean, and the second and third central moments."""
        raise NotImplementedError

    @property
    def mean(self) -> Floats:
        """Return the posterior means."""
        return read_only(self._moments[0])

    @property
    def variance(self) -> Floats:
        """Return the posterior variances."""
        return read_only(self._moments[1])

    @property
    def std(self) -> Floats:
        """Return the posterior standard deviations."""
        return read_only(np.sqrt(self.variance))

    @property
    def skewness(self) -> Floats:
        """Return the third central moments, over the cubes of the standard deviations."""
        return read_only(self._moments[2] / np.where(self.variance > 0, self.std**3, 1))

    def select(self, elements: int | slice) -> Self:
        """Return the marginals of one or some of the elements."""
        chosen = {field.name: np.atleast_2d(getattr(self, field.name)[elements]) for field in fields(self)}
        return replace(self, **chosen)

    def _points(self, x: ArrayLike) -> Floats:
        """Return one point or one for each element. A single element may have any number of them."""
        points, count = np.asarray(x, np.float64), len(getattr(self, fields(self)[0].name))
        if count != 1 and points.shape[-1:] not in ((), (1,), (count,)):
            raise ModelValidationError(
                f"x must be one number or one for each of the {count:,} elements. For a curve, select() one element."
            )
        return points
