"""Read the coordinates of a field as points on a line or in a plane."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require
from nestla.terms.training import Training
from nestla.terms.variables import Covariate
from nestla.terms.view import Dimension

_EARTH_RADIUS = 6371.0088  # the mean, in kilometres


class Plane:
    """The space in which a field lives.

    Longitudes and latitudes become kilometres, by the azimuthal equidistant projection about the data's centre.
    """

    def __init__(self, axes: Sequence[Covariate], frame: Floats | None) -> None:
        """Take the axes, and for degrees a `frame` (3, 3) whose rows point east, north and up at the map's centre."""
        require(frame is None or (frame.shape == (3, 3) and len(axes) == 2), "a projection needs two axes and a frame")
        self.axes, self.frame = axes, frame
        self.names = [axis.name for axis in axes] if frame is None else ["km east", "km north"]

    @classmethod
    def learn(cls, coordinates: Sequence[Node], lonlat: bool, data: Training) -> Self:
        flat = cls([Covariate.learn(node, data) for node in coordinates], None)
        if not lonlat:
            return flat
        x, y, z = data.observed.gather(lambda part: flat._on_sphere(flat._read(part)).sum(axis=0), np.add)
        lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        east, up = np.array([-np.sin(lon), np.cos(lon), 0]), flat._on_sphere(np.degrees([[lon, lat]]))[0]
        return cls(flat.axes, np.stack([east, np.cross(up, east), up]))

    def points(self, table: Table) -> Floats:
        """Return the rows' projected coordinates, with shape (n, dimension)."""
        return self.projected(self._read(table))

    def projected(self, coordinates: Floats) -> Floats:
        """Return `coordinates` (n, dimension) in kilometres if they are degrees, and otherwise unchanged."""
        if self.frame is None:
            return coordinates
        east, north, up = self.frame @ self._on_sphere(coordinates).T
        distance, bearing = _EARTH_RADIUS * np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.column_stack([distance * np.cos(bearing), distance * np.sin(bearing)])

    def dimensions(self) -> list[Dimension]:
        return [axis.dimension() for axis in self.axes]

    def _read(self, table: Table) -> Floats:
        return np.column_stack([axis.values(table) for axis in self.axes])

    def _on_sphere(self, degrees: Floats) -> Floats:
        """Return the unit vectors (n, 3) of longitudes and latitudes in `degrees` (n, 2)."""
        for axis, values, kind, limit in zip(self.axes, degrees.T, ("longitude", "latitude"), (360, 90), strict=True):
            for value in values[np.abs(values) > limit]:
                raise DataContractError(
                    f"With lonlat, '{axis.name}' must be a {kind} in degrees, but it has {value:g}."
                )
        lon, lat = np.radians(degrees).T
        return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
