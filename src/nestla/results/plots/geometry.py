"""This module reads the outlines of areas from mappings, GeoPandas objects or GeoJSON."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.path import Path

from nestla.data.column import Column
from nestla.data.polygons import rings_of, shapes_by_area
from nestla.errors import ArgumentTypeError, ModelValidationError
from nestla.numerics.arrays import Floats, Ints
from nestla.results.effects.grid import unwrapped

_FORMS = (
    "geometry is a mapping from each area to its outline, a GeoSeries or GeoDataFrame indexed by area, or a GeoJSON "
    "FeatureCollection whose features have the areas as ids"
)


class Outlines:
    """The areas' outlines as Matplotlib paths, largest first, so that none is drawn over an enclave."""

    def __init__(self, geometry: Any) -> None:
        if (by_area := shapes_by_area(geometry)) is None:
            raise ArgumentTypeError(f"{_FORMS}, not a {type(geometry).__name__}.")
        named = [(area, shape) for area, shape in by_area.items() if shape is not None]
        if not (shapes := [(area, rings_of(shape, f"The outline of '{area}'")) for area, shape in named]):
            raise ModelValidationError(f"{_FORMS}. This one has no outlines.")
        shapes.sort(key=lambda pair: -max(np.ptp(ring, axis=0).prod() for ring in pair[1]))
        self.areas = Column.from_series("geometry", pd.Series([area for area, _ in shapes]))
        self._rings = [rings for _, rings in shapes]
        points = np.concatenate([ring for rings in self._rings for ring in rings])
        low, high = points.min(axis=0), points.max(axis=0)
        # Coordinates within the range of longitude and latitude are taken as degrees, unless they start at the origin.
        are_degrees = (np.abs([low, high]) <= (360, 90)).all() and np.abs(low).max() > 1
        self.aspect = aspect_at(low[1], high[1]) if are_degrees else 1.0
        across = unwrapped(points[:, 0]) if are_degrees else points[:, 0]
        self._meridian = (across.min() + across.max()) / 2 if across.max() > high[0] else None

    @classmethod
    def of_any(cls, geometry: Any) -> "Outlines":
        """Return the outlines of several areas, or of one shape."""
        return cls({"geometry": geometry} if shapes_by_area(geometry) is None else geometry)

    def places_among(self, levels: pd.Index) -> Ints:
        """Return the position of each outline's area in `levels`, or -1 if it is absent."""
        return self.areas.match(levels)

    @property
    def paths(self) -> list[Path]:
        return [_path(rings, self._meridian) for rings in self._rings]

    def joined(self, meridian: float | None) -> Path:
        """Return all the outlines as one path, with any longitudes written about a central `meridian`."""
        return Path.make_compound_path(*(_path(rings, meridian) for rings in self._rings))


def aspect_at(south: float, north: float) -> float:
    """Return the aspect ratio of a map in degrees."""
    return float(1 / np.cos(np.radians((south + north) / 2)))


def _path(rings: list[Floats], meridian: float | None) -> Path:
    """Return the rings as a path. Holes run clockwise and the others anticlockwise, as Matplotlib needs to fill it."""
    if meridian is not None:
        rings = [ring - [360 * np.round((ring[:, 0].mean() - meridian) / 360), 0] for ring in rings]
    paths = [Path(np.vstack([ring, ring[:1]]), closed=True) for ring in rings]
    firsts = np.array([ring.mean(axis=0) * 1e-9 + ring[0] * (1 - 1e-9) for ring in rings])
    depths = sum(path.contains_points(firsts) & (np.arange(len(rings)) != k) for k, path in enumerate(paths))
    for k, (x, y) in enumerate((ring - ring[0]).T for ring in rings):
        if (x @ np.roll(y, -1) > y @ np.roll(x, -1)) == np.asarray(depths)[k] % 2:
            paths[k] = Path(np.vstack([rings[k][:1], rings[k][::-1]]), closed=True)
    return Path.make_compound_path(*paths)
