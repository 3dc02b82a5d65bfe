"""The likelihood of several responses: the sum of the submodels' own, each at its own coefficients x′ = T(θ)x.

A copy's multiplier β enters only through T. With w = ∂x′/∂β, every derivative in it follows from the submodel's
gradient g and negative Hessian H, so it costs no pass over the rows, and a Gaussian submodel stays least squares.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from nestla.engines.likelihoods.base import Likelihood, Multiplier, QuadraticApproximation, Sensitivity
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.errors import UnsupportedEngineError
from nestla.model.joint.problem import BoundSubmodel, JointProblem
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats

_Expansion = Callable[[BoundSubmodel, Likelihood, Floats, Floats], QuadraticApproximation]


class JointLikelihood(PassLikelihood):
    """The sum over some `subproblems`. `quickest` and `by_passes` give the two forms of each one's likelihood."""

    _problem: JointProblem

    def __init__(
        self,
        problem: JointProblem,
        subproblems: Sequence[BoundSubmodel],
        quickest: Callable[[Problem], Likelihood],
        by_passes: Callable[[Problem], PassLikelihood],
    ) -> None:
        self._problem, self._subproblems, self._latest = problem, subproblems, None
        self._varying = problem.response.free
        self._likelihoods = [quickest(own.problem) for own in subproblems]
        self._by_passes = [by_passes(own.problem) for own in subproblems]
        self.is_quadratic = all(likelihood.is_quadratic for likelihood in self._likelihoods)
        self._shares: tuple[Floats | None, list[QuadraticApproximation]] = None, []  # the last Hessian, and its parts

    def __copy__(self) -> "JointLikelihood":
        twin = object.__new__(JointLikelihood)
        vars(twin).update(vars(self), _likelihoods=list(map(copy, self._likelihoods)))
        return twin

    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        return self._summed(x, theta, lambda _, likelihood, *at: likelihood.quadratic_at(*at, convex))

    def averaged(self, x: Floats, theta: Floats, covariance: Floats) -> QuadraticApproximation:
        def of_one(own: BoundSubmodel, likelihood: Likelihood, *at: Floats) -> QuadraticApproximation:
            if not isinstance(likelihood, PassLikelihood):
                return likelihood.quadratic_at(at[0], at[1])
            return likelihood.averaged(at[0], at[1], own.entries.local(covariance, own.embedding.scales(theta)))

        return self._summed(x, theta, of_one)

    def _summed(self, x: Floats, theta: Floats, expansion: _Expansion) -> QuadraticApproximation:
        value, gradient, hessian, shares = 0.0, np.zeros(x.size), np.zeros(self._problem.pattern.length), []
        for own, likelihood in zip(self._subproblems, self._likelihoods, strict=True):
            embedding, scales = own.embedding, own.embedding.scales(theta)
            shares.append(share := expansion(own, likelihood, embedding.local(x, scales), theta[embedding.parameters]))
            value += share.value
            gradient += embedding.pulled_back(share.gradient, scales)
            hessian += own.entries.pulled_back(share.hessian, scales)
        self._shares = hessian, shares
        return QuadraticApproximation(x, value, gradient, hessian)

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        if self._shares[0] is not at.hessian:
            self._pass(at.x, theta, False)
        count = len(self._problem.response.parameters)
        log_det_gradient, mixed, products = np.zeros(at.x.size), np.zeros((count, at.x.size)), np.zeros((count, count))
        (observed, expected, curvature), multipliers = np.zeros((3, count)), []
        for own, likelihood, share in zip(self._subproblems, self._likelihoods, self._shares[1], strict=True):
            (_, problem, embedding, entries), scales = own, own.embedding.scales(theta)
            pattern, x, gathered = problem.pattern, embedding.local(at.x, scales), entries.gathered(covariance)
            gradient = share.gradient - pattern.multiply(share.hessian, x - share.x)
            local = share._replace(x=x, gradient=gradient if likelihood.is_quadratic else share.gradient)
            found = likelihood.sensitivity(local, theta[embedding.parameters], pattern.scaled(gathered, scales))
            places = embedding.parameters[: found.observed.size]
            log_det_gradient += embedding.pulled_back(found.log_det_gradient, scales)
            mixed[places] = embedding.pulled_back(found.mixed.T, scales).T
            observed[places], expected[places], curvature[places] = found.observed, found.expected, found.curvature
            products[np.ix_(places, places)] = _score_products(found)
            rates = {each.parameter: embedding.rates(each) for each in embedding.free_copies}
            moves = {j: embedding.local(at.x, rate) for j, rate in rates.items()}
            for j, rate in rates.items():
                push, complete = pattern.multiply(share.hessian, moves[j]), np.zeros(theta.size)
                complete[places], complete[list(moves)] = found.mixed @ moves[j], [push @ w for w in moves.values()]
                multipliers.append(Multiplier(j, complete, embedding.pulled_back(push, scales)))
                mixed[j] = multipliers[-1].mixed - embedding.pulled_back(gradient, rate)
                # TΣTᵀ is quadratic in β, so this central difference is its exact derivative.
                change = (pattern.scaled(gathered, scales + rate) - pattern.scaled(gathered, scales - rate)) / 2
                expected[j] = found.log_det_gradient @ moves[j] + 0.5 * pattern.trace(change, share.hessian)
                observed[j], curvature[j], products[j, j] = gradient @ moves[j], complete[j], abs(complete[j])
        return Sensitivity(log_det_gradient, mixed, observed, expected, curvature, products, multipliers=multipliers)

    def values_and_gradients(self, xs: Floats, theta: Floats) -> tuple[Floats, Floats, Floats]:
        values, gradients = np.zeros(xs.shape[1]), np.zeros(xs.shape)
        in_theta = np.zeros((len(self._problem.response.parameters), xs.shape[1]))
        for (_, problem, embedding, _), likelihood in zip(self._subproblems, self._by_passes, strict=True):
            scales = embedding.scales(theta)
            found: Any = likelihood.values_and_gradients(embedding.local(xs, scales), theta[embedding.parameters])
            values += found[0]
            gradients += embedding.pulled_back(found[1], scales)
            if theta.ndim > 1:
                free = problem.response.free
                in_theta[embedding.parameters[free]] = found[2].reshape(len(free), xs.shape[1])
                for own in embedding.free_copies:
                    in_theta[own.parameter] = (embedding.local(xs, embedding.rates(own)) * found[1]).sum(axis=0)
        return values, gradients, in_theta[self._varying if theta.ndim > 1 else []]

    def scores(self, x: Floats, theta: Floats) -> Floats:
        raise UnsupportedEngineError(
            "A joint model has no one table of rows. Ask one of its submodels, as joint[name]."
        )


def _score_products(found: Sensitivity) -> Floats:
    """Return the products of the scores of a submodel's auxiliary parameters, or else their expectation, (a, a)."""
    if found.information is not None:
        return found.information / 2
    return np.diag(found.curvature) if found.score_products is None else found.score_products
