"""The posterior mean and variance of the predictors, for any rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats
from nestla.data.table import Table
from nestla.design.design import Design
from nestla.errors import listing, plural, warn
from nestla.model.structure import offsets
from nestla.results.fit import Fit
from nestla.runtime.threads import parallel_map

# Rows are encoded this many at a time, so that memory does not grow with the table.
_BATCH_ROWS = 2**19


class Predictors(NamedTuple):
    """A row for each predictor. Rows of the table that cannot be predicted hold NaN."""

    mean: Floats
    variance: Floats


def predict(fit: Fit, table: Table, with_variance: bool = True) -> Predictors:
    table = Table({name: table[name] for name in fit.covariate_names}, table.positions)
    usable = np.flatnonzero(~table.missing(fit.covariate_names))
    complete = table.take(usable) if usable.size < len(table) else table
    complete.require_finite()
    result = np.full((2, fit.structure.response.predictors, len(table)), np.nan)
    for start in range(0, usable.size, _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        result[:, :, batch if complete is table else usable[batch]] = _predict_batch(
            fit, complete.take(batch), with_variance
        )
    if fit.problem.aliasing.probe is not None and (lost := np.isnan(result[0]).any(axis=0)[usable]).any():
        warn(
            f"{plural(int(lost.sum()), 'row')} cannot be estimated and will be NaN (first: row "
            f"{complete.positions[lost][0]}). In the training data {listing(fit.aliased_names())} "
            "followed from the other columns, and here it does not."
        )
    return Predictors(*result)


def _predict_batch(fit: Fit, table: Table, with_variance: bool) -> Floats:
    structure, probe = fit.structure, fit.problem.aliasing.probe
    tables = table.chunks()
    encoded = parallel_map(lambda chunk: structure.project(chunk, fit.theta), tables)
    design = Design(structure.columns, structure.response.predictors, [rows for rows, _ in encoded])
    raw = structure.columns.to_raw(fit.x)
    spread = design.spread(fit.mode.factor.inverse(design.pattern)) if with_variance else None
    within = [index for index, (k, m) in enumerate(design.predictor_pairs) if k == m]

    def moments(index: int) -> Floats:
        rows, variance = encoded[index]
        mean = design.multiply(rows, raw, offsets(structure.description, tables[index]))
        if spread is not None:
            variance += np.maximum(design.quadratic_forms(rows, spread)[within], 0)
        result = np.stack([mean, variance])
        if probe is not None:
            departure = np.abs(design.multiply(rows, structure.columns.to_raw(probe)))
            size = design.multiply(replace(rows, values=np.abs(rows.values)), np.abs(structure.columns.to_raw(probe)))
            result[:, departure > 1e-4 + 1e-8 * size] = np.nan
        return result

    return np.concatenate(parallel_map(moments, range(len(tables))), axis=2)
