"""This module builds the table that a transformation-normal model predicts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import ndtr, stdtr

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.results.estimates import Estimates, t_quantile, tails
from nestla.results.prediction.columns import DEFAULT_LEVEL
from nestla.results.prediction.curves import Curves, has_responses, own_responses
from nestla.results.prediction.fitted_curves import Estimand, FittedCurves


def _score(y: Floats) -> Estimand:
    return lambda curves: curves.at(curves.family.standardised, y)


def score_quantiles(curves: FittedCurves, probabilities: Sequence[float], noise: float) -> Floats:
    """Return the responses (q, n) at which zero is at each of q quantiles of the score, given this noise variance."""
    count = len(probabilities)
    ends = curves.quantile(np.full((count, 1), 0.5))
    for _ in range(3):
        found = curves.estimates(_score(ends)).with_noise(noise)
        reach = [t_quantile(df, tail) for df, tail in zip(found.df.reshape(count, -1), probabilities, strict=True)]
        ends = curves.quantile(ndtr((reach * found.std_error.reshape(count, -1)).clip(-8, 8)))
    return ends


def score_columns(
    fit: Fit, table: Table, interval: float | None, observation: bool = False, exceed: float | None = None
) -> dict[str, Floats]:
    """Return columns for each response's normal score or, if the table has no responses, for their median."""
    curves, is_scored = FittedCurves(fit, table), has_responses(fit, table)
    probabilities = tails(interval or DEFAULT_LEVEL).tolist()

    def of_score(y: Floats, noise: float) -> Estimates:
        return curves.estimates(_score(y)).with_noise(noise)

    y = own_responses(fit, table) if is_scored else curves.quantile(np.array([0.5]))
    middle = curves.mean(_score(y)) if is_scored else y
    columns = {"eta": middle, "mean": middle.copy()}
    if interval is not None:
        found = of_score(y, 0)
        error, reach = found.std_error, t_quantile(found.df, probabilities[1])
        lower, upper = (
            (middle - reach * error, middle + reach * error) if is_scored else score_quantiles(curves, probabilities, 0)
        )
        error = error if is_scored else (upper - lower) / (2 * reach)
        columns |= {"effective_se": error, "mean_lower": lower, "mean_upper": upper}
    if observation:
        columns["y_lower"], columns["y_upper"] = score_quantiles(curves, probabilities, 1)
    if exceed is not None:
        threshold = np.array([exceed])
        if is_scored and not observation:
            columns["p_exceed"] = curves.estimates(_score(y)).above(threshold)
        else:
            found = of_score(threshold, observation)
            columns["p_exceed"] = stdtr(found.df, -found.statistic)
    for place, slot in enumerate(curves.family.auxiliaries):
        if slot.keyword:
            log_scale = curves.estimates(partial(_log_auxiliary, place))
            columns |= {f"log_{slot.name}_se": log_scale.std_error} if interval else {}
            columns[slot.name] = np.exp(log_scale.estimate)
    return columns


def _log_auxiliary(place: int, curves: Curves) -> Value:
    return curves.at(lambda u, eta, *auxiliaries: np.log(auxiliaries[place]), np.zeros(1))
