"""A table from a delimited or Parquet file."""

import csv
import io
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from unicodedata import normalize

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pandas.tseries.api import guess_datetime_format

from nestla.errors import ConfigurationError, DataContractError

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])
_CODE = r"^0\d+$"  # a leading zero makes a label, as in a postcode
_DECIMAL_COMMA = r"^[-+]?\d+,\d+$"
_THOUSANDS_POINT = r"^[-+]?\d{1,3}(\.\d{3})+(,\d+)?$"
_MOST_TITLE_LINES = 30


def read_table(
    path: Path, wanted: Mapping[str, bool], encoding: str = "utf-8-sig", date_format: str | None = None
) -> pd.DataFrame:
    """The columns that are `wanted` get their types, and each says whether it holds labels. The others stay text."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return pd.read_parquet(path)
        with io.TextIOWrapper(pa.input_stream(path), encoding) as file:  # which unpacks a .gz or .bz2
            names, cells, delimiter = _split(normalize("NFC", file.read()), wanted)
    except (UnicodeError, LookupError) as error:
        raise ConfigurationError(
            f"'{path}' cannot be read as text ({error}). Name its encoding, as in --encoding cp1252 or utf-16."
        ) from None
    except (pa.ArrowException, csv.Error) as error:
        raise ConfigurationError(f"'{path}' cannot be read as a table: {error}") from None
    has_commas = delimiter == ";" and any(_matches(column, _DECIMAL_COMMA) for column in cells)
    columns = [
        _typed(name, column, wanted[name], has_commas, date_format) if name in wanted else column.to_pandas()
        for name, column in zip(names, cells, strict=True)
    ]
    return pd.concat(columns, axis=1, keys=names)


def _split(text: str, wanted: Collection[str]) -> tuple[list[str], list[pa.ChunkedArray], str]:
    """The header, the cells of the rows that are not empty, and the delimiter.

    Of the first lines, the header is the one that names the most columns. Those above it are a
    title.
    """
    lines = text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]
    patterns = [rf"""(^|[,;\t|])["\s]*{re.escape(name)}["\s]*($|[,;\t|])""" for name in wanted]
    scores = [(sum(bool(re.search(p, line, re.IGNORECASE)) for p in patterns), bool(line.strip())) for line in lines]
    title = scores.index(max(scores))
    delimiter = csv.Sniffer().sniff(lines[title], ",;\t|").delimiter if re.search(r"[,;\t|]", lines[title]) else "\t"
    table = pyarrow.csv.read_csv(
        io.BytesIO(text[sum(len(line) + 1 for line in lines[:title]) :].encode()),
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;") else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types={f"f{index}": pa.string() for index in range(len(lines[title]) + 1)}),
    )
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    is_filled = reduce(pc.or_, (pc.not_equal(column[1:], "") for column in cells))
    body = [column[1:].filter(is_filled) for column in cells]
    return (
        [column[0].as_py() for column in cells],
        [pc.if_else(pc.is_in(c, _MISSING), None, c) for c in body],
        delimiter,
    )


def _matches(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _typed(name: str, cells: pa.ChunkedArray, is_label: bool, has_commas: bool, date_format: str | None) -> pd.Series:
    if has_commas and _matches(cells, _THOUSANDS_POINT):
        raise DataContractError(
            f"The file has decimal commas, so the points in '{name}' may mark thousands. Save it "
            "without a thousands separator."
        )
    if not _matches(cells, _CODE):
        numbers = pc.replace_substring(cells, ",", ".") if has_commas else cells
        for kind, storage in ((pa.int64(), pd.Int64Dtype()), (pa.float64(), None), (pa.bool_(), pd.BooleanDtype())):
            with suppress(pa.ArrowInvalid):
                numbers[:100].cast(kind)  # a failing cast is slow, so most should fail here
                values = numbers.cast(kind)
                if is_label and pc.count_distinct(values) != pc.count_distinct(cells):
                    break  # as numbers, 1.1 and 1.10 would be one group
                return values.to_pandas(types_mapper={kind: storage}.get)
    return _as_dates(name, cells.to_pandas(), date_format)


def _as_dates(name: str, text: pd.Series, date_format: str | None) -> pd.Series:
    """The column as dates, if one reading fits all of it, and otherwise as it is."""
    first = str(text.dropna().iloc[0])
    with warnings.catch_warnings(action="ignore"):  # pandas remarks on the order that it is asked to try
        guesses = [guess_datetime_format(first, dayfirst=order) for order in (False, not first[:4].isdigit())]
    formats = (
        [date_format]
        if date_format
        else [guess for guess in guesses if guess and "%d" in guess and not first.isdigit()]
    )
    readings = [pd.to_datetime(text, format=spelling, errors="coerce", utc=True) for spelling in formats]
    fitting = [dates for dates in readings if dates.isna().equals(text.isna())]
    if len(fitting) == 2 and not fitting[0].equals(fitting[1]):
        raise DataContractError(
            f"The dates in '{name}', such as {first}, could have the day or the month first. "
            f"Say which with --date-format '{formats[0]}' or '{formats[1]}'."
        )
    if readings and not fitting and not date_format:
        stray = text[readings[0].isna() & text.notna()]
        raise DataContractError(
            f"'{name}' holds dates such as {first}, but also '{stray.iloc[0]}' in row {stray.index[0]}."
        )
    return fitting[0] if fitting else text
