"""Training rows, wherever they lie. A `Table` is a source of one part, and a Spark frame one of many."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from nestla.data.table import Table
from nestla.numerics.arrays import Floats


class Spread(NamedTuple):
    """A constant has exactly its value as the mean, and no variance."""

    total: float  # of the counts
    mean: float
    squares: float  # about the mean

    @classmethod
    def of(cls, values: Floats, counts: Floats | float) -> "Spread":
        shifted = values - values[0]
        if isinstance(counts, np.ndarray):
            total, first, second = counts.sum(), counts @ shifted, (counts * shifted) @ shifted
        else:
            total, first, second = counts * values.size, counts * shifted.sum(), counts * (shifted @ shifted)
        return cls(float(total), float(values[0] + first / total), float(max(second - first * first / total, 0)))

    def merged(self, other: "Spread") -> "Spread":
        total, gap = self.total + other.total, other.mean - self.mean
        share = other.total / total
        return Spread(total, self.mean + gap * share, self.squares + other.squares + gap * gap * self.total * share)

    @property
    def variance(self) -> float:
        return self.squares / max(self.total - 1, self.total / 2)


def merged(first: list[Spread], second: list[Spread]) -> list[Spread]:
    return list(map(Spread.merged, first, second))


Result = TypeVar("Result")


class Ranked(Protocol):
    """Sorted points, which may be too many to hold. An array is such a thing."""

    def __len__(self) -> int: ...

    def __getitem__(self, ranks: Any, /) -> Any: ...


class Source(Protocol):
    """Nothing that it returns grows with the number of rows, unless the rows are in memory already."""

    def __len__(self) -> int: ...

    @property
    def head(self) -> Table:
        """One row, which shows the columns and their kinds."""

    def gather(self, function: Callable[[Table], Result], combine: Callable[[Any, Any], Any]) -> Result:
        """A function's values for the parts, combined in the order of the rows. No part is empty."""

    def narrowed(self, select: Callable[[Table], Table], count: int) -> "Source":
        """The rows that a function keeps, which are known to be so many."""

    def sample(self, stride: int) -> Table:
        """One row from each run of `stride`, or of a longer run if those would be too many to hold."""

    def representatives(self, keys: Callable[[Table], Sequence[NDArray[Any]]]) -> Table:
        """Some of the rows, among them the first to have each value, or row of values, of each of the keys."""

    def distinct(self, points: Callable[[Table], Floats]) -> Ranked:
        """The distinct values of a function that gives a number, or a row of numbers, for each row."""


def added(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """The way to combine lists of numbers and arrays that are sums over rows."""
    return [left + right for left, right in zip(first, second, strict=True)]
