"""This module finds a fit's maximised likelihood, from its rows or from what was saved with it."""

from contextlib import suppress
from typing import cast

from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.ml import Maximum, maximum
from nestla.errors import DataContractError, InferenceError, UnsupportedEngineError
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running
from nestla.results.prediction.given_rows import GivenRows


def maximum_of(fit: Fit, rows: GivenRows | None = None) -> Maximum:
    """Return the maximised likelihood, which is found once and then kept on the fit."""
    if (whole := fit.as_whole()) is not fit:
        return maximum_of(whole)
    fit.family.require_likelihood("An information criterion or a likelihood ratio")
    if fit.maximum is None:
        if not (rows or isinstance(fit.problem, Problem) or fit.structure.response.is_least_squares):
            raise DataContractError(
                "This fit holds neither its rows nor its maximised likelihood. Fit it with method='ml', or pass it to "
                "nestla.compare() or nestla.anova() with data=."
            )
        with running(fit.threads):
            problem = rows.problem(fit) if rows and not fit.structure.response.is_least_squares else fit.problem
            near = fit.mixture_component(int(fit.weights.argmax())).mode
            fit.maximum = maximum(cast(Problem, problem), near)
    return fit.maximum


def keep_maximum(fit: Fit) -> None:
    """Find the maximised likelihood before a fit is saved, if it has one and that would later need the rows."""
    if isinstance(fit.problem, Problem) and (fit.joint or not fit.structure.response.is_least_squares):
        with suppress(InferenceError, UnsupportedEngineError):
            maximum_of(fit)
