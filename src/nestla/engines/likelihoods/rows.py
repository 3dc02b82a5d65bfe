"""The likelihood of independent rows in any family."""

from collections.abc import Callable
from functools import reduce
from operator import add, mul

import numpy as np

from nestla.engines.likelihoods.base import QuadraticApproximation, RowTerms, Sensitivity, counted
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.model.problem import Chunk, total
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.calculus.quadrature import normal_nodes, normalised
from nestla.numerics.design.design import Design

# The Gauss-Hermite nodes that average a row's density over its predictors. Each costs a pass.
_AVERAGING_NODES = 5
# A node loses weight once the row's log density there is this far below any that a normal posterior could hide. Near
# the end of a support its derivatives would swamp the rest. Less would also tilt the average of an ordinary outlier.
_RULED_OUT = 3.0


class RowLikelihood(PassLikelihood):
    """The likelihood of any family. Each call is one pass over the rows."""

    def averaged(self, x: Floats, theta: Floats, covariance: Floats) -> QuadraticApproximation:
        return self._pass(x, theta, False, self._design.at(x).spread(covariance))

    def _pass(self, x: Floats, theta: Floats, convex: bool, spread: Floats | None = None) -> QuadraticApproximation:
        problem, design = self._problem, self._design.at(x)
        raw = self._design.columns.to_raw(x)

        def sums(chunk: Chunk) -> tuple[float, Floats, Floats]:
            response, rows, eta = problem.response, chunk.observations, problem.predictors(chunk, raw)
            is_straightened = convex and response.is_indexed
            if spread is not None:
                sds = _sds(design, chunk, spread)
                density = _averaged(lambda z: response.log_density(rows, eta + z * sds, theta, 2))
            elif is_straightened:
                density = response.straightened_density(rows, eta, theta)
            else:
                density = response.log_density(rows, eta, theta, 2)
            scores = counted(chunk, [density[k] for k in range(design.predictors)])
            weights = counted(chunk, [density[pair] for pair in design.predictor_pairs], -1.0)
            if is_straightened:
                weights *= np.sign(weights[0])
            elif convex:
                weights = _convex(weights, scores, design.predictor_pairs, chunk)
            gradient = design.multiply_transposed(chunk.rows, scores)
            return total(chunk, density.value), gradient, design.cross_products(chunk.rows, weights)

        value, gradient, products = problem.sum(sums)
        return self._approximation(x, value, gradient, design.assemble(products), convex)

    def scores(self, x: Floats, theta: Floats) -> Floats:
        problem, raw = self._problem, self._design.columns.to_raw(x)

        def of_chunk(chunk: Chunk) -> Floats:
            density = problem.response.log_density(chunk.observations, problem.predictors(chunk, raw), theta, 1)
            return counted(chunk, [density[k] for k in range(self._design.predictors)])

        return np.hstack(problem.each(of_chunk))

    def row_terms(
        self, x: Floats, theta: Floats, directions: Floats, covariance: Floats | None
    ) -> Callable[[Ints], RowTerms]:
        problem, design, raw = self._problem, self._design.at(x), self._design.columns.to_raw(x)
        varying = [j for j in self._varying if directions[x.size + j].any()]
        variables = [*range(design.predictors), *(~j for j in varying)]
        spread = None if covariance is None else design.spread(covariance)

        def of_chunk(chunk: Chunk) -> Floats:
            def at(eta: Floats) -> Jet:
                return problem.response.log_density(chunk.observations, eta, theta, 2, varying)

            eta, sds = problem.predictors(chunk, raw), None if spread is None else _sds(design, chunk, spread)
            density = at(eta) if sds is None else _averaged(lambda z: at(eta + z * sds))
            pairs = (density[min(k, m), max(k, m)] for k in variables for m in variables)
            return counted(chunk, [*(density[k] for k in variables), *pairs])

        derivatives = np.hstack(problem.each(of_chunk)).T.reshape(-1, 1 + len(variables), len(variables))
        designs = [problem.raw_design(k) for k in range(design.predictors)]
        in_raw = np.ascontiguousarray(design.columns.to_raw(directions[: x.size]))

        def of_rows(rows: Ints) -> RowTerms:
            loadings = np.empty((rows.size, len(variables), directions.shape[1]))
            loadings[:, design.predictors :] = directions[x.size :][varying]
            for k, matrix in enumerate(designs):
                loadings[:, k] = matrix[rows] @ in_raw
            products = np.einsum("nij,njk->nik", derivatives[rows], loadings)
            return RowTerms(products[:, 0], loadings, -products[:, 1:])

        return of_rows

    def values_and_gradients(self, xs: Floats, theta: Floats) -> tuple[Floats, Floats, Floats]:
        problem, design = self._problem, self._design
        raws = np.ascontiguousarray(design.columns.to_raw(xs).T)
        theta, varying = (theta[..., None], self._varying) if theta.ndim > 1 else (theta, [])

        def sums(chunk: Chunk) -> tuple[Floats, Floats, Floats]:
            eta, count = design.multiply(chunk.rows, raws, chunk.offset), chunk.observations.frequency
            density = problem.response.log_density(chunk.observations, eta.swapaxes(0, 1), theta, 1, varying)
            values, *in_theta = (
                terms @ count if isinstance(count, np.ndarray) else terms.sum(axis=1) * count
                for terms in (density.value, *(density[~j] for j in varying))
            )
            scores = np.empty_like(eta)
            for k in range(design.predictors):
                np.multiply(density[k], count, out=scores[:, k])
            return values, design.multiply_transposed(chunk.rows, scores), np.array(in_theta)

        values, gradients, in_theta = problem.sum(sums)
        return *self._values_in_x(xs, values, gradients), in_theta

    def pointwise(self, xs: Floats, thetas: Floats) -> Floats | None:
        response, raws = self._problem.response, np.ascontiguousarray(self._design.columns.to_raw(xs).T)

        def of_chunk(chunk: Chunk) -> Floats:
            rows, eta = chunk.observations, self._design.multiply(chunk.rows, raws, chunk.offset).swapaxes(0, 1)
            density = response.log_density(rows, eta, thetas[..., None], 1).value
            return np.asarray((density + response.family.log_constant(rows)) * rows.frequency)

        return np.hstack(self._problem.each(of_chunk))

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        problem, design = self._problem, self._design.at(at.x)
        raw, spread = self._design.columns.to_raw(at.x), design.spread(covariance)
        predictors, count = range(design.predictors), len(problem.response.parameters)

        def sums(chunk: Chunk) -> tuple[Floats, Floats, Floats]:
            eta = problem.predictors(chunk, raw)
            forms = dict(zip(design.predictor_pairs, design.quadratic_forms(chunk.rows, spread), strict=True))
            # Each row's part in the derivative of -log|H| with respect to a variable
            density, through_weights = problem.response.traced(chunk.observations, eta, theta, self._varying, forms)
            vectors, numbers = np.zeros((1 + count, raw.size)), np.zeros((3, count))
            shares = np.zeros((count, len(chunk.rows)))
            vectors[0] = design.multiply_transposed(
                chunk.rows, counted(chunk, [through_weights(k) for k in predictors], -0.5)
            )
            for j in self._varying:
                own = ~j
                vectors[1 + j] = design.multiply_transposed(
                    chunk.rows, counted(chunk, [density[own, k] for k in predictors], -1.0)
                )
                observed, expected = density[own], -0.5 * through_weights(own)
                shares[j] = observed - expected
                numbers[:, j] = [total(chunk, values) for values in (observed, expected, -density[own, own])]
            return vectors, numbers, (shares * chunk.observations.frequency) @ shares.T

        vectors, numbers, products = problem.sum(sums)
        vectors = design.columns.from_raw(vectors.T).T
        found = Sensitivity(vectors[0], vectors[1:], numbers[0], numbers[1], numbers[2], products)
        return self._through_bounds(found, at, covariance)


def _sds(design: Design, chunk: Chunk, spread: Floats) -> Floats:
    """Return the standard deviation (K, n) of each row's predictors."""
    forms = zip(design.predictor_pairs, design.quadratic_forms(chunk.rows, spread), strict=True)
    return np.sqrt([form.clip(0) for (k, m), form in forms if k == m])


def _averaged(density_at: Callable[[float], Jet]) -> Jet:
    """Return the value at z = 0, with the derivatives averaged over a standard normal z that the row itself allows."""
    nodes, log_weights = (each[:, None] for each in normal_nodes(_AVERAGING_NODES))
    densities = [density_at(z) for z in nodes]
    values, middle = np.array([density.value for density in densities]), _AVERAGING_NODES // 2
    weights, _ = normalised(log_weights + np.minimum(values - values[middle] + nodes**2 / 2 + _RULED_OUT, 0))
    return Jet(values[middle], reduce(add, map(mul, densities, weights)).partials, 2)


def _convex(weights: Floats, scores: Floats, pairs: list[tuple[int, int]], chunk: Chunk) -> Floats:
    """Return roughly the expected weights (pairs, n): predictors are uncoupled, and a further one's are all equal."""
    counts = np.broadcast_to(chunk.observations.frequency, len(chunk.rows))
    convex = np.zeros_like(weights)
    for row, (k, m) in enumerate(pairs):
        if k == m == 0:
            convex[row] = np.abs(weights[row])
        elif k == m:  # where the weights have both signs their sizes overstate it, and the scores' squares do not
            unsigned = min(np.abs(weights[row]).sum(), (np.square(scores[k]) / counts).sum())
            convex[row] = counts * (max(abs(weights[row].sum()), unsigned) / counts.sum())
    return convex
