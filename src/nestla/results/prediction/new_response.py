"""This module averages the distribution of a new response over the uncertainty of its predictors.

P(Y ≤ y) is the family's own distribution function, integrated along the normal score z of the main predictor. That
is a sigmoid in z. A gentle one needs only a few Gauss-Hermite nodes. Where the predictor's spread dwarfs the noise it
is nearly a step, and the nodes crowd around that. Any further predictors are normal given z.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from nestla.families.base import Observations, Support
from nestla.model.response import Response
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.quadrature import normal_nodes, product_rule, scattered_rule
from nestla.results.prediction.predictors import Predictors

# A sigmoid at least this wide, in standard deviations of the predictor, gets that many Gauss-Hermite nodes.
# Here and below, more nodes give more digits and take longer.
_WIDTHS = (1.0, 2.5, 6.0)
_HERMITE_NODES = (12, 5, 3)
_CROWDED_NODES = 48  # for any narrower sigmoid
_FARTHEST_SCORE = 6.5  # a wider range of z holds more of the tails, and spreads the nodes more thinly
# Further predictors whose standard deviations are below these get that many nodes each, and any others the last.
_SPREADS = (0.05, 0.2, 0.6)
_FURTHER_NODES = (2, 3, 7, 21)
_SCATTERED_NODES = 32  # in all, for more than two of them
_TOLERANCE = 1e-5  # of a quantile's normal score: a smaller one costs more evaluations of the distribution function
_MAX_STEPS = 200  # enough to bisect the whole range of floating-point numbers


class Marginal(NamedTuple):
    """This is the distribution of the main predictor in some rows, which lie along the last axis of every array."""

    mean: Floats
    sd: Floats

    def quantile(self, score: Floats | float) -> Floats:
        return self.mean + self.sd * score

    def take(self, rows: Ints) -> "Marginal":
        return Marginal(self.mean[rows], self.sd[rows])


@dataclass(frozen=True)
class NewResponses:
    """This is the predictive distribution of a new response in each of n rows.

    The K - 1 further predictors are `means + slopes · z + roots @ u`, where z is the normal score of the main one and u
    is standard normal. `means` and `slopes` have the shape (K - 1, n), and `roots` (K - 1, size of u, n).
    """

    response: Response
    theta: Floats
    rows: Observations
    main: Marginal
    means: Floats
    slopes: Floats
    roots: Floats
    parts: tuple[tuple[float, "NewResponses"], ...] = ()  # if it is a mixture, of which this is only a typical part

    @classmethod
    def of(cls, response: Response, theta: Floats, rows: Observations, predictors: Predictors) -> "NewResponses":
        response, predictors = predictors.as_read_by(response, theta)
        count, size = predictors.mean.shape
        forms, further = predictors.forms, range(1, count)
        slopes = np.reshape([forms[0, k] / 2 for k in further], (count - 1, size)) / np.sqrt(forms[0, 0] + 1e-300)
        roots = np.zeros((count - 1, min(count - 1, 1) if response.family.cdf_reads_one_auxiliary else count - 1, size))
        if roots.shape[1] == 1:
            roots[:, 0] = np.sqrt(np.maximum([forms[k, k] for k in further] - np.square(slopes), 0))
        else:  # Cholesky's method, in all rows at once
            for m, k in combinations_with_replacement(range(count - 1), 2):
                left = forms[m + 1, k + 1] / (1 + (k > m)) - slopes[m] * slopes[k] - (roots[m] * roots[k]).sum(axis=0)
                roots[k, m] = np.sqrt(np.maximum(left, 1e-300)) if k == m else left / np.maximum(roots[m, m], 1e-8)
        rows = Observations(*(np.broadcast_to(column, size) for column in rows))
        main = Marginal(predictors.mean[0], np.sqrt(forms[0, 0]))
        return cls(response, theta, rows, main, predictors.mean[1:], slopes, roots)

    def take(self, rows: Ints) -> "NewResponses":
        arrays = {name: getattr(self, name)[..., rows] for name in ("means", "slopes", "roots")}
        own = Observations(*(np.asarray(column)[rows] for column in self.rows))
        parts = tuple((weight, part.take(rows)) for weight, part in self.parts)
        return replace(self, rows=own, main=self.main.take(rows), parts=parts, **arrays)

    def bracket(self) -> tuple[Floats, Floats]:
        """Return P(Y < y) and P(Y ≤ y) at each row's own observation."""
        return self.response.family.bracket(self.rows, lambda rows: replace(self, rows=rows).cdf(rows.y))

    def exceedance(self, threshold: float) -> Floats:
        """Return P(Y > threshold) for each row."""
        family, size = self.response.family, self.rows.y.size
        if family.scores is not None:
            threshold = np.count_nonzero(family.scores <= threshold) - 1.0
        low, high = family.support.limits
        if not low <= threshold < high:
            return np.full(size, float(threshold < low))
        return 1 - self.cdf(np.full(size, np.floor(threshold) if family.support.is_discrete else threshold))

    def quantile(self, probability: Floats | float) -> Floats:
        """Return, for each row, the least y for which P(Y ≤ y) reaches the probability."""
        family, score = self.response.family, np.broadcast_to(ndtri(probability), self.rows.y.size)
        support, found = family.support, np.zeros(self.rows.y.size)
        open_rows = np.arange(found.size)
        if not support.is_discrete and any(map(support.has_mass_at, support.limits)):
            is_above_zero, top = self.cdf(found) < probability, np.full(found.size, float(support.limits[1]))
            if support.has_mass_at(support.limits[1]):
                found = np.where(self.cdf(np.nextafter(top, 0)) < probability, top, 0)
            open_rows = np.flatnonzero(is_above_zero & (found == 0))
        some, score = self.take(open_rows), score[open_rows]
        found[open_rows] = _solve(
            lambda rows, y: ndtri(some.take(rows).cdf(y)) - score[rows], _axis(support), *some._guess(score), support
        )
        return found if family.scores is None else family.scores[found.astype(np.int64)]

    @property
    def noise_variance(self) -> Floats:
        """Return roughly the variance (n,) of each response about its predictor, on the scale of the link."""
        family = self.response.family
        if family.scores is not None:
            return np.ones(self.main.mean.size)
        typical = self.rows._replace(y=family.response_mean(self.main.mean) * self.rows.trials)
        return np.broadcast_to(np.square(family.turning_point(typical, *self._auxiliaries(0.0))[1]), typical.y.shape)

    def _guess(self, score: Floats) -> tuple[Floats, Floats]:
        """Approximate the quantiles at this normal score and just above, as if the noise were normal in η."""
        family, middle = self.response.family, self.main.mean
        if family.scores is not None:
            return np.full(middle.size, family.scores.size // 2 - 1), np.full(middle.size, family.scores.size // 2)
        spread = np.sqrt(np.square(self.main.sd) + self.noise_variance)
        spread = spread if family.link_function.is_increasing else -np.minimum(spread, np.abs(middle) / 10)
        first, second = (family.response_mean(middle + spread * z) * self.rows.trials for z in (score, score + 0.1))
        return first, second

    def _auxiliaries(self, z: Floats | float, shifts: Floats | None = None) -> list[Value]:
        means = self.means if shifts is None else self.means + shifts
        further = (mean + slope * z for mean, slope in zip(means, self.slopes, strict=True))
        return self.response.auxiliaries([None, *further], self.theta)

    def cdf(self, y: Floats) -> Floats:
        """Return P(Y ≤ y) for responses of shape (n,)."""
        if self.parts:
            return np.minimum(sum(weight * part.cdf(y) for weight, part in self.parts), 1.0)
        whole, total = replace(self, rows=self.rows._replace(y=y)), np.empty(y.size)
        centre, width = whole._sigmoid()
        steepness = np.searchsorted(_WIDTHS, width)
        doubt = np.searchsorted(_SPREADS, np.abs(self.roots).sum(axis=1).max(axis=0, initial=0))
        rules = steepness * len(_FURTHER_NODES) + doubt
        for rule in np.unique(rules):
            rows = np.flatnonzero(rules == rule)
            tier, further = divmod(rule, len(_FURTHER_NODES))
            z, weights = _hermite(_HERMITE_NODES[tier - 1]) if tier else _crowded(centre[rows], width[rows])
            total[rows] = (weights * whole.take(rows)._given(z, _FURTHER_NODES[further])).sum(axis=0)
        return total.clip(0, 1)

    def _given(self, z: Floats, count: int) -> Floats:
        """Return P(Y ≤ y) given each z, integrating each further predictor with `count` nodes."""
        eta, family = self.main.quantile(z), self.response.family.near(self.main.mean, *self._auxiliaries(0.0))

        def at(u: Floats) -> list[Value]:
            return self._auxiliaries(z, np.einsum("kmr,m->kr", self.roots, u))

        def with_last_averaged(u: Floats) -> list[Value]:
            each = [(at(np.append(u, last)), weight) for last, weight in _grid(count, 1)]
            return [*each[0][0][:-1], sum(weight * values[-1] for values, weight in each)]

        # A probability is linear in a share of extra zeros, so the mean share serves for all of its nodes.
        is_linear = any(slot.trades_with_mean for slot in self.response.predicted[-1:])
        auxiliaries, nodes = with_last_averaged if is_linear else at, _grid(count, self.roots.shape[1] - is_linear)
        return np.asarray(sum(weight * family.cdf(self.rows, eta, *auxiliaries(u)) for u, weight in nodes))

    def _sigmoid(self) -> tuple[Floats, Floats]:
        """Return the centre and width in z of P(Y ≤ y | z), allowing for further predictors that move with z."""
        family = self.response.family
        turning, noise = family.turning_point(self.rows, *self._auxiliaries(0.0))
        drift = family.turning_point(self.rows, *self._auxiliaries(1.0))[0] - turning if self.slopes.size else 0.0
        pace = self.main.sd - drift
        target = (turning - self.main.mean) / pace
        centre = np.nan_to_num(target).clip(-_FARTHEST_SCORE, _FARTHEST_SCORE)
        # A turning point far outside the predictor's range leaves only a tail within it.
        width = np.nan_to_num(noise / np.abs(pace), nan=np.inf)
        return centre, np.fmax(width, np.fmin(np.abs(target - centre), _WIDTHS[0])).clip(1e-9)


def _hermite(count: int) -> tuple[Floats, Floats]:
    nodes, log_weights = normal_nodes(count)
    return nodes[:, None], np.exp(log_weights)[:, None]


def _grid(count: int, dimensions: int) -> Iterator[tuple[Floats, float]]:
    is_large = dimensions > 2 and count**dimensions > _SCATTERED_NODES
    nodes, log_weights = scattered_rule(_SCATTERED_NODES, dimensions) if is_large else product_rule(count, dimensions)
    return zip(nodes, np.exp(log_weights), strict=True)


def _crowded(centre: Floats, width: Floats) -> tuple[Floats, Floats]:
    """Return the nodes and weights, of shape (nodes, n), of the trapezoid rule in t for z = centre + width · sinh t."""
    ends = np.arcsinh((np.array([[-_FARTHEST_SCORE], [_FARTHEST_SCORE]]) - centre) / width)
    t = np.linspace(ends[0], ends[1], _CROWDED_NODES)
    z = centre + width * np.sinh(t)
    weights = np.exp(-0.5 * z * z) * np.cosh(t)
    weights /= weights.sum(axis=0)
    # Far from the centre the nodes are sparse but the sigmoid is flat. So the two end nodes can make up for that,
    # by as much as the rule misses a sigmoid whose integral is known.
    missed = ndtr(centre / np.hypot(1, width)) - (weights * ndtr(-np.sinh(t))).sum(axis=0)
    weights[0] += missed
    weights[-1] -= missed
    return z, weights


class _Axis(NamedTuple):
    """This maps the responses to the whole real line, and back."""

    place: Callable[[Floats], Floats]
    response: Callable[[Floats], Floats]


def _axis(support: Support) -> _Axis:
    if support.is_discrete:
        return _Axis(lambda y: np.log1p(y.clip(0)), lambda v: np.expm1(np.minimum(v, 700)))
    if support.limits[1] == 1:
        return _Axis(lambda y: logit(y.clip(1e-300, 1 - 1e-16)), expit)
    if support.limits[0] == 0:
        return _Axis(lambda y: np.log(y.clip(1e-300)), lambda v: np.exp(np.minimum(v, 700)))
    return _Axis(np.asarray, np.asarray)


def _solve(
    excess: Callable[[Ints, Floats], Floats], axis: _Axis, guess: Floats, beside: Floats, support: Support
) -> Floats:
    """Return the least y in each row at which an increasing function is not negative, by bracketed secant steps."""
    place = np.nan_to_num(axis.place(guess))
    scale = 10 * (axis.place(beside) - place)
    scale = np.where((scale > 0) & (scale < np.inf), scale, 1.0)
    found, rows = np.full(place.size, np.nan), np.arange(place.size)
    low, high, last, last_gap = np.array([[-np.inf], [np.inf], [np.nan], [np.nan]]).repeat(place.size, axis=1)
    for step in range(_MAX_STEPS):
        if not rows.size:
            break
        y = axis.response(place)
        if support.is_discrete:
            y = np.rint(y).clip(np.rint(axis.response(low)) + 1, np.rint(axis.response(high)) - 1)
            place = axis.place(y)
        gap = excess(rows, y)
        low, high = np.where(gap < 0, place, low), np.where(gap < 0, high, place)
        if support.is_discrete:
            y = np.rint(axis.response(high))
            is_done = (y - np.rint(axis.response(low)) <= 1) | (high - low < 1e-12)
        else:
            is_done = (np.abs(gap) < _TOLERANCE) | (high - low < _TOLERANCE * np.minimum(scale, 1 + np.abs(place)))
        pace = (place - last) / (gap - last_gap)
        secant = place - gap * np.where(pace > 0, pace, np.nan if step else scale)
        if not support.is_discrete:  # a secant's error is about the product of its two gaps, so it needs no check
            is_near = (np.abs(gap * last_gap) < _TOLERANCE) & (low < secant) & (secant < high)
            y, is_done = np.where(is_near, axis.response(secant), y), is_done | is_near
        is_beyond = np.isfinite(support.limits[0]) & (low >= 700)
        found[rows] = np.where(np.isnan(gap), np.nan, np.where(is_beyond, support.limits[1], y))

        reach = np.maximum(scale, 0.1 * support.is_discrete * (step > 2)) * 2.0 ** (step + 1)
        is_trusted = (low < secant) & (secant < high) & (np.abs(secant - place) < reach) & (step < 6 or step % 2 == 0)
        cautious = np.where(np.isfinite(high - low), 0.5 * (low + high), place - np.sign(gap) * reach)
        if support.is_discrete and step:  # a function that is flat on the way down points to a mass at zero
            cautious[low == -np.inf] = 0
        going = ~(is_done | is_beyond | np.isnan(gap))
        state = rows, np.where(is_trusted, secant, cautious), place, gap, low, high, scale
        rows, place, last, last_gap, low, high, scale = (values[going] for values in state)
    return found
