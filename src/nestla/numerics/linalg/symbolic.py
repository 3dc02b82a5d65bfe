"""The symbolic analysis, which finds where each entry of a supernodal Cholesky factor is stored."""

from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Ints
from nestla.numerics.linalg.elimination import Adjacency, Elimination, inverse_permutation, offsets
from nestla.numerics.runtime.kernel import kernel

# Narrower supernodes are split into single columns, for which plain loops beat BLAS.
_NARROWEST = 4
_FEW_ZEROS = 2_000  # padding allowed freely in a panel; a large panel is fast already, so more only costs memory


class Supernodes(NamedTuple):
    """Runs of columns that share their rows. Each is stored as one dense, row-major panel.

    A panel's first rows are its own columns; the others lie *below*. Those fall into segments,
    each within the columns of one later supernode, its *target*. For every segment, `relative`
    lists where the rows from that segment on lie in the target's panel.
    """

    first: Ints  # each supernode's first column
    owner: Ints  # each column's supernode
    below_at: Ints
    below: Ints
    panel_at: Ints
    relative_at: Ints
    relative: Ints
    eliminated: int  # all supernodes, or all but a last one that only gathers its Schur complement

    @classmethod
    def from_elimination(cls, graph: Adjacency, elimination: Elimination, held: int = 0) -> "Supernodes":
        """Lay out the factor of a postordered elimination, whose last `held` nodes are a clique and stay."""
        order, parent, lengths = elimination
        begins = np.ones(order.size + 1, dtype=bool)
        begins[order.size - held + 1 : -1] = False
        _merge_columns(parent[: order.size - held], lengths, begins)
        first = np.flatnonzero(begins)
        widths, heights = np.diff(first), lengths[first[1:] - 1]
        owner = np.repeat(np.arange(widths.size), widths)
        below_at, panel_at = offsets(heights), offsets(widths * (widths + heights))
        below, seen = np.empty(below_at[-1], dtype=np.int64), np.full(widths.size, -1)
        place, needed = inverse_permutation(order), np.zeros_like(widths)
        _list_rows(*graph, order, place, parent, first, owner, below_at.copy(), seen, below, needed)
        relative_at = offsets(needed)
        relative = np.empty(relative_at[-1], dtype=np.int32)
        layout = cls(first, owner, below_at, below, panel_at, relative_at, relative, widths.size - bool(held))
        _relate_rows(layout)
        return layout

    def locate(self, rows: Ints, cols: Ints) -> Ints:
        """Return where entries of a symmetric matrix are stored, or -1 for those outside the factor."""
        found = np.empty(rows.size, dtype=np.int64)
        _locate(self, np.maximum(rows, cols), np.minimum(rows, cols), found)
        return found


@kernel
def _merge_columns(parent: Ints, lengths: Ints, begins: Ints) -> None:
    """Form relaxed supernodes (Ashcraft and Grimes 1989), joining a column to its parent while few zeros are stored."""
    last = parent.size - 1
    while last >= 0:
        first, entries = last, lengths[last] + 1
        while first > 0 and first <= parent[first - 1] <= last:
            width = last - first + 2
            stored = width * lengths[last] + width * (width + 1) // 2
            zeros = stored - entries - lengths[first - 1] - 1
            short = lengths[first - 1] < 8  # calling BLAS costs more than such columns do
            padding = lengths[last] + width - 1 - lengths[first - 1]
            is_wasteful = 4 * zeros > stored or (zeros > _FEW_ZEROS and 16 * zeros > stored)
            if padding > 0 and (short or padding > 16 + lengths[first - 1] or is_wasteful):
                break
            first -= 1
            entries += lengths[first] + 1
        if last - first + 1 >= _NARROWEST:
            for col in range(first + 1, last + 1):
                begins[col] = False
        last = first - 1


@kernel
def _list_rows(
    indptr: Ints,
    neighbours: Ints,
    order: Ints,
    place: Ints,
    parent: Ints,
    first: Ints,
    owner: Ints,
    free: Ints,
    seen: Ints,
    below: Ints,
    needed: Ints,
) -> None:
    """List the rows below each supernode in ascending order, and count its relative indices."""
    for row in range(order.size):
        for link in range(indptr[order[row]], indptr[order[row] + 1]):
            col = place[neighbours[link]]
            while col < first[owner[row]] and seen[owner[col]] != row:
                node = owner[col]
                seen[node] = row
                below[free[node]] = row
                free[node] += 1
                col = parent[first[node + 1] - 1]
    start = 0
    for node in range(needed.size):
        for at in range(start, free[node]):
            if at == start or owner[below[at]] != owner[below[at - 1]]:
                needed[node] += free[node] - at
        start = free[node]


@kernel
def _panel_row(layout: Supernodes, node: int, row: int) -> int:
    """Return which row of a supernode's panel holds a row of the matrix, or -1."""
    if row < layout.first[node + 1]:
        return row - layout.first[node]
    low, high = layout.below_at[node], layout.below_at[node + 1]
    while low < high:
        middle = (low + high) >> 1
        if layout.below[middle] < row:
            low = middle + 1
        else:
            high = middle
    if low == layout.below_at[node + 1] or layout.below[low] != row:
        return -1
    return layout.first[node + 1] - layout.first[node] + low - layout.below_at[node]


@kernel
def _relate_rows(layout: Supernodes) -> None:
    filled = 0
    for node in range(layout.first.size - 1):
        rows = layout.below[layout.below_at[node] : layout.below_at[node + 1]]
        for start in range(rows.size):
            target = layout.owner[rows[start]]
            if start == 0 or target != layout.owner[rows[start - 1]]:
                for at in range(start, rows.size):
                    layout.relative[filled] = _panel_row(layout, target, rows[at])
                    filled += 1


@kernel
def _locate(layout: Supernodes, rows: Ints, cols: Ints, found: Ints) -> None:
    for entry in range(rows.size):
        node = layout.owner[cols[entry]]
        row = _panel_row(layout, node, rows[entry])
        width = layout.first[node + 1] - layout.first[node]
        at = layout.panel_at[node] + row * width + cols[entry] - layout.first[node]
        found[entry] = -1 if row < 0 else at
