"""Predictions as a CSV file."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from nestla.errors import DataContractError, ModelValidationError
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.declarative import Result
from nestla.results.model import Model
from nestla.results.prediction.survival import SurvivalPrediction

_ROWS_AT_ONCE = 50_000  # Smaller batches share the threads more evenly, and add overhead.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def predicted(
    model: Model | Result, frame: pd.DataFrame, level: float = 0.95, times: Sequence[float] = ()
) -> pd.DataFrame:
    """Return the predictions as a frame with the index of `frame`.

    `times` asks a survival model for its curves, and repeats each row for each time.
    """
    found = model.predict(frame, interval=level) if isinstance(model, Model) else model.predict(frame).to_frame()
    if not isinstance(found, SurvivalPrediction):
        if times:
            raise ModelValidationError("Only a model fitted with a Surv() formula predicts curves at --times.")
        return found
    if times:
        curves = found.to_frame(times)
        return curves.set_index(frame.index[curves.pop("row")])
    columns = {"eta": found.linear_predictor, "effective_se": found.eta_se, "median_time": found.quantile(0.5)}
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None}, frame.index)


def as_csv(frame: pd.DataFrame, keys: Sequence[str], predictions: pd.DataFrame) -> bytes:
    """Return CSV with each row's number, its keys and its prediction. A key named `row` replaces the number."""
    for key in (key for key in keys if key in predictions):
        raise DataContractError(f"The column '{key}' has the name of a column of the predictions. Rename it.")
    labels = pd.DataFrame({"row": frame.index} | {_escaped(key): _escaped_cells(frame[key]) for key in keys})
    table = pa.Table.from_pandas(labels.join(predictions.rename(columns=_escaped)), preserve_index=False)

    def lines(start: int) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        csv.write_csv(table.slice(start, _ROWS_AT_ONCE), sink, csv.WriteOptions(include_header=start == 0))
        return sink.getvalue()

    return b"".join(parallel_map(lines, range(0, max(len(table), 1), _ROWS_AT_ONCE)))


def _escaped_cells(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    if column.dtype.kind == "M":
        column = column.dt.date if (column == column.dt.normalize()).all() else column
    return column.astype("string").map(_escaped, na_action="ignore")


def _escaped(text: Any) -> str:
    """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
