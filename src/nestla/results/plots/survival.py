"""This module draws survival curves, for given rows or averaged over the training rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.base import Observations
from nestla.families.curves import Survival
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.threads import running
from nestla.results.checking.outcomes import kaplan_meier, modelled_outcomes, risk_scores, turnbull
from nestla.results.effects.averages import averages
from nestla.results.effects.terms import Band
from nestla.results.plots.panels import Scale, curves, legend
from nestla.results.plots.style import COLOURS, Panel
from nestla.results.prediction.curves import bounded_by_knots, knot_times
from nestla.results.prediction.fitted_curves import FittedCurves
from nestla.results.prediction.readings import Readings

_MOST_CURVES = 20  # More curves in one panel could not be told apart.
_TIMES = 61  # More times give a smoother curve, and a larger covariance matrix to compute.


def row_curves(fit: Fit, table: Table, index: pd.Index, rows: Table | None, band: Band) -> Panel:
    """Return a panel with a survival curve for each row of `table`."""
    if not isinstance(fit.family, Survival):
        raise ModelValidationError("plot(at=) draws survival curves. For a term in given rows use term_effects(at=).")
    if not 1 <= len(table) <= _MOST_CURVES:
        raise DataContractError(f"at= must have from 1 to {_MOST_CURVES} rows, a curve each, not {len(table):,}.")
    groups = Scale(str(index.name or ""), index)
    return _survival(fit, table, np.eye(len(table)), _times(fit, rows), band, groups, "Survival")


def _times(fit: Fit, rows: Table | None) -> Floats:
    """Return the times to draw, which are densest near zero, where a curve can be steepest."""
    assert isinstance(fit.family, Survival)
    last = 2 * np.exp(fit.family.typical) if rows is None else observe(fit.structure.description, rows).y.max()
    return last * np.linspace(0, 1, _TIMES) ** 1.5


def standardised_curves(fit: Fit, rows: Table, every: Table, band: Band) -> Panel:
    """Return a panel of the average survival of `rows`, with all of them set to each level of the first small factor.

    `rows` is a sample of `every`, the training table, which sets the range of the times.
    """
    times = _times(fit, every)
    shares = np.broadcast_to(observe(fit.structure.description, rows).frequency, (1, len(rows)))
    shares = shares / shares.sum()
    for factor in _small_factors(fit):
        if factor.expression.kind == "name":
            count = len(factor.levels)
            copies, key = rows.take(np.tile(np.arange(len(rows)), count)), factor.expression.text
            levels = Column.from_series(key, pd.Series(factor.levels)).take(np.arange(count).repeat(len(rows)))
            table = replace(copies, columns={**copies.columns, key: levels})
            if fit.problem.aliasing.probe is None:  # with aliased columns, a row may be inestimable at another level
                groups = Scale(key, factor.levels)
                return _survival(
                    fit, table, np.kron(np.eye(count), shares), times, band, groups, "Standardised survival"
                )
    return _survival(fit, rows, shares, times, band, None, "Average survival")


def observed_curves(fit: Fit, table: Table) -> list[Panel]:
    """Return a panel that sets the fitted curves of a few groups of the rows over their Kaplan-Meier curves.

    A fitted curve follows the rows that are at risk at each time, so it allows for late entry, episodes and censoring
    that depends on the covariates. Times that are known only as intervals get Turnbull's estimate instead.
    """
    family, rows = fit.family, modelled_outcomes(fit, table)._replace(frequency=1.0)  # A check repeats frequent rows.
    assert isinstance(family, Survival)
    rows = Observations(*(np.broadcast_to(column, len(table)) for column in rows))
    has_intervals = family.is_interval_censored or not family.knows_event_times
    if has_intervals and np.any(rows.entry):
        return []
    (codes, groups), times = _groups(fit, table), _times(fit, table)
    with running(fit.threads):
        log_survival = FittedCurves(fit, table).log_survival(times[:, None])
    is_at_risk = (rows.entry < times[1:, None]) & (rows.y > times[:-1, None])
    weights, passing = np.exp(log_survival[:-1]) if has_intervals else is_at_risk, np.exp(np.diff(log_survival, axis=0))

    def draw(axes: Axes) -> None:
        lines = []
        for code, colour in zip(range(len(groups.values)), COLOURS, strict=False):
            own = Observations(*(np.asarray(column)[codes == code] for column in rows))
            totals, last = weights[:, codes == code].sum(axis=1), own.y.max()
            if has_intervals:
                low, high = np.where(own.event, own.earliest, own.y), np.where(own.event, own.y, np.inf)
                steps = times[1:], turnbull(low, high, times)[1:]
            else:
                steps = kaplan_meier(own)
            ends, heights = np.append(0, steps[0][steps[0] <= last]), np.append(1, steps[1][steps[0] <= last])
            axes.step([*ends, last], [*heights, heights[-1]], where="post", color=colour, linewidth=0.8, alpha=0.6)
            chances = np.divide(
                (weights * passing)[:, codes == code].sum(axis=1), totals, out=np.ones(totals.size), where=totals > 0
            )
            lines += axes.plot(times[times <= last], np.append(1, np.cumprod(chances))[times <= last], color=colour)
        if len(lines) > 1:
            legend(axes, lines, groups)
        title = f"Fitted, over {'Turnbull' if has_intervals else 'Kaplan-Meier'}"
        axes.set(title=title, xlabel=_time_name(fit), ylabel="Probability of surviving", ylim=(0, 1.02))

    return [draw]


def _groups(fit: Fit, table: Table) -> tuple[Ints, Scale]:
    """Return each row's group (n,), and the groups: the levels of the first small factor, or else thirds of risk."""
    for factor in _small_factors(fit):
        present, codes = np.unique(factor.codes(table), return_inverse=True)
        return codes, Scale(factor.expression.text, factor.levels[present])
    risks = risk_scores(fit, table)
    present, codes = np.unique(np.searchsorted(np.quantile(risks, [1 / 3, 2 / 3]), risks), return_inverse=True)
    return codes, Scale("Risk", pd.Index(["low", "middle", "high"])[present])


def _small_factors(fit: Fit) -> Iterator[Any]:
    """Yield the model's fixed factors that have a colour for each level."""
    factors = (factor for placed in fit.structure.blocks for factor in placed.block.closed_factors)
    return (factor for factor in factors if 1 < len(factor.levels) <= len(COLOURS))


def _time_name(fit: Fit) -> str:
    assert isinstance(fit.family, Survival)
    return "time" if fit.family.is_interval_censored else fit.structure.description.response.text


def _survival(
    fit: Fit, table: Table, shares: Floats, times: Floats, band: Band, groups: Scale | None, title: str
) -> Panel:
    """Return a panel of the rows' curves at `times` (t,), averaged with the weights `shares` (curves, n).

    The band is symmetric in the log cumulative hazard.
    """
    assert isinstance(fit.family, Survival)
    knots = knot_times(fit.family)
    parts = averages(fit, table, shares, Readings.survival(np.concatenate([times, knots])))
    means = np.array([part.means for part in parts])
    mean, link = fit.weights @ means, parts[0].link
    gaps = (means - mean) * np.sqrt(fit.weights)[:, None]
    covariance = gaps.T @ gaps + sum(weight * part.covariance for weight, part in zip(fit.weights, parts, strict=True))
    sd = np.sqrt(covariance.diagonal().clip(0))
    width = band.width(covariance, parts[0].linearised(np.eye(mean.size)).df) * np.nan_to_num(
        sd / (mean * -np.log(mean)), posinf=0, neginf=0
    )
    numbers = np.array([mean, sd, link.mean(link.eta(mean) + width), link.mean(link.eta(mean) - width)])
    numbers, at_knots = np.split(numbers.reshape(4, -1, len(shares)), [times.size], axis=1)
    numbers[2:] = bounded_by_knots(numbers[2:], times[:, None], at_knots[2:], knots)

    def draw(axes: Axes) -> None:
        time = Scale(_time_name(fit), pd.Index(times))
        curves(axes, time, numbers.mT, groups)
        axes.set(title=title, ylabel="Probability of surviving", ylim=(0, 1.02))

    return draw
