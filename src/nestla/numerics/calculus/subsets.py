"""Computes with some entries of arrays and of Jets that broadcast together, and puts the results back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nestla.numerics.arrays import Mask
from nestla.numerics.calculus.jet import Jet, Value, value_of


def mapped(function: Callable[[Any], Any], x: Value) -> Value:
    """Apply a linear function of arrays, such as a selection or a sum, to a value and to each of its derivatives."""
    if not isinstance(x, Jet):
        return function(x)
    return Jet(function(x.value), {key: function(term) for key, term in x.partials.items()}, x.order)


class Subset:
    """The m entries that a mask marks, in the shape that it has when broadcast against some other values."""

    def __init__(self, mask: Mask, *others: Value) -> None:
        self._shape = np.broadcast_shapes(np.shape(mask), *(np.shape(value_of(other)) for other in others))
        self._places = np.flatnonzero(np.broadcast_to(mask, self._shape))

    def __len__(self) -> int:
        return self._places.size

    def of(self, x: Value) -> Value:
        """Return those entries of a value, shape (m,). A single number is returned as it is."""
        return mapped(lambda a: np.broadcast_to(a, self._shape).take(self._places) if np.ndim(a) else a, x)

    def placed(self, x: Value, elsewhere: Value = 0.0) -> Value:
        """Return a value of the whole shape, which is x (m,) in these entries and a constant `elsewhere`."""

        def spread(entries: Any, rest: Any = 0.0) -> Any:
            whole = np.full(self._shape, rest, dtype=np.float64)
            whole.reshape(-1)[self._places] = entries
            return whole

        if not isinstance(x, Jet):
            return spread(x, elsewhere)
        return Jet(spread(x.value, elsewhere), {key: spread(term) for key, term in x.partials.items()}, x.order)
