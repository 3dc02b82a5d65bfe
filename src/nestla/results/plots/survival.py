"""This module draws survival curves, for given rows or averaged over the training rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.curves import Survival
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.results.effects.averages import averages
from nestla.results.effects.terms import Band
from nestla.results.plots.panels import Scale, curves
from nestla.results.plots.style import COLOURS, Panel
from nestla.results.prediction.curves import bounded_by_knots, knot_times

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
    shares, factors = shares / shares.sum(), (f for p in fit.structure.blocks for f in p.block.closed_factors)
    for factor in factors:
        if factor.expression.kind == "name" and 1 < (count := len(factor.levels)) <= len(COLOURS):
            copies, key = rows.take(np.tile(np.arange(len(rows)), count)), factor.expression.text
            levels = Column.from_series(key, pd.Series(factor.levels)).take(np.arange(count).repeat(len(rows)))
            table = replace(copies, columns={**copies.columns, key: levels})
            if fit.problem.aliasing.probe is None:  # with aliased columns, a row may be inestimable at another level
                groups = Scale(key, factor.levels)
                return _survival(
                    fit, table, np.kron(np.eye(count), shares), times, band, groups, "Standardised survival"
                )
    return _survival(fit, rows, shares, times, band, None, "Average survival")


def _survival(
    fit: Fit, table: Table, shares: Floats, times: Floats, band: Band, groups: Scale | None, title: str
) -> Panel:
    """Return a panel of the rows' curves at `times` (t,), averaged with the weights `shares` (curves, n).

    The band is symmetric in the log cumulative hazard.
    """
    assert isinstance(fit.family, Survival)
    knots = knot_times(fit.family)
    parts = averages(fit, table, shares, np.concatenate([times, knots]))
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
        time = Scale(fit.structure.description.response.text, pd.Index(times))
        curves(axes, time, numbers.mT, groups)
        axes.set(title=title, ylabel="Probability of surviving", ylim=(0, 1.02))

    return draw
