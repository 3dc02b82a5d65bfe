"""Products of short runs of numbers, four at a time.

A cubic B-spline has four entries per row, which is one vector register. The compiler does not
vectorise loops that short by itself. The same holds for one entry of a few matrices that are stored interleaved.
"""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.kernel import inlined

LANES = 4
TILE = 2 * LANES  # matrices that are interleaved; more share each index, and take more of the cache
# Widths to pass to an inlined loop. Plain literals would each compile a copy of it.
ONE: Any = np.int64(1)
FOUR: Any = np.int64(4)
_FLAGS = ("contract", "reassoc")


class _Vectors:
    """Emits the vector instructions of an intrinsic, whose arrays are each followed by a position."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any, count: int, unit: int = 1) -> None:
        """Each vector has `count` numbers, and a position counts runs of `unit` numbers."""
        self._builder, self._type = builder, ir.VectorType(ir.DoubleType(), count)
        self.places = [
            builder.gep(
                context.make_array(kind)(context, builder, values[index]).data,
                [builder.mul(values[index + 1], cgutils.intp_t(unit))],
            )
            for index, kind in enumerate(signature.args)
            if isinstance(kind, types.Array)
        ]

    def load(self, place: Any) -> Any:
        return self._builder.load(self._builder.bitcast(place, self._type.as_pointer()), align=8)

    def store(self, place: Any, vector: Any) -> None:
        self._builder.store(vector, self._builder.bitcast(place, self._type.as_pointer()), align=8)

    def add_to(self, place: Any, vector: Any) -> None:
        self.store(place, self._builder.fadd(self.load(place), vector, flags=_FLAGS))

    def scaled(self, number: Any, vector: Any) -> Any:
        spread = self._type(ir.Undefined)
        for lane in range(self._type.count):
            spread = self._builder.insert_element(spread, number, cgutils.int32_t(lane))
        return self._builder.fmul(spread, vector, flags=_FLAGS)

    def sum(self, terms: Iterable[Any]) -> Any:
        return reduce(partial(self._builder.fadd, flags=_FLAGS), terms)

    def dot(self, left: Any, right: Any) -> Any:
        product = self._builder.fmul(left, right, flags=_FLAGS)
        return self.sum([self._builder.extract_element(product, cgutils.int32_t(i)) for i in range(self._type.count)])

    def rows(self, factors: Any, corner: Any, pitch: Any) -> Iterator[tuple[Any, Any]]:
        """Yield each row's factor and address, for a square tile."""
        for row in range(self._type.count):
            yield self._builder.load(self._builder.gep(factors, [cgutils.intp_t(row)])), corner
            corner = self._builder.gep(corner, [pitch])


def _axpy(count: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit = _Vectors(context, builder, signature, values, count)
        source, target = emit.places
        emit.add_to(target, emit.scaled(values[0], emit.load(source)))

    return intrinsic(lambda _, scale, x, i, y, j: (types.void(types.float64, x, types.intp, y, types.intp), generate))


def _dot(count: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Vectors(context, builder, signature, values, count)
        return emit.dot(*map(emit.load, emit.places))

    return intrinsic(lambda _, x, i, y, j: (types.float64(x, types.intp, y, types.intp), generate))


def _by_lane(is_subtracted: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit = _Vectors(context, builder, signature, values, TILE, TILE)
        left, right, target = emit.places
        products = builder.fmul(emit.load(left), emit.load(right), flags=_FLAGS)
        emit.store(target, builder.fsub(emit.load(target), products, flags=_FLAGS) if is_subtracted else products)

    return intrinsic(lambda _, x, i, y, j, z, k: (types.void(x, types.intp, y, types.intp, z, types.intp), generate))


# For `TILE` interleaved arrays each of x, y and z, these take (x, i, y, j, z, k). The first sets z[k] = x[i] y[j] in
# each, and the second subtracts that product from z[k].
multiply_lanes, subtract_products = _by_lane(False), _by_lane(True)


def _add_outer(context: Any, builder: Any, signature: Any, values: Any) -> None:
    emit = _Vectors(context, builder, signature, values, LANES)
    left, right, corner = emit.places
    weighted = emit.scaled(values[0], emit.load(right))
    for factor, row in emit.rows(left, corner, values[-1]):
        emit.add_to(row, emit.scaled(factor, weighted))


def _form(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    emit = _Vectors(context, builder, signature, values, LANES)
    left, right, corner = emit.places
    rows = [emit.scaled(factor, emit.load(row)) for factor, row in emit.rows(left, corner, values[-1])]
    return emit.dot(emit.sum(rows), emit.load(right))


@intrinsic
def add_outer_tile(_: Any, weight: Any, x: Any, at_x: Any, y: Any, at_y: Any, tile: Any, at: Any, pitch: Any) -> Any:
    """Add `weight` · xyᵀ to a 4 × 4 tile."""
    return types.void(types.float64, x, types.intp, y, types.intp, tile, types.intp, types.intp), _add_outer


@intrinsic
def tile_form(_: Any, x: Any, at_x: Any, y: Any, at_y: Any, tile: Any, at: Any, pitch: Any) -> Any:
    """Return xᵀTy, for a 4 × 4 tile T."""
    return types.float64(x, types.intp, y, types.intp, tile, types.intp, types.intp), _form


_axpy_lanes, _axpy_one, _dot_lanes, _dot_one = _axpy(LANES), _axpy(1), _dot(LANES), _dot(1)


@inlined
def axpy(count: int, scale: float, x: Floats, at_x: int, y: Floats, at_y: int) -> None:
    """Add `scale` times `count` numbers of x to those of y, each from its own position."""
    done = 0
    while done + LANES <= count:
        _axpy_lanes(scale, x, at_x + done, y, at_y + done)
        done += LANES
    for rest in range(LANES - 1):
        if done + rest < count:
            _axpy_one(scale, x, at_x + done + rest, y, at_y + done + rest)


@inlined
def dot(count: int, x: Floats, at_x: int, y: Floats, at_y: int) -> float:
    """Return the inner product of `count` numbers of x and of y, each from its own position."""
    done, total = 0, -0.0
    while done + LANES <= count:
        total += _dot_lanes(x, at_x + done, y, at_y + done)
        done += LANES
    for rest in range(LANES - 1):
        if done + rest < count:
            total += _dot_one(x, at_x + done + rest, y, at_y + done + rest)
    return total
