"""Score tests show whether the effects on a hazard change over time in a way that the model lacks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import pinvh
from scipy.special import chdtrc

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.base import Observations
from nestla.families.curves import mean_hazard_between
from nestla.numerics.arrays import Floats
from nestla.numerics.design.risk_sets import TIE_TOLERANCE
from nestla.results.checking.outcomes import kaplan_meier, modelled_outcomes
from nestla.results.checking.partial import Cohort
from nestla.results.checking.statistics import Test
from nestla.results.effects.terms import Component, columns_in_rows, components_of
from nestla.results.prediction.fitted_curves import FittedCurves
from nestla.terms.follow_up import TimeVarying

_PERIODS = 20  # More periods follow the event times more closely, and take more memory.
_MOST_COLUMNS = 20  # A wider term is tested as one column, since each degree of freedom costs power.
_LEAST_INFORMATION = 1e-8  # Directions with less for each event are dropped. A lower value would test rounding error.


class _Periods(NamedTuple):
    """The observed and expected numbers of events, each of shape (periods, n)."""

    found: Floats
    expected: Floats


class _Scores(NamedTuple):
    """The scores of c columns for their effects on the log hazard, at each of t times."""

    events: Floats  # (t,)
    rank: Floats  # (t,): the time, on a scale of about unit range
    scores: Floats  # (t, c)
    information: Callable[[Floats], Floats]  # its sum (c, c) over the times, with the given weights (t,)


def drifts(fit: Fit, table: Table) -> Iterator[tuple[Component | None, Test]]:
    """Yield each term with a score test of whether its effect on the log hazard drifts with the rank of the time.

    As in Grambsch and Therneau (1994), the test allows for the estimated baseline and constant effects. The statistic
    is χ² minus its degrees of freedom, divided by the number of events. The last test is of all terms, as None.
    """
    components = [
        component
        for component in components_of(fit, table, 0)
        if component.inputs and not component.placed.predictor and component.placed.block.role != "random"
    ]
    components = [component for component in components if not isinstance(component.placed.block, TimeVarying)]
    rows = modelled_outcomes(fit, table)
    if not components or np.unique(rows.y[rows.event == 1]).size < 2:
        return
    parts = [_covariates(fit, component, table) for component in components]
    totals, rank, scores, information = (_by_event if fit.record.baseline else _by_period)(
        fit, table, rows, np.hstack(parts)
    )
    least = _LEAST_INFORMATION * totals.sum()
    shared = information(rank)
    adjustment = shared @ pinvh(information(np.ones_like(rank)), least)
    score, variance = rank @ scores - adjustment @ scores.sum(axis=0), information(rank**2) - adjustment @ shared
    owners = np.arange(len(parts)).repeat([part.shape[1] for part in parts])
    for index, component in enumerate([*components, None]):
        own = np.flatnonzero((owners == index) | (component is None))
        inverse, freedom = pinvh(variance[np.ix_(own, own)], least, return_rank=True)
        if freedom:
            squares = float(score[own] @ inverse @ score[own])
            yield component, Test(max(squares - freedom, 0) / totals.sum(), float(chdtrc(freedom, squares)))


def _by_period(fit: Fit, table: Table, rows: Observations, z: Floats) -> _Scores:
    found, expected = _periods(fit, table, rows)
    totals = found.sum(axis=1)
    means = expected @ z / totals[:, None]

    def information(weights: Floats) -> Floats:
        return (z.T * (weights @ expected)) @ z - (means.T * (weights * totals)) @ means

    return _Scores(totals, (np.cumsum(totals) - totals / 2) / totals.sum() - 0.5, (found - expected) @ z, information)


def _by_event(fit: Fit, table: Table, rows: Observations, z: Floats) -> _Scores:
    """Return the residuals of Schoenfeld (1982), with time on the scale of the Kaplan-Meier curve, as in `cox.zph`."""
    cohort = Cohort(fit, table)
    episodes, risks, events = cohort.episodes, cohort.risks, cohort.episodes.sets.events
    z, failed = z[episodes.rows], np.flatnonzero(episodes.events)
    scores = -events[:, None] * (means := risks.means(z))
    np.add.at(scores, episodes.sets.slots[failed], episodes.events[failed, None] * z[failed])
    times, survival = kaplan_meier(cohort.rows)
    before = np.append(1, survival)[np.searchsorted(times, episodes.times * (1 - TIE_TOLERANCE))]

    def information(weights: Floats) -> Floats:
        return (z.T * risks.shared_out(weights * events)) @ z - (means.T * (weights * events)) @ means

    return _Scores(events, before.mean() - before, scores, information)


def _periods(fit: Fit, table: Table, rows: Observations) -> _Periods:
    """Split time into periods with about equal numbers of events, and rescale the baseline to expect those numbers."""
    entry, event_times = np.broadcast_to(rows.entry, rows.y.shape), rows.y[rows.event == 1]
    ends = np.unique(np.quantile(event_times, np.arange(1, _PERIODS + 1) / _PERIODS, method="lower"))
    found = (np.searchsorted(ends, rows.y) == np.arange(ends.size)[:, None]) * rows.event
    times = np.vstack([entry, ends[:, None].clip(entry, rows.y)])
    curves = FittedCurves(fit, table)
    hazards = -curves.log_survival(times)
    if fit.family.gives_probabilities:  # an event's exposure ended within its interval
        at_event = mean_hazard_between(*-curves.log_survival(np.array([rows.earliest, rows.y])))
        hazards = np.where(rows.event, np.minimum(hazards, at_event), hazards)
    expected = np.diff(hazards, axis=0)
    is_exposed = expected.sum(axis=1) > 0  # a period that ends at time zero has no exposure
    found, expected = found[is_exposed], expected[is_exposed]
    return _Periods(found, expected * (found.sum(axis=1) / expected.sum(axis=1))[:, None])


def _covariates(fit: Fit, component: Component, table: Table) -> Floats:
    """Return the standardised columns (n, c) to test: a small parametric term's own, or else the fitted effect."""
    matrix = columns_in_rows(fit, component, table)
    used = np.unique(matrix.nonzero()[1])
    if component.placed.block.role == "fixed" and used.size <= _MOST_COLUMNS:
        values = matrix[:, used].toarray()
    else:
        values = (matrix @ fit.structure.columns.to_raw(fit.x))[:, None]
    values = values[:, np.ptp(values, axis=0) > 0]
    return (values - values.mean(axis=0)) / values.std(axis=0)
