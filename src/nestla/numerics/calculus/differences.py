"""Finite differences, for a function that cannot take a `Jet`, such as a user's prior."""

from collections.abc import Callable
from typing import Any

_SPACING = 1e-4  # balances truncation against rounding in the second derivative


def differenced(function: Callable[[Any], Any], at: Any) -> tuple[Any, Any, Any]:
    """Return the value and two derivatives of an elementwise function, by central differences."""
    before, here, after = function(at - _SPACING), function(at), function(at + _SPACING)
    return here, (after - before) / (2 * _SPACING), (after - 2 * here + before) / _SPACING**2
