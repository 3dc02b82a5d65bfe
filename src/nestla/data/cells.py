"""Divide a window into small cells, and count the points of a pattern in each."""

from typing import NamedTuple

import numpy as np

from nestla.data.polygons import Polygon
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.memory import require_memory


class Cells(NamedTuple):
    """Polygons that tile a window, and for each the number of the site that is nearest to all of it."""

    shapes: np.ndarray
    sites: Ints

    @classmethod
    def of(cls, window: Polygon, side: float, sites: Floats) -> "Cells":
        """Return cells no wider or higher than `side`, each within the Voronoi tile of one of some `sites` (k, 2)."""
        import shapely

        tiles = np.array([window.envelope])
        if len(sites) > 1:
            tiles = shapely.get_parts(
                shapely.voronoi_polygons(shapely.multipoints(sites), extend_to=window, ordered=True)
            )
        tiles, site_of = _within(tiles, np.array([window]), np.zeros(tiles.size, dtype=np.int64))
        low, high = np.hsplit(shapely.bounds(tiles), 2)
        counts = np.ceil((high - low) / side - 1e-9).clip(1)
        require_memory(100 * counts.prod(axis=1).sum(), f"A grid of cells with a side of {side:g}")
        totals, steps = counts.prod(axis=1).astype(np.int64), (high - low) / counts
        tile_of = np.arange(tiles.size).repeat(totals)
        numbers = np.arange(totals.sum()) - (totals.cumsum() - totals)[tile_of]  # within each tile
        places = np.column_stack(np.divmod(numbers, counts[tile_of, 1]))
        corners = (low[tile_of] + (places + k) * steps[tile_of] for k in (0, 1))
        shapes, box_of = _within(shapely.box(*np.hstack(list(corners)).T), tiles, tile_of)
        return cls(shapes, site_of[tile_of[box_of]])

    def centres(self) -> Floats:
        """Return each cell's centroid (cells, 2), or another of its points if that lies outside it."""
        import shapely

        centres = shapely.centroid(self.shapes)
        is_outside = ~shapely.intersects(self.shapes, centres)
        centres[is_outside] = shapely.point_on_surface(self.shapes[is_outside])
        return shapely.get_coordinates(centres)

    def areas(self) -> Floats:
        import shapely

        return np.asarray(shapely.area(self.shapes))

    def tally(self, points: Floats) -> Ints:
        """Return how many of some `points` (n, 2) of the window lie in each cell. One on an edge counts once."""
        import shapely

        return np.bincount(shapely.STRtree(self.shapes).nearest(shapely.points(points)), minlength=self.shapes.size)


def _within(shapes: np.ndarray, regions: np.ndarray, region_of: Ints) -> tuple[np.ndarray, Ints]:
    """Return the connected pieces of each shape that lie within its own region, and the shape of each piece."""
    import shapely

    shapely.prepare(regions := shapely.from_wkb(shapely.to_wkb(regions)))
    own = regions[region_of]
    kept = np.flatnonzero(shapely.intersects(own, shapes))
    shapes, own = shapes[kept], own[kept]
    is_cut = ~shapely.covers(own, shapes)
    whole = shapely.area(shapes)
    shapes[is_cut] = shapely.intersection(shapes[is_cut], own[is_cut])
    pieces, shape_of = shapely.get_parts(shapes, return_index=True)
    has_area = shapely.area(pieces) > 1e-9 * whole[shape_of]  # Rounding leaves slivers along a shared edge.
    return pieces[has_area], kept[shape_of[has_area]]
