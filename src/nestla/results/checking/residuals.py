"""This module computes response, deviance, Pearson and quantile residuals for any family."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from nestla.arguments import resolve_seed
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.inla.conditional import Conditionals
from nestla.engines.laplace.newton import gaussian_mode
from nestla.engines.laplace.objective import Objective
from nestla.errors import ModelValidationError, listing
from nestla.families.base import Observations
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.checking.cavity import Site
from nestla.results.checking.outcomes import modelled_outcomes
from nestla.results.checking.partial import Cohort
from nestla.results.correlated.rows import correlation_of
from nestla.results.correlated.whitened import Whitened
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.prediction.new_response import NewResponses
from nestla.results.prediction.predictors import Predictors, predict

_SITE_NODES = 5  # More nodes average a site's derivatives more exactly, at one pass over the rows each.
_BATCH_ROWS = 8192  # Larger batches make fewer calls, but take more memory.
_NEGLIGIBLE_EDF = 0.002  # With less edf for each row the mode serves as the mean. A higher value is faster but biased.
_SMALLEST_TAIL = 1e-16  # Below this, 1 - P is lost to rounding.


class Residuals:
    """The residuals of independent rows. A training row's quantile residual sets it against its cavity's prediction."""

    cavity_label = "Linear predictor, without the row"

    def __init__(self, fit: Fit, table: Table, fitted: GivenRows | None) -> None:
        """Read the rows. `fitted` holds all the training rows if `table` is taken from them, or else is None."""
        self._fit, self._response, self._fitted = fit, fit.structure.response, fitted
        self.rows = Observations(
            *(np.broadcast_to(column, len(table)) for column in observe(fit.structure.description, table))
        )
        self._table = table

    def of_kind(self, kind: str, rng: np.random.Generator) -> Floats:
        """Return the residuals (n,) of the named kind."""
        return self.quantile_residuals(rng).scores if kind == "quantile" else self._at_estimates(kind)

    def _at_estimates(self, kind: str) -> Floats:
        fit, family, rows = self._fit, self._fit.family, self.rows
        eta = predict(fit, self._table, with_variance=False, is_observed=True).mean
        auxiliaries = self._response.auxiliaries(eta, fit.theta)
        if kind in (own := family.own_residuals(rows, eta[0], *auxiliaries)):
            return own[kind]
        mean = family.expectation(eta[0], *auxiliaries) * rows.trials
        gap = (rows.y if family.scores is None else family.scores[rows.y.astype(np.int64)]) - mean
        if kind == "response":
            return gap
        if kind == "deviance":
            return np.sign(gap) * np.sqrt(np.maximum(family.deviance(rows, eta[0], *auxiliaries), 0) * rows.frequency)
        # If the score is linear in the response, the variance is (dμ/dη)² over the information.
        plain, index = (
            self._response.plain if family.plain is not family else self._response,
            family.index(eta[0], *auxiliaries),
        )
        eta = np.vstack([index, eta[1 : plain.predictors]])
        score = plain.log_density(rows, eta, fit.theta, 1)[0]
        information = -plain.log_density(rows._replace(y=mean), eta, fit.theta, 2)[0, 0]
        dmean_deta = family.link_function.mean(Jet.variable(index, 0, 1))[0] * rows.trials
        pearson, standardised = gap * np.sqrt(information) / dmean_deta, score / np.sqrt(information)
        if family.scores is not None or np.mean(np.abs(pearson - standardised) > 1e-4 * (1 + np.abs(pearson))) > 0.01:
            raise ModelValidationError(f"The {family.key} family has no Pearson residuals. Use the quantile ones.")
        return np.where(gap == 0, 0, pearson)

    def quantile_residuals(self, rng: np.random.Generator) -> "QuantileResiduals":
        """Return the quantile residuals, which are NaN in rows that the other rows cannot predict."""
        (fit, is_at_mean), rows = self._centred(), self.rows
        if np.any(rows.background):
            rows = rows._replace(event=modelled_outcomes(fit, self._table).event, background=np.zeros(rows.y.size))
        own = predict(fit, self._table, is_observed=True)
        places = np.flatnonzero(np.isfinite(own.mean.sum(axis=0)))
        values, shares = np.full((4, rows.y.size), np.nan), rng.random(rows.y.size)

        def fill(batch: Ints) -> None:
            some = Observations(*(np.asarray(column)[batch] for column in rows))
            predictors = Predictors(own.mean[:, batch], {pair: form[batch] for pair, form in own.forms.items()})
            is_known = np.ones(batch.size, dtype=bool)
            if self._fitted:
                cavity = self._site(some, predictors, is_at_mean).cavity()
                predictors, is_known = cavity.predictors, cavity.is_informed(fit.structure.main_unit)
            responses = NewResponses.of(self._response, fit.theta, some, predictors)
            low, high = responses.bracket()
            uniform = (low + shares[batch] * (high - low)).clip(_SMALLEST_TAIL, 1 - _SMALLEST_TAIL)
            expected = fit.family.index(predictors.mean[0], *self._response.auxiliaries(predictors.mean, fit.theta))
            lowest = responses.cdf(0 * some.y) if fit.family.support.is_discrete else 0 * some.y
            values[:, batch] = np.where(is_known, [ndtri(uniform), expected, responses.main.sd, lowest], np.nan)

        parallel_map(fill, [places[start : start + _BATCH_ROWS] for start in range(0, places.size, _BATCH_ROWS)])
        auxiliaries = self._response.auxiliaries(own.mean, fit.theta)
        return QuantileResiduals(fit.family.index(own.mean[0], *auxiliaries), *values)

    def _centred(self) -> tuple[Fit, bool]:
        """Return the fit conditional on its estimate of θ, and whether it is centred on the posterior mean.

        With few rows for each effect the mode is far from the mean, and would bias all residuals in one direction.
        """
        fit, record = self._fit, self._fit.record.given_theta()
        is_skewed = not (fit.record.separation or self._response.is_quadratic)
        if fit.structure.description.is_integrated or not (is_skewed and self._fitted):
            return Fit(fit.mode, record, fit.threads), is_skewed and fit.structure.description.is_integrated
        if not fit.record.is_joint_mode:
            return Fit(fit.mode, record, fit.threads), bool(fit.structure.in_role("random"))
        if fit.joint or fit.edf.sum() < _NEGLIGIBLE_EDF * fit.problem.totals.frequency:
            return Fit(fit.mode, record, fit.threads), False
        problem = self._fitted.problem(fit)
        center = Conditionals(Objective(problem), replace(fit.mode, problem=problem), can_propagate=False).center
        return Fit(gaussian_mode(problem, center.quadratic, fit.theta), record, fit.threads), True

    def _site(self, rows: Observations, predictors: Predictors, is_at_mean: bool) -> Site:
        """Return the rows' sites, from the derivatives at the mode or from their averages around the mean."""
        eta, forms = predictors.mean, predictors.forms
        fit, step = self._fit, np.zeros_like(eta)
        step[0] = np.sqrt(forms[0, 0])
        nodes = zip(*normal_nodes(_SITE_NODES if is_at_mean else 1), strict=True)
        response = self._response.near(eta, fit.theta)
        local = sum(response.log_density(rows, eta + z * step, fit.theta, 2) * np.exp(log) for z, log in nodes)
        local = local * (rows.frequency / rows.copies)
        return Site.of(eta, list(forms.values()), [local[k] for k in range(len(eta))], [-local[p] for p in forms])


class _OfCorrelatedRows(Residuals):
    def _at_estimates(self, kind: str) -> Floats:
        return Whitened(self._fit, self._table).residuals if kind == "pearson" else super()._at_estimates(kind)

    def quantile_residuals(self, rng: np.random.Generator) -> "QuantileResiduals":
        given_theta = Fit(self._fit.mode, self._fit.record.given_theta(), self._fit.threads)
        return QuantileResiduals(*Whitened(given_theta, self._table).studentised(bool(self._fitted)))


class _OfRiskSets(Residuals):
    cavity_label = "Linear predictor"

    def _at_estimates(self, kind: str) -> Floats:
        return Cohort(self._fit, self._table).residuals()[kind]

    def quantile_residuals(self, rng: np.random.Generator) -> "QuantileResiduals":
        return QuantileResiduals(*Cohort(self._fit, self._table).quantile_residuals(rng))


def residuals_of(fit: Fit, table: Table, fitted: GivenRows | None) -> Residuals:
    """Return the residuals that suit the way in which a fit's rows depend on each other."""
    kind = _OfCorrelatedRows if correlation_of(fit) else _OfRiskSets if fit.family.is_partial else Residuals
    return kind(fit, table, fitted)


class QuantileResiduals(NamedTuple):
    """The randomised quantile residuals of Dunn and Smyth (1996), with the predictions behind them. Each is (n,)."""

    fitted: Floats  # the main predictor
    scores: Floats  # the residuals
    cavity_mean: Floats  # of the main predictor
    cavity_sd: Floats
    chance_of_zero: Floats


def residuals(fit: Fit, given: GivenRows, kind: str, seed: int | None) -> pd.Series:
    """Return the residuals with the index of the given rows, and NaN where a row is incomplete."""
    if str(kind) not in (kinds := fit.family.residual_kinds):
        raise ModelValidationError(f"A {fit.family.label} model has no {kind!r} residuals. It has {listing(kinds)}.")
    values, rng = np.full(len(given.index), np.nan), residual_stream(seed)
    fitted = given if kind == "quantile" and given.are_fitted(fit) else None
    values[given.table.positions] = residuals_of(fit, given.table, fitted).of_kind(kind, rng)
    return pd.Series(values, given.index, name=f"{kind}_residual")


def residual_stream(seed: int | None) -> np.random.Generator:
    """Return a generator that differs from `default_rng(seed)`, which a user may have simulated the data from."""
    return np.random.default_rng([resolve_seed(seed), 4])
