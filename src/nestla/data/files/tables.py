"""A table from a delimited file, a spreadsheet or a Parquet file."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from unicodedata import normalize
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from python_calamine import CalamineError, CalamineWorkbook, CellError

from nestla.data.files.cells import Spelling, as_text, typed
from nestla.data.files.text import check_zip, decoded, reading, require_unpackable
from nestla.errors import ConfigurationError, listing, suggestion
from nestla.numerics.runtime.memory import require_memory

MOST_TITLE_ROWS, MOST_COLUMNS, MOST_SHEET_CELLS = 100, 20_000, 50_000_000
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SEPARATORS = ",;\t|"
_BLOCK_BYTES, _HEAD_CHARACTERS = 2**23, 2**20


def read_table(
    path: Path, wanted: Mapping[str, bool], spelling: Spelling, encoding: str | None = None, sheet: str | None = None
) -> pd.DataFrame:
    """The columns that are `wanted` get their types, and each says whether it holds labels. The others stay text."""
    suffix, separator = path.suffix.lower(), None
    try:
        with reading(path), path.open("rb") as file:
            if suffix in (".parquet", ".pq"):
                return _from_parquet(file, path)
            if suffix in (".xlsx", ".xlsm"):
                check_zip(file, path)
                grid = _from_workbook(CalamineWorkbook.from_filelike(file), wanted, sheet, spelling.mark or ".")
            else:
                advice = "Name its encoding, as in --encoding cp1252, or save it as UTF-8 CSV or as xlsx."
                grid, separator = _from_text(decoded(_unpacked(file, path), path, encoding, advice), wanted)
    except (pa.ArrowException, csv.Error, CalamineError, BadZipFile, _Unreadable) as error:
        raise ConfigurationError(f"'{path}' cannot be read as a table: {error}") from None
    grid = [pc.utf8_trim_whitespace(column) for column in grid]
    names = [column[0].as_py() for column in grid]
    is_filled = reduce(pc.or_, (pc.not_equal(column[1:], "") for column in grid))
    texts = (as_text(column[1:].filter(is_filled), spelling) for column in grid)
    columns = [
        typed(name, cells, wanted[name], spelling, separator == ";") if name in wanted else cells.to_pandas()
        for name, cells in zip(names, texts, strict=True)
    ]
    return pd.concat(columns, axis=1, keys=names)


class _Unreadable(Exception):
    """What is wrong with a file, without its name."""


def _header(rows: Iterable[Sequence[object]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """The merit and the place of the row that names the most of the model's columns. Those above it are a title."""
    names = {name.casefold() for name in wanted}
    cells = [{normalize("NFC", str(cell)).strip().casefold() for cell in row} - {""} for row in rows]
    merits = [(len(row & names), 0 if row & names else len(row)) for row in cells] or [(0, 0)]
    return max(merits), merits.index(max(merits))


def _unpacked(file: io.BufferedReader, path: Path) -> bytes:
    if not (packing := _PACKINGS.get(path.suffix.lower())):
        require_memory(path.stat().st_size / 2, f"Reading '{path}'")
        return file.read()
    blocks: list[bytes] = []
    stream = pa.input_stream(file, packing)
    while block := stream.read(_BLOCK_BYTES):
        blocks.append(block)
        require_unpackable(sum(map(len, blocks)), path.stat().st_size, path)
    return b"".join(blocks)


def _from_text(text: str, wanted: Collection[str]) -> tuple[list[pa.ChunkedArray], str]:
    """The columns from the header down, and the separator under which there is a header."""
    lines = list(islice(io.StringIO(text[:_HEAD_CHARACTERS] + "\n", newline=""), MOST_TITLE_ROWS))
    splits = {
        mark: [
            next(csv.reader([line[: csv.field_size_limit()]], delimiter=mark, skipinitialspace=True)) for line in lines
        ]
        for mark in _SEPARATORS
    }
    headers = {mark: _header(rows, wanted) for mark, rows in splits.items()}
    separator = max(headers, key=lambda mark: (headers[mark][0], len(splits[mark][headers[mark][1]])))
    merit, title = headers[separator]
    if not any(merit):
        raise _Unreadable("it is empty.")
    if lines[title].count(separator) >= MOST_COLUMNS:
        raise _Unreadable(f"it has more than {MOST_COLUMNS:,} columns.")
    # Arrow's reader takes a quotation mark as one only at the very start of a cell.
    text = re.sub(f'{re.escape(separator)} +"(?!")', f'{separator}"', text[sum(map(len, lines[:title])) :])
    most_columns = min(MOST_COLUMNS, text.count(separator, 0, _HEAD_CHARACTERS) + 1)
    table = pyarrow.csv.read_csv(
        pa.BufferReader((text if text.endswith("\n") else text + "\n").encode()),
        pyarrow.csv.ReadOptions(autogenerate_column_names=True, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" " + _SEPARATORS) else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types={f"f{index}": pa.string() for index in range(most_columns)}),
    )
    return [column.cast(pa.string()) for column in table.columns], separator


def _from_workbook(
    book: CalamineWorkbook, wanted: Collection[str], sheet: str | None, mark: str
) -> list[pa.ChunkedArray]:
    if sheet not in (None, *book.sheet_names):
        raise _Unreadable(f"it has no sheet '{sheet}'. {suggestion(sheet, book.sheet_names)}")
    headers = {}
    for name in [sheet] if sheet else book.sheet_names:
        cells = book.get_sheet_by_name(name, load_merged_cells=False)
        if cells.height * cells.width > MOST_SHEET_CELLS:
            raise _Unreadable(f"the sheet '{name}' spans more than {MOST_SHEET_CELLS:,} cells.")
        headers[name] = _header(cells.to_python(nrows=MOST_TITLE_ROWS), wanted)
    best = max((merit for merit, _ in headers.values()), default=(0, 0))
    if not any(best):
        raise _Unreadable("it is empty.")
    chosen, *rivals = (name for name, (merit, _) in headers.items() if merit == best)
    if rivals:
        raise _Unreadable(f"it could be any of the sheets {listing([chosen, *rivals])}. Choose one with --sheet.")

    cells = book.get_sheet_by_name(chosen, load_merged_cells=False)
    require_memory(12 * cells.height * cells.width, f"Reading the sheet '{chosen}'")
    rows = cells.to_python(preserve_errors=True)[headers[chosen][1] :]
    return [pa.chunked_array([[_written(cell, mark) for cell in column]]) for column in zip(*rows, strict=True)]


def _written(cell: object, mark: str) -> str:
    """A cell as a CSV file would hold it, so that both are typed by the same rules."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0").replace(".", mark)
    return cell.value if isinstance(cell, CellError) else normalize("NFC", str(cell))


def _from_parquet(file: io.BufferedReader, path: Path) -> pd.DataFrame:
    from pyarrow.parquet import ParquetFile

    stored = ParquetFile(file)
    require_memory(2 * stored.metadata.num_rows * stored.metadata.num_columns, f"Reading '{path}'")
    return stored.read().to_pandas(ignore_metadata=True, date_as_object=False, integer_object_nulls=True)
