"""This module holds one column of a table, in a form that does not depend on how it was stored."""

from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from nestla.errors import DataContractError, listing
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.threads import one_at_a_time

Kind = Literal["number", "date", "duration", "boolean", "text", "category", "ordered"]
Selection = slice | Ints | Mask

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "us")
_OBJECT_STORAGE = {
    "integer": "Int64", "floating": "float64", "mixed-integer-float": "float64",
    "decimal": "float64", "empty": "float64", "boolean": "boolean",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Column:
    """A column holds n values and marks those that are missing.

    For a factor, `values` holds each row's position in `levels`. Where `missing` is true, the value is arbitrary.
    """

    name: str
    kind: Kind
    values: NDArray[Any]
    missing: Mask
    levels: pd.Index | None = None
    zone: tzinfo | None = None  # Dates that have a time zone are held in UTC.

    @classmethod
    def from_series(cls, name: str, series: pd.Series, copy: bool = True) -> "Column":
        """Convert a pandas Series.

        Without `copy` the column may share the user's memory, so it must not be kept in a result.
        """
        if series.dtype == object:
            series = _unbox(series)
        dtype = series.dtype
        if isinstance(dtype, pd.ArrowDtype) and "dictionary" in dtype.name:
            series = from_arrow(series.array.__arrow_array__())
            dtype = series.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            codes = series.cat.codes.to_numpy(copy=copy)
            return cls(name, "ordered" if dtype.ordered else "category", codes, codes < 0, dtype.categories)
        if dtype.kind not in "biufmM":
            codes, levels = pd.factorize(series, sort=True)
            return cls(name, "text", codes, codes < 0, pd.Index(levels))
        missing = np.asarray(series.array.isna())
        if dtype.kind == "M":
            instants = pd.DatetimeIndex(series)
            zone, instants = instants.tz, instants.tz_convert(None) if instants.tz else instants
            return cls(name, "date", instants.to_numpy().astype("datetime64[us]"), missing, zone=zone)
        if dtype.kind == "m":
            return cls(name, "duration", pd.TimedeltaIndex(series).to_numpy(copy=copy), missing)
        # Integers stay integers: as floats, long identifiers would run together.
        storage = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}[dtype.kind]
        values = (series.fillna(storage(0).item()) if missing.any() else series).to_numpy(storage, copy=copy)
        if dtype.kind == "f" and not isinstance(dtype, np.dtype):
            missing = missing | np.isnan(values)  # Nullable storage tells NaN from null.
        return cls(name, "boolean" if dtype.kind == "b" else "number", values, missing)

    @property
    def is_factor(self) -> bool:
        return self.levels is not None or self.kind == "boolean"

    def numbers(self) -> Floats:
        """Return the values as floats, shape (n,). Dates and durations are counted in days."""
        if self.levels is not None:
            numerals = self.levels_as_numbers()
            if self.kind == "text" and np.isfinite(numerals).all():  # A file may write months as 01 to 12.
                return np.append(numerals, np.nan)[self.values]
            words = self.levels[~np.isfinite(numerals)]
            found = f"text such as {listing(words, 3)}" if len(words) else "labels; convert it to numbers"
            raise DataContractError(f"Column '{self.name}' must hold numbers here, but it holds {found}.")
        if self.kind in ("date", "duration"):
            return np.asarray((self.values - _EPOCH if self.kind == "date" else self.values) / _DAY)
        return self.values.astype(np.float64, copy=False)

    def levels_as_numbers(self) -> Floats:
        """Return each level read as a number, or NaN where it is not one."""
        assert self.levels is not None
        return np.asarray(pd.to_numeric(self.levels.astype(str), errors="coerce"), dtype=np.float64)

    def distinct(self) -> pd.Index:
        """Return the values that occur: in the order of the levels for a factor, and otherwise sorted."""
        if self.levels is None:
            return pd.Index(np.sort(pd.unique(self.values)))
        used = np.bincount(self.values, minlength=len(self.levels)) > 0
        return self.levels if used.all() else self.levels[used]

    def match(self, known: pd.Index) -> Ints:
        """Return each row's position among the known levels, or -1 for a new level, shape (n,)."""
        if self.levels is known:
            return self.values
        if self.levels is None:
            return _places(pd.Index(self.values), known)
        if len(self.levels) > len(self.values):
            return _places(self.levels[self.values], known)
        return _places(self.levels, known)[self.values]

    def labels(self) -> pd.Index:
        """Return each row's value as the user wrote it."""
        return pd.Index(self.values) if self.levels is None else self.levels[self.values]

    def read_as_in(self, zone: tzinfo | None) -> "Column":
        """Return these dates in a form that can be compared with dates in `zone`.

        If only one of the two sides has a time zone, local clock times are matched.
        """
        if self.kind != "date" or (zone is None) == (self.zone is None):
            return self
        times = pd.DatetimeIndex(self.values)
        if zone is None:
            times = times.tz_localize("UTC").tz_convert(self.zone).tz_localize(None)
        else:
            times = times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
        return Column.from_series(self.name, pd.Series(times))

    def take(self, rows: Selection) -> "Column":
        return Column(self.name, self.kind, self.values[rows], self.missing[rows], self.levels, self.zone)


def from_arrow(array: Any) -> pd.Series:
    """Convert an Arrow array to a pandas Series, keeping integers exact beside nulls."""
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):  # pyarrow 18 cannot convert the unsigned codes that Polars uses.
        array = array.cast(pa.dictionary(pa.int32(), array.type.value_type, array.type.ordered))
    return array.to_pandas(date_as_object=False, integer_object_nulls=True)


def _unbox(series: pd.Series) -> pd.Series:
    """Give a column of Python objects the storage that its contents call for."""
    contents = types.infer_dtype(series, skipna=True)
    if contents == "string":
        return series
    if contents in _OBJECT_STORAGE:
        try:
            return series.where(series.notna(), None).astype(_OBJECT_STORAGE[contents])
        except (OverflowError, TypeError):  # Integers of more than 64 bits can only be labels.
            return series.map(str, na_action="ignore")
    if contents in ("date", "datetime", "datetime64"):
        return pd.to_datetime(series, utc=True)
    if contents in ("timedelta", "timedelta64"):
        return pd.to_timedelta(series)
    return series.map(str, na_action="ignore")


def looked_up(values: Any, known: pd.Index) -> Ints:
    """Return each value's position in `known`, or -1.

    The lock is needed because pandas fills its hash table on first use, and another thread could read half of it.
    """
    with one_at_a_time():
        return known.get_indexer(values)


def _places(values: pd.Index, known: pd.Index) -> Ints:
    """Return each value's position in `known`, or -1. Across types, '3', 3.0 and 3 all match."""
    places = looked_up(values, known)
    unmatched = places < 0
    if unmatched.any() and _type_of(values) != _type_of(known):
        lookup = {_spelling(level): place for place, level in enumerate(known)}
        codes, distinct = pd.factorize(values[unmatched])
        places[unmatched] = np.array([lookup.get(_spelling(value), -1) for value in distinct])[codes]
    return places


def _type_of(levels: pd.Index) -> str:
    return "number" if levels.dtype.kind in "iuf" else "text" if types.is_string_dtype(levels) else str(levels.dtype)


def _spelling(value: object) -> object:
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool | np.bool_ | float) and float(value).is_integer():
        return str(int(value))
    return {"True": "1", "False": "0"}.get(str(value), str(value).removesuffix(".0"))
