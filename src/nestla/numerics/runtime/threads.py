"""The thread pool, and the limits on the number of BLAS threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the guard finds it)
from threadpoolctl import OpenBLASController, ThreadpoolController

from nestla.arguments import check_count
from nestla.errors import InferenceError
from nestla.numerics.runtime.cgroups import cpu_quota
from nestla.numerics.runtime.memory import reuse_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

# With AVX-512, the threaded `dpotrf` of the OpenBLAS in SciPy's wheels crashes at 20,000 columns, though not at 12,000.
_WIDEST_THREADED = 10_000
# The threads of BLAS spin while they wait for each other. On a narrower block they save a tenth at most, and on a busy
# machine they take several times as long as one thread.
_NARROWEST_THREADED = 1_500

_allowed: ContextVar[int | None] = ContextVar("threads", default=None)
_is_lent: ContextVar[bool] = ContextVar("is_lent", default=False)  # whether BLAS has been given those threads


@cache
def _blas_libraries(per_thread: bool) -> list[tuple[Any, bool]]:
    """Return the BLAS libraries whose limit is per thread, or else per process, each with whether it is spare.

    Idle BLAS threads spin, so two pools would slow each other down. If SciPy has a library of its own, NumPy's is
    spare, and is held to a single thread.
    """
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [
        (library, len(found) > 1 and "numpy" in Path(library.filepath).parent.name)
        for library in found
        if per_thread == _is_per_thread(library)
    ]


def _is_per_thread(library: Any) -> bool:
    """Return whether a limit binds only the thread that sets it, as MKL's does, and OpenMP's outside Windows."""
    uses_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return library.internal_api == "mkl" or (uses_openmp and os.name != "nt")


class _Limits:
    """The limits that are requested of some BLAS libraries. The lowest holds, and the last to end restores them."""

    def __init__(self, per_thread: bool) -> None:
        self.per_thread, self.lock = per_thread, threading.Lock()
        self.requested: list[int] = []
        self.original: list[int] = []
        self.applied: int | None = None

    def add(self, limit: int) -> None:
        with self.lock:
            if not self.requested:
                self.original = [library.num_threads for library, _ in _blas_libraries(self.per_thread)]
            self.requested.append(limit)
            self.apply()

    def remove(self, limit: int) -> None:
        with self.lock:
            self.requested.remove(limit)
            self.apply()

    def apply(self) -> None:
        if self.applied == (lowest := min(self.requested) if self.requested else None):
            return
        self.applied = lowest
        for (library, is_spare), original in zip(_blas_libraries(self.per_thread), self.original, strict=True):
            # threadpoolctl ignores all threads but the first to set OpenBLAS, and any of ours may be the last to end.
            OpenBLASController.clear_controlling_thread(force=True)
            library.set_num_threads(1 if is_spare and self.requested else min([original, *self.requested]))
            OpenBLASController.clear_controlling_thread()


class _Local(threading.local):
    """The BLAS limits that each thread keeps for itself."""

    def __init__(self) -> None:
        self.limits = _Limits(per_thread=True)


class _Shared:
    """The thread pool and BLAS limits that all threads of a process share. A forked child gets new ones."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="nestla")
        self.turn, self.limits = threading.Lock(), _Limits(per_thread=False)
        self.quota = cpu_quota()


_local, _shared = _Local(), _Shared()


def _reset_after_fork() -> None:
    global _shared
    _shared.limits.requested = []  # The threads that asked for these limits do not exist in the child.
    _shared.limits.apply()
    _shared = _Shared()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def one_at_a_time() -> AbstractContextManager[Any]:
    """Return a process-wide lock, to hold during a short call into a library that is not thread-safe."""
    return _shared.turn


@dataclass(slots=True)
class _Limit:
    scopes: tuple[_Limits, ...]
    limit: int

    def __enter__(self) -> None:
        for scope in self.scopes:
            scope.add(self.limit)

    def __exit__(self, *_: object) -> None:
        for scope in self.scopes:
            scope.remove(self.limit)


def blas_threads(limit: int) -> AbstractContextManager[None]:
    """Hold BLAS to `limit` threads. Where the setting is process-wide, the lowest request of any thread holds."""
    return _Limit((_shared.limits, _local.limits) if _blas_libraries(True) else (_shared.limits,), limit)


def threads_for_block(width: int) -> AbstractContextManager[None]:
    """Return a context for work on a dense block with this many columns. Only a large one gets the threads of BLAS."""
    if width > _WIDEST_THREADED:
        return blas_threads(1)
    allowed = _allowed.get() or 1
    return _lent(allowed) if width >= _NARROWEST_THREADED and allowed > 1 and not _is_lent.get() else nullcontext()


@contextmanager
def _lent(threads: int) -> Iterator[None]:
    """Put a higher limit in place of the one that `running` set. Any other limit still holds."""
    token, resting = _is_lent.set(True), blas_threads(1)
    with blas_threads(threads):
        resting.__exit__(None, None, None)
        try:
            yield
        finally:
            resting.__enter__()
            _is_lent.reset(token)


def usable_cores() -> int:
    """Return the number of cores that the process may use, under its CPU affinity and any quota of a container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _shared.quota or cores)


@contextmanager
def running(threads: int | None) -> Iterator[None]:
    """Run numerical work on at most `threads` cores, with NumPy's floating-point warnings off.

    BLAS keeps to one thread outside `threads_for_block`. When these contexts are nested, the lowest limit holds.
    """
    threads = threads if threads is None else check_count(threads, "threads", 1)
    limit = min(filter(None, (threads, _allowed.get(), usable_cores())))
    for_blas = blas_threads(limit if _allowed.get() else 1)
    token = _allowed.set(limit)
    reuse_freed_memory()
    try:
        with for_blas, np.errstate(all="ignore"):
            yield
    except MemoryError as error:
        raise InferenceError(f"The memory ran out. {error}. Ask for fewer terms, levels or rows.") from None
    finally:
        _allowed.reset(token)


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply a function to each item, on the cores allowed. Results keep the items' order."""
    if len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: dict[int, BaseException] = {}
    waiting = iter(range(len(items)))

    def work() -> None:
        with blas_threads(1), np.errstate(all="ignore"):
            while not failures and (index := next(waiting, None)) is not None:
                try:
                    results[index] = function(items[index])
                except BaseException as error:
                    failures[index] = error

    def help_out() -> None:
        _allowed.set(1)  # in a copy of the caller's context, which holds its trace
        work()

    with blas_threads(1):
        helpers = [
            _shared.pool.submit(copy_context().run, help_out) for _ in range(min(_allowed.get() or 1, len(items)) - 1)
        ]
        work()
        for helper in helpers:
            if not helper.cancel():  # Waiting for a helper that is still queued could deadlock.
                helper.result()
    if failures:
        raise failures[min(failures)]
    return results
