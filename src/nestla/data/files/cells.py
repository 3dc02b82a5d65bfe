"""From a column of text to numbers, booleans, dates or labels."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from unicodedata import normalize

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from nestla.errors import ConfigurationError, DataContractError, listing, warn

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")

_CODE = r"^0[\dxX]"  # a leading zero makes a label, as in a postcode
_GROUPED = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+$"
_PUNCTUATED = r"^[-+]?\d[\d.]*([,'’ \x{a0}\x{202f}]\d[\d.]*)+$"
_STORAGE = {pa.int64(): pd.Int64Dtype(), pa.float64(): None, pa.bool_(): pd.BooleanDtype()}
# pandas guesses no format with a year of two digits, which is how spreadsheets show dates.
_SHORT_DATES = [
    day + time
    for day, time in product(
        ("%m/%d/%y", "%d/%m/%y", "%m-%d-%y", "%d-%m-%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y"),
        ("", " %H:%M", " %H:%M:%S", " %I:%M %p"),
    )
]
_LAST_SHORT_YEAR = 2039  # 55 is read as 2055, and is as likely to be a year of birth
_MOST_STRAYS = 0.1


@dataclass(frozen=True)
class Spelling:
    """How a file writes its values. Without `decimal` the mark is a point, or beside semicolons either."""

    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = MISSING

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ",") or self.thousands not in (None, ".", ",", "'", " "):
            raise ConfigurationError("--decimal is a point or a comma; --thousands may also be a space or apostrophe.")
        if self.decimal and self.decimal == self.thousands:
            raise ConfigurationError("--decimal and --thousands must differ.")
        try:
            pd.to_datetime(["?"], format=self.date_format or "%Y", errors="coerce")
        except (ValueError, re.error) as error:
            raise ConfigurationError(f"--date-format must be like '%d/%m/%Y': {error}.") from None

    @property
    def mark(self) -> str | None:
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")


def as_text(cells: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    is_missing = pc.is_in(cells, pa.array(["", *spelling.missing]))
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells


def typed(name: str, cells: pa.ChunkedArray, is_label: bool, spelling: Spelling, has_semicolons: bool) -> pd.Series:
    """`is_label` says that the model uses the column as a grouping, so that it may hold anything."""
    numerals = _numerals(cells, spelling, has_semicolons)
    values = _cast(numerals)
    if values is None or ((is_label or values.type == pa.int64()) and _count(cells, _CODE)):
        dates = _as_dates(name, cells, is_label, spelling.date_format)
        if dates is not None:
            return dates
        if not is_label:
            _refuse_damaged_numbers(name, cells, numerals)
            _warn_of_twins(name, cells)
        return cells.to_pandas()
    if is_label and pc.count_distinct(values) != pc.count_distinct(cells):
        return cells.to_pandas()  # as numbers, 1.1 and 1.10 would be one group
    may_group = _takes_commas(spelling, has_semicolons) and spelling.thousands != "." and not is_label
    if may_group and 0 < _count(cells, _GROUPED) == _count(cells, r"\."):
        raise DataContractError(
            f"In '{name}', the point in {_matching(cells, _GROUPED)[0]} could mark thousands or decimals. "
            "Say which with --thousands '.' or --decimal '.'."
        )
    return values.to_pandas(types_mapper=_STORAGE.get)


def _count(cells: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0


def _matching(cells: pa.ChunkedArray, pattern: str) -> list[str]:
    return cells.filter(pc.match_substring_regex(cells, pattern)).unique().to_pylist()


def _takes_commas(spelling: Spelling, has_semicolons: bool) -> bool:
    return spelling.mark == "," if spelling.mark else has_semicolons


def _numerals(cells: pa.ChunkedArray, spelling: Spelling, has_semicolons: bool) -> pa.ChunkedArray:
    """The cells as a program would write them, if they are numbers."""
    if spelling.thousands:
        marks = {" ": r" \x{a0}\x{202f}", "'": "'’"}.get(spelling.thousands, spelling.thousands)
        cells = pc.replace_substring_regex(cells, rf"[{marks}](\d{{3}})\b", r"\1")
    if _takes_commas(spelling, has_semicolons):
        cells = pc.replace_substring(cells, ",", ".")
    return cells if pc.all(pc.string_is_ascii(cells)).as_py() else pc.replace_substring(cells, "−", "-")


def _cast(numerals: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for kind in _STORAGE:
        with suppress(pa.ArrowInvalid):
            numerals[:100].cast(kind)  # a failing cast is slow, so most should fail here
            return numerals.cast(kind)
    return None


def _refuse_damaged_numbers(name: str, cells: pa.ChunkedArray, numerals: pa.ChunkedArray) -> None:
    """Such a column would otherwise be a factor."""
    is_word = pc.invert(pc.match_substring_regex(cells, r"\d"))
    others = numerals.filter(pc.invert(is_word))
    if pc.sum(is_word).as_py() > _MOST_STRAYS * pc.count(cells).as_py():
        return
    if len(others) < pc.count(cells).as_py() and _cast(others) is not None:
        raise DataContractError(
            f"'{name}' holds numbers, but also {listing(cells.filter(is_word).unique().to_pylist(), 5)} (first in row "
            f"{pc.index(is_word, True).as_py()}). Correct these, name them with --missing, or write C({name})."
        )
    if (found := _matching(cells, _PUNCTUATED)) and _count(others, r"^[-+]?[\d.,'’ \x{a0}\x{202f}]+$") == len(others):
        raise DataContractError(
            f"'{name}' holds numbers such as {found[0]}. Name their marks with --decimal or --thousands, "
            f"or for a factor write C({name})."
        )


def _warn_of_twins(name: str, cells: pa.ChunkedArray) -> None:
    """Short levels, such as the genotypes Aa and aa, may well differ only in case."""
    first: dict[str, str] = {}
    for level in cells.drop_null().unique().to_pylist():
        if (
            len(level) > 2
            and (twin := first.setdefault(normalize("NFKC", level).casefold().rstrip("."), level)) != level
        ):
            warn(f"'{name}' has both '{twin}' and '{level}', which count as two levels. Check their spelling.")
            return


def _as_dates(name: str, cells: pa.ChunkedArray, is_label: bool, date_format: str | None) -> pd.Series | None:
    """The column as dates, if one reading fits all of it."""
    distinct = cells.drop_null().unique()
    text = distinct.to_pandas()
    formats = dict.fromkeys([*filter(None, [date_format]), *_formats(text[:5], is_label)])
    readings = {form: pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in formats}
    fitting = {form: dates for form, dates in readings.items() if dates.notna().all()}
    if not fitting:
        best = max(readings.values(), key=pd.Series.count, default=None)
        if best is None or is_label or best.count() <= len(text) / 2:
            return None
        raise DataContractError(
            f"'{name}' holds dates such as {text[best.notna()].iloc[0]}, but also {listing(text[best.isna()], 5)}. "
            f"Correct these, name them with --missing, or write C({name})."
        )
    (form, dates), *rivals = fitting.items()
    if form != date_format:
        for rival in (rival for rival, other in rivals if not other.equals(dates)):
            raise DataContractError(
                f"The dates in '{name}', such as {text[0]}, could have the day or the month first. "
                f"Say which with --date-format '{form}' or '{rival}'."
            )
        if "%y" in form and dates.max().year > _LAST_SHORT_YEAR:
            raise DataContractError(
                f"The date {text[dates.idxmax()]} in '{name}' could be in either century. Write the years in full, "
                f"or give --date-format '{form}' if it is in {dates.max().year}."
            )
    places = pc.index_in(cells, distinct).fill_null(-1).to_numpy()
    return pd.Series(dates.array.take(places, allow_fill=True))


def _formats(examples: pd.Series, is_label: bool) -> list[str]:
    formats = []
    for text in (text for text in examples if len(text) < 60 and not text.isdigit()):
        with warnings.catch_warnings(action="ignore"):  # pandas remarks on the order that it is asked to try
            guesses = [guess_datetime_format(text, dayfirst=order) for order in (False, not text[:4].isdigit())]
        formats += [
            "ISO8601" if guess.startswith("%Y-%m-%d") else guess
            for guess in guesses
            if guess and "%d" in guess and "%Y" in guess
        ]
        if not is_label and text[0].isdigit():  # as a label, 1.2.10 is a code
            formats += [form for form in _SHORT_DATES if pd.notna(pd.to_datetime(text, format=form, errors="coerce"))]
    return formats
