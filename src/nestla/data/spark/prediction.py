"""Adding predictions to a Spark frame as new columns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nestla.data.spark_frames import selected, without_rows
from nestla.data.table import existing_columns
from nestla.errors import ModelValidationError, NestlaError, listing

# Each batch pays for one selected inversion, so larger batches are faster, but take more memory.
_BATCH_ROWS = 2**17


def with_columns(frame: Any, inputs: list[str], predict: Callable[[Any], Mapping[str, Any]], kept: list[str]) -> Any:
    """Return a lazy frame with the `kept` columns, and those that `predict` computes from a table of `inputs`."""
    import pyarrow
    from pyspark.sql.types import DoubleType, StructField, StructType

    read = existing_columns(frame, kept + inputs, set(inputs) - set(kept))
    chosen = selected(frame, read, kept)
    # Predicting an empty table gives the names of the new columns, and raises any error that needs no rows.
    added = list(predict(without_rows(chosen).rename_columns(read)))
    if taken := [name for name in kept if name.lower() in map(str.lower, added)]:
        raise ModelValidationError(
            f"The frame's {listing(taken)} would clash with the prediction's own columns, {listing(added)}. "
            "Rename or drop it first."
        )

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for table in (each.rename_columns(read) for each in _tables(batches)):
            try:
                columns = predict(table)
            except NestlaError as error:
                error.add_note("Rows are counted from the start of one batch of the Spark frame.")
                raise
            yield from pyarrow.table(
                {name: table[name] for name in kept} | {name: np.asarray(columns[name]) for name in added}
            ).to_batches()

    fields = [frame.schema[name] for name in kept] + [StructField(name, DoubleType()) for name in added]
    return chosen.mapInArrow(task, StructType(fields))


def _tables(batches: Iterator[Any]) -> Iterator[Any]:
    """Join Arrow batches into tables of at least `_BATCH_ROWS` rows. The last table may be shorter."""
    import pyarrow

    waiting: list[Any] = []
    for batch in filter(len, batches):
        waiting.append(batch)
        if sum(map(len, waiting)) >= _BATCH_ROWS:
            yield pyarrow.Table.from_batches(waiting)
            waiting = []
    if waiting:
        yield pyarrow.Table.from_batches(waiting)
