"""This module builds the table that `Model.predict` returns."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.estimates import Estimates, Linearised, t_quantile, tails
from nestla.results.prediction.new_response import NewResponses
from nestla.results.prediction.predictors import Predictors, predict, unobserved

DEFAULT_LEVEL = 0.95
_BATCH_ROWS = 4096  # larger batches of new responses spend less time in Python, and leave the cache
_FARTHEST_SCORE = 5.0  # a higher limit follows a t on very few degrees of freedom further than the quadrature holds


class _Part(NamedTuple):
    """This is the prediction of one mixture component. If variances are wanted, functions of η are Jets."""

    predictors: Predictors
    eta: Value
    auxiliaries: list[Value]
    predictands: dict[str, Value]


def prediction_columns(
    fit: Fit, table: Table, interval: float | None, observation: bool = False, exceed: float | None = None
) -> dict[str, Floats]:
    """Return the columns of `Model.predict`, each of shape (n,)."""
    family, response = fit.family, fit.structure.response
    is_expectation = fit.record.conventions.mean_is_expectation and fit.structure.description.is_integrated
    with_variance = interval is not None or observation or exceed is not None or is_expectation
    parts = fit.map_mixture(lambda component: _part(component, table, with_variance))

    def estimates(functions: Iterable[Value]) -> Estimates:
        return Estimates.of(
            fit.weights, [part.predictors.linearised(f) for part, f in zip(parts, functions, strict=True)]
        )

    def averaged(values: Iterable[Value]) -> Floats:
        return np.tensordot(fit.weights, np.array(list(map(value_of, values))), 1)

    names = list(parts[0].predictands)
    linked = {name: estimates(part.predictands[name] for part in parts) for name in names if with_variance}
    if is_expectation:
        means = [_posterior_mean(family, linked[name]) for name in names]
    else:
        means = [family.response_mean(averaged(part.predictands[name] for part in parts)) for name in names]
    if len(names) > 1 and not is_expectation:  # The medians of several probabilities need not quite add up to 1.
        means = list(means / np.sum(means, axis=0))
    columns = {"eta": averaged(part.eta for part in parts)} | dict(zip(names, means, strict=True))
    if interval is not None:
        columns["effective_se"] = estimates(part.eta for part in parts).std_error
        for name, each in linked.items():
            columns[f"{name}_lower"], columns[f"{name}_upper"] = family.link_function.limits(*each.limits(interval))
    if observation:
        limits = dict(zip(("y_lower", "y_upper"), tails(interval or DEFAULT_LEVEL), strict=True))
        columns |= _of_new_responses(fit, table, parts, limits, exceed)
    elif exceed is not None:
        columns["p_exceed"] = _mean_exceeds(family, linked.get("mean"), exceed)
    for slot, *values in zip(family.auxiliaries, *(part.auxiliaries for part in parts), strict=True):
        has_formula = slot.keyword and (slot.scale or slot.link != "identity") and slot in response.predicted
        if has_formula and interval is not None and slot.link == "log":
            columns[f"log_{slot.name}_se"] = estimates(map(np.log, values)).std_error
        if has_formula or slot.trades_with_mean:
            columns[slot.name] = np.full(len(table), averaged(values))
    return columns


def quantile_columns(fit: Fit, table: Table, probabilities: dict[str, float]) -> dict[str, Floats]:
    """Return the quantile (n,) of a new response at each of the named probabilities."""
    parts = fit.map_mixture(lambda component: _part(component, table, with_variance=True))
    return _of_new_responses(fit, table, parts, probabilities, None)


def _part(fit: Fit, table: Table, with_variance: bool) -> _Part:
    predictors = predict(fit, table, with_variance, with_df=with_variance)
    eta, theta = (predictors.jets(), fit.theta_jets) if with_variance else (list(predictors.mean), list(fit.theta))
    auxiliaries = fit.structure.response.auxiliaries(eta, theta)
    return _Part(
        predictors, fit.family.index(eta[0], *auxiliaries), auxiliaries, fit.family.predictands(eta[0], *auxiliaries)
    )


def _posterior_mean(family: Family, linked: Estimates) -> Floats:
    weights, means, sds = linked.mixture
    return weights @ family.link_function.averaged_mean(means, sds)


def _of_new_responses(
    fit: Fit, table: Table, parts: list[_Part], probabilities: dict[str, float], exceed: float | None
) -> dict[str, Floats]:
    """Return the named quantiles of new responses, and any probability of exceeding a threshold.

    Their distribution takes θ as known. So its normal scores are read as Student's t, on the degrees of freedom of the
    predictor's variance and the noise's together. In a linear model that is exact.
    """
    if not fit.family.is_ordered:
        raise ModelValidationError(
            f"The levels of a {fit.family.key} response have no order, so a new one has no limits or quantiles. "
            "Use the probabilities from predict(), or simulate()."
        )
    rows, response = unobserved(fit, table), fit.structure.response
    each = [
        NewResponses.of(response, theta, rows, part.predictors) for theta, part in zip(fit.thetas, parts, strict=True)
    ]
    responses = replace(each[fit.weights.argmax()], parts=tuple(zip(fit.weights, each, strict=True)))
    value, variance, derivatives = parts[0].predictors.linearised(parts[0].eta)
    of_noise = fit.uncertainty.derivatives_of(lambda theta: replace(responses, theta=theta).noise_variance)
    total = Linearised(value, variance + responses.noise_variance, [*map(np.add, derivatives, of_noise)])
    names = [*probabilities] + ["p_exceed"] * (exceed is not None)
    if response.is_quadratic and np.isfinite(df := total.df).any():  # The quadrature could not reach a t's tails.
        found = Estimates.of(fit.weights, [total])
        quantiles = map(found.quantile, probabilities.values())
        return dict(zip(names, [*quantiles, found.above(np.array(exceed or 0.0))], strict=False))
    known = np.flatnonzero(np.isfinite(parts[0].predictors.mean.sum(axis=0) * rows.trials * rows.weight))
    values, df = np.full((len(names), len(table)), np.nan), total.df

    def fill(batch: Ints) -> None:
        some = responses.take(batch)
        for row, probability in zip(values, probabilities.values(), strict=False):
            farthest = max(_FARTHEST_SCORE, abs(ndtri(probability)))
            row[batch] = some.quantile(ndtr(t_quantile(df[batch], probability).clip(-farthest, farthest)))
        if exceed is not None:
            values[-1, batch] = stdtr(df[batch], ndtri(some.exceedance(exceed)))

    parallel_map(fill, [known[start : start + _BATCH_ROWS] for start in range(0, known.size, _BATCH_ROWS)])
    return dict(zip(names, values, strict=True))


def _mean_exceeds(family: Family, linked: Estimates | None, exceed: float) -> Floats:
    if linked is None:
        raise ModelValidationError(
            f"The {family.key} family predicts no mean for exceed= to compare."
            + " Add observation=True for the probability that a response exceeds it." * family.is_ordered
        )
    threshold = family.link_function.eta(np.array(exceed))
    if np.isnan(threshold):  # it is beyond the range of the link
        threshold = np.array(np.inf if exceed > 0 else -np.inf)
    return linked.above(threshold) if family.link_function.is_increasing else 1 - linked.above(threshold)
