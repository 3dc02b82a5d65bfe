"""A mesh of intervals or triangles carries the linear finite elements of a field."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.elimination import bucket
from nestla.numerics.runtime.kernel import kernel

# A point with a barycentric coordinate this far below zero is still in the cell. It need only exceed rounding.
_ON_THE_EDGE = 1e-9


class Mesh:
    """The `vertices` (vertices, coordinates) of a mesh, and the corners of its `cells` (cells, dimension + 1).

    Vertices with three coordinates lie on a sphere about the origin.
    """

    def __init__(self, vertices: Floats, cells: Ints) -> None:
        self.vertices, self.cells = np.ascontiguousarray(vertices), np.ascontiguousarray(cells)
        self.dimension, self.is_spherical = cells.shape[1] - 1, vertices.shape[1] == 3

    @classmethod
    def given(cls, vertices: Any, cells: Any, coordinates: int) -> "Mesh":
        """Return a mesh from a user's vertices, each with so many `coordinates`, and cells, after checking them."""
        dimension = min(coordinates, 2)
        try:
            vertices, cells = np.array(vertices, dtype=np.float64).reshape(len(vertices), coordinates), np.array(cells)
        except (TypeError, ValueError):
            raise ModelValidationError(f"Each vertex of the mesh needs {coordinates} coordinates.") from None
        if cells.dtype.kind not in "iu" or cells.shape[1:] != (dimension + 1,):
            raise ModelValidationError(f"Each cell of the mesh must be a row of {dimension + 1} whole numbers.")
        if not cells.size or (cells.min(), cells.max()) != (0, len(vertices) - 1) or not _uses_all(cells):
            raise ModelValidationError("The cells of the mesh must number its vertices from 0, and use every one.")
        if not np.isfinite(vertices).all():
            raise ModelValidationError("The vertices of the mesh must be finite.")
        mesh = cls(vertices, cells.astype(np.int64))
        if (is_flat := mesh._volumes <= 1e-12 * mesh.edges**dimension).any():
            raise ModelValidationError(
                f"Cell {is_flat.argmax()} of the mesh has no {('length', 'area')[dimension - 1]}."
            )
        return mesh

    @property
    def _corners(self) -> Floats:
        """Return the coordinates (coordinates, corners, cells). The cells are last, so that NumPy's loops are long."""
        return self.vertices.T.take(self.cells.T, axis=1)

    @property
    def _sides(self) -> Floats:
        """Return the side opposite each corner of a triangle, in the shape of `_corners`."""
        corners = self._corners
        return np.roll(corners, 1, axis=1) - np.roll(corners, 2, axis=1)

    @cached_property
    def edges(self) -> Floats:
        """Return the length of each cell's longest edge, with shape (cells,)."""
        return np.asarray(np.sqrt(np.square(self._sides).sum(axis=0).max(axis=0)))

    @cached_property
    def _volumes(self) -> Floats:
        if self.dimension == 1:
            return self.edges
        sides = np.pad(self._sides[:, :2], ((0, 3 - self.vertices.shape[1]), (0, 0), (0, 0)))
        return np.asarray(0.5 * np.linalg.norm(np.cross(sides[:, 0], sides[:, 1], axis=0), axis=0))

    def mass(self) -> Floats:
        """Return the diagonal (vertices,) of the lumped mass matrix."""
        corners = self.dimension + 1
        return np.asarray(np.bincount(self.cells.ravel(), self._volumes.repeat(corners) / corners), np.float64)

    def stiffness(self, tensor: Floats | None = None) -> sparse.csr_array:
        """Return the integrals of ∇φᵢᵀT∇φⱼ (vertices, vertices), where T is a `tensor` (2, 2) or else the identity."""
        if self.dimension == 1:
            links = -1 / self._volumes[None]
        else:
            # A gradient is the opposite side, turned by a right angle and divided by twice the area.
            sides, turn = self._sides, np.array([[0.0, -1], [1, 0]])
            weighted = sides if tensor is None else np.tensordot(turn.T @ tensor @ turn, sides, 1)
            links = (weighted * np.roll(sides, -1, axis=1)).sum(axis=0) / (4 * self._volumes)
            links[np.abs(links) < 1e-9 * self.edges**2 / self._volumes] = 0  # across a right angle
        ends = (each[: len(links)].ravel() for each in (self.cells.T, np.roll(self.cells.T, -1, axis=0)))
        half = sparse.csr_array((links.ravel(), tuple(ends)), (len(self.vertices),) * 2)
        both = half + half.T
        return sparse.csr_array(both - sparse.diags_array(both.sum(axis=1)))

    @cached_property
    def _buckets(self) -> tuple[list[Floats], Ints, Ints]:
        """Return the lines of a search grid, where each of its boxes starts, and the cells that may overlap each."""
        count = math.ceil(len(self.vertices) ** (1 / self.vertices.shape[1]))
        lines = [np.unique(axis[:: max(axis.size // count, 1)])[1:] for axis in np.sort(self.vertices.T)]
        bulge = self.edges**2 / (4 * np.linalg.norm(self.vertices[0])) if self.is_spherical else 0
        cell, box = np.arange(len(self.cells)), np.zeros(len(self.cells), dtype=np.int64)
        for corners, own in zip(self._corners, lines, strict=True):
            first = np.searchsorted(own[:-1], corners.min(axis=0) - bulge, side="right")[cell]
            counts = np.searchsorted(own[:-1], corners.max(axis=0) + bulge, side="left")[cell] - first + 1
            box = (box * own.size + first - np.cumsum(counts) + counts).repeat(counts) + np.arange(counts.sum())
            cell = cell.repeat(counts)
        starts, order = bucket(box, math.prod(map(len, lines)))
        return lines, starts, cell[order]

    def prepare_search(self) -> None:
        """Build the grid that the first call of `locate` would wait for."""
        _ = self._buckets

    def locate(self, points: Floats) -> tuple[Ints, Floats]:
        """Return the cell (n,) that holds each of `points` (n, coordinates), and the weights (n, corners) within it.

        Outside the mesh the weights are zero.
        """
        (lines, starts, candidates), box = self._buckets, np.zeros(len(points), dtype=np.int64)
        for axis, own in zip(points.T, lines, strict=True):
            box = box * own.size + np.searchsorted(own[:-1], axis, side="right")
        return self._search(points, starts[box], starts[box + 1], candidates)

    def weights_in(self, cells: Ints, points: Floats) -> Floats:
        """Return the barycentric weights (n, corners) of `points` (n, coordinates) in the given `cells` (n,)."""
        return self._search(points, np.arange(cells.size), np.arange(cells.size) + 1, cells)[1]

    def _search(self, points: Floats, starts: Ints, stops: Ints, candidates: Ints) -> tuple[Ints, Floats]:
        found, weights = np.zeros(len(points), dtype=np.int64), np.zeros((len(points), self.dimension + 1))
        _find_cells(self.vertices, self.cells, np.array(points, order="C"), starts, stops, candidates, found, weights)
        return found, weights


@kernel
def _find_cells(
    vertices: Floats, cells: Ints, points: Floats, starts: Ints, stops: Ints, candidates: Ints, found: Ints, out: Floats
) -> None:
    """Find the first of each point's candidate cells that holds it, and fill `out` with its barycentric weights."""
    corners = cells.shape[1]
    for row in range(found.size):
        point = points[row]
        for cell in candidates[starts[row] : stops[row]]:
            total, is_inside = 0.0, True
            for k in range(corners):
                a, b = vertices[cells[cell, (k + 1) % corners]], vertices[cells[cell, (k + 2) % corners]]
                ax, bx = a[0] - point[0], b[0] - point[0]
                if corners == 2:
                    share = ax * (1 - 2 * k)
                else:
                    ay, by = a[1] - point[1], b[1] - point[1]
                    share = ax * by - ay * bx
                    if point.size == 3:  # the area as it is seen from the sphere's centre
                        az, bz = a[2] - point[2], b[2] - point[2]
                        share = share * point[2] + (ay * bz - az * by) * point[0] + (az * bx - ax * bz) * point[1]
                out[row, k], total = share, total + share
            for k in range(corners):
                out[row, k] /= total
                is_inside &= out[row, k] > -_ON_THE_EDGE
            if is_inside:
                found[row] = cell
                break
            for k in range(corners):
                out[row, k] = 0.0


def _uses_all(cells: Ints) -> bool:
    return bool(np.bincount(cells.ravel().astype(np.int64)).all())
