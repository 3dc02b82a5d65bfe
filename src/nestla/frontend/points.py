"""This module defines `nestla.fit_points`, which fits a log-Gaussian Cox process (Møller et al. 1998)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nestla.arguments import as_names, check_number
from nestla.data.cells import Cells
from nestla.data.output import frame_of, table_type
from nestla.data.polygons import read_region, require_inside
from nestla.data.table import Table, column_names
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.families import Poisson
from nestla.formula.expressions import constants_among, names_in
from nestla.formula.parser import parse_right_side
from nestla.formula.tree import name
from nestla.frontend.fit import fit
from nestla.frontend.request import read_effects
from nestla.frontend.sides import RightSide
from nestla.numerics.arrays import Floats
from nestla.results.model import Model
from nestla.terms import Matern, Smooth
from nestla.terms.spatial.plane import EARTH_RADIUS

_COUNT, _AREA = "points", "cell_area"
# The default number of cells for each point, and its limits. More place the points more exactly, and slow the fit.
_CELLS_PER_POINT, _FEWEST_CELLS, _MOST_CELLS = 10, 4_000, 100_000
_KILOMETRES_PER_DEGREE = math.radians(EARTH_RADIUS)
_OPTIONS = ("terms", "priors", "graphs", "hyperparameters", "method", "threads")


class PointModel(Model):
    """A model that `nestla.fit_points` has fitted. `cells` is the table that it was fitted to, which is not saved.

    That table has the columns `points` and `cell_area`, and is the one to pass to `sample`.
    """

    cells: pd.DataFrame


def fit_points(
    points: Any,
    formula: str,
    *,
    window: Any,
    covariates: Any = None,
    coordinates: Sequence[str] | None = None,
    cell: float | None = None,
    **options: Any,
) -> PointModel:
    """Fit the intensity of a point pattern. The `mean` that it predicts is the expected points per unit of area.

    Args:
        points: A table with the coordinates of each point.
        formula: The log intensity, as in `"~ elevation + matern(x, y)"`.
        window: The polygon that was searched for points, in any form that `geometry=` takes.
        covariates: A table of locations with the formula's other columns, which are read at the nearest one.
        coordinates: The two columns, by default those of the formula's `matern`, or else of its smooth of two.
        cell: The side of the cells within which the intensity is taken as constant, in the coordinates' unit. By
            default there are ten cells for each point, from 4,000 to 100,000. Each is nearest to one location of
            `covariates`.
        options: `terms`, `priors`, `graphs`, `hyperparameters`, `method` and `threads`, as in `fit`.
    """
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise ModelValidationError(f"A point pattern cannot use {listing(unknown)}. It takes {listing(_OPTIONS)}.")
    if not isinstance(formula, str) or formula.rpartition("~")[0].strip():
        raise ModelValidationError("A point pattern has no response, so its formula is like '~ z + matern(x, y)'.")
    side = RightSide.read(parse_right_side(formula))
    side.terms += read_effects(options.get("terms", ()))
    axes, are_degrees = _axes(side, coordinates)
    region, places = read_region(window, "the window"), _places(points, axes, "points")
    require_inside(region, places, np.arange(len(places)), "the window")
    table = _covariates(covariates, axes, side)
    sites = table[axes].to_numpy(np.float64)
    count = np.clip(_CELLS_PER_POINT * len(places), _FEWEST_CELLS, _MOST_CELLS)
    # A long and thin window would otherwise need a huge grid around it.
    default = math.sqrt(max(region.area, region.envelope.area / 10) / count)
    cells = Cells.of(region, default if cell is None else check_number(cell, "cell", 0), sites)
    centres, areas = cells.centres(), cells.areas()
    if are_degrees:
        areas *= _KILOMETRES_PER_DEGREE**2 * np.cos(np.radians(centres[:, 1]))
    table = table.iloc[cells.sites].reset_index(drop=True) if len(table) else pd.DataFrame()
    table = table.assign(**dict(zip(axes, centres.T, strict=True)), **{_AREA: areas, _COUNT: cells.tally(places)})
    family = Poisson(exposure=name(_AREA))
    fitted = fit(table, f"{_COUNT} ~ {formula.rpartition('~')[2].strip()}", family=family, **options)
    vars(model := PointModel.__new__(PointModel)).update(vars(fitted))
    model.cells, model._trained_on = table, table_type(points) or "dict"
    model._notes.append(f"The {len(places):,} points are counted in {len(table):,} cells of the window.")
    return model


def _axes(side: RightSide, given: Sequence[str] | None) -> tuple[list[str], bool]:
    """Return the names of the two coordinates, and whether a field reads them as degrees."""
    fields = [term for term in side.all_terms if isinstance(term, Matern) and len(term.coordinates) == 2]
    smooths = [term for term in side.all_terms if isinstance(term, Smooth) and len(term.inputs) == 2 and not term.by]
    pairs = {tuple(names_in(*term.inputs[:2])) for term in fields or smooths}
    axes = as_names(given, "coordinates") if given is not None else list(*pairs) if len(pairs) == 1 else []
    if len(set(axes)) != 2 or len(axes) != 2:
        raise ModelValidationError(
            "A point pattern needs two coordinates. Add one spatial term, such as matern(x, y), or name them, as in "
            "coordinates=['x', 'y']."
        )
    return list(axes), any(term.lonlat or term.sphere for term in fields)


def _places(data: Any, axes: list[str], what: str) -> Floats:
    """Return the coordinates (n, 2) of a table's rows."""
    table = Table.read(data, axes)
    if not len(table):
        raise DataContractError(f"The table of {what} has no rows.")
    for axis in axes:
        is_valid = ~table[axis].missing & np.isfinite(table[axis].numbers())
        table.require(is_valid, table[axis], f"The {what} need finite coordinates")
    return np.column_stack([table[axis].numbers() for axis in axes])


def _covariates(covariates: Any, axes: list[str], side: RightSide) -> pd.DataFrame:
    """Return the coordinates of the covariates' locations, with the other columns that the formula reads."""
    available = [] if covariates is None else column_names(covariates)
    known = {*axes, *(each for each in constants_among(*side.inputs) if each not in available)}
    needed = [each for each in names_in(*side.inputs) if each not in known]
    if taken := {_COUNT, _AREA} & {*needed, *axes}:
        raise ModelValidationError(f"The cells of a point pattern have their own {listing(taken)}. Rename that column.")
    if lacking := [each for each in needed if each not in available]:
        raise DataContractError(
            f"A point pattern needs {listing(lacking)} all over the window, and not only at its points. Pass "
            f"covariates=, a table of locations with {listing([*axes, *lacking])}."
        )
    if not needed:
        return pd.DataFrame(columns=axes)
    is_repeated = pd.DataFrame(_places(covariates, axes, "covariates")).duplicated().to_numpy()
    if is_repeated.any():
        raise DataContractError(f"Row {is_repeated.argmax()} of the covariates repeats an earlier location.")
    # A raster is often blank beyond the window, so the nearest location is the nearest that has values.
    if not len(table := frame_of(covariates, axes + needed).dropna()):
        raise DataContractError(f"No row of the covariates has a value for each of {listing(needed)}.")
    return table
