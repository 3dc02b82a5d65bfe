"""The numbers that are read from survival curves at some times, to be averaged or compared."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nestla.data.column import Column
from nestla.errors import ModelValidationError
from nestla.families.links import LINKS, Link
from nestla.numerics.arrays import Floats, evenly
from nestla.numerics.calculus.jet import Jet, Value
from nestla.results.prediction.curves import Curves

# A restricted mean is integrated between the times by which these shares have failed, and takes each piece in log time.
_LANDMARKS = -np.expm1(-np.exp([-24, -12, -6, -3, -1.5, -0.5, 0.25, 1, 2, 3.4]))
_NODES = 10  # more Gauss-Legendre nodes in each piece give more digits, and take longer
# A step function with more jumps is integrated by the midpoint rule, between about this many times. More give more
# than its four digits, and take longer.
_MOST_JUMPS = 1000
_BATCH_NUMBERS = 2**17  # larger batches of times spend less time in Python, and leave the cache
_ROWS_OF_AN_AREA = 256  # more rows at once spend less time in Python, and hold more derivatives


class _LogCumulativeHazard(Link):
    """This link maps a probability of surviving to the log cumulative hazard."""

    def eta(self, mean: Floats) -> Floats:
        return np.log(-np.log(np.minimum(mean, 1 - 1e-16)))

    def log_mean(self, eta: Value) -> Value:
        return -np.exp(eta)


class Readings(NamedTuple):
    """A number that is read from each curve at each of some `times`."""

    of: Callable[[Curves, float], Value]
    times: Floats
    link: Link  # on whose scale it is nearest to normal
    rows_at_once: int = 2**15

    @classmethod
    def survival(cls, times: Floats) -> "Readings":
        return cls(lambda curves, time: np.exp(curves.log_survival(np.array([time]))), times, _LogCumulativeHazard())

    @classmethod
    def restricted_means(cls, times: Floats) -> "Readings":
        return cls(restricted_mean, times, LINKS["identity"], _ROWS_OF_AN_AREA)

    @classmethod
    def log_hazards(cls, times: Floats) -> "Readings":
        return cls(lambda curves, time: curves.log_hazard(np.array([time])), times, LINKS["identity"])


def restricted_mean(curves: Any, horizon: float) -> Value:
    """Return the area up to `horizon` under each of some `Curves`, or under their mixture.

    A Jet keeps a derivative in the baseline for each time.
    """
    total: Value = np.zeros(curves.shape)
    for times, weights in _smooth_rule(curves, horizon) if curves.jumps is None else _step_rule(curves, horizon):
        parts = np.exp(curves.log_survival(times)) * weights
        if not isinstance(parts, Jet):
            total = total + parts.sum(axis=0)
            continue
        every = {key: np.broadcast_to(own, parts.value.shape) for key, own in parts.partials.items()}
        summed = {key: own.sum(axis=0) for key, own in every.items() if key[0] < len(curves.eta)}
        total = Jet(parts.value.sum(axis=0), every | summed, 1) + total
    return total


def _smooth_rule(curves: Any, horizon: float) -> Iterator[tuple[Floats, Floats]]:
    """Yield the nodes and weights of a quadrature for each row, a piece at a time, along a new first axis."""
    axes, (nodes, weights) = (-1, *[1] * len(curves.shape)), np.polynomial.legendre.leggauss(_NODES)
    # No piece is longer than a factor of e⁴, which matters where the curve is still near 1.
    steps = max(horizon, 1e-250) * np.exp(-np.reshape([0, 1.5, 4, 8, 14, 24], axes)) * np.ones(curves.shape)
    kinks = [] if curves.given is None else [np.broadcast_to(curves.given, curves.shape)[None]]
    edges = np.vstack([steps, curves.quantile(_LANDMARKS.reshape(axes)), *kinks]).clip(steps[-1], steps[0])
    edges = np.log(np.sort(edges, axis=0))
    yield np.exp(edges[:1] - 1), np.exp(edges[:1]) * (horizon > 0)
    for low, high in pairwise(edges):
        times = np.exp(0.5 * (low + high + (high - low) * nodes.reshape(axes)))
        yield times, 0.5 * (high - low) * weights.reshape(axes) * times * (horizon > 0)


def _step_rule(curves: Any, horizon: float) -> Iterator[tuple[Floats, Floats]]:
    """Yield the middles and the lengths of the intervals between the jumps, a batch at a time."""
    edges = curves.jumps[curves.jumps < horizon]
    if edges.size > _MOST_JUMPS:
        edges = np.append(edges[evenly(edges.size, _MOST_JUMPS // 2)], np.linspace(0, edges[-1], _MOST_JUMPS // 2))
    edges = np.append(0, np.unique(np.append(edges, horizon))).reshape(-1, *[1] * len(curves.shape))
    step = max(_BATCH_NUMBERS // max(int(np.prod(curves.shape)), 1), 1)
    for own in (edges[start : start + step + 1] for start in range(0, len(edges) - 1, step)):
        yield (own[:-1] + own[1:]) / 2, np.diff(own, axis=0)


def read_times(given: ArrayLike, what: str = "times", below: float = np.inf) -> Floats:
    """Check a number or a list of them, and return a vector. Durations are converted to days, as in a table."""
    column = Column.from_series(what, pd.Series(np.atleast_1d(given))) if np.ndim(given) <= 1 else None
    values = column.numbers() if column and column.kind in ("number", "duration") else None
    if column is None or values is None or column.missing.any() or not ((values >= 0) & (values < below)).all():
        raise ModelValidationError(
            f"{what} must be a number or a list of them, from 0 to below {below:g}, not {given!r:.80}."
        )
    return values
