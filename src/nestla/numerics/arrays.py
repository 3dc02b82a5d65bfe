"""Names for the array types that the package passes around, and small things that are done with any array."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nestla.errors import ConfigurationError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

AnyArray = TypeVar("AnyArray", bound=NDArray[Any])


def require_within(size: int, *indices: Ints | int) -> None:
    """Kernels trust their indices, so those that may come from a file are checked first."""
    if any(index.size and (index.min() < 0 or index.max() >= size) for index in map(np.asarray, indices)):
        raise ConfigurationError("The model is damaged: one of its indices is out of range.")


def read_only(array: AnyArray) -> AnyArray:
    """A view of the array that cannot be written through."""
    view = array.view()
    view.flags.writeable = False
    return view


def covariance_root(covariance: Floats) -> Floats:
    """R with RRᵀ equal to a covariance that may be singular."""
    variances, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(variances.clip(0)))


def evenly(count: int, most: int) -> Ints:
    """At most so many places among `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def scattered(count: int, most: int) -> Ints:
    """The same, at random, so that no cycle in a table can bias them."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
