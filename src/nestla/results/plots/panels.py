"""Each function here draws a term in one panel: as curves, intervals, a surface, a heat map or a map."""

import textwrap
from functools import partial
from typing import Any, NamedTuple

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import Colormap, Normalize
from scipy.spatial import KDTree

from nestla.numerics.arrays import Floats, evenly
from nestla.results.plots.geometry import Outlines, aspect_at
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
_MOST_ELONGATED = 6  # A longer and thinner map is stretched to fill its panel.
_DIGITS_ACROSS = 32  # that fit under a panel with a colour bar
_HEMISPHERES = {"longitude": "WE", "latitude": "SN"}
_MISSING = "0.85"


class Scale(NamedTuple):
    """One axis of a panel."""

    name: str
    values: pd.Index
    rows: Any = None  # the values of some training rows
    observed: int | None = None  # how many of the values come before the forecast
    axis: str | None = None  # as in `Dimension`

    @property
    def places(self) -> Floats:
        return self.placed(self.values) if self.values.dtype.kind in "iufmM" else np.arange(len(self.values)) * 1.0

    def placed(self, values: Any) -> Floats:
        values = pd.Index(values)
        if self.axis == "longitude":
            values = values + 360 * (values < self.values[0])
        if values.dtype.kind == "M":
            return np.asarray(dates.date2num(values.tz_localize(None).to_numpy()))
        return np.asarray(values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values, dtype=np.float64)

    def label(self, axis: Any, room: float = _MOST_TICKS) -> None:
        """Name an axis, and give it ticks. A continuous one has `room` for so many intervals between them."""
        axis.set_label_text(text(self.name))
        intervals = int(np.clip(room, 2, _MOST_TICKS))
        if self.axis in _HEMISPHERES:
            steps = [1, 2, 3, 6, 9, 10] if np.ptp(self.places) > 60 else [1, 2, 5, 10]
            axis.set_major_locator(ticker.MaxNLocator(intervals, steps=steps))
            axis.set_major_formatter(ticker.FuncFormatter(partial(_degrees, _HEMISPHERES[self.axis])))
        elif self.values.dtype.kind == "M":
            axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=_MOST_TICKS + 1))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif self.values.dtype.kind in "iufm":
            is_whole = self.values.dtype.kind != "f"
            axis.set_major_locator(ticker.MaxNLocator(intervals, steps=[1, 2, 5, 10], integer=is_whole))
        else:
            shown = np.arange(0, len(self.values), -(-len(self.values) // _MOST_TICKS))
            axis.set_ticks(shown, [text(value, 10) for value in self.values[shown]])


def _degrees(sides: str, value: float, _: object) -> str:
    """Spell an angle with the first of two `sides` if it is negative, and with the second if it is positive."""
    value = round((float(value) + 180) % 360 - 180, 8)
    return f"{abs(value):.8g}°" + sides[int(value > 0)] * (0 < abs(value) < 180)


class Key(NamedTuple):
    """A colour bar, with its label."""

    meaning: str
    norm: Normalize
    colours: Colormap = colormaps["RdBu_r"]

    def draw(self, axes: Axes, coloured: Any) -> None:
        place = axes.inset_axes((1.03, 0.1, 0.035, 0.8))
        ticks = ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])
        axes.figure.colorbar(coloured, cax=place, ticks=ticks, label=self.meaning).outline.set_visible(False)


def legend(axes: Axes, lines: list[Any], groups: Scale) -> None:
    """Name each line by its group."""
    drawn = axes.legend(lines, ["-"] * len(lines), title=text(groups.name, 20), handlelength=1.2)
    for entry, value in zip(drawn.get_texts(), groups.values, strict=True):
        entry.set_text(text(value, 20))  # legend() would drop a label that begins with "_"


def frame_map(axes: Axes, x: Scale, y: Scale) -> None:
    """Set the limits and labels of two continuous axes, and keep the shapes on a map true."""
    (left, right), (bottom, top), shares = x.places[[0, -1]], y.places[[0, -1]], (1.0, 1.0)
    if x.axis:
        aspect = aspect_at(bottom, top) if x.axis == "longitude" else 1.0
        shape = aspect * (top - bottom) / (right - left)
        if 1 / _MOST_ELONGATED < shape < _MOST_ELONGATED:
            axes.set_aspect(aspect)
            shares = min(0.8 / shape, 1), min(shape / 0.8, 1)
    axes.set(xlim=(left, right), ylim=(bottom, top))
    # Labels that stand side by side need room for their digits.
    digits = max(np.log10(max(abs(left), abs(right), 1)), 0) + max(-np.log10((right - left) / 5), 0) + 3 + bool(x.axis)
    x.label(axes.xaxis, shares[0] * _DIGITS_ACROSS / digits)
    y.label(axes.yaxis, shares[1] * _MOST_TICKS)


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
    levels = ticker.MaxNLocator(14, symmetric=True).tick_values(key.norm.vmin or 0, key.norm.vmax or 0)
    filled = axes.contourf(xs, ys, estimate.T, levels, cmap=key.colours)
    frame_map(axes, x, y)
    key.draw(axes, filled)


def cells(axes: Axes, x: Scale, y: Scale, estimate: Floats, key: Key) -> None:
    """Draw `estimate` (x levels, y levels) as a heat map."""
    colours = key.colours.with_extremes(bad=_MISSING)
    key.draw(axes, axes.imshow(estimate.T, colours, key.norm, aspect="auto", interpolation="nearest"))
    for own, axis in ((x, axes.xaxis), (y, axes.yaxis)):
        own._replace(values=own.values.map(text)).label(axis)


def choropleth(axes: Axes, outlines: Outlines, areas: Scale, estimate: Floats, key: Key) -> None:
    """Colour each outline by `estimate` (areas,). An area that the term lacks is grey."""
    values = np.ma.masked_invalid(np.append(estimate, np.nan)[outlines.places_among(areas.values)])
    edge = 0.3 if len(values) < 1000 else 0
    shapes = PathCollection(outlines.paths, array=values, cmap=key.colours.with_extremes(bad=_MISSING), norm=key.norm)
    shapes.set(edgecolor="0.35", linewidth=edge, rasterized=not edge)
    axes.add_collection(shapes)
    axes.margins(0.01)
    axes.autoscale()
    axes.set_aspect(outlines.aspect, adjustable="datalim")
    axes.set_axis_off()
    key.draw(axes, shapes)
