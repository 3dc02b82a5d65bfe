"""This module reads the outlines of areas from mappings, GeoPandas objects or GeoJSON."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.path import Path

from nestla.data.column import Column
from nestla.errors import ArgumentTypeError, ModelValidationError
from nestla.numerics.arrays import Floats, Ints

_FORMS = (
    "geometry is a mapping from each area to its outline, a GeoSeries or GeoDataFrame indexed by area, or a GeoJSON "
    "FeatureCollection whose features have the areas as ids"
)


class Outlines:
    """The areas' outlines as Matplotlib paths, largest first, so that none is drawn over an enclave."""

    def __init__(self, geometry: Any) -> None:
        if isinstance(geometry, Mapping) and geometry.get("type") == "FeatureCollection":
            geometry = {feature.get("id"): feature for feature in geometry.get("features", ())}
        geometry = getattr(geometry, "geometry", geometry)
        if not isinstance(geometry, Mapping | pd.Series):
            raise ArgumentTypeError(f"{_FORMS}, not a {type(geometry).__name__}.")
        shapes = [(area, _path(area, shape)) for area, shape in geometry.items() if shape is not None]
        if not shapes:
            raise ModelValidationError(f"{_FORMS}. This one has no outlines.")
        shapes.sort(key=lambda pair: -np.ptp(pair[1].vertices, axis=0).prod())
        self.areas = Column.from_series("geometry", pd.Series([area for area, _ in shapes]))
        self.paths = [path for _, path in shapes]

    def places_among(self, levels: pd.Index) -> Ints:
        """Return the position of each outline's area in `levels`, or -1 if it is absent."""
        return self.areas.match(levels)

    @property
    def aspect(self) -> float:
        """Return the map's aspect ratio.

        Coordinates within the range of longitude and latitude are taken as degrees, unless they start at the origin.
        """
        points = np.concatenate([np.asarray(path.vertices) for path in self.paths])
        low, high = points.min(axis=0), points.max(axis=0)
        are_degrees = (np.abs([low, high]) <= (360, 90)).all() and np.abs(low).max() > 1
        return float(1 / np.cos(np.radians((low[1] + high[1]) / 2))) if are_degrees else 1.0


def _path(area: object, shape: Any) -> Path:
    try:
        rings = [Path(np.vstack([ring, ring[:1]]), closed=True) for ring in _rings(shape)]
    except (TypeError, ValueError, KeyError, IndexError):
        rings = []
    if not rings:
        raise ModelValidationError(
            f"The outline of '{area}' must be a polygon: a list of (x, y) points, a list of those, or a GeoJSON shape."
        )
    return Path.make_compound_path(*rings)


def _rings(shape: Any) -> Iterator[Floats]:
    """Yield each ring of a shape as its points (points, 2)."""
    shape = getattr(shape, "__geo_interface__", shape)
    if isinstance(shape, Mapping):
        yield from _rings(shape.get("geometry") or shape.get("geometries") or shape["coordinates"])
    elif isinstance(shape[0], Mapping) or not np.isscalar(shape[0][0]):
        for part in shape:
            yield from _rings(part)
    else:
        yield np.array(shape, dtype=np.float64)[:, [0, 1]]
