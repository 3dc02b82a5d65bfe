"""The joint posterior of coefficients, hyperparameters and local variances, sampled by updating each in turn.

The coefficients are whitened again at each θ, and a Metropolis step moves θ with the whitened values fixed. In this
non-centred parameterisation the coefficients scale with their variance, so there is no funnel. In a Gaussian model the
whitened values cancel, and the step is one on the marginal posterior of θ.
"""

import math
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.correction import ThetaUncertainty
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.likelihoods.base import QuadraticApproximation, WorkingModel, settled
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.engines.mcmc.nuts import Evaluated
from nestla.engines.mcmc.proposals import Place, Proposals
from nestla.engines.mcmc.stacked_targets import StackedTarget, StackedTargets
from nestla.engines.mcmc.target import WhitenedPosterior, sampled_likelihood
from nestla.model.local_variances import LocalVariances
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import tolerating
from nestla.priors import ScaleMixturePrior

# Random-walk steps of θ work where the independent proposals are poor. They take at least this share of the moves, and
# more if the others are often refused in warm-up. A larger share costs effective draws when the proposals are good.
_LEAST_WALKS = 0.02
_WALK = 1.7  # the length of such a step, in sds; longer steps are accepted less often
_GLOBAL_STEP = 1.5  # the same for the log of a global variance, with the local ones moving in proportion
# A Gaussian model's one Newton step is exact. Past this gain the density is evaluated at its end, lest rounding matter.
_SAFE_GAIN = 100.0


class Whitening(NamedTuple):
    place: Place
    variances: Floats  # (d,), those of the coefficients whose priors are scale mixtures
    target: WhitenedPosterior | StackedTarget


class Whitener:
    """Whitens the coefficients at any θ and local variances, for all chains.

    The result depends on nothing else, or the Metropolis steps would not be valid.
    Without `proposals`, θ stays at that of the mode `start`, but for the parameters that a `correction` covers.
    """

    def __init__(
        self, problem: Problem, start: Mode, proposals: Proposals | None, correction: ThetaUncertainty | None
    ) -> None:
        self._problem, self.start, self.proposals, self.correction = problem, start, proposals, correction
        self.local, self._likelihood = LocalVariances(problem), sampled_likelihood(problem, correction)
        self._exact = None if self._likelihood else settled(likelihood_of(problem), start.x, start.theta)
        self._stand_ins = proposals.stand_ins if proposals else [start.point.quadratic]
        is_stacked = proposals and not self.local and StackedTargets.suits(problem, self._likelihood)
        self._stack = StackedTargets(problem, self._likelihood, self._stand_ins) if is_stacked else None
        self.is_normal = self._likelihood is None

    def ahead(self, places: Iterator[Place]) -> Iterator[tuple[Place, StackedTarget | None]]:
        """Yield places, each with its target if that is quicker to find in company."""
        while some := list(islice(places, self._stack.size if self._stack else 1)):
            yield from zip(some, self._stack.at(some) if self._stack else [None], strict=True)

    def at(self, place: Place, variances: Floats) -> Whitening:
        if self._stack and (target := self._stack.at([place])[0]):
            return Whitening(place, variances, target)
        problem, prior = self._problem, self.local.prior_at(place.theta, variances)

        def whitening(near: QuadraticApproximation) -> Whitening:
            likelihood = copy(self._exact) or WorkingModel(problem, near)
            newton = Newton(problem, likelihood, place.theta, prior=prior)
            mode = newton.approach(near.x, _SAFE_GAIN) if self._exact else newton.mode_from(near)
            return Whitening(place, variances, WhitenedPosterior(self._likelihood, mode, self.correction))

        if self._likelihood:  # Its Hessian can be indefinite, and then needs a firm enough prior.
            with tolerating("Whitening by the likelihood's own Hessian"):
                return whitening(self._stand_ins[place.nearest])
            return whitening(self._convex)
        return whitening(self._stand_ins[place.nearest])

    @cached_property
    def _convex(self) -> QuadraticApproximation:
        return likelihood_of(self._problem).quadratic_at(self.start.x, self.start.theta, convex=True)


class JointChain:
    """One chain's hyperparameters and local variances, and the density of its whitened coefficients given them."""

    def __init__(self, whitener: Whitener, stream: np.random.Generator, samples: int) -> None:
        self._whitener, self._proposals, self._local = whitener, whitener.proposals, whitener.local
        self._stream, place = stream, Place(np.zeros(0), whitener.start.theta, 0.0, 0.0, 0)
        if proposals := self._proposals:
            place = proposals.at(stream.uniform(-1.5, 1.5, proposals.size))
            self._independent = whitener.ahead(proposals.independent(stream))
        self._proposed, self._refused = 2, 1  # the independent proposals in warm-up, from a start at one half
        self._globals = np.ones(len(self._local.mixtures))
        self._here = whitener.at(place, self._local.fitted)
        self.size, self.is_normal = self._here.target.size, whitener.is_normal
        self.thetas = np.empty((samples, place.theta.size))

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        return self._here.target(z)

    def move(self, point: Evaluated, draw: int) -> tuple[Evaluated, Floats]:
        """Update all but the coefficients. Return the point in the new whitening, and the coefficients (p,)."""
        if self._proposals:
            point = self._move_theta(self._proposals, point, draw < 0)
        for index, mixture in enumerate(self._local.mixtures):
            if mixture.prior.has_global_variance:
                point = self._move_global(point, index, mixture.prior)
        target, z = self._here.target, point.z[None]
        x = target.coefficients(z)[:, 0]
        if draw >= 0:
            self.thetas[draw] = target.thetas(z)[0] if self._whitener.correction else self._here.place.theta  # type: ignore[index, union-attr]
        return self._redraw_local(point, x) if self._local else point, x

    def _move_theta(self, proposals: Proposals, point: Evaluated, is_adapting: bool) -> Evaluated:
        here, stream = self._here.place, self._stream
        if stream.random() < _LEAST_WALKS + 0.5 * (self._refused / self._proposed) ** 2:
            there = proposals.at(here.score + stream.standard_normal(proposals.size) * _WALK / proposals.size**0.5)
            return self._accepted(point, there, self._here.variances, there.log_prior - here.log_prior) or point
        there, target = next(self._independent)
        odds = there.log_prior - there.log_proposal - (here.log_prior - here.log_proposal)
        moved = self._accepted(point, there, self._here.variances, odds, target)
        if is_adapting:
            self._proposed, self._refused = self._proposed + 1, self._refused + (moved is None)
        return moved or point

    def _move_global(self, point: Evaluated, index: int, prior: ScaleMixturePrior) -> Evaluated:
        """Move a global variance with the coefficients' variances fixed, and then with the local ones fixed.

        The first mixes well where the data determine those, and the second where they do not (Yu and Meng 2011).
        """
        own, stream, variances = self._local.slices[index], self._stream, self._here.variances.copy()
        logs = np.log(variances[own])
        # Each log variance has a Fisher information of 1/8 about the global one.
        pair = math.log(self._globals[index]) + np.array([0, _WALK * stream.normal() * (8 / (1 + logs.size)) ** 0.5])
        densities = prior.log_mixing(pair) + prior.log_mixing(logs - pair[:, None]).sum(axis=1)
        start = pair[int(densities[1] > densities[0] - stream.exponential())]
        step = _GLOBAL_STEP * stream.normal()
        variances[own] *= math.exp(step)
        before, after = prior.log_mixing(np.array([start, start + step]))
        moved = self._accepted(point, self._here.place, variances, after - before)
        self._globals[index] = math.exp(start + step * (moved is not None))
        return moved or point

    def _redraw_local(self, point: Evaluated, x: Floats) -> Evaluated:
        """Draw the local variances given the coefficients x (p,), and return those in the whitening that follows."""
        local, variances = self._local, self._here.variances.copy()
        squares = np.square(local.rows @ x)
        for mixture, own, shared in zip(local.mixtures, local.slices, self._globals, strict=True):
            variances[own] = shared * mixture.prior.redrawn(
                self._stream, variances[own] / shared, squares[own] / shared
            )
        with tolerating("Whitening at the new local variances"):
            self._here = self._whitener.at(self._here.place, variances)
            if not self.is_normal:  # a normal target is drawn afresh anyway
                target = self._here.target
                assert isinstance(target, WhitenedPosterior)
                return Evaluated.at(self, target.whitened(x, point.z, self._stream))
        return point

    def _accepted(
        self, point: Evaluated, place: Place, variances: Floats, log_odds: float, target: StackedTarget | None = None
    ) -> Evaluated | None:
        """Make a Metropolis step with z fixed, and return the point under the new density, or None if it is refused.

        `log_odds` holds the ratios of the priors of what moves, and of the proposals.
        """
        needed = self._here.target.level + point.log_density - log_odds - self._stream.exponential()
        with tolerating("Whitening at the proposed hyperparameters"):
            there = Whitening(place, variances, target) if target else self._whitener.at(place, variances)
            moved = point if self.is_normal else Evaluated.at(there.target, point.z)
            if there.target.level + moved.log_density > needed:
                self._here = there
                return moved
        return None
