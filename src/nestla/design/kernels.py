"""The four products of a chunk of rows: Xβ, Xᵀg, XᵀWX and diag(XΣXᵀ).

`values` holds the strips one after another, each row-major. Row s of `keys` holds strip s's first
column in each row; further rows number the tiles of sparse pairs. Every loop over rows is written
once and inlined with the commonest widths as constants.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nestla.arrays import Floats, Ints
from nestla.linalg.blas import PLAIN, TRANSPOSED, gemm
from nestla.linalg.lanes import axpy, dot
from nestla.runtime.kernel import inlined, kernel

STRIP = np.dtype([(name, np.int64) for name in ("width", "before", "predictor")])

# Entry (i, j) of a pair's product is summed at
#     origin + keys[major] * major_step + keys[minor] * minor_step + i * pitch + j.
PAIR = np.dtype(
    [(name, np.int64) for name in ("left", "right", "weight", "dense")]
    + [(name, np.int64) for name in ("origin", "major", "major_step", "minor", "minor_step", "pitch")]
)

# Rows are taken this many at a time, so that every pair finds its strips in the cache.
BATCH = 1024

Records = NDArray[Any]


@inlined
def _gather(width: int, strip: Floats, starts: Ints, x: Floats, out: Floats) -> None:
    for row in range(starts.size):
        out[row] += dot(width, strip, row * width, x, starts[row])


@inlined
def _scatter(width: int, strip: Floats, starts: Ints, scores: Floats, out: Floats) -> None:
    for row in range(starts.size):
        axpy(width, scores[row], strip, row * width, out, starts[row])


@kernel
def multiply(strips: Records, values: Floats, keys: Ints, x: Floats, out: Floats) -> None:
    """Add Xx to `out`, which has a row per predictor."""
    for index in range(strips.size):
        strip = strips[index]
        rest = (values[strip.before * keys.shape[1] :], keys[index], x, out[strip.predictor])
        if strip.width == 4:
            _gather(np.int64(4), *rest)
        elif strip.width == 1:
            _gather(np.int64(1), *rest)
        else:
            _gather(strip.width, *rest)


@kernel
def multiply_transposed(strips: Records, values: Floats, keys: Ints, scores: Floats, out: Floats) -> None:
    """Add Xᵀg to `out`, where g has a row per predictor."""
    for index in range(strips.size):
        strip = strips[index]
        rest = (values[strip.before * keys.shape[1] :], keys[index], scores[strip.predictor], out)
        if strip.width == 4:
            _scatter(np.int64(4), *rest)
        elif strip.width == 1:
            _scatter(np.int64(1), *rest)
        else:
            _scatter(strip.width, *rest)


@kernel
def add_column_sums(width: int, strip: Floats, starts: Ints, weights: Floats, out: Floats) -> None:
    """Add Xᵀw to `out`, for one strip that is not yet part of a design."""
    _scatter(width, strip, starts, weights, out)


@inlined
def _batch(strips: Records, pair: Any, values: Floats, keys: Ints, start: int) -> Any:
    """The two strips of a pair and its two rows of keys, for the batch of rows from `start`."""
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
    height: int, width: int, left: Floats, right: Floats, major: Ints, minor: Ints,
    pair: Any, weights: Floats, sums: Floats,
) -> None:  # fmt: skip
    origin, major_step, minor_step, pitch = pair.origin, pair.major_step, pair.minor_step, pair.pitch
    share = 0.5 if pair.left == pair.right else 1.0
    for row in range(major.size):
        at, weight = origin + major[row] * major_step + minor[row] * minor_step, share * weights[row]
        for i in range(height):
            axpy(width, weight * left[np.uint64(row * height + i)], right, row * width, sums, at + i * pitch)


@inlined
def _add_form(
    height: int, width: int, left: Floats, right: Floats, major: Ints, minor: Ints,
    pair: Any, matrix: Floats, out: Floats,
) -> None:  # fmt: skip
    origin, major_step, minor_step, pitch = pair.origin, pair.major_step, pair.minor_step, pair.pitch
    share = 1.0 if pair.left == pair.right else 2.0
    for row in range(major.size):
        at, form = origin + major[row] * major_step + minor[row] * minor_step, -0.0
        for i in range(height):
            form += left[np.uint64(row * height + i)] * dot(width, right, row * width, matrix, at + i * pitch)
        out[row] += share * form


@inlined
def _add_outer_dense(
    height: int, width: int, left: Floats, right: Floats, major: Ints, minor: Ints,
    pair: Any, weights: Floats, sums: Floats, work: Floats,
) -> None:  # fmt: skip
    tile = sums[pair.origin + major[0] * pair.major_step + minor[0] * pair.minor_step :]
    for row in range(major.size):
        source, scaled = left[row * height :], work[row * height :]
        for i in range(height):
            scaled[i] = weights[row] * source[i]
    share = 0.5 if pair.left == pair.right else 1.0
    gemm((PLAIN, TRANSPOSED, width, height, major.size, share, right, width, work, height, 1.0, tile, pair.pitch))


@inlined
def _add_form_dense(
    height: int, width: int, left: Floats, right: Floats, major: Ints, minor: Ints,
    pair: Any, matrix: Floats, out: Floats, work: Floats,
) -> None:  # fmt: skip
    tile = matrix[pair.origin + major[0] * pair.major_step + minor[0] * pair.minor_step :]
    share = 1.0 if pair.left == pair.right else 2.0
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
                _add_outer(np.int64(4), np.int64(4), *rest)
            elif height == 1 and width == 4:
                _add_outer(np.int64(1), np.int64(4), *rest)
            elif height == 1 and width == 1:
                _add_outer(np.int64(1), np.int64(1), *rest)
            else:
                _add_outer(height, width, *rest)


@kernel
def quadratic_forms(
    strips: Records, pairs: Records, values: Floats, keys: Ints, matrix: Floats, out: Floats, work: Floats
) -> None:
    """The adjoint of `cross_products`: add each row's ∂ tr(Σ XᵀWX)/∂W to `out`."""
    for start in range(0, keys.shape[1], BATCH):
        for index in range(pairs.size):
            pair = pairs[index]
            height, width = strips[pair.left].width, strips[pair.right].width
            rest = _batch(strips, pair, values, keys, start) + (pair, matrix, out[pair.weight][start:])
            if pair.dense:
                _add_form_dense(height, width, *rest + (work,))
            elif height == 4 and width == 4:
                _add_form(np.int64(4), np.int64(4), *rest)
            elif height == 1 and width == 4:
                _add_form(np.int64(1), np.int64(4), *rest)
            elif height == 1 and width == 1:
                _add_form(np.int64(1), np.int64(1), *rest)
            else:
                _add_form(height, width, *rest)
