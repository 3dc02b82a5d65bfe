"""Reading the table of a command from its file: for a fit, or as the table of an earlier fit was read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_string_dtype

from nestla.app.documents.formula import FormulaModel
from nestla.data.files.cells import PLAIN, TEXT, Reading
from nestla.data.files.tables import read_table
from nestla.frontend.lgm import LGM
from nestla.results.base import BaseResult


def training_table(path: Path, model: LGM | FormulaModel, options: dict[str, Any]) -> tuple[pd.DataFrame, Reading]:
    """Return the table to fit and how it was read. A column that no term takes as it stands cannot be a factor."""
    terms = model.request().terms if isinstance(model, FormulaModel) else model._effects
    factors = {*model._keys, *(node.value for term in terms for node in term.inputs if node.kind == "name")}
    numbers = {name: PLAIN for name in model._columns if name not in factors}
    frame, how = read_table(path, model._columns, Reading(**options, notations=numbers))
    notations = {name: notation for name, notation in how.notations.items() if name in model._columns}
    return frame, replace(how, notations=notations)


def new_table(path: Path, model: BaseResult, options: dict[str, Any]) -> pd.DataFrame:
    """Return the rows to predict, read as the fitted rows were unless `options` say otherwise."""
    fitted = model._fit.reading or Reading()
    how = replace(fitted, notations=_notations(model) | dict(fitted.notations), **options)
    return read_table(path, model._columns, how)[0]


def _notations(model: BaseResult) -> dict[str, str]:
    """Return the notations that a model's levels imply. A grouping is read as text if in doubt, which loses nothing."""
    fit = model._fit
    is_text = {name: is_label and name not in fit.record.zones for name, is_label in model._columns.items()}
    for view in (view for placed in fit.structure.blocks for view in placed.block.views(None, None)):
        for axis in view.dimensions:
            if axis.kind in ("level", "area", "panel") and axis.expression and axis.values is not None:
                is_text[axis.expression.text.strip("`")] = is_string_dtype(axis.values)
    return {name: TEXT if is_text[name] else PLAIN for name in model._columns}
