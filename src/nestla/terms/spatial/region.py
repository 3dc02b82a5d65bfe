"""Measure where a field's rows lie, and lay a mesh over them."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy

from nestla.data.polygons import Polygon
from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.spatial.mesh import Mesh
from nestla.terms.spatial.plane import EARTH_RADIUS, Plane
from nestla.terms.spatial.spde import Ellipse
from nestla.terms.spatial.triangulation import bisected, covering, globe
from nestla.terms.training import Training

# The growth of an edge with its distance from the data, in one and two dimensions. More needs fewer vertices, but
# distorts the field near the data.
_GROWTH = (0.1, 0.6)
# The margin around the data, in ranges. The mesh's rim doubles the variance, and a wider margin keeps that further off.
_MARGIN_IN_RANGES = 2
# The rows are counted in at most this many boxes. More see smaller clusters, and take longer to search.
_MOST_BOXES = 2_500
_FINEST_LEVEL = 20  # Three coordinates of so many bits make one key.
# The density of rows is that among this many boxes. More give a more even mesh, and blur the edges of a cluster.
_NEIGHBOURS = 16
_DECIMALS = 6  # The box is rounded, so that the units of the coordinates cannot change the mesh.
_OUTWARDS = np.array([[-1.0], [1.0]])


class Counts(NamedTuple):
    """The occupied `boxes` (k, coordinates) of a grid with 2^`level` to a side, and how many `rows` (k,) each has."""

    level: int
    boxes: Ints
    rows: Floats

    def pooled(self, *others: "Counts") -> "Counts":
        """Return all the counts on the finest grid that has few enough boxes, which no order of the rows changes."""
        every = (self, *others)
        finest = min(each.level for each in every)
        boxes = np.vstack([each.boxes >> (each.level - finest) for each in every])

        def keys(shift: int) -> Ints:
            return (boxes >> shift) @ (1 << _FINEST_LEVEL * np.arange(boxes.shape[1]))

        def are_few(shift: int) -> bool:
            return bool(np.count_nonzero(np.diff(np.sort(keys(shift)))) < _MOST_BOXES)

        shift = bisect_left(range(finest), True, key=are_few)
        distinct, box_of = np.unique(keys(shift), return_inverse=True)
        kept = np.empty((distinct.size, boxes.shape[1]), dtype=np.int64)
        kept[box_of] = boxes >> shift
        return Counts(finest - shift, kept, np.bincount(box_of, np.concatenate([each.rows for each in every])) * 1.0)


class Region:
    """The box around a field's rows. Within, coordinates make its `ellipse` a circle, and the box fit a unit cube."""

    def __init__(self, plane: Plane, bounds: Floats, ellipse: Ellipse, outline: Polygon | None = None) -> None:
        """Take the corners `bounds` (2, coordinates). The box grows to any `outline`, which coarse cells would blur."""
        self._plane, self._bounds, self.ellipse = plane, bounds, ellipse
        self.dimension, self.width = len(plane.axes), float(np.ptp(bounds, axis=0).max())
        self._centre: Floats = np.zeros(3) if plane.is_sphere else bounds.mean(axis=0)
        self._unit = 2 * EARTH_RADIUS if plane.is_sphere else self.width or 1
        margin = min(_MARGIN_IN_RANGES * ellipse.range, self.width)
        self._box, self._outer = (self._scaled(bounds + extra * _OUTWARDS).round(_DECIMALS) for extra in (0, margin))
        if outline:
            around = _bounds(ellipse.rounded(np.array(outline.convex_hull.exterior.coords)[:, :2]))
            self._box = self._outer = self._scaled(around).round(_DECIMALS).clip(*self._outer)

    @classmethod
    def learn(cls, plane: Plane, data: Training) -> Self:
        circle = Ellipse(np.inf)
        return cls(plane, _bounds_of_rows(plane, circle, data), circle)

    def shaped(self, ellipse: Ellipse | None, outline: Polygon | None, data: Training) -> "Region":
        """Return the region for a field whose `ellipse` may be known, and that may have a boundary."""
        bounds = _bounds_of_rows(self._plane, ellipse, data) if ellipse and any(ellipse[1:]) else self._bounds
        return Region(self._plane, bounds, ellipse or self.ellipse, outline)

    def _scaled(self, points: Floats) -> Floats:
        return (points - self._centre) / self._unit

    @property
    def _volume(self) -> float:
        """Return the box's length or area within the unit cube, with no side shorter than a tenth of the longest."""
        sides = np.sort(np.ptp(self._box, axis=0))
        curvature = 1 + (math.pi - 1) * sides[0] if self._plane.is_sphere else 1  # The whole sphere has an area of π.
        return float(np.maximum(sides[-self.dimension :], sides[-1] / 10).prod() * curvature)

    def edge_for(self, vertices: float) -> float:
        """Return the longest edge of a regular mesh that has so many vertices over the box."""
        return self._unit * math.sqrt(self.dimension) * (self._volume / vertices) ** (1 / self.dimension)

    def vertices_for(self, edge: float) -> float:
        """Return the number of vertices over the box in a regular mesh with this longest edge."""
        return (self.edge_for(1) / edge) ** self.dimension

    def counts(self, data: Training) -> Counts:
        """Return the number of rows in each of some small boxes that hold them all."""

        def of_chunk(rows: Table, frequencies: Floats | float) -> Counts:
            points = self._scaled(self.ellipse.rounded(self._plane.points(rows))) + 0.5
            # The offset keeps round coordinates off the edges of boxes, where rounding would move them.
            boxes = (points * 2**_FINEST_LEVEL + 0.37).astype(np.int64).clip(0, 2**_FINEST_LEVEL - 1)
            return Counts(_FINEST_LEVEL, boxes, np.broadcast_to(frequencies, len(rows))).pooled()

        return data.over_chunks(of_chunk, Counts.pooled)

    def regular_mesh(self, edge: float) -> Mesh:
        """Return a mesh with no longer `edge` over the box."""
        size = float(f"{edge / self._unit:.9g}")
        return self._mesh(size, lambda points: self._grown(size * (1 + 1e-9), self._beyond(points) - 1.5 * size))

    def graded_mesh(
        self, counts: Counts, vertices: float, alpha: float, finest: float, coarsest: float
    ) -> tuple[Mesh, Floats]:
        """Return a mesh with about so many `vertices` near the rows, and its edges (k,) at the boxes of `counts`.

        Where rows have a density w, the data resolve detail down to a length of w^(-1/2α), so edges are in proportion
        to that, from the `finest` to the `coarsest`. Gaps in the box have the coarsest.
        """
        d, places = self.dimension, (counts.boxes + 0.5) / 2**counts.level - 0.5
        tree, (finest, coarsest) = (
            scipy.spatial.KDTree(places),
            np.round([finest / self._unit, coarsest / self._unit], 9),
        )
        distances, nearest = tree.query(places, np.arange(min(_NEIGHBOURS, len(places))) + 1)
        radii = np.maximum(distances[:, -1], finest)
        volumes = (2 * radii if d == 1 else math.pi * radii**2) / nearest.shape[1]
        edges = (counts.rows[nearest].mean(axis=1) / volumes) ** (-1 / (2 * alpha))
        volumes *= min(1, self._volume / volumes.sum())  # The neighbourhoods at the rim stick out.
        edges = (edges * math.sqrt(d) * (volumes @ edges**-d / vertices) ** (1 / d)).clip(finest, coarsest)
        rounding = 2 ** (0.5 / d)  # Bisection gives only some sizes, and this takes the nearest.

        def longest_edge(points: Floats) -> Floats:
            (distance, place), beyond = tree.query(points), self._beyond(points)
            near = self._grown(edges[place], np.maximum(distance - radii[place] / 2, beyond - edges[place] / 2))
            return np.minimum(near, self._grown(coarsest, beyond / 2)) * rounding

        usual = float(np.median(edges))
        steps = np.floor(d * np.log2(rounding * edges / usual))
        return self._mesh(usual, longest_edge), self._unit * usual * 2 ** (steps / d)

    def mean_edge(self, mesh: Mesh) -> float:
        """Return the edge of the cell that holds a random point of the box, on average."""
        scaled = Mesh(self._scaled(self.ellipse.rounded(mesh.vertices)), mesh.cells)
        beyond = self._beyond(scaled.vertices)[mesh.cells.T].mean(axis=0)
        edges = scaled.edges[beyond <= beyond.min() + scaled.edges / 10]
        return self._unit * float(np.average(edges, weights=edges**self.dimension))

    def _beyond(self, points: Floats) -> Floats:
        """Return the distance (k,) of `points` (k, coordinates) from the box."""
        return np.asarray(np.linalg.norm(points - points.clip(*self._box), axis=1))

    def _grown(self, edges: Floats | float, distances: Floats) -> Floats:
        return edges + _GROWTH[self.dimension - 1] * distances.clip(0)

    def _mesh(self, usual_edge: float, longest_edge: Callable[[Floats], Floats]) -> Mesh:
        outer = self._outer + 10.0**-_DECIMALS * _OUTWARDS
        mesh = bisected(globe(0.5) if self._plane.is_sphere else covering(outer, usual_edge), longest_edge, outer)
        return Mesh(self.ellipse.rounded(mesh.vertices * self._unit + self._centre, 1), mesh.cells)


def _bounds_of_rows(plane: Plane, ellipse: Ellipse, data: Training) -> Floats:
    return data.observed.gather(
        lambda part: _bounds(ellipse.rounded(plane.points(part))), lambda *two: _bounds(np.vstack(two))
    )


def _bounds(points: Floats) -> Floats:
    """Return the lowest and highest corners (2, coordinates) of the box around `points` (n, coordinates)."""
    return np.array([[axis.min() for axis in points.T], [axis.max() for axis in points.T]])
