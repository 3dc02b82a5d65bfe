"""Build a mesh whose cells have given sizes, by newest vertex bisection (Mitchell 1991).

Halving a right isosceles triangle gives two more, so no cell is ever thin, and the stiffness matrix has no entry for a
hypotenuse. That makes it sparser than a Delaunay triangulation's. Each cell lists its longest edge first.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd

from nestla.numerics.arrays import Floats, Ints
from nestla.terms.spatial.mesh import Mesh

_MOST_VERTICES = 2**31  # An edge's key is its lower end times this, plus its higher end.


def covering(box: Floats, edge: float) -> Mesh:
    """Return an interval or a square around a `box` (2, dimension), whose bisection reaches cells with this `edge`."""
    dimension = box.shape[1]
    step = edge / math.sqrt(dimension)
    side = step * 2.0 ** math.ceil(math.log2(np.ptp(box, axis=0).max() / step) + 1e-6)
    vertices = box.mean(axis=0) + side * np.array(list(product([-0.5, 0.5], repeat=dimension)))
    return Mesh(vertices, np.array([[0, 1]] if dimension == 1 else [[0, 3, 1], [3, 0, 2]]))


def globe(radius: float) -> Mesh:
    """Return the cube whose corners lie on a sphere, with two triangles on each face."""
    vertices = np.array(list(product([-1, 1], repeat=3))) * radius / math.sqrt(3)
    faces = np.array([np.flatnonzero(axis * sign > 0) for axis in vertices.T for sign in (-1, 1)])
    return Mesh(vertices, np.vstack([faces[:, [0, 3, 1]], faces[:, [3, 0, 2]]]))


def bisected(mesh: Mesh, longest_edge: Callable[[Floats], Floats], box: Floats) -> Mesh:
    """Return the part of a mesh that overlaps a `box` (2, coordinates), refined until its cells are small enough.

    `longest_edge` gives the size (k,) that is wanted at points (k, coordinates). A cell may have its corners' mean.
    """
    vertices, cells, sizes = mesh.vertices.T, mesh.cells.T, longest_edge(mesh.vertices)
    radius = float(np.linalg.norm(vertices[:, 0])) if mesh.is_spherical else np.inf
    halved, settled = pd.Index([], dtype=np.int64), cells[:, :0]  # the edges, in the order of their midpoints
    while cells.size:
        corners = vertices.take(cells, axis=1)
        lengths = np.linalg.norm(corners[:, 0] - corners[:, 1], axis=0)
        bulge = lengths**2 / radius
        is_kept = (corners.max(axis=1) + bulge >= box[0, :, None]) & (corners.min(axis=1) - bulge <= box[1, :, None])
        is_kept, is_large = is_kept.all(axis=0), lengths > sizes[cells].mean(axis=0)
        settled, cells = np.hstack([settled, cells[:, is_kept & ~is_large]]), cells[:, is_kept & is_large]
        if not cells.size:  # A neighbour's midpoint on an edge would leave a crack, so such a cell is halved too.
            is_cracked = (halved.get_indexer(_keys(settled, np.roll(settled, 1, axis=0)).ravel()) >= 0).reshape(
                settled.shape
            )
            settled, cells = settled[:, ~is_cracked.any(axis=0)], settled[:, is_cracked.any(axis=0)]
        codes, keys = pd.factorize(np.append(halved, _keys(cells[0], cells[1])))
        middles = vertices.take(np.divmod(keys[len(halved) :], _MOST_VERTICES), axis=1).mean(axis=1)
        if mesh.is_spherical:
            middles *= radius / np.linalg.norm(middles, axis=0)
        cells, halved = _halves(cells, len(mesh.vertices) + codes[len(halved) :]), pd.Index(keys)
        vertices, sizes = np.hstack([vertices, middles]), np.append(sizes, longest_edge(middles.T))
    used = np.flatnonzero(np.bincount(settled.ravel()))
    used = used[np.lexsort(vertices[::-1, used])]
    numbers = np.zeros(vertices.shape[1], dtype=np.int64)
    numbers[used] = np.arange(used.size)
    return Mesh(vertices.T[used], numbers[settled.T])


def _keys(ends: Ints, others: Ints) -> Ints:
    return np.minimum(ends, others) * _MOST_VERTICES + np.maximum(ends, others)


def _halves(cells: Ints, middles: Ints) -> Ints:
    """Return the halves (corners, 2k) of `cells` (corners, k), given the midpoints (k,) of their first edges."""
    if len(cells) == 2:
        return np.hstack([[cells[0], middles], [middles, cells[1]]])
    return np.hstack([[cells[2], cells[0], middles], [cells[1], cells[2], middles]])
