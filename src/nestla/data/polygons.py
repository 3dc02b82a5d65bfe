"""Read polygons from lists of points, GeoJSON, or Shapely and GeoPandas objects.

Shapely is imported where it is used, since most models have no polygon and it would slow every start.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nestla.errors import DataContractError, ModelValidationError, plural
from nestla.numerics.arrays import Floats, Ints, Mask, require

Polygon = Any  # a Shapely polygon or multipolygon

# A point this far outside a polygon, as a share of its perimeter, is on its edge. It need only exceed rounding.
_ON_THE_EDGE = 1e-9


def shapes_by_area(geometry: Any) -> Mapping[Any, Any] | pd.Series | None:
    """Return the shape of each area in a mapping, GeoSeries, GeoDataFrame or FeatureCollection, and otherwise None."""
    if isinstance(geometry, Mapping) and geometry.get("type") == "FeatureCollection":
        return {feature.get("id", row): feature for row, feature in enumerate(geometry.get("features", ()))}
    geometry = getattr(geometry, "geometry", geometry)
    is_one_shape = isinstance(geometry, Mapping) and isinstance(geometry.get("type"), str)
    return geometry if isinstance(geometry, Mapping | pd.Series) and not is_one_shape else None


def rings_of(shape: Any, what: str) -> list[Floats]:
    """Return each ring of a shape as its points (points, 2). An error starts with `what`."""
    try:
        rings = list(_rings(shape))
    except (TypeError, ValueError, KeyError, IndexError):
        rings = []
    if not rings:
        raise ModelValidationError(
            f"{what} must be a polygon: a list of (x, y) points, a list of those, or a GeoJSON or Shapely shape."
        )
    return rings


def _rings(shape: Any) -> Iterator[Floats]:
    shape = getattr(shape, "__geo_interface__", shape)
    if isinstance(shape, Mapping):
        yield from _rings(shape.get("geometry") or shape.get("geometries") or shape["coordinates"])
    elif isinstance(shape, str):
        raise TypeError
    elif hasattr(shape[0], "__geo_interface__") or isinstance(shape[0], Mapping) or not np.isscalar(shape[0][0]):
        for part in shape:
            yield from _rings(part)
    else:
        yield np.array(shape, dtype=np.float64)[:, [0, 1]]


def read_polygon(shape: Any, what: str) -> Polygon:
    """Return a shape as a valid polygon, in which a ring that lies within another is a hole."""
    import shapely

    if isinstance(shape, shapely.Polygon | shapely.MultiPolygon) and shape.area:
        return _valid(shape, what)
    polygon = shapely.Polygon()
    for number, points in enumerate(rings := rings_of(shape, what)):
        ring = f"Ring {number} of {what[0].lower()}{what[1:]}" if rings[1:] else what
        if (bad := np.flatnonzero(~np.isfinite(points).all(axis=1))).size:
            raise ModelValidationError(f"{ring} needs finite coordinates, but row {bad[0]} of its points has none.")
        if len(np.unique(points, axis=0)) < 3:
            raise ModelValidationError(f"{ring} needs three or more different points.")
        if (own := _valid(shapely.Polygon(points), ring)).overlaps(polygon) and not own.covers(polygon):
            raise ModelValidationError(f"{ring} crosses an earlier one. A hole must lie within its polygon.")
        polygon = polygon.symmetric_difference(own)
    if polygon.is_empty:
        raise ModelValidationError(f"{what} has no area.")
    return polygon


def _valid(polygon: Polygon, what: str) -> Polygon:
    import shapely

    if polygon.is_valid:
        return polygon
    problem, _, place = shapely.is_valid_reason(polygon).rstrip("]").partition("[")
    where = np.array(place.split(), dtype=np.float64)[:2]
    row = np.square(shapely.get_coordinates(polygon) - where).sum(axis=1).argmin()
    raise ModelValidationError(
        f"{what} is not a valid polygon: {problem.lower()} at ({where[0]:.6g}, {where[1]:.6g}), nearest to row {row} "
        "of its points. List them in order around it, or mend it with shapely.make_valid."
    )


def read_areas(shapes: Mapping[Any, Any] | pd.Series, what: str) -> list[Polygon]:
    """Return the valid polygon of each area. An error names its row in `what`."""
    return [
        read_polygon(shape, f"The shape of '{area}', in row {row} of {what},")
        for row, (area, shape) in enumerate(shapes.items())
    ]


def touching(areas: list[Polygon]) -> Ints:
    """Return both ends (2, links) of each pair of areas that share a point, in both orders. It is queen contiguity."""
    import shapely

    tolerance = _ON_THE_EDGE * float(np.median(shapely.length(areas)))
    return np.asarray(shapely.STRtree(areas).query(areas, "dwithin", tolerance), dtype=np.int64)


def read_region(geometry: Any, what: str) -> Polygon:
    """Return one polygon from a shape, or from the union of the shapes of several areas."""
    import shapely

    if (shapes := shapes_by_area(geometry)) is None or not len(shapes):
        return read_polygon(geometry, what[0].upper() + what[1:])
    return shapely.union_all(read_areas(shapes, what))


def is_inside(region: Polygon, points: Floats) -> Mask:
    """Return whether each of `points` (n, 2) lies in a region or on its edge."""
    import shapely

    region = prepared(region)
    inside = shapely.intersects_xy(region, points)
    inside[~inside] = shapely.dwithin(region, shapely.points(points[~inside]), _ON_THE_EDGE * region.length)
    return np.asarray(inside)


def prepared(region: Polygon) -> Polygon:
    """Return a copy of a region with an index of its edges. Threads could not share one."""
    import shapely

    shapely.prepare(region := shapely.from_wkb(region.wkb))
    return region


def require_inside(region: Polygon, points: Floats, positions: Ints, what: str) -> None:
    """Raise an error unless all `points` (n, 2) lie in a region. `positions` (n,) number their rows."""
    if (outside := np.flatnonzero(~is_inside(region, points))).size:
        x, y = points[outside[0]]
        raise DataContractError(
            f"Every point must lie within {what}, but that fails for {plural(outside.size, 'row')} (first: ({x:.6g}, "
            f"{y:.6g}) in row {positions[outside[0]]}). Check that the two have the same units and order of "
            "coordinates, or leave those rows out."
        )


def from_hex(text: str) -> Polygon:
    """Return the polygon that some hexadecimal well-known binary spells."""
    import shapely

    polygon = shapely.from_wkb(text, on_invalid="ignore")
    require(isinstance(polygon, shapely.Polygon | shapely.MultiPolygon), "it is no polygon")
    return polygon
