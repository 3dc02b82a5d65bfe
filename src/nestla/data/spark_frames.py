"""Operations on Spark frames through Spark's own API: selecting columns, collecting rows and checking keys."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nestla.errors import DataContractError, listing

MAX_DRIVER_ROWS = 100_000  # Collecting more rows makes a fit faster, and takes more of the driver's memory.

# Spark accepts these abbreviations from Java's `ZoneId.SHORT_IDS`, which Arrow does not know.
_JAVA_ZONES = {
    "ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Argentina/Buenos_Aires",
    "ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo", "BST": "Asia/Dhaka",
    "CAT": "Africa/Harare", "CNT": "America/St_Johns", "CST": "America/Chicago", "CTT": "Asia/Shanghai",
    "EAT": "Africa/Addis_Ababa", "ECT": "Europe/Paris", "EST": "-05:00", "HST": "-10:00",
    "IET": "America/Indiana/Indianapolis", "IST": "Asia/Kolkata", "JST": "Asia/Tokyo", "MIT": "Pacific/Apia",
    "MST": "-07:00", "NET": "Asia/Yerevan", "NST": "Pacific/Auckland", "PLT": "Asia/Karachi",
    "PNT": "America/Phoenix", "PRT": "America/Puerto_Rico", "PST": "America/Los_Angeles",
    "SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh", "UT": "UTC", "Z": "UTC",
}  # fmt: skip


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


def arrow_zone(zone: str) -> str:
    """Return Arrow's name for a session's time zone, which Java may spell as `PST` or `GMT+8`."""
    if offset := re.fullmatch(r"(?:GMT|UTC?)?([-+])(\d\d?):?(\d\d?)?(?::?00)?", zone):
        return f"{offset[1]}{offset[2]:0>2}:{offset[3] or '':0>2}"
    return _JAVA_ZONES.get(zone, zone)


def restored(rows: Any, names: Sequence[str], zone: str | None = None) -> Any:
    """Return Arrow rows of a `selected` frame as a table with the user's names, and with instants in a valid zone.

    That is the `zone` given, or else the session's, with which Spark labels the rows on an executor.
    """
    import pyarrow

    columns = [
        column.cast(pyarrow.timestamp("us", arrow_zone(zone or own)))
        if (own := getattr(column.type, "tz", None))
        else column
        for column in rows.columns[: len(names)]
    ]
    return pyarrow.table(columns, list(names)) if names else rows


def without_rows(frame: Any, names: Sequence[str]) -> Any:
    """Return the named columns as an empty Arrow table. No row is computed."""
    return restored(selected(frame, names).limit(0).toArrow(), names)


def collected(frame: Any, names: Sequence[str], most: int) -> Any:
    """Return the named columns as an Arrow table, or None, without moving any row, if there are over `most`."""
    if frame.limit(min(most + 1, 2**31 - 1)).count() > most:
        return None
    # `toArrow` gives UTC, but the executors see the session's time zone, which defines the user's days.
    return restored(selected(frame, names).toArrow(), names, frame.sparkSession.conf.get("spark.sql.session.timeZone"))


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
    from pyspark.sql import functions
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructType

    def task(rows: Any) -> Any:
        found = record(restored(rows, names))
        results = {name: pyarrow.array([found.get(name)], rows[name].type, from_pandas=True) for name in schema.names}
        return pyarrow.table({key: rows.column(names.index(key))[:1] for key in keys} | results)

    # The results go in as null columns, so that they come with the Arrow types that the session's settings expect.
    results = from_arrow_schema(schema).fields
    nulls = {field.name: functions.lit(None).cast(field.dataType) for field in results}
    inputs = selected(frame, names, keys)
    grouping = [inputs.columns[names.index(key)] for key in keys]
    fields = [frame.schema[key] for key in keys] + results
    # Without an explicit count, Spark would merge small partitions, however long their groups take to fit.
    tasks = int(frame.sparkSession.conf.get("spark.sql.shuffle.partitions").replace("auto", "200"))
    groups = inputs.repartition(tasks, *grouping).withColumns(nulls).groupBy(grouping)
    return groups.applyInArrow(task, StructType(fields))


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
