"""Fitting one design to each of many responses."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.spark_frames import is_spark, on_driver
from nestla.data.table import Table, column_names, existing_columns
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import Precedent
from nestla.errors import (
    ArgumentTypeError,
    DataContractError,
    FormulaError,
    ModelValidationError,
    held_warnings,
    listing,
    plural,
    warn,
)
from nestla.formula.expressions import constants_among, names_in
from nestla.frontend.fit import described, fit_described
from nestla.frontend.fit_groups import request_of
from nestla.frontend.request import Request
from nestla.model.problem import Problem
from nestla.model.usable_rows import NoRowsError
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import running
from nestla.results.estimates import ESTIMATE_COLUMNS, tails
from nestla.results.summaries.summarise import fixed_records

_RESPONSE = "_response"  # Each response takes its turn as the column of this name.


class _Outcome(NamedTuple):
    """One response's rows of the table."""

    names: list[str | None]
    numbers: Floats  # (names, ESTIMATE_COLUMNS)
    error: str | None = None
    warnings: str | None = None


def fit_many(
    data: Any, formula: str, responses: Any, *, level: float = 0.95, threads: int | None = None, **options: Any
) -> pd.DataFrame:
    """Fit one design to each of many responses, as `fit` would with the same options.

    The result is an estimate table, labelled by `response` and `name`, with each response's fixed effects and then the
    estimates of its hyperparameters. A response that cannot be fitted has one row, with the reason in `error`. Those of
    a fit that warned have the text in `warnings`.

    Args:
        data: A table of the covariates.
        formula: One with nothing on its left, such as `"~ day + (1|subject)"`.
        responses: The names of some columns of `data`, or a matrix or a DataFrame with a column for each response.
            Its rows are matched with those of `data` by position. A missing value drops its row for that response.
        level: The probability within the limits.
        threads: The most cores to use.
    """
    tails(level)
    if not isinstance(formula, str) or not formula.lstrip().startswith("~"):
        raise FormulaError("fit_many takes a formula with nothing on its left, such as '~ x + (1|group)'.")
    request = request_of(f"{_RESPONSE} {formula}", options)
    names, optional = (
        [name for name in names_in(*request.inputs) if name != _RESPONSE],
        constants_among(*request.inputs),
    )
    are_names = isinstance(responses, str) or (np.ndim(responses) == 1 and all(isinstance(r, str) for r in responses))
    named = np.atleast_1d(responses).tolist() if are_names else []
    if both := [name for name in named if name in names]:
        raise ModelValidationError(f"{listing(both)} cannot be a response, since the model reads it as a covariate.")
    if is_spark(data):
        data = on_driver(data, existing_columns(data, names + named, optional))
    table = Table.read(data, names, optional)
    labels, columns = _named_columns(data, named) if are_names else _matrix_columns(responses)
    if not columns:
        raise ModelValidationError("fit_many needs at least one response.")
    if len(columns[0].values) != len(table):
        raise DataContractError(f"responses has {len(columns[0].values):,} rows, but the table has {len(table):,}.")
    with running(threads):
        fitter = _Fitter(request, table, level, threads)
        # A mistake in the model would fail every response alike, so it is raised now.
        with suppress(NoRowsError):
            described(request, fitter.rows_with(columns[0]).take(slice(0)), [])
        with progress("Fitting responses", len(columns)) as tick:
            outcomes = []
            for column in columns:
                outcomes.append(fitter.outcome(column))
                tick()
    return _table(labels, outcomes)


class _Fitter:
    """Fits responses in turn. The first that has no missing value lends its design to the others."""

    def __init__(self, request: Request, table: Table, level: float, threads: int | None) -> None:
        self._request, self._table, self._level, self._threads = request, table, level, threads
        self._precedent: Precedent | None = None

    def rows_with(self, response: Column) -> Table:
        return Table({**self._table.columns, _RESPONSE: response}, self._table.positions)

    def outcome(self, response: Column) -> _Outcome:
        """Fit one response, and return its rows with any error and warnings as text."""
        with held_warnings() as caught:
            try:
                found = self._rows_of(self._fit(response))
            except Exception as error:  # Even an error in the user's own code must not stop the other responses.
                message = f"{type(error).__name__}: {error}".replace(_RESPONSE, response.name)
                found = _Outcome([None], np.full((1, len(ESTIMATE_COLUMNS)), np.nan), message)
        return found._replace(warnings="\n".join(caught).replace(_RESPONSE, response.name) or None)

    def _fit(self, response: Column) -> Fit:
        _, observed, description = described(self._request, self.rows_with(response), [])
        fit = fit_described(description, observed, self._threads, self._request.strategy, self._precedent)
        if not (self._precedent or response.missing.any() or fit.joint) and isinstance(fit.problem, Problem):
            self._precedent = Precedent(fit.problem)
        return fit

    def _rows_of(self, fit: Fit) -> _Outcome:
        records = list(fixed_records(fit, self._level, False))
        records += [{"name": name, "estimate": value} for name, value in fit.hyperparameters.items()]
        numbers = [[record.get(key, np.nan) for key in ESTIMATE_COLUMNS] for record in records]
        return _Outcome([record["name"] for record in records], np.array(numbers))


def _named_columns(data: Any, names: list[str]) -> tuple[pd.Index, list[Column]]:
    columns: Mapping[str, Column] = Table.read(data, names, copy=False).columns
    return pd.Index(list(columns)), list(columns.values())


def _matrix_columns(responses: Any) -> tuple[pd.Index, list[Column]]:
    """Return the labels and the columns of a matrix, or of a table of any kind."""
    if isinstance(responses, Mapping) or hasattr(responses, "columns"):
        return _named_columns(responses, column_names(responses))
    if (matrix := np.asarray(responses)).ndim != 2:
        raise ArgumentTypeError("responses must be names of columns, or a matrix with a column for each response.")
    return pd.RangeIndex(matrix.shape[1]), [Column.from_series(str(j), pd.Series(y)) for j, y in enumerate(matrix.T)]


def _table(labels: pd.Index, outcomes: list[_Outcome]) -> pd.DataFrame:
    """Stack the outcomes, and warn once if any has an error or a warning."""
    names, numbers, *remarks = zip(*outcomes, strict=True)
    counts = list(map(len, names))
    table = pd.DataFrame(np.concatenate(numbers), columns=ESTIMATE_COLUMNS)
    table.insert(0, "name", [name for own in names for name in own])
    table.insert(0, "response", labels.repeat(counts))
    for column, texts, event in zip(("error", "warnings"), remarks, ("could not be fitted", "warned"), strict=True):
        table[column] = np.repeat(np.array(texts, dtype=object), counts)
        if given := list(filter(None, texts)):
            warn(f"{plural(len(given), 'response')} {event}, as the column '{column}' says. The first: {given[0]}")
    return table
