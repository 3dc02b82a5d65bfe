"""The elimination tree of a sparsity pattern (Liu 1990), and the column counts of its Cholesky factor."""

from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Ints
from nestla.numerics.runtime.kernel import kernel


class Adjacency(NamedTuple):
    """The neighbours of each node, in compressed form."""

    indptr: Ints
    neighbours: Ints

    @classmethod
    def from_links(cls, size: int, rows: Ints, cols: Ints) -> "Adjacency":
        """Return the graph of one triangle of a symmetric pattern, whose diagonal is ignored."""
        linked = rows != cols
        ends = np.concatenate([rows[linked], cols[linked]])
        others = np.concatenate([cols[linked], rows[linked]])
        indptr, order = bucket(ends, size)
        return cls(indptr, others[order])


class Elimination(NamedTuple):
    """An elimination order with its tree and column counts. Arrays are indexed by position in that order."""

    order: Ints
    parent: Ints  # in the elimination tree; -1 at a root
    below: Ints  # entries under the diagonal in each column of the factor

    @property
    def flops(self) -> float:
        return float(np.square(self.below + 1.0).sum())

    def postordered(self) -> "Elimination":
        """Return the same elimination, renumbered so that each subtree is consecutive."""
        place = np.empty_like(self.order)
        descendants, used = np.zeros_like(place), np.zeros_like(place)
        _postorder(self.parent, np.argsort(self.below, kind="stable"), descendants, used, place)
        old = inverse_permutation(place)
        parent = self.parent[old]
        return Elimination(self.order[old], np.where(parent < 0, -1, place[parent]), self.below[old])


def eliminate(graph: Adjacency, order: Ints, budget: int = 2**62) -> Elimination | None:
    """Return the elimination tree and column counts, or None as soon as the factor's entries exceed the budget."""
    parent, below, seen = np.full(order.size, -1), np.zeros_like(order), np.full(order.size, -1)
    fits = _count_entries(*graph, order, inverse_permutation(order), budget, parent, below, seen)
    return Elimination(order, parent, below) if fits else None


def inverse_permutation(order: Ints) -> Ints:
    place = np.empty_like(order)
    place[order] = np.arange(order.size)
    return place


def offsets(sizes: Ints) -> Ints:
    """Return where each of a series of runs begins, followed by their total length."""
    starts = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def bucket(keys: Ints, size: int) -> tuple[Ints, Ints]:
    """Return where the run of each key begins, and the order that sorts the keys, by a counting sort."""
    starts, order = offsets(np.bincount(keys, minlength=size)), np.empty_like(keys)
    _fill_buckets(keys, starts.copy(), order)
    return starts, order


@kernel
def _fill_buckets(keys: Ints, free: Ints, order: Ints) -> None:
    for item in range(keys.size):
        order[free[keys[item]]] = item
        free[keys[item]] += 1


@kernel
def _count_entries(
    indptr: Ints, neighbours: Ints, order: Ints, place: Ints, budget: int, parent: Ints, below: Ints, seen: Ints
) -> bool:
    """Count each column's entries. Row i of the factor is the union of the tree's paths from its neighbours to i."""
    for row in range(order.size):
        seen[row] = row
        for link in range(indptr[order[row]], indptr[order[row] + 1]):
            col = place[neighbours[link]]
            while col < row and seen[col] != row:
                seen[col] = row
                below[col] += 1
                budget -= 1
                if parent[col] < 0:
                    parent[col] = row
                col = parent[col]
        if budget < 0:
            return False
    return True


@kernel
def _postorder(parent: Ints, by_length: Ints, descendants: Ints, used: Ints, place: Ints) -> None:
    """Put each node's longest child last, where the two can merge into one supernode."""
    for node in range(parent.size):
        if parent[node] >= 0:
            descendants[parent[node]] += descendants[node] + 1
    roots = 0
    for node in by_length:  # first, each subtree's offset within that of its parent
        if parent[node] < 0:
            place[node] = roots
            roots += descendants[node] + 1
        else:
            place[node] = used[parent[node]]
            used[parent[node]] += descendants[node] + 1
    for node in range(parent.size - 1, -1, -1):
        if parent[node] >= 0:
            place[node] += place[parent[node]] - descendants[parent[node]]
        place[node] += descendants[node]
