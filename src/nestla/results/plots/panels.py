"""Each function here draws a term in one panel: as curves, intervals, a surface, a heat map or a map."""

import textwrap
from typing import Any, NamedTuple

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import Normalize
from scipy.spatial import KDTree

from nestla.numerics.arrays import Floats, evenly
from nestla.results.plots.geometry import Outlines
from nestla.results.plots.style import COLOURS, GREY, INK, text

dates: Any = matplotlib.dates  # which has no type annotations

# Each of these limits trades detail for a panel that is legible and quick to draw.
_MOST_WRAPPED = 8  # levels whose names may take two lines
_MOST_NAMED = 25  # levels that are shown by name
_MOST_RANKED = 400  # intervals in a caterpillar plot
_MOST_TICKS = 6  # on an axis of dates or levels
_MOST_MARKS = 800  # training rows that are marked
# A surface is blank this far from any row, as a share of its width. A larger value shows more extrapolation.
_TOO_FAR = 0.1
_DIVERGING = colormaps["RdBu_r"].with_extremes(bad="0.85")


class Scale(NamedTuple):
    """One axis of a panel."""

    name: str
    values: pd.Index
    rows: Any = None  # the values of some training rows
    observed: int | None = None  # how many of the values come before the forecast

    @property
    def places(self) -> Floats:
        return self.placed(self.values) if self.values.dtype.kind in "iufmM" else np.arange(len(self.values)) * 1.0

    def placed(self, values: Any) -> Floats:
        values = pd.Index(values)
        if values.dtype.kind == "M":
            return np.asarray(dates.date2num(values.tz_localize(None).to_numpy()))
        return np.asarray(values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values, dtype=np.float64)

    def label(self, axis: Any) -> None:
        axis.set_label_text(text(self.name))
        if self.values.dtype.kind == "M":
            axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=_MOST_TICKS + 1))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif self.values.dtype.kind in "iufm":
            axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=self.values.dtype.kind != "f"))
        else:
            shown = np.arange(0, len(self.values), -(-len(self.values) // _MOST_TICKS))
            axis.set_ticks(shown, [text(value, 10) for value in self.values[shown]])


class Key(NamedTuple):
    """A colour bar, with its label and its limit on each side of zero."""

    meaning: str
    limit: float

    @property
    def norm(self) -> Normalize:
        return Normalize(-self.limit, self.limit)

    def draw(self, axes: Axes, coloured: Any) -> None:
        place, ticks = axes.inset_axes((1.03, 0.1, 0.035, 0.8)), ticker.MaxNLocator(5, symmetric=True)
        axes.figure.colorbar(coloured, cax=place, ticks=ticks, label=self.meaning).outline.set_visible(False)


def legend(axes: Axes, lines: list[Any], groups: Scale) -> None:
    """Name each line by its group."""
    drawn = axes.legend(lines, ["-"] * len(lines), title=text(groups.name, 20), handlelength=1.2)
    for entry, value in zip(drawn.get_texts(), groups.values, strict=True):
        entry.set_text(text(value, 20))  # legend() would drop a label that begins with "_"


def curves(axes: Axes, x: Scale, numbers: Floats, groups: Scale | None) -> None:
    """Draw curves from `numbers` (4, curves, points): the estimate, its sd, and its lower and upper limits.

    Bands and a legend are drawn only if each curve can have its own colour.
    """
    places, (estimate, _, lower, upper), observed = x.places, numbers, x.observed or len(x.values)
    if len(estimate) > len(COLOURS):
        lines = np.stack(np.broadcast_arrays(places, estimate), axis=-1)
        axes.add_collection(LineCollection(list(lines), colors=INK, linewidths=0.7, alpha=0.45))
        axes.autoscale()
    else:
        colours, drawn = COLOURS if groups else [INK], []
        for middle, low, high, colour in zip(estimate, lower, upper, colours, strict=False):
            axes.fill_between(places, low, high, color=colour, alpha=0.14 if groups else 0.2, linewidth=0)
            drawn += axes.plot(
                places[:observed], middle[:observed], color=colour, linewidth=1.4 - 0.7 * (places.size > 700)
            )
            if observed < places.size:
                axes.plot(places[observed - 1 :], middle[observed - 1 :], color=colour, linestyle=(0, (3, 1.5)))
        if groups:
            legend(axes, drawn, groups)
    if observed < places.size:
        axes.axvline(places[observed - 1], color=GREY, linewidth=0.6, linestyle=":")
    if x.rows is not None:
        # One line with gaps is far quicker to draw and to store than a mark for each row.
        rug = np.unique(x.placed(x.rows[evenly(len(x.rows), _MOST_MARKS)])).repeat(3)
        heights, weight = np.resize([0, 0.03, np.nan], rug.size), 0.6 if rug.size < _MOST_MARKS else 0.3
        axes.plot(
            rug,
            heights,
            color="0.2",
            linewidth=weight,
            transform=axes.get_xaxis_transform(),
            scalex=False,
            scaley=False,
        )
    axes.margins(x=0.01, y=0.07)
    x.label(axes.xaxis)


def caterpillar(axes: Axes, levels: Scale, numbers: Floats, is_ranked: bool, reference: float | None = 0.0) -> None:
    """Draw an interval for each level, from `numbers` (4, levels) as in `curves`.

    Many levels are shown by rank and not by name, and very many by an even sample of the ranks.
    """
    count = len(levels.values)
    is_ranked |= count > _MOST_NAMED
    order = np.argsort(-numbers[0], kind="stable") if is_ranked else np.arange(count)
    places = evenly(count, _MOST_RANKED)
    estimate, _, lower, upper = numbers[:, order[places]]
    is_named = count <= _MOST_NAMED
    if reference is not None:
        axes.axvline(reference, color=GREY, linewidth=0.6, zorder=0)
    axes.hlines(places + 1, lower, upper, color=INK, linewidth=1.2 if is_named else 0.6, alpha=1 if is_named else 0.4)
    axes.plot(estimate, places + 1, "o", color=INK, markersize=3.5 if is_named else 1.5)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.set_ylim(count + 0.6 + count / 100, 0.4 - count / 100)
    if count == 1:
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    elif is_named:
        lines = 2 if count <= _MOST_WRAPPED else 1
        names = [text(level, 24 * lines) for level in levels.values[order]]
        names = [textwrap.fill(name, max(len(name) * 2 // 3, 18)) for name in names] if lines > 1 else names
        axes.set_yticks(places + 1, names, fontsize=8 - (count > 15))
        axes.tick_params(axis="y", length=0)
    else:
        axes.set_ylabel(f"Rank among {count:,}")


def surface(axes: Axes, x: Scale, y: Scale, estimate: Floats, key: Key) -> None:
    """Draw filled contours of `estimate` (x values, y values), left blank where no training row is near."""
    xs, ys = x.places, y.places
    if x.rows is not None and y.rows is not None:
        rows, widths = np.column_stack([x.placed(x.rows), y.placed(y.rows)]), (np.ptp(xs), np.ptp(ys))
        points = np.stack(np.meshgrid(xs, ys, indexing="ij"), axis=-1)
        estimate = np.ma.masked_where(KDTree(rows / widths).query(points / widths)[0] > _TOO_FAR, estimate)
        axes.plot(
            *rows[evenly(len(rows), _MOST_MARKS)].T,
            ".",
            color="0.1",
            markersize=1.5,
            markeredgewidth=0,
            alpha=0.5,
            zorder=3,
        )
    levels = ticker.MaxNLocator(14, symmetric=True).tick_values(-key.limit, key.limit)
    filled = axes.contourf(xs, ys, estimate.T, levels, cmap=_DIVERGING)
    axes.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]])
    x.label(axes.xaxis)
    y.label(axes.yaxis)
    key.draw(axes, filled)


def cells(axes: Axes, x: Scale, y: Scale, estimate: Floats, key: Key) -> None:
    """Draw `estimate` (x levels, y levels) as a heat map."""
    key.draw(axes, axes.imshow(estimate.T, _DIVERGING, key.norm, aspect="auto", interpolation="nearest"))
    for own, axis in ((x, axes.xaxis), (y, axes.yaxis)):
        own._replace(values=own.values.map(text)).label(axis)


def choropleth(axes: Axes, outlines: Outlines, areas: Scale, estimate: Floats, key: Key) -> None:
    """Colour each outline by `estimate` (areas,). An area that the term lacks is grey."""
    values = np.ma.masked_invalid(np.append(estimate, np.nan)[outlines.places_among(areas.values)])
    edge = 0.3 if len(values) < 1000 else 0
    shapes = PathCollection(outlines.paths, array=values, cmap=_DIVERGING, norm=key.norm)
    shapes.set(edgecolor="0.35", linewidth=edge, rasterized=not edge)
    axes.add_collection(shapes)
    axes.margins(0.01)
    axes.autoscale()
    axes.set_aspect(outlines.aspect, adjustable="datalim")
    axes.set_axis_off()
    key.draw(axes, shapes)
