"""Chooses a fill-reducing order of elimination."""

from importlib.util import find_spec

import numpy as np

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.dissection import straight_dissection
from nestla.numerics.linalg.elimination import Adjacency, Elimination, eliminate, offsets

# An order that at most triples the entries cannot be improved by enough to repay the search.
_TOLERATED_FILL = 3
_ALWAYS_TOLERATED = 5_000  # so few entries cost less than any search
_WORTH_A_SECOND_SEARCH = 5e9  # flops; a cheaper factor would not repay a second ordering


def sparse_elimination(graph: Adjacency, points: Floats | None = None) -> Elimination:
    """Keep the given order if it has little fill, as for banded and nested patterns, or else search for one.

    The graph of a mesh comes with the `points` (nodes, coordinates) of its vertices.
    """
    if points is not None and points.shape[1] > 1:
        return eliminate(graph, straight_dissection(graph, points))
    degree = np.diff(graph.indptr)
    crowded = degree > max(16, 10 * np.sqrt(degree.size))
    budget = _TOLERATED_FILL * graph.neighbours.size // 2 + _ALWAYS_TOLERATED
    for key in (crowded, degree):
        if (cheap := eliminate(graph, np.argsort(key, kind="stable"))).entries <= budget:
            return cheap
    # Nodes that touch nearly everything slow the search down, and belong last in any case.
    best = _searched(graph, crowded)
    # The main effects of an interaction may also belong last, though each touches only one slice of it.
    if (
        best.flops > _WORTH_A_SECOND_SEARCH
        and (hubs := crowded | (degree > 4 * np.median(degree))).sum() > crowded.sum()
    ):
        return min(best, _searched(graph, hubs), key=lambda elimination: elimination.flops)
    return best


def thorough_elimination(graph: Adjacency) -> Elimination:
    """Return an order for a small pattern that is factorised so often that even a little fill matters."""
    none = np.zeros(0, dtype=np.int64)
    by_degree = _in_order(graph, np.argsort(np.diff(graph.indptr), kind="stable"), none)
    if 2 * by_degree.entries == graph.neighbours.size:
        return by_degree
    return min(by_degree, _in_order(graph, minimum_degree(graph), none), key=lambda elimination: elimination.flops)


def elimination_before(graph: Adjacency, held: int, points: Floats | None = None) -> Elimination:
    """Return a fill-reducing elimination in which the last `held` nodes stay last."""
    if not held:
        return sparse_elimination(graph, points)
    others, last = np.split(np.arange(graph.indptr.size - 1), [-held])
    return _in_order(graph, sparse_elimination(_subgraph(graph, others), points).order, last)


def _searched(graph: Adjacency, is_last: Mask) -> Elimination:
    kept = np.flatnonzero(~is_last)
    reduce_fill = nested_dissection if find_spec("pymetis") else minimum_degree
    inner = _subgraph(graph, kept)
    return _in_order(graph, kept[reduce_fill(inner)] if inner.neighbours.size else kept, np.flatnonzero(is_last))


def _in_order(graph: Adjacency, first: Ints, last: Ints) -> Elimination:
    return eliminate(graph, np.concatenate([first, last]))


def nested_dissection(graph: Adjacency) -> Ints:
    """Return the nested dissection order of METIS (Karypis and Kumar 1998), which some platforms lack."""
    import pymetis

    order, _ = pymetis.nested_dissection(pymetis.CSRAdjacency(*graph))
    return np.asarray(order, dtype=np.int64)


def minimum_degree(graph: Adjacency) -> Ints:
    """Return SuperLU's multiple minimum degree order (Liu 1985), from a nearly empty incomplete factorisation."""
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    size = graph.indptr.size - 1
    links = sparse.csc_array((np.ones(graph.neighbours.size), graph.neighbours, graph.indptr), (size, size))
    dominant = sparse.csc_array(links + size * sparse.eye_array(size))
    return np.argsort(spilu(dominant, drop_tol=1.0, fill_factor=1, permc_spec="MMD_AT_PLUS_A").perm_c)


def _subgraph(graph: Adjacency, kept: Ints) -> Adjacency:
    renamed = np.full(graph.indptr.size - 1, -1)
    renamed[kept] = np.arange(kept.size)
    ends, others = np.repeat(renamed, np.diff(graph.indptr)), renamed[graph.neighbours]
    inside = (ends >= 0) & (others >= 0)
    return Adjacency(offsets(np.bincount(ends[inside], minlength=kept.size)), others[inside])
