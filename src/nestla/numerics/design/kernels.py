"""The four products of a chunk of rows: Xβ, Xᵀg, XᵀWX and diag(XΣXᵀ).

`values` holds the strips one after another, each row-major. Row s of `keys` holds strip s's first
column in each row; further rows number the tiles of sparse pairs. Every loop over rows is written
once and inlined with the commonest widths as constants.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.blas import PLAIN, TRANSPOSED, gemm, gemv
from nestla.numerics.linalg.lanes import FOUR, ONE, add_outer_tile, axpy, dot, tile_form
from nestla.numerics.runtime.kernel import inlined, kernel

STRIP = np.dtype([(name, np.int64) for name in ("width", "before", "predictor", "dense")])

# Entry (i, j) of a pair's product is summed at
#     origin + keys[major] * major_step + keys[minor] * minor_step + i * pitch + j.
PAIR = np.dtype(
    [(name, np.int64) for name in ("left", "right", "weight", "dense")]
    + [("share", np.float64)]  # ½ for a strip with itself, which M + Mᵀ counts twice
    + [(name, np.int64) for name in ("origin", "major", "major_step", "minor", "minor_step", "pitch")]
)

# Rows are taken this many at a time. Larger batches have less overhead, until their strips no longer fit the cache.
BATCH = 1024

Records = NDArray[Any]


@inlined
def _add_run(width: int, scattered: bool, scale: float, x: Floats, at_x: int, y: Floats, at_y: int) -> None:
    """Do an `axpy`, one number at a time if the run is short and successive runs may overlap.

    A vector load stalls on a recent store that it partly overlaps.
    """
    if scattered or width > 4:
        axpy(width, scale, x, at_x, y, at_y)
    else:
        for j in range(width):
            axpy(1, scale, x, at_x + j, y, at_y + j)


@inlined
def _gather(width: int, strip: Floats, starts: Ints, x: Floats, out: Floats) -> None:
    for row in range(starts.size):
        out[row] += dot(width, strip, row * width, x, starts[row])


@inlined
def _scatter(width: int, strip: Floats, starts: Ints, scores: Floats, out: Floats) -> None:
    for row in range(starts.size):
        _add_run(width, False, scores[row], strip, row * width, out, starts[row])


@inlined
def _scatter_runs(strip: Floats, starts: Ints, scores: Floats, out: Floats) -> None:
    """Do `_scatter` for one column. Tables are often sorted by group, so a group's run is summed in a register."""
    total = 0.0
    for row in range(starts.size):
        total += scores[row] * strip[row]
        if row + 1 == starts.size or starts[row + 1] != starts[row]:
            out[np.uint64(starts[row])] += total
            total = 0.0


@kernel
def multiply(strips: Records, values: Floats, keys: Ints, xs: Floats, out: Floats) -> None:
    """Add Xx to `out`, (s, K, n), for each row x of `xs`, (s, raw_size)."""
    for index in range(strips.size):
        strip = strips[index]
        for item in range(len(xs)):
            rest = (values[strip.before * keys.shape[1] :], keys[index], xs[item], out[item, strip.predictor])
            if strip.dense and strip.width > 1:
                x = xs[item][keys[index, 0] :]
                gemv((TRANSPOSED, strip.width, keys.shape[1], 1.0, rest[0], strip.width, x, 1, 1.0, rest[3], 1))
            elif strip.width == 4:
                _gather(FOUR, *rest)
            elif strip.width == 1:
                _gather(ONE, *rest)
            else:
                _gather(strip.width, *rest)


@kernel
def multiply_transposed(strips: Records, values: Floats, keys: Ints, scores: Floats, out: Floats) -> None:
    """Add Xᵀg to `out`, (s, raw_size), for each g in `scores`, (s, K, n)."""
    for index in range(strips.size):
        strip = strips[index]
        for item in range(len(scores)):
            entries, row = values[strip.before * keys.shape[1] :], scores[item, strip.predictor]
            if strip.dense:  # summed in registers, as each store would wait for the one before
                gemv(
                    (
                        PLAIN,
                        strip.width,
                        row.size,
                        1.0,
                        entries,
                        strip.width,
                        row,
                        1,
                        1.0,
                        out[item][keys[index, 0] :],
                        1,
                    )
                )
            elif strip.width == 4:
                _scatter(FOUR, entries, keys[index], row, out[item])
            elif strip.width == 1:
                _scatter_runs(entries, keys[index], row, out[item])
            else:
                _scatter(strip.width, entries, keys[index], row, out[item])


@kernel
def add_column_sums(width: int, strip: Floats, starts: Ints, weights: Floats, out: Floats) -> None:
    """Add Xᵀw to `out`, for one strip that is not yet part of a design."""
    if width == 4:
        _scatter(FOUR, strip, starts, weights, out)
    else:
        _scatter(width, strip, starts, weights, out)


@kernel
def number_tiles(left: Ints, right: Ints, pitch: int, numbers: Ints, count: int, out: Ints) -> int:
    """Look up each row's tile in a table of `numbers`, where a new one has -1. Return the new `count` of tiles."""
    for row in range(out.size):
        corner = left[row] * pitch + right[row]
        if numbers[corner] < 0:
            numbers[corner], count = count, count + 1
        out[row] = numbers[corner]
    return count


@inlined
def _batch(strips: Records, pair: Any, values: Floats, keys: Ints, start: int) -> Any:
    """Return the two strips of a pair and its two rows of keys, for the batch of rows from `start`."""
    left, right, rows = strips[pair.left], strips[pair.right], keys.shape[1]
    stop = min(start + BATCH, rows)
    return (
        values[left.before * rows + start * left.width :],
        values[right.before * rows + start * right.width :],
        keys[pair.major][start:stop],
        keys[pair.minor][start:stop],
    )


@inlined
def _add_outer(
    height: int,
    width: int,
    left: Floats,
    right: Floats,
    major: Ints,
    minor: Ints,
    pair: Any,
    weights: Floats,
    sums: Floats,
) -> None:
    origin, major_step, minor_step, pitch = (pair.origin, pair.major_step, pair.minor_step, pair.pitch)
    share = pair.share
    for row in range(major.size):
        at, weight = (origin + major[row] * major_step + minor[row] * minor_step, share * weights[row])
        if height == width == 4:
            add_outer_tile(weight, left, 4 * row, right, 4 * row, sums, at, pitch)
            continue
        for i in range(height):
            _add_run(
                width, height > 1, weight * left[np.uint64(row * height + i)], right, row * width, sums, at + i * pitch
            )


@inlined
def _add_form(
    height: int,
    width: int,
    left: Floats,
    right: Floats,
    major: Ints,
    minor: Ints,
    pair: Any,
    matrix: Floats,
    out: Floats,
) -> None:
    origin, major_step, minor_step, pitch = (pair.origin, pair.major_step, pair.minor_step, pair.pitch)
    share = 2 * pair.share
    for row in range(major.size):
        at, form = origin + major[row] * major_step + minor[row] * minor_step, -0.0
        if height == width == 4:
            out[row] += share * tile_form(left, 4 * row, right, 4 * row, matrix, at, pitch)
            continue
        for i in range(height):
            form += left[np.uint64(row * height + i)] * dot(width, right, row * width, matrix, at + i * pitch)
        out[row] += share * form


@inlined
def _add_outer_dense(
    height: int,
    width: int,
    left: Floats,
    right: Floats,
    major: Ints,
    minor: Ints,
    pair: Any,
    weights: Floats,
    sums: Floats,
    work: Floats,
) -> None:
    tile = sums[pair.origin + major[0] * pair.major_step + minor[0] * pair.minor_step :]
    if width == 1:  # an intercept with itself, which is not worth a call
        total = 0.0
        for row in range(major.size):
            total += weights[row] * left[row] * right[row]
        tile[0] += pair.share * total
        return
    for row in range(major.size):
        source, scaled = left[row * height :], work[row * height :]
        for i in range(height):
            scaled[i] = weights[row] * source[i]
    share = pair.share
    gemm((PLAIN, TRANSPOSED, width, height, major.size, share, right, width, work, height, 1.0, tile, pair.pitch))


@inlined
def _add_form_dense(
    height: int,
    width: int,
    left: Floats,
    right: Floats,
    major: Ints,
    minor: Ints,
    pair: Any,
    matrix: Floats,
    out: Floats,
    work: Floats,
) -> None:
    tile = matrix[pair.origin + major[0] * pair.major_step + minor[0] * pair.minor_step :]
    share = 2 * pair.share
    gemm((TRANSPOSED, PLAIN, height, major.size, width, share, tile, pair.pitch, right, width, 0.0, work, height))
    for row in range(major.size):
        out[row] += dot(height, left, row * height, work, row * height)


@kernel
def cross_products(
    strips: Records, pairs: Records, values: Floats, keys: Ints, weights: Floats, sums: Floats, work: Floats
) -> None:
    """Add M to `sums`, where XᵀWX = M + Mᵀ. `weights` has a row per pair of predictors."""
    for start in range(0, keys.shape[1], BATCH):
        for index in range(pairs.size):
            pair = pairs[index]
            height, width = strips[pair.left].width, strips[pair.right].width
            rest = _batch(strips, pair, values, keys, start) + (pair, weights[pair.weight][start:], sums)
            if pair.dense:
                _add_outer_dense(height, width, *rest + (work,))
            elif height == 4 and width == 4:
                _add_outer(FOUR, FOUR, *rest)
            elif height == 1 and width == 4:
                _add_outer(ONE, FOUR, *rest)
            elif height == 1 and width == 1:
                _add_outer(ONE, ONE, *rest)
            else:
                _add_outer(height, width, *rest)


@kernel
def quadratic_forms(
    strips: Records, pairs: Records, values: Floats, keys: Ints, matrix: Floats, out: Floats, work: Floats
) -> None:
    """Add each row's ∂ tr(Σ XᵀWX)/∂W to `out`. This is the adjoint of `cross_products`."""
    for start in range(0, keys.shape[1], BATCH):
        for index in range(pairs.size):
            pair = pairs[index]
            height, width = strips[pair.left].width, strips[pair.right].width
            rest = _batch(strips, pair, values, keys, start) + (pair, matrix, out[pair.weight][start:])
            if pair.dense and width > 1:
                _add_form_dense(height, width, *rest + (work,))
            elif height == 4 and width == 4:
                _add_form(FOUR, FOUR, *rest)
            elif height == 1 and width == 4:
                _add_form(ONE, FOUR, *rest)
            elif height == 1 and width == 1:
                _add_form(ONE, ONE, *rest)
            else:
                _add_form(height, width, *rest)
