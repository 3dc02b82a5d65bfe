"""This module builds the table that a transformation-normal model predicts."""

import numpy as np
from scipy.special import ndtr, ndtri

from nestla.arguments import check_number
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats
from nestla.results.prediction.columns import DEFAULT_LEVEL
from nestla.results.prediction.curves import FittedCurves, has_responses, own_responses


def score_columns(
    fit: Fit, table: Table, interval: float | None, observation: bool = False, exceed: float | None = None
) -> dict[str, Floats]:
    """Return columns for each response's normal score or, if the table has no responses, for their median."""
    curves, is_scored = FittedCurves(fit, table), has_responses(fit, table)
    score, level = curves.family.standardised, interval or DEFAULT_LEVEL
    reach = ndtri([[0.5 - level / 2], [0.5 + level / 2]])

    def variance(y: Floats) -> Floats:
        return curves.normal(score, y).variance

    def limits(noise: float) -> Floats:
        """Return the responses whose scores lie `reach` standard deviations from zero, given this noise variance."""
        ends = curves.quantile(np.full((2, 1), 0.5))
        for _ in range(3):
            ends = curves.quantile(ndtr((reach * np.sqrt(noise + variance(ends).reshape(2, -1))).clip(-8, 8)))
        return ends

    y = own_responses(fit, table) if is_scored else curves.quantile(np.array([0.5]))
    middle = curves.mean(score, y) if is_scored else y
    columns = {"eta": middle, "mean": middle.copy()}
    if interval is not None:
        error = np.sqrt(variance(y))
        lower, upper = middle + reach * error if is_scored else limits(0)
        error = error if is_scored else (upper - lower) / np.ptp(reach)
        columns |= {"effective_se": error, "mean_lower": lower, "mean_upper": upper}
    if observation:
        columns["y_lower"], columns["y_upper"] = limits(1)
    if exceed is not None:
        threshold = np.array([check_number(exceed, "exceed")])
        if is_scored and not observation:
            columns["p_exceed"] = curves.normal(score, y).above(threshold)
        else:
            columns["p_exceed"] = ndtr(-curves.mean(score, threshold) / np.sqrt(observation + variance(threshold)))
    for place, slot in enumerate(curves.family.auxiliaries):
        if slot.keyword:
            log_scale = curves.normal(lambda u, eta, *rest, place=place: np.log(rest[place]), np.zeros(1))
            columns |= {f"log_{slot.name}_se": np.sqrt(log_scale.variance)} if interval else {}
            columns[slot.name] = np.exp(log_scale.mean)
    return columns
