"""This module builds the table that `Model.predict` returns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.arguments import check_number
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.marginals.gaussian import NormalMixture
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.prediction.new_response import NewResponses
from nestla.results.prediction.predictors import Predictors, predict, unobserved

DEFAULT_LEVEL = 0.95
_BATCH_ROWS = 4096  # larger batches of new responses spend less time in Python, and leave the cache


class _Part(NamedTuple):
    """This is the prediction of one mixture component. If variances are wanted, functions of η are Jets."""

    predictors: Predictors
    eta: Value
    auxiliaries: list[Value]
    predictands: dict[str, Value]


def prediction_columns(
    fit: Fit, table: Table, interval: float | None, observation: bool = False, exceed: float | None = None
) -> dict[str, Floats]:
    exceed = exceed if exceed is None else check_number(exceed, "exceed")
    family, response, is_integrated = fit.family, fit.structure.response, fit.structure.description.is_integrated
    with_variance = interval is not None or observation or exceed is not None or is_integrated
    parts = fit.map_mixture(lambda component: _part(component, table, with_variance))

    def mixture(functions: list[Value]) -> NormalMixture:
        errors = [part.predictors.standard_error(f) for part, f in zip(parts, functions, strict=True) if with_variance]
        return NormalMixture(fit.weights, np.array(list(map(value_of, functions))), np.array(errors))

    eta = mixture([part.eta for part in parts])
    linked = {name: mixture([part.predictands[name] for part in parts]) for name in parts[0].predictands}
    columns = {"eta": eta.mean}
    for name, each in linked.items():
        columns[name] = _posterior_mean(family, each) if is_integrated else family.response_mean(each.mean)
    if interval is not None:
        columns["effective_se"] = np.sqrt(eta.variance)
        for name, each in linked.items():
            columns[f"{name}_lower"] = family.response_mean(each.quantile(0.5 - interval / 2))
            columns[f"{name}_upper"] = family.response_mean(each.quantile(0.5 + interval / 2))
    if observation:
        columns |= _of_new_responses(fit, table, parts, interval or DEFAULT_LEVEL, exceed)
    elif exceed is not None:
        columns["p_exceed"] = _mean_exceeds(family, linked.get("mean"), exceed)
    for slot, *values in zip(family.auxiliaries, *(part.auxiliaries for part in parts), strict=True):
        has_formula = slot.keyword and slot.link != "identity" and slot in response.predicted
        if has_formula and interval is not None and slot.link == "log":
            columns[f"log_{slot.name}_se"] = np.sqrt(mixture(list(map(np.log, values))).variance)
        if has_formula or slot.trades_with_mean:
            columns[slot.name] = np.full(len(table), fit.weights @ np.array(list(map(value_of, values))))
    return columns


def _part(fit: Fit, table: Table, with_variance: bool) -> _Part:
    predictors = predict(fit, table, with_variance)
    eta = predictors.jets() if with_variance else list(predictors.mean)
    auxiliaries = fit.structure.response.auxiliaries(eta, fit.theta)
    return _Part(
        predictors, fit.family.index(eta[0], *auxiliaries), auxiliaries, fit.family.predictands(eta[0], *auxiliaries)
    )


def _posterior_mean(family: Family, linked: NormalMixture) -> Floats:
    return linked.weights @ family.link_function.averaged_mean(linked.means, linked.sds)


def _of_new_responses(
    fit: Fit, table: Table, parts: list[_Part], level: float, exceed: float | None
) -> dict[str, Floats]:
    rows, response = unobserved(fit, table), fit.structure.response
    each = [
        NewResponses.of(response, theta, rows, part.predictors) for theta, part in zip(fit.thetas, parts, strict=True)
    ]
    responses = replace(each[fit.weights.argmax()], parts=tuple(zip(fit.weights, each, strict=True)))
    known = np.flatnonzero(np.isfinite(parts[0].predictors.mean.sum(axis=0) * rows.trials * rows.weight))
    names = ["y_lower", "y_upper"] + ["p_exceed"] * (exceed is not None)
    values = np.full((len(names), len(table)), np.nan)

    def fill(batch: Ints) -> None:
        some = responses.take(batch)
        values[:2, batch] = some.quantile(0.5 - level / 2), some.quantile(0.5 + level / 2)
        if exceed is not None:
            values[2, batch] = some.exceedance(exceed)

    parallel_map(fill, [known[start : start + _BATCH_ROWS] for start in range(0, known.size, _BATCH_ROWS)])
    return dict(zip(names, values, strict=True))


def _mean_exceeds(family: Family, linked: NormalMixture | None, exceed: float) -> Floats:
    if linked is None:
        raise ModelValidationError(
            f"The {family.key} family predicts no mean for exceed= to compare. "
            "Add observation=True for the probability that a response exceeds it."
        )
    threshold = family.link_function.eta(np.array(exceed))
    if np.isnan(threshold):  # it is beyond the range of the link
        threshold = np.array(np.inf if exceed > 0 else -np.inf)
    return linked.above(threshold)
