"""The differentiable probability of any range of responses, in any family.

Where a family has no closed form, the smaller tail is a sum of its density: over the counts, or at the nodes of a
Gauss-Legendre rule. The nodes are held still, so that the sum is differentiated as the density is.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from nestla.families.base import Family, Observations, Support
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.calculus.jet import Jet, Value, in_rows, piecewise, value_of
from nestla.numerics.calculus.probabilities import Tails, log1mexp, log_between
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.subsets import Subset, mapped

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)  # More nodes follow a heavy tail more closely, and are slower.
_NEGLIGIBLE = 34.0  # A sum ends where the log density has fallen this far. A smaller fall loses digits.
_BISECTIONS = 9  # of the log of the distance to such a fall; more waste fewer nodes beyond it
# An upper tail can run for millions of counts. After a thousand, one stands for an odd number of its neighbours.
_STRIDES = 2 * np.exp(np.arange(-1_000, 2_500) / 250).astype(np.int64) + 1
_BATCH_NODES = 2**15  # Larger batches make fewer calls, and leave the cache.
_PLAIN_TAIL = 1e-6  # Without derivatives, `cdf` gives any tail above this. A lower limit is quicker, and loses digits.


class _Axis(NamedTuple):
    """An unbounded coordinate v, along which a density has one mode and no sharp end."""

    place: Callable[[Floats], Floats]
    response: Callable[[Floats], Floats]
    log_stretch: Callable[[Floats], Value]  # of dy/dv, given y
    log_distances: tuple[float, float]  # the range of distances in v over which a density can fall
    switch: float  # The upper tail is the one to sum if the lower holds more than this share.


_COUNTS = _Axis(np.asarray, np.rint, lambda y: 0.0, (0, 15), 1 - 1e-5)  # A lower tail is the one with an end.
_REALS = _Axis(np.asarray, np.asarray, lambda y: 0.0, (-60, 90), 0.5)
_AMOUNTS = _Axis(np.log, np.exp, np.log, (-25, 7), 0.5)
_PROPORTIONS = _Axis(logit, expit, lambda y: np.log(y) + np.log1p(-y), (-25, 7), 0.9)  # Floats are sparse near 1.


def _axis(support: Support) -> _Axis:
    if support.is_discrete:
        return _COUNTS
    return _REALS if support.limits[0] < 0 else _PROPORTIONS if support.limits[1] == 1 else _AMOUNTS


def log_probability(family: Family, rows: Observations, low: Value, high: Value, *parameters: Value) -> Value:
    """Return log P(low < Y ≤ high), given η and the auxiliary parameters. Either end may be infinite."""
    if not np.ndim(high) and high == np.inf:
        return tails_at(family, rows, low, *parameters).log_sf
    return log_between(tails_at(family, rows, low, *parameters), tails_at(family, rows, high, *parameters))


def tails_at(family: Family, rows: Observations, y: Value, *parameters: Value) -> Tails:
    """Return the logs of P(Y ≤ y) and P(Y > y), for any y."""
    y, is_below, is_above = _located(family, rows, y)
    if family.support.is_discrete and family.scores is None and not np.any(y):  # as for every hurdle
        zero = rows._replace(y=np.zeros(1))
        log_zero = family.log_density(zero, *parameters) + family.log_constant(zero)
        return Tails(log_zero, log1mexp(log_zero))
    beyond = Tails(np.where(is_below, -np.inf, 0), np.where(is_below, 0, -np.inf))
    if not (inside := Subset(~(is_below | is_above), *rows, *parameters)):
        return beyond
    own, values = _within(inside, rows, y), list(map(inside.of, parameters))
    return Tails(*map(inside.placed, family.log_tails(own, *values) or summed_tails(family, own, values), beyond))


def mean_between(family: Family, rows: Observations, low: Value, high: Value, *parameters: Value) -> Value:
    """Return the mean of Y given that low < Y ≤ high, as the whole mean less what the outer tails hold of it."""
    log_total = log_probability(family, rows, low, high, *parameters)
    total: Value = 0.0
    is_whole: Value = 0.0
    for sign, end in ((-1.0, low), (1.0, high)):
        y, is_below, is_above = _located(family, rows, end)
        if inside := Subset(~(is_below | is_above), *rows, *parameters):
            tail = _outer_tail(family, _within(inside, rows, y), list(map(inside.of, parameters)))
            held = np.exp(tail.log_mass - inside.of(log_total)) * tail.mean * np.where(tail.is_upper, -sign, sign)
            total = total + inside.placed(where(value_of(tail.log_mass) > -np.inf, held, 0.0))
            is_above = inside.placed(tail.is_upper, is_above)
        is_whole = is_whole + sign * is_above
    whole = family.link_function.mean(family.predictands(*parameters)["mean"]) * rows.trials
    return total + where(is_whole > 0, whole * np.exp(-log_total), 0.0)


def _located(family: Family, rows: Observations, y: Value) -> tuple[Floats, Mask, Mask]:
    """Return y, made whole if the responses are, and whether P(Y ≤ y) is 0, and 1, whatever the parameters."""
    support = family.support
    y = np.floor(y) if support.is_discrete else np.asarray(y, dtype=np.float64)
    is_below = y < support.limits[0] if support.has_mass_at(support.limits[0]) else y <= support.limits[0]
    return y, is_below, np.asarray(y >= family.highest(rows))


def _within(subset: Subset, rows: Observations, y: Floats) -> Observations:
    return Observations(*map(subset.of, rows))._replace(y=np.broadcast_to(subset.of(y), len(subset)))


def summed_tails(family: Family, rows: Observations, parameters: list[Value]) -> Tails:
    """Return both tails at m responses, from the sum over the smaller."""
    below = np.full(rows.y.size, np.nan)
    if not any(isinstance(each, Jet) for each in parameters):
        below = family.cdf(rows, *parameters)
    plain = Tails(np.log(below), np.log1p(-below))
    if not (summed := Subset(~(np.minimum(below, 1 - below) > _PLAIN_TAIL))):
        return plain
    is_upper, log_mass, _ = _outer_tail(family, _within(summed, rows, rows.y), list(map(summed.of, parameters)), False)
    rest = log1mexp(log_mass)
    return Tails(*map(summed.placed, (where(is_upper, rest, log_mass), where(is_upper, log_mass, rest)), plain))


class _OuterTail(NamedTuple):
    """The tail beyond each of m responses, on the side away from the bulk of the distribution."""

    is_upper: Mask
    log_mass: Value
    mean: Value


def _outer_tail(family: Family, rows: Observations, parameters: list[Value], with_mean: bool = True) -> _OuterTail:
    """Return the outer tails at m responses. Every array is (m,), or a number."""
    support, axis, values = family.support, _axis(family.support), list(map(value_of, parameters))

    def cdf(own: Observations) -> Floats:
        return np.asarray(family.cdf(own, *values))

    masses = [limit for limit in support.limits if support.has_mass_at(limit)]
    least: Value = 0.0
    most: Value = 1.0
    if masses and not support.is_discrete:  # The bulk is that of the density, without them.
        least = cdf(rows._replace(y=np.zeros(rows.y.size)))
        most = family.bracket(rows._replace(y=np.ones(rows.y.size)), cdf)[0] if 1 in masses else most
    is_upper = cdf(rows) > least + axis.switch * (most - least)
    owner, y, log_weight = _nodes(family, rows, values, is_upper)
    for limit in masses:
        holders = np.flatnonzero(is_upper == bool(limit))
        owner, y = np.append(owner, holders), np.append(y, np.full(holders.size, limit))
        log_weight = np.append(log_weight, np.zeros(holders.size))
    order = np.argsort(owner, kind="stable")
    ends = np.cumsum(np.bincount(owner, minlength=rows.y.size))
    batches = np.split(np.arange(ends.size), np.flatnonzero(np.diff(ends // _BATCH_NODES)) + 1)
    log_masses, means = [], []
    for batch in batches:
        own = order[ends[batch[0] - 1] if batch[0] else 0 : ends[batch[-1]]]
        terms = _log_density(family, rows, parameters, owner[own], y[own]) + log_weight[own]
        terms, groups = where(np.isfinite(value_of(terms)), terms, -np.inf), owner[own] - batch[0]
        top = np.full(batch.size, np.finfo(float).min)
        np.maximum.at(top, groups, value_of(terms))
        shares = np.exp(terms - top[groups])
        mass = mapped(partial(np.bincount, groups, minlength=batch.size), shares)
        log_masses.append((batch, where(value_of(mass) > 0, np.log(mass) + top, -np.inf)))
        if with_mean:
            means.append((batch, mapped(partial(np.bincount, groups, minlength=batch.size), shares * y[own]) / mass))
    return _OuterTail(is_upper, piecewise(ends.size, log_masses), piecewise(ends.size, means) if with_mean else None)


def _log_density(family: Family, rows: Observations, parameters: list[Value], owner: Ints, y: Floats) -> Value:
    """Return the whole log density of each y (q,), under the parameters of the row that is its `owner` (q,)."""
    of_owners = partial(in_rows, rows=owner)
    own = Observations(*map(of_owners, rows))._replace(y=y)
    return family.log_density(own, *map(of_owners, parameters)) + family.log_constant(own)


def _nodes(family: Family, rows: Observations, values: list[Value], is_upper: Mask) -> tuple[Ints, Floats, Floats]:
    """Return the row, the response and the log weight of each node in the tails, without the support's own ends."""
    support, axis, every = family.support, _axis(family.support), np.arange(rows.y.size)
    start, direction = axis.place(rows.y) + (support.is_discrete & is_upper), np.where(is_upper, 1.0, -1.0)

    def is_inside(y: Floats) -> Mask:
        return (support.limits[0] < y) & (y < support.limits[1])

    def level(distance: Value) -> Floats:
        y = axis.response(start + direction * distance)
        safe = np.where(is_inside(y), y, rows.y)
        return np.where(is_inside(y), _log_density(family, rows, values, every, safe) + axis.log_stretch(y), np.nan)

    def distance_to(floor: Floats) -> Floats:
        near, far = np.full((2, every.size), np.reshape(axis.log_distances, (2, 1)), dtype=np.float64)
        for _ in range(_BISECTIONS):
            is_above = level(np.exp(middle := (near + far) / 2)) > floor
            near, far = np.where(is_above, middle, near), np.where(is_above, far, middle)
        return np.exp(far)

    reach = distance_to((first := level(0.0)) - _NEGLIGIBLE)
    if support.is_discrete:
        ends = _STRIDES.cumsum()
        counts = np.where(is_upper, np.searchsorted(ends, reach) + 1, np.ceil(reach)).astype(np.int64)
        owner = every.repeat(counts)
        steps = np.arange(owner.size) - (counts.cumsum() - counts)[owner]
        strides = np.where(is_upper[owner], _STRIDES.take(steps, mode="clip"), 1)
        y = start[owner] + np.where(is_upper[owner], ends.take(steps, mode="clip") - (strides + 1) // 2, -steps)
        log_weight = np.log(strides)
    else:  # In the asinh of the distance, a heavy tail falls as fast as an exponential one.
        scale = distance_to(first - 1)[:, None]
        half = 0.5 * np.arcsinh(reach[:, None] / scale)
        u, owner = half * (1 + _NODES), every.repeat(_NODES.size)
        y = axis.response(start[:, None] + direction[:, None] * scale * np.sinh(u)).ravel()
        log_weight = np.log(scale * half * _WEIGHTS * np.cosh(u)).ravel() + axis.log_stretch(y)
    is_kept = is_inside(y)
    return owner[is_kept], y[is_kept], log_weight[is_kept]
