"""This module computes weighted averages of predictions and their delta-method covariance, in one pass."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nestla.data.source import added
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.curves import CurveFamily, Survival
from nestla.families.links import LINKS, Link
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.prediction.curves import BaselineSlopes, Curves, uncertain_theta
from nestla.results.prediction.predictors import Predictors, predict


class _LogCumulativeHazard(Link):
    """This link maps a probability of surviving to the log cumulative hazard."""

    def eta(self, mean: Floats) -> Floats:
        return np.log(-np.log(np.minimum(mean, 1)))

    def log_mean(self, eta: Value) -> Value:
        return -np.exp(eta)


class Averages(NamedTuple):
    """These are averages at one θ. All averages of one predicted quantity are adjacent."""

    names: list[Hashable]  # of those things: "mean", a level's probability, or a time
    means: Floats
    covariance: Floats
    link: Link  # on whose scale they are nearest to normal
    are_posterior_means: bool  # and not values at the mode


class _Predicted(NamedTuple):
    values: Jet  # of the predictors, and then of any carried hyperparameters
    add_spline: Callable[[Floats, Floats], None] | None = None  # the part that the design lacks, if it reads one


class _Reading(NamedTuple):
    """This says what is predicted for each row. Only the mean of an integrated fit is averaged over its posterior."""

    of: Callable[[Fit, Table, Predictors], dict[Hashable, _Predicted]]
    link: Link
    is_averaged: bool


def averages(fit: Fit, table: Table, shares: Floats, times: Floats | None) -> list[Averages]:
    """Return the averages under each mixture component. `shares` has the shape (averages, n)."""
    if isinstance(fit.family, Survival) != (times is not None):
        raise ModelValidationError(
            "A survival model predicts curves, so give the times= at which to compare them."
            if times is None
            else "times= is only for survival models."
        )
    if isinstance(fit.family, CurveFamily):
        link = LINKS["identity"] if times is None else _LogCumulativeHazard()
        reading = _Reading(partial(_of_curves, times), link, is_averaged=False)
    else:
        reading = _Reading(_of_means, fit.family.link_function, fit.structure.description.is_integrated)
    return fit.map_mixture(lambda component: _averages(component, table, shares, reading))


def _averages(fit: Fit, table: Table, shares: Floats, reading: _Reading) -> Averages:
    structure, columns, is_averaged = fit.structure, fit.structure.columns, reading.is_averaged
    predictors, new_level_covariances = (
        predict(fit, table, is_averaged),
        structure.new_level_covariances(table, fit.theta),
    )
    if (lost := table.positions[np.isnan(predictors.mean).any(axis=0)]).size:
        raise DataContractError(f"Row {lost[0]} cannot be estimated, so neither can an average that holds it.")
    size, carried = len(predictors.mean), fit.correction.x.shape[1] if fit.correction else 0

    def sums(rows: Table) -> tuple[list[Hashable], list[Any]]:
        places, design = rows.positions, structure.project(rows, fit.theta)[0]
        own = Predictors(predictors.mean[:, places], {pair: form[places] for pair, form in predictors.forms.items()})
        found = reading.of(fit, rows, own)
        weights, matrices = shares[:, places], [design.matrix(k, columns.raw_size).T for k in range(size)]

        def of_one(values: Jet, add_spline: Callable[[Floats, Floats], None] | None) -> list[Floats]:
            slopes = [(weights * values[k]).T for k in range(size + carried)]
            raw = np.asarray(sum(map(lambda matrix, slope: matrix @ slope, matrices, slopes)))
            if add_spline:
                add_spline(slopes[1], raw)
            in_theta = np.reshape([slope.sum(axis=0) for slope in slopes[size:]], (carried, len(weights)))
            return [
                weights @ values.value,
                raw,
                in_theta,
                *(new.loadings[places].T @ slopes[k] for k, new in new_level_covariances),
            ]

        return list(found), [
            np.hstack(parts) for parts in zip(*(of_one(*each) for each in found.values()), strict=True)
        ]

    names, parts = zip(*parallel_map(sums, replace(table, positions=np.arange(len(table))).chunks()), strict=True)
    means, raw, in_theta, *in_new_levels = reduce(added, parts)
    gradients = columns.at(fit.x).from_raw(raw)
    loadings = [new.root.T @ each for (_, new), each in zip(new_level_covariances, in_new_levels, strict=True)]
    loadings += [fit.correction.x.T @ gradients + in_theta] if fit.correction else []
    covariance = gradients.T @ fit.mode.factor.solve(gradients) + sum(each.T @ each for each in loadings)
    return Averages(names[0], means, covariance, reading.link, is_averaged)


def _of_means(fit: Fit, rows: Table, predictors: Predictors) -> dict[Hashable, _Predicted]:
    eta, link = predictors.jets(), fit.family.link_function
    linked = fit.family.predictands(eta[0], *fit.structure.response.auxiliaries(eta, fit.theta))
    return {
        name: _Predicted(link.averaged_mean(each, predictors.standard_error(each) if predictors.forms else None))
        for name, each in linked.items()
    }


def _of_curves(times: Floats | None, fit: Fit, rows: Table, predictors: Predictors) -> dict[Hashable, _Predicted]:
    """Return survival at each time, or the median response if there are no times."""
    (size, count), baseline = predictors.mean.shape, BaselineSlopes.of(fit, rows, fit.x)
    curves = Curves(fit.structure.response, predictors.mean, fit.theta, baseline and baseline.slopes(slice(None)))
    theta = uncertain_theta(fit, size)

    def at(function: Any, u: Floats) -> Value:
        eta = [Jet.variable(np.broadcast_to(row, count), k, 1) for k, row in enumerate(curves.predictors(u))]
        return function(u, eta[0], *curves.response.auxiliaries(eta, theta))

    def read_at(u: Floats, values: Jet) -> _Predicted:
        return _Predicted(values, baseline and partial(_add_spline, curves, fit, baseline, u))

    if times is None:
        median = curves.quantile(np.full(count, 0.5))
        score, rate = at(curves.family.standardised, median), curves.predictors(median, with_rate=True)[2]
        return {"median": read_at(median, (score - score.value) / (score[1] * -rate) + median)}
    clocks = {float(time): curves.clock(np.array([time])) for time in times}
    return {time: read_at(u, np.exp(at(curves.family.log_survival, u) * (time > 0))) for time, u in clocks.items()}


def _add_spline(curves: Curves, fit: Fit, baseline: BaselineSlopes, clock: Floats, slopes: Floats, raw: Floats) -> None:
    """Add the spline's part of a gradient to `raw`. A prediction's design lacks it, since the rows have no response."""
    spline = curves.family.spline
    assert spline is not None
    functions = np.broadcast_to(spline.functions(clock, 1), (len(slopes), spline.size))
    strata = np.zeros(len(slopes), dtype=np.int64) if baseline.strata is None else baseline.strata
    start = fit.structure.columns.raw_starts[[p.block for p in fit.structure.blocks].index(baseline.placed.block)]
    for level in np.unique(strata):
        first, own = start + level * functions.shape[1], strata == level
        raw[first : first + functions.shape[1]] += functions[own].T @ slopes[own]
