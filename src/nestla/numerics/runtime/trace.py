"""The record of what a fit did, which is kept on the model and sent to the logger `nestla`."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from nestla.errors import InferenceError

Kind = Literal["fit", "step", "restart", "failure"]

_logger = logging.getLogger("nestla")
_events: ContextVar[list["Event"] | None] = ContextVar("events", default=None)


class Event(NamedTuple):
    """One thing that happened in a fit. `log_marginal_likelihood` is NaN where it has none."""

    kind: Kind
    message: str
    log_marginal_likelihood: float = math.nan


@contextmanager
def tracing() -> Iterator[list[Event]]:
    """Collect the events that are recorded within the block, in the list that is yielded."""
    events: list[Event] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)


def record(kind: Kind, message: str, log_marginal_likelihood: float = math.nan) -> None:
    """Add an event to the trace that is being collected, if there is one, and log it."""
    if (events := _events.get()) is not None:
        events.append(Event(kind, message, float(log_marginal_likelihood)))
    if _logger.isEnabledFor(level := logging.DEBUG if kind == "step" else logging.INFO):
        value = "" if math.isnan(log_marginal_likelihood) else f" ({log_marginal_likelihood:.6f})"
        _logger.log(level, "%s: %s%s", kind, message, value)


@contextmanager
def tolerating(attempt: str, errors: tuple[type[InferenceError], ...] = (InferenceError,)) -> Iterator[None]:
    """Go on past the block if it fails with one of the `errors`, and record that the `attempt` failed."""
    try:
        yield
    except errors as error:
        record("failure", f"{attempt} failed. {error}")
