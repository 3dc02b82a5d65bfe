"""A source gives access to training rows wherever they are. A `Table` has one part, and a Spark frame has many."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from nestla.data.table import Table
from nestla.numerics.arrays import Floats


class Spread(NamedTuple):
    """A spread holds a variable's weighted mean and sum of squares, in a form that can be merged across parts."""

    total: float  # This is the sum of the counts.
    mean: float
    squares: float  # This is the sum of squared deviations from the mean.

    @classmethod
    def of(cls, values: Floats, counts: Floats | float) -> "Spread":
        """Summarise values of shape (n,), with one count for all or for each.

        The values are shifted by the first, so that a constant has exactly its value as the mean, and zero variance.
        """
        shifted = values - values[0]
        if isinstance(counts, np.ndarray):
            total, first, second = counts.sum(), counts @ shifted, (counts * shifted) @ shifted
        else:
            total, first, second = counts * values.size, counts * shifted.sum(), counts * (shifted @ shifted)
        return cls(float(total), float(values[0] + first / total), float(max(second - first * first / total, 0)))

    def merged(self, other: "Spread") -> "Spread":
        """Return the spread of both sets of rows together (Chan, Golub and LeVeque 1983)."""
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
    """Sorted points are read by their ranks, because they may be too many to hold. A sorted array qualifies."""

    def __len__(self) -> int: ...

    def __getitem__(self, ranks: Any, /) -> Any: ...


class Source(Protocol):
    """A source answers questions about n rows. No answer grows with n, unless the rows are already in memory."""

    def __len__(self) -> int: ...

    @property
    def head(self) -> Table:
        """Return one row, which shows the columns and their kinds."""

    def gather(self, function: Callable[[Table], Result], combine: Callable[[Any, Any], Any]) -> Result:
        """Apply a function to each part, and combine the results in the order of the rows. No part is empty."""

    def together(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return the results of jobs that ask about the rows. To share passes, a job may be run several times."""

    def narrowed(self, select: Callable[[Table], Table], count: int) -> "Source":
        """Return the rows that `select` keeps. The caller has already found their `count`."""

    def sample(self, stride: int) -> Table:
        """Return one row from each run of `stride` rows, or of a longer run if those would be too many to hold."""

    def representatives(self, keys: Callable[[Table], Sequence[NDArray[Any]]]) -> Table:
        """Return a subset of the rows that includes the first row with each distinct value of each key.

        Each key has shape (n,) or (n, d).
        """

    def distinct(self, points: Callable[[Table], Floats]) -> Ranked:
        """Return the sorted distinct values of `points`, a function whose result has shape (n,) or (n, d)."""


def added(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Add two lists of sums over rows, element by element. This is a `combine` function for `gather`."""
    return [left + right for left, right in zip(first, second, strict=True)]
