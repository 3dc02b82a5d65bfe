"""This module tabulates the intervals of the hyperparameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import ndtri

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.submodels import SubmodelFit
from nestla.engines.laplace.ml import objective_near, under_its_method
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.profile import Profile, share_limits
from nestla.errors import InferenceError, ModelValidationError, warn
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance
from nestla.results.estimates import tails


def hyperparameter_intervals(fit: Fit, level: float, with_rows: Callable[[], Problem]) -> pd.DataFrame:
    """Return each free hyperparameter's profile interval, or after integration its central posterior one."""
    probabilities, parameters = tails(level), fit.problem.parameters
    free = {parameter.name: j for j, parameter in enumerate(parameters) if parameter.is_free}
    if fit.structure.description.is_integrated or not free:
        marginals = fit.hyperparameter_marginals()
        limits = [[float(marginals[name].quantile(each)[0]) for each in probabilities] for name in free]
    else:
        if fit.record.has_sandwich:
            warn("These intervals come from the likelihood, and have no sandwich, so they take the model to be right.")
        problem = cast(Problem, fit.problem) if fit.structure.response.is_least_squares else with_rows()
        objective = objective_near(under_its_method(problem), fit.mode)
        found: dict[int, list[float]] = {}
        for j in free.values():
            # Where either variance may be zero, every correlation fits as well as any other.
            is_open = any(found[k][0] == 0 for k in _variances_of(parameters, j))
            found[j] = [-1.0, 1.0] if is_open else _profiled(fit, objective, j, ndtri(probabilities))
        limits = list(found.values())
    rows = [[fit.hyperparameters[name], *own] for name, own in zip(free, limits, strict=True)]
    return _table(rows, list(free))


def icc_intervals(fit: Fit, level: float, estimates: Callable[[], Mapping[str, float]]) -> pd.DataFrame:
    """Return the profile interval of each grouping's intraclass correlation."""
    problem, random = cast(Problem, fit.problem), [p for p in fit.structure.blocks if p.block.is_random]
    places = {placed.block.grouping: placed.parameters.start for placed in random}
    variances = [own for placed in random for own in placed.block.parameters]
    is_plain = fit.structure.response.is_least_squares and not (fit.joint or fit.structure.description.is_integrated)
    if not (is_plain and len(variances) == len(places) and all(map(_is_free_variance, variances))):
        raise ModelValidationError(
            "confint(icc=True) needs a Gaussian model with independent residuals, fitted by REML or ML, in which each "
            "grouping has one estimated variance and no prior. For any other, bootstrap its icc."
        )
    icc, shares, scores = estimates(), np.zeros(fit.theta.size), ndtri(tails(level))
    shares[[0, *places.values()]] = np.maximum([1 - sum(icc.values()), *(icc[name] for name in places)], 1e-300)
    objective = objective_near(under_its_method(problem), fit.mode)
    rows = [[icc[name], *share_limits(objective, fit.mode, j, shares, scores)] for name, j in places.items()]
    return _table(rows, list(places))


def _is_free_variance(parameter: Parameter) -> bool:
    return isinstance(parameter.scale, LogVariance) and parameter.is_free and not parameter.prior


def _table(rows: list[list[float]], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, pd.Index(names, name="name"), ["estimate", "ci_lower", "ci_upper"], dtype=float)


def submodel_intervals(fit: SubmodelFit, level: float, rows: Callable[[], Table]) -> pd.DataFrame:
    """Return the joint model's intervals of one submodel's hyperparameters, under that one's own names."""
    joint = fit.joint
    table = hyperparameter_intervals(
        fit.whole, level, lambda: joint.problem_on(joint.rows_with({fit.name: rows()}, "a profile"))
    )
    names = fit.own({name: name for name in table.index})
    return table.loc[list(names.values())].set_axis(pd.Index(list(names), name="name"))


def _variances_of(parameters: Sequence[Parameter], j: int) -> list[int]:
    """Return the positions of the two variances, if parameter j is a covariance in a matrix."""
    if not (matrix := parameters[j].matrix):
        return []
    first = [parameter.matrix for parameter in parameters].index(matrix)
    return [first + int(effects[j - first]) for effects in matrix.places if j - first >= matrix.width]


def _profiled(fit: Fit, objective: Objective, j: int, scores: Floats) -> list[float]:
    """Return one parameter's limits, or NaN with a warning."""

    def reported(theta: Floats) -> Floats:
        return np.asarray(fit.structure.reported_thetas(theta[None])[0, j])

    if not np.isclose(reported(fit.theta), fit.theta[j], rtol=1e-9):
        # The search holds other coordinates, such as partial correlations, so these get Wald's limits on their scale.
        sd = np.linalg.norm(fit.uncertainty.derivatives_of(reported))
        return sorted(float(fit.problem.parameters[j].scale.natural(reported(fit.theta) + z * sd)) for z in scores)
    try:
        return Profile(objective, fit.mode, j).limits(scores)
    except InferenceError as error:
        warn(f"'{fit.problem.parameters[j].name}' could not be profiled, so it has no limits. {error}")
        return [np.nan, np.nan]
