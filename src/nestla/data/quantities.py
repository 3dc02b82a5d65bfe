"""This module reads text as numbers, dates or durations, in those notations that have only one meaning."""

import re

import numpy as np
import pandas as pd

from nestla.numerics.arrays import Floats

_NUMERAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?"
_OFFSET = r"(?:Z|[-+]\d\d(?::?\d\d)?)"
_ISO_DATE = rf"\d{{4}}(?:[-/]\d\d?|(?:[-/.]\d\d?){{2}}(?:[T ](?:{_CLOCK}|\d\d))?)"
_ISO_INSTANT = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK} ?{_OFFSET}"
_QUARTER = r"(?:\d{4}[- ]?[Qq][1-4]|[Qq][1-4][- /]?\d{4})"
_ISO_WEEK = r"\d{4}-?W\d\d"
_STATA_MONTH = r"\d{4}[Mm]\d\d?"
_NAMED_MONTH = r"(?:\d\d?[- ]?)?[A-Za-z]{3}[- ]?\d{4}"
_DURATION = rf"(?:-?\d+ days?,? \+?)?\d*{_CLOCK}|-?\d+ days?"


def read_numbers(texts: pd.Index) -> Floats:
    """Return each text as a number, or NaN where it is not one."""
    return np.asarray(pd.to_numeric(texts.astype(str), errors="coerce"), dtype=np.float64)


def read_quantities(texts: pd.Index) -> pd.Index | None:
    """Return the texts as numbers, dates or durations, or None unless one notation fits them all.

    A week, a month or a quarter is read as its first day, and a clock time as the duration since midnight. Dates have a
    time zone only if they are written with one.
    """
    first = str(texts[0]).strip() if len(texts) else "0"
    if re.fullmatch(_NUMERAL, first):
        numbers = read_numbers(texts)
        return pd.Index(numbers) if np.isfinite(numbers).all() else None
    for pattern, read in _READERS.items():
        if re.fullmatch(pattern, first) and (stripped := texts.astype(str).str.strip()).str.fullmatch(pattern).all():
            values = read(stripped)
            return None if values.hasnans else values
    return None


def _dates(texts: pd.Index, form: str = "ISO8601", utc: bool = False) -> pd.Index:
    return pd.to_datetime(texts, format=form, errors="coerce", utc=utc)


def _instants(texts: pd.Index) -> pd.Index:
    """Return the texts as dates at the first one's offset from UTC, since an index has only one time zone."""
    return _dates(texts, utc=True).tz_convert(_dates(texts[:1]).tz)


def _quarters(texts: pd.Index) -> pd.Index:
    texts = texts.str.replace(r"^[Qq](\d)\D?(\d{4})$", r"\2Q\1", regex=True)
    return _dates(texts.str[:4] + texts.str[-1].map({"1": "-01", "2": "-04", "3": "-07", "4": "-10"}))


def _named_months(texts: pd.Index) -> pd.Index:
    return _dates(texts.str.replace("[- ]", "", regex=True).str.replace(r"^(\D)", r"01\1", regex=True), "%d%b%Y")


def _durations(texts: pd.Index) -> pd.Index:
    return pd.to_timedelta(texts.str.replace(r"^([^:]*:\d\d)$", r"\1:00", regex=True), errors="coerce")


def _twelve_hour_times(texts: pd.Index) -> pd.Index:
    return _dates("1970-01-01 " + texts, "mixed") - pd.Timestamp("1970-01-01")


_READERS = {
    _ISO_DATE: _dates,
    _ISO_INSTANT: _instants,
    _QUARTER: _quarters,
    _ISO_WEEK: lambda texts: _dates(texts.str.replace("-", "") + "1", "%GW%V%u"),
    _STATA_MONTH: lambda texts: _dates(texts.str.lower(), "%Ym%m"),
    _NAMED_MONTH: _named_months,
    f"(?:{_DURATION})": _durations,
    f"{_CLOCK} ?[AaPp][Mm]": _twelve_hour_times,
}
