"""The outcomes with which the curves of a survival model are compared."""

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.base import Observations
from nestla.families.curves import Survival
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.concordance import harrell
from nestla.numerics.design.risk_sets import RiskSets
from nestla.results.prediction.baselines import strata_of
from nestla.results.prediction.fitted_curves import FittedCurves
from nestla.results.prediction.predictors import predict

_EM_STEPS = 300  # More sharpen the steps of Turnbull's estimate, and take longer.


def modelled_outcomes(fit: Fit, table: Table) -> Observations:
    """Return the rows' responses. An event that may be due to a background hazard is censored with that probability.

    What is left follows the model of the excess hazard alone. The draws are the same at every call.
    """
    family, rows = fit.family, observe(fit.structure.description, table)
    if not (isinstance(family, Survival) and family.background_hazard):
        return rows
    eta = predict(fit, table, with_variance=False, is_observed=True).mean
    chances = family.excess_events(rows, eta[0], *fit.structure.response.auxiliaries(eta, fit.theta))
    return rows._replace(event=1.0 * (np.random.default_rng([0, 6]).random(len(table)) < chances), background=0.0)


def kaplan_meier(rows: Observations) -> tuple[Floats, Floats]:
    """Return the sorted times of the events, which may repeat, and the estimate of survival just after each."""
    entry, weights = np.asarray(rows.entry) if np.any(rows.entry) else None, rows.frequency * np.ones(rows.y.size)
    sets = RiskSets.of(None, entry, rows.y, rows.event * weights)
    return rows.y[sets.examples], sets.kaplan_meier(weights)


def turnbull(low: Floats, high: Floats, times: Floats) -> Floats:
    """Return Turnbull's (1976) estimate of survival at sorted `times` (t,), from events in (low, high], both (n,).

    Each interval is widened to those times, the first of which is 0.
    """
    last = np.searchsorted(times, high).clip(1) - 1
    first, masses = np.minimum(np.searchsorted(times, low, "right") - 1, last), np.full(times.size, 1 / times.size)
    for _ in range(_EM_STEPS):
        totals = np.append(0, np.cumsum(masses))
        shares = 1 / (low.size * (totals[last + 1] - totals[first]))
        masses *= np.cumsum(np.bincount(first, shares, times.size) - np.bincount(last + 1, shares, times.size + 1)[:-1])
    return 1 - np.append(0, np.cumsum(masses[:-1]))


def strata_in(fit: Fit, table: Table) -> Ints:
    """Return each row's stratum (n,), which is 0 if the model has one baseline."""
    blocks = [placed.block for placed in fit.structure.blocks if placed.block.name == "baseline"]
    return strata_of(blocks[0], table) if blocks else np.zeros(len(table), dtype=np.int64)


def risk_scores(fit: Fit, table: Table) -> Floats:
    """Return a number (n,) that orders the rows of a stratum by their risk, at a typical time."""
    family = fit.family
    assert isinstance(family, Survival)
    typical, fitted = family.response_at(np.array([family.typical])), FittedCurves(fit, table)
    if family.is_partial:
        return fitted.mean(lambda curves: curves.linear_predictor(typical))
    return fitted.mean(lambda curves: curves.at(family.standardised, typical))


def concordance(fit: Fit, table: Table) -> float:
    """Return Harrell's C of the rows. A pair with an interval counts only if it is known which failed first."""
    family, rows = fit.family, observe(fit.structure.description, table)
    assert isinstance(family, Survival)
    rows = Observations(*(np.broadcast_to(column, len(table)) for column in rows))
    alive = np.where(rows.event, rows.earliest, rows.y) if family.is_interval_censored else rows.y
    if not family.knows_event_times:
        alive = np.where(rows.event, rows.entry, rows.y)
    outcomes = np.asarray(rows.entry), alive, rows.y, np.asarray(rows.event) > 0, np.asarray(rows.frequency)
    return harrell(risk_scores(fit, table), strata_in(fit, table), *outcomes)
