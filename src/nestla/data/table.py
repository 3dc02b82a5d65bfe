"""This module takes the columns that a model reads from any kind of table."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from nestla.data.column import Column, Selection
from nestla.data.dtypes import from_arrow, from_sequence
from nestla.data.spark_frames import is_spark, on_driver
from nestla.errors import DataContractError, plural, suggestion
from nestla.numerics.arrays import Floats, Ints, Mask

_CHUNK_ROWS = 32_768  # Larger chunks need fewer Python calls, and smaller ones stay in the cache.
_FEWEST_TO_SPLIT = 12_000  # With fewer rows, handing chunks to threads costs more than it saves.

Result = TypeVar("Result")


class Breach(NamedTuple):
    """A breach records how many values of a column break a rule, and which is the first."""

    need: str
    column: str
    found: int
    value: object  # This is the first bad value, and `row` is where it stands.
    row: int
    advice: str

    def error(self, kind: type[DataContractError]) -> DataContractError:
        """Return the error to raise. It keeps the breach, so that counts from parts of a table can be added up."""
        error = kind(
            f"{self.need}, but '{self.column}' has {plural(self.found, 'other value')} "
            f"(first: {self.value} in row {self.row}). {self.advice}".rstrip()
        )
        vars(error)["breach"] = self
        return error


@dataclass(frozen=True, eq=False)
class Table:
    """A table holds n rows of a user's data. `positions`, shape (n,), gives their row numbers there, from 0."""

    columns: Mapping[str, Column]
    positions: Ints

    @classmethod
    def read(cls, data: Any, names: Iterable[str], optional: Collection[str] = (), copy: bool = True) -> "Table":
        """Take the named columns, which must exist unless they are optional."""
        wanted = existing_columns(data, names, optional)
        series, length = select(data, wanted)
        return cls({name: Column.from_series(name, series[name], copy) for name in wanted}, np.arange(length))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def take(self, rows: Selection) -> "Table":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return Table({name: column.take(rows) for name, column in self.columns.items()}, self.positions[rows])

    def chunks(self, at_least: int = 0) -> list["Table"]:
        """Split the rows into equal chunks that fit the cache. The split never depends on the number of threads."""
        if len(self) < max(_FEWEST_TO_SPLIT, 2 * at_least):
            return [self]
        count = 2 * -(-len(self) // (2 * max(_CHUNK_ROWS, at_least)))
        edges = [len(self) * index // count for index in range(count + 1)]
        return [self.take(slice(*edges[index : index + 2])) for index in range(count)]

    @cached_property
    def head(self) -> "Table":
        return self.take(slice(1))

    def gather(self, function: Callable[["Table"], Result], combine: object) -> Result:
        """Apply the function to the table. This method and the next five implement `Source`, with a single part."""
        return function(self)

    def together(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        return [job() for job in jobs]

    def narrowed(self, select: Callable[["Table"], "Table"], count: int) -> "Table":
        return self if count == len(self) else select(self)

    def sample(self, stride: int) -> "Table":
        """Return one random row from each run of `stride` rows, so that no order or cycle biases the sample."""
        if stride == 1:
            return self
        starts = np.arange(0, len(self) - stride + 1, stride)
        return self.take(starts + np.random.default_rng(0).integers(stride, size=starts.size))

    def representatives(self, keys: object) -> "Table":
        return self

    def distinct(self, points: Callable[["Table"], Floats]) -> Floats:
        return sorted_distinct(points(self))

    @property
    def zones(self) -> dict[str, tzinfo | None]:
        """Return the time zone of each column of dates, or of text that spells them."""
        columns = (column.as_quantity() for column in self.columns.values())
        return {column.name: column.zone for column in columns if column.kind == "date"}

    def missing(self, names: Iterable[str]) -> Mask:
        """Return whether each row lacks a value in any of the named columns, shape (n,)."""
        lacking = np.zeros(len(self), dtype=bool)
        for name in names:
            lacking |= self.columns[name].missing
        return lacking

    def require(
        self,
        valid: Mask,
        column: Column,
        need: str,
        advice: str = "",
        error: type[DataContractError] = DataContractError,
    ) -> None:
        """Raise unless every row is valid, saying what was needed, what was found and where."""
        if valid.all():
            return
        bad = np.flatnonzero(~valid)
        value = column.take(bad[:1]).labels()[0]
        raise Breach(need, column.name, bad.size, value, int(self.positions[bad[0]]), advice).error(error)

    def require_finite(self, unless: Mask | bool = False) -> None:
        for column in self.columns.values():
            if column.values.dtype.kind == "f":
                advice = "Set them to missing to leave those rows out."
                self.require(~np.isinf(column.values) | unless, column, "A model needs finite numbers", advice)


def sorted_distinct(points: Floats) -> Floats:
    """Return the sorted distinct values of an (n,) array, or the sorted distinct rows of an (n, d) array."""
    if points.ndim == 1:
        points = np.sort(points)
        return points[np.concatenate([[True], points[1:] != points[:-1]])]
    order = np.argsort(points[:, 0])
    if not np.diff(points[order, 0]).all():  # The full sort is several times slower, and only ties need it.
        order = np.lexsort(points.T[::-1])
    points = points[order]
    return points[np.concatenate([[True], (points[1:] != points[:-1]).any(axis=1)])]


def existing_columns(data: Any, names: Iterable[str], optional: Collection[str] = ()) -> list[str]:
    """Return each name once, leaving out optional ones that the table lacks. Any other must be in the table.

    An optional name is refused if an unused column spells it in another case, so that `tau` is not 2π beside `Tau`.
    """
    available, names = Counter(column_names(data)), dict.fromkeys(names)
    wanted = [name for name in names if name in available or name not in optional]
    for name in names.keys() - wanted:
        for twin in (column for column in available if column.strip().lower() == name.lower() and column not in names):
            raise DataContractError(
                f"The table has no column '{name}'. Did you mean '{twin}'? If not, rename '{twin}'."
            )
    for name in wanted:
        if name not in available:
            raise DataContractError(f"The table has no column '{name}'. {suggestion(name, available)}")
        if available[name] > 1:
            raise DataContractError(f"The table has two columns named '{name}'. Rename one.")
    return wanted


def column_names(data: Any) -> list[str]:
    if isinstance(data, pd.DataFrame | Mapping):
        return list(map(str, _keys(data)))
    if _is_records(data):
        return list(dict.fromkeys(str(name) for record in data for name in record))
    return list((data if is_spark(data) else _other_frame(data)).columns)


def select(data: Any, names: Sequence[str]) -> tuple[dict[str, pd.Series], int]:
    """Return the named columns of any kind of table as pandas Series, and the number of rows."""
    if is_spark(data):
        data = on_driver(data, names)
    wanted = set(names)
    if _is_records(data):
        keys = list(dict.fromkeys(key for record in data for key in record if str(key) in wanted))
        return {str(key): from_sequence([record.get(key) for record in data]) for key in keys}, len(data)
    if isinstance(data, Mapping):
        keys = [key for key in data if str(key) in wanted] or list(data)[:1]
        series = {str(key): _to_series(str(key), data[key]) for key in keys}
        lengths = {name: len(column) for name, column in series.items()}
        if len(set(lengths.values())) > 1:
            raise DataContractError(f"The columns must have one length, but their lengths are {lengths}.")
        return series, max(lengths.values(), default=0)
    if isinstance(data, pd.DataFrame):
        return {str(key): data[key] for key in _keys(data) if str(key) in wanted}, len(data)

    frame = _other_frame(data)
    return {name: _other_series(frame[name].to_native()) for name in names}, len(frame)


def _other_series(values: Any) -> pd.Series:
    """Convert a column of any library that Narwhals knows, by way of Arrow where Arrow has its type."""
    import narwhals as nw

    column = nw.from_native(values, series_only=True)
    if not column.implementation.is_polars():
        return from_arrow(column.to_arrow())
    if column.dtype == nw.Object:
        return pd.Series(column.to_list(), dtype=object)
    if column.dtype in (nw.Int128, nw.UInt128):
        if not column.is_between(-(2**63), 2**63 - 1).all():
            return pd.Series([None if value is None else Decimal(value) for value in column.to_list()], dtype=object)
        column = column.cast(nw.Int64)
    if column.dtype == nw.Categorical:  # A Polars Categorical, unlike an Enum, declares no order.
        column = column.cast(nw.String)
    series = from_arrow(column.to_arrow())
    return series.cat.as_ordered() if column.dtype == nw.Enum else series


def _keys(data: pd.DataFrame | Mapping[Any, Any]) -> list[Any]:
    return list(data) if isinstance(data, Mapping) else data.columns.to_numpy(object).tolist()


def _is_records(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(record, Mapping) for record in data)


def _other_frame(data: Any) -> Any:
    import narwhals as nw

    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise DataContractError(
            "The data must be a pandas or polars DataFrame, a pyarrow Table, a dict of columns, "
            f"a list of records, or a Spark DataFrame, not a {type(data).__name__}."
        )
    return frame


def _to_series(name: str, values: Any) -> pd.Series:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return from_arrow(values)
    if not isinstance(values, Collection) or isinstance(values, str) or getattr(values, "ndim", 1) != 1:
        raise DataContractError(f"Column '{name}' must be a sequence with one value per row.")
    if hasattr(values, "to_arrow"):
        return _other_series(values)
    return from_sequence(values.to_pandas() if hasattr(values, "to_pandas") else values)
