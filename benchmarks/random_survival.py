"""The random models' Cox models, strata, effects that change with time, intervals and relative survival."""

from collections.abc import Callable
from functools import partial

import numpy as np
from calibration_survival import visited, weibull_times, with_background
from random_data import Study, of_class


def cox(study: Study, eta: np.ndarray) -> str:
    left = of_class("royston-parmar", study, eta)
    study.options["survival_likelihood"] = "cox"
    return left


def stratified(most: int, response: Callable[[Study, np.ndarray], str], study: Study, eta: np.ndarray) -> str:
    name, codes = study.factor(min(study.rows / 20, most), 2)
    study.further_terms += f" + strata({name})"
    return response(study, eta + 0.5 * study.effects(codes))


def varying(response: Callable[[Study, np.ndarray], str], study: Study, eta: np.ndarray) -> str:
    study.further_terms += f" + tv({study.choose(study.covariate, partial(study.factor, 3, 2))()[0]})"
    return response(study, eta)


def intervals(study: Study, eta: np.ndarray) -> str:
    unit, study.options["survival_likelihood"] = study.unit(), study.choose("transformation", "weibull")
    study.columns |= {key: unit * ends for key, ends in visited(weibull_times(study.rng, eta), study.rng).items()}
    study.columns["exit"] = np.full(study.rows, unit)  # the time at which curves are read
    return 'Surv(low, high, type="interval2")'


def relative(study: Study, eta: np.ndarray) -> str:
    drawn, unit = with_background(study.rng, eta), study.unit()
    study.columns |= drawn | {"exit": drawn["exit"] * unit, "rate": drawn["rate"] / unit}
    study.options |= {"background_hazard": "rate", "survival_likelihood": study.choose("transformation", "weibull")}
    return "Surv(exit, event)"


_SPLINE = partial(of_class, "royston-parmar")
RESPONSES = {
    "cox": [cox],
    "cox-strata": [partial(stratified, 300, cox)],
    "cox-tv": [partial(varying, cox)],
    "strata": [partial(stratified, 4, _SPLINE)],
    "tv": [partial(varying, _SPLINE)],
    "intervals": [intervals],
    "relative-survival": [relative],
}
