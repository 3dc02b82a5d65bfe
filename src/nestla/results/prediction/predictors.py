"""This module computes the posterior means and covariances of the linear predictors, for any rows."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import listing, plural, warn
from nestla.families.base import Family, Observations
from nestla.formula.expressions import can_evaluate, evaluate, names_in
from nestla.model.response import Response
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.estimates import Linearised

# Rows are encoded this many at a time, so that memory does not grow with the table.
_BATCH_ROWS = 2**19


Forms = dict[tuple[int, int], Floats]


class Predictors(NamedTuple):
    """These are the moments of K predictors in n rows. Rows that cannot be predicted hold NaN.

    `forms` holds the variance of each variable, and twice the covariance of each pair. The variables are the
    predictors, numbered from 0, and any uncertain auxiliary parameters, numbered as in `Fit.theta_jets`.
    """

    mean: Floats  # (K, n)
    forms: Forms
    form_derivatives: Sequence[Forms] = ()  # the layers that `Covariance` describes

    def jets(self) -> list[Jet]:
        return [Jet.variable(row, k, 1) for k, row in enumerate(self.mean)]

    def linearised(self, function: Jet) -> Linearised:
        """Return the estimand that a function of the `jets` and of θ's is in each row, by the delta method."""

        def variance(forms: Forms) -> Floats:
            involved = [(k, m) for k, m in forms if {(k,), (m,)} <= function.partials.keys()]
            return sum(
                (forms[k, m] * function[k] * function[m] for k, m in involved), np.zeros(np.shape(function.value))
            )

        return Linearised(function.value, variance(self.forms), list(map(variance, self.form_derivatives)))

    def standard_error(self, function: Jet) -> Floats:
        """Return the delta-method standard error, of shape (n,), of a function of the `jets`."""
        return np.sqrt(np.maximum(self._replace(form_derivatives=()).linearised(function).variance, 0))

    def as_read_by(self, response: Response, theta: Floats) -> tuple[Response, "Predictors"]:
        """Return a response and its predictors. An indexed family gives way to its base, with a normal index."""
        if not response.is_indexed:
            return response, self
        eta = self.jets()
        index = response.family.index(eta[0], *response.auxiliaries(eta, theta))
        return response.plain, Predictors(index.value[None], {(0, 0): self.standard_error(index) ** 2})


class RowCovariance:
    """This holds the entries of a fit's covariance that the rows of a design need, and any derivatives of those."""

    def __init__(self, fit: Fit, design: Design, with_df: bool) -> None:
        self._design, self._uncertainty, self._with_df = design, fit.uncertainty, with_df
        derivatives = fit.uncertainty.entry_derivatives(design.pattern) if with_df else ()
        matrices = [fit.uncertainty.entries(design.pattern), *derivatives]
        self._spreads = list(map(design.at(fit.x).spread, matrices))
        self._nonzero = [(layer, spread) for layer, spread in enumerate(self._spreads) if spread.any()]

    def forms(self, rows: Rows, new_level_variances: Floats, variances_at: Callable[[Floats], Floats]) -> Floats:
        """Return the rows' forms and then their derivatives, with the shape (1 + r, pairs of predictors, n).

        `new_level_variances` (K, n) are those of new levels and times, and `variances_at` gives them at any θ.
        """
        forms = np.zeros((len(self._spreads), len(self._design.predictor_pairs), len(rows)))
        for layer, spread in self._nonzero:
            forms[layer] = self._design.quadratic_forms(rows, spread)
        variances = [index for index, (k, m) in enumerate(self._design.predictor_pairs) if k == m]
        forms[0, variances] = np.maximum(forms[0, variances], 0) + new_level_variances
        if self._with_df and new_level_variances.any():
            forms[1:, variances] += self._uncertainty.derivatives_of(variances_at)
        return forms


def predict(
    fit: Fit, table: Table, with_variance: bool = True, is_observed: bool = False, with_df: bool = False
) -> Predictors:
    """Return the predictors of a table's rows. With `is_observed`, include those that depend on the response."""
    complete, places = complete_rows(fit, table)
    found = predict_complete(fit, table.take(places) if is_observed else complete, with_variance, with_df)
    if fit.problem.aliasing.probe is not None:
        warn_unestimable(fit, complete.positions[np.isnan(found.mean).any(axis=0)])
    _warn_if_impossible(fit.family, found.mean[0], complete.positions)
    if places.size == len(table):
        return found

    def spread_out(values: Floats) -> Floats:
        whole = np.full((*values.shape[:-1], len(table)), np.nan)
        whole[..., places] = values
        return whole

    forms, *derivatives = (
        {pair: spread_out(form) for pair, form in each.items()} for each in (found.forms, *found.form_derivatives)
    )
    return Predictors(spread_out(found.mean), forms, derivatives)


def predict_complete(fit: Fit, table: Table, with_variance: bool, with_df: bool = False) -> Predictors:
    """Return the predictors of rows that have no missing value, and warn of nothing."""
    count, uncertainty = fit.structure.response.predictors, fit.uncertainty
    pairs = list(combinations_with_replacement(range(count), 2)) if with_variance else []
    auxiliaries = uncertainty.auxiliaries if with_variance else []
    mixed, layers = [(~j, k) for j in auxiliaries for k in range(count)], 1 + with_df * uncertainty.layer_count
    result = np.empty((count + len(mixed) + layers * len(pairs), len(table)))
    for start in range(0, len(table), _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        result[:, batch] = _predict_batch(fit, table.take(batch), with_variance, with_df)
    mean, with_theta, *layered = np.split(result, count + np.append(0, len(mixed) + len(pairs) * np.arange(layers)))
    forms, *derivatives = (dict(zip(pairs, layer, strict=True)) for layer in layered)
    forms |= dict(zip(mixed, with_theta, strict=True))
    for i, j in combinations_with_replacement(auxiliaries, 2):
        forms[~j, ~i] = np.broadcast_to(uncertainty.with_theta[fit.x.size + i, j] * (1 + (j > i)), len(table))
    return Predictors(mean, forms, derivatives)


def _warn_if_impossible(family: Family, eta: Floats, positions: Ints) -> None:
    if family.link != family.links[0] and family.link in ("identity", "log"):
        mean, (low, high) = family.response_mean(eta), family.means
        if (outside := positions[(mean < low) | (mean > high)]).size:
            warn(
                f"The {family.link} link gives {plural(outside.size, 'row')} a mean that no {family.key} response can "
                f"have (first: row {outside[0]}). The {family.links[0]} link never does."
            )


def _predict_batch(fit: Fit, table: Table, with_variance: bool, with_df: bool) -> Floats:
    """Return a row for each predictor's mean, for each of its forms with θ, and for each of `RowCovariance.forms`."""
    structure, tables = fit.structure, table.chunks()
    theta = fit.uncertainty.widening.theta if with_variance else fit.theta
    encoded = parallel_map(lambda chunk: structure.project(chunk, theta), tables)
    design = Design(structure.columns, structure.response.predictors, [rows for rows, _ in encoded])
    raw, covariance = structure.columns.to_raw(fit.x), RowCovariance(fit, design, with_df) if with_variance else None
    with_theta = [
        structure.columns.at(fit.x).to_raw(2 * fit.uncertainty.with_theta[: fit.x.size, j])
        for j in (fit.uncertainty.auxiliaries if covariance else ())
    ]

    def moments(index: int) -> Floats:
        (rows, new_level_variances), own = encoded[index], tables[index]
        mean, is_unestimable = design.multiply(rows, raw, offsets(structure.description, own)), unestimable(fit, rows)
        mean[is_unestimable] = np.nan
        if covariance is None:
            return mean
        forms = covariance.forms(rows, new_level_variances, lambda theta: structure.project(own, theta)[1])
        for k, lost in enumerate(is_unestimable):
            forms[0, design.predictor_pairs.index((k, k)), lost] = np.nan
        return np.vstack([mean, *(design.multiply(rows, each) for each in with_theta), *forms])

    return np.concatenate(parallel_map(moments, range(len(tables))), axis=1)


def changes(fit: Fit, table: Table, directions: Floats) -> Floats:
    """Return the predictors' derivatives, of shape (r, K, n), along directions in x of shape (p, r)."""
    structure, complete, places = fit.structure, *complete_rows(fit, table, is_quiet=True)
    raw, rows = structure.columns.at(fit.x).to_raw(directions), structure.project(complete, fit.theta)[0]
    derivatives = np.full((directions.shape[1], structure.response.predictors, len(table)), np.nan)
    for k in range(structure.response.predictors):
        derivatives[:, k, places] = (rows.matrix(k, len(raw)) @ raw).T
    return derivatives


def design_matrix(fit: Fit, table: Table) -> Floats:
    """Return the main predictor's dense design matrix, of shape (n, labels)."""
    structure, (complete, places) = fit.structure, complete_rows(fit, table)
    labels = sum(placed.block.label_count for placed in structure.blocks)
    require_memory(4 * len(table) * labels, f"A design matrix of {len(table):,} rows and {labels:,} columns")
    raw = structure.project(complete, fit.theta)[0].matrix(0, structure.columns.raw_size)
    own, design = structure.columns.linear.from_raw(raw.T.toarray()).T, np.full((len(table), labels), np.nan)
    design[places] = np.hstack([placed.block.label_design(own[:, placed.coefficients]) for placed in structure.blocks])
    return design


def complete_rows(fit: Fit, table: Table, is_quiet: bool = False) -> tuple[Table, Ints]:
    """Return the covariates of the rows that have no missing value, and the positions of those rows."""
    names = fit.covariate_names
    is_complete = ~table.missing(names)
    complete = Table({name: table[name] for name in names}, table.positions).take(is_complete)
    complete.require_finite()
    if not is_quiet:
        fit.structure.warn_about(complete)
    return complete, np.flatnonzero(is_complete)


def warn_of_new_groups(fit: Fit, table: Table) -> None:
    """Say how many of the rows that a user predicts have new levels, since a code that is misspelt looks like one."""
    complete = table.take(~table.missing(fit.covariate_names))
    if new := fit.structure.new_groups(complete):
        positions = complete.positions[np.any(list(new.values()), axis=0)]
        warn(
            f"New levels of {listing(new)}, which the fit never saw, are in {positions.size:,} of "
            f"{plural(len(table), 'row')} (first: row {positions[0]}). Each is predicted with an effect of mean 0."
        )


def unestimable(fit: Fit, rows: Rows) -> Mask:
    """Mark, in shape (K, n), the rows that break a linear relation which held among the training columns."""
    probe, predictors = fit.problem.aliasing.probe, fit.structure.response.predictors
    # With a term left out, what remains is by definition what the reported coefficients give.
    if probe is None or fit.structure.lacks_fixed_effects:
        return np.zeros((predictors, len(rows)), dtype=bool)
    raw = fit.structure.columns.at(np.zeros(probe.size)).to_raw(probe)
    designs = (rows.matrix(k, raw.size) for k in range(predictors))
    return np.array([np.abs(design @ raw) > 1e-4 + 1e-8 * (abs(design) @ np.abs(raw)) for design in designs])


def warn_unestimable(fit: Fit, positions: Ints) -> None:
    if positions.size:
        warn(
            f"{plural(positions.size, 'row')} cannot be estimated and will be NaN (first: row {positions[0]}). In the "
            f"training data {listing(fit.aliased_names())} followed from the other columns, and here it does not."
        )


def read_with_trials(fit: Fit, data: Any, others: Iterable[str] = ()) -> Table:
    """Read the columns that a new response depends on. Precision weights are optional, and default to 1."""
    weights = fit.structure.description.weights
    optional = names_in(weights) if weights and fit.family.weights_divide_dispersion else []
    needed = [*fit.covariate_names, *names_in(*fit.family.inputs), *others]
    return fit.read(data, needed + optional, set(optional) - set(needed))


def unobserved(fit: Fit, table: Table) -> Observations:
    """Return the trials and weights of rows whose responses are not yet observed. Missing ones are NaN."""
    family, weights = fit.family, fit.structure.description.weights
    trials, counted = np.full(len(table), np.nan), ~table.missing(names_in(*family.inputs))
    trials[counted] = family.read_trials(table.take(counted))
    given = family.with_inputs(Observations(np.zeros(0)), table.take(counted))
    weight, visit = np.full((2, len(table)), np.nan)
    weight[counted], visit[counted] = given.weight, given.visit
    rows = Observations(np.full(len(table), np.nan), trials, weight, visit=visit)
    if not (weights and family.weights_divide_dispersion and can_evaluate(weights, table)):
        return rows
    column = evaluate(weights, table)
    return rows._replace(weight=np.where(~column.missing & (column.numbers() > 0), column.numbers(), np.nan))
