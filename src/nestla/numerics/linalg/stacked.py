"""The Cholesky factors of a stack of small matrices that have one sparsity pattern.

Such matrices have columns too short for BLAS or for vector instructions. But they all take the same steps, so a *tile*
of them is stored interleaved, and each instruction serves one entry of every matrix in the tile. Only a wide and dense
*corner* of last columns goes to LAPACK, a matrix at a time.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.blas import LOWER, potrf, potri
from nestla.numerics.linalg.elimination import Adjacency, inverse_permutation, offsets
from nestla.numerics.linalg.lanes import TILE, axpy, dot, multiply_lanes, subtract_products
from nestla.numerics.linalg.ordering import thorough_elimination
from nestla.numerics.linalg.solver import Solver
from nestla.numerics.runtime.kernel import inlined, kernel

# A constraint leaves no variance in its direction. Where rounding leaves more than this share, the factor is not used.
_MOST_LEAK = 1e-7
# A dense corner of at least this many columns repays LAPACK's calls, and the copies for them.
_NARROWEST_CORNER = 48
# It begins at the first column that is this full, and is padded with zeros. Less gives LAPACK more of both.
_LEAST_DENSITY = 0.5


class Columns(NamedTuple):
    """The pattern of a factor by columns, each with its diagonal first."""

    starts: Ints
    rows: Ints  # as the matrix numbers them, so no vector is ever permuted. They are in the order of elimination.
    targets: Ints  # for each column before the corner, the entries that each pair of its lower rows updates
    edge: int  # the corner's first column


class StackAnalysis:
    """The symbolic analysis of some entries of a pattern. A matrix is stored as its factor is, in `length` numbers."""

    def __init__(self, pattern: ArrowPattern, example: NDArray[Any], further: Ints) -> None:
        """Analyse the entries that are not zero in an `example` on the pattern, and those at `further` positions."""
        is_used = example != 0
        is_used[further] = True
        self.size, every = pattern.size, np.arange(pattern.size)
        rows, cols, used = pattern.entries_among(is_used * 1.0, every)
        rows, cols = rows[used > 0], cols[used > 0]
        graph = Adjacency.from_links(self.size, rows, cols)
        order, parent, below = thorough_elimination(graph)
        width = self.size - int(np.argmax(below >= _LEAST_DENSITY * every[::-1]))
        edge = self.size - (width if width >= _NARROWEST_CORNER else 0)
        below[edge:] = every[::-1][edge:]
        self._place, starts = inverse_permutation(order), offsets(below + 1)
        self.length = int(starts[-1])
        targets = np.empty(int(below[:edge] @ (below[:edge] + 1)) // 2, dtype=np.uint32)
        places = np.empty(self.length, dtype=np.int64)
        _list_rows(graph, order, self._place, parent, starts.copy(), np.full(self.size, -1), places)
        places[starts[edge] :] = edge + np.triu_indices(self.size - edge)[1]
        _list_targets(starts, places, edge, targets)
        self.columns = Columns(starts.astype(np.uint32), order[places].astype(np.uint32), targets, edge)
        self._keys = every.repeat(below + 1) * self.size + places
        self._stored, self._entries = pattern.locate(rows, cols), self.locate(rows, cols)

    def locate(self, rows: Ints, cols: Ints) -> Ints:
        """Return where some entries are stored, in the shape to which `rows` and `cols` broadcast."""
        rows, cols = self._place[rows], self._place[cols]
        return np.searchsorted(self._keys, np.minimum(rows, cols) * self.size + np.maximum(rows, cols))

    def stored(self, matrices: Floats) -> Floats:
        """Return matrices (..., pattern.length) as they are stored here, (..., length)."""
        values = np.zeros((*matrices.shape[:-1], self.length))
        values[..., self._entries] = matrices[..., self._stored]
        return values

    @staticmethod
    def add(matrices: Floats, entries: Ints, values: Floats) -> None:
        """Add values (k, n) to stored matrices (k, length), at `entries` (n,) that may repeat."""
        _add_each(matrices, entries, np.ascontiguousarray(values))


class StackedCholesky:
    """The factors of k matrices (k, length), as H⁻¹ = RRᵀ. One that has no factor gets a `log_det` of NaN."""

    def __init__(self, analysis: StackAnalysis, values: Floats) -> None:
        self._analysis, self._count = analysis, len(values)
        self._tiles = np.empty((math.ceil(len(values) / TILE), analysis.length * TILE))
        pivots, width = np.empty((len(values), analysis.size)), analysis.size - analysis.columns.edge
        self._corners, work = np.empty((TILE, width, width)), np.empty(2 * TILE)
        _factorise_each(analysis.columns, np.ascontiguousarray(values), self._tiles, pivots, work, self._corners)
        self.log_det = np.log(pivots, out=pivots).sum(axis=1)

    def whiten(self, right: Floats) -> Floats:
        """Return Rᵀ times each of k sets of c vectors, (k, c, size)."""
        return self._swept(right, True, False)

    def multiply_root(self, right: Floats) -> Floats:
        return self._swept(right, False, True)

    def solve(self, right: Floats) -> Floats:
        return self._swept(right, True, True)

    def inverse(self) -> Floats:
        """Return the selected inverses, (k, length)."""
        inverses = np.empty((self._count, self._analysis.length))
        _invert_each(self._analysis.columns, self._tiles, np.zeros(self._tiles.shape[1]), self._corners, inverses)
        return inverses

    def factors(self) -> Floats:
        """Return the factors one by one, (k, length)."""
        return self._tiles.reshape(len(self._tiles), -1, TILE).mT.reshape(-1, self._analysis.length)[: self._count]

    def _swept(self, right: Floats, down: bool, up: bool) -> Floats:
        x = np.array(np.broadcast_to(right, (self._count, *right.shape[-2:])), order="C")
        _sweep_each(self._analysis.columns, self._tiles, x, down, up, np.empty(self._analysis.size * TILE))
        return x


class StackedFactorisation:
    """What a solver's `Factorisation` is for each of k matrices (k, length), with dense constraints.

    Whitened by the pinned matrix, Σ differs from the identity in a few directions, so its root stretches those.
    """

    def __init__(self, solver: Solver, analysis: StackAnalysis, values: Floats) -> None:
        """Factorise the matrices, which are overwritten."""
        pinned, count = analysis.locate(solver.pins, solver.pins), solver.constraint_count
        stiffness = np.where(values[:, pinned] == 0, 1, values[:, pinned])
        values[:, pinned] += stiffness
        self._columns, self._count, self._pinned = analysis.columns, count, StackedCholesky(analysis, values)
        self.log_det = self._pinned.log_det
        self._basis, self._stretches = np.zeros((len(values), 0, analysis.size)), np.zeros((len(values), 0))
        if not count:
            return
        whitened = self._pinned.whiten(solver.directions.T)
        whitened[np.isnan(self.log_det)] = solver.directions.T
        basis, triangle = np.linalg.qr(whitened.mT)
        middle = triangle.mT @ triangle - np.pad(1 / stiffness, ((0, 0), (count, 0)))[:, None] * np.eye(
            len(whitened[0])
        )
        changes, vectors = np.linalg.eigh(-triangle @ np.linalg.solve(middle, triangle.mT))
        is_sound = (np.abs(changes[:, :count] + 1) < _MOST_LEAK).all(axis=1) & (changes[:, count:] > -0.5).all(axis=1)
        changes[:, :count] = changes[~is_sound] = -1
        self._basis, self._stretches = vectors.mT @ basis.mT, np.sqrt(1 + changes) - 1
        change = np.linalg.slogdet(middle)[1] + np.log(np.abs(stiffness)).sum(axis=1) - solver.normals.log_det
        self.log_det = np.where(is_sound, self.log_det + change, np.nan)

    def whiten(self, vectors: Floats) -> Floats:
        """Return Rᵀ times each of k vectors, (k, size), where RRᵀ = Σ."""
        return self._stretched(self._pinned.whiten(vectors[:, None]))[:, 0]

    def multiply_root(self, vectors: Floats) -> Floats:
        return self._pinned.multiply_root(self._stretched(vectors[:, None]))[:, 0]

    def __iter__(self) -> Iterator["Root"]:
        for own in zip(self._pinned.factors(), self._basis, self._stretches, strict=True):
            yield Root(self._columns, *own, self._count)

    def _stretched(self, z: Floats) -> Floats:
        return z + (z @ self._basis.mT * self._stretches[:, None]) @ self._basis if self._count else z


class Root:
    """The R of one matrix of a `StackedFactorisation`, for products with one vector (size,) at a time."""

    def __init__(self, columns: Columns, factor: Floats, basis: Floats, stretches: Floats, constraints: int) -> None:
        self._arrays = columns.starts, columns.rows, factor, basis, stretches
        self.idle = basis[:constraints]  # orthonormal rows that span the null space of R

    def multiply(self, z: Floats) -> Floats:
        _multiply_root(*self._arrays, x := z.copy())
        return x

    def whiten(self, gradient: Floats) -> Floats:
        _whiten(*self._arrays, z := gradient.copy())
        return z


@kernel
def _list_rows(graph: Adjacency, order: Ints, place: Ints, parent: Ints, free: Ints, seen: Ints, rows: Ints) -> None:
    """List each column's rows in ascending order. A row has the columns on the tree's paths from its neighbours."""
    for row, node in enumerate(order):
        rows[free[row]] = seen[row] = row
        free[row] += 1
        for neighbour in graph.neighbours[graph.indptr[node] : graph.indptr[node + 1]]:
            col = place[neighbour]
            while col < row and seen[col] != row:
                rows[free[col]] = seen[col] = row
                free[col] += 1
                col = parent[col]


@kernel
def _list_targets(starts: Ints, rows: Ints, edge: int, targets: Ints) -> None:
    filled = 0
    for col in range(edge):
        for first in range(starts[col] + 1, starts[col + 1]):
            at = starts[rows[first]]
            for second in range(first, starts[col + 1]):
                while rows[at] != rows[second]:
                    at += 1
                targets[filled] = at
                filled += 1


@kernel
def _add_each(matrices: Floats, entries: Ints, values: Floats) -> None:
    for k in range(len(matrices)):
        for j, at in enumerate(entries):
            matrices[k, np.uint64(at)] += values[k, j]


# A factor is H = LDLᵀ, with a unit diagonal in L. In its place D^-½ is stored.
@kernel
def _factorise_each(
    columns: Columns, values: Floats, tiles: Floats, pivots: Floats, work: Floats, corners: Floats
) -> None:
    starts, _, targets, edge = columns
    for index, tile in enumerate(tiles):
        for at in range(values.shape[1]):
            for lane in range(TILE):
                tile[at * TILE + lane] = values[min(index * TILE + lane, len(values) - 1), at]
        used, own = 0, pivots[index * TILE : (index + 1) * TILE]
        for col in range(edge):
            diagonal = tile[starts[col] * TILE :]
            for lane in range(len(own)):
                own[lane, col] = diagonal[lane] if diagonal[lane] > 0 else math.nan
            for lane in range(TILE):
                work[TILE + lane] = 1 / diagonal[lane]
                diagonal[lane] = math.sqrt(work[TILE + lane])
            for first in range(starts[col] + 1, starts[col + 1]):
                multiply_lanes(tile, first, work, 1, work, 0)
                for second in range(first, starts[col + 1]):
                    subtract_products(work, 0, tile, second, tile, targets[np.uint64(used)])
                    used += 1
                multiply_lanes(tile, first, work, 1, tile, first)
        if edge < starts.size - 1:
            _factorise_corner(tile[starts[edge] * TILE :], own[:, edge:], corners)


@inlined
def _factorise_corner(packed: Floats, pivots: Floats, corners: Floats) -> None:
    """Overwrite the corner of a tile with its factors. Their `pivots` are (lanes, w), and `corners` is scratch."""
    lanes, width = pivots.shape
    _unpack(packed, corners[:lanes])
    for lane, corner in enumerate(corners[:lanes]):
        has_failed = potrf((LOWER, width, corner, width)) != 0
        for col in range(width):
            scale = math.nan if has_failed else 1 / corner[col, col]
            pivots[lane, col], corner[col, col] = 1 / scale**2, 1
            for row in range(col, width):
                corner[col, row] *= scale
    _pack(corners[:lanes], packed)


@inlined
def _invert_corner(packed: Floats, corners: Floats, inverse: Floats) -> None:
    """Fill the corner of a tile's `inverse` from that of its factors. `corners` (lanes, w, w) is scratch."""
    width = corners.shape[1]
    _unpack(packed, corners)
    for corner in corners:
        for col in range(width):
            root, corner[col, col] = 1 / corner[col, col], 1
            for row in range(col, width):
                corner[col, row] *= root
        potri((LOWER, width, corner, width))
    _pack(corners, inverse)


@kernel
def _unpack(packed: Floats, corners: Floats) -> None:
    """Copy interleaved triangles to square matrices (lanes, w, w), by columns."""
    for col in range(corners.shape[1]):
        height = corners.shape[1] - col
        for lane in range(len(corners)):
            column = corners[lane, col, col:]
            for at in range(height):
                column[at] = packed[at * TILE + lane]
        packed = packed[height * TILE :]


@kernel
def _pack(corners: Floats, packed: Floats) -> None:
    for col in range(corners.shape[1]):
        height = corners.shape[1] - col
        for lane in range(len(corners)):
            column = corners[lane, col, col:]
            for at in range(height):
                packed[at * TILE + lane] = column[at]
        packed = packed[height * TILE :]


@kernel
def _invert_each(columns: Columns, tiles: Floats, inverse: Floats, corners: Floats, out: Floats) -> None:
    """Fill `out` with the inverses on the factor's pattern, as in Takahashi, Fagan and Chin (1973)."""
    starts, _, targets, edge = columns
    for index, tile in enumerate(tiles):
        used, own = targets.size, out[index * TILE : (index + 1) * TILE]
        if edge < starts.size - 1:
            _invert_corner(tile[starts[edge] * TILE :], corners[: len(own)], inverse[starts[edge] * TILE :])
        for col in range(edge - 1, -1, -1):
            diagonal, stop = starts[col], starts[col + 1]
            inverse[diagonal * TILE : stop * TILE] = 0
            for first in range(stop - 1, diagonal, -1):
                for second in range(stop - 1, first - 1, -1):
                    used -= 1
                    subtract_products(inverse, targets[np.uint64(used)], tile, second, inverse, first)
                    if second != first:
                        subtract_products(inverse, targets[np.uint64(used)], tile, first, inverse, second)
            multiply_lanes(tile, diagonal, tile, diagonal, inverse, diagonal)
            for first in range(diagonal + 1, stop):
                subtract_products(inverse, first, tile, first, inverse, diagonal)
        for at in range(out.shape[1]):
            for lane in range(len(own)):
                own[lane, at] = inverse[at * TILE + lane]


@kernel
def _sweep_each(columns: Columns, tiles: Floats, x: Floats, down: bool, up: bool, work: Floats) -> None:
    """Overwrite vectors (k, c, size) with D^-½L⁻¹ times them if `down`, and then with L⁻ᵀD^-½ times those if `up`."""
    starts, rows, _, _ = columns
    size = x.shape[2]
    for index, tile in enumerate(tiles):
        own = x[index * TILE : (index + 1) * TILE]
        for c in range(x.shape[1]):
            for lane in range(TILE):
                vector = own[min(lane, len(own) - 1), c]
                for j in range(size):
                    work[j * TILE + lane] = vector[j]
            for col in range(size * down):
                row = rows[starts[col]]
                for at in range(starts[col] + 1, starts[col + 1]):
                    subtract_products(tile, at, work, row, work, rows[at])
                multiply_lanes(tile, starts[col], work, row, work, row)
            for col in range(size * up - 1, -1, -1):
                row = rows[starts[col]]
                multiply_lanes(tile, starts[col], work, row, work, row)
                for at in range(starts[col] + 1, starts[col + 1]):
                    subtract_products(tile, at, work, rows[at], work, row)
            for lane in range(len(own)):
                vector = own[lane, c]
                for j in range(size):
                    vector[j] = work[j * TILE + lane]


@kernel
def _multiply_root(starts: Ints, rows: Ints, factor: Floats, basis: Floats, stretches: Floats, x: Floats) -> None:
    _stretch(basis, stretches, x)
    for col in range(x.size - 1, -1, -1):
        diagonal = starts[col]
        total = x[rows[diagonal]] * factor[diagonal]
        for at in range(diagonal + 1, starts[col + 1]):
            total -= factor[at] * x[rows[at]]
        x[rows[diagonal]] = total


@kernel
def _whiten(starts: Ints, rows: Ints, factor: Floats, basis: Floats, stretches: Floats, x: Floats) -> None:
    for col in range(x.size):
        diagonal = starts[col]
        value = x[rows[diagonal]]
        for at in range(diagonal + 1, starts[col + 1]):
            x[rows[at]] -= factor[at] * value
        x[rows[diagonal]] = value * factor[diagonal]
    _stretch(basis, stretches, x)


@inlined
def _stretch(basis: Floats, stretches: Floats, z: Floats) -> None:
    for j, direction in enumerate(basis):
        axpy(z.size, stretches[j] * dot(z.size, direction, 0, z, 0), direction, 0, z, 0)
