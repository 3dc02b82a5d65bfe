"""A mesh of intervals or triangles carries the linear finite elements of a field."""

import math
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np
from scipy import sparse

from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats, Ints

# The ratio of successive cells in the margin, in one and two dimensions. Faster growth needs fewer vertices, but
# distorts the field near the data.
_GROWTH = (1.1, 1.4)
# A point with a barycentric coordinate this far below zero is still in the cell. It need only exceed rounding.
_ON_THE_EDGE = 1e-9


class Mesh:
    """The `vertices` (vertices, dimension) of a mesh, and the corners of its `cells` (cells, dimension + 1)."""

    def __init__(self, vertices: Floats, cells: Ints) -> None:
        self.vertices, self.cells, self.dimension = vertices, cells, vertices.shape[1]

    @classmethod
    def given(cls, vertices: Any, cells: Any, dimension: int) -> "Mesh":
        """Return a mesh from a user's vertices and cells, after checking them."""
        try:
            vertices, cells = np.array(vertices, dtype=np.float64).reshape(len(vertices), dimension), np.array(cells)
        except (TypeError, ValueError):
            raise ModelValidationError(f"Each vertex of the mesh needs {dimension} coordinates, as numbers.") from None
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

    @classmethod
    def around(cls, low: Floats, high: Floats, edge: float) -> "Mesh":
        """Return a regular grid over the box with corners `low` and `high` (dimension,), with a margin around it.

        The margin's cells grow outwards, and it is as wide as the box is long.
        """
        dimension, width = low.size, float((high - low).max())
        step, growth = edge / math.sqrt(dimension), _GROWTH[dimension - 1]
        layers = math.ceil(math.log(1 + width * (growth - 1) / step, growth))
        margin = np.cumsum(step * growth ** np.arange(layers + 1))
        axes = []
        for start, stop in zip(low, high, strict=True):
            count = math.ceil((stop - start) / step - 1e-6)
            inner = (start + stop) / 2 + step * (np.arange(count + 1) - count / 2)
            axes.append(np.concatenate([inner[0] - margin[::-1], inner, inner[-1] + margin]))
        vertices = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        numbers = np.arange(vertices.size // dimension).reshape(vertices.shape[:-1])
        corners, strides = (
            numbers[(slice(-1),) * dimension].reshape(-1, 1),
            np.array(numbers.strides) // numbers.itemsize,
        )
        # Each ordering of the axes is a path between opposite corners of a box, and the path's vertices form a cell.
        cells = np.vstack([corners + np.cumsum([0, *path]) for path in permutations(strides)])
        return cls(vertices.reshape(-1, dimension), cells)

    @property
    def _sides(self) -> Floats:
        return self.vertices.take(self.cells[:, 1:], axis=0) - self.vertices.take(self.cells[:, :1], axis=0)

    @cached_property
    def _volumes(self) -> Floats:
        return np.asarray(np.abs(np.linalg.det(self._sides)) / math.factorial(self.dimension))

    @property
    def edges(self) -> Floats:
        """Return the length of each cell's longest edge, with shape (cells,)."""
        corners = self.vertices.T.take(self.cells.T, axis=1)  # with the cells last, so that NumPy's loops are long
        return np.asarray(np.sqrt(np.square(corners - np.roll(corners, 1, axis=1)).sum(axis=0).max(axis=0)))

    @cached_property
    def _gradients(self) -> Floats:
        """Return the gradient of each corner's basis function, with shape (cells, dimension, dimension + 1)."""
        others = np.linalg.inv(self._sides)
        return np.concatenate([-others.sum(axis=2, keepdims=True), others], axis=2)

    def mass_and_stiffness(self) -> tuple[Floats, sparse.csr_array]:
        """Return the diagonal (vertices,) of the lumped mass matrix, and the stiffness matrix (vertices, vertices)."""
        corners, volumes = self.dimension + 1, self._volumes
        local = np.einsum("c,cki,ckj->cij", volumes, self._gradients, self._gradients)
        largest = np.maximum.reduce([local[:, k, k] for k in range(corners)])  # a Gram matrix's is on its diagonal
        local[np.abs(local) < 1e-12 * largest[:, None, None]] = 0  # across a right angle
        places = self.cells.repeat(corners, axis=1).ravel(), np.tile(self.cells, corners).ravel()
        stiffness = sparse.csr_array((local.ravel(), places))
        stiffness.eliminate_zeros()
        return np.asarray(np.bincount(self.cells.ravel(), volumes.repeat(corners) / corners), np.float64), stiffness

    @cached_property
    def _buckets(self) -> tuple[list[Floats], sparse.csr_array]:
        """Return the lines of a search grid, and a mask (boxes, cells) of the cells that may overlap each box."""
        count = math.ceil(len(self.vertices) ** (1 / self.dimension))
        lines = [np.unique(np.quantile(axis, np.linspace(0, 1, count), method="lower")) for axis in self.vertices.T]
        cell, box = np.arange(len(self.cells)), np.zeros(len(self.cells), dtype=np.int64)
        for axis, own in zip(self.vertices.T, lines, strict=True):
            first = np.searchsorted(own[1:-1], axis[self.cells].min(axis=1), side="right")[cell]
            last = np.searchsorted(own[1:-1], axis[self.cells].max(axis=1), side="left")[cell]
            entry = np.repeat(np.arange(cell.size), last - first + 1)
            cell, box = (
                cell[entry],
                (box * own.size + first)[entry] + np.arange(entry.size) - np.searchsorted(entry, entry),
            )
        shape = math.prod(map(len, lines)), len(self.cells)
        return lines, sparse.csr_array((np.ones(cell.size, dtype=bool), (box, cell)), shape)

    def locate(self, points: Floats) -> tuple[Ints, Floats]:
        """Return the corners of the cell that holds each of `points` (n, dimension), and their barycentric weights.

        Both have shape (n, dimension + 1). Outside the mesh the weights are zero.
        """
        (lines, buckets), box = self._buckets, np.zeros(len(points), dtype=np.int64)
        for axis, own in zip(points.T, lines, strict=True):
            box = box * own.size + np.searchsorted(own[1:-1], axis, side="right")
        point, cell = buckets[box].nonzero()
        shares = np.einsum("pk,pki->pi", points[point] - self.vertices[self.cells[cell, 0]], self._gradients[cell])
        shares[:, 0] += 1
        inside = np.flatnonzero(shares.min(axis=1) > -_ON_THE_EDGE)
        inside = inside[np.diff(point[inside], prepend=-1) > 0]  # a point on an edge is in two cells
        found, weights = np.zeros(len(points), dtype=np.int64), np.zeros((len(points), self.dimension + 1))
        found[point[inside]], weights[point[inside]] = cell[inside], shares[inside]
        return self.cells[found], weights


def _uses_all(cells: Ints) -> bool:
    return bool(np.bincount(cells.ravel().astype(np.int64)).all())
