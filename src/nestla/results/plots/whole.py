"""These panels show a model as a whole: its survival curves, or its learned link."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.curves import Survival
from nestla.numerics.arrays import scattered
from nestla.results.effects.terms import Band
from nestla.results.plots.panels import Scale, curves
from nestla.results.plots.style import GREY, Panel
from nestla.results.plots.survival import standardised_curves
from nestla.results.prediction.predictors import Predictors, predict

_MOST_ROWS = 1000  # A larger sample gives a more exact average curve, and is slower.
_POINTS = 122  # More points give a smoother link, and a larger covariance matrix to compute.


def whole_panels(fit: Fit, rows: Table | None, band: Band) -> list[Panel]:
    """Return the panels that apply to the model. They need the training rows, so without those return none."""
    if rows is None:
        return []
    some = rows.take(scattered(len(rows), _MOST_ROWS))
    if isinstance(fit.family, Survival):
        return [standardised_curves(fit, some, rows, band)]
    further = [nodes for own in fit.structure.description.predictors[1:] for nodes in own.components().values()]
    return [partial(learned_link, fit, some, band)] if fit.family.plain is not fit.family and not any(further) else []


def learned_link(fit: Fit, rows: Table, band: Band, axes: Axes) -> None:
    """Draw the learned link, with the plain link dotted. The further predictors must be constant over the rows."""
    own = predict(fit, rows)
    grid = np.linspace(own.mean[0].min(), own.mean[0].max(), _POINTS)
    eta = Predictors(np.vstack([grid, own.mean[1:, :1].repeat(grid.size, 1)]), {}).jets()
    index = fit.family.index(eta[0], *fit.structure.response.auxiliaries(eta, fit.theta))
    pairs = ((index[k], index[m], form[0]) for (k, m), form in own.forms.items() if k > 0)
    covariance = np.asarray(sum((np.outer(a, b) + np.outer(b, a)) * form / 2 for a, b, form in pairs))
    sd = np.sqrt(covariance.diagonal().clip(0))
    width = band.width(covariance, np.full(sd.size, np.inf)) * sd
    numbers = np.array([index.value, sd, index.value - width, index.value + width])
    axes.plot(grid, grid, color=GREY, linewidth=0.8, linestyle=":")
    curves(axes, Scale("Sum of the terms", pd.Index(grid), own.mean[0]), numbers[:, None], None)
    axes.set(title="Learned link", ylabel=f"Mean, on the {fit.family.link} scale")
