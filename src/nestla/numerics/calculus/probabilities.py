"""Differentiable arithmetic on the logs of probabilities, which stays precise in both tails."""

import math
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.elementary import exp_and_expm1, log_of_sum
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import compiled, log_normal_cdf, stirling_error
from nestla.numerics.calculus.subsets import mapped
from nestla.numerics.runtime.kernel import kernel

_LOG_HALF = math.log(0.5)


class Tails(NamedTuple):
    """The logs of P(Y ≤ y) and of P(Y > y)."""

    log_cdf: Value
    log_sf: Value


@compiled
@kernel
def log1mexp(points: Floats, out: Floats) -> None:
    """This is log(1 - eˣ), for x ≤ 0."""
    for at in range(points.size):
        x = points[at]
        probability, fall = exp_and_expm1(x)
        rest, is_small = abs(fall) if x <= 0 else -fall, x < _LOG_HALF
        first = -probability / rest
        out[0, at], out[1, at] = log_of_sum(1.0 if is_small else rest, -probability if is_small else 0.0), first
        out[2, at], out[3, at] = first / rest, first / rest * (1 - 2 * first)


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
