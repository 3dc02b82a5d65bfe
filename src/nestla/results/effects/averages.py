"""This module computes weighted averages of predictions and their delta-method covariance, in one pass."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial, reduce
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from nestla.data.source import added
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.curves import CurveFamily, Survival
from nestla.families.links import LINKS, Link
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.jet import Jet, Partials
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.effects.spread import RowSpread, new_level_covariance
from nestla.results.estimates import JointEstimates, Linearised
from nestla.results.prediction.curves import Curves, baseline_of
from nestla.results.prediction.predictors import Predictors, predict, predict_complete
from nestla.results.prediction.readings import Readings, read_times
from nestla.results.prediction.steps import repeated_variances


class Averages(NamedTuple):
    """These are averages at one θ. All averages of one predicted quantity are adjacent."""

    names: list[Hashable]  # of those things: "mean", a level's probability, or a time
    means: Floats
    covariance: Floats
    covariance_derivatives: Floats  # (·, q, q), the layers that `Covariance` describes
    link: Link  # on whose scale they are nearest to normal
    are_posterior_means: bool  # and not posterior medians

    def take(self, some: slice) -> "Averages":
        covariance, derivatives = self.covariance[some, some], self.covariance_derivatives[:, some, some]
        return self._replace(means=self.means[some], covariance=covariance, covariance_derivatives=derivatives)

    def linearised(self, weights: Floats) -> Linearised:
        """Return the linear combinations of the q averages that have these weights, of shape (combinations, q)."""
        return JointEstimates(self.means, self.covariance, self.covariance_derivatives).linearised(weights)


class _Predicted(NamedTuple):
    values: Jet  # a function of the predictors and of `Fit.theta_jets`
    curves: Curves | None = None  # whose baseline it may read, which the design lacks


class _Reading(NamedTuple):
    """This says what is predicted for each row, and whether it is averaged over its posterior or random effects."""

    of: Callable[[Fit, Table, Predictors], dict[Hashable, _Predicted]]
    link: Link
    is_averaged: bool
    allows_for_spread: bool
    spreads_all_terms: bool
    rows_at_once: int


def row_weights(table: Table, counted: list[str], label: str) -> Floats:
    """Return each row's weight (n,), from the `counted` column if the table has it."""
    table.require_finite()
    weights: Floats = np.ones(len(table))
    for column in (table[name] for name in counted if name in table.columns):
        table.require((weights := column.numbers()) >= 0, column, "Weights cannot be negative")
    if not weights.sum():
        raise DataContractError(f"{label} has no complete rows with any weight to average over.")
    return weights


def require_estimable(table: Table, is_estimable: Mask) -> None:
    if (lost := table.positions[~is_estimable]).size:
        raise DataContractError(f"Row {lost[0]} cannot be estimated, so neither can an average that holds it.")


def checked_readings(fit: Fit, times: Any, restricted_mean: Any = None) -> Readings | None:
    """Return what is read from a survival model's curves, given either argument. Any other model takes neither."""
    given = {name: own for name, own in (("times", times), ("restricted_mean", restricted_mean)) if own is not None}
    if not isinstance(fit.family, Survival):
        for name in given:
            raise ModelValidationError(f"{name}= is only for survival models.")
        return None
    if len(given) != 1:
        raise ModelValidationError(
            "A survival model predicts curves, so give either the times= at which to read them, or as "
            "restricted_mean= the time up to which to average the time lived."
        )
    [(name, own)] = given.items()
    if not (own := read_times(own, name)).size:
        raise ModelValidationError(f"{name} must have at least one time.")
    return Readings.survival(own) if name == "times" else Readings.restricted_means(own)


def link_of_averages(fit: Fit, readings: Readings | None) -> Link:
    """Return the link on whose scale a model's averages are nearest to normal."""
    if isinstance(fit.family, CurveFamily):
        return readings.link if readings else LINKS["identity"]
    return fit.family.link_function


def averages(
    fit: Fit,
    table: Table,
    shares: Floats,
    readings: Readings | None,
    integrated_out: Collection[str] = (),
    spreads_all_terms: bool = False,
) -> list[Averages]:
    """Return the averages under each mixture component.

    `shares` has the shape (averages, n), and each row is in one average. The random terms that are `integrated_out`
    are averaged over their populations, and the others over their posteriors. With `spreads_all_terms`, so are the
    other terms of the main predictor.
    """
    conventions, link, is_curve = (
        fit.record.conventions,
        link_of_averages(fit, readings),
        isinstance(fit.family, CurveFamily),
    )
    is_averaged = not is_curve and fit.structure.description.is_integrated and conventions.mean_is_expectation
    allows_for_spread = (link is not LINKS["identity"] or bool(readings)) and not conventions.holds_random_effects
    of: Callable[[Fit, Table, Predictors], dict[Hashable, _Predicted]] = (
        partial(_of_curves, readings) if is_curve else _of_means
    )
    reading = _Reading(
        of, link, is_averaged, allows_for_spread, spreads_all_terms, readings.rows_at_once if readings else len(table)
    )
    return fit.map_mixture(lambda component: _averages(component, table, shares, reading, integrated_out))


def expectations(table: Table, shares: Floats, fit: Fit) -> Floats:
    """Return the posterior expectations of the averages under one mixture component, in the order of `Averages`."""
    predictors = predict_complete(fit, table, with_variance=fit.family.link != "identity")
    return np.concatenate([shares @ own.values.value for own in _of_means(fit, table, predictors).values()])


def _averages(whole: Fit, table: Table, shares: Floats, reading: _Reading, integrated_out: Collection[str]) -> Averages:
    fit = whole.without({*whole.structure.description.excluded, *integrated_out})
    structure, columns, uncertainty = fit.structure, fit.structure.columns, fit.uncertainty
    predictors = predict(fit, table, reading.is_averaged)
    require_estimable(table, ~np.any(np.isnan(predictors.mean), axis=0))
    spread = RowSpread.none(fit, table)
    if reading.allows_for_spread:
        spread = RowSpread.of(fit, table, shares, integrated_out, reading.spreads_all_terms)
    in_x = columns.at(fit.x).from_raw
    size, has_new_levels = len(predictors.mean), bool(structure.new_level_covariances(table, fit.theta))

    def sums(rows: Table) -> tuple[list[Hashable], list[Floats], Floats]:
        places, design = rows.positions, structure.project(rows, fit.theta)[0]
        forms = {pair: form[places] for pair, form in predictors.forms.items()}
        weights, matrices = shares[:, places], [design.matrix(k, columns.raw_size).T for k in range(size)]
        found: dict[Hashable, _Predicted] = {}
        for shifts, weight, in_theta in spread.nodes(places):
            for name, own in reading.of(fit, rows, Predictors(predictors.mean[:, places] + shifts, forms)).items():
                # The spread itself depends on θ.
                direct: Partials = {
                    (~j,): sum(own.values[k] * each for k, each in enumerate(own_j)) for j, own_j in in_theta
                }
                values = (own.values + Jet(0.0, direct, 1)) * weight
                found[name] = own._replace(values=values + found[name].values if name in found else values)

        def of_one(values: Jet, curves: Curves | None) -> list[Floats]:
            in_eta = np.array([(weights * values[k]).T for k in range(size)])
            raw = np.asarray(sum(map(lambda matrix, own: matrix @ own, matrices, in_eta)))
            errors: Floats = np.zeros((0, len(weights)))
            gradients = in_x(raw)
            if curves and curves.baseline:
                through, errors = curves.baseline.summed(curves.derivatives(values), weights)
                gradients += through
            in_theta = np.reshape(
                [(weights * values[~j]).sum(axis=1) for j in range(fit.theta.size)], (-1, len(weights))
            )
            return [
                weights @ values.value,
                gradients,
                errors,
                in_theta,
                in_eta if has_new_levels else in_eta[:, :0].copy(),
            ]

        *totals, in_eta = (np.concatenate(each, -1) for each in zip(*starmap(of_one, found.values()), strict=True))
        return list(found), totals, in_eta

    numbered = replace(table, positions=np.arange(len(table)))
    step = reading.rows_at_once
    chunks = [own.take(slice(start, start + step)) for own in numbered.chunks() for start in range(0, len(own), step)]
    names, parts, by_chunk = zip(*parallel_map(sums, chunks), strict=True)
    (means, gradients, errors, in_theta), in_eta = reduce(added, parts), np.concatenate(by_chunk, axis=1)
    covariance, derivatives = uncertainty.among(gradients, in_theta), uncertainty.derivatives_among(gradients)
    if errors.size:  # of a Cox model's baseline
        covariance += errors.T @ errors - (gradients.T * repeated_variances(fit)) @ gradients
    if has_new_levels:
        of_new_levels = partial(new_level_covariance, fit, table, in_eta)
        covariance += of_new_levels(uncertainty.widening.theta)
        derivatives += uncertainty.derivatives_of(of_new_levels)
    return Averages(names[0], means, covariance, derivatives, reading.link, reading.is_averaged)


def _of_means(fit: Fit, rows: Table, predictors: Predictors) -> dict[Hashable, _Predicted]:
    eta, link = predictors.jets(), fit.family.link_function
    linked = fit.family.predictands(eta[0], *fit.structure.response.auxiliaries(eta, fit.theta))
    return {
        name: _Predicted(link.averaged_mean(each, predictors.standard_error(each) if predictors.forms else None))
        for name, each in linked.items()
    }


def _of_curves(readings: Readings | None, fit: Fit, rows: Table, predictors: Predictors) -> dict[Hashable, _Predicted]:
    """Return the reading at each time, or the median response if there are no times."""
    plain = Curves(fit.structure.response, predictors.mean, fit.theta, baseline_of(fit, rows, fit.x))
    if readings is None:
        curves, median = plain.differentiated(fit.theta_jets), plain.quantile(np.array([0.5]))
        score, rate = curves.at(curves.family.standardised, median), plain.predictors(median, with_rate=True)[2]
        return {"median": _Predicted((score - score.value) / (score[len(plain.eta)] * -rate) + median, curves)}
    tapes = {float(time): plain.differentiated(fit.theta_jets) for time in readings.times}
    return {time: _Predicted(readings.of(curves, time), curves) for time, curves in tapes.items()}
