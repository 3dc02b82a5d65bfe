"""Derivatives of a function that cannot be given a `Jet`, as a prior cannot: it is any object with `logpdf`."""

from collections.abc import Callable
from typing import Any

_SPACING = 1e-4


def differenced(function: Callable[[Any], Any], at: Any) -> tuple[Any, Any, Any]:
    """The value and two derivatives, of a function of one number or of each in an array."""
    before, here, after = function(at - _SPACING), function(at), function(at + _SPACING)
    return here, (after - before) / (2 * _SPACING), (after - 2 * here + before) / _SPACING**2
