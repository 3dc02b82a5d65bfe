"""This module defines a summary, which has named fields and prints as text or HTML."""

import html
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Section(NamedTuple):
    """A section is a table whose first column names its rows. Numbers are formatted when it is shown."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Summary(Mapping[str, Any]):
    """A summary prints as text, or in a notebook as HTML. Its fields can be read as attributes or as keys.

    Those of a model are `coefficients`, `fixed_effects`, `smooth_terms`, `hyperparameters`, `lambdas`, `edf_total`,
    `deviance`, `log_likelihood`, `reml_score`, `iterations` and `notes`. The `reml_score` is minus the log marginal
    likelihood. The `log_likelihood` is conditional on the estimated random effects, as in mgcv and unlike lme4.
    """

    def __init__(
        self, fields: dict[str, Any], heading: Sequence[str], sections: Sequence[Section], notes: Sequence[str]
    ) -> None:
        """Take the fields. One that is given as a `partial` is computed when it is first read."""
        self._fields, self._heading, self._notes = fields, heading, notes
        self._sections = [section for section in sections if section.rows]

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._fields[key], partial):
            value = self._fields[key] = value()
        return value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fields": dict(self)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"A summary has no field '{name}'.")
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the fields."""
        return deepcopy(dict(self))

    def coefficients_frame(self) -> pd.DataFrame:
        """Return the field `coefficients` as a table, with a row for each coefficient."""
        return pd.DataFrame(self["coefficients"])

    def __repr__(self) -> str:
        paragraphs = ["\n".join(self._heading), *map(_as_text, self._sections)]
        if self._notes:
            paragraphs.append("\n".join(["Notes:", *(f"- {_printable(note)}" for note in self._notes)]))
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        heading = "<br>".join(map(html.escape, self._heading))
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._notes)
        return f"<div><p>{heading}</p>{''.join(map(_as_html, self._sections))}<ul>{notes}</ul></div>"


def _printable(text: str) -> str:
    """Escape control characters, so that a line break or an escape code in a level cannot act on the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _cells(section: Section) -> list[list[str]]:
    return [
        [_cell(value, heading) for value, heading in zip(row, section.headings, strict=True)] for row in section.rows
    ]


def _cell(value: Any, heading: str) -> str:
    if isinstance(value, str):
        return _printable(value)
    if isinstance(value, int):
        return f"{value:,}"
    if value is None or math.isnan(value):
        return ""
    if heading == "p-value":
        return "<2e-16" if value < 2e-16 else f"{value:.3g}"
    if heading == "df":
        return f"{value:,.1f}" if value < 1e6 else ">1e6"
    return f"{value:.2f}" if heading in ("edf", "Ref. df", "z", "t", "Chi-sq", "F") else f"{value:#.5g}".rstrip(".")


def _as_text(section: Section) -> str:
    lines = [list(section.headings), *_cells(section)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    aligned = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines)
    return "\n".join([f"{section.title}:", *aligned])


def _as_html(section: Section) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in _cells(section))
    caption = f"<caption>{html.escape(section.title)}</caption>"
    return f"<table>{caption}{row(section.headings, 'th')}{body}</table>"
