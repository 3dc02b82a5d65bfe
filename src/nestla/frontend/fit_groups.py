"""Fitting one model to each group of rows, on the local cores or on Spark's executors."""

import inspect
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from nestla.arguments import check_count, check_name
from nestla.data.output import as_table, frame_of, table_type
from nestla.data.spark_frames import is_spark, per_group, without_rows
from nestla.data.table import existing_columns
from nestla.errors import ModelValidationError, held_warnings, listing, suggestion
from nestla.frontend.fit import fit
from nestla.frontend.request import Request
from nestla.model.usable_rows import NoRowsError
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import usable_cores

_FROM_SUMMARY = {"family_name": "string", "n_rows": "int64"} | dict.fromkeys(
    ("reml_score", "log_likelihood", "deviance", "edf_total"), "double"
)
_SCHEMA = pyarrow.schema(
    {"error": "string", "warnings": "string", **_FROM_SUMMARY, "summary": "string", "model": "binary"}
)
_SECONDS_TO_START_WORKERS = 3.0  # Workers start only if they would save more than this, which is about their cost.


def fit_groups(data: Any, formula: str, *, by: str | Sequence[str], threads: int | None = None, **options: Any) -> Any:
    """Fit one model to each group of rows, as `fit` would with the same options.

    The result is a table of the same kind as `data`, with a row for each group: its values of `by`, the `error` if
    its fit failed, its `warnings`, some fields of its summary, the `summary` as text, and the saved `model`, whose
    bytes `nestla.load` opens. A Spark frame gives a lazy one, whose groups are fitted by the executors.

    The fields are `family_name`, `n_rows`, `reml_score`, `log_likelihood`, `deviance` and `edf_total`. Missing values
    of `by` form a group of their own, and messages count rows within the group.
    """
    keys: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    for key in keys or [None]:
        check_name(key, "by")
    keys = existing_columns(data, keys)
    if taken := [key for key in keys if key.lower() in _SCHEMA.names]:
        raise ModelValidationError(f"by cannot be {listing(taken)}, which the result has as its own column. Rename it.")
    threads = threads if threads is None else check_count(threads, "threads", 1)
    names, optional = request_of(formula, options).columns
    names = existing_columns(data, keys + names, optional)
    # A mistake in the model would fail every group alike, so it is raised now.
    with suppress(NoRowsError):
        fit(without_rows(data, names) if is_spark(data) else {name: [] for name in names}, formula, **options)
    fitted = partial(_fitted, formula, options)
    if is_spark(data):
        return per_group(data, names, keys, partial(fitted, 1), _SCHEMA)

    frame = frame_of(data, names)
    groups = [group for _, group in frame.groupby(keys, dropna=False, observed=True)]
    rows = pyarrow.Table.from_pylist(list(_on_cores(fitted, groups, threads)), _SCHEMA)
    labels = frame[keys].iloc[[group.index[0] for group in groups]].reset_index(drop=True)
    results = rows.to_pandas(types_mapper={pyarrow.int64(): pd.Int64Dtype()}.get)
    return as_table(dict(labels) | dict(results), table_type(data) or "dict", labels.index)


def request_of(formula: str, options: Mapping[str, Any]) -> Request:
    """Read a formula with some keywords of `fit`."""
    for option in options.keys() - (known := inspect.signature(fit).parameters.keys() - {"data", "formula"}):
        raise ModelValidationError(f"fit has no option '{option}'. {suggestion(option, sorted(known))}")
    return Request.read(formula, **{key: options[key] for key in options if key != "max_driver_rows"})


def _fitted(formula: str, options: Mapping[str, Any], threads: int | None, rows: Any) -> dict[str, Any]:
    """Fit one group, and return its row of the result, with any error and warnings as text."""
    with held_warnings() as caught, tempfile.TemporaryDirectory() as folder:
        try:
            model = fit(rows, formula, threads=threads, **options)
            summary, saved = model.summary(), model.save(Path(folder, "model")).read_bytes()
            row = {name: summary[name] for name in _FROM_SUMMARY} | {"summary": str(summary), "model": saved}
        except Exception as error:  # Even an error in the user's own code must not stop the other groups.
            row = {"error": f"{type(error).__name__}: {error}"}
    return row | {"warnings": "\n".join(caught) or None}


def _on_cores(fitted: Callable[..., Any], groups: Sequence[Any], threads: int | None) -> Iterator[Any]:
    """Yield each group's result in order, moving to worker processes once the remaining work justifies their start.

    Threads would not help, because small fits hold the GIL.
    """
    import joblib

    workers, begun = min(threads or usable_cores(), usable_cores()), 0.0
    with progress("Fitting groups", len(groups)) as tick:
        for done, group in enumerate(groups):
            # The first fit also loads the compiled kernels, so only the later ones are timed.
            begun = time.perf_counter() if done <= 1 else begun
            left = (time.perf_counter() - begun) / max(done - 1, 1) * (len(groups) - done)
            if left * (1 - 1 / workers) > _SECONDS_TO_START_WORKERS:
                tasks = (joblib.delayed(fitted)(1, later) for later in groups[done:])
                for row in joblib.Parallel(workers, return_as="generator", max_nbytes=None)(tasks):
                    tick()
                    yield row
                return
            tick()
            yield fitted(threads, group)
