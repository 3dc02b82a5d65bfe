"""Whether the effects on a hazard stay as the model says over time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import pinvh
from scipy.special import chdtrc

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.base import Observations
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.results.checking.statistics import Test
from nestla.results.effects.terms import Component, columns_in_rows, components_of
from nestla.results.prediction.curves import FittedCurves

_PERIODS, _MOST_COLUMNS, _LEAST_INFORMATION = 20, 20, 1e-8


class _Periods(NamedTuple):
    """Numbers of events, by period and row."""

    found: Floats
    expected: Floats


def drifts(fit: Fit, table: Table) -> Iterator[tuple[Component, Test]]:
    """For each term, a score test that its effect on the log hazard drifts with the rank of the time.

    As in Grambsch and Therneau (1994), the baseline and all constant effects are allowed for. The statistic is the
    χ² beyond its degrees of freedom, for each event.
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
    """They hold about as many events each. The baseline is rescaled to expect just those."""
    entry, event_times = np.broadcast_to(rows.entry, rows.y.shape), rows.y[rows.event == 1]
    ends = np.unique(np.quantile(event_times, np.arange(1, _PERIODS + 1) / _PERIODS, method="lower"))
    found = (np.searchsorted(ends, rows.y) == np.arange(ends.size)[:, None]) * rows.event
    times = np.vstack([entry, ends[:, None].clip(entry, rows.y)])
    expected = -np.diff(FittedCurves(fit, table).log_survival(times), axis=0)
    is_exposed = expected.sum(axis=1) > 0  # as time zero is not
    found, expected = found[is_exposed], expected[is_exposed]
    return _Periods(found, expected * (found.sum(axis=1) / expected.sum(axis=1))[:, None])


def _covariates(fit: Fit, component: Component, table: Table) -> Floats:
    """A small parametric term is tested in each of its columns, and any other in its fitted shape."""
    matrix = columns_in_rows(fit, component, table)
    used = np.unique(matrix.nonzero()[1])
    if component.placed.block.role == "fixed" and used.size <= _MOST_COLUMNS:
        values = matrix[:, used].toarray()
    else:
        values = (matrix @ fit.structure.columns.to_raw(fit.x))[:, None]
    values = values[:, np.ptp(values, axis=0) > 0]
    return (values - values.mean(axis=0)) / values.std(axis=0)
