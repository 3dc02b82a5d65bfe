"""`axpy` and `dot` on short runs of numbers, four at a time.

A cubic B-spline has four entries per row, which is one vector register. The compiler does not
vectorise loops that short by itself.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nestla.arrays import Floats
from nestla.runtime.kernel import inlined

LANES = 4
_FLAGS = ("contract", "reassoc")


def _lanes(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> Any:
    """A pointer to `count` neighbouring numbers of a contiguous array, as one vector."""
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
    return builder.bitcast(first, ir.VectorType(ir.DoubleType(), count).as_pointer())


def _axpy(count: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source = _lanes(context, builder, signature.args[1], *values[1:3], count)
        target = _lanes(context, builder, signature.args[3], *values[3:5], count)
        scale = ir.VectorType(ir.DoubleType(), count)(ir.Undefined)
        for lane in range(count):
            scale = builder.insert_element(scale, values[0], cgutils.int32_t(lane))
        product = builder.fmul(scale, builder.load(source, align=8), flags=_FLAGS)
        total = builder.fadd(builder.load(target, align=8), product, flags=_FLAGS)
        builder.store(total, target, align=8)

    def typed(_: Any, scale: Any, x: Any, at_x: Any, y: Any, at_y: Any) -> Any:
        return types.void(types.float64, x, types.intp, y, types.intp), generate

    return intrinsic(typed)


def _dot(count: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left = _lanes(context, builder, signature.args[0], *values[0:2], count)
        right = _lanes(context, builder, signature.args[2], *values[2:4], count)
        product = builder.fmul(builder.load(left, align=8), builder.load(right, align=8), flags=_FLAGS)
        total = builder.extract_element(product, cgutils.int32_t(0))
        for lane in range(1, count):
            term = builder.extract_element(product, cgutils.int32_t(lane))
            total = builder.fadd(total, term, flags=_FLAGS)
        return total

    def typed(_: Any, x: Any, at_x: Any, y: Any, at_y: Any) -> Any:
        return types.float64(x, types.intp, y, types.intp), generate

    return intrinsic(typed)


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
    """The inner product of `count` numbers of x and of y, each from its own position."""
    done, total = 0, -0.0
    while done + LANES <= count:
        total += _dot_lanes(x, at_x + done, y, at_y + done)
        done += LANES
    for rest in range(LANES - 1):
        if done + rest < count:
            total += _dot_one(x, at_x + done + rest, y, at_y + done + rest)
    return total
