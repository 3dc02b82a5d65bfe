"""Score tests show whether the effects on a hazard change over time in a way that the model lacks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import pinvh
from scipy.special import chdtrc

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.base import Observations
from nestla.families.curves import mean_hazard_between
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.results.checking.statistics import Test
from nestla.results.effects.terms import Component, columns_in_rows, components_of
from nestla.results.prediction.curves import FittedCurves

_PERIODS = 20  # More periods follow the event times more closely, and take more memory.
_MOST_COLUMNS = 20  # A wider term is tested as one column, since each degree of freedom costs power.
_LEAST_INFORMATION = 1e-8  # Directions with less for each event are dropped. A lower value would test rounding error.


class _Periods(NamedTuple):
    """The observed and expected numbers of events, each of shape (periods, n)."""

    found: Floats
    expected: Floats


def drifts(fit: Fit, table: Table) -> Iterator[tuple[Component, Test]]:
    """Yield each term with a score test of whether its effect on the log hazard drifts with the rank of the time.

    As in Grambsch and Therneau (1994), the test allows for the estimated baseline and constant effects. The statistic
    is χ² minus its degrees of freedom, divided by the number of events.
    """
    components = [
        component
        for component in components_of(fit, table, 0)
        if component.inputs and not component.placed.predictor and component.placed.block.role != "random"
    ]
    rows = observe(fit.structure.description, table)
    if not components or np.unique(rows.y[rows.event == 1]).size < 2:
        return
    found, expected = _periods(fit, table, rows)
    parts = [_covariates(fit, component, table) for component in components]
    z, totals = np.hstack(parts), found.sum(axis=1)
    means = expected @ z / totals[:, None]
    rank = (np.cumsum(totals) - totals / 2) / totals.sum() - 0.5

    def information(weights: Floats) -> Floats:
        return (z.T * (weights @ expected)) @ z - (means.T * (weights * totals)) @ means

    least, scores = _LEAST_INFORMATION * totals.sum(), (found - expected) @ z
    shared = information(rank)
    adjustment = shared @ pinvh(information(np.ones_like(rank)), least)
    score, variance = rank @ scores - adjustment @ scores.sum(axis=0), information(rank**2) - adjustment @ shared
    owners = np.arange(len(parts)).repeat([part.shape[1] for part in parts])
    for index, component in enumerate(components):
        own = np.flatnonzero(owners == index)
        inverse, freedom = pinvh(variance[np.ix_(own, own)], least, return_rank=True)
        if freedom:
            squares = float(score[own] @ inverse @ score[own])
            yield component, Test(max(squares - freedom, 0) / totals.sum(), float(chdtrc(freedom, squares)))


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
