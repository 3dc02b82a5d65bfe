"""Differentiable arithmetic on the logs of probabilities, which stays precise in both tails."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nestla.numerics.calculus.jet import Value, differentiable, value_of
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import log_normal_cdf, stirling_error
from nestla.numerics.calculus.subsets import mapped

_LOG_HALF = math.log(0.5)


class Tails(NamedTuple):
    """The logs of P(Y ≤ y) and of P(Y > y)."""

    log_cdf: Value
    log_sf: Value


@differentiable
def log1mexp(x: Any) -> Iterator[Any]:
    """Return log(1 - eˣ), for x ≤ 0."""
    probability, rest = np.exp(x), 0.0 - np.expm1(x)
    yield np.log(rest) - ((rest - 1) + probability)  # This restores what a `rest` near 1 has lost to rounding.
    yield (first := -probability / rest)
    yield (second := first / rest)
    yield second * (1 - 2 * first)


def normal_tails(z: Value) -> Tails:
    return Tails(log_normal_cdf(z), log_normal_cdf(-z))


def log_between(low: Tails, high: Tails) -> Value:
    """Return the log of P(low < Y ≤ high), as a difference within whichever tail is the smaller."""
    is_upper = value_of(low.log_cdf) > _LOG_HALF
    whole, part = where(is_upper, low.log_sf, high.log_cdf), where(is_upper, high.log_sf, low.log_cdf)
    return where(value_of(part) >= value_of(whole), -np.inf, whole + log1mexp(part - whole))


def log_rising(a: Value, count: Value) -> Value:
    """Return log Γ(a + count) - log Γ(a) - count · log a, in a form that vanishes smoothly as a grows."""
    if not np.ndim(value_of(a)) and (most := np.max(count, initial=0)) < np.size(count) / 4:
        places = np.abs(count).astype(np.int64)
        if (places == count).all():  # Each count that occurs is then worked out only once.
            return mapped(lambda table: table.take(places), _log_rising(a, np.arange(most + 1)))
    return _log_rising(a, count)


def _log_rising(a: Value, count: Value) -> Value:
    return (a + (count - 0.5)) * np.log1p(count / a) - count + stirling_error(a + count) - stirling_error(a)
