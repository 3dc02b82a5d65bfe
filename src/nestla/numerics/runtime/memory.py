"""Reusing freed memory, and refusing work that cannot fit in memory before any of it is allocated."""

from functools import cache

import numpy as np

from nestla.errors import InferenceError
from nestla.numerics.runtime import cgroups

_ALWAYS_AVAILABLE = 2**27  # Requests for fewer bytes skip the check, which would cost more than it protects.
_REUSED_BYTES = 2**24  # Up to twice this stays with the process when it is freed. Less costs more page faults.


@cache
def reuse_freed_memory() -> None:
    """Stop glibc from returning each pass's temporary arrays to the system, which would zero them again for the next.

    Its thresholds for that follow the largest block that has been freed (see mallopt(3)). This one is never touched.
    """
    np.empty(_REUSED_BYTES, np.uint8)


def require_memory(numbers: float, purpose: str) -> None:
    """Raise unless that many 8-byte numbers fit in the memory that is free."""
    needed = 8 * numbers
    if needed < _ALWAYS_AVAILABLE:
        return
    if needed > (free := _free_bytes()):
        raise InferenceError(
            f"{purpose} needs {needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is "
            "free. Ask for less: fewer levels, rows or draws, or a smaller basis."
        )


def _free_bytes() -> float:
    """Return the bytes that can still be allocated under the limits of the machine, a container and `ulimit -v`."""
    import psutil

    process = psutil.Process()
    free = min(psutil.virtual_memory().available, cgroups.free_memory())
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, cap - process.memory_info().vms)
    return free
