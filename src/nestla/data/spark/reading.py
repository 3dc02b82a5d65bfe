"""Opening a table of any kind as a source of training rows, in memory or on Spark's executors."""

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
    """Collect the named columns of a small Spark frame, sorted by `order`. Return any other table unchanged."""
    most = check_count(max_driver_rows, "max_driver_rows", 1)
    table = collected(data, existing_columns(data, names, optional), most) if is_spark(data) else None
    if table is None:
        return data
    return table.sort_by([(table.column_names.index(key), "ascending") for key in order]) if order else table


@contextmanager
def opened(data: Any, names: Iterable[str], optional: Collection[str], max_driver_rows: int) -> Iterator[Source]:
    """Yield a table as a `Source`. A Spark frame stays on the executors, cached there until the context ends."""
    if not is_spark(data):
        yield Table.read(data, names, optional)
        return
    from nestla.data.spark.parts import Parts
    from nestla.data.spark.table import SparkTable

    with ExitStack() as resources:
        yield SparkTable(Parts(data, existing_columns(data, names, optional), resources), int(max_driver_rows))
