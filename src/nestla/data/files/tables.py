"""Finding a model's columns in a file of any format, and reading them as a table."""

import io
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd
import pyarrow as pa
from pandas.api.types import is_string_dtype
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from nestla.arguments import optional_module
from nestla.data.dtypes import from_arrow
from nestla.data.files.cells import PLAIN, Reading, count, typed, without_codes
from nestla.data.files.delimited import MOST_TITLE_ROWS, Columns, below_header, best_header, from_text
from nestla.data.files.text import chosen, decoded, opening, require_unpackable, unpacked
from nestla.numerics.runtime.memory import require_memory

MOST_SHEET_CELLS = 50_000_000  # Empty cells take memory too, so a higher limit lets one stray cell fill it.
_ARROW = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".feather": "ipc", ".arrow": "ipc"}
_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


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
            columns, separator = from_text(decoded(file.content, how.encoding), wanted)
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
        codes = [code.replace(",", ".") for code in how.missing] if notations.get(name) == "," else how.missing
        series.append(without_codes(column, codes) if name in wanted else column)
    frame = pd.DataFrame(dict(enumerate(series)), copy=False).set_axis([name for name, _ in columns], axis=1)
    return frame, replace(how, notations=notations)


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
    headers = {name: best_header(rows(name, MOST_TITLE_ROWS), wanted) for name in names}
    scores = {name: (score, visible[name]) for name, (score, _) in headers.items() if any(score)}
    grid = rows(best := chosen([name for name in scores if scores[name] == max(scores.values())]))[headers[best][1] :]
    return below_header([pa.array([written(cell, each[0]) for cell in each]) for each in zip(*grid, strict=True)])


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
