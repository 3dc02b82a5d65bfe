"""This module builds the table that `Model.quantiles` returns."""

from typing import Any

import numpy as np

from nestla.arguments import check_number
from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError
from nestla.families.curves import CurveFamily, Survival
from nestla.numerics.arrays import Floats
from nestla.results.prediction.columns import quantile_columns
from nestla.results.prediction.curves import read_with_response
from nestla.results.prediction.fitted_curves import FittedCurves
from nestla.results.prediction.predictors import read_with_trials, warn_of_new_groups
from nestla.results.prediction.scores import score_quantiles
from nestla.results.prediction.survival import SurvivalPrediction


def response_quantiles(fit: Fit, data: Any, probabilities: Any) -> dict[str, Floats]:
    """Return a column (n,) of a new response's quantiles for each probability, under that number as text."""
    shares = [check_number(each, "A probability", 0, 1) for each in np.ravel(np.asarray(probabilities, object))]
    if not shares or len(named := dict(zip(map(str, shares), shares, strict=True))) < len(shares):
        raise ModelValidationError(f"quantiles needs one or more probabilities without repeats, not {probabilities!r}.")
    if isinstance(fit.family, Survival):
        curves = SurvivalPrediction(fit, data, None, "dict", {}, None, False)
        return dict(zip(named, curves.quantile(shares).T, strict=True))
    is_curve = isinstance(fit.family, CurveFamily)
    table = read_with_response(fit, data) if is_curve else read_with_trials(fit, data)
    warn_of_new_groups(fit, table)
    if not is_curve:
        return quantile_columns(fit, table, named)
    return dict(zip(named, score_quantiles(FittedCurves(fit, table), shares, 1), strict=True))
