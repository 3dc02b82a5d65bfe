"""The array types that the package uses, and small functions of arrays."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nestla.errors import ConfigurationError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

AnyArray = TypeVar("AnyArray", bound=NDArray[Any])


def require(holds: object, problem: str) -> None:
    """Raise an error unless parts of a model fit together. They may not if they come from a file."""
    if not holds:
        raise ConfigurationError(problem)


def require_shape(array: Any, *shape: int) -> None:
    """Raise an error unless an array, which may come from a file, has this shape."""
    if array.shape != shape:
        raise ConfigurationError(f"an array has the shape {array.shape}, where {shape} is needed")


def require_within(size: int, *indices: Ints | int) -> None:
    """Raise an error unless all indices are in range. Kernels do not check theirs, which may come from a file."""
    if any(index.size and (index.min() < 0 or index.max() >= size) for index in map(np.asarray, indices)):
        raise ConfigurationError("one of the model's indices is out of range")


def as_stack(array: AnyArray, axes: int) -> AnyArray:
    """Return a view of an array of so many `axes` as a stack of one. A stack of them is returned as it is."""
    return array if array.ndim > axes else array[None]  # type: ignore[return-value]


def read_only(array: AnyArray) -> AnyArray:
    """Return a read-only view of the array."""
    view = array.view()
    view.flags.writeable = False
    return view


def covariance_root(covariance: Floats) -> Floats:
    """Return a square R for which RRᵀ equals a covariance matrix, which may be singular."""
    variances, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(variances.clip(0)))


def evenly(count: int, most: int) -> Ints:
    """Return at most `most` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def scattered(count: int, most: int) -> Ints:
    """Return at most `most` sorted random indices below `count`, which no cycle in a table can bias."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def snapped(values: Floats) -> Floats:
    """Return the values with those that are whole but for rounding error, even in single precision, made whole."""
    whole = np.rint(values)
    if (is_whole := values == whole).all():
        return values
    is_whole |= np.abs(values - whole) <= np.minimum(1e-12 + 2.5e-7 * np.abs(whole), 0.01)
    return np.where(is_whole, whole + 0.0, values)
