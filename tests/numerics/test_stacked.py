"""Stacks of factors against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Constraints, Solver
from nestla.numerics.linalg.stacked import StackAnalysis, StackedCholesky, StackedFactorisation


def on_pattern(matrices, border):
    """Return the pattern of dense matrices (k, p, p), its analysis, and the matrices as that stores them."""
    rows, cols = np.nonzero(np.tril(matrices.any(axis=0)))
    pattern = ArrowPattern.holding(matrices.shape[1] - border, border, rows, cols)
    values = np.zeros((len(matrices), pattern.length))
    values[:, pattern.locate(rows, cols)] = matrices[:, rows, cols]
    analysis = StackAnalysis(pattern, values.any(axis=0), rows[:0])
    return pattern, analysis, analysis.stored(values)


def laplacians(rng, count, size):
    """Return the singular precisions of a ring with random chords, at different weights."""
    links = np.roll(np.eye(size), 1, axis=1) + (rng.random((size, size)) < 0.05)
    weights = (weights := links * rng.uniform(0.5, 2, (count, size, size))) + weights.mT
    return weights.sum(axis=2)[..., None] * np.eye(size) - weights


@pytest.mark.parametrize(("count", "size", "border"), [(1, 1, 1), (3, 6, 6), (8, 30, 0), (19, 40, 3), (11, 150, 5)])
def test_each_factor_matches_dense_algebra(rng, count, size, border):
    matrices, right = laplacians(rng, count, size) + 0.3 * np.eye(size), rng.normal(size=(count, 2, size))
    _, analysis, values = on_pattern(matrices, border)
    factor, inverses = StackedCholesky(analysis, values), np.linalg.inv(matrices)
    rows, cols = matrices[0].nonzero()
    assert (analysis.columns.edge < size) == (size > 100)
    assert_allclose(factor.log_det, np.linalg.slogdet(matrices)[1])
    assert_allclose(factor.solve(right), right @ inverses)
    assert_allclose(factor.inverse()[:, analysis.locate(rows, cols)], inverses[:, rows, cols])
    roots = factor.whiten(np.eye(size))
    assert_allclose(roots @ roots.mT, inverses)
    assert_allclose(factor.multiply_root(right), right @ roots.mT)


def test_a_corner_with_no_factor_spoils_no_other():
    matrices = np.eye(60) + np.array([0.5, -0.5, 1])[:, None, None]
    log_det = StackedCholesky(*on_pattern(matrices, 60)[1:]).log_det
    assert_allclose(log_det, np.log([31, np.nan, 61]))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_constraints_are_exact_and_a_matrix_with_no_factor_spoils_no_other(rng, count):
    size = 20
    matrices, z = laplacians(rng, 10, size) + (count == 0) * np.eye(size), rng.normal(size=(10, size))
    matrices[4, 7, 7] = -1
    # This one is only just indefinite under the constraints.
    matrices[6] -= 1.05 * np.linalg.eigvalsh(matrices[6])[count] * np.eye(size)
    constraints = Constraints(np.vstack([np.ones(size), rng.normal(size=size)])[:count], np.arange(min(count, 1)))
    pattern, analysis, values = on_pattern(matrices, 2)
    factors = StackedFactorisation(Solver(pattern, constraints), analysis, values)
    basis = linalg.null_space(constraints.matrix) if count else np.eye(size)
    assert np.flatnonzero(np.isnan(factors.log_det)).tolist() == [4, 6]
    for k, root in enumerate(factors):
        if k not in (4, 6):
            reduced, matrix = basis.T @ matrices[k] @ basis, np.transpose(list(map(root.multiply, np.eye(size))))
            assert factors.log_det[k] == pytest.approx(np.linalg.slogdet(reduced)[1])
            assert_allclose(matrix @ matrix.T, basis @ np.linalg.solve(reduced, basis.T), atol=1e-10)
            assert_allclose([root.whiten(z[k]), factors.whiten(z)[k]], [z[k] @ matrix] * 2, atol=1e-10)
            assert_allclose(factors.multiply_root(z)[k], matrix @ z[k], atol=1e-10)
            assert_allclose(root.idle @ matrix.T, np.zeros((count, size)), atol=1e-10)
            assert_allclose(root.idle @ root.idle.T, np.eye(count), atol=1e-10)
