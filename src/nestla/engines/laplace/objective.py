"""The objective of the search for θ: the log marginal likelihood, with a choice of what is integrated out.

The coefficients are estimated in nested levels. The innermost are at their mode. Those of each further level maximise
the likelihood with all inner levels integrated out by Laplace's approximation, and θ does the same at the top:

    random effects   <   fixed effects and smooths   <   the coefficients of a dispersion   <   θ

The first division makes the fixed effects those of maximum likelihood in a mixed model, as in lme4 and TMB. The second
makes a dispersion's coefficients those of REML (Verbyla 1993). With neither, all are at their joint mode.
Under maximum likelihood, θ and a dispersion's coefficients leave the problem's `maximised` ones out of their integrals.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np

from nestla.engines.laplace.derivatives import Derivatives, objective_derivatives
from nestla.engines.laplace.nested import Level, NestedMode, NestedNewton
from nestla.engines.laplace.newton import MAX_ITERATIONS, Mode, Newton, Subset, gaussian_mode, not_converged
from nestla.engines.laplace.quadrature import GroupIntegrals, GroupQuadrature, summed
from nestla.engines.likelihoods.base import Likelihood, QuadraticApproximation, WorkingModel, settled
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.trace import tolerating


class Objective:
    """The log marginal likelihood of θ. It remembers its last pass and its secants, so each thread needs a `copy`."""

    def __init__(
        self,
        problem: Problem,
        likelihood: Likelihood | None = None,
        integrates_random: bool = False,
        quadratures: Sequence[GroupQuadrature] = (),
    ) -> None:
        """Set up the levels of the problem's coefficients. A `likelihood` takes the place of the problem's own."""
        self.problem, self.likelihood = problem, likelihood or likelihood_of(problem)
        self.quadratures, self._integrated = quadratures, Level(None)
        self.integrates_random = integrates_random and bool(random_coefficients(problem).any())
        self._levels = _levels(problem, self.integrates_random) if not self.likelihood.is_quadratic else [Level(None)]
        self._searches = [NestedNewton(level, self._integrate) for level in self._levels[1:]]
        of_spread = {*problem.outer_predictors, *problem.response.dispersions}
        self._is_of_mean = _coefficients(problem, lambda placed: placed.predictor not in of_spread)
        self._is_of_random = np.zeros(len(problem.parameters), dtype=bool)
        for placed in problem.structure.in_role("random"):
            self._is_of_random[placed.parameters] = True
        # The fixed effects of a further predictor stand for an auxiliary parameter. Like one, they are maximised and
        # not integrated: the determinant would reward any θ that lets them run to a limit, where they are flat.
        scales = problem.response.scales
        is_maximised = _coefficients(problem, lambda p: p.predictor in scales and p.block.role == "fixed")
        if problem.maximised is not None:
            is_maximised |= problem.maximised
        if scales or is_maximised.any():
            self._integrated = Level(Subset(problem, ~is_maximised), self._levels[-1].weights)

    def __copy__(self) -> "Objective":
        twin = object.__new__(Objective)
        vars(twin).update(vars(self), likelihood=copy(self.likelihood), _searches=list(map(copy, self._searches)))
        return twin

    @property
    def is_nested(self) -> bool:
        """Return whether some coefficients are not at the joint mode."""
        return bool(self._searches)

    @property
    def is_noisy(self) -> bool:
        """Return whether the gradient is not quite that of the values, as with an iterative solver's estimates."""
        return self.is_nested or self.problem.solver.is_iterative

    def for_threads(self, near: Mode) -> "Objective":
        """Return an objective for threads to copy, which has done the work near a mode that they would all repeat."""
        shared = copy(self)
        shared.likelihood = settled(self.likelihood, near.x, near.theta)
        return shared

    def working(self, quadratic: QuadraticApproximation) -> "Objective":
        """Return the objective of the Gaussian model that a quadratic approximation describes."""
        return Objective(self.problem, WorkingModel(self.problem, quadratic))

    def mode(self, theta: Floats, start: Floats, gap: float, max_iterations: int = MAX_ITERATIONS) -> Mode:
        """Solve for the coefficients at θ, until no more than `gap` is left to gain."""
        newton = self._newton(theta)
        solve: Callable[[Floats, float], Mode] = partial(newton.approach, max_iterations=max_iterations)
        for search in self._searches:
            solve = partial(search.approach, newton, solve)
        return solve(start, gap)

    def integral(self, mode: Mode) -> Mode:
        """Return a mode with the factor, and so the marginal likelihood, of what is integrated out for θ."""
        subset = self._integrated.subset
        if subset is None:
            return mode
        if isinstance(mode, NestedMode) and np.array_equal(subset.is_free, self._levels[-2].subset.is_free):  # type: ignore[union-attr]
            factor, is_exact = mode.inner.factor, mode.inner.is_exact
        else:
            factor, is_exact = self._integrated.factorise(newton := self._newton(mode.theta), mode), newton.is_exact
        correction = mode.correction + 0.5 * subset.held_log_det
        return replace(mode, factor=factor, subset=subset, is_exact=is_exact, correction=correction)

    def derivatives(self, mode: Mode, integral: Mode | None = None) -> Derivatives:
        """Return minus the objective and its derivatives in θ, from a mode and perhaps its `integral`."""
        integral = integral or self.integral(mode)
        found = objective_derivatives(mode, self.likelihood, integral)
        if not self.integrates_random or not isinstance(mode, NestedMode):
            return found
        # REML's adjustment of a random term's variance is that of a linear model with the present weights. Fixed
        # effects grow with the variance, and the volume that this adds to their flat prior would bias it upwards.
        of_fixed = (found.log_det_gradient - _first_level(mode).inner_log_det_gradient) * self._is_of_mean
        omitted = of_fixed @ found.dx_dtheta * self._is_of_random
        return found._replace(gradient=found.gradient - omitted, omitted=omitted)

    def gaussian(self, mode: Mode) -> Mode:
        """Return the Gaussian approximation to the posterior that a fit keeps, with the mode's marginal likelihood.

        Random effects that were integrated out move from their mode to their posterior mean, and the Hessian is
        averaged over their spread. By Louis's (1982) identity, the rest then have nearly their marginal information.
        """
        if not isinstance(mode, NestedMode):
            return mode
        problem, theta = self.problem, mode.theta
        for quadratic in self._quadratics(mode):
            with tolerating("Factorising the Hessian of the posterior"):
                found = gaussian_mode(problem, quadratic._replace(gradient=mode.prior.penalty(quadratic.x)[1]), theta)
                correction = mode.log_marginal_likelihood - found.log_marginal_likelihood
                return replace(found, iterations=mode.iterations, correction=correction)
        raise not_converged(problem, "its posterior has no normal approximation")

    def _quadratics(self, mode: NestedMode) -> Iterator[QuadraticApproximation]:
        """Yield centres and Hessians for `gaussian`, the best first. All but the last can be indefinite."""
        likelihood, theta, weighted = self.likelihood, mode.theta, mode.level.weighted
        assert isinstance(likelihood, PassLikelihood)
        exact, first = weighted(mode.point.quadratic.hessian), _first_level(mode)
        shift = self.problem.solver.project(first.inner.respond(first.inner_log_det_gradient))
        # A shift longer than a typical draw is beyond what the first order can tell.
        if self.integrates_random and shift @ first.inner_log_det_gradient < shift.size:
            averaged = likelihood.averaged(mode.x - shift, theta, first.inner.covariance)
            hessian = np.where(self.problem.pattern.is_among(self._is_of_mean), averaged.hessian, exact)
            averaged = averaged._replace(hessian=hessian)
            if integrals := mode.integrals:
                for term in self.quadratures:
                    hessian = term.matched(mode, integrals, hessian)
                yield averaged._replace(hessian=hessian)
            yield averaged
        at_mode = likelihood.quadratic_at(mode.x, theta)
        yield at_mode._replace(hessian=weighted(at_mode.hessian))
        yield likelihood.quadratic_at(mode.x, theta, convex=True)

    def _newton(self, theta: Floats) -> Newton:
        return Newton(self.problem, self.likelihood, theta, subset=self._levels[0].subset)

    def _integrate(self, mode: Mode) -> GroupIntegrals | None:
        return summed([term.integrate(mode) for term in self.quadratures]) if self.quadratures else None


def random_coefficients(problem: Problem) -> Mask:
    """Return the random effects of the innermost level.

    Those of a Gaussian's mean are not among them, since their integration moves no other coefficient. Nor are those of
    a noise formula, whose joint mode with the mean's would lie down a funnel.
    """
    response = problem.response
    skipped = response.noise_predictors + [0] * response.family.is_least_squares
    is_random = _coefficients(problem, lambda placed: placed.block.role == "random" and placed.predictor not in skipped)
    return is_random | (_coefficients(problem, lambda placed: placed.block.role == "nuisance") & is_random.any())


def _first_level(mode: NestedMode) -> NestedMode:
    return _first_level(mode.inner) if isinstance(mode.inner, NestedMode) else mode


def _coefficients(problem: Problem, is_chosen: Callable[[Placed], bool]) -> Mask:
    chosen = np.zeros(problem.pattern.size, dtype=bool)
    for placed, coefficients in problem.structure.by_predictor:
        chosen[coefficients] = is_chosen(placed)
    return chosen


def _levels(problem: Problem, integrates_random: bool) -> list[Level]:
    """Return the levels from the innermost outwards. The last holds every coefficient."""
    response, inner = problem.response, [random_coefficients(problem)] * integrates_random
    weights = None
    if dispersions := problem.outer_predictors:
        is_mean = is_inner = _coefficients(problem, lambda placed: placed.predictor not in dispersions)
        if problem.maximised is not None:
            is_inner = is_mean & ~(problem.maximised & _coefficients(problem, lambda p: p.block.role == "fixed"))
        inner += [is_inner, is_inner | _coefficients(problem, lambda placed: placed.block.role == "random")]
        if response.family.is_orthogonal and response.predictors == 1 + len(dispersions) and is_inner.any():
            # The entries between the mean and its dispersion are then noise with a mean of zero. Halving what they take
            # from the dispersion's information makes that the average information of REML, which is never negative.
            is_within = problem.pattern.is_among(is_mean) | problem.pattern.is_among(~is_mean)
            weights = np.where(is_within, 1, np.sqrt(0.5))
    sizes = [0, *(int(is_free.sum()) for is_free in inner)]
    levels = [
        Level(Subset(problem, is_free), weights if index > integrates_random else None)
        for index, is_free in enumerate(inner)
        if sizes[index] < sizes[index + 1] < problem.pattern.size
    ]
    return [*levels, Level(None, weights)]
