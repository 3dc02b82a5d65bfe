"""Finding the header and the rows of delimited text, without losing a record."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import Any
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from nestla.data.files.footers import is_record, without_footer
from nestla.errors import warn

MOST_TITLE_ROWS = 100  # A higher limit allows longer titles and footers, and makes their search slower.
MOST_COLUMNS = 20_000  # Each column of text has a fixed cost, so a higher limit lets a small file take minutes.

Columns = list[tuple[str, Any]]  # Each is a Series if the file gives its type, and otherwise an array of Arrow strings.


def best_header(rows: Iterable[Sequence[object]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """Return the score and the index of the row that names the most of the model's columns, or else of the fullest."""
    names = {name.casefold() for name in wanted}
    cells = [{normalize("NFC", str(cell)).strip().casefold() for cell in row} - {""} for row in rows]
    scores = [(len(row & names), 0 if row & names else len(row)) for row in cells] or [(0, 0)]
    return max(scores), scores.index(max(scores))


def below_header(grid: list[Any]) -> Columns:
    """Return the columns of a grid under the names in its first row, without empty rows or a footer."""
    grid = [pc.utf8_trim_whitespace(column) for column in grid]
    is_filled = reduce(pc.or_, (pc.not_equal(column[1:], "") for column in grid))
    names, body = [column[0].as_py() for column in grid], [column[1:].filter(is_filled) for column in grid]
    return list(zip(names, without_footer(body, MOST_TITLE_ROWS), strict=True))


def from_text(text: str, wanted: Collection[str]) -> tuple[Columns, str]:
    """Return the columns of delimited text, and its separator."""
    mark, title, (header, *body) = _layout(text, wanted)
    text = text.split("\n", title)[-1]
    is_spaced = text.count(mark) - text.count(f"{mark} ") < len(header) + text.count("\n") / 2
    text = _with_full_header(_without_padding(text, mark) + "\n", mark, header, body)
    _refuse_stray_quotes(text, mark, len(header), is_spaced, title)
    return below_header(_split(text, mark, title)), mark


def _layout(text: str, wanted: Collection[str]) -> tuple[str, int, list[list[str]]]:
    """Return the separator that reveals the best header, the number of lines above that, and the first rows from it."""
    lines = [line[: csv.field_size_limit()].strip(" ") for line in text[: 2**20].split("\n")[:MOST_TITLE_ROWS]]
    rows = {m: [next(csv.reader([line], delimiter=m, skipinitialspace=True)) for line in lines] for m in "\x1f,;\t| "}
    headers = {mark: best_header(split, wanted) for mark, split in rows.items()}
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
        # A space after a separator marks prose, unless the rows are spaced in that way too.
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
