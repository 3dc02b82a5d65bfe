"""The joint posterior of coefficients and hyperparameters, sampled by updating each in turn.

The coefficients are whitened again at each θ, and a Metropolis step moves θ with the whitened values fixed. In this
non-centred parameterisation the coefficients scale with their variance, so there is no funnel.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from nestla.engines.inla.integration import KNOTS, Integral, knot_quantiles
from nestla.engines.laplace.newton import Newton
from nestla.engines.likelihoods.base import Likelihood, WorkingModel, settled
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.engines.mcmc.target import WhitenedPosterior
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import tolerating

_PROPOSAL_DF = 8  # of the independence proposal; fewer reach heavy tails better, and are accepted less often


class Guide:
    """The proposals and the whitening that integration supplies. They affect mixing, but not the chain's target."""

    def __init__(self, problem: Problem, integral: Integral) -> None:
        self.problem, self.prior, self._components = problem, integral.prior, integral.components
        self._axes, surface = integral.axes, integral.surface
        # A piecewise linear map of each axis makes its marginal standard normal.
        self._places = np.array([knot_quantiles(t, surface.sample_weights) for t in surface.sample.T])
        self._slopes, self.size = np.diff(self._places) / np.diff(KNOTS), len(self._places)
        self._scores = np.array(
            [np.interp(t, own, KNOTS) for t, own in zip(surface.points.T, self._places, strict=True)]
        ).T
        first, is_exact = self._components[0], problem.response.is_quadratic
        self._exact = settled(likelihood_of(problem), first.quadratic.x, first.theta) if is_exact else None

    def frame(self, score: Floats) -> "Whitening":
        """Return the whitening at the hyperparameters' normal scores, (m,).

        It depends on nothing else, which the Metropolis step needs in order to be valid.
        """
        segment = np.arange(self.size), np.searchsorted(KNOTS[1:-1], score)
        u = self._axes.u(self._places[segment] + self._slopes[segment] * (score - KNOTS[segment[1]]))
        near = self._components[np.square(self._scores - score).sum(axis=1).argmin()].quadratic
        likelihood: Likelihood = copy(self._exact) or WorkingModel(self.problem, near)
        mode = Newton(self.problem, likelihood, self.prior.theta(u)).approach(near.x, 0.0)
        level = mode.log_marginal_likelihood + self.prior.log_densities(u).sum() + np.log(self._slopes[segment]).sum()
        return Whitening(score, mode.theta, WhitenedPosterior(self.problem, mode), float(level))


class Whitening(NamedTuple):
    score: Floats  # the hyperparameters, in coordinates that make them roughly standard normal
    theta: Floats
    target: WhitenedPosterior
    level: float  # the joint log density is this plus the target's


class JointChain:
    """One chain's hyperparameters, and the density of its whitened coefficients given them."""

    def __init__(self, guide: Guide, stream: np.random.Generator, samples: int) -> None:
        self._guide, self._stream = guide, stream
        self._frame = guide.frame(stream.uniform(-1.5, 1.5, guide.size))
        self.thetas = np.empty((samples, self._frame.theta.size))

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        return self._frame.target(z)

    def move(self, z: Floats, log_density: float, draw: int) -> Floats:
        """Update θ by a Metropolis step, and return the coefficients of this draw.

        Two proposals in three are independent draws from a multivariate t. The third is a random walk, which works
        where that approximation is poor.
        """
        here, stream = self._frame, self._stream
        size = here.score.size
        if draw % 3:
            score = stream.standard_normal(size) / np.sqrt(stream.chisquare(_PROPOSAL_DF) / _PROPOSAL_DF)
            tails = np.log1p(np.square([score, here.score]).sum(axis=1) / _PROPOSAL_DF) * (_PROPOSAL_DF + size) / 2
            odds = tails[0] - tails[1]
        else:
            score, odds = here.score + stream.standard_normal(size) * 1.7 / np.sqrt(size), 0.0
        needed = here.level + log_density - odds - stream.exponential()
        with tolerating("Whitening at the proposed hyperparameters"):
            there = self._guide.frame(score)
            if there.level + there.target(z[None])[0][0] > needed:
                self._frame = there
        if draw < 0:
            return z
        self.thetas[draw] = self._frame.theta
        return self._frame.target.coefficients(z[None])[:, 0]
