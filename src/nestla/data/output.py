"""This module returns per-row results in the kind of table that the user works with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nestla.data.table import select
from nestla.errors import ModelValidationError, suggestion

_RETURN_TYPES = ("dict", "numpy", "pandas", "polars", "pyarrow")


def table_type(data: Any) -> str | None:
    """Return the `return_type` that matches a table, or None for a list of records."""
    if isinstance(data, list | tuple):
        return None
    if isinstance(data, Mapping):
        return "dict"
    libraries = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((library for library in libraries if library in _RETURN_TYPES), "pandas")


def row_index(data: Any, length: int) -> pd.Index:
    return data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(length)


def as_table(columns: dict[str, Any], return_type: str, index: pd.Index) -> Any:
    """Return columns of shape (n,) as a table of the given type. Only pandas uses the index."""
    match return_type:
        case "dict":
            return {name: np.asarray(values) for name, values in columns.items()}
        case "numpy":
            return np.column_stack([np.asarray(values) for values in columns.values()])
        case "pandas":
            return pd.DataFrame(columns, index=index, copy=False)
        case "pyarrow":
            import pyarrow

            return pyarrow.table(columns)
        case "polars":
            import polars

            return polars.from_arrow(as_table(columns, "pyarrow", index))
    raise ModelValidationError(f"Unknown return_type '{return_type}'. {suggestion(return_type, _RETURN_TYPES)}")


def frame_of(data: Any, names: list[str]) -> pd.DataFrame:
    """Return the named columns of any kind of table as a DataFrame, with its rows numbered from 0."""
    return pd.DataFrame({name: column.array for name, column in select(data, names)[0].items()})
