"""The table that `Model.predict` returns."""

import numpy as np
from scipy.special import ndtri

from nestla.arrays import Floats
from nestla.calculus.jet import value_of
from nestla.data.table import Table
from nestla.results.fit import Fit
from nestla.results.prediction import predict


def prediction_columns(fit: Fit, table: Table, interval: float | None) -> dict[str, Floats]:
    family, response = fit.family, fit.structure.response
    predictors = predict(fit, table, with_variance=interval is not None)
    eta = list(predictors.mean) if interval is None else predictors.jets()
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
    for slot, dispersion in zip(family.dispersions, dispersions, strict=True):
        has_formula = slot.keyword and slot in response.predicted
        if has_formula and interval is not None and slot.link == "log":
            columns[f"log_{slot.name}_se"] = predictors.standard_error(np.log(dispersion))
        if has_formula or slot.trades_with_mean:
            columns[slot.name] = np.full(len(table), value_of(dispersion))
    return columns
