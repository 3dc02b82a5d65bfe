"""The base class of the likelihoods that pass over the rows at every x."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any, Self

from nestla.engines.likelihoods.base import QuadraticApproximation, RowTerms, Sensitivity, entries_among
from nestla.model.problem import Chunk, Problem, total
from nestla.numerics.arrays import Floats, Ints


class PassLikelihood(ABC):
    """A subclass sums in the raw columns of the design. This class takes the sums to x, through any bounds."""

    is_quadratic = False

    def __init__(self, problem: Problem) -> None:
        self._problem, self._design = problem, problem.design
        self._varying = problem.response.free
        self._bounds = problem.design.columns.bounds
        self._latest: tuple[QuadraticApproximation, Any] | None = None

    def quadratic_at(self, x: Floats, theta: Floats, convex: bool = False) -> QuadraticApproximation:
        """Return the approximation at x. The last is kept, since a search often begins where another has looked."""
        setting = theta[: len(self._problem.response.parameters)].tolist(), convex
        if not (self._latest and self._latest[0].x is x and self._latest[1] == setting):
            self._latest = self._pass(x, theta, convex), setting
        return self._latest[0]

    def holding_auxiliaries(self) -> Self:
        """Return a copy that spares itself the derivatives in the auxiliary parameters, and may give them as zero."""
        held = copy(self)
        held._varying = []
        return held

    def averaged(self, x: Floats, theta: Floats, covariance: Floats) -> QuadraticApproximation:
        """Return the value at x, with the derivatives averaged over a normal around it, whose covariance is given.

        Unless a subclass can do better, they are those at x.
        """
        return self.quadratic_at(x, theta)

    @abstractmethod
    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        """Return the approximation at x, by way of `_approximation`."""

    @abstractmethod
    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        """Return the derivatives that need third derivatives of the density, by way of `_through_bounds`."""

    @abstractmethod
    def scores(self, x: Floats, theta: Floats) -> Floats:
        """Return the derivative of the log-likelihood in each predictor of each row, with shape (K, n)."""

    @abstractmethod
    def values_and_gradients(self, xs: Floats, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the value (c,) and the gradient (p, c) at each column of `xs` (p, c).

        If θ is (m, c), the last result is the gradient in the free auxiliary parameters.
        """

    def pointwise(self, xs: Floats, thetas: Floats) -> Floats | None:
        """Return each row's whole log density given the other rows, (c, n), at `xs` (p, c) and `thetas` (m, c).

        Return None if rows have no such density, so that they cannot be left out one at a time.
        """
        return None

    def deviance(self, x: Floats, theta: Floats) -> float:
        """Return the sum of the rows' deviances."""
        problem, raw = self._problem, self._design.columns.to_raw(x)

        def sums(chunk: Chunk) -> list[float]:
            eta = problem.predictors(chunk, raw)
            auxiliaries = problem.response.auxiliaries(eta, theta)
            return [total(chunk, problem.response.family.deviance(chunk.observations, eta[0], *auxiliaries))]

        return float(problem.sum(sums)[0])

    def row_terms(
        self, x: Floats, theta: Floats, directions: Floats, covariance: Floats | None
    ) -> Callable[[Ints], RowTerms]:
        """Return a function that gives any rows' terms of a sandwich, along directions (p + m, k) in x and θ.

        Their shares of the information only set its small-sample correction, so they may be rough. With a `covariance`
        on the pattern, the derivatives are `averaged` over it if the likelihood can do that.
        """
        self._problem.response.family.require_independent_rows("A sandwich")
        raise NotImplementedError

    def _approximation(
        self, x: Floats, value: float, raw_gradient: Floats, hessian: Floats, convex: bool
    ) -> QuadraticApproximation:
        """Return the approximation from the gradient in the raw columns, and XᵀWX for the design linearised at x."""
        gradient = self._in_x(x, raw_gradient)
        if bounds := self._bounds:
            value += float(bounds.log_prior(x))
            hessian[entries_among(self._problem, bounds.places)] += bounds.bend(x, gradient, convex)
        return QuadraticApproximation(x, value, gradient, hessian)

    def _values_in_x(self, xs: Floats, values: Floats, raw_gradients: Floats) -> tuple[Floats, Floats]:
        """Return the values (c,) and gradients (p, c) at `xs` under any bounds, given the raw gradients (c, ·)."""
        return values + self._bounds.log_prior(xs) if self._bounds else values, self._in_x(xs, raw_gradients.T)

    def _in_x(self, x: Floats, gradients: Floats) -> Floats:
        """Return gradients in x, from those in the raw coefficients."""
        if self._bounds is None:
            return self._design.columns.from_raw(gradients)
        return self._bounds.pulled_back(x, self._design.columns.linear.from_raw(gradients))

    def _through_bounds(self, found: Sensitivity, at: QuadraticApproximation, covariance: Floats) -> Sensitivity:
        """Add what the curvature of the bounds' map gives to a sensitivity of the design linearised at x."""
        if not (bounds := self._bounds):
            return found
        pattern = self._problem.pattern
        columns = (pattern.split(each)[1][:, bounds.places - pattern.sparse_size] for each in (at.hessian, covariance))
        of_map, weights = bounds.log_det_gradient(at.x, at.gradient, *columns)
        return found._replace(
            log_det_gradient=found.log_det_gradient + of_map, expected=found.expected + found.mixed @ weights
        )
