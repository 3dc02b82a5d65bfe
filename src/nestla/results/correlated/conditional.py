"""This module predicts a subject's rows given those that were observed, whose residuals say something of theirs."""

from typing import Any

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError
from nestla.formula.expressions import names_in
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.results.correlated.regression import ResidualRegression
from nestla.results.correlated.rows import CombinedRows, LinearisedRows, required_correlation
from nestla.results.estimates import Estimates, Linearised
from nestla.results.prediction.columns import DEFAULT_LEVEL, prediction_columns
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.prediction.predictors import unobserved


def conditional_columns(
    given: Any, fit: Fit, table: Table, interval: float | None, observation: bool, exceed: float | None
) -> dict[str, Floats]:
    """Return the columns of `Model.predict`, each (n,), conditional on the responses of the `given` table."""
    correlation = required_correlation(fit, "given=, as a table of observed rows,")
    if fit.family.link != "identity" or fit.structure.description.excluded:
        raise ModelValidationError("given= needs the identity link, and cannot go with exclude=.")
    observed, columns = GivenRows.read(fit, given).table, prediction_columns(fit, table, None)
    fit.structure.encode_known(observed)  # The effect of a new level could only be learned from its rows by a fit.
    is_usable = np.isfinite(columns["eta"]) & ~table.missing(names_in(*fit.family.dependence_inputs))
    new = table.take(is_usable)
    regression = ResidualRegression(correlation, new, observed)
    parts = fit.map_mixture(lambda component: _given(component, new, observed, regression))
    means, responses = (Estimates.of(fit.weights, each) for each in zip(*parts, strict=True))
    found = dict.fromkeys(("eta", "mean"), means.estimate)
    if interval is not None:
        found["effective_se"], found["mean_lower"], found["mean_upper"] = means.std_error, *means.limits(interval)
    if observation:
        found["y_lower"], found["y_upper"] = responses.limits(interval or DEFAULT_LEVEL)
    if exceed is not None:
        found["p_exceed"] = (responses if observation else means).above(np.array(exceed))
    whole = np.full((len(found), len(table)), np.nan)
    whole[:, is_usable] = list(found.values())
    return dict(zip(found, whole, strict=True)) | {name: own for name, own in columns.items() if name not in found}


def _given(fit: Fit, new: Table, observed: Table, regression: ResidualRegression) -> tuple[Linearised, Linearised]:
    """Return the conditional means of the new rows at one θ, and their new responses."""
    seen, response = observe(fit.structure.description, observed), fit.structure.response
    old, own = LinearisedRows.of(fit, observed, seen), LinearisedRows.of(fit, new, unobserved(fit, new))
    start, stop = int(not response.predicted), len(response.parameters)  # Any constant sigma comes first.

    def at(theta: Floats) -> tuple[Any, Floats]:
        coefficients, remaining = regression.at(theta[start:stop])
        in_responses = sparse.diags_array(own.scale) @ coefficients @ sparse.diags_array(1 / old.scale)
        return in_responses, remaining * own.scale**2 * np.exp(theta[:start].sum())

    def shift_and_noise(theta: Floats) -> Floats:
        coefficients, noise = at(theta)
        return np.array([coefficients @ (seen.y - old.eta), noise])

    coefficients, noise = at(fit.theta)
    of_shift, of_noise = fit.uncertainty.derivatives_of(shift_and_noise).swapaxes(0, 1)
    combined = CombinedRows(fit, design := sparse.csr_array(own.design - coefficients @ old.design))
    value, derivatives = own.eta + coefficients @ (seen.y - old.eta), combined.variance_derivatives(design)
    variance = combined.covariances(design, design).clip(0) + own.new_level_variance + np.square(of_shift).sum(axis=0)
    return Linearised(value, variance, derivatives), Linearised(value, variance + noise, derivatives + of_noise)
