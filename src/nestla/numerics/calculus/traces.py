"""Traces of a symmetric matrix S with the derivatives of a Jet, row by row."""

from collections.abc import Mapping

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value

# This holds the upper triangle of S, each entry of shape (n,), with the off-diagonal entries doubled.
Forms = Mapping[tuple[int, int], Floats]


def trace(function: Jet, forms: Forms, *variables: int) -> Value:
    """Return tr(S ∇²f) for each row, or its derivative in the given variables."""
    keyed = ((form, tuple(sorted((*pair, *variables)))) for pair, form in forms.items())
    terms = [form * function[key] for form, key in keyed if key in function.partials]
    return sum(terms[1:], terms[0]) if terms else 0.0


def outer_trace(function: Jet, forms: Forms, count: int) -> tuple[Value, list[Value]]:
    """Return ∇fᵀS∇f for each row, and its derivative in each of the `count` variables."""
    doubled: list[Value] = [0.0] * count  # 2S∇f
    for (k, m), form in forms.items():
        doubled[k] += form * function[m]
        doubled[m] += form * function[k]
    gradient: list[Value] = [0.0] * count
    for k, m in forms.keys() & function.partials.keys():
        gradient[k] += function[k, m] * doubled[m]
        if k != m:
            gradient[m] += function[k, m] * doubled[k]
    return 0.5 * sum(function[k] * doubled[k] for k in range(count)), gradient
