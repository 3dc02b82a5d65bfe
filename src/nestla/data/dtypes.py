"""This module converts the many ways of storing a column to the few that `Column` knows, without losing a digit."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from nestla.errors import DataContractError

EXACT_INTEGERS = 2**53  # A float holds every integer below this, and only some above it.
CLOCK = "clock"
SINGLE = "float32"


def from_arrow(array: Any) -> pd.Series:
    """Convert an Arrow array to a pandas Series, keeping integers exact beside nulls."""
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if pa.types.is_dictionary(array.type):  # pyarrow cannot convert unsigned codes, or levels that are string views.
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        kind = pa.dictionary(pa.int32(), _without_views(array.type.value_type), array.type.ordered)
        parts = [(chunk.indices.cast(kind.index_type), chunk.dictionary.cast(kind.value_type)) for chunk in chunks]
        array = pa.chunked_array([pa.DictionaryArray.from_arrays(*part, ordered=kind.ordered) for part in parts], kind)
    elif pa.types.is_time64(array.type):  # Python's times have no nanoseconds.
        array = array.cast(pa.time64("us"), safe=False)
    elif array.type != _without_views(array.type):
        array = array.cast(_without_views(array.type))
    return array.to_pandas(date_as_object=False, integer_object_nulls=True)


def _without_views(kind: Any) -> Any:
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def from_sequence(values: Any) -> pd.Series:
    """Convert a list or an array to a Series. pandas alone would round long integers that stand beside a None."""
    series = pd.Series(values)
    if (
        isinstance(values, list | tuple)
        and series.dtype.kind == "f"
        and (np.abs(series.values) >= EXACT_INTEGERS).any()
    ):
        return pd.Series(values, dtype=object)
    return series


def plain(name: str, series: pd.Series) -> tuple[pd.Series, str | None]:
    """Return the Series as numbers, booleans, dates, durations, text or a categorical, and its notation.

    The notation records what the values no longer show: the frequency of periods, `CLOCK` for times of day, or
    `SINGLE` for single precision.
    """
    if isinstance(series.dtype, pd.ArrowDtype) and series.dtype.kind not in "biuf":
        series = from_arrow(series.array.__arrow_array__())
    elif isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype == object:
        contents = types.infer_dtype(series, skipna=True)
        if contents == "time":
            return _since_midnight(series), CLOCK
        series = _unboxed(name, series, contents)
    dtype = series.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return series.dt.start_time, series.array.freqstr
    if dtype.kind == "c":
        raise DataContractError(f"Column '{name}' holds complex numbers. Take their real parts or their moduli.")
    return series, SINGLE if dtype.kind == "f" and dtype.itemsize == 4 else None


def _unboxed(name: str, series: pd.Series, contents: str) -> pd.Series:
    """Give a column of Python objects the storage that its contents call for."""
    match contents:
        case "string":
            return series
        case "boolean":
            return series.where(series.notna(), None).astype("boolean")
        case "integer" | "integer-na" | "floating" | "mixed-integer-float" | "decimal" | "empty":
            return _numbers(series, contents == "integer")
        case "date" | "datetime" | "datetime64":
            return _dates(series)
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(series)
        case "period":
            return series.astype(pd.PeriodDtype(series.dropna().iloc[0].freq))
    present = series.dropna()
    for value in (value for value in present if types.is_list_like(value)):
        raise DataContractError(f"Column '{name}' must have one value in each row, but a row holds {value!r:.60}.")
    if all(map(types.is_number, present)):
        return _numbers(series, False)
    return series.map(as_text, na_action="ignore")


def as_text(value: object) -> str:
    """Return a value as a label. A whole number is spelled the same whether or not it is stored as one."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def _numbers(series: pd.Series, are_integers: bool) -> pd.Series:
    """Return floats, unless the values are integers or floats could round them. Those past 64 bits become text."""
    is_present = series.notna().to_numpy()
    present = series.to_numpy()[is_present]
    if not are_integers:
        floats = np.full(len(series), np.nan)
        floats[is_present] = present
        are_exact = all(map(types.is_float, series.to_numpy()[np.abs(floats) >= EXACT_INTEGERS]))
        if are_exact or (floats > np.floor(floats)).any() or np.isinf(floats).any():
            return pd.Series(floats)
    integers = np.zeros(len(series), dtype=object)
    integers[is_present] = list(map(int, present))
    low, high = integers.min(initial=0), integers.max(initial=0)
    for storage in (np.int64, np.uint64):
        if np.iinfo(storage).min <= low and high <= np.iinfo(storage).max:
            return pd.Series(pd.arrays.IntegerArray(integers.astype(storage), ~is_present))
    return pd.Series(list(map(str, integers))).where(is_present)


def _dates(series: pd.Series) -> pd.Series:
    """Return the values as dates. If some have a time zone, all are put in the first such zone.

    A date with no zone is then read on that zone's clock.
    """
    zones = [getattr(value, "tzinfo", None) for value in series]
    zone = next(filter(None, zones), None)
    if zone is None:
        return pd.to_datetime(series)
    dates, is_naive = pd.DatetimeIndex(pd.to_datetime(series, utc=True)), np.array([own is None for own in zones])
    return pd.Series(dates.tz_convert(zone).where(~is_naive, in_zone(dates.tz_localize(None), zone)))


def in_zone(times: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    """Return the instants at which the clocks of a zone show these times. A repeated hour is taken as the first."""
    return times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")


def _since_midnight(series: pd.Series) -> pd.Series:
    codes, times = pd.factorize(series)
    elapsed = [((t.hour * 60 + t.minute) * 60 + t.second) * 10**6 + t.microsecond for t in times]
    return pd.Series(np.array([*elapsed, "NaT"], dtype="timedelta64[us]")[codes])
