"""This module lays out the points at which a term is evaluated."""

import math
from collections.abc import Mapping
from datetime import tzinfo
from typing import NamedTuple

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.formula.expressions import evaluate, standing_for
from nestla.numerics.arrays import Floats, Ints, evenly
from nestla.numerics.runtime.memory import require_memory
from nestla.results.prediction.given_rows import no_rows
from nestla.terms.view import Dimension, View

# More points give a smoother picture, and a longer table.
_CURVE_POINTS = 200
_POINTS_PER_LANDMARK = 4  # of a curve that has many knots
_SURFACE_POINTS = 50  # along each side
_SLICES = 3  # of each dimension beyond a surface's two
# Higher limits show more of a term, until the parts of its picture cannot be told apart.
_MOST_TIMES = 3000
_MOST_CURVES = 60
_MOST_PANELS = 6
_WIDE_GAP = 45  # degrees. With no wider gap between them, longitudes cover the globe, and keep the user's seam.


class Grid(NamedTuple):
    """A grid holds every combination of some dimensions' values. The last dimension varies fastest."""

    dimensions: list[Dimension]
    values: list[pd.Index]

    @classmethod
    def of(cls, view: View, rows: Table | None) -> "Grid":
        numbers = [dimension for dimension in view.dimensions if dimension.kind == "number"]

        def values(dimension: Dimension) -> pd.Index:
            landmarks = _range_in(rows, dimension, view.name) if dimension.values is None else dimension.values
            if dimension.kind != "number":
                return landmarks
            if len(numbers) == 1:
                return _between(landmarks, max(_CURVE_POINTS, _POINTS_PER_LANDMARK * len(landmarks)))
            if dimension.axis == "longitude":  # It may cross the date line, and is then written as the rows are.
                west, east = landmarks
                across = _between(pd.Index([west, east + 360 * (east < west)]), _SURFACE_POINTS)
                return across - 360 * (across > (360 if east >= 0 else 180)) * (east < west)
            if any(dimension is first for first in numbers[:2]):
                return _between(landmarks[[0, -1]], _SURFACE_POINTS)
            return _between(landmarks, 2 * _SLICES + 1)[1::2]

        return cls(view.dimensions, list(map(values, view.dimensions)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.values))

    @property
    def _codes(self) -> Ints:
        return np.indices(self.shape).reshape(len(self.shape), -1)

    def of_kind(self, *kinds: str) -> list[int]:
        return [axis for axis, dimension in enumerate(self.dimensions) if dimension.kind in kinds]

    def table(self) -> Table:
        """Return the grid as a table of covariates. A multiplier that is also a covariate varies as the covariate."""
        size, columns = math.prod(self.shape), {}
        require_memory(40 * size, f"A term at {size:,} points")
        for dimension, values, codes in zip(self.dimensions, self.values, self._codes, strict=True):
            assert dimension.expression
            key = (
                dimension.expression.text if dimension.expression.kind == "name" else standing_for(dimension.expression)
            )
            columns[key] = Column.from_series(dimension.name, pd.Series(values)).take(codes)
        return Table(columns, np.arange(size))

    def columns(self, zones: Mapping[str, tzinfo | None]) -> dict[str, pd.Index]:
        """Return the columns that label the points, with dates converted from UTC to their column's time zone."""
        columns = {}
        for dimension, values, codes in zip(self.dimensions, self.values, self._codes, strict=True):
            zone = zones.get(str(dimension.expression.value)) if dimension.expression else None
            if zone and isinstance(values, pd.DatetimeIndex) and not values.tz:
                values = values.tz_localize("UTC").tz_convert(zone)
            if dimension.kind != "multiplier":
                columns[dimension.name] = values[codes]
        return columns

    def observed(self, axis: int) -> int:
        """Return how many of a dimension's values come before any forecast."""
        last = self.dimensions[axis].last_observed
        return self.shape[axis] if last is None else last + 1

    def is_forecast(self) -> np.ndarray:
        return np.any([codes >= self.observed(axis) for axis, codes in enumerate(self._codes)], axis=0)

    def shown_along(self, mapped: int | None) -> list[int]:
        """Return the dimensions that a panel's own axes show: a map's areas, a surface's two, or a curve's one."""
        return [mapped] if mapped is not None else self.of_kind("number")[:2] or self.of_kind("time")[-1:]

    def for_picture(self, mapped: int | None) -> "Grid":
        """Return the grid thinned to as many curves, panels and times as a picture can show."""
        along, thinned = self.shown_along(mapped), Grid(list(self.dimensions), list(self.values))
        most = _MOST_CURVES if len(along) == 1 and mapped is None else _MOST_PANELS
        for axis, dimension in enumerate(self.dimensions):
            if axis not in along:
                kept = evenly(self.observed(axis), most if along else _MOST_TIMES)
                most = max(most // kept.size, 1)
            elif dimension.kind == "time":
                kept = np.union1d(evenly(self.shape[axis], _MOST_TIMES), self.observed(axis) - 1)
            else:
                continue
            last = int(np.searchsorted(kept, self.observed(axis))) - 1
            thinned.dimensions[axis], thinned.values[axis] = (
                dimension._replace(last_observed=last),
                self.values[axis][kept],
            )
        return thinned


def _range_in(rows: Table | None, dimension: Dimension, term: str) -> pd.Index:
    if rows is None:
        raise no_rows(f"the range of '{term}'")
    assert dimension.expression
    column = evaluate(dimension.expression, rows)
    values = column.values if column.kind == "date" else column.numbers()
    order = unwrapped(values) if dimension.axis == "longitude" else values
    return pd.Index([values[order.argmin()], values[order.argmax()]])


def unwrapped(longitudes: Floats) -> Floats:
    """Return longitudes (n,) with 360 added to any that lie east of a seam, so that they span the least angle."""
    distinct = np.unique(longitudes)
    gaps = np.diff(distinct, prepend=distinct[-1] - 360)
    return longitudes + 360 * (longitudes < distinct[gaps.argmax()]) * (gaps.max() > max(gaps[0], _WIDE_GAP))


def _between(landmarks: pd.Index, count: int) -> pd.Index:
    """Return `count` points, with equally many between each landmark and the next."""
    ends = landmarks.to_numpy()
    lengths: Floats = (ends - ends[0]) / (ends[-1] - ends[0])
    shares = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, ends.size), lengths)
    return pd.Index(np.minimum(ends[0] + shares * (ends[-1] - ends[0]), ends[-1]))
