"""This module refuses rows that stay on Spark's executors, for the models that need them in memory."""

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import UnsupportedEngineError


def in_memory(rows: Source, subject: str) -> Table:
    """Return the rows, or refuse them on behalf of a `subject` if they are on Spark's executors."""
    if not isinstance(rows, Table):
        raise UnsupportedEngineError(
            f"{subject} cannot be fitted by Spark's executors. Raise max_driver_rows to fit on the driver."
        )
    return rows
