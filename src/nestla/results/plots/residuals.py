"""This module draws the quantile residuals of a check."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtr, ndtri

from nestla.numerics.arrays import Floats, evenly, scattered
from nestla.results.plots.style import ACCENT, GREY, INK, NewFigure, Panel, figure_of

_MOST_POINTS = 1500  # More points show more of the data, but overlap and are slower to draw.
_TAIL_POINTS = 100  # The Q-Q plot draws this many at each end, and thins the rest to stay quick.
_MOST_BINS = 20  # More bins show finer detail, with more noise.


def residual_figure(new_figure: NewFigure, z: Floats, predictor: Floats, label: str, first: list[Panel]) -> Figure:
    """Return three panels of the residuals `z` (n,), one of them against `predictor` (n,), after any `first`."""
    along = partial(_along_predictor, z, predictor, label)
    return figure_of(new_figure, [*first, partial(_against_normal, z), along, partial(_histogram, z)])


def _against_normal(z: Floats, axes: Axes) -> None:
    """Draw a Q-Q plot, with a band that holds each ordered residual 95% of the time."""
    count, tail = z.size, np.arange(min(_TAIL_POINTS, z.size))
    ranks = np.unique(np.concatenate([tail, evenly(count, 4 * _TAIL_POINTS), count - 1 - tail]))
    low, middle, high = ndtri(betaincinv(ranks + 1, count - ranks, [[0.025], [0.5], [0.975]]))
    axes.fill_between(middle, low, high, color="0.87", linewidth=0)
    axes.plot(middle, middle, color=GREY, linewidth=0.6)
    axes.plot(middle, np.sort(z)[ranks], "o", color=INK, markersize=2.5, markeredgewidth=0)
    axes.set(title="Against normal quantiles", xlabel="Normal quantile", ylabel="Quantile residual")


def _along_predictor(z: Floats, predictor: Floats, label: str, axes: Axes) -> None:
    """Draw the residuals against the predictor, with their binned quartiles and, dotted, the normal quartiles."""
    shown, quartiles = scattered(z.size, _MOST_POINTS), (0.25, 0.5, 0.75)
    axes.plot(
        predictor[shown],
        z[shown],
        "o",
        color=INK,
        markersize=2.5,
        markeredgewidth=0,
        alpha=0.7 if z.size < 300 else 0.35,
    )
    for level in ndtri(quartiles):
        axes.axhline(level, color="0.25", linewidth=0.6, linestyle=":")
    if (count := min(z.size // 50, _MOST_BINS // 2)) > 1:
        bins = np.searchsorted(np.quantile(predictor, np.arange(1, count) / count), predictor)
        members = [bins == each for each in np.unique(bins)]
        middles = [np.median(predictor[own]) for own in members]
        axes.plot(middles, [np.quantile(z[own], quartiles) for own in members], color=ACCENT, linewidth=1.1)
    axes.set(title="Along the predictor", xlabel=label, ylabel="Quantile residual")


def _histogram(z: Floats, axes: Axes) -> None:
    """Draw a histogram of Φ(z), which is flat if the model is right."""
    count = int(np.clip(z.size // 20, 4, _MOST_BINS))
    heights, edges = np.histogram(ndtr(z), count, (0, 1), density=True)
    error = 1.96 * np.sqrt((count - 1) / z.size)
    axes.axhspan(max(1 - error, 0), 1 + error, color="0.87", linewidth=0)
    axes.stairs(heights, edges, fill=True, color=INK, alpha=0.25)
    axes.stairs(heights, edges, color=INK, linewidth=1)
    axes.axhline(1, color=GREY, linewidth=0.6)
    axes.set(title="As probabilities", xlabel="Probability of a lower response", ylabel="Density", xlim=(0, 1))
