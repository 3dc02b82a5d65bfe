"""Caching a Spark frame's columns on the executors, and making passes over them."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow

from nestla.data.spark_frames import restored, selected
from nestla.data.table import Table
from nestla.errors import DataContractError, NestlaError
from nestla.numerics.runtime.threads import running

# Batches of this size fit in the CPU cache, and so move from the JVM three times as fast as larger ones.
_SETTINGS = {
    "spark.sql.execution.arrow.maxRecordsPerBatch": "32767",
    "spark.sql.execution.arrow.maxBytesPerBatch": "2097151",
}
_FAN_IN = 32  # Combining more results in one process saves shuffles, and takes more of its memory.
_OUTCOMES = "partition long, rows long, outcome binary"

Values = Callable[[Iterable[Table]], Iterator[Any]]  # It yields a value or an error for each part that has rows.
Combine = Callable[[Any, Any], Any]


class Parts:
    """A frame cached on the executors as pickled `Table`s, called parts: one for each Arrow batch.

    Closing `resources` releases the cache and restores the session's settings.
    """

    def __init__(self, frame: Any, names: Sequence[str], resources: ExitStack) -> None:
        self._resources = resources
        self._lengths: dict[int, int] | None = None  # The first pass counts the rows of each non-empty partition.
        settings = frame.sparkSession.conf
        for key, value in _SETTINGS.items():
            with suppress(Exception):  # The settings only save time, and serverless Spark forbids them.
                if (former := settings.get(key, None)) != value:  # If equal, a concurrent fit has set it.
                    settings.set(key, value)
                    restore = partial(settings.unset, key) if former is None else partial(settings.set, key, former)
                    resources.callback(restore)
        self._frame = self.cached(selected(frame, names).mapInArrow(partial(_packed, names), "part binary"))

    def __len__(self) -> int:
        if self._lengths is None:
            self.gather(partial(map, len), max)
        return sum((self._lengths or {}).values())

    def cached(self, frame: Any) -> Any:
        """Cache a frame until the resources are closed. Serverless Spark forbids that, and computes it in each pass."""
        with suppress(Exception):
            self._resources.callback(frame.persist().unpersist, blocking=True)
        return frame

    def mapped(self, function: Callable[["Partition"], Iterable[Any]], schema: str) -> Any:
        """Return a lazy frame of the Arrow batches that `function` yields for each partition."""
        lengths = self._lengths or {}
        starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))

        def task(batches: Iterator[Any]) -> Iterator[Any]:
            with running(1):
                yield from function(Partition(batches, starts))

        return self._frame.mapInArrow(task, schema)

    def gather(self, values: Values, combine: Combine) -> Any:
        """Make one pass over the rows, and return the results of `values` reduced by `combine` in row order.

        The first pass also counts the rows of each partition, so its parts do not yet know their row numbers.
        """
        combine, is_first = partial(combined, combine), self._lengths is None

        def task(partition: Partition) -> Iterator[Any]:
            outcome = reduce(combine, values(partition), Nothing)
            if partition.rows:
                yield _outcome(partition.index, partition.rows, outcome)

        outcomes, width = self.mapped(task, _OUTCOMES), max(self._lengths or [0]) + 1
        while width > _FAN_IN:
            width = -(-width // _FAN_IN)
            outcomes = _folded(outcomes, width, combine)
        found = sorted(outcomes.collect())
        outcome = reduce(combine, (pickle.loads(row.outcome) for row in found), Nothing)
        if is_first:
            self._lengths = {row.partition: row.rows for row in found}
        if sum(row.rows for row in found) != len(self) or outcome is Nothing:
            raise DataContractError(
                "The Spark frame gave other rows when it was computed again. Write it to a file or checkpoint it first."
            )
        if isinstance(outcome, NestlaError):
            if is_first:  # The row numbers are now known, so a second pass can name the row.
                return self.gather(values, combine)
            raise outcome
        return outcome


class Partition:
    """An iterator over the parts of one partition, on an executor. It can be read only once."""

    def __init__(self, batches: Iterator[Any], starts: dict[int, int]) -> None:
        from pyspark import TaskContext

        self.index: int = TaskContext.get().partitionId()
        self._batches, self._start, self.rows = batches, starts.get(self.index, 0), 0

    def __iter__(self) -> Iterator[Table]:
        for batch in self._batches:
            for packed in batch.column(0):
                columns, length = pickle.loads(packed.as_buffer())
                self.rows += length
                yield Table(columns, self._start + np.arange(self.rows - length, self.rows))


class Nothing:
    """The sentinel for the result of no rows. It is a class, so that it keeps its identity through pickling."""


def _packed(names: Sequence[str], batches: Iterator[Any]) -> Iterator[Any]:
    for batch in filter(len, batches):
        table = Table.read(restored(batch, names), names)
        yield pyarrow.record_batch({"part": [pickle.dumps((table.columns, len(table)), protocol=5)]})


def _outcome(partition: int, rows: int, outcome: Any) -> Any:
    return pyarrow.record_batch({"partition": [partition], "rows": [rows], "outcome": [pickle.dumps(outcome)]})


def _folded(outcomes: Any, width: int, combine: Combine) -> Any:
    """Combine the results of neighbouring partitions on the executors, as one level of a tree reduction."""

    def fold(table: Any) -> Any:
        ordered = (pickle.loads(each.as_buffer()) for each in table.sort_by("partition")["outcome"])
        rows = sum(table["rows"].to_pylist())
        return typed_as(table, _outcome(table["run"][0].as_py(), rows, reduce(combine, ordered)))

    runs = outcomes.withColumn("run", (outcomes.partition / _FAN_IN).cast("long"))
    return runs.repartition(width, "run").groupBy("run").applyInArrow(fold, _OUTCOMES)


def typed_as(given: Any, result: Any) -> Any:
    """Cast a result to the Arrow types of the table that it came from, which depend on Spark's `useLargeVarTypes`."""
    return pyarrow.table(result).cast(given.select(result.column_names).schema)


def attempted(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, and return any `NestlaError` instead of raising it.

    The error then reaches the driver as a value, so Spark neither retries the task nor buries the message.
    """
    try:
        return function(*arguments)
    except NestlaError as error:
        return error


def combined(combine: Combine, first: Any, second: Any) -> Any:
    """Combine two results, or return the first error. Errors that break the same rule add up their counts."""
    if first is Nothing or second is Nothing:
        return second if first is Nothing else first
    if not isinstance(first, NestlaError):
        return second if isinstance(second, NestlaError) else attempted(combine, first, second)
    own, later = (getattr(each, "breach", None) for each in (first, second))
    if own and later and (own.need, own.column) == (later.need, later.column):
        return own._replace(found=own.found + later.found).error(type(first))
    return first
