"""A Spark frame as a source of training rows."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nestla.data.column import Column
from nestla.data.source import Ranked, Result
from nestla.data.spark.parts import Parts, Values, attempted
from nestla.data.spark.questions import Total, ask, together
from nestla.data.spark.ranks import Sort
from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.numerics.arrays import Floats

MAX_LEVELS = 5_000_000  # The driver holds a row for each level, so a higher limit risks its memory.


@dataclass(frozen=True, eq=False)
class SparkTable:
    """The rows of a Spark frame, behind the interface `Source`, which documents the methods."""

    parts: Parts
    max_driver_rows: int
    selections: tuple[Callable[[Table], Table], ...] = ()
    count: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a closure can be sent to the executors even if it refers to this table."""
        return type(None), ()

    def __len__(self) -> int:
        return len(self.parts) if self.count is None else self.count

    def narrowed(self, select: Callable[[Table], Table], count: int) -> "SparkTable":
        return self if count == len(self) else replace(self, selections=(*self.selections, select), count=count)

    def gather(self, function: Callable[[Table], Result], combine: Callable[[Result, Result], Result]) -> Result:
        return ask(self.parts, Total(self._applying(function), combine))

    def together(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        return together(self.parts, jobs)

    def _applying(self, function: Callable[[Table], Any]) -> Values:
        selections = self.selections

        def values(parts: Iterable[Table]) -> Iterator[Any]:
            for part in parts:
                if len(kept := reduce(lambda table, select: select(table), selections, part)):
                    yield attempted(function, kept)

        return values

    @property
    def head(self) -> Table:
        return self._sample.head

    def sample(self, stride: int) -> Table:
        """Return about one row in `stride`, taken from the one sample that is collected to the driver."""
        return self._sample.sample(max(1, stride * len(self._sample) // len(self)))

    @cached_property
    def _sample(self) -> Table:
        """Collect at most `max_driver_rows` rows. They are chosen by row number, so partitioning has no effect."""
        stride = -(-len(self.parts) // self.max_driver_rows)

        def taken(part: Table) -> list[Table]:
            runs, places = np.divmod(part.positions, stride)
            return [_joined([part.take(pd.util.hash_array(runs) % np.uint64(stride) == places)])]

        gather = self.parts.gather  # and not `ask`, since a job that ran again would find the sample cached
        sample = _joined(gather(self._applying(taken), operator.add))
        return sample or gather(self._applying(lambda part: _joined([part.head])), lambda first, _: first)

    def representatives(self, keys: Callable[[Table], Sequence[NDArray[Any]]]) -> Table:
        def firsts(*tables: Table) -> Table:
            table = _joined(tables) if len(tables) > 1 else tables[0]
            is_first = ~np.all([pd.DataFrame(key).duplicated() for key in keys(table)], axis=0)
            if np.count_nonzero(is_first) > MAX_LEVELS:
                raise DataContractError(
                    f"A factor, group or time has more than {MAX_LEVELS:,} levels, which is the most that a fit on "
                    "Spark's executors can hold. Check that no identifier or measurement is used as one."
                )
            return _joined([table.take(is_first)])

        return self.gather(firsts, firsts)

    def distinct(self, points: Callable[[Table], Floats]) -> Ranked:
        guide = attempted(points, self._sample)
        if isinstance(guide, np.ndarray) and (ranked := ask(self.parts, Sort(self._applying(points), guide))):
            return ranked[np.arange(len(ranked))] if len(ranked) <= self.max_driver_rows else ranked
        self.gather(lambda part: len(points(part)), max)  # This pass raises the error, counted over all rows.
        raise AssertionError


def _joined(tables: Sequence[Table]) -> Table:
    """Concatenate tables, keeping only the factor levels that occur."""
    columns = {name: _joined_column([table[name] for table in tables]) for name in tables[0].columns}
    return Table(columns, np.concatenate([table.positions for table in tables]))


def _joined_column(columns: Sequence[Column]) -> Column:
    missing = np.concatenate([column.missing for column in columns])
    # A part with only nulls is typed as numbers, so any part with levels makes the column a factor.
    texts = [column for column in columns if column.levels is not None]
    if not texts:
        return replace(columns[0], values=np.concatenate([column.values for column in columns]), missing=missing)
    first, *others = (column.take(~column.missing).labels() for column in texts)
    codes = np.full(missing.size, -1)
    codes[~missing], levels = pd.factorize(first.append(others), sort=True)
    return replace(texts[0], values=codes, missing=missing, levels=levels)
