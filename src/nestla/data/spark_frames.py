"""Operations on Spark frames through Spark's own API: selecting columns, collecting rows and checking keys."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from nestla.errors import DataContractError, listing

MAX_DRIVER_ROWS = 100_000  # Collecting more rows makes a fit faster, and takes more of the driver's memory.


def is_spark(data: Any) -> bool:
    """Return whether a table is a Spark frame, classic or Spark Connect, without importing PySpark."""
    return any(
        (kind.__module__, kind.__name__) == ("pyspark.sql.dataframe", "DataFrame") for kind in type(data).__mro__
    )


def selected(frame: Any, names: Sequence[str], as_given: Collection[str] = ()) -> Any:
    """Select columns and rename them by position, since Spark's Arrow functions cannot read a name with a dot.

    Decimals are cast to floats here, where that is cheap, unless they are listed in `as_given`.
    """
    kinds, columns = dict(frame.dtypes), []
    for place, name in enumerate(names):
        column = frame[f"`{name.replace('`', '``')}`"]
        is_cast = kinds[name].startswith("decimal") and name not in as_given
        columns.append((column.cast("double") if is_cast else column).alias(f"column{place}"))
    return frame.select(columns)


def without_rows(frame: Any) -> Any:
    """Return the frame's schema as an empty Arrow table. No row is computed."""
    return frame.limit(0).toArrow()


def collected(frame: Any, names: Sequence[str], most: int) -> Any:
    """Return the named columns as an Arrow table, or None, without moving any row, if there are over `most`."""
    import pyarrow

    if frame.limit(min(most + 1, 2**31 - 1)).count() > most:
        return None
    table, zone = selected(frame, names).toArrow(), frame.sparkSession.conf.get("spark.sql.session.timeZone")
    # `toArrow` gives UTC, but the executors see the session's time zone, which defines the user's days.
    zoned = (f.with_type(pyarrow.timestamp("us", zone)) if getattr(f.type, "tz", None) else f for f in table.schema)
    return table.cast(pyarrow.schema(zoned)).rename_columns(list(names)) if names else table


def on_driver(frame: Any, names: Sequence[str]) -> Any:
    """Collect the named columns for work that cannot run on the executors. Raise if there are too many rows."""
    if (table := collected(frame, names, MAX_DRIVER_ROWS)) is None:
        raise DataContractError(
            f"This needs its rows on the driver, and the Spark frame has more than {MAX_DRIVER_ROWS:,}. "
            "Pass fewer, or collect them yourself with toArrow()."
        )
    return table


def per_group(
    frame: Any, names: Sequence[str], keys: Sequence[str], record: Callable[[Any], dict[str, Any]], schema: Any
) -> Any:
    """Return a lazy frame with a row for each group: its keys, and the `record` of its rows as an Arrow table."""
    import pyarrow
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructType

    def task(rows: Any) -> Any:
        rows = rows.rename_columns(names)
        result = pyarrow.Table.from_pylist([record(rows)], schema)
        return pyarrow.table({key: rows[key][:1] for key in keys} | {name: result[name] for name in schema.names})

    inputs = selected(frame, names, keys)
    grouping = [inputs.columns[names.index(key)] for key in keys]
    fields = [frame.schema[key] for key in keys] + from_arrow_schema(schema).fields
    # Without an explicit count, Spark would merge small partitions, however long their groups take to fit.
    tasks = int(frame.sparkSession.conf.get("spark.sql.shuffle.partitions").replace("auto", "200"))
    return inputs.repartition(tasks, *grouping).groupBy(grouping).applyInArrow(task, StructType(fields))


def require_keys(frame: Any, keys: Sequence[str]) -> None:
    """Raise unless the keys identify each row."""
    from pyspark.sql import functions

    chosen = selected(frame, keys, keys)
    places = chosen.columns
    counted = chosen.groupBy(places).count()
    floats = {name for name, kind in counted.dtypes if kind in ("float", "double")}
    lacks = [
        functions.isnull(place) | functions.isnan(place if place in floats else functions.lit(0)) for place in places
    ]
    faulty = counted.where(functions.greatest(functions.col("count") > 1, *lacks)).first()
    if faulty is not None:
        *values, count = faulty
        raise DataContractError(
            f"The keys {listing(keys)} must identify each row and never be missing, but {count:,} of the rows "
            f"{'has' if count == 1 else 'have'} the keys {listing(values)}."
        )
