"""A speed goal: one call of ours on one table, beside the fastest peer that gives the same answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from run import MOST_EXTRA_DEVIANCE, MOST_STANDARD_ERRORS
from stopwatch import Peer

Verdict = tuple[str, bool]  # how the two answers compare, and whether that is close enough


class Goal(NamedTuple):
    data: Callable[[np.random.Generator], pd.DataFrame]
    call: Callable[[pd.DataFrame], Any]  # It is timed, so it should end with the summary.
    goal: float  # the peer's time over ours, or without a peer our seconds
    peer: Peer | None = None
    agreement: Callable[[Any, Any], Verdict] | None = None  # of the call's result and the peer's answer
    factors: tuple[str, ...] = ()  # the columns of numbers that a peer should take as factors


def summarised(model: Any) -> Any:
    """Return a model, once its summary has been made."""
    model.summary()
    return model


def same_estimates(*names: str) -> Callable[[Any, Any], Verdict]:
    """Return a test that these fixed effects are the numbers that the peer answers with."""

    def agreement(model: Any, answer: Any) -> Verdict:
        fixed = pd.DataFrame(model.summary().fixed_effects).set_index("name").loc[list(names)]
        gap = np.abs((fixed.estimate - answer) / fixed.std_error).max()
        return f"fixed effects within {gap:.3f} se", gap <= MOST_STANDARD_ERRORS

    return agreement


def no_worse(ours: float, theirs: float, loss: str = "deviance", allowed: float = MOST_EXTRA_DEVIANCE) -> Verdict:
    """Compare a loss of ours with the peer's, where the two have different bases."""
    return f"{loss} {ours / theirs - 1:+.2%}", ours / theirs - 1 <= allowed
