"""This module puts the rows of several tables together, for a term that they share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.errors import DataContractError

_HOLDS = {"number": "numbers", "date": "dates", "duration": "durations", "boolean": "booleans"}


def stacked(tables: Mapping[str, Table], names: Iterable[str]) -> Table:
    """Return the named columns of some tables, one below another. The keys name the tables in errors."""
    columns = {name: _joined({key: table[name] for key, table in tables.items()}) for name in names}
    return Table(columns, np.concatenate([table.positions for table in tables.values()]))


def _joined(columns: Mapping[str, Column]) -> Column:
    """Return one column. A factor has the first table's levels, and then those that only later ones have."""
    (first_key, first), *_ = columns.items()
    for key, column in columns.items():
        if _holds(column) != _holds(first):
            raise DataContractError(
                f"'{first.name}' holds {_holds(first)} in the table of '{first_key}', but {_holds(column)} in that of "
                f"'{key}'. A term that they share must read the same kind of value in both, so convert one."
            )
    missing = np.concatenate([column.missing for column in columns.values()])
    if (levels := first.levels) is None:
        return replace(first, values=np.concatenate([column.values for column in columns.values()]), missing=missing)
    for column in columns.values():
        levels = levels.append(column.take(column.match(levels) < 0).distinct())
    levels = levels.sort_values() if first.kind == "text" and levels.inferred_type == "string" else levels
    codes = np.concatenate([column.match(levels) for column in columns.values()])
    return replace(first, values=codes, missing=missing, levels=levels)


def _holds(column: Column) -> str:
    return _HOLDS.get(column.kind, "labels") + " with a time zone" * bool(column.zone)
