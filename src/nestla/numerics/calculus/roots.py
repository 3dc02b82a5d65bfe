"""Finds the roots of many increasing functions at once."""

from collections.abc import Callable

import numpy as np

from nestla.numerics.arrays import Floats

_MOST_STEPS = 100  # enough for bisection alone to reach rounding error


def bracketed_newton(
    value_and_derivative: Callable[[Floats], tuple[Floats, Floats]],
    x: Floats,
    bracket: tuple[Floats | float, Floats | float],
    tolerance: Floats | float,
    between: Callable[[Floats, Floats], Floats] = lambda low, high: (low + high) / 2,
) -> Floats:
    """Return roots, in the shape of the start x, by Newton's method safeguarded with bisection.

    `value_and_derivative` returns the functions' values and derivatives. A step that would leave the bracket goes
    `between` its ends instead. A NaN value gives a NaN root.
    """
    low, high = bracket
    for _ in range(_MOST_STEPS):
        value, derivative = value_and_derivative(x)
        low, high = np.where(value < 0, x, low), np.where(value > 0, x, high)
        newton = x - value / np.maximum(derivative, 1e-300)
        is_inside = (low <= newton) & (newton <= high) & (derivative < np.inf)
        previous, x = x, np.where(is_inside, newton, between(low, high))
        if not (np.abs(x - previous) > tolerance + 1e-15 * np.abs(x)).any():
            break
    return np.where(np.isnan(value), np.nan, x)
