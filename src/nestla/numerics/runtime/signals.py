"""Delays signals during the few steps that must not be interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def postponed(*, fatal: bool) -> Iterator[None]:
    """Delay SIGINT and SIGTERM until the block ends.

    With `fatal`, this applies to signals that would end the process at once. Otherwise it applies to those with a
    Python handler, which would raise an exception.
    """
    arrived: list[int] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    held = [
        number for number, handler in handlers.items() if (handler is signal.SIG_DFL if fatal else callable(handler))
    ]
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        held = []
    for number in held:
        signal.signal(number, lambda received, _: arrived.append(received))
    try:
        yield
    finally:
        for number in held:
            signal.signal(number, handlers[number])
        for received in arrived:
            signal.raise_signal(received)
