"""The likelihood of Gaussian rows whose residuals are correlated within subjects.

Let z be the residuals, each times the root of its weight and over any sigma that a predictor gives, and let R be their
covariance. Then the log-likelihood is -½ zᵀR⁻¹z + ½ log|R⁻¹| - Σ log σ. With q = R⁻¹z and J = ∂z/∂x, its negative
Hessian is JᵀR⁻¹J, which joins the rows of a subject, plus Σ (q ∇²z + ∇² log σ), which does not.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nestla.engines.likelihoods.base import QuadraticApproximation, RowTerms, Sensitivity
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.families.base import Observations
from nestla.model.problem import Problem
from nestla.model.response import Response
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.design.pairs import PairProducts
from nestla.numerics.runtime.threads import parallel_map
from nestla.terms.residuals.base import CorrelatedRows, ResidualCovariance


class Standardised(NamedTuple):
    """The z of n rows and the log of the sigma that they were divided by, as functions of the predictors."""

    z: Jet
    log_sigma: Jet

    @classmethod
    def of(cls, response: Response, rows: Observations, eta: Floats, order: int) -> "Standardised":
        """Take the predictors `eta` (K, n), and differentiate up to the given `order`."""
        jets = [Jet.variable(row, k, order) for k, row in enumerate(eta)]
        z = (rows.y - response.family.link_function.mean(jets[0])) * np.sqrt(rows.weight)
        if not response.predicted:
            return cls(z, Jet(np.zeros(eta.shape[1]), {}, order))
        sigma = predicted_sigma(response, jets)
        return cls(z / sigma, np.log(sigma))


def predicted_sigma(response: Response, eta: Sequence[Value] | Floats) -> Value:
    """Return the sigma that a noise formula gives, or else 1, since a constant sigma is part of R."""
    if not response.predicted:
        return 1.0
    return response.family.auxiliary_from(response.predicted[0], eta[1], response.moments)


class WholeTable:
    """All the rows of a problem together, since a subject may lie in several chunks."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.dependence, CorrelatedRows)
        self.correlated, chunks = problem.dependence, problem.each(lambda chunk: chunk)
        self.offset = np.hstack([chunk.offset for chunk in chunks])
        y, weight = (
            np.concatenate([np.broadcast_to(getattr(chunk.observations, name), len(chunk.rows)) for chunk in chunks])
            for name in ("y", "weight")
        )
        self.observations = Observations(y, weight=weight)
        self._width = problem.design.columns.raw_size
        shapes = chunks[0].rows.shapes
        self._predictor_of = np.repeat([shape.predictor for shape in shapes], [shape.width for shape in shapes])
        self._values = np.empty((y.size, self._predictor_of.size))
        self._places = np.full((y.size, self._predictor_of.size + 1), self._width)  # ready for a `last` column
        stops = np.cumsum([len(chunk.rows) for chunk in chunks])[:-1]
        parts = zip(chunks, np.split(self._values, stops), np.split(self._places, stops), strict=True)
        parallel_map(lambda part: part[0].rows.unpack(*part[1:]), list(parts))

    def scaled(self, factors: list[Value], last: Floats | None = None) -> sparse.csr_array:
        """Return the sum of the predictors' raw designs, each times a number or array (n,), with any `last` column."""
        count, width = self._values.shape[0], self._values.shape[1] + (last is not None)
        values, places = np.empty((count, width)), self._places[:, :width]
        by_predictor = np.column_stack([np.broadcast_to(factor, count) for factor in factors])
        own = by_predictor if len(factors) == 1 else by_predictor[:, self._predictor_of]
        np.multiply(self._values, own, out=values[:, : self._values.shape[1]])
        if last is not None:
            values[:, -1] = last
        shape = count, self._width + (last is not None)
        return sparse.csr_array((values.ravel(), places.ravel(), width * np.arange(count + 1)), shape)

    @cached_property
    def designs(self) -> list[sparse.csr_array]:
        """Return each predictor's raw design, (n, raw columns)."""
        return [self.scaled(list(unit)) for unit in np.eye(len(self.offset))]

    def predictors(self, raw: Floats) -> Floats:
        """Return η, with shape (K, n)."""
        return self.offset + [design @ raw for design in self.designs]

    def gradient(self, scores: list[Floats]) -> Floats:
        """Return the gradient in the raw coefficients, from one (n,) or several (n, k) in each predictor."""
        return np.asarray(sum(design.T @ own for design, own in zip(self.designs, scores, strict=True)))


class CorrelatedLikelihood(PassLikelihood):
    """The likelihood for any design, link and noise formula. Each call is one pass over the rows."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.is_quadratic, self._table = problem.response.is_quadratic, WholeTable(problem)
        self._rows, self._products = (
            self._table.correlated,
            PairProducts(problem.pattern, self._design.columns.raw_size),
        )
        self._predictors, self._diagonal = range(problem.response.predictors), (np.arange(self._rows.size),) * 2
        self._is_linear = problem.response.predictors == 1 and problem.response.family.is_least_squares  # z, in η

    def _covariance(self, theta: Floats) -> ResidualCovariance:
        return self._rows.at(theta[: len(self._problem.response.parameters)])

    def _standardised(self, x: Floats, order: int) -> Standardised:
        eta = self._table.predictors(self._design.columns.to_raw(x))
        return Standardised.of(self._problem.response, self._table.observations, eta, order)

    def _value_and_scores(self, found: Standardised, covariance: ResidualCovariance) -> tuple[float, Floats, Floats]:
        """Return the log-likelihood, its derivatives (K, n) in the predictors, and q."""
        z, log_sigma = found
        q = covariance.solve(z.value)
        value = 0.5 * (covariance.entries.log_det - z.value @ q) - log_sigma.value.sum()
        return float(value), np.array([-q * z[k] - log_sigma[k] for k in self._predictors]), q

    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        """With `convex`, the mean gets its expected information, and sigma that of independent rows."""
        (z, log_sigma), covariance, rows = (found := self._standardised(x, 2)), self._covariance(theta), self._rows
        value, scores, q = self._value_and_scores(found, covariance)

        def weight(k: int, m: int) -> Value:
            return 2 * log_sigma[k] * log_sigma[m] if convex else q * z[_sorted(k, m)] + log_sigma[_sorted(k, m)]

        jacobian = rows.combined(self._table.scaled([0.0 if k and convex else z[k] for k in self._predictors]))
        sums = self._products.sums(
            jacobian, jacobian, rows.pairs, rows.shares * covariance.entries.precision[rows.classes]
        )
        for k in () if self._is_linear else self._predictors:
            weighted = self._table.scaled([weight(k, m) for m in self._predictors])
            sums += self._products.sums(self._table.designs[k], weighted, self._diagonal, np.full(q.size, 0.5))
        hessian = self._products.from_raw(sums[0], self._design.columns.at(x))
        return self._approximation(x, value, self._table.gradient(list(scores)), hessian, convex)

    def scores(self, x: Floats, theta: Floats) -> Floats:
        return self._value_and_scores(self._standardised(x, 1), self._covariance(theta))[1]

    def linearised(self, x: Floats, theta: Floats) -> tuple[Floats, sparse.csr_array, Floats, ResidualCovariance]:
        """Return z (n,), its Jacobian in the mean's raw coefficients, each row's other terms (n,) of ℓ, and R."""
        z, log_sigma = self._standardised(x, 1)
        level = self._problem.response.family.log_constant(self._table.observations) - log_sigma.value
        return (
            z.value,
            self._table.scaled([0.0 if k else z[k] for k in self._predictors]),
            level,
            self._covariance(theta),
        )

    def pointwise(self, xs: Floats, thetas: Floats) -> Floats:
        def at(x: Floats, theta: Floats) -> Floats:
            z, _, level, covariance = self.linearised(x, theta)
            sds = covariance.conditional_sds
            return np.asarray(level - np.log(sds) - 0.5 * np.square(sds * covariance.solve(z)))

        return np.array(list(map(at, xs.T, thetas.T)))

    def row_terms(
        self, x: Floats, theta: Floats, directions: Floats, covariance: Floats | None
    ) -> Callable[[Ints], RowTerms]:
        """The terms are those of the whitened rows, which are independent. The correlation is taken as known."""
        (z, log_sigma), whiten = self._standardised(x, 1), self._covariance(theta).whiten
        in_raw, whitened = self._design.columns.to_raw(directions[: x.size]), whiten(z.value)
        of_mean, of_z, of_sigma = (
            sparse.csr_array(each)
            for each in (
                whiten(self._table.scaled([0.0 if k else z[k] for k in self._predictors])),
                whiten(self._table.scaled([z[k] for k in self._predictors])),
                self._table.scaled([log_sigma[k] for k in self._predictors]),
            )
        )

        def of_rows(rows: Ints) -> RowTerms:
            in_sigma = of_sigma[rows] @ in_raw
            loadings = np.stack([of_mean[rows] @ in_raw, np.sqrt(2) * in_sigma], axis=1)[:, : len(self._predictors)]
            return RowTerms(-whitened[rows, None] * (of_z[rows] @ in_raw) - in_sigma, loadings, loadings)

        return of_rows

    def half_second_derivatives(self, x: Floats, theta: Floats, columns: Floats, directions: Floats) -> Floats:
        """Return the sum of UᵀP′RP′U over the `directions` (m, r), for P = R⁻¹ and U = J times `columns` (p, k)."""
        _, jacobian, _, covariance = self.linearised(x, theta)
        moved, total = jacobian @ self._design.columns.to_raw(columns), np.zeros((columns.shape[1],) * 2)
        for direction in directions[: len(self._problem.response.parameters)].T:
            change = covariance.precision_change(direction, moved)
            total += change.T @ covariance.multiply(change)
        return total

    def values_and_gradients(self, xs: Floats, theta: Floats) -> tuple[Floats, Floats, Floats]:
        def at(column: int) -> tuple[float, Floats, Any]:
            found = self._standardised(xs[:, column], 1)
            covariance = self._covariance(theta if theta.ndim == 1 else theta[:, column])
            value, scores, _ = self._value_and_scores(found, covariance)
            if theta.ndim == 1:
                return value, self._table.gradient(list(scores)), []
            in_theta = covariance.log_det_gradient - found.z.value @ covariance.precision_changes(found.z.value)
            return value, self._table.gradient(list(scores)), 0.5 * in_theta[self._varying]

        values, gradients, in_theta = map(np.array, zip(*map(at, range(xs.shape[1])), strict=True))
        return *self._values_in_x(xs, values, gradients), in_theta.T

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        (z, log_sigma), residuals, rows = self._standardised(at.x, 3), self._covariance(theta), self._rows
        columns, table = self._design.columns.at(at.x), self._table
        spread, jacobian = self._products.to_raw(covariance, columns), table.scaled([z[k] for k in self._predictors])
        q, changes, combined = residuals.solve(z.value), residuals.precision_changes(z.value), rows.combined(jacobian)
        forms = 2 * rows.shares * self._products.forms(combined, combined, rows.pairs, spread)
        traces = np.bincount(rows.classes, forms)
        expected, log_det_gradient = 0.5 * residuals.entries.precision_derivatives @ traces, 0 * at.x
        if not self._is_linear:
            within = {
                pair: self._products.forms(*(table.designs[k] for k in pair), self._diagonal, spread)  # type: ignore[call-arg]
                for pair in product(self._predictors, repeat=2)
            }

            def traced(jet: Jet, *further: int) -> Floats:
                return np.asarray(sum(jet[_sorted(*pair, *further)] * form for pair, form in within.items()))

            solved, through_q = residuals.solve(jacobian), residuals.solve(curvature := traced(z))
            across = [self._products.forms(design, solved, self._diagonal, spread) for design in table.designs]
            scores = [
                0.5 * (traced(log_sigma, m) + q * traced(z, m) + through_q * z[m])
                + sum(z[_sorted(k, m)] * across[k] for k in self._predictors)
                for m in self._predictors
            ]
            expected, log_det_gradient = expected + 0.5 * curvature @ changes, columns.from_raw(table.gradient(scores))
        information = changes.T @ residuals.multiply(changes)
        found = Sensitivity(
            log_det_gradient,
            columns.from_raw(jacobian.T @ changes).T,
            0.5 * (residuals.log_det_gradient - z.value @ changes),
            expected,
            0.5 * information.diagonal(),
            information=information,
            surprise=z.value @ q / (rows.size - traces @ residuals.entries.precision) if self._is_linear else 1.0,
        )
        return self._through_bounds(found, at, covariance)


def _sorted(*variables: int) -> tuple[int, ...]:
    return tuple(sorted(variables))
