"""This module recognises monthly, quarterly and yearly series, whose stamps are never quite evenly spaced."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nestla.numerics.arrays import Floats

DAY, MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
# The stamps of a series may wander over this share of a month. More would admit wider conventions than "the third
# Friday", and would take more irregular series for regular ones.
_WANDER = 0.3
_MARGIN = 0.1  # A new stamp may be this many months outside the range of the fitted ones. More hides real fractions.
_YEARS = (1000, 3000)
_CODED_YEARS = (1700, 2200)  # A wider range would take more counters, such as 100001 to 100012, for months.


Window = tuple[float, float]  # These are the least and greatest distances from a whole step, in steps.


class Calendar(NamedTuple):
    """A calendar has a step of whole months, which is given in months for dates and in years for decimal years."""

    month_shift: np.timedelta64 | None
    step: float
    window: Window


def calendar_of(times: Any) -> Calendar | None:
    """Return the calendar of sorted dates or decimal years (n,), or None if they follow none."""
    if times.dtype.kind == "M":
        shift = np.timedelta64((times[0] + 15 * DAY).astype("datetime64[M]") - times[0], "us")
        shifted = in_months(times + shift)
        return _fitted(shifted - shifted[0], _WANDER, shift)
    if times.dtype.kind != "f":
        return None
    rounding = next((10.0**-digits for digits in range(1, 7) if (times.round(digits) == times).all()), 0.0)
    if _YEARS[0] <= times[0] and times[-1] <= _YEARS[1]:
        return _fitted(12 * (times - times[0]), max(_WANDER, 12 * rounding))
    # Other numbers may be anything, so only rounding to two places or more can excuse them.
    return _fitted(12 * (times - times[0]), 12 * rounding) if 0 < rounding < 0.1 else None


def _fitted(months: Floats, wander: float, month_shift: np.timedelta64 | None = None) -> Calendar | None:
    """Return the calendar from which the months since the first stamp (n,) stray over no more than `wander`."""
    for step in (1, 2, 3, 4, 6, 12 * max(round(np.diff(months).min() / 12), 1)):
        steps = np.rint(months / step)
        strays = months - step * steps
        if np.diff(steps).min() == 1 and np.ptp(strays) <= wander + 1e-9 < step / 2:
            window = float(strays.min() - _MARGIN) / step, float(strays.max() + _MARGIN) / step
            return Calendar(month_shift, step / 12 if month_shift is None else step, window)
    return None


def coded_dates(numbers: Any) -> Any:
    """Return the dates (n,) of codes such as 202103 or 20210321, or None if any number is no such code."""
    if numbers.dtype.kind not in "iuf" or (numbers % 1).any():
        return None
    for form, year in (("%Y%m", 100), ("%Y%m%d", 10_000)):
        if _CODED_YEARS[0] <= numbers.min() / year and numbers.max() / year <= _CODED_YEARS[1]:
            dates = pd.to_datetime(numbers.astype(np.int64).astype(str), format=form, errors="coerce")
            return None if dates.hasnans else dates.to_numpy().astype("datetime64[us]")
    return None


def exact_month_shift(dates: Any) -> np.timedelta64 | None:
    """Return the shift that moves every date to the start of a month, if they share a day of it or are all its last."""
    for shift in (dates[0].astype("datetime64[M]") - dates[0], DAY - time_of_day(dates[0])):
        if ((dates + shift).astype("datetime64[M]") == dates + shift).all():
            return np.timedelta64(shift, "us")
    return None


def in_months(dates: Any) -> Floats:
    """Return the months since 1970, with the fraction of its own month that each date has reached."""
    month = dates.astype("datetime64[M]")
    start, end = month.astype("datetime64[us]"), (month + MONTH).astype("datetime64[us]")
    return np.asarray(month.astype(np.int64) + (dates - start) / (end - start))


def time_of_day(dates: Any) -> Any:
    return dates - dates.astype("datetime64[D]")


def next_periods(starts: Any, frequency: str) -> Any:
    """Return the start of the period after each of the periods that start at these dates."""
    return (pd.DatetimeIndex(starts).to_period(frequency) + 1).start_time.to_numpy().astype("datetime64[us]")
