"""A timeline places the levels of an ordered index, and any new times, on a scale of steps."""

from datetime import tzinfo
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.dtypes import in_zone
from nestla.data.levels import looked_up
from nestla.data.quantities import read_quantities
from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError, listing, plural
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, require, require_shape
from nestla.terms.temporal.calendar import (
    DAY,
    MONTH,
    Window,
    calendar_of,
    coded_dates,
    exact_month_shift,
    in_months,
    next_periods,
    time_of_day,
)
from nestla.terms.training import Training
from nestla.terms.view import Dimension

# The most steps that a plot forecasts by default. More would show further ahead, at the cost of time and detail.
_LONGEST_DEFAULT_HORIZON = 200


class Timeline:
    """The sorted levels of an index, and their `positions` in steps.

    The step is the smallest gap if all gaps are multiples of it, or the months between the stamps of a calendar
    series, and otherwise the median gap.
    """

    def __init__(
        self,
        term: str,
        expression: Node,
        levels: pd.Index,
        reading: str,
        span: slice,
        zone: tzinfo | None,
        origin: Any,
        month_shift: np.timedelta64 | None,
        step: float,
        positions: Floats,
        window: Window | None = None,
    ) -> None:
        """Take the levels, whose `reading` is by "time" or by "rank". `span` has those between observed rows.

        `origin` (1,) is the first time of the span, on the wall clock of any `zone`. A time that lies within any
        `window` of a whole step stands for that step.
        """
        require_shape(positions, len(levels))
        require_shape(origin, 1)
        require(span.start + 1 < span.stop <= len(levels), "the span must hold two or more of the levels")
        times = _like(origin, _as_times(levels)) if reading == "time" else positions
        require(times is not None and _unit_of(times) == _unit_of(origin), "the levels are other times than the origin")
        require(origin.dtype.kind == "M" or (zone is None and month_shift is None), "only dates have zones and months")
        self.term, self.expression, self._name = term, expression, expression.text
        self.levels, self.reading, self.span, self.zone, self.origin = levels, reading, span, zone, origin
        self.month_shift, self.step, self.positions, self.window = month_shift, step, positions, window
        self.is_whole = bool((positions == np.rint(positions)).all())

    @classmethod
    def learn(cls, term: str, index: Node, fewest_levels: int, data: Training) -> Self:
        expression = data.settled(index)
        column = evaluate(expression, data.examples(expression))
        levels = column.distinct()
        reading, times = _read_levels(term, column, levels, data.settings.warnings)
        order = np.argsort(times, kind="stable")
        levels, times = levels[order], times[order]
        seen = evaluate(expression, data.examples(expression, with_targets=False)).match(levels)
        span = slice(int(seen.min()), int(seen.max()) + 1)
        if len(times[span]) < fewest_levels:
            raise CompilationError(
                f"'{term}' needs {fewest_levels} or more distinct values of "
                f"'{column.name}', and the observed rows have {len(times[span])}."
            )
        if (repeated := np.flatnonzero(times[1:] == times[:-1])).size:
            spellings = listing(levels[repeated[0] : repeated[0] + 2])
            raise DataContractError(f"'{column.name}' spells one time in two ways: {spellings}.")
        if (dates := coded_dates(times)) is not None:
            times = dates
        # Days in a time zone are not all 24 hours long, but they are one step apart all the same.
        is_daily = column.zone and np.unique(time_of_day(_wall_clock(times, column.zone))).size == 1
        times = _wall_clock(times, zone := column.zone if is_daily else None)
        month_shift = exact_month_shift(times[span]) if times.dtype.kind == "M" else None
        origin = times[span][:1].copy()

        def timeline(month_shift: np.timedelta64 | None, step: Any, window: Window | None = None) -> Any:
            build = partial(cls, term, expression, levels, reading, span, zone, origin, month_shift, float(step))
            return build(build(np.zeros(len(levels)), window)._in_steps(times), window)

        unit = cls(term, expression, levels, reading, span, zone, origin, month_shift, 1.0, np.zeros(len(levels)))
        elapsed = unit._elapsed(times[span])
        gaps = np.diff(elapsed)
        step = elapsed[-1] / np.rint(gaps / gaps.min()).sum()
        if _is_whole(elapsed / step).all():
            if column.kind == "date" and column.notation and step.is_integer():  # A period covers its dates.
                return timeline(
                    month_shift, step, (0.0, unit._elapsed(next_periods(origin, column.notation))[0] / step)
                )
            return timeline(month_shift, step)
        if calendar := calendar_of(times[span]):
            regular = timeline(*calendar)
            if np.diff(regular.positions).all():  # A level outside the span could share a step with another.
                return regular
        return timeline(month_shift, np.median(gaps))

    def _in_steps(self, times: Any) -> Floats:
        positions = self._elapsed(times) / self.step
        if self.window:
            steps = np.floor(positions - self.window[0])
            positions = np.where(positions - steps < self.window[1], steps, positions)
        return _snapped(positions)

    def _periods_in_steps(self, starts: Any, frequency: str) -> Floats:
        """Return the first whole step within each period, or the period's start if it holds none."""
        low, high = (self._elapsed(times) / self.step for times in (starts, next_periods(starts, frequency)))
        return np.where(np.ceil(low) < high, np.ceil(low), low)

    def _elapsed(self, times: Any) -> Floats:
        """Return the time since the origin: in the index's own units for numbers, and in months or days for dates."""
        if (times.dtype.kind in "Mm") != (self.origin.dtype.kind in "Mm"):
            needed = "dates" if self.origin.dtype.kind == "M" else "numbers"
            raise DataContractError(f"'{self._name}' held {needed} in the fit, so it must hold {needed} here.")
        if self.month_shift is not None:
            return in_months(times + self.month_shift) - in_months(self.origin + self.month_shift)
        if times.dtype.kind == "u":
            times = times.astype(np.int64)
        elapsed = times - (self.origin.astype(np.int64) if self.origin.dtype.kind == "u" else self.origin)
        return np.asarray(elapsed / DAY if times.dtype.kind in "Mm" else elapsed, dtype=np.float64)

    def labels(self) -> list[str]:
        return [str(level) for level in self.levels]

    def levels_of(self, table: Table) -> Ints:
        """Return each row's level (n,), or -1 for a new time."""
        return evaluate(self.expression, table).match(self.levels).astype(np.int64, copy=False)

    def positions_of(self, table: Table) -> Floats:
        """Return each row's position (n,) in steps, for known and new times alike."""
        levels = self.levels_of(table)
        positions, is_new = self.positions[levels], levels < 0
        if is_new.any():
            positions[is_new] = self._new_positions(evaluate(self.expression, table).take(is_new))
        return positions

    def _new_positions(self, column: Column) -> Floats:
        if self.reading == "time":
            times = column.values if column.levels is None else _parse(column.labels())
            if times is not None:
                times = _wall_clock(_like(self.origin, times), self.zone and column.zone)
                if column.kind == "date" and column.notation and self.is_whole and self.step % 1 == 0:
                    return self._periods_in_steps(times, column.notation)
                return self._in_steps(times)
        elif column.kind == "ordered" and column.levels is not None:
            first, last = looked_up(self.levels[[0, -1]], column.levels)
            codes = column.values.astype(np.int64)
            before, after = (first >= 0) & (codes < first), (last >= 0) & (codes > last)
            if (before | after).all():
                return np.where(before, self.positions[0] + codes - first, self.positions[-1] + codes - last)
        raise DataContractError(
            f"'{self.term}' cannot tell where {listing(column.distinct())} of '{self._name}' lie "
            "among its levels. To predict new times, fit with numbers or dates."
        )

    def dimension(self, horizon: int | None) -> Dimension:
        """Return an axis of the levels and `horizon` further steps, by default a tenth of the observed levels."""
        last, values = self.span.stop - 1, self.levels
        if self.reading == "time":
            if horizon is None:
                horizon = min((last + 1 - self.span.start) // 10, _LONGEST_DEFAULT_HORIZON)
            known = _as_times(values)
            steps = self.positions[last] + np.arange(1, horizon + 1)
            values, later = pd.Index(known + 0 if known.dtype == bool else known), self._times_at(steps)
            if _unit_of(known) != _unit_of(self.origin):  # The levels are codes, of six digits or of eight.
                later = later.strftime("%Y%m" if known[0] < 1e6 else "%Y%m%d").astype(known.dtype)
            if self.zone:
                values = values.tz_localize("UTC").tz_convert(self.zone)
                later = in_zone(pd.DatetimeIndex(later), self.zone)
            values = values.append(later[later > values[-1]]) if horizon else values
        return Dimension(self._name, "time", values, self.expression, last)

    def _times_at(self, positions: Floats) -> pd.Index:
        elapsed, origin = positions * self.step, self.origin
        if self.month_shift is not None:
            steps = np.unique(elapsed.round()).astype(np.int64) * MONTH
            months = (origin + self.month_shift).astype("datetime64[M]") + steps
            return pd.Index(months.astype("datetime64[us]") - self.month_shift)
        if origin.dtype.kind in "Mm":
            return pd.Index(origin + (elapsed * 86_400e6).round().astype("timedelta64[us]"))
        is_whole = origin.dtype.kind != "f" and _is_whole(elapsed).all()
        return pd.Index(origin + (elapsed.round().astype(origin.dtype) if is_whole else elapsed))

    def note(self) -> str:
        """Return a sentence that tells the user what one step is."""
        if self.reading == "rank":
            return f"'{self.term}' takes one step for each level of '{self._name}'."
        unit = "month" if self.month_shift is not None else "day" if self.origin.dtype.kind in "Mm" else ""
        step = plural(int(self.step), unit) if unit and self.step % 1 == 0 else f"{self.step:.6g} {unit and 'days'}"
        return f"'{self.term}' has a step of {step.strip()} in '{self._name}'" + (
            "." if self.is_whole else ", its median gap."
        )


def _read_levels(term: str, column: Column, levels: pd.Index, warnings: list[str]) -> tuple[str, Any]:
    """Return "time" and each level as a number or a date. For levels that are neither, return "rank" and theirs."""
    if column.levels is None:
        return "time", levels.to_numpy().astype(np.int64) if column.kind == "boolean" else levels.to_numpy()
    if column.kind == "category":
        raise CompilationError(
            f"'{term}' needs an order, but '{column.name}' is an unordered categorical. "
            "Make it an ordered one, or numbers or dates."
        )
    if column.kind == "text":
        if (times := _parse(levels)) is not None:
            return "time", times
        warnings.append(
            f"'{term}' takes the values of '{column.name}' in alphabetical order "
            f"({listing(levels, 4)}). For another order, make them numbers, dates or an "
            "ordered categorical."
        )
    return "rank", np.arange(len(levels))


def _as_times(levels: pd.Index) -> Any:
    """Return levels as numbers, dates or durations, or None if they are text that spells none of those."""
    return levels.to_numpy() if levels.dtype.kind in "biufmM" else _parse(levels)


def _like(origin: Any, times: Any) -> Any:
    """Return codes such as 202103 as dates if the origin is a date, and any other times as they are."""
    dates = coded_dates(times) if origin.dtype.kind == "M" and times is not None else None
    return times if dates is None else dates


def _unit_of(times: Any) -> str:
    return {"M": "dates", "m": "durations"}.get(times.dtype.kind, "numbers")


def _snapped(positions: Floats) -> Floats:
    """Return the positions, with those that are whole but for rounding made exactly so."""
    return np.where(_is_whole(positions), np.rint(positions), positions)


def _is_whole(positions: Floats) -> Any:
    return np.abs(positions - np.rint(positions)) < 1e-5


def _parse(texts: pd.Index) -> Any:
    """Return the strings as numbers, dates or durations if they all are, and otherwise None."""
    times = read_quantities(texts)
    return None if times is None else Column.from_series("time", pd.Series(times)).values


def _wall_clock(times: Any, zone: tzinfo | None) -> Any:
    return times if zone is None else pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
