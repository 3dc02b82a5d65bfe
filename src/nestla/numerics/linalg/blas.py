"""SciPy's BLAS and LAPACK, callable from cached kernels.

Each routine takes Fortran's arguments in Fortran's order, as one tuple of values. LAPACK's final
`info` is left out and returned. Fortran reads a row-major array as its transpose, so our lower
triangles are its upper ones.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

LEFT, RIGHT, LOWER, UPPER, PLAIN, TRANSPOSED, NON_UNIT = map(ord, "LRLUNTN")


def _routine(library: str, name: str) -> Any:
    # Cached code is linked by name, so it survives SciPy being loaded at another address.
    symbol = f"nestla_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def by_reference(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, value).data
        # SciPy's integers have 32 or 64 bits. On a little-endian machine, a pointer to 64 serves for both.
        target = types.float64 if isinstance(kind, types.Float) else types.int64
        return cgutils.alloca_once_value(builder, context.cast(builder, value, kind, target))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        pointers = [by_reference(context, builder, kind, value) for kind, value in arguments]
        info = cgutils.alloca_once_value(builder, ir.IntType(64)(0))
        if library == "lapack":
            pointers.append(info)
        pointers = [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in pointers]
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return builder.trunc(builder.load(info), ir.IntType(32))

    return intrinsic(lambda _, arguments: (types.int32(arguments), generate))


gemm = _routine("blas", "dgemm")
gemv = _routine("blas", "dgemv")
symm = _routine("blas", "dsymm")
syrk = _routine("blas", "dsyrk")
trsm = _routine("blas", "dtrsm")
trmm = _routine("blas", "dtrmm")
potrf = _routine("lapack", "dpotrf")
trtri = _routine("lapack", "dtrtri")
lauum = _routine("lapack", "dlauum")
potri = _routine("lapack", "dpotri")
