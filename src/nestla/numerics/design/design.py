"""A design matrix that is used only through its products, which are computed one chunk of rows at a time."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import combinations_with_replacement, cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints, require_within
from nestla.numerics.design import kernels
from nestla.numerics.design.columns import Columns
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.runtime.memory import require_memory

# From this many products per row, two dense strips are multiplied by BLAS. Below it, the call costs more than a loop.
_BLAS_AREA = 64


class Shape(NamedTuple):
    """The properties of a strip that are the same in every chunk."""

    block: int
    predictor: int
    width: int
    is_dense: bool
    in_border: bool


@dataclass(frozen=True)
class Rows:
    """One chunk of a design, packed for the kernels."""

    shapes: tuple[Shape, ...]
    values: Floats  # each strip's (n, width) values, flattened one after another
    keys: Ints  # a row (n,) for each strip's first raw column, and then one for each pair of sparse strips' tile

    @classmethod
    def pack(cls, columns: Columns, count: int, blocks: Sequence[tuple[range, list[Strip]]]) -> "Rows":
        """Pack the strips of every block, given with its predictors. If it has several, each has one strip."""
        shapes = tuple(
            Shape(block, predictor, strip.values.shape[1], isinstance(strip.first, int), columns.in_border[block])
            for block, (predictors, strips) in enumerate(blocks)
            for predictor, strip in zip(cycle(predictors), strips)
        )
        tiled = sum(not shape.in_border for shape in shapes)
        width = sum(shape.width for shape in shapes)
        require_memory(count * (tiled**2 / 4 + width), f"The design of {len(blocks):,} terms on {count:,} rows")
        keys = np.empty((len(shapes) + tiled * (tiled + 1) // 2, count), dtype=np.int32)
        values, at = np.empty(count * width), 0
        for index, strip in enumerate(strip for _, strips in blocks for strip in strips):
            block, _, width, _, _ = shapes[index]
            keys[index] = strip.first + columns.raw_starts[block]
            values[at : at + count * width].reshape(count, width)[:] = strip.values
            at += count * width
        return cls(shapes, values, keys)

    def _strips(self) -> Iterator[tuple[Shape, Ints, Floats]]:
        """Yield each strip's shape, its first raw column in each row (n,), and its values (n, width)."""
        at, count = 0, len(self)
        for shape, first in zip(self.shapes, self.keys, strict=False):
            yield shape, first, self.values[at : (at := at + count * shape.width)].reshape(count, shape.width)

    def checked(self, columns: Columns, predictors: int) -> "Rows":
        """Return the rows, after checking that every strip lies within its part of the columns."""
        for shape, first in zip(self.shapes, self.keys, strict=False):
            low, high = (columns.sparse_size, columns.raw_size) if shape.in_border else (0, columns.sparse_size)
            require_within(high - low - shape.width + 1, first - low)
            require_within(predictors, np.array(shape.predictor))
        return self

    def dense(self, start: int, stop: int) -> Floats:
        """Return the border of a design with one predictor, which is its raw columns from `start` to `stop`."""
        border = np.zeros((len(self), stop - start))
        for shape, first, values in self._strips():
            if shape.in_border and shape.is_dense and len(self):
                border[:, first[0] - start : first[0] - start + shape.width] += values
            elif shape.in_border:
                places = first + (stop - start) * np.arange(len(self)) - start
                for j, column in enumerate(values.T):
                    border.reshape(-1)[places + j] += column
        return border

    def matrix(self, predictor: int, columns: int, with_border: bool = True) -> sparse.csr_array:
        """Return one predictor's raw design, with shape (n, columns)."""
        values: list[Floats] = [np.zeros((len(self), 0))]
        places = [np.zeros((len(self), 0), dtype=np.int32)]
        for shape, first, strip in self._strips():
            if shape.predictor == predictor and (with_border or not shape.in_border):
                values.append(strip)
                places.append(first[:, None] + np.arange(shape.width))
        entries = np.hstack(values)
        indptr = entries.shape[1] * np.arange(len(self) + 1)
        return sparse.csr_array((entries.ravel(), np.hstack(places).ravel(), indptr), shape=(len(self), columns))

    def unpack(self, values: Floats, places: Ints) -> None:
        """Write all strips side by side into the first columns of `values`, and their raw columns into `places`."""
        at = 0
        for shape, first, strip in self._strips():
            own = slice(at, at := at + shape.width)
            values[:, own] = strip
            np.add(first[:, None], np.arange(shape.width), out=places[:, own])

    def strip_of(self, block: int) -> tuple[Ints, Floats]:
        """Return the first raw column (n,) and the values (n, width) of a block that has one strip."""
        return next((first, values) for shape, first, values in self._strips() if shape.block == block)

    def __len__(self) -> int:
        return self.keys.shape[1]


class Design:
    """The products of the design X = X_raw T, for K predictors at once.

    Weights and variances have a row for each of `predictor_pairs`. A pair of strips sums its
    products straight into the panel if either is in the border. Otherwise it sums them into
    *tiles*, one for each pair of first columns that occurs, and the tiles define the sparse
    pattern.
    """

    def __init__(
        self,
        columns: Columns,
        predictors: int,
        chunks: Sequence[Rows],
        links: tuple[Ints, Ints] | None = None,
        tiles: Sequence[Ints] = (),
    ) -> None:
        """Number the chunks' tiles. `links` are further entries that the pattern must hold.

        If there are rows beyond the chunks, `tiles` is the union of all their `tiles_in`.
        """
        self.columns, self.predictors = columns, predictors
        self.predictor_pairs = list(combinations_with_replacement(range(predictors), 2))
        self._shapes = chunks[0].shapes
        before = np.cumsum([0] + [shape.width for shape in self._shapes])
        self._strips = np.array(
            [(shape.width, before[index], shape.predictor, shape.is_dense) for index, shape in enumerate(self._shapes)],
            kernels.STRIP,
        )
        self._work_size = kernels.BATCH * max((s.width for s in self._shapes if s.is_dense), default=0)
        self._tiled: list[tuple[int, int]] = []  # the pairs of strips that have tiles
        self._tiles = [pd.Index(corners) for corners in tiles]
        rows, cols = self._lay_out_pairs(chunks)
        every = (rows, cols) if links is None else map(np.concatenate, zip((rows, cols), links, strict=True))
        self.pattern = ArrowPattern.holding(columns.sparse_size, columns.size - columns.sparse_size, *every)
        self._tile_entries = self.pattern.locate(rows, cols)
        self._tile_doubling = np.where(rows == cols, 2.0, 1.0)  # a diagonal entry of M + Mᵀ
        self.row_cost = sum(self._shapes[a].width * self._shapes[b].width + 8 for a, b in self._strip_pairs())

    def at(self, x: Floats) -> "Design":
        """Return the design linearised at x, which differs only if some coefficients are bounded."""
        if self.columns.bounds is None:
            return self
        tangent = copy(self)
        tangent.columns = self.columns.at(x)
        return tangent

    @property
    def linear(self) -> "Design":
        """Return the design without any bounds on its coefficients."""
        plain = copy(self)
        plain.columns = self.columns.linear
        return plain

    def _strip_pairs(self) -> list[tuple[int, int]]:
        """Return every pair of strips. The right one is in the border if either is, and otherwise is the wider."""
        shapes = self._shapes
        ranked = sorted(range(len(shapes)), key=lambda index: (shapes[index].in_border, shapes[index].width))
        return list(combinations_with_replacement(ranked, 2))

    def _lay_out_pairs(self, chunks: Sequence[Rows]) -> tuple[Ints, Ints]:
        """Give each pair its addresses, and return the row and column of every entry of every tile."""
        edge, pitch = self.columns.sparse_size, self.columns.raw_size - self.columns.sparse_size
        self._panel_length = origin = self.columns.raw_size * pitch
        key, pairs, entries = len(self._shapes), [], [np.zeros((2, 0), dtype=np.int64)]
        for a, b in self._strip_pairs():
            left, right = self._shapes[a], self._shapes[b]
            area = left.width * right.width
            if right.in_border:
                address = (-edge, a, pitch, b, 1, pitch)
            else:
                address = (origin, key, area, key, 0, right.width)
                known = (
                    self._tiles[len(self._tiled)].to_numpy() if self._tiles else _number_tiles(chunks, a, b, key, edge)
                )
                require_memory(16 * (origin - self._panel_length + known.size * area), "The products of these terms")
                corners = np.array(np.divmod(known, edge))
                self._tiled.append((a, b))
                within = np.indices((left.width, right.width)).reshape(2, 1, area)
                entries.append((corners[:, :, None] + within).reshape(2, -1))
                origin, key = origin + entries[-1].shape[1], key + 1
            weight = self.predictor_pairs.index(
                (min(left.predictor, right.predictor), max(left.predictor, right.predictor))
            )
            pairs.append(
                (
                    a,
                    b,
                    weight,
                    left.is_dense and right.is_dense and not 1 < area < _BLAS_AREA,
                    0.5 if a == b else 1,
                    *address,
                )
            )
        self._pairs, self._sums_length = np.array(pairs, kernels.PAIR), origin
        rows, cols = np.concatenate(entries, axis=1)
        return rows, cols

    def tiles_in(self, rows: Rows) -> list[Ints]:
        """Return the corners of the tiles that occur in the rows, for each pair of strips that has tiles."""
        return [pd.unique(_corners(rows, *pair, self.columns.sparse_size)) for pair in self._tiled]

    def find_tiles(self, rows: Rows) -> None:
        """Write each row's tile into its keys, for a design that was given its `tiles`."""
        for key, (pair, tiles) in enumerate(zip(self._tiled, self._tiles, strict=True), len(self._shapes)):
            rows.keys[key] = tiles.get_indexer(_corners(rows, *pair, self.columns.sparse_size))
            require_within(len(tiles), rows.keys[key])

    def multiply(self, rows: Rows, raw: Floats, offset: Floats | float = 0.0) -> Floats:
        """Return a chunk's predictors, (K, n), from the raw coefficients Tx. Given (s, raw_size), return (s, K, n)."""
        eta = np.empty((raw.size // self.columns.raw_size, self.predictors, len(rows)))
        eta[:] = offset
        kernels.multiply(self._strips, rows.values, rows.keys, raw.reshape(-1, self.columns.raw_size), eta)
        return eta if raw.ndim > 1 else eta[0]

    def multiply_transposed(self, rows: Rows, scores: Floats) -> Floats:
        """Return a chunk's share of X_rawᵀ g, (raw_size,), for g of shape (K, n). A stack of g gives a stack."""
        stack = scores if scores.ndim > 2 else scores[None]
        sums = np.zeros((len(stack), self.columns.raw_size))
        kernels.multiply_transposed(self._strips, rows.values, rows.keys, stack, sums)
        return sums if scores.ndim > 2 else sums[0]

    def cross_products(self, rows: Rows, weights: Floats, blocks: Sequence[int] | None = None) -> Floats:
        """Return a chunk's share of XᵀWX, or of its part among some blocks, for `assemble` to finish.

        `weights` has shape (K(K + 1)/2, n).
        """
        pairs = self._pairs
        if blocks is not None:
            wanted = np.array([shape.block in blocks for shape in self._shapes])
            pairs = pairs[wanted[pairs["left"]] & wanted[pairs["right"]]]
        sums = np.zeros(self._sums_length)
        kernels.cross_products(self._strips, pairs, rows.values, rows.keys, weights, sums, np.empty(self._work_size))
        return sums

    def assemble(self, sums: Floats) -> Floats:
        """Return XᵀWX on the pattern, from the total of `cross_products`."""
        matrix = np.empty(self.pattern.length)
        entries, panel = self.pattern.split(matrix)
        panel[:] = self.columns.panel_from_raw(self._raw_panel(sums))
        corner = panel[self.pattern.sparse_size :]
        corner += corner.T
        tiles = sums[self._panel_length :] * self._tile_doubling
        entries[:] = np.bincount(self._tile_entries, tiles, entries.size)
        return matrix

    def spread(self, covariance: Floats) -> Floats:
        """Return a covariance on the pattern in raw coefficients, in the layout that `quadratic_forms` reads."""
        entries, panel = self.pattern.split(covariance)
        return np.concatenate([self.columns.panel_to_raw(panel).ravel(), entries[self._tile_entries]])

    def quadratic_forms(self, rows: Rows, spread: Floats) -> Floats:
        """Return each row's variances of the predictors, and twice their covariances, with shape (K(K + 1)/2, n)."""
        forms = np.zeros((len(self.predictor_pairs), len(rows)))
        work = np.empty(self._work_size)
        kernels.quadratic_forms(self._strips, self._pairs, rows.values, rows.keys, spread, forms, work)
        return forms

    def _raw_panel(self, sums: Floats) -> Floats:
        size = self.columns.raw_size
        return sums[: self._panel_length].reshape(size, size - self.columns.sparse_size)


def _corners(rows: Rows, left: int, right: int, size: int) -> Ints:
    """Return the first row and column of each row's tile, encoded as one number."""
    return rows.keys[left].astype(np.int64) * size + rows.keys[right]


def _number_tiles(chunks: Sequence[Rows], left: int, right: int, key: int, size: int) -> Ints:
    """Write each row's tile into the chunks' keys, and return the tiles' corners."""
    pitch = size * (left != right)  # A strip's tiles with itself lie on the diagonal.
    if size * pitch <= sum(map(len, chunks)):  # A table of every possible corner is then quicker than hashing.
        numbers, count = np.full(size * (pitch + 1), -1, dtype=np.int32), 0
        for rows in chunks:
            count = kernels.number_tiles(rows.keys[left], rows.keys[right], pitch, numbers, count, rows.keys[key])
        distinct, occurring = np.empty(count, dtype=np.int64), np.flatnonzero(numbers >= 0)
        distinct[numbers[occurring]] = occurring if pitch else occurring * (size + 1)
        return distinct
    tiles, distinct = pd.factorize(np.concatenate([_corners(rows, left, right, size) for rows in chunks]))
    start = 0
    for rows in chunks:
        rows.keys[key] = tiles[start : start + len(rows)]
        start += len(rows)
    return distinct
