"""From a table of any kind to its training rows, in memory or on Spark's executors."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from nestla.arguments import check_count
from nestla.data.source import Source
from nestla.data.spark_frames import collected, is_spark
from nestla.data.table import Table, existing_columns


def within_reach(
    data: Any, names: Iterable[str], optional: Collection[str], max_driver_rows: int, order: Sequence[str] = ()
) -> Any:
    """A small Spark frame's named columns as an Arrow table, sorted by some of them. Any other table as it is."""
    most = check_count(max_driver_rows, "max_driver_rows", 1)
    table = collected(data, existing_columns(data, names, optional), most) if is_spark(data) else None
    if table is None:
        return data
    return table.sort_by([(table.column_names.index(key), "ascending") for key in order]) if order else table


@contextmanager
def opened(data: Any, names: Iterable[str], optional: Collection[str], max_driver_rows: int) -> Iterator[Source]:
    """A Spark frame's rows stay where they are, and are cached there from the first pass until the end."""
    if not is_spark(data):
        yield Table.read(data, names, optional)
        return
    from nestla.data.spark.parts import Parts
    from nestla.data.spark.table import SparkTable

    with ExitStack() as resources:
        yield SparkTable(Parts(data, existing_columns(data, names, optional), resources), int(max_driver_rows))
