"""The table that `Model.predict` returns."""

import numpy as np
from scipy.special import ndtr, ndtri

from nestla.arrays import Floats, Ints
from nestla.calculus.jet import Jet, value_of
from nestla.checks import check_number
from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.results.fit import Fit
from nestla.results.new_response import Marginal, NewResponses, NormalMarginal
from nestla.results.prediction import Predictors, predict, unobserved
from nestla.runtime.threads import parallel_map

_DEFAULT_LEVEL, _BATCH_ROWS = 0.95, 4096


def prediction_columns(
    fit: Fit, table: Table, interval: float | None, observation: bool = False, exceed: float | None = None
) -> dict[str, Floats]:
    if exceed is not None:
        exceed = check_number(exceed, "exceed")
    family, response = fit.family, fit.structure.response
    with_variance = interval is not None or observation or exceed is not None
    predictors = predict(fit, table, with_variance)
    eta = predictors.jets() if with_variance else list(predictors.mean)
    dispersions = response.dispersions(eta, fit.theta)
    predictands = family.predictands(eta[0], *dispersions)
    columns = {"eta": predictors.mean[0]}
    columns |= {name: np.array(family.response_mean(value_of(linked))) for name, linked in predictands.items()}
    if interval is not None:
        columns["effective_se"] = np.sqrt(predictors.forms[0, 0])
        for name, linked in predictands.items():
            margin = ndtri(0.5 + interval / 2) * predictors.standard_error(linked)
            columns[f"{name}_lower"] = family.response_mean(linked.value - margin)
            columns[f"{name}_upper"] = family.response_mean(linked.value + margin)
    if with_variance:
        main = NormalMarginal(predictors.mean[0], np.sqrt(predictors.forms[0, 0]))
        if observation:
            columns |= _of_new_responses(fit, table, main, predictors, interval or _DEFAULT_LEVEL, exceed)
        elif exceed is not None:
            columns["p_exceed"] = _mean_exceeds(family, predictands.get("mean"), main, predictors, exceed)
    for slot, dispersion in zip(family.dispersions, dispersions, strict=True):
        has_formula = slot.keyword and slot in response.predicted
        if has_formula and interval is not None and slot.link == "log":
            columns[f"log_{slot.name}_se"] = predictors.standard_error(np.log(dispersion))
        if has_formula or slot.trades_with_mean:
            columns[slot.name] = np.full(len(table), value_of(dispersion))
    return columns


def _of_new_responses(
    fit: Fit, table: Table, main: Marginal, predictors: Predictors, level: float, exceed: float | None
) -> dict[str, Floats]:
    rows = unobserved(fit, table)
    responses = NewResponses.of(fit.structure.response, fit.theta, rows, main, predictors)
    known = np.flatnonzero(np.isfinite(predictors.mean.sum(axis=0) * rows.trials * rows.weight))
    names = ["y_lower", "y_upper"] + ["p_exceed"] * (exceed is not None)
    values = np.full((len(names), len(table)), np.nan)

    def fill(batch: Ints) -> None:
        some = responses.take(batch)
        values[:2, batch] = some.quantile(0.5 - level / 2), some.quantile(0.5 + level / 2)
        if exceed is not None:
            values[2, batch] = some.exceedance(exceed)

    parallel_map(fill, [known[start : start + _BATCH_ROWS] for start in range(0, known.size, _BATCH_ROWS)])
    return dict(zip(names, values, strict=True))


def _mean_exceeds(family: Family, linked: Jet | None, main: Marginal, predictors: Predictors, exceed: float) -> Floats:
    """A mean that also depends on other predictors is taken to vary as the main one does, on its own scale."""
    if linked is None:
        raise ModelValidationError(
            f"The {family.key} family predicts no mean for exceed= to compare. "
            "Add observation=True for the probability that a response exceeds it."
        )
    threshold = family.link_function.eta(np.array(exceed))
    if np.isnan(threshold):  # it is beyond the range of the link
        threshold = np.array(np.inf if exceed > 0 else -np.inf)
    narrowing = np.nan_to_num(np.sqrt(predictors.forms[0, 0]) / predictors.standard_error(linked), nan=1.0)
    return np.asarray(ndtr(-main.score(predictors.mean[0] + (threshold - linked.value) * narrowing)))
