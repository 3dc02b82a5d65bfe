"""These panels draw an estimate table of marginal means, comparisons or slopes."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats
from nestla.results.estimates import ESTIMATE_COLUMNS
from nestla.results.plots.panels import Scale, caterpillar, curves
from nestla.results.plots.style import GREY, Panel, text

_FEWEST_ON_A_CURVE = 8  # A number with fewer values is drawn as levels. A lower limit would join sparse points.
_MOST_PANELS = 24  # More would show more groups, each too small to read.


def estimate_panels(table: pd.DataFrame, meaning: str, reference: float | None) -> list[Panel]:
    """Return panels that share one range: curves along any number with many values, and otherwise intervals.

    `meaning` labels the estimates' axis, and a line marks the `reference` value. A reference of 1 means ratios.
    """
    labels = [name for name in table if name not in ESTIMATE_COLUMNS]
    is_long = (table[name].dtype.kind in "iufM" and table[name].nunique() >= _FEWEST_ON_A_CURVE for name in labels)
    along = next((name for name, own in zip(labels, is_long, strict=True) if own), None)
    *outer, inner = [name for name in labels if name != along] or [None]
    groups = list(table.groupby(outer, sort=False, observed=True)) if outer else [((), table)]
    if len(groups) > _MOST_PANELS:
        raise ModelValidationError(f"That would be {len(groups):,} panels. Choose at most {_MOST_PANELS} with at=.")
    ends = np.append(table[["ci_lower", "ci_upper"]].to_numpy(), [] if reference is None else [reference])
    shared = partial(_panel, along, inner, meaning, reference, ends[np.isfinite(ends)])
    titles = (
        ", ".join(f"{name} = {text(value, 20)}" for name, value in zip(outer, key, strict=True)) for key, _ in groups
    )
    return [partial(shared, title, own) for title, (_, own) in zip(titles, groups, strict=True)]


def _panel(
    along: str | None,
    inner: str | None,
    meaning: str,
    reference: float | None,
    ends: Floats,
    title: str,
    table: pd.DataFrame,
    axes: Axes,
) -> None:
    levels = Scale(inner or "", pd.Index(table[inner].unique() if inner else [""]))
    if along:
        table = table.sort_values(along, kind="stable")
    numbers = table[["estimate", "std_error", "ci_lower", "ci_upper"]].to_numpy().T
    axis = axes.yaxis if along else axes.xaxis
    if reference == 1:
        axes.set(**{"yscale" if along else "xscale": "log"})
    if along:
        by_curve = numbers.reshape(4, -1, len(levels.values)).transpose(0, 2, 1)
        curves(axes, Scale(along, pd.Index(table[along].unique())), by_curve, levels if inner else None)
        axes.update_datalim(np.column_stack([ends, ends]), updatex=False)
        if reference is not None:
            axes.axhline(reference, color=GREY, linewidth=0.6, zorder=0)
    else:
        caterpillar(axes, levels, numbers, False, reference)
        if len(levels.values) == 1:  # which a term's plot leaves unnamed, and here gives the direction
            axes.set_yticks([1], [text(levels.values[0], 48)], fontsize=8)
            axes.tick_params(axis="y", length=0)
        axes.update_datalim(np.column_stack([ends, ends]), updatey=False)
        axes.set_ylabel(axes.get_ylabel() or text(levels.name) * (inner != "contrast"))
    axes.autoscale_view()
    if reference == 1:
        _label_ratios(axis)
    axis.set_label_text(meaning)
    axes.set_title(text(title, 60))


def _label_ratios(axis: Axis) -> None:
    """Label a log axis with plain numbers, as many as its range has room for."""
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 200 else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=steps) if high / low > 6 else ticker.MaxNLocator(6))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
