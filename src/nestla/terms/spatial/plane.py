"""Read the coordinates of a field as points on a line, in a plane or on a sphere."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from nestla.data.polygons import Polygon
from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, require
from nestla.terms.training import Training
from nestla.terms.variables import Covariate
from nestla.terms.view import Dimension

EARTH_RADIUS = 6371.0088  # the mean, in kilometres
_LIMITS = {"longitude": 360, "latitude": 90}
# A polygon's edges are cut to this many degrees before they are projected. Shorter ones bend more truly, and are more.
_STRAIGHT_DEGREES = 0.25


class Plane:
    """The space in which a field lives.

    Longitudes and latitudes become kilometres, by the azimuthal equidistant projection about the data's centre. On a
    sphere they become three coordinates, about the centre of the earth.
    """

    def __init__(self, axes: Sequence[Covariate], frame: Floats | None, is_sphere: bool = False) -> None:
        """Take the axes, and for a projection a `frame` (3, 3) whose rows point east, north and up at its centre."""
        require(frame is None or (frame.shape == (3, 3) and len(axes) == 2), "a projection needs two axes and a frame")
        self.axes, self.frame, self.is_sphere = axes, frame, is_sphere
        self.are_degrees = is_sphere or frame is not None
        self.names = [axis.name for axis in axes] if frame is None else ["km east", "km north"]

    @classmethod
    def learn(cls, coordinates: Sequence[Node], lonlat: bool, sphere: bool, data: Training) -> Self:
        axes = [Covariate.learn(node, data) for node in coordinates]
        if sphere or not lonlat:
            return cls(axes, None, sphere)
        x, y, z = data.observed.gather(lambda part: cls(axes, None, True).points(part).sum(axis=0), np.add)
        lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        east, up = np.array([-np.sin(lon), np.cos(lon), 0]), _unit_vectors(np.degrees([[lon, lat]]))[0]
        return cls(axes, np.stack([east, np.cross(up, east), up]))

    def read(self, table: Table) -> Floats:
        """Return the rows' coordinates as they are written, with shape (n, axes)."""
        return np.column_stack([axis.values(table) for axis in self.axes])

    def points(self, table: Table) -> Floats:
        """Return the rows' projected coordinates, with shape (n, coordinates)."""
        return self.projected(self.read(table), "of the table", table.positions)

    def projected(self, coordinates: Floats, source: str, positions: Ints | None = None) -> Floats:
        """Return `coordinates` (n, axes) in kilometres if they are degrees, and otherwise unchanged.

        An error gives a row's place among `positions` (n,), and then its `source`.
        """
        if not self.are_degrees:
            return coordinates
        for axis, values, (kind, limit) in zip(self.axes, coordinates.T, _LIMITS.items(), strict=True):
            for row in np.flatnonzero(np.abs(values) > limit):
                raise DataContractError(
                    f"'{axis.name}' must be a {kind} in degrees, from -{limit} to {limit}, but it is {values[row]:g} "
                    f"in row {row if positions is None else positions[row]} {source}. The longitude comes first."
                )
        if self.frame is None:
            return EARTH_RADIUS * _unit_vectors(coordinates)
        east, north, up = self.frame @ _unit_vectors(coordinates).T
        distance, bearing = EARTH_RADIUS * np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.column_stack([distance * np.cos(bearing), distance * np.sin(bearing)])

    def projected_polygon(self, polygon: Polygon) -> Polygon:
        import shapely

        if not self.are_degrees:
            return polygon
        self.projected(shapely.get_coordinates(polygon), "of the boundary's points")
        bent = shapely.transform(polygon.segmentize(_STRAIGHT_DEGREES), lambda points: self.projected(points, ""))
        # Parts that the date line divided now meet, to within rounding.
        return shapely.union_all(shapely.make_valid(shapely.get_parts(bent), method="structure"), grid_size=1e-9)

    def dimensions(self) -> list[Dimension]:
        kinds: Iterable[Any] = _LIMITS if self.are_degrees else ["planar"] * 2 if len(self.axes) == 2 else [None]
        return [axis.dimension()._replace(axis=kind) for axis, kind in zip(self.axes, kinds, strict=True)]


def _unit_vectors(degrees: Floats) -> Floats:
    """Return the points (n, 3) on the unit sphere that have the longitudes and latitudes `degrees` (n, 2)."""
    lon, lat = np.radians(degrees).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
