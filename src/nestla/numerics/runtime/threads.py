"""The thread pool, and the limits on the number of BLAS threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the guard finds it)
from threadpoolctl import ThreadpoolController

from nestla.arguments import check_count
from nestla.errors import InferenceError

Item = TypeVar("Item")
Result = TypeVar("Result")

_allowed: ContextVar[int | None] = ContextVar("threads", default=None)


class _Shared:
    """The thread pool and BLAS limits that all threads of a process share. A forked child gets new ones."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="nestla")
        self.lock, self.turn = threading.Lock(), threading.Lock()
        self.blas: list[Any] = []
        self.found: list[int] = []
        self.is_spare: list[bool] = []
        self.limits: list[int] = []
        self.applied: int | None = None

    def find_blas(self) -> None:
        """Find the loaded BLAS libraries, and mark NumPy's as spare if SciPy has its own.

        Idle BLAS threads spin, so two pools would slow each other down. A spare one is held to a single thread.
        """
        self.blas = ThreadpoolController().select(user_api="blas").lib_controllers
        self.is_spare = [len(self.blas) > 1 and "numpy" in Path(each.filepath).parent.name for each in self.blas]

    def add_limit(self, limit: int) -> None:
        with self.lock:
            if not self.limits:
                if not self.blas:
                    self.find_blas()
                self.found = [library.num_threads for library in self.blas]
            self.limits.append(limit)
            self.apply_limits()

    def remove_limit(self, limit: int) -> None:
        with self.lock:
            self.limits.remove(limit)
            self.apply_limits()

    def apply_limits(self) -> None:
        if self.applied == (lowest := min(self.limits) if self.limits else None):
            return
        self.applied = lowest
        for library, found, is_spare in zip(self.blas, self.found, self.is_spare, strict=True):
            library.set_num_threads(1 if is_spare and self.limits else min([found, *self.limits]))


_shared = _Shared()


def _reset_after_fork() -> None:
    global _shared
    if _shared.limits:  # The threads that hold these limits do not exist in the child.
        _shared.limits = []
        _shared.apply_limits()
    _shared = _Shared()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def one_at_a_time() -> AbstractContextManager[Any]:
    """Return a process-wide lock, to hold during a short call into a library that is not thread-safe."""
    return _shared.turn


@dataclass(slots=True)
class _Limit:
    shared: _Shared
    limit: int

    def __enter__(self) -> None:
        self.shared.add_limit(self.limit)

    def __exit__(self, *_: object) -> None:
        self.shared.remove_limit(self.limit)


def blas_threads(limit: int) -> AbstractContextManager[None]:
    """Hold BLAS to `limit` threads. The setting is process-wide, so the lowest request wins."""
    return _Limit(_shared, limit)


@contextmanager
def running(threads: int | None) -> Iterator[None]:
    """Run numerical work on at most `threads` cores, with NumPy's floating-point warnings off.

    When these contexts are nested, the lowest limit holds.
    """
    threads = threads if threads is None else check_count(threads, "threads", 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = min(filter(None, (threads, _allowed.get(), cores or 1)))
    token = _allowed.set(limit)
    try:
        with blas_threads(limit), np.errstate(all="ignore"):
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
        with np.errstate(all="ignore"):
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
