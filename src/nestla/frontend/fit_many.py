"""Fitting one design to each of many responses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nestla.data.column import Column
from nestla.data.spark_frames import is_spark, on_driver
from nestla.data.table import Table, column_names, existing_columns
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import Precedent
from nestla.engines.laplace.batch import Batches, is_flat
from nestla.engines.laplace.batch_glm import GlmBatches, has_unitless_predictor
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
from nestla.families.base import Observations
from nestla.frontend.fit import described, fit_described
from nestla.frontend.fit_groups import request_of
from nestla.frontend.request import Request
from nestla.frontend.responses import guess_family, is_signed
from nestla.model.description import Description
from nestla.model.problem import Problem
from nestla.model.response import observe
from nestla.model.usable_rows import NoRowsError
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import running
from nestla.results.batched import gaussian_estimates, glm_estimates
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
    names, optional = request.columns
    names = [name for name in names if name != _RESPONSE]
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
    # A mistake in the model would fail every response alike, so it is raised now.
    with running(threads), suppress(NoRowsError):
        described(request, _with_response(table, columns[0]).take(slice(0)), [])
    # Responses that lack the same rows have the same design.
    alike, outcomes = defaultdict[bytes, dict[int, Column]](dict), dict[int, _Outcome]()
    for index, column in enumerate(columns):
        alike[np.packbits(column.missing).tobytes()][index] = column
    with running(threads), progress("Fitting responses", len(columns)) as tick:
        for waiting in alike.values():
            for index, outcome in _Design(request, table, level, threads).outcomes(waiting):
                outcomes[index] = outcome
                tick()
    return _table(labels, [outcomes[index] for index in range(len(columns))])


class _Design:
    """Fits responses that lack the same rows. The first to be fitted lends its design to the others."""

    def __init__(self, request: Request, table: Table, level: float, threads: int | None) -> None:
        self._request, self._table, self._level, self._threads = request, table, level, threads
        self._lender: Fit | None = None  # the first fit, or else the first that gave no warning

    def outcomes(self, waiting: dict[int, Column]) -> Iterator[tuple[int, _Outcome]]:
        """Yield the outcome of each response, by its number. Any that no batch settles is fitted alone."""
        batched = set[str]()  # the families that have had their batches
        while waiting:
            index = next(iter(waiting))
            fit, outcome = self._alone(response := waiting.pop(index))
            yield index, outcome
            if not fit or fit.joint or not isinstance(fit.problem, Problem):
                continue
            if not self._lender or self._lender.record.warnings:
                self._lender = fit
            is_usual = not (outcome.warnings or fit.record.at_boundary[:1].any())
            if is_usual and waiting and fit.family.key not in batched:
                batched.add(fit.family.key)
                for index, numbers in self._together(fit, fit.problem, response, waiting):
                    del waiting[index]
                    yield index, outcome._replace(numbers=numbers)

    def _precedent(self, description: Description) -> Precedent | None:
        """Return the lender's design, with those of its blocks that this response would only learn again."""
        if not (lender := self._lender):
            return None
        family, is_quiet = description.family, not (lender.record.warnings or description.priors)
        is_alike = is_quiet and family.title == lender.family.title and has_unitless_predictor(family)
        blocks = (placed for placed in lender.structure.blocks if is_alike and placed.predictor == 0)
        return Precedent(cast(Problem, lender.problem), [p for p in blocks if is_flat(p.block) or p.block.group_size])

    def _alone(self, response: Column) -> tuple[Fit | None, _Outcome]:
        """Fit one response, and return its rows with any error and warnings as text."""
        fit, request = None, self._request
        with held_warnings() as caught:
            try:
                _, observed, description = described(request, _with_response(self._table, response), [])
                fit = fit_described(
                    description, observed, self._threads, request.strategy, self._precedent(description)
                )
                records = list(fixed_records(fit, self._level, False))
                records += [{"name": name, "estimate": value} for name, value in fit.hyperparameters.items()]
                numbers = [[record.get(key, np.nan) for key in ESTIMATE_COLUMNS] for record in records]
                found = _Outcome([record["name"] for record in records], np.array(numbers))
            except Exception as error:  # Even an error in the user's own code must not stop the other responses.
                message = f"{type(error).__name__}: {error}".replace(_RESPONSE, response.name)
                fit, found = None, _Outcome([None], np.full((1, len(ESTIMATE_COLUMNS)), np.nan), message)
        return fit, found._replace(warnings="\n".join(caught).replace(_RESPONSE, response.name) or None)

    def _together(
        self, fit: Fit, problem: Problem, response: Column, waiting: dict[int, Column]
    ) -> list[tuple[int, Floats]]:
        """Return the numbers of those responses that batches settle, with the design of the fit to one `response`."""
        rows, chosen = _with_response(self._table, response).take(problem.positions), dict[int, Any]()
        if batches := Batches.of(problem):
            for index, column in waiting.items():
                own = column if len(rows) == len(self._table) else column.take(rows.positions)
                if own.kind == "number" and np.isfinite(own.values).all() and self._has_family_of(fit, rows, own):
                    chosen[index] = own.values
            responses = np.array(list(chosen.values()), dtype=np.float64).reshape(-1, len(rows))
            is_settled, numbers = gaussian_estimates(fit, batches, rows, responses, self._level)
        elif glms := GlmBatches.of(problem):
            chosen = {index: seen for index, column in waiting.items() if (seen := self._observed_as(fit, column))}
            is_settled, numbers = glm_estimates(fit, glms, rows, list(chosen.values()), self._level)
        else:
            return []
        return list(compress(zip(chosen, numbers, strict=True), is_settled))

    def _observed_as(self, fit: Fit, response: Column) -> Observations | None:
        """Return a response as a fit's family reads it, unless a fit of its own would differ, fail or warn."""
        observed = None
        with held_warnings() as caught, suppress(Exception):  # A fit of its own will report it.
            _, rows, description = described(self._request, _with_response(self._table, response), [])
            description = description.learned_from(rows)
            observed = observe(description, cast(Table, rows)) if description.family == fit.family else None
        return None if caught else observed

    def _has_family_of(self, fit: Fit, rows: Table, response: Column) -> bool:
        if "family" in self._request.options or is_signed(response.values.min()):
            return True
        try:
            return guess_family(self._request, _with_response(rows, response)) == fit.family.key
        except ModelValidationError:
            return False


def _with_response(table: Table, response: Column) -> Table:
    return Table({**table.columns, _RESPONSE: response}, table.positions)


def _named_columns(data: Any, names: list[str]) -> tuple[pd.Index, list[Column]]:
    names = existing_columns(data, names)
    # pandas is slow to give out columns one at a time.
    if isinstance(data, pd.DataFrame) and data.columns.is_unique and {*names} <= {*data.columns}:  # noqa: SIM102
        if {*(chosen := data[names]).dtypes} == {np.dtype(np.float64)}:
            return pd.Index(names), _columns_of(chosen.to_numpy(), names)
    return pd.Index(names), list(Table.read(data, names, copy=False).columns.values())


def _matrix_columns(responses: Any) -> tuple[pd.Index, list[Column]]:
    """Return the labels and the columns of a matrix, or of a table of any kind."""
    if isinstance(responses, Mapping) or hasattr(responses, "columns"):
        return _named_columns(responses, column_names(responses))
    if (matrix := np.asarray(responses)).ndim != 2:
        raise ArgumentTypeError("responses must be names of columns, or a matrix with a column for each response.")
    labels = pd.RangeIndex(matrix.shape[1])
    return labels, _columns_of(matrix, list(map(str, labels)))


def _columns_of(matrix: NDArray[Any], names: list[str]) -> list[Column]:
    if matrix.dtype.kind not in "iuf":
        return [Column.from_series(name, pd.Series(y)) for name, y in zip(names, matrix.T, strict=True)]
    values = np.ascontiguousarray(matrix.T, np.float64 if matrix.dtype.kind == "f" else np.int64)
    return [Column(name, "number", *own) for name, *own in zip(names, values, np.isnan(values), strict=True)]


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
