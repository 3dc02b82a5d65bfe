"""Cut a mesh along a boundary, so that a field is linked only through the inside of it.

The mesh need not follow the boundary. A triangle that land divides is repeated for each of its pieces, and so is a
vertex, as in the virtual node algorithm (Molino, Bao and Fedkiw 2004). So the thinnest wall holds, and a detailed
coastline adds no vertices. The field has no flux across the boundary, which makes its variance higher there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.data.polygons import Polygon, prepared
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.spatial.mesh import Mesh

# Pieces this close, as a share of the mesh's shortest edge, touch. It need only exceed rounding.
_TOUCHING = 1e-7


class Shore(NamedTuple):
    """The piece within a boundary of each cell that it cuts. Those are the last cells of their mesh."""

    pieces: Sequence[Polygon]

    def locate(self, mesh: Mesh, points: Floats) -> tuple[Ints, Floats]:
        """Return what `Mesh.locate` does, with each point in the copy of its triangle for its own side of the land."""
        import shapely

        cells, weights = mesh.locate(points)
        first = len(mesh.cells) - len(self.pieces)
        rows = np.flatnonzero((cells >= first) & weights.any(axis=1))
        own = first + shapely.STRtree(self.pieces).nearest(shapely.points(points[rows])) if rows.size else rows
        within = mesh.weights_in(own, points[rows])
        is_held = within.any(axis=1)  # Rounding can put a point that is on an edge nearer to another triangle's piece.
        cells[rows[is_held]], weights[rows[is_held]] = own[is_held], within[is_held]
        return cells, weights


def cut(mesh: Mesh, region: Polygon) -> tuple[Mesh, Shore]:
    """Return a mesh with a cell for each piece of a triangle that lies within the `region`."""
    import shapely

    region, triangles = prepared(region), shapely.polygons(mesh.vertices[mesh.cells])
    is_whole = shapely.contains_properly(region, triangles)
    whole, crossed = np.flatnonzero(is_whole), np.flatnonzero(~is_whole & shapely.intersects(region, triangles))
    pieces, parents = shapely.get_parts(shapely.intersection(triangles[crossed], region), return_index=True)
    has_area = shapely.area(pieces) > 0
    pieces, cells = pieces[has_area], mesh.cells[np.append(whole, crossed[parents[has_area]])]
    shapes = np.append(triangles[whole], pieces)

    # Two cells with two vertices in common share those, unless land lies between their pieces.
    corners = sparse.csr_array((np.ones(cells.size), cells.ravel(), 3 * np.arange(len(cells) + 1)))
    shared = sparse.triu(corners @ corners.T, format="coo")
    left, right = shared.row[shared.data == 2], shared.col[shared.data == 2]
    is_linked = right < whole.size
    tolerance = _TOUCHING * mesh.edges.min()
    is_linked[~is_linked] = shapely.dwithin(shapes[left[~is_linked]], shapes[right[~is_linked]], tolerance)
    left, right = left[is_linked], right[is_linked]
    pair, i, j = np.nonzero(cells[left, :, None] == cells[right, None, :])
    same = sparse.coo_array((np.ones(pair.size), (3 * left[pair] + i, 3 * right[pair] + j)), (cells.size,) * 2)
    count, numbers = sparse.csgraph.connected_components(same, directed=False)
    vertices = np.empty((count, 2))
    vertices[numbers] = mesh.vertices[cells.ravel()]
    return Mesh(vertices, numbers.reshape(-1, 3).astype(np.int64)), Shore(list(pieces))
