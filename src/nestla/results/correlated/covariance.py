"""This module tabulates the covariance of the residuals, between the visits of a subject or between any rows."""

from typing import Any

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.output import row_index
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.families.base import Observations
from nestla.formula.expressions import names_in, standing_for
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.memory import require_memory
from nestla.results.correlated.rows import LinearisedRows, required_correlation, response_theta
from nestla.results.prediction.predictors import read_with_trials, unobserved


def residual_covariance(fit: Fit, data: Any) -> pd.DataFrame:
    """Return the matrix for the rows of `data`, or without that for one subject who has every visit."""
    correlation = required_correlation(fit, "residual_covariance()")
    mean, panel = fit.structure.description.predictors[0], correlation.panel
    fit = fit.without(mean.components())  # Only the columns of a noise formula are then needed.
    needed = [*fit.covariate_names, *names_in(*fit.family.inputs)]
    if data is None:
        index = correlation.levels.rename(panel.visit.text)
        name = panel.visit.text if panel.visit.kind == "name" else standing_for(panel.visit)
        if others := set(fit.covariate_names) - {name} or set(needed) - {*names_in(panel.visit)}:
            raise ModelValidationError(
                f"The residuals' variances depend on {listing(sorted(others))}, so pass a subject's rows as data=."
            )
        table = Table({name: Column.from_series(name, pd.Series(index))}, np.arange(len(index)))
        rows, subjects = Observations(np.zeros(len(table))), 0 * table.positions
    else:
        table = read_with_trials(fit, data, names_in(*panel.inputs))
        for name in (name for name, column in table.columns.items() if column.missing.any()):
            raise DataContractError(f"'{name}' is missing in row {table[name].missing.argmax()}.")
        index, rows, subjects = (
            row_index(data, len(table)),
            unobserved(fit, table),
            correlation.arranged(table).subjects,
        )
    require_memory(4 * len(table) ** 2, f"The covariance of {len(table):,} residuals")
    visits, count = correlation.visits(table), len(correlation.parameters)

    def at(component: Fit) -> Floats:
        log_variance, own = np.split(response_theta(component), [-count])
        scale = LinearisedRows.of(component, table, rows).scale * np.exp(0.5 * log_variance.sum())
        first, second = (subjects[:, None] == subjects).nonzero()
        matrix = np.zeros((len(table), len(table)))
        matrix[first, second] = correlation.between(own, visits[first], visits[second]) * scale[first] * scale[second]
        return matrix

    mixture = sum(weight * at(fit.mixture_component(k)) for k, weight in enumerate(fit.weights))
    return pd.DataFrame(mixture, index, index)
