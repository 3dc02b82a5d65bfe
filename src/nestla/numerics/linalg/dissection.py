"""Nested dissection of a mesh by straight cuts (George 1973), which needs no search of its graph."""

from itertools import combinations

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.elimination import Adjacency
from nestla.numerics.runtime.kernel import inlined, kernel

# The cuts that are tried across each direction. More find more of a mesh's own lines, and take longer.
_CUTS = 12
# The distance between the outermost, in mean deviations from a part's centre. Those further out leave uneven halves.
_SPAN = 1.5
# A part with no more nodes is nearly a clique, which no order helps.
_SMALLEST = 4


def straight_dissection(graph: Adjacency, points: Floats) -> Ints:
    """Return an order of elimination for a graph whose links join nearby `points` (nodes, coordinates).

    Each part is cut near its centre, across an axis or a diagonal, and the nodes that link its halves go last.
    """
    diagonals = [one + sign * other for one, other in combinations(points.T, 2) for sign in (1, -1)]
    heights = np.column_stack([*points.T, *diagonals])
    reaches, order = heights.copy(), np.arange(len(points))
    _extend_to_neighbours(*graph, heights, reaches)
    lying, reaching = np.empty((2, _CUTS + 1), dtype=np.int64)
    _dissect(heights, reaches, np.full(order.size, order.size), lying, reaching, order)
    return order


@kernel
def _extend_to_neighbours(indptr: Ints, neighbours: Ints, heights: Floats, reaches: Floats) -> None:
    for node in range(len(heights)):
        for other in neighbours[indptr[node] : indptr[node + 1]]:
            for axis in range(heights.shape[1]):
                reaches[node, axis] = max(reaches[node, axis], heights[other, axis])


@inlined
def _side(height: float, low: float, scale: float) -> int:
    """Return how many cuts lie at or below a height."""
    return int(min(max((height - low) * scale + 1, 0.0), _CUTS))


@inlined
def _best_cut(
    heights: Floats, reaches: Floats, nodes: Ints, lying: Ints, reaching: Ints
) -> tuple[int, float, float, int]:
    """Find the cut that takes the fewest nodes for the pairs that it parts.

    Return its axis, or -1 if there is none, the last two arguments of `_side`, and its number.
    """
    best, least, share = (-1, 0.0, 0.0, 0), np.inf, 1 / nodes.size
    for axis in range(heights.shape[1] if nodes.size > _SMALLEST else 0):
        centre, deviation = 0.0, 1e-300
        for node in nodes:
            centre += heights[node, axis] * share
        for node in nodes:
            deviation += abs(heights[node, axis] - centre) * share
        low, scale = centre - _SPAN / 2 * deviation, (_CUTS - 1) / (_SPAN * deviation)
        for cut in range(_CUTS + 1):
            lying[cut] = reaching[cut] = 0
        for node in nodes:
            lying[_side(heights[node, axis], low, scale)] += 1
            reaching[_side(reaches[node, axis], low, scale)] += 1
        below, above = 0, nodes.size
        for cut in range(_CUTS):
            below, above = below + reaching[cut], above - lying[cut]
            if below * above and nodes.size - below - above < least * (below * above):
                best, least = (axis, low, scale, cut), (nodes.size - below - above) / (below * above)
    return best


@kernel
def _dissect(heights: Floats, reaches: Floats, stops: Ints, lying: Ints, reaching: Ints, order: Ints) -> None:
    """Rearrange each part of `order` into its two halves and their separator. `stops` has the end of each part."""
    start = 0
    while start < order.size:
        stop = stops[start]
        axis, low, scale, cut = _best_cut(heights, reaches, order[start:stop], lying, reaching)
        below, at, separator = start, start, stop
        while axis >= 0 and at < separator:
            node = order[at]
            if _side(reaches[node, axis], low, scale) <= cut:
                order[at], order[below] = order[below], node
                below, at = below + 1, at + 1
            elif _side(heights[node, axis], low, scale) > cut:
                at += 1
            else:
                separator -= 1
                order[at], order[separator] = order[separator], node
        if not start < below < separator:
            start = stop
            continue
        stops[start], stops[below] = below, separator
        if separator < stop:
            stops[separator] = stop
