"""Products with a symmetric matrix that is given by the rows, columns and values of one triangle."""

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.lanes import axpy, dot
from nestla.numerics.runtime.kernel import kernel


def symmetric_product(rows: Ints, cols: Ints, entries: Floats, x: Floats, size: int) -> Floats:
    """Return Sx for x of shape (size,) or (size, k), where S is given by the entries of one triangle."""
    product, count = np.zeros(x.shape), x.size // size
    _add_symmetric_product(rows, cols, entries.ravel(), x.ravel(), count, product.reshape(size * count))
    return product


def add_row_products(rows: Ints, cols: Ints, left: Floats, right: Floats, out: Floats) -> None:
    """Add the given entries of `left @ right.T` to a vector."""
    _add_row_products(rows, cols, left.ravel(), right.ravel(), left.shape[1], out)


@kernel
def _add_symmetric_product(rows: Ints, cols: Ints, entries: Floats, x: Floats, count: int, out: Floats) -> None:
    for at in range(rows.size):
        row, col = rows[at] * count, cols[at] * count
        axpy(count, entries[at], x, col, out, row)
        if row != col:
            axpy(count, entries[at], x, row, out, col)


@kernel
def _add_row_products(rows: Ints, cols: Ints, left: Floats, right: Floats, rank: int, out: Floats) -> None:
    for at in range(rows.size):
        out[at] += dot(rank, left, rows[at] * rank, right, cols[at] * rank)
