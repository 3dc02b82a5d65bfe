"""These functions fit a compiled model, whose hyperparameters are all fixed."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from nestla.arguments import check_count, check_flag, check_number
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.laplace.newton import MAX_ITERATIONS, TOLERANCE, Newton
from nestla.engines.laplace.reml import first_guess
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.errors import ArgumentTypeError, UnsupportedEngineError
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running
from nestla.results.declarative import GaussianResult, LaplaceResult


class CompiledModel(NamedTuple):
    """A model bound to its rows, as `LGM.compile` returns it."""

    problem: Problem
    table: Table
    keys: pd.Index


def fit_gaussian(model: CompiledModel, *, allow_large_dense: bool = False) -> GaussianResult:
    """Return the exact posterior. `allow_large_dense` lifts the limit on the size of its `covariance`."""
    _check(model, allow_large_dense)
    if not model.problem.response.is_quadratic:
        raise UnsupportedEngineError(f"A {model.problem.response.family.title} model needs fit_laplace.")
    return GaussianResult(_fit(model, MAX_ITERATIONS, TOLERANCE), model.table, model.keys, allow_large_dense)


def fit_laplace(
    model: CompiledModel,
    *,
    allow_large_dense: bool = False,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
) -> LaplaceResult:
    """Return the Laplace approximation, for any likelihood. The last two arguments govern Newton's method."""
    _check(model, allow_large_dense)
    fit = _fit(model, check_count(max_iterations, "max_iterations", 1), check_number(tolerance, "tolerance", 0))
    return LaplaceResult(fit, model.table, model.keys, allow_large_dense)


def _check(model: object, allow_large_dense: object) -> None:
    if not isinstance(model, CompiledModel):
        raise ArgumentTypeError(f"model must come from LGM.compile(frame), and not be a {type(model).__name__}.")
    check_flag(allow_large_dense, "allow_large_dense")


def _fit(model: CompiledModel, max_iterations: int, tolerance: float) -> Fit:
    problem, theta = model.problem, np.array([parameter.start for parameter in model.problem.parameters])
    with running(None):
        likelihood = likelihood_of(problem)
        mode = Newton(problem, likelihood, theta).converge(
            first_guess(problem, likelihood, theta), max_iterations, tolerance
        )
    fit = Fit(mode, FitRecord(list(model.table.columns), model.table.zones, np.zeros(theta.size, dtype=bool), 0, True))
    fit.input_rows = len(model.table)
    return fit
