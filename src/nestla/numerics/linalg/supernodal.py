"""The kernels that factorise, solve and invert with a supernodal Cholesky factor (Ng and Peyton 1993).

Each sweeps over some `nodes` of a `Schedule`. One that goes up the tree adds its updates of rows from the `ends` on to
a `spill`, which is either the same array or one that its thread has to itself.
"""

import math

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.blas import (
    LEFT,
    NON_UNIT,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    UPPER,
    gemm,
    lauum,
    potrf,
    symm,
    syrk,
    trmm,
    trsm,
    trtri,
)  # fmt: skip
from nestla.numerics.linalg.lanes import axpy, dot
from nestla.numerics.linalg.symbolic import Supernodes
from nestla.numerics.runtime.kernel import inlined, kernel


@inlined
def _open(layout: Supernodes, node: int, values: Floats) -> tuple[int, Ints, Floats, Floats]:
    """Return a supernode's width, the rows below it, and its diagonal and lower panels."""
    width, at = layout.first[node + 1] - layout.first[node], layout.panel_at[node]
    rows = layout.below[layout.below_at[node] : layout.below_at[node + 1]]
    return width, rows, values[at:], values[at + width * width :]


@inlined
def _segment(layout: Supernodes, rows: Ints, start: int) -> tuple[int, int, int]:
    """Return the end of a segment of rows, and the width and origin that address its target's panel."""
    target = layout.owner[rows[start]]
    stop = start + 1
    while stop < rows.size and rows[stop] < layout.first[target + 1]:
        stop += 1
    first = layout.first[target]
    return stop, layout.first[target + 1] - first, layout.panel_at[target] - first


@inlined
def _are_twins(layout: Supernodes, one: int, other: int) -> bool:
    """Return whether two supernodes have the same rows below them, as the levels of fully crossed factors do."""
    at, there, height = layout.below_at[one], layout.below_at[other], layout.below_at[one + 1] - layout.below_at[one]
    same = 0
    if height == layout.below_at[other + 1] - there:
        while same < height and layout.below[at + same] == layout.below[there + same]:
            same += 1
    return 0 < height == same


@kernel
def factorise(layout: Supernodes, nodes: Ints, ends: Ints, values: Floats, spill: Floats, work: Floats) -> bool:
    """Overwrite a matrix with its factor L. Return False if it is not positive definite."""
    is_held = False  # whether `work` holds the updates of earlier twins, which are scattered together
    for place, node in enumerate(nodes):
        width, rows, diagonal, lower = _open(layout, node, values)
        height = rows.size
        if width == 1:
            if not diagonal[0] > 0:
                return False
            diagonal[0] = math.sqrt(diagonal[0])
            for i in range(height):
                lower[i] /= diagonal[0]
        else:
            if potrf((UPPER, width, diagonal, width)) != 0:
                return False
            if height > 0:
                trsm((LEFT, UPPER, TRANSPOSED, NON_UNIT, width, height, 1.0, diagonal, width, lower, width))
                syrk((UPPER, TRANSPOSED, height, width, 1.0, lower, width, 1.0 * is_held, work, height))
            after = nodes[min(place + 1, nodes.size - 1)]
            is_wide = layout.first[after + 1] - layout.first[after] > 1
            if is_held := after != node and is_wide and _are_twins(layout, node, after):
                continue
        start, relative = 0, layout.relative_at[node]
        while start < height:
            stop, pitch, origin = _segment(layout, rows, start)
            target = values if rows[start] < ends[node] else spill
            for i in range(start, height):
                at = origin + layout.relative[relative + i - start] * pitch
                # A single column's update is an outer product, which is never formed.
                scale, update = (lower[i], lower[start:]) if width == 1 else (1.0, work[i * height + start :])
                cols = rows[start : min(stop, i + 1)]
                for j in range(cols.size):
                    target[np.uint64(at + cols[j])] -= scale * update[j]
            relative += height - start
            start = stop
    return True


@kernel
def invert(layout: Supernodes, nodes: Ints, factor: Floats, values: Floats, gathered: Floats, work: Floats) -> None:
    """Fill `values` with the entries of (LLᵀ)⁻¹ on the pattern of L, as in Takahashi, Fagan and Chin (1973).

    With Y = L₂₁ L₁₁⁻¹, a supernode's panels are Σ₂₁ = -Σ₂₂ Y and Σ₁₁ = (L₁₁ L₁₁ᵀ)⁻¹ - Yᵀ Σ₂₁.
    """
    last = -1
    for node in nodes[::-1]:
        width, rows, diagonal, lower = _open(layout, node, values)
        height, (_, _, own_factor, factor_below) = rows.size, _open(layout, node, factor)
        for i in range(width * width):
            diagonal[i] = own_factor[i]
        for i in range(height * width):
            work[i], lower[i] = factor_below[i], 0.0
        if last < 0 or not _are_twins(layout, node, last):
            _gather_inverse(layout, node, rows, values, gathered)
        last = node
        if width == 1:
            pivot, quadratic = diagonal[0], 0.0
            for i in range(height):
                row, total = gathered[i * height :], 0.0
                for j in range(i):
                    total += row[j] * work[j]
                    lower[j] += row[j] * work[i]
                lower[i] += total + row[i] * work[i]
            for i in range(height):
                quadratic += lower[i] * work[i]
                lower[i] /= -pivot
            diagonal[0] = (1 + quadratic) / (pivot * pivot)
        else:
            trtri((UPPER, NON_UNIT, width, diagonal, width))
            if height > 0:
                trmm((LEFT, UPPER, PLAIN, NON_UNIT, width, height, 1.0, diagonal, width, work, width))
                symm((RIGHT, UPPER, width, height, -1.0, gathered, height, work, width, 0.0, lower, width))
            lauum((UPPER, width, diagonal, width))
            gemm((PLAIN, TRANSPOSED, width, width, height, -1.0, work, width, lower, width, 1.0, diagonal, width))


@inlined
def _gather_inverse(layout: Supernodes, node: int, rows: Ints, values: Floats, gathered: Floats) -> None:
    """Copy the lower triangle of Σ₂₂ from the later supernodes, which already hold it."""
    start, relative, height = 0, layout.relative_at[node], rows.size
    while start < height:
        stop, pitch, origin = _segment(layout, rows, start)
        for i in range(start, height):
            at = origin + layout.relative[relative + i - start] * pitch
            cols, row = rows[start : min(stop, i + 1)], gathered[i * height + start :]
            for j in range(cols.size):
                row[j] = values[np.uint64(at + cols[j])]
        relative += height - start
        start = stop


@kernel
def solve_lower(
    layout: Supernodes, nodes: Ints, ends: Ints, values: Floats, x: Floats, spill: Floats, count: int, work: Floats
) -> None:
    """Overwrite x, a flat row-major matrix of `count` columns, with L⁻¹x."""
    for node in nodes:
        width, rows, diagonal, lower = _open(layout, node, values)
        at, end = layout.first[node] * count, ends[node]
        own = x[at:]
        if count == 1 and width > 1:
            for i in range(width):
                own[i] = (own[i] - dot(i, diagonal, i * width, x, at)) / diagonal[i * width + i]
            for i in range(rows.size):
                (x if rows[i] < end else spill)[rows[i]] -= dot(width, lower, i * width, x, at)
        elif width == 1:
            for k in range(count):
                own[k] /= diagonal[0]
            for i in range(rows.size):
                axpy(count, -lower[i], x, at, x if rows[i] < end else spill, rows[i] * count)
        else:
            trsm((RIGHT, UPPER, PLAIN, NON_UNIT, count, width, 1.0, diagonal, width, own, count))
            gemm((PLAIN, PLAIN, count, rows.size, width, 1.0, own, count, lower, width, 0.0, work, count))
            for i in range(rows.size):
                axpy(count, -1.0, work, i * count, x if rows[i] < end else spill, rows[i] * count)


@kernel
def solve_upper(layout: Supernodes, nodes: Ints, values: Floats, x: Floats, count: int, work: Floats) -> None:
    """Overwrite x, a flat row-major matrix of `count` columns, with L⁻ᵀx."""
    for node in nodes[::-1]:
        width, rows, diagonal, lower = _open(layout, node, values)
        at = layout.first[node] * count
        own = x[at:]
        if count == 1 and width == 1:
            total = own[0]
            for i in range(rows.size):
                total -= lower[i] * x[rows[i]]
            own[0] = total / diagonal[0]
        elif count == 1:
            for i in range(rows.size):
                axpy(width, -x[rows[i]], lower, i * width, x, at)
            for j in range(width - 1, -1, -1):
                own[j] /= diagonal[j * width + j]
                axpy(j, -own[j], diagonal, j * width, x, at)
        elif width == 1:
            for i in range(rows.size):
                axpy(count, -lower[i], x, rows[i] * count, x, at)
            for k in range(count):
                own[k] /= diagonal[0]
        else:
            for i in range(rows.size):
                source, target = x[rows[i] * count :], work[i * count :]
                for k in range(count):
                    target[k] = source[k]
            gemm((PLAIN, TRANSPOSED, count, width, rows.size, -1.0, work, count, lower, width, 1.0, own, count))
            trsm((RIGHT, UPPER, TRANSPOSED, NON_UNIT, count, width, 1.0, diagonal, width, own, count))
