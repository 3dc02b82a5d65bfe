"""A timeline places the levels of an ordered index, and any new times, on a scale of steps."""

from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.levels import looked_up
from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError, listing, plural
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.training import Training
from nestla.terms.view import Dimension

_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
# The most steps that a plot forecasts by default. More would show further ahead, at the cost of time and detail.
_LONGEST_DEFAULT_HORIZON = 200


class Timeline:
    """The sorted levels of an index, and their `positions` in steps.

    The step is the smallest gap if all gaps are multiples of it, and otherwise the median gap.
    """

    def __init__(self, term: str, index: Node, fewest_levels: int, data: Training) -> None:
        self._term, self._expression = term, data.settled(index)
        column = evaluate(self._expression, data.examples(self._expression))
        self._name, levels = column.name, column.distinct()
        times = self._read_levels(column, levels, data.settings.cautions)
        order = np.argsort(times, kind="stable")
        self._levels, times = levels[order], times[order]
        seen = evaluate(self._expression, data.examples(self._expression, with_targets=False)).match(self._levels)
        self.span = slice(int(seen.min()), int(seen.max()) + 1)  # the levels between observed rows
        if len(times[self.span]) < fewest_levels:
            raise CompilationError(
                f"'{term}' needs {fewest_levels} or more distinct values of "
                f"'{self._name}', and the observed rows have {len(times[self.span])}."
            )
        if (repeated := np.flatnonzero(times[1:] == times[:-1])).size:
            spellings = listing(self._levels[repeated[0] : repeated[0] + 2])
            raise DataContractError(f"'{self._name}' spells one time in two ways: {spellings}.")
        # Days in a time zone are not all 24 hours long, but they are one step apart all the same.
        is_daily = column.zone and np.unique(_time_of_day(_wall_clock(times, column.zone))).size == 1
        self._zone = column.zone if is_daily else None
        times = _wall_clock(times, self._zone)
        self._origin, self._step = times[self.span][:1].copy(), 1.0
        self._month_shift = _month_shift(times[self.span]) if times.dtype.kind == "M" else None
        elapsed = self._elapsed(times[self.span])
        gaps = np.diff(elapsed)
        steps = np.rint(gaps / gaps.min())
        self._step = elapsed[-1] / steps.sum()
        if not _is_whole(elapsed / self._step).all():
            self._step = float(np.median(gaps))
        self.positions = self._in_steps(times)
        self.is_whole = bool((self.positions == np.rint(self.positions)).all())

    def _read_levels(self, column: Column, levels: pd.Index, cautions: list[str]) -> Any:
        """Return each level as a number or a date. Levels that are neither are numbered consecutively."""
        self._reading = "time"
        if column.levels is None:
            return levels.to_numpy().astype(np.int64) if column.kind == "boolean" else levels.to_numpy()
        if column.kind == "category":
            raise CompilationError(
                f"'{self._term}' needs an order, but '{column.name}' is an unordered categorical. "
                "Make it an ordered one, or numbers or dates."
            )
        if column.kind == "text":
            if (times := _parse(levels)) is not None:
                return times
            cautions.append(
                f"'{self._term}' takes the values of '{column.name}' in alphabetical order "
                f"({listing(levels, 4)}). For another order, make them numbers, dates or an "
                "ordered categorical."
            )
        self._reading = "rank"
        return np.arange(len(levels))

    def _elapsed(self, times: Any) -> Floats:
        """Return the time since the origin: in the index's own units for numbers, and in months or days for dates."""
        if (times.dtype.kind in "Mm") != (self._origin.dtype.kind in "Mm"):
            needed = "dates" if self._origin.dtype.kind == "M" else "numbers"
            raise DataContractError(f"'{self._name}' held {needed} in the fit, so it must hold {needed} here.")
        if self._month_shift is not None:
            return _months(times + self._month_shift) - _months(self._origin + self._month_shift)
        if times.dtype.kind == "u":
            times = times.astype(np.int64)
        elapsed = times - (self._origin.astype(np.int64) if self._origin.dtype.kind == "u" else self._origin)
        return np.asarray(elapsed / _DAY if times.dtype.kind in "Mm" else elapsed, dtype=np.float64)

    def _in_steps(self, times: Any) -> Floats:
        positions = self._elapsed(times) / self._step
        return np.where(_is_whole(positions), np.rint(positions), positions)

    def labels(self) -> list[str]:
        return [str(level) for level in self._levels]

    def levels_of(self, table: Table) -> Ints:
        """Return each row's level (n,), or -1 for a new time."""
        return evaluate(self._expression, table).match(self._levels).astype(np.int64, copy=False)

    def positions_of(self, table: Table) -> Floats:
        """Return each row's position (n,) in steps, for known and new times alike."""
        levels = self.levels_of(table)
        positions, is_new = self.positions[levels], levels < 0
        if is_new.any():
            positions[is_new] = self._new_positions(evaluate(self._expression, table).take(is_new))
        return positions

    def _new_positions(self, column: Column) -> Floats:
        if self._reading == "time":
            times = column.values if column.levels is None else _parse(column.labels())
            if times is not None:
                return self._in_steps(_wall_clock(times, self._zone and column.zone))
        elif column.kind == "ordered" and column.levels is not None:
            first, last = looked_up(self._levels[[0, -1]], column.levels)
            codes = column.values.astype(np.int64)
            before, after = (first >= 0) & (codes < first), (last >= 0) & (codes > last)
            if (before | after).all():
                return np.where(before, self.positions[0] + codes - first, self.positions[-1] + codes - last)
        raise DataContractError(
            f"'{self._term}' cannot tell where {listing(column.distinct())} of '{self._name}' lie "
            "among its levels. To predict new times, fit with numbers or dates."
        )

    def dimension(self, horizon: int | None) -> Dimension:
        """Return an axis of the levels and `horizon` further steps, by default a tenth of the observed levels."""
        last, values = self.span.stop - 1, self._levels
        if self._reading == "time":
            if horizon is None:
                horizon = min((last + 1 - self.span.start) // 10, _LONGEST_DEFAULT_HORIZON)
            known = values.to_numpy() if values.dtype.kind in "biufmM" else _parse(values)
            steps = self.positions[last] + np.arange(1, horizon + 1)
            values, later = pd.Index(known + 0 if known.dtype == bool else known), self._times_at(steps)
            if self._zone:
                values = values.tz_localize("UTC").tz_convert(self._zone)
                later = later.tz_localize(self._zone, ambiguous=np.ones(horizon, bool), nonexistent="shift_forward")
            values = values.append(later[later > values[-1]]) if horizon else values
        return Dimension(self._name, "time", values, self._expression, last)

    def _times_at(self, positions: Floats) -> pd.Index:
        elapsed, origin = positions * self._step, self._origin
        if self._month_shift is not None:
            steps = np.unique(elapsed.round()).astype(np.int64) * _MONTH
            months = (origin + self._month_shift).astype("datetime64[M]") + steps
            return pd.Index(months.astype("datetime64[us]") - self._month_shift)
        if origin.dtype.kind in "Mm":
            return pd.Index(origin + (elapsed * 86_400e6).round().astype("timedelta64[us]"))
        is_whole = origin.dtype.kind != "f" and _is_whole(elapsed).all()
        return pd.Index(origin + (elapsed.round().astype(origin.dtype) if is_whole else elapsed))

    def note(self) -> str:
        """Return a sentence that tells the user what one step is."""
        if self._reading == "rank":
            return f"'{self._term}' takes one step for each level of '{self._name}'."
        unit = "month" if self._month_shift is not None else "day" if self._origin.dtype.kind in "Mm" else ""
        step = (
            plural(int(self._step), unit) if unit and self._step.is_integer() else f"{self._step:.6g} {unit and 'days'}"
        )
        return f"'{self._term}' has a step of {step.strip()} in '{self._name}'" + (
            "." if self.is_whole else ", its median gap."
        )


def _is_whole(positions: Floats) -> Any:
    return np.abs(positions - np.rint(positions)) < 1e-5


def _parse(texts: pd.Index) -> Any:
    """Return the strings as numbers or as ISO dates if all of them parse, and otherwise None."""
    texts = texts.astype(str)
    numbers = np.asarray(pd.to_numeric(texts, errors="coerce"), dtype=np.float64)
    if np.isfinite(numbers).all():
        return numbers
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    return None if dates.hasnans else dates.tz_convert(None).to_numpy().astype("datetime64[us]")


def _wall_clock(times: Any, zone: tzinfo | None) -> Any:
    return times if zone is None else pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()


def _time_of_day(dates: Any) -> Any:
    return dates - dates.astype("datetime64[D]")


def _month_shift(dates: Any) -> np.timedelta64 | None:
    """Return the shift that moves every date to the start of a month, or None if there is none.

    There is one if the dates share a day of the month, or if each is the last day of its month.
    """
    for shift in (dates[0].astype("datetime64[M]") - dates[0], _DAY - _time_of_day(dates[0])):
        if ((dates + shift).astype("datetime64[M]") == dates + shift).all():
            return np.timedelta64(shift, "us")
    return None


def _months(dates: Any) -> Floats:
    month = dates.astype("datetime64[M]")
    start, end = month.astype("datetime64[us]"), (month + _MONTH).astype("datetime64[us]")
    return np.asarray(month.astype(np.int64) + (dates - start) / (end - start))
