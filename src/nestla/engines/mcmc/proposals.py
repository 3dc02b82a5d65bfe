"""Proposals for the hyperparameters, from what integration found. They affect mixing, but not a chain's target."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from nestla.engines.inla.integration import KNOTS, Integral, knot_quantiles
from nestla.numerics.arrays import Floats

_DF = 5  # of the t distribution of the candidates; fewer reach heavy tails better, and are kept less often
# A candidate's weight is its surrogate density over the t's, within these limits. A higher floor trusts the surrogate
# less. A higher cap follows it more closely, and takes that many candidates for each proposal.
_LEAST_WEIGHT = 0.2
_MOST_WEIGHT = 4.0
_FARTHEST_SCORE = 7.0  # beyond this a candidate has the least weight; more would propose remote values more often
# One heavy point of the surrogate's sample can flatten an axis's map, which then walls off the tail beyond. So no slope
# is less than this share of the median. A larger share wastes proposals on tails that are truly short.
_LEAST_SLOPE = 0.5
_CANDIDATES = 512  # at a time; more have less overhead, and more are left over at the end


class Place(NamedTuple):
    """A value of the hyperparameters. Its densities are those of the `score`, up to constants."""

    score: Floats  # coordinates in which each is roughly standard normal
    theta: Floats
    log_prior: float
    log_proposal: float  # of the independent proposals
    nearest: int  # which Gaussian stand-in for the likelihood serves here. It depends on the score alone.


class Proposals:
    """Independent proposals that follow the surrogate of the hyperparameters' posterior, with heavier tails."""

    def __init__(self, integral: Integral) -> None:
        self._integral, design = integral, integral.design
        self.stand_ins = [component.quadratic for component in integral.components]
        # A piecewise linear map of each axis makes its marginal standard normal.
        knots = np.array([knot_quantiles(t, design.sample_weights) for t in design.sample.T])
        slopes, self.size = np.diff(knots) / np.diff(KNOTS), len(knots)
        self._slopes = np.maximum(slopes, _LEAST_SLOPE * np.median(slopes, axis=1, keepdims=True))
        rises = np.pad(np.cumsum(self._slopes * np.diff(KNOTS), axis=1), ((0, 0), (1, 0)))
        self._knots = rises + (knots - rises)[:, KNOTS == 0]
        self._centres = np.transpose(
            [np.interp(t, own, KNOTS) for t, own in zip(design.points.T, self._knots, strict=True)]
        )
        self._log_constant = gammaln((_DF + self.size) / 2) - gammaln(_DF / 2) - self.size / 2 * np.log(_DF * np.pi)

    def at(self, score: Floats) -> Place:
        """Return the place that has a score (m,)."""
        return self._places(score[None], *self._weighed(score[None]))[0]

    def independent(self, stream: np.random.Generator) -> Iterator[Place]:
        """Yield independent proposals without end, by rejection sampling from a multivariate t."""
        while True:
            spreads = np.sqrt(_DF / stream.chisquare(_DF, (_CANDIDATES, 1)))
            scores = stream.standard_normal((_CANDIDATES, self.size)) * spreads
            *others, weights = self._weighed(scores)
            kept = _MOST_WEIGHT * stream.random(_CANDIDATES) < weights
            yield from self._places(*(each[kept] for each in (scores, *others, weights)))

    def _weighed(self, scores: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the coordinates along the axes (k, m), and the log Jacobians, log t densities and weights (k,)."""
        segments = np.arange(self.size), np.searchsorted(KNOTS[1:-1], scores)
        t = self._knots[segments] + self._slopes[segments] * (scores - KNOTS[segments[1]])
        log_jacobians, design = np.log(self._slopes[segments]).sum(axis=1), self._integral.design
        log_t = self._log_constant - (_DF + self.size) / 2 * np.log1p(np.vecdot(scores, scores) / _DF)
        weights = np.exp(design.log_density(t) - design.log_mass + log_jacobians - log_t)
        # Far out the surrogate levels off, so its ratio to the t means nothing there.
        weights[np.abs(scores).max(axis=1) > _FARTHEST_SCORE] = _LEAST_WEIGHT
        return t, log_jacobians, log_t, weights.clip(_LEAST_WEIGHT, _MOST_WEIGHT)

    def _places(self, scores: Floats, t: Floats, log_jacobians: Floats, log_t: Floats, weights: Floats) -> list[Place]:
        prior, u = self._integral.prior, self._integral.axes.u(t)
        nearest = np.square(scores[:, None] - self._centres).sum(axis=2).argmin(axis=1)
        log_priors = prior.log_densities(u).sum(axis=1) + log_jacobians
        numbers = log_priors, log_t + np.log(weights), nearest
        return list(map(Place, scores, prior.theta(u), *(each.tolist() for each in numbers)))
