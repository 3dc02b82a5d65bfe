"""This module holds the covariance behind every standard error of a fit, and its derivatives in the variances.

It is never formed. It is known by its products with vectors and by its entries on a sparse pattern, as Σ is.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.engines.fitting.adjustment import Adjustment
from nestla.engines.fitting.sandwich import Sandwich
from nestla.engines.fitting.widening import Widening, fixed_diagonal, holding, widening
from nestla.engines.laplace.correction import ThetaUncertainty, fixed_coefficients, moved
from nestla.engines.laplace.newton import Mode
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import ArrowPattern, pairs_within_rows
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Factorisation

# The relative change in H by which a selected inverse is differenced. A longer one suffers less from rounding, and
# more from truncation.
_SPACING = 1e-5
# Gradients with at most this many entries use selected inverses, which cost their square. Others cost a solve each.
_SHORT_GRADIENT = 32
# Up to this many gradients use solves however short they are, which spares a factorisation for each direction.
_FEW_GRADIENTS = 64
# Larger batches of solves are quicker, and take more memory.
_BATCH_NUMBERS = 2**22


class Variances(NamedTuple):
    """The variances (q,) of some quantities, and their `Covariance.layer_count` layers (·, q) of derivatives."""

    values: Floats
    derivatives: Floats


class _LowRank(NamedTuple):
    """A part `left @ right.T` of the covariance of x and θ together. Both have the shape (p + m, rank)."""

    left: Floats
    right: Floats


class Covariance:
    """The covariance of x and θ: Σ, the first-order correction for θ, any sandwich, and the `Widening`.

    One that `is_conditional` has no degrees of freedom and no widening.

    Degrees of freedom come from layers of derivatives. The first layer is the part of a variance that a sandwich or an
    `Adjustment` added, which they leave out. Each other is the change in the rest along one direction of error: of θ,
    and then of a sandwich itself. Where there are those, Σ is not differentiated in θ.
    """

    def __init__(
        self,
        mode: Mode,
        uncertainty: ThetaUncertainty,
        sandwich: Sandwich | None,
        is_conditional: bool,
        adjustment: Adjustment | None = None,
    ) -> None:
        self._mode, self._uncertainty, self._sandwich = mode, uncertainty, sandwich
        self._adjustment = adjustment or Adjustment.none(mode.x.size + mode.theta.size)
        self._pattern, self.is_conditional = mode.problem.pattern, is_conditional
        self.directions = uncertainty.theta[:, :0] if is_conditional else uncertainty.theta  # (m, r)
        count = self.directions.shape[1] + len(self._adjustment.errors)
        self.layer_count = count + bool(count or sandwich or adjustment)
        is_uncertain = uncertainty.theta[: len(mode.problem.response.parameters)].any(axis=1)
        self.auxiliaries: list[int] = np.flatnonzero(is_uncertain).tolist()

    @cached_property
    def widening(self) -> Widening:
        return Widening.none(self._mode) if self.is_conditional else widening(self._mode)

    @cached_property
    def with_theta(self) -> Floats:
        """Return the covariance (p + m, m) of x and θ with θ."""
        return self._low_rank.left @ self._low_rank.right[self._pattern.size :].T

    def times(self, gradients: Floats) -> Floats:
        """Return the covariance of x times a matrix of shape (p, q)."""
        return self._times(gradients, self._mode.factor.solve(gradients))

    def entries(self, pattern: ArrowPattern, is_widened: bool = True) -> Floats:
        """Return the covariance of x on a pattern that has the model's border."""
        values = self._mode.factor.inverse(pattern)
        _, loadings, raised, estimated = self.widening if is_widened else Widening.none(self._mode)
        if self._sandwich:
            values += (values - self._sandwiched.inverse(pattern)) / _SPACING
        if raised and estimated:
            values += raised.inverse(pattern) - estimated.inverse(pattern)
        left, right = (np.hstack([each[: pattern.size], loadings]) for each in self._low_rank)
        if left.size:
            pattern.add_low_rank(values, left, right)
        return values

    def entry_derivatives(self, pattern: ArrowPattern) -> Iterator[Floats]:
        """Yield each layer of derivatives on such a pattern."""
        loadings, excess, errors, _ = self._adjustment

        def on_pattern(middle: Floats) -> Floats:
            values = np.zeros(pattern.length)
            if middle.size:
                pattern.add_low_rank(values, loadings[: pattern.size] @ middle, loadings[: pattern.size])
            return values

        if not self.layer_count:
            return
        here = self._mode.factor.inverse(pattern)
        yield on_pattern(excess) + ((here - self._sandwiched.inverse(pattern)) / _SPACING if self._sandwich else 0)
        if errors.size:
            yield from np.zeros((self.directions.shape[1], pattern.length))
        else:
            yield from ((factor.inverse(pattern) - here) / spacing for factor, spacing in self._neighbours)
        yield from map(on_pattern, errors)

    def derivatives_of(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return the layers of derivatives of a function of θ, on a new first axis."""
        mode, here = self._mode, function(self._mode.theta)
        steps = zip(self.directions.T, self._spacings, strict=True)
        found = np.zeros((self.layer_count, *here.shape))
        for layer, (step, h) in enumerate(steps, 1):
            found[layer] = (function(moved(mode.problem.parameters, mode.theta, h * step)) - here) / h
        return found

    def among(self, gradients: Floats, in_theta: Floats) -> Floats:
        """Return the covariance (q, q) of quantities with these gradients in x, (p, q), and in θ, (m, q)."""
        direct = in_theta.T @ self._through_theta(gradients, in_theta)
        return np.asarray(gradients.T @ self.times(gradients) + direct + direct.T)

    def derivatives_among(self, gradients: Floats) -> Floats:
        """Return the layers of derivatives (·, q, q) of gᵀΣg, for gradients of shape (p, q)."""
        return self._layers(gradients, self._mode.factor.solve(gradients), lambda left, right: left.T @ right)

    def _layers(self, gradients: Floats, solved: Floats, product: Callable[[Floats, Floats], Floats]) -> Floats:
        """Return the layers of derivatives, each as the `product` of two matrices with q columns."""
        loadings, excess, errors, _ = self._adjustment
        along = loadings[: self._pattern.size].T @ gradients
        added = product(along, excess @ along)
        if self._sandwich:
            added += product(solved, self._pattern.multiply(self._sandwich.coefficients, solved))
        if errors.size:
            of_theta = [np.zeros_like(added)] * self.directions.shape[1]
        else:
            of_theta = [-product(solved, change) for change in self.precision_changes(solved)]
        return np.array([added, *of_theta, *(product(along, error @ along) for error in errors)])[: self.layer_count]

    def log_det_derivatives(self) -> Floats:
        """Return the derivative along each of the `directions` of the log determinant of Σ among the fixed effects."""
        system = self._mode.problem

        def log_det(precision: Floats) -> float:  # up to a constant
            of_others = holding(system, precision).log_det - np.log(precision[fixed_diagonal(system)]).sum()
            return float(of_others - system.solver.factorise(precision).log_det)

        here = log_det(self._precision_along(0.0, 0.0, 0.0))
        steps = zip(self._likelihood_changes(), self.directions.T, self._neighbours, strict=True)
        return np.array([(log_det(self._precision_along(change, way, h)) - here) / h for change, way, (_, h) in steps])

    def precision_changes(self, x: Floats) -> Iterator[Floats]:
        """Yield the derivative of H along each of the `directions`, times a matrix of shape (p, q)."""
        changes = map(self._mode.prior.with_derivative, self._likelihood_changes(), self.directions.T)
        return (self._pattern.multiply(change, x) for change in changes)

    def variances(self, gradients: sparse.csr_array, in_theta: Floats, with_derivatives: bool) -> Variances:
        """Return the variances of quantities with these gradients in x, (q, p), and in θ, (q, m)."""
        count, lengths = gradients.shape[0], np.diff(gradients.indptr)
        found = np.zeros((1 + self.layer_count * with_derivatives, count))
        is_solved = (lengths > _SHORT_GRADIENT) | (count <= _FEW_GRADIENTS)
        for batch in np.array_split(
            np.flatnonzero(is_solved), 1 + is_solved.sum() * self._pattern.size // _BATCH_NUMBERS
        ):
            dense = gradients[batch].toarray().T
            solved = self._mode.factor.solve(dense)
            found[0, batch] = (dense * self._times(dense, solved)).sum(axis=0)
            if with_derivatives:
                found[1:, batch] = self._layers(dense, solved, lambda left, right: (left * right).sum(axis=0))
        if not is_solved.all():  # A short gradient needs only the entries that pair up its own.
            owner, first, second = pairs_within_rows(gradients.indptr, np.where(is_solved, 0, lengths))
            i, j = gradients.indices[first].astype(np.int64), gradients.indices[second].astype(np.int64)
            pattern = ArrowPattern.holding(self._pattern.sparse_size, self._pattern.border_size, i, j)
            places, products = pattern.locate(i, j), gradients.data[first] * gradients.data[second]
            entries = self.entries(pattern, self._is_widened(np.unique(i)))
            matrices = [entries, *(self.entry_derivatives(pattern) if with_derivatives else ())]
            found += [np.bincount(owner, products * matrix[places], count) for matrix in matrices]
        if in_theta.any():
            found[0] += 2 * (in_theta.T * self._through_theta(gradients.T, in_theta.T)).sum(axis=0)
        return Variances(np.maximum(found[0], 0), found[1:])

    def draws(self, z: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Turn standard normal columns (p, draws) into errors of x, and return them with those (m, draws) of θ.

        They lack the excess of any sandwich or adjustment, which has no root.
        """
        mode, (_, loadings, raised, estimated) = self._mode, self.widening
        x = mode.factor.multiply_root(z)
        if raised and estimated:  # The part that is independent of the fixed effects is drawn anew.
            pushes = self._pattern.multiply(mode.point.quadratic.hessian, x) + mode.prior.multiply(x)
            x += raised.multiply_root(rng.standard_normal(z.shape)) - estimated.solve(pushes)
        along = rng.standard_normal((self._uncertainty.x.shape[1], z.shape[1]))
        x += self._uncertainty.x @ along + loadings @ rng.standard_normal((loadings.shape[1], z.shape[1]))
        return x, self._uncertainty.theta @ along

    def _through_theta(self, gradients: Floats | sparse.csc_array, in_theta: Floats) -> Floats:
        size = self._pattern.size
        return np.asarray(self.with_theta[:size].T @ gradients + 0.5 * self.with_theta[size:] @ in_theta)

    def _is_widened(self, coefficients: Ints) -> bool:
        """Return whether any is no fixed effect. The widening is zero on those, so a summary never waits for it."""
        return not np.isin(coefficients, fixed_coefficients(self._mode.problem), kind="table").all()

    def _times(self, gradients: Floats, solved: Floats) -> Floats:
        left, right = (each[: self._pattern.size] for each in self._low_rank)
        product = solved + left @ (right.T @ gradients)
        if self._sandwich:
            product += self._mode.factor.solve(self._pattern.multiply(self._sandwich.coefficients, solved))
        if self._is_widened(np.flatnonzero(gradients.any(axis=1))):
            _, loadings, raised, estimated = self.widening
            product += loadings @ (loadings.T @ gradients)
            if raised and estimated:
                product += raised.solve(gradients) - estimated.solve(gradients)
        return product

    @cached_property
    def _low_rank(self) -> _LowRank:
        """Return BBᵀ for θ's directions B, any adjustment, and the part of a sandwich that involves B."""
        x, theta = self._uncertainty.x, self._uncertainty.theta
        both = np.vstack([x, theta])
        if not self._sandwich:
            loadings, excess, _, _ = self._adjustment
            return _LowRank(np.hstack([both, loadings @ excess]), np.hstack([both, loadings]))
        among, mixed, of_auxiliaries = self._sandwich
        own = theta[: len(of_auxiliaries)]
        pushes = self._pattern.multiply(among, x) + mixed @ own
        middle = x.T @ pushes + own.T @ (mixed.T @ x + of_auxiliaries @ own)
        cross = np.vstack([self._mode.factor.solve(pushes), np.zeros_like(theta)])
        return _LowRank(np.hstack([both + both @ middle + cross, both]), np.hstack([both, cross]))

    @cached_property
    def _spacings(self) -> Floats:
        return _SPACING / np.abs(self.directions).max(axis=0, initial=1)

    def _likelihood_changes(self) -> Iterator[Floats]:
        """Yield the derivative of XᵀWX along each of the `directions`."""
        mode, (_, _, hessians, steps) = self._mode, self._uncertainty
        for direction, own in zip(self.directions.T, steps.T, strict=False):
            change = own @ hessians
            if mode.problem.response.is_least_squares:
                change -= direction[0] * mode.point.quadratic.hessian
            yield change

    @cached_property
    def _neighbours(self) -> list[tuple[Factorisation, float]]:
        return list(map(self._neighbour, self._likelihood_changes(), self.directions.T, self._spacings))

    def _neighbour(self, change: Floats, direction: Floats, spacing: float) -> tuple[Factorisation, float]:
        """Return the factor of H a little way along a direction, and how far, less if H is nearly singular."""
        with suppress(NotPositiveDefinite):
            return self._mode.problem.solver.factorise(self._precision_along(change, direction, spacing)), spacing
        return self._neighbour(change, direction, spacing / 10)

    @cached_property
    def _sandwiched(self) -> Factorisation:
        assert self._sandwich
        return self._mode.problem.solver.factorise(self._precision_along(self._sandwich.coefficients, 0.0, _SPACING))

    def _precision_along(self, change: Floats | float, direction: Floats | float, spacing: float) -> Floats:
        """Return H after a step. Q is taken afresh, since its tangent is far off near a singular covariance matrix."""
        mode, system = self._mode, self._mode.problem
        theta = moved(system.parameters, mode.theta, np.broadcast_to(spacing * direction, mode.theta.shape))
        return system.prior.at(theta).added_to(mode.point.quadratic.hessian + spacing * change)
