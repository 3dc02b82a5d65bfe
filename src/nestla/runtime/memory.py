"""Refusing work that cannot fit in memory, before any of it is allocated."""

from nestla.errors import InferenceError

_ALWAYS_AVAILABLE = 2**27


def require_memory(numbers: float, purpose: str) -> None:
    """Raise unless that many 8-byte numbers fit in the memory that is free."""
    needed = 8 * numbers
    if needed < _ALWAYS_AVAILABLE:
        return
    import psutil

    free = psutil.virtual_memory().available
    if needed > free:
        raise InferenceError(
            f"{purpose} needs {needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is "
            "free. Ask for less: fewer levels, rows or draws, or a smaller basis."
        )
