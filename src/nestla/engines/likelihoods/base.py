"""What an engine asks of a likelihood, and the Gaussian one that stands in for any other."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from nestla.model.problem import Chunk, Problem, System
from nestla.numerics.arrays import Floats, Ints


class QuadraticApproximation(NamedTuple):
    """The log-likelihood at x to second order, without its constant."""

    x: Floats  # (p,)
    value: float
    gradient: Floats  # (p,)
    hessian: Floats  # XᵀWX, the negative second derivative, on the pattern


class Multiplier(NamedTuple):
    """The average information of a hyperparameter that multiplies some coefficients is `complete + mixed @ dx_dtheta`.

    Its usual form has two halves with one expectation. This is twice the half that needs no inverse of the prior.
    """

    parameter: int
    complete: Floats  # (m,), the information about it and each θ if x were known
    mixed: Floats  # (p,), the same about it and x


class Sensitivity(NamedTuple):
    """The likelihood's part in the derivatives of minus the log marginal likelihood, for its a auxiliary parameters."""

    log_det_gradient: Floats  # of ½ log|H| in x, (p,)
    mixed: Floats  # -∂²ℓ/∂θ∂x, (a, p)
    observed: Floats  # with x held still, the gradient in θ is `expected - observed`
    expected: Floats
    curvature: Floats  # -∂²ℓ/∂θ², (a,)
    score_products: Floats | None = None  # of the rows' shares of that gradient, (a, a), if no closed form is known
    multipliers: Sequence[Multiplier] = ()
    information: Floats | None = None  # twice the average information with x held still, (a, a), if it is known
    surprise: float = 1.0  # with that, the residuals' sum of squares over its expectation


class RowTerms(NamedTuple):
    """Some rows' scores along k directions, and their shares `loadings.mT @ weighted` of the information there."""

    scores: Floats  # (n, k)
    loadings: Floats  # (n, J, k), for any J
    weighted: Floats  # (n, J, k)


class Likelihood(Protocol):
    """The log-likelihood as a function of the coefficients x (p,) and of θ (m,)."""

    is_quadratic: bool

    def quadratic_at(self, x: Floats, theta: Floats, convex: bool = False) -> QuadraticApproximation:
        """Return the approximation at x. With `convex`, the Hessian is replaced by one that is never indefinite."""

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        """Return the derivatives that need third derivatives of the density, given Σ on the pattern."""


def settled(likelihood: Likelihood, x: Floats, theta: Floats) -> Likelihood:
    """Return a likelihood for threads to copy. Least squares may take its sums afresh near x, and does so here."""
    shared = copy(likelihood)
    shared.quadratic_at(x, theta)
    return shared


class WorkingModel:
    """The Gaussian likelihood that agrees with another to second order at one point, as in IRLS and PQL."""

    is_quadratic = True

    def __init__(self, problem: System, anchor: QuadraticApproximation) -> None:
        self._problem, self.anchor = problem, anchor

    def quadratic_at(self, x: Floats, theta: Floats, convex: bool = False) -> QuadraticApproximation:
        step = x - self.anchor.x
        gradient = self.anchor.gradient - self._problem.pattern.multiply(self.anchor.hessian, step)
        value = self.anchor.value + 0.5 * float((self.anchor.gradient + gradient) @ step)
        return QuadraticApproximation(x, value, gradient, self.anchor.hessian)

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        count = len(self._problem.response.parameters)
        return Sensitivity(np.zeros(at.x.size), np.zeros((count, at.x.size)), *np.zeros((3, count)))


def counted(chunk: Chunk, rows: list[Any], factor: float = 1.0) -> Floats:
    """Stack some values for each row, times a factor and the row's count, as one array for the kernels."""
    stacked, count = np.empty((len(rows), len(chunk.rows))), chunk.observations.frequency * factor
    for values, out in zip(rows, stacked, strict=True):
        np.multiply(values, count, out=out)
    return stacked


def entries_among(problem: Problem, places: Ints) -> Ints:
    """Return where a matrix on the pattern has its entries among some coefficients of the border."""
    pattern = problem.pattern
    return pattern.rows.size + places[:, None] * pattern.border_size + places - pattern.sparse_size
