"""Finds the roots of many increasing functions at once."""

from collections.abc import Callable

import numpy as np

from nestla.numerics.arrays import Floats

_MOST_STEPS = 100  # enough for bisection alone to reach rounding error


def bracketed_newton(
    gap_and_slope: Callable[[Floats], tuple[Floats, Floats]],
    x: Floats,
    bracket: tuple[Floats | float, Floats | float],
    tolerance: Floats | float,
    between: Callable[[Floats, Floats], Floats] = lambda low, high: (low + high) / 2,
) -> Floats:
    """Return roots, in the shape of the start x, by Newton's method safeguarded with bisection.

    `gap_and_slope` returns the functions' values and derivatives. A step that would leave the bracket goes `between`
    its ends instead. A NaN value gives a NaN root.
    """
    low, high = bracket
    for _ in range(_MOST_STEPS):
        gap, slope = gap_and_slope(x)
        low, high = np.where(gap < 0, x, low), np.where(gap > 0, x, high)
        newton = x - gap / np.maximum(slope, 1e-300)
        previous, x = x, np.where((low <= newton) & (newton <= high) & (slope < np.inf), newton, between(low, high))
        if not (np.abs(x - previous) > tolerance + 1e-15 * np.abs(x)).any():
            break
    return np.where(np.isnan(gap), np.nan, x)
