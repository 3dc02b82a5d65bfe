"""Traces of a symmetric matrix S with the derivatives of a Jet, row by row."""

from collections.abc import Mapping

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value

# The upper triangle of S, with the entries off the diagonal doubled
Forms = Mapping[tuple[int, int], Floats]


def trace(function: Jet, forms: Forms, *variables: int) -> Value:
    """tr(S ∇²f), or its derivative in some variables."""
    keyed = ((form, tuple(sorted((*pair, *variables)))) for pair, form in forms.items())
    terms = [form * function[key] for form, key in keyed if key in function.partials]
    return sum(terms[1:], terms[0]) if terms else 0.0


def outer_trace(function: Jet, forms: Forms, count: int) -> tuple[Value, list[Value]]:
    """∇fᵀS∇f, and its derivative in each of the `count` variables."""
    doubled: list[Value] = [0.0] * count  # 2S∇f
    for (k, m), form in forms.items():
        doubled[k] += form * function[m]
        doubled[m] += form * function[k]
    slopes: list[Value] = [0.0] * count
    for k, m in forms.keys() & function.partials.keys():
        slopes[k] += function[k, m] * doubled[m]
        if k != m:
            slopes[m] += function[k, m] * doubled[k]
    return 0.5 * sum(function[k] * doubled[k] for k in range(count)), slopes
