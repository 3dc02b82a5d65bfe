"""Holding a signal back from the few steps that it must not cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def postponed(*, fatal: bool) -> Iterator[None]:
    """Deliver Ctrl-C or `kill` afterwards: if it would end the process outright, or else if it would raise."""
    arrived: list[int] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    held = [
        number for number, handler in handlers.items() if (handler is signal.SIG_DFL if fatal else callable(handler))
    ]
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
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
