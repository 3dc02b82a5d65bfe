"""Adding predictions to a Spark frame as new columns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nestla.data.spark_frames import restored, selected, without_rows
from nestla.data.table import existing_columns
from nestla.errors import ModelValidationError, NestlaError, listing

# Each batch pays for one selected inversion, so larger batches are faster, but take more memory.
_BATCH_ROWS = 2**17


def with_columns(frame: Any, inputs: list[str], predict: Callable[[Any], Mapping[str, Any]], kept: list[str]) -> Any:
    """Return a lazy frame with the `kept` columns, and those that `predict` computes from a table of `inputs`."""
    import pyarrow
    from pyspark.sql.types import DoubleType, StructField, StructType

    read = existing_columns(frame, kept + inputs, set(inputs) - set(kept))
    used = [name for name in read if name in inputs]
    # Predicting an empty table gives the names of the new columns, and raises any error that needs no rows.
    added = list(predict(without_rows(frame, used)))
    if taken := [name for name in kept if name.lower() in map(str.lower, added)]:
        raise ModelValidationError(
            f"The frame's {listing(taken)} would clash with the prediction's own columns, {listing(added)}. "
            "Rename or drop it first."
        )

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for table in (each.rename_columns(read) for each in _tables(batches)):
            try:
                columns = predict(restored(table.select(used), used))
            except NestlaError as error:
                error.add_note("Rows are counted from the start of one batch of the Spark frame.")
                raise
            # NaN becomes null, because Spark ranks NaN above every number, so a filter such as `mean > 1000` keeps it.
            results = {name: pyarrow.array(np.asarray(columns[name], np.float64), from_pandas=True) for name in added}
            yield from pyarrow.table({name: table[name] for name in kept} | results).to_batches()

    fields = [frame.schema[name] for name in kept] + [StructField(name, DoubleType()) for name in added]
    return selected(frame, read, kept).mapInArrow(task, StructType(fields))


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
