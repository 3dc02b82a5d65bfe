"""The elimination tree of a sparsity pattern (Liu 1990), and the column counts of its Cholesky factor."""

from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Ints
from nestla.numerics.runtime.kernel import inlined, kernel


class Adjacency(NamedTuple):
    """The neighbours of each node, in compressed form."""

    indptr: Ints
    neighbours: Ints

    @classmethod
    def from_links(cls, size: int, rows: Ints, cols: Ints) -> "Adjacency":
        """Return the graph of one triangle of a symmetric pattern, whose diagonal is ignored."""
        linked = rows != cols
        indptr = offsets(np.bincount(rows[linked], minlength=size) + np.bincount(cols[linked], minlength=size))
        neighbours, free = np.empty(indptr[-1], dtype=np.int64), indptr.copy()
        rows, cols = (np.ascontiguousarray(ends, dtype=np.int64) for ends in (rows, cols))
        _list_neighbours(rows, cols, free, neighbours)
        _list_neighbours(cols, rows, free, neighbours)
        return cls(indptr, neighbours)


class Elimination(NamedTuple):
    """An elimination order with its tree and column counts. Arrays are indexed by position in that order."""

    order: Ints
    parent: Ints  # in the elimination tree; -1 at a root
    below: Ints  # entries under the diagonal in each column of the factor

    @property
    def entries(self) -> int:
        return int(self.below.sum())

    @property
    def flops(self) -> float:
        return float(np.square(self.below + 1.0).sum())

    def postordered(self) -> "Elimination":
        """Return the same elimination, renumbered so that each subtree is consecutive."""
        # Each node's longest child goes last, where the two can merge into one supernode.
        place = _places_in_postorder(self.parent, np.argsort(self.below, kind="stable"))
        old = inverse_permutation(place)
        parent = self.parent[old]
        return Elimination(self.order[old], np.where(parent < 0, -1, place[parent]), self.below[old])


def eliminate(graph: Adjacency, order: Ints) -> Elimination:
    """Return the elimination tree and column counts, in a time that follows the graph's size and not the factor's."""
    place, every, parent = inverse_permutation(order), np.arange(order.size), np.full(order.size, -1)
    _grow_tree(*graph, order, place, every.copy(), parent)
    below, postorder = np.zeros_like(every), inverse_permutation(_places_in_postorder(parent, every))
    _count_entries(*graph, order, place, parent, postorder, every.copy(), every.copy(), below)
    return Elimination(order, parent, below)


def _places_in_postorder(parent: Ints, siblings_order: Ints) -> Ints:
    descendants, used, place = np.zeros((3, parent.size), dtype=np.int64)
    _postorder(parent, siblings_order, descendants, used, place)
    return place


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
def _list_neighbours(ends: Ints, others: Ints, free: Ints, neighbours: Ints) -> None:
    for link in range(ends.size):
        if ends[link] != others[link]:
            neighbours[free[ends[link]]] = others[link]
            free[ends[link]] += 1


@inlined
def _root(ancestor: Ints, node: int) -> int:
    """Return the root of a node's tree so far, and halve the path to it."""
    while ancestor[node] != node:
        ancestor[node] = ancestor[ancestor[node]]
        node = ancestor[node]
    return node


@kernel
def _grow_tree(indptr: Ints, neighbours: Ints, order: Ints, place: Ints, ancestor: Ints, parent: Ints) -> None:
    """Make each row the parent of the trees that hold its earlier neighbours."""
    for row in range(order.size):
        for link in range(indptr[order[row]], indptr[order[row] + 1]):
            root = _root(ancestor, min(place[neighbours[link]], row))
            if root != row:
                parent[root] = ancestor[root] = row


@kernel
def _count_entries(
    indptr: Ints,
    neighbours: Ints,
    order: Ints,
    place: Ints,
    parent: Ints,
    postorder: Ints,
    ancestor: Ints,
    previous: Ints,
    below: Ints,
) -> None:
    """Count each column's entries as a sum over its subtree (Gilbert, Ng and Peyton 1994).

    Row i of the factor is the union of the tree's paths from its neighbours to i. Each adds one where it begins, and
    takes one off where it meets the previous path.
    """
    for col in postorder:
        for link in range(indptr[order[col]], indptr[order[col] + 1]):
            row = place[neighbours[link]]
            if row > col:
                below[col] += 1
                below[_root(ancestor, previous[row])] -= 1
                previous[row] = col
        if parent[col] >= 0:
            ancestor[col] = parent[col]
            below[parent[col]] += below[col]


@kernel
def _postorder(parent: Ints, siblings_order: Ints, descendants: Ints, used: Ints, place: Ints) -> None:
    for node in range(parent.size):
        if parent[node] >= 0:
            descendants[parent[node]] += descendants[node] + 1
    roots = 0
    for node in siblings_order:  # first, each subtree's offset within that of its parent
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
