"""This module holds one column of a table, in a form that does not depend on how it was stored."""

from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from nestla.data.dtypes import CLOCK, SINGLE, in_zone, plain
from nestla.data.levels import find_coded_levels, find_levels, remembered
from nestla.data.quantities import read_numbers, read_quantities
from nestla.errors import DataContractError, listing
from nestla.numerics.arrays import Floats, Ints, Mask

Kind = Literal["number", "date", "duration", "boolean", "text", "category", "ordered"]
Selection = slice | Ints | Mask

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "us")
# All of a column's levels are matched at once, up to this many for each row. More helps the chunks of a long table,
# and slows a few rows of a large categorical.
_LEVELS_PER_ROW = 50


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
    notation: str | None = None  # This marks periods, clock times and single precision: see `plain`.

    @classmethod
    def from_series(cls, name: str, series: pd.Series, copy: bool = True) -> "Column":
        """Convert a pandas Series.

        Without `copy` the column may share the user's memory, so it must not be kept in a result.
        """
        series, notation = plain(name, series)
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
            return cls(name, "date", instants.to_numpy().astype("datetime64[us]"), missing, None, zone, notation)
        if dtype.kind == "m":
            return cls(name, "duration", pd.TimedeltaIndex(series).to_numpy(copy=copy), missing, notation=notation)
        # Integers stay integers: as floats, long identifiers would run together.
        storage = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}[dtype.kind]
        values = (series.fillna(storage(0).item()) if missing.any() else series).to_numpy(storage, copy=copy)
        if dtype.kind == "f" and not isinstance(dtype, np.dtype):
            missing = missing | np.isnan(values)  # Nullable storage tells NaN from null.
        return cls(name, "boolean" if dtype.kind == "b" else "number", values, missing, notation=notation)

    @property
    def is_factor(self) -> bool:
        return self.levels is not None or self.kind == "boolean"

    def as_quantity(self) -> "Column":
        """Return text that spells numbers, dates or durations as such, and any other column as it is."""
        if self.kind != "text" or self._quantities is None:
            return self
        quantities = Column.from_series(self.name, pd.Series(self._quantities))
        values = quantities.values[self.values] if len(quantities.values) else np.zeros(len(self.values))
        return replace(quantities, values=values, missing=self.missing)

    @property
    def _quantities(self) -> pd.Index | None:
        assert self.levels is not None
        return remembered(self.levels, read_quantities)

    def numbers(self) -> Floats:
        """Return the values as floats, shape (n,). Dates and durations are counted in days."""
        column = self.as_quantity()
        if column.levels is not None:
            words = column.levels[~np.isfinite(read_numbers(column.levels))]
            found = f"text such as {listing(words, 3)}" if len(words) else "labels; convert it to numbers"
            raise DataContractError(f"Column '{self.name}' must hold numbers here, but it holds {found}.")
        if column.kind in ("date", "duration"):
            return np.asarray((column.values - _EPOCH if column.kind == "date" else column.values) / _DAY)
        return column.values.astype(np.float64, copy=False)

    def levels_as_numbers(self) -> Floats:
        """Return each level read as a number, or NaN where it is not one."""
        assert self.levels is not None
        return read_numbers(self.levels)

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
        if self.levels is not None and len(self.levels) <= _LEVELS_PER_ROW * len(self.values):
            return find_coded_levels(self.name, self.values, self.levels, known)
        values = self.labels()
        if self.kind in ("date", "duration") and known.dtype != values.dtype:
            if self.zone and not types.is_datetime64_dtype(known):
                values = values.tz_localize("UTC").tz_convert(self.zone)
            elif known.dtype.kind not in "mM":
                values = self.as_written(values)
        elif self.notation == SINGLE and known.dtype.kind != "f" and (doubt := self.rounding_doubt(values)):
            raise DataContractError(doubt)
        return find_levels(self.name, values, known)

    def rounding_doubt(self, levels: pd.Index) -> str | None:
        """Return a message if some of these values of the column are identifiers too long for its floats."""
        if self.values.dtype.kind != "f":
            return None
        precision = np.finfo(np.float32 if self.notation == SINGLE else np.float64)
        numbers = levels.to_numpy()
        for number in numbers[np.abs(numbers) >= 2.0 / precision.eps].tolist():
            if precision.dtype.type(f"{number:.{precision.precision}g}") != number:  # A round number is no identifier.
                return (
                    f"'{self.name}' holds identifiers such as {number:.0f} as {precision.dtype}, which rounds them, so "
                    "different ones may have become equal. Read the column as integers or as text."
                )
        return None

    def as_written(self, values: pd.Index) -> pd.Index:
        """Return some of the column's values as levels: periods and clock times as text, and others as they are."""
        if self.notation in (None, SINGLE):
            return values
        codes, distinct = values.factorize(use_na_sentinel=False)
        written = (distinct + _EPOCH).time if self.notation == CLOCK else distinct.to_period(self.notation)
        return pd.Index(list(map(str, written)))[codes]

    def labels(self) -> pd.Index:
        """Return each row's value as the user wrote it."""
        return pd.Index(self.values) if self.levels is None else self.levels[self.values]

    def read_as_in(self, zone: tzinfo | None) -> "Column":
        """Return these dates in a form that can be compared with dates in `zone`.

        If only one of the two sides has a time zone, local clock times are matched.
        """
        dates = self.as_quantity()
        if self.kind in ("category", "ordered") and not self.missing.all():
            dates = replace(Column.from_series(self.name, pd.Series(self.labels())).as_quantity(), missing=self.missing)
        if dates.kind != "date":
            return self
        if (zone is None) == (dates.zone is None):
            return dates if zone else self
        times = pd.DatetimeIndex(dates.values)
        if zone is None:
            times = times.tz_localize("UTC").tz_convert(dates.zone).tz_localize(None)
        else:
            times = in_zone(times, zone)
        return replace(Column.from_series(self.name, pd.Series(times)), notation=self.notation)

    def take(self, rows: Selection) -> "Column":
        values, missing = self.values[rows], self.missing[rows]
        return Column(self.name, self.kind, values, missing, self.levels, self.zone, self.notation)
