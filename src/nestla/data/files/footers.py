"""Telling the notes and totals below a table from its last records."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc

from nestla.data.files.cells import cast
from nestla.errors import warn
from nestla.numerics.arrays import Floats

_SUMMARY = r"(?i)^((grand |sub-?)?totals?( .*)?|sum|mean|average|overall):?$"
_ROUNDING = 0.01  # A larger share accepts totals of more coarsely rounded cells, and more records by chance.
_TOWERING = 5  # An unnamed total is this many times any cell above it. Less finds shorter tables' totals, and outliers.


def is_record(line: str, mark: str) -> bool:
    """Return whether a line of the wrong width has a number for a cell, or a separator that prose would not have."""
    has_number = re.match(rf"(.*[;\t{mark}])?-?[\d.]+([,;\t{mark}]|$)", line)
    has_cells = mark != " " and re.search(rf"[{mark}][^\s\d{mark}]", line)
    return bool(has_number or has_cells) and not re.match(rf"\w+:[ {mark}]", line)


def without_footer(grid: list[Any], most: int) -> list[Any]:
    """Return columns of Arrow strings without their final notes and totals, of which there are at `most` so many."""
    for last in range(len(grid[0]) - 1, 0, -1)[: most if len(grid) > 1 else 0]:
        labels, *rest = (column for column in grid if column[-1].as_py())
        text = labels[-1].as_py()
        if pc.index(labels, text).as_py() < last:
            break
        if not (_is_note(labels, rest) or _is_summary(labels, rest, has_gap=labels is not grid[0])):
            if re.match(_SUMMARY, text):
                warn(f"The row that starts with {text!r:.60} does not sum up the others, so it is read as a record.")
            break
        warn(f"The row that starts with {text!r:.60} is taken for a footer, and is left out.")
        grid = [column[:-1] for column in grid]
    return grid


def _is_numeric(cell: Any) -> bool:
    return bool(re.match(r"[-+]?\.?\d", cell.as_py()))


def _is_note(labels: Any, rest: list[Any]) -> bool:
    """Return whether the last row is prose. `labels` is the first column that it fills, and `rest` are the others."""
    if not _is_numeric(labels[0]):
        return not rest and bool(re.match(r"\w+: ", labels[-1].as_py()))
    return bool(re.match(r"(?i)(source|note)s?: " if rest else r"[^-+.\d].* |\d\) ", labels[-1].as_py()))


def _is_summary(labels: Any, rest: list[Any], has_gap: bool) -> bool:
    """Return whether the last row holds totals or means. A name such as Total is not enough, as a firm may have it."""
    if re.match(_SUMMARY, labels[-1].as_py()):
        is_plain = pc.invert(pc.match_substring_regex(labels[:-1], _SUMMARY))
        pairs = [(_amounts(column[-1:]), _amounts(column[:-1].filter(is_plain))) for column in rest]
        summary = np.sum if re.search("(?i)total|sum", labels[-1].as_py()) else np.mean
        agrees = (last.any() and np.isclose(last, summary(rows), _ROUNDING) for last, rows in pairs if rows.size)
        return _is_numeric(labels[0]) or any(agrees)
    if _is_numeric(labels[-1]) and not has_gap:
        return False
    numeric = [column for column in (labels, *rest) if _amounts(column[-1:]).size]
    # The last rows rule out nearly every record, which spares a pass over a long table.
    totals = [column for column in numeric if _towers(_amounts(column[-100:])) and _adds_up(_amounts(column))]
    return 2 * len(totals) >= len(numeric) > 0


def _towers(amounts: Floats) -> bool:
    return amounts.size > 1 and bool(amounts[-1] > _TOWERING * np.abs(amounts[:-1]).max() > 0)


def _adds_up(amounts: Floats) -> bool:
    return amounts.size > 1 and bool(np.isclose(amounts[-1], amounts[:-1].sum(), _ROUNDING))


def _amounts(cells: Any) -> Floats:
    """Return the numbers among some cells, with either decimal mark."""
    cells = pc.replace_substring_regex(cells, r"[$£¥₹€%\pZ]", "")
    cells = cells.filter(pc.match_substring_regex(cells, r"^-?[\d.,]*\d$"))
    return next((np.asarray(found, float) for mark in ".," if (found := cast(cells, mark)) is not None), np.zeros(0))
