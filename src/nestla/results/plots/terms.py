"""This module chooses the panels for each term, by the dimensions that the term varies along."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError, listing
from nestla.formula.expressions import can_evaluate, evaluate
from nestla.numerics.arrays import scattered
from nestla.results.effects.grid import Grid
from nestla.results.effects.terms import Band, Component, Effect, effects_on
from nestla.results.plots.geometry import Outlines
from nestla.results.plots.panels import Key, Scale, caterpillar, cells, choropleth, curves, surface
from nestla.results.plots.style import GREY, Panel, text

_MOST_ROWS = 2000  # A larger sample marks where the data lie more fully, and is slower.
_NO_EDF = 0.005  # A term with less edf is labelled as shrunk to zero. A higher value could hide a faint effect.


def term_panels(
    fit: Fit, components: Sequence[Component], rows: Table | None, band: Band, geometry: Any = None
) -> list[Panel]:
    """Return the panels of the components, as maps where `geometry` outlines their areas."""
    outlines = None if geometry is None else Outlines(geometry)
    grids = [Grid.of(component.view, rows) for component in components]
    mapped = _mapped(grids, outlines) if outlines else [None] * len(grids)
    laid_out = [
        (component, grid.for_picture(axis) if component.view.labels is None else grid)
        for component, grid, axis in zip(components, grids, mapped, strict=True)
    ]
    sample = rows and rows.take(scattered(len(rows), _MOST_ROWS))
    effects = zip(effects_on(fit, laid_out, rows, band), mapped, strict=True)
    return [panel for each, axis in effects for panel in _panels(fit, each, sample, outlines, axis)]


def _mapped(grids: Sequence[Grid], outlines: Outlines) -> list[int | None]:
    """Return the dimension of each term to draw as a map, or None.

    That is its areas or, if no term has areas, a factor whose levels all have outlines.
    """
    kind = "area" if any(grid.of_kind("area") for grid in grids) else "level"

    def is_outlined(levels: pd.Index) -> bool:
        found = np.setdiff1d(outlines.places_among(levels), -1).size
        return found > 0 if kind == "area" else found == len(levels)

    mapped = [next((axis for axis in grid.of_kind(kind) if is_outlined(grid.values[axis])), None) for grid in grids]
    if all(axis is None for axis in mapped):
        raise ModelValidationError(
            f"No term has the areas that geometry outlines, which are {listing(outlines.areas.labels(), 5)}. "
            "Its keys or its index must be the areas' names."
        )
    return mapped


def _panels(
    fit: Fit, effect: Effect, rows: Table | None, outlines: Outlines | None, mapped: int | None
) -> Iterator[Panel]:
    """Yield a panel for each combination of the dimensions that one panel cannot show."""
    grid, view = effect.grid, effect.component.view
    levels = grid.of_kind("level", "area", "time")
    along = grid.shown_along(mapped)
    is_curve = mapped is None and len(along) == 1
    shown = [*[axis for axis in levels if axis not in along][: int(is_curve)], *along] if along else levels[:2]
    apart = [axis for axis in range(len(grid.shape)) if axis not in shown]
    numbers = effect.numbers.reshape(-1, *grid.shape).transpose(*np.add(apart, 1).astype(int), 0, *np.add(shown, 1))
    scales = [_scale(grid, axis, rows) for axis in shown]
    # A term that is shrunk to zero gets a minimum axis range, so that its remainder does not look like an effect.
    placed = effect.component.placed
    has_vanished = (
        placed.block.role != "fixed" and placed.block.is_testable and bool(fit.edf[placed.coefficients].sum() < _NO_EDF)
    )
    least = float(0.1 * fit.structure.units[placed.coefficients.start] * has_vanished)
    is_coefficient = placed.block.role == "fixed" and view.dimensions[0].expression is None
    if is_coefficient:
        scales[0] = scales[0]._replace(values=scales[0].values.map(_levels_only))
    scale = _predictor_scale(fit, placed.predictor)
    meaning = "Coefficient" if is_coefficient or grid.of_kind("panel") else f"Effect on {scale}"
    meaning += ",\nfrom the median" * view.is_relative
    meaning += "".join(f"\nper unit of {text(grid.dimensions[axis].name, 16)}" for axis in grid.of_kind("multiplier"))
    meaning += f",\n{view.remark}" * bool(view.remark)
    limit = float(np.nanmax(np.abs(effect.numbers[0]), initial=least)) or 1.0
    key = Key(meaning, Normalize(-limit, limit))

    def draw(place: tuple[int, ...], axes: Axes) -> None:
        own, named = numbers[place], zip(apart, place, strict=True)
        details = [
            ""
            if grid.dimensions[axis].kind == "multiplier"
            else f", {text(grid.dimensions[axis].name, 12)} = {text(grid.values[axis][at], 16)}"
            for axis, at in named
        ]
        details += [", shrunk to zero"] * has_vanished
        axes.set_title(text(view.name, 44 - min(len("".join(details)), 24)) + "".join(details))
        if outlines and mapped is not None:
            choropleth(axes, outlines, scales[0], own[0], key)
        elif is_curve:
            axes.axhline(0, color=GREY, linewidth=0.5, zorder=0)
            curves(axes, scales[-1], own.reshape(len(own), -1, own.shape[-1]), scales[0] if scales[1:] else None)
            axes.set_ylabel(meaning)
            axes.set_ylim(*np.quantile([*axes.get_ylim(), -least, least], [0, 1]))
        elif along:
            surface(axes, scales[0], scales[1], own[0], key)
        elif scales[1:]:
            cells(axes, scales[1], scales[0], own[0].T, key)
        else:
            caterpillar(axes, scales[0], own, placed.block.role != "fixed")
            axes.set_xlabel(meaning)
            axes.set_xlim(*np.quantile([*axes.get_xlim(), -least, least], [0, 1]))

    return (partial(draw, place) for place in np.ndindex(numbers.shape[: len(apart)]))


def _levels_only(coefficient: str) -> str:
    """Shorten `race[T.Black]:job[T.Clerk]` to `Black:Clerk`, since the title names the factors."""
    return re.sub(r"[^:]*\[T\.(.*?)\](?=:|$)", r"\1", coefficient)


def _predictor_scale(fit: Fit, predictor: int) -> str:
    if predictor == 0:
        return fit.family.predictor_scale
    auxiliary = fit.structure.description.predicted[predictor - 1]
    return f"{auxiliary.link} {auxiliary.name}".removeprefix("identity ")


def _scale(grid: Grid, axis: int, rows: Table | None) -> Scale:
    dimension, values = grid.dimensions[axis], None
    if rows and dimension.kind == "number" and dimension.expression and can_evaluate(dimension.expression, rows):
        values = evaluate(dimension.expression, rows).values
    return Scale(dimension.name, grid.values[axis], values, grid.observed(axis), dimension.axis)
