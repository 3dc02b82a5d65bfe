"""The limits that Linux control groups put on memory and cores, as containers and batch schedulers set them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_memory() -> float:
    """Return the bytes left under the tightest limit. Cached files do not count as used, since they can be dropped."""
    free = math.inf
    for group, is_v1 in _groups("memory"):
        with suppress(OSError, ValueError):  # The group has no such file, or its limit is "max".
            limit = int((group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text())
            usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            free = min(free, limit - int(usage.get("total_rss" if is_v1 else "anon", 0)))
    return free


def cpu_quota() -> int | None:
    """Return the tightest quota of CPU time as a number of cores, rounded up, or None if there is none."""
    quotas = []
    for group, is_v1 in _groups("cpu"):
        with suppress(OSError, ValueError):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
            quota, period = (int(word) for name in files for word in (group / name).read_text().split())
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the directory of this process's group and of each group above it, and whether it is of version 1."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own, mount = PurePosixPath(name.lstrip("/")), _MOUNT / controller if controllers else _MOUNT
                yield from ((mount / group, bool(controllers)) for group in (own, *own.parents))
