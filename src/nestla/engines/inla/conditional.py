"""The log marginal likelihood and a Gaussian approximation to p(x | θ, y), at any θ near a central one."""

from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

import numpy as np

from nestla.engines.inla.expectation_propagation import Propagated, Sites, group_correction, propagate, sites_at
from nestla.engines.laplace.derivatives import mean_shift
from nestla.engines.laplace.newton import Mode, Newton, gaussian_mode
from nestla.engines.laplace.objective import Objective, random_coefficients
from nestla.engines.laplace.quadrature import GroupQuadrature
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import tolerating

_TOLERANCE = 0.04  # the error allowed in a log marginal likelihood; a smaller one takes more sweeps
_CENTRAL_TOLERANCE = 1e-4  # the same at the central θ, which is tighter because every other point starts there
_NEGLIGIBLE_SHIFT = 0.05  # in sds of θ; a smaller one pays for quadrature at every θ in more models


class Conditional(NamedTuple):
    """The approximate posterior of the coefficients at one θ."""

    theta: Floats
    log_marginal_likelihood: float
    quadratic: QuadraticApproximation  # a Gaussian likelihood that gives the conditional mean and covariance
    sites: list[Sites] | None = None  # each row's site, if expectation propagation was used


def with_sites(problem: Problem, near: Mode) -> tuple[Mode, list[Sites] | None]:
    """Return the Gaussian approximation at the θ of `near`, with its sites if expectation propagation applies."""
    mode = Newton(problem, likelihood_of(problem), near.theta).approach(near.x, _CENTRAL_TOLERANCE)
    center = Conditionals(Objective(problem), mode).center
    return (gaussian_mode(problem, center.quadratic, center.theta) if center.sites else mode), center.sites


class Conditionals:
    """Approximates p(x | θ, y) by expectation propagation, or exactly for a least-squares family.

    Where neither applies it uses the Laplace approximation, with a first-order correction to the mean.
    """

    def __init__(self, objective: Objective, mode: Mode, can_propagate: bool = True) -> None:
        problem = objective.problem
        self._problem, self.mode, self._offset = problem, mode, 0.0
        self._objective = objective.for_threads(mode)
        self._start: Propagated | None = None
        self._is_frozen, self._central_gain = False, 0.0
        self._groups: list[GroupQuadrature] = []
        is_linear = problem.response.predictors == 1 and not problem.structure.columns.bounds
        can_propagate &= problem.response.family.has_independent_rows
        if can_propagate and is_linear and not objective.likelihood.is_quadratic:
            with tolerating("Expectation propagation at the mode"):
                self._start = self._from_mode(mode, _CENTRAL_TOLERANCE)
                self._offset = self._start.log_marginal_likelihood - mode.log_marginal_likelihood
        self.center = Conditional(mode.theta, *self._start) if self._start else self.at(mode.theta)

    def correct_small_groups(self, sds: Floats) -> None:
        """Add the gain of quadrature within groups: at every θ if that would move its posterior, or else as a constant.

        `sds`, (m,), are roughly the posterior sds of θ. The gain grows as the cube of a group's posterior variance. The
        derivative of that variance's log in θ is the share of the group's effect that the prior determines.
        """
        problem, plain = self._problem, self.center
        grouped = problem.structure.mask_of(placed for placed in problem.structure.blocks if placed.block.group_size)
        if not (is_random := random_coefficients(problem) & grouped).any():
            return
        with tolerating("Quadrature within groups at the mode"):
            mode = gaussian_mode(problem, plain.quadratic, plain.theta)
            if groups := GroupQuadrature.where_needed(problem, mode, is_random):
                self.center = self._corrected(plain, groups)
                self._central_gain = self.center.log_marginal_likelihood - plain.log_marginal_likelihood
                places = (term.placed for term in groups)
                rate = max(3 * (1 - mode.edf[p.coefficients].mean()) * sds[p.parameters].max() for p in places)
                if abs(self._central_gain) * np.expm1(2 * rate) / 2 > _NEGLIGIBLE_SHIFT:
                    self._groups = groups

    def _corrected(self, plain: Conditional, groups: list[GroupQuadrature]) -> Conditional:
        """Return a conditional with the quadrature's correction: to its sites, or else to Laplace's approximation."""
        problem, theta = self._problem, plain.theta
        mode = gaussian_mode(problem, plain.quadratic, theta)
        if sites := plain.sites:
            gain = sum(group_correction(problem, mode, sites, term) for term in groups)
            return plain._replace(log_marginal_likelihood=plain.log_marginal_likelihood + gain)
        objective = Objective(problem, integrates_random=True, quadratures=list(map(copy, groups)))
        mode = objective.gaussian(objective.mode(theta, mode.x, _TOLERANCE / 10))
        return Conditional(theta, mode.log_marginal_likelihood, mode.point.quadratic)

    def freeze_if_alike(self, thetas: Iterable[Floats]) -> None:
        """Reuse the central sites at every θ, if that changes little at the given ones.

        With many rows for each effect the sites hardly depend on θ, and no more passes over the rows are needed.
        """
        if self._start and not (self._groups or self._problem.response.free):
            with tolerating("Comparing the sites at other hyperparameters"):
                gaps = (
                    self._uncorrected(theta).log_marginal_likelihood - self._frozen(theta).log_marginal_likelihood
                    for theta in thetas
                )
                self._is_frozen = all(abs(gap) < _TOLERANCE for gap in gaps)

    def _frozen(self, theta: Floats) -> Conditional:
        quadratic = self.center.quadratic
        return Conditional(theta, gaussian_mode(self._problem, quadratic, theta).log_marginal_likelihood, quadratic)

    def at(self, theta: Floats) -> Conditional:
        plain = self._uncorrected(theta)
        if self._groups:
            with tolerating("Quadrature within groups"):
                return self._corrected(plain, self._groups)
        return plain._replace(log_marginal_likelihood=plain.log_marginal_likelihood + self._central_gain)

    def _uncorrected(self, theta: Floats) -> Conditional:
        if self._is_frozen:
            return self._frozen(theta)
        if self._start:
            with tolerating("Expectation propagation from the central sites"):
                return Conditional(theta, *propagate(self._problem, theta, self._start, _TOLERANCE))
        mode, likelihood = self.laplace(theta), self._objective.likelihood
        if self._start:
            with tolerating("Expectation propagation from Laplace's sites"):
                return Conditional(theta, *self._from_mode(mode, _TOLERANCE))
        quadratic = mode.point.quadratic
        if likelihood.is_quadratic or self._objective.is_nested:
            return Conditional(theta, mode.log_marginal_likelihood, quadratic)
        log_det_gradient, is_sound = mean_shift(mode, likelihood)
        log_marginal_likelihood = mode.log_marginal_likelihood - float(log_det_gradient @ mode.step) + self._offset
        return Conditional(
            theta,
            log_marginal_likelihood,
            quadratic._replace(gradient=quadratic.gradient - is_sound * log_det_gradient),
        )

    def laplace(self, theta: Floats) -> Mode:
        """Return the conditional mode at θ. A likelihood caches its last pass, so each search gets a copy."""
        objective = copy(self._objective)
        return objective.gaussian(objective.mode(theta, self.mode.x, _CENTRAL_TOLERANCE))

    def _from_mode(self, mode: Mode, tolerance: float) -> Propagated:
        quadratic = mode.point.quadratic
        start = Propagated(mode.log_marginal_likelihood, quadratic, sites_at(self._problem, quadratic.x, mode.theta))
        return propagate(self._problem, mode.theta, start, tolerance)
