"""Draw a model's predictions as maps, of areas or of points."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from scipy.spatial import KDTree

from nestla.arguments import as_names, check_number
from nestla.data.column import Column
from nestla.data.output import row_index
from nestla.data.polygons import is_inside, read_region
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError, UnknownNameError, listing, suggestion, warn
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import evaluate, numbers
from nestla.numerics.arrays import Floats, Ints
from nestla.results.effects.grid import unwrapped
from nestla.results.plots.geometry import Outlines
from nestla.results.plots.panels import Key, Scale, choropleth, frame_map
from nestla.results.plots.style import Panel
from nestla.results.prediction.columns import prediction_columns
from nestla.results.prediction.predictors import warn_of_new_groups
from nestla.terms.view import Dimension

_SYNONYMS = {"se": "effective_se", "std_error": "effective_se", "exceed": "p_exceed", "exceedance": "p_exceed"}
_PIXELS = 500  # along each side of a map of points. More give a sharper picture, and a larger file.
_REACH = 0.8  # A row colours the map this far around it, as a share of the usual distance to a fourth neighbour.


class AreaMap:
    """The `rows` of a table, each of which stands for an outlined area."""

    def __init__(self, table: Table, areas: Column, outlines: Outlines) -> None:
        self.rows, self._areas, self._outlines = table, pd.Index(areas.labels()), outlines
        _require_one_row_each(pd.DataFrame({"area": self._areas}), table.positions, "area")
        places = outlines.places_among(self._areas)
        if (places < 0).all():
            raise ModelValidationError(
                f"The table has none of the areas that geometry outlines, which are "
                f"{listing(outlines.areas.labels(), 5)}. Its keys or its index must be the areas' names."
            )
        if (places < 0).any() and len(left_out := self._areas.delete(places[places >= 0])):
            warn(
                f"geometry has no outline for {listing(left_out, 5)}, and outlines other areas that the table lacks. "
                "Check that the two number their areas alike."
            )

    def draw(self, values: Floats, key: Key, axes: Axes) -> None:
        choropleth(axes, self._outlines, Scale("", self._areas), values, key)


class PointMap:
    """The `rows` of a table that lie within any geometry. Each colours the places that are nearest to it."""

    def __init__(self, fit: Fit, table: Table, dimensions: list[Dimension], geometry: Any) -> None:
        self._dimensions, self._region = dimensions, None if geometry is None else read_region(geometry, "geometry")
        self._outlines = None if geometry is None else Outlines.of_any(geometry)
        table = table.take(~table.missing(table.columns))
        table.require_finite()
        points = np.column_stack([numbers(each.expression, table) for each in dimensions if each.expression])
        is_kept = ~np.any([placed.block.is_undefined(table) for placed in fit.structure.blocks], axis=0)
        is_kept &= is_inside(self._region, points) if self._region else True
        self.rows, points = table.take(is_kept), points[is_kept]
        _require_one_row_each(pd.DataFrame(points), self.rows.positions, "place")
        if len(points) < 5:
            raise DataContractError(
                f"A map needs rows at five places or more within its outline, but the table has {len(points)}. Check "
                "that the two have the same units and order of coordinates."
            )
        if dimensions[0].axis == "longitude":
            points[:, 0] = unwrapped(points[:, 0])
        tree = KDTree(points)
        reach = _REACH * float(np.quantile(tree.query(points, [5])[0], 0.5))
        self._box = np.array([points.min(axis=0) - reach / 2, points.max(axis=0) + reach / 2])
        pixels = np.stack(np.meshgrid(*np.linspace(self._box[0], self._box[1], 2 * _PIXELS + 1)[1::2].T), axis=-1)
        self._nearest = tree.query(pixels, distance_upper_bound=reach * (1.5 if self._region else 1))[1]

    def draw(self, values: Floats, key: Key, axes: Axes) -> None:
        pixels, colours = np.append(values, np.nan)[self._nearest], key.colours.with_extremes(bad=(0, 0, 0, 0))
        extent = tuple(self._box.T.ravel())
        image = axes.imshow(pixels, colours, key.norm, origin="lower", extent=extent, interpolation="nearest")
        sides = zip(self._dimensions, self._box.T, strict=True)
        x, y = (Scale(each.name, pd.Index(ends), axis=each.axis) for each, ends in sides)
        if self._outlines:
            path = self._outlines.joined(x.places.mean() if x.axis == "longitude" else None)
            image.set_clip_path(path, axes.transData)
            axes.add_collection(PathCollection([path], facecolors="none", edgecolors="0.25", linewidths=0.4))
        frame_map(axes, x, y)
        key.draw(axes, image)


def _map_of(fit: Fit, table: Table, index: pd.Index, geometry: Any) -> AreaMap | PointMap:
    """Return a map of the model's areas, or else of its coordinates, or else of the areas that index the table."""
    terms = [placed.block.dimensions(0) for placed in fit.structure.blocks]
    areas = [each.expression for own in terms for each in own if each.kind == "area" and each.expression]
    planes = [axes for own in terms if len(axes := [each for each in own if each.kind == "number"]) == 2]
    if planes and not areas:
        return PointMap(fit, table, max(planes, key=lambda axes: bool(axes[0].axis)), geometry)
    if geometry is None:
        raise ModelValidationError("The model has no field over two coordinates, so its map needs the areas' geometry.")
    outlines = Outlines(geometry)
    groups = [each.expression for own in terms for each in own if each.kind == "level" and each.expression]
    columns = [evaluate(node, table) for node in areas or groups]
    columns += [] if areas else [Column.from_series("area", pd.Series(index))]
    return AreaMap(table, max(columns, key=lambda own: np.sum(outlines.areas.match(own.distinct()) >= 0)), outlines)


def map_panels(
    fit: Fit, excluded: list[str], data: Any, geometry: Any, show: Any, level: float, exceed: float | None
) -> list[Panel]:
    """Return a map of each column of predictions that `show` names. The arguments are those of `plot_map`."""
    names = [_SYNONYMS.get(name, name) for name in as_names(show, "show")]
    if not names or ("p_exceed" in names) != (exceed is not None):
        raise ModelValidationError("show must name the columns to map. 'p_exceed' needs exceed=, and exceed= needs it.")
    if isinstance(fit.family, CurveFamily):
        raise ModelValidationError("This model predicts curves, which have no map. plot() maps each term's effect.")
    reduced = fit.without(excluded)
    table = fit.read(data, fit.covariate_names, set(fit.covariate_names) - set(reduced.covariate_names))
    chart = _map_of(fit, table, row_index(data, len(table)), geometry)
    warn_of_new_groups(reduced, chart.rows)
    interval = None if set(names) <= {"eta", "mean"} else check_number(level, "level", 0, 1)
    exceed = exceed if exceed is None else check_number(exceed, "exceed")
    columns = prediction_columns(reduced, chart.rows, interval, exceed=exceed)
    for name in (name for name in names if name not in columns):
        raise UnknownNameError(f"The model predicts no '{name}' to show. {suggestion(name, columns)}")

    def draw(name: str, axes: Axes) -> None:
        values, colours = np.ma.masked_invalid(columns[name]), "magma_r" if name.endswith("_se") else "viridis"
        key = Key("", Normalize(float(values.min()), float(values.max())), colormaps[colours])
        key = Key("", Normalize(0, 1)) if name == "p_exceed" else key
        axes.set_title(_title(name, exceed))
        chart.draw(columns[name], key, axes)

    return [partial(draw, name) for name in names]


def _title(column: str, exceed: float | None) -> str:
    if column == "p_exceed":
        return f"Probability that the mean exceeds {exceed:g}"
    titles = {"eta": "Linear predictor", "effective_se": "Standard error of the linear predictor"}
    return titles.get(column, column.replace("_", ", ").capitalize() + " limit" * column.endswith(("_lower", "_upper")))


def _require_one_row_each(places: pd.DataFrame, positions: Ints, what: str) -> None:
    if (is_repeated := places.duplicated().to_numpy()).any():
        raise DataContractError(
            f"A map needs one row for each {what}, but row {positions[is_repeated.argmax()]} repeats an earlier one. "
            "Choose the rows of one time or group."
        )
