"""Typing a column of text as numbers, booleans, dates, durations or labels, according to its role in the model."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from nestla.data.quantities import read_numbers, read_quantities
from nestla.errors import DataContractError, listing, warn

TEXT, PLAIN = "text", "plain"
_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_ADVICE = "Correct these, name them with --missing, or write C({})"
_STORAGE = {pa.int64(): pd.Int64Dtype(), pa.float64(): None, pa.bool_(): pd.BooleanDtype()}
# pandas guesses no format with a short year or without marks, which is how spreadsheets, Stata and SAS write dates.
_DAYS = ("%m/%d/%y", "%d/%m/%y", "%m-%d-%y", "%d-%m-%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y", "%d%b%y", "%d%b%Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", ":%H:%M:%S", " %I:%M %p")
_DATES = ["%m/%Y", "%B %Y", "%b-%y", *(day + time for day in _DAYS for time in _TIMES)]
_parse = partial(pd.to_datetime, errors="coerce", utc=True)
_LAST_SHORT_YEAR = 2039  # A later limit refuses fewer files, but reads 55 as 2055 where a year of birth was meant.
_MOST_STRAYS = 0.1  # With a larger share of words, a column is taken for a factor instead of for damaged numbers.


@dataclass(frozen=True)
class Reading:
    """The user's options, and the notation that a fit found in each column: TEXT, PLAIN, a decimal mark or a format."""

    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] = ()
    notations: Mapping[str, str] = field(default_factory=dict)


def typed(name: str, cells: Any, is_label: bool | None, how: Reading, commas: bool) -> tuple[pd.Series, str]:
    """Return the values of a column of Arrow strings, and their notation. `is_label` is None if it is unused."""
    codes = ["", *(how.missing or _MISSING), *(code + end for code in how.missing for end in (".0", "%"))]
    cells = pc.if_else(pc.is_in(cells, pa.array(codes)), None, cells)
    if is_label is None or (fitted := how.notations.get(name, "")) == TEXT:
        return cells.to_pandas(), TEXT
    numbers, notation = _as_numbers(name, cells, is_label, how.decimal or fitted, commas)
    are_dates = how.date_format and _parse(cells.drop_null()[:50].to_pandas(), format=how.date_format).notna().all()
    if numbers is not None and not are_dates and not _are_codes(cells, numbers, is_label, fitted):
        return numbers.to_pandas(types_mapper=_STORAGE.get), notation
    text = pd.Index((distinct := cells.drop_null().unique()).to_pandas())
    times, notation = _as_dates(name, text, is_label, [form for form in (how.date_format or "", fitted) if "%" in form])
    if times is None and numbers is None and not is_label and (times := read_quantities(text)) is None:
        _check_levels(name, cells, text)
    if times is None:
        return cells.to_pandas(), TEXT
    return pd.Series(times.array.take(pc.index_in(cells, distinct).fill_null(-1), allow_fill=True)), notation


def without_codes(column: pd.Series, codes: Sequence[str]) -> pd.Series:
    """Return the column with each value missing that equals a code, as text or as a number: -999 finds -999.0."""
    numbers = read_numbers(pd.Index(codes))
    if not codes or column.dtype in ("float32", "float64"):
        return column.mask(column.isin(numbers.astype(column.dtype))) if codes else column
    places, values = column.factorize(use_na_sentinel=False)
    is_code = values.astype(str).isin(codes) | (read_numbers(values)[:, None] == numbers).any(axis=1)
    return column.convert_dtypes().mask(is_code[places])


def count(cells: Any, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0


def _are_codes(cells: Any, numbers: Any, is_label: bool, fitted: str) -> bool:
    """Return whether numbers would lose a leading zero, the last digits of an id, or the difference of 1.10 and 1.1."""
    if numbers.type == pa.int64():
        return (is_label or not fitted) and count(cells, r"^0[\dxX]|\d\D" if is_label else r"^0[\dxX]") > 0
    return is_label and (count(cells, r"^0\d|^-?\d{16}") > 0 or pc.count_distinct(numbers) != pc.count_distinct(cells))


def _as_numbers(name: str, cells: Any, is_label: bool, mark: str, commas: bool) -> tuple[Any, str]:
    """Return the cells as numbers or booleans, or else None, and their notation. A percentage gives a proportion."""
    if mark != "," and not commas and ((plain := cast(cells)) is not None or is_label):
        return plain, PLAIN
    unit = next((unit for unit in "$£¥₹€%" if not is_label and count(cells[:1000], f"[{unit}]")), "")
    if unit and (unit != "%" or count(cells, "%$") == pc.count(cells).as_py()):
        cells = pc.replace_substring_regex(cells, rf"[\s\pZ]*[{unit}][\s\pZ]*", "", max_replacements=1)
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$", r"-\1")  # Accountants bracket a negative amount.
    found = {each: numbers for each in ".," if (numbers := cast(cells, each)) is not None}
    if len(found) == 2 and not found["."].equals(found[","]):
        written = "," if count(cells, ",") else "."
        likely = "." if unit in set("$£¥₹") else written if unit == "%" or (commas and written == ",") else ""
        if not (mark := mark if mark in found else likely) and not is_label:
            doubt = f"the mark in {cells.filter(pc.not_equal(*found.values()))[0]} could be for thousands or decimals"
            raise DataContractError(f"In '{name}', {doubt}. Say which with --decimal or --thousands.")
        found = {mark: found[mark]} if mark else {}
    mark, numbers = next(iter(found.items()), (TEXT, None))
    return pc.divide(numbers, 100.0) if found and unit == "%" else numbers, mark if len(found) == 1 else PLAIN


def cast(cells: Any, mark: str | None = None) -> Any:
    """Return the cells as integers, floats or booleans, or else None. With a decimal `mark` they may have thousands."""
    if mark:
        if marked := count(cells, thousands := rf"[{'.,'.replace(mark, '')}'’\pZ]"):
            if marked > count(cells, rf"^[-+−]?[1-9]\d{{0,2}}(,\d\d)*({thousands}\d{{3}})+([{mark}]\d*)?$"):
                return None
            cells = pc.replace_substring_regex(cells, thousands, "")
        cells = pc.replace_substring(pc.replace_substring(cells, mark, "."), "−", "-")
    for kind in _STORAGE:
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(kind)  # A failing cast is slow, so most should fail here.
            return cells.cast(kind)
    return None


def _check_levels(name: str, cells: Any, levels: pd.Index) -> None:
    """Refuse a factor that is numbers but for a few words, and warn of levels that differ only in case."""
    words, filled = cells.filter(is_word := pc.match_substring_regex(cells, r"^\D*$")), pc.count(cells).as_py()
    if 0 < len(words) <= _MOST_STRAYS * filled and len(words) + count(cells, r"^[-+]?[\d.,]*\d$") == filled:
        strays = f"{listing(words.unique(), 5)} (first in row {pc.index(is_word, True)})"
        raise DataContractError(f"'{name}' holds numbers, but also {strays}. {_ADVICE.format(name)}.")
    # Short levels, such as the genotypes Aa and aa, may well differ only in case.
    folded = levels[levels.str.len() > 2].to_series().str.normalize("NFKC").str.casefold().str.rstrip(".")
    if len(twins := folded[folded.duplicated(keep=False)].sort_values(kind="stable").index):
        warn(f"'{name}' has both '{twins[0]}' and '{twins[1]}', which count as two levels. Check their spelling.")


def _as_dates(name: str, text: pd.Index, is_label: bool, given: list[str]) -> tuple[pd.Index | None, str]:
    """Return distinct cells as dates, or else None, and the format that fits them all. A `given` one settles doubts."""
    formats = list(given)
    for cell in (cell for cell in text[:5] if len(cell) < 60 and not cell.isdigit()):
        with warnings.catch_warnings(action="ignore"):  # pandas remarks on the order that it is asked to try.
            guesses = [guess_datetime_format(cell, dayfirst=order) or "" for order in (False, not cell[:4].isdigit())]
        formats += ["ISO8601" if each[:8] == "%Y-%m-%d" else each for each in guesses if "%d" in each and "%Y" in each]
        if not is_label and re.search(r"\d\d", cell):  # As a label, 1.2.10 is a code.
            formats += [form for form in _DATES if pd.notna(_parse(cell, format=form))]
    readings = {form: _parse(text, format=form) for form in dict.fromkeys(formats)}
    form = max(readings, key=lambda form: readings[form].notna().sum(), default=None)
    if form is None or (dates := readings[form]).notna().sum() <= (len(text) - 1 if is_label else len(text) / 2):
        return None, PLAIN
    others = [other for other, found in readings.items() if not found.hasnans and not found.equals(dates)]
    if dates.hasnans:
        doubt = f"but also {listing(text[dates.isna()], 5)}. {_ADVICE.format(name)}"
    elif others and form not in given:
        doubt = f"which could have the day or the month first. Say which with --date-format '{form}' or '{others[0]}'"
    elif form == "%b-%y" and form not in given:
        doubt = f"which could end in a year or a day. For years give --date-format '{form}', or else write C({name})"
    elif "%y" in form and form not in given and (year := dates.max().year) > _LAST_SHORT_YEAR:
        doubt = f"which could be in either century. Write the years in full, or for {year} give --date-format '{form}'"
    else:
        return dates if text.str.contains(r":\d[.\d]+ ?(?:Z|UTC|GMT|[-+]\d)").any() else dates.tz_localize(None), form
    raise DataContractError(f"'{name}' holds dates such as {text[dates.argmax()]}, {doubt}.")
