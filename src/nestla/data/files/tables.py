"""Finding a model's columns in a file of any format, and reading them as a table."""

import csv
import io
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_string_dtype
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from nestla.arguments import optional_module
from nestla.data.dtypes import from_arrow
from nestla.data.files.cells import PLAIN, Reading, count, typed, without_codes
from nestla.data.files.footers import is_record, without_footer
from nestla.data.files.text import chosen, decoded, opening, require_unpackable, unpacked
from nestla.errors import warn
from nestla.numerics.runtime.memory import require_memory

MOST_TITLE_ROWS = 100  # A higher limit allows longer titles and footers, and makes their search slower.
MOST_COLUMNS = 20_000  # Each column of text has a fixed cost, so a higher limit lets a small file take minutes.
MOST_SHEET_CELLS = 50_000_000  # Empty cells take memory too, so a higher limit lets one stray cell fill it.
_ARROW = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".feather": "ipc", ".arrow": "ipc"}
_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}

Columns = list[tuple[str, Any]]  # Each is a Series if the file gives its type, and otherwise an array of Arrow strings.


def read_table(path: Path, wanted: Mapping[str, bool], how: Reading) -> tuple[pd.DataFrame, Reading]:
    """Return a file's table, and `how` with the notations found. `wanted` says whether each column is a grouping."""
    separator, series, notations = "", [], {}
    with opening(path):
        if path.is_dir() or path.suffix.lower() in _ARROW or path.suffixes[-2:-1] == [".parquet"]:
            columns = _from_arrow(path)
        elif (file := unpacked(path, how.sheet)).suffix in _READSTAT:
            columns = _from_readstat(file.content, _READSTAT[file.suffix], wanted, how, path)
        elif file.suffix in (".rds", ".rda", ".rdata"):
            columns = _from_r(file.content, how.sheet)
        elif file.content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            columns = _from_workbook(CalamineWorkbook.from_filelike(io.BytesIO(file.content)), wanted, how)
        else:
            columns, separator = _from_text(decoded(file.content, how.encoding), wanted)
    texts = [each[:100] for name, each in columns if wanted.get(name) is False and not isinstance(each, pd.Series)]
    commas = separator == ";" or any(count(text, r"^-?[\d.]*\d,(\d\d?|\d{4,})$") for text in texts)
    for name, column in columns:
        if not isinstance(column, pd.Series):
            column, notations[name] = typed(name, column, wanted.get(name), how, commas)
        elif column.dtype.kind in "iuf":
            notations[name] = PLAIN
        elif wanted.get(name) is False and (how.decimal or how.date_format) and is_string_dtype(column.dropna()):
            # A format with types may hold numbers or dates as text, which the options are then meant for.
            values, notation = typed(name, pa.array(column.astype("str"), pa.string()), False, how, commas)
            if notation in (how.decimal, how.date_format):
                column, notations[name] = values, notation
        series.append(without_codes(column, how.missing) if name in wanted else column)
    frame = pd.DataFrame(dict(enumerate(series)), copy=False).set_axis([name for name, _ in columns], axis=1)
    return frame, replace(how, notations=notations)


def _header(rows: Iterable[Sequence[object]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """Return the score and the index of the row that names the most of the model's columns, or else of the fullest."""
    names = {name.casefold() for name in wanted}
    cells = [{normalize("NFC", str(cell)).strip().casefold() for cell in row} - {""} for row in rows]
    scores = [(len(row & names), 0 if row & names else len(row)) for row in cells] or [(0, 0)]
    return max(scores), scores.index(max(scores))


def _below_header(grid: list[Any]) -> Columns:
    """Return the columns of a grid under the names in its first row, without empty rows or a footer."""
    grid = [pc.utf8_trim_whitespace(column) for column in grid]
    is_filled = reduce(pc.or_, (pc.not_equal(column[1:], "") for column in grid))
    names, body = [column[0].as_py() for column in grid], [column[1:].filter(is_filled) for column in grid]
    return list(zip(names, without_footer(body, MOST_TITLE_ROWS), strict=True))


def _from_text(text: str, wanted: Collection[str]) -> tuple[Columns, str]:
    """Return the columns of delimited text, and its separator."""
    mark, title, (header, *body) = _layout(text, wanted)
    text = text.split("\n", title)[-1]
    is_spaced = f"{mark} " in text[: text.find("\n")].strip(" ")
    text = _with_full_header(_without_padding(text, mark) + "\n", mark, header, body)
    _refuse_stray_quotes(text, mark, len(header), is_spaced, title)
    return _below_header(_split(text, mark, title)), mark


def _layout(text: str, wanted: Collection[str]) -> tuple[str, int, list[list[str]]]:
    """Return the separator that reveals the best header, the number of lines above that, and the first rows from it."""
    lines = [line[: csv.field_size_limit()].strip(" ") for line in text[: 2**20].split("\n")[:MOST_TITLE_ROWS]]
    rows = {m: [next(csv.reader([line], delimiter=m, skipinitialspace=True)) for line in lines] for m in "\x1f,;\t| "}
    headers = {mark: _header(split, wanted) for mark, split in rows.items()}
    # A title may name columns between spaces, so spaces are the last resort. A single column gets the unused 0x1F.
    mark = max(rows, key=lambda m: (m != " " and headers[m][0][0], headers[m][0], len(rows[m][headers[m][1]])))
    score, title = headers[mark]
    if not any(score) or lines[title].count(mark) >= MOST_COLUMNS:
        raise ValueError(f"it has more than {MOST_COLUMNS:,} columns." if text.strip() else "it is empty.")
    return mark, title, list(filter(any, rows[mark][title:]))


def _without_padding(text: str, mark: str) -> str:
    """Return the text without the spaces that Arrow would take for separators, or that would hide an opening quote."""
    padding = r'(?m)("[^"\n]*")|^ +| +$|( ) +' if mark == " " else rf'([{mark}]) +(")(?!")'
    return re.sub(padding, r"\1\2", text)


def _with_full_header(text: str, mark: str, header: list[str], body: list[list[str]]) -> str:
    """Return the text with a header as wide as its rows, which may start with R's row names or end in a separator."""
    longer = [row for row in body if len(row) == len(header) + 1]
    if 2 * len({row[0] for row in longer if row[-1]}) > len(body):
        return mark + text
    if longer and len(longer) == len(body) and not any(row[-1] for row in longer):
        return text.replace("\n", mark + "\n", 1)
    if not header[-1] and all(len(row) == len(header) - 1 for row in body):
        return text.replace(mark + "\n", "\n", 1)
    return text


def _refuse_stray_quotes(text: str, mark: str, width: int, is_spaced: bool, title: int) -> None:
    """Raise an error if a quote is never closed, or takes in a row's worth of separators and a line break."""
    # This skips each quote within a cell and each cell quoted on one line, and finds a cell that spans lines.
    spanning = rf'(?:[^"]++|(?<=[^{mark}\n])"|"(?:[^"\n]++|"")*+")*+(?:"((?:[^"]++|"")*+)("?))?'
    for cell in (found for found in re.finditer(spanning, text) if found[1]):
        # A space after a separator marks prose, unless the header is spaced in that way too.
        prose = 0 if is_spaced else len(re.findall(rf"\D[{mark}] ", cell[1]))
        if not cell[2] or cell[1].count(mark) - prose >= width - 1:
            line = title + 1 + text.count("\n", 0, cell.start(1))
            raise ValueError(f"the quote that opens on line {line} takes in the rows below it. Remove it, or close it.")


def _split(text: str, mark: str, title: int) -> list[Any]:
    """Return the text's columns as Arrow strings. A row of another width is an error, unless it is a final note."""
    ragged: Any = []
    table = read_csv(
        pa.BufferReader(text.encode()),
        ReadOptions(autogenerate_column_names=True, block_size=2**23, use_threads=False),
        ParseOptions(delimiter=mark, newlines_in_values=True, invalid_row_handler=lambda r: ragged.append(r) or "skip"),
        ConvertOptions(column_types={f"f{index}": pa.string() for index in range(MOST_COLUMNS + 1)}),
    )
    for skipped, row in (each for each in enumerate(ragged) if each[1].text.strip(" ,;\t|")):
        line = title + 2 + text.count("\n", 0, text.find(f"\n{row.text}\n"))
        is_last = row.number - skipped > len(table) and len(ragged) - skipped <= MOST_TITLE_ROWS
        if not is_last or is_record(row.text, mark):
            raise ValueError(f"line {line} has {row.actual_columns} cells, not {table.num_columns}: {row.text!r:.80}")
        warn(f"Line {line}, {row.text!r:.60}, is taken for a footer, and is left out.")
    return list(table.columns)


def _from_workbook(book: CalamineWorkbook, wanted: Collection[str], how: Reading) -> Columns:
    """Return the columns of the sheet with the best header, as a CSV file would hold them. Visible sheets win ties."""

    def rows(name: str, most: int | None = None) -> Any:
        if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height * sheet.width > MOST_SHEET_CELLS:
            raise ValueError(f"the sheet '{name}' spans more than {MOST_SHEET_CELLS:,} cells.")
        require_memory(12 * min(sheet.height, most or sheet.height) * sheet.width, f"Reading the sheet '{name}'")
        return sheet.to_python(nrows=most, preserve_errors=True)

    def written(cell: object, name: str) -> str:
        text = cell.value if isinstance(cell, CellError) else normalize("NFC", str(cell))
        mark = "," if (how.decimal or how.notations.get(name)) == "," else "."
        return text.removesuffix(".0").replace(".", mark) if isinstance(cell, float) else text

    visible = {sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in book.sheets_metadata}
    names = [chosen(book.sheet_names, how.sheet)] if how.sheet else book.sheet_names
    headers = {name: _header(rows(name, MOST_TITLE_ROWS), wanted) for name in names}
    scores = {name: (score, visible[name]) for name, (score, _) in headers.items() if any(score)}
    grid = rows(best := chosen([name for name in scores if scores[name] == max(scores.values())]))[headers[best][1] :]
    return _below_header([pa.array([written(cell, each[0]) for cell in each]) for each in zip(*grid, strict=True)])


def _from_arrow(path: Path) -> Columns:
    """Return the columns of a Parquet or Feather file, or of a directory of Parquet parts such as `year=2021/...`."""
    dataset, kind = import_module("pyarrow.dataset"), _ARROW.get(path.suffix.lower(), "parquet")
    names = [str(Path(file).relative_to(path)) for file in dataset.dataset(path, format=kind).files if path.is_dir()]
    keys = pa.schema({key: pa.string() for name in names for key in re.findall(r"([^/\\=]+)=[^/\\]*[/\\]", name)})
    folders = dataset.partitioning(keys, flavor="hive") if keys else None
    parts = dataset.dataset(path, format=kind, partitioning=folders)
    if path.is_dir():  # Arrow would give every part the first one's columns and types.
        schemas = [part.physical_schema for part in parts.get_fragments()]
        schema = pa.unify_schemas([parts.schema, *schemas], promote_options="permissive")
        parts = dataset.dataset(path, schema, format=kind, partitioning=folders)
    require_memory(2 * (cells := parts.count_rows() * len(parts.schema)), f"Reading '{path}'")
    if kind == "ipc":
        require_unpackable(8 * cells, path.stat().st_size, path)
    table = zip(parts.schema.names, parts.to_table().columns, strict=True)
    return [(name, column if name in keys.names else from_arrow(column)) for name, column in table]


def _from_readstat(content: bytes, kind: str, wanted: Mapping[str, bool], how: Reading, path: Path) -> Columns:
    """Return the columns of a Stata, SPSS or SAS file. A covariate with a label for each value is a factor."""
    read = getattr(import_module("pyreadstat"), f"read_{kind}")
    header = read(io.BytesIO(content), metadataonly=True)[1]
    require_unpackable(8 * (header.number_rows or 0) * header.number_columns, path.stat().st_size, path)
    frame = read(io.BytesIO(content), **({"encoding": how.encoding} if how.encoding else {}))[0]
    for name in frame.columns.intersection(list(wanted)):
        column = frame[name].astype("float32") if header.readstat_variable_types[name] == "float" else frame[name]
        frame[name] = column = without_codes(column.replace("", None), how.missing)
        labels = header.variable_value_labels.get(name) if how.notations.get(name) != PLAIN else None
        if labels and column.dropna().isin(labels).all():
            frame[name] = pd.Categorical(column.map(labels), dict.fromkeys(map(labels.get, sorted(labels))))
    return list(frame.items())


def _from_r(content: bytes, member: str | None) -> Columns:
    """Return the columns of a data frame that R saved, alone or as the `member` of a list or a workspace."""
    rdata = optional_module("rdata", "rds")
    classes = {
        "Date": lambda days, _: pd.to_datetime(days, unit="D"),
        "POSIXct": lambda t, its: pd.to_datetime(t, unit="s", utc=True).tz_convert(its.get("tzone", [0])[0] or "UTC"),
        "integer64": lambda bits, _: pd.arrays.IntegerArray(whole := bits.astype("f8").view("i8"), whole == -(2**63)),
    }
    with warnings.catch_warnings(action="ignore"):  # rdata remarks on each class that it reads as its parent.
        frame = rdata.read_rds(io.BytesIO(content), constructor_dict=rdata.conversion.DEFAULT_CLASS_MAP | classes)
    frame = frame[chosen(list(map(str, frame)), member)] if isinstance(frame, dict) else frame
    return [(str(name), column) for name, column in pd.DataFrame(frame).reset_index(drop=True).items()]
