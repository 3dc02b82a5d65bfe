import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space

from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.diagonal import DiagonalAnalysis
from nestla.numerics.linalg.solver import Constraints, Solver


def on_pattern(pattern, matrix):
    return np.concatenate([matrix[pattern.rows, pattern.cols], matrix[:, pattern.sparse_size :].ravel()])


def two_walks_and_an_intercept(rng):
    """Singular in two directions until each walk is made to sum to zero."""
    design = np.hstack([np.eye(levels)[rng.integers(levels, size=60)] for levels in (12, 9, 1)])
    matrix, sums = design.T @ design, np.zeros((2, 22))
    for row, (start, stop), precision in zip(sums, [(0, 12), (12, 21)], [1e-3, 1e5], strict=True):
        steps = np.diff(np.eye(stop - start), axis=0)
        matrix[start:stop, start:stop] += precision * steps.T @ steps
        row[start:stop] = 1
    return matrix, Constraints(sums, np.array([0, 12]))


@pytest.mark.parametrize("border", [0, 1, 10, 22])
def test_constraints_are_exact_wherever_the_border_lies(border, rng):
    matrix, constraints = two_walks_and_an_intercept(rng)
    pattern = ArrowPattern.holding(22 - border, border, *np.nonzero(matrix))
    factor = Solver(pattern, constraints).factorise(on_pattern(pattern, matrix))

    basis = null_space(constraints.matrix)
    covariance = basis @ np.linalg.inv(basis.T @ matrix @ basis) @ basis.T
    everything = ArrowPattern.holding(22 - border, border, *np.indices((22, 22)).reshape(2, -1))
    assert_allclose(factor.log_det, np.linalg.slogdet(basis.T @ matrix @ basis).logabsdet, rtol=1e-10)
    assert_allclose(factor.solve(np.eye(22)), covariance, atol=1e-10)
    for wanted in (pattern, everything):
        assert_allclose(factor.inverse(wanted), on_pattern(wanted, covariance), atol=1e-10)


@pytest.mark.parametrize("border", [0, 5, 22])
def test_products_match_dense_ones(border, rng):
    matrix, _ = two_walks_and_an_intercept(rng)
    pattern, x = ArrowPattern.holding(22 - border, border, *np.nonzero(matrix)), rng.normal(size=22)
    values = on_pattern(pattern, matrix)
    assert_allclose(pattern.multiply(values, x), matrix @ x)
    assert_allclose(pattern.trace(values, values), np.trace(matrix @ matrix))


@pytest.mark.parametrize("border", [0, 1, 19])
@pytest.mark.parametrize("seed", range(3))
def test_many_sparse_constraints_are_exact(border, seed):
    """A table whose rows and columns all sum to zero, some of it unobserved, beside its main effects."""
    rng, shape = np.random.default_rng(seed), (15, 18)
    rows, cols = (np.eye(count)[codes.ravel()] for count, codes in zip(shape, np.indices(shape), strict=True))
    design = np.hstack([np.eye(270), rows, cols, np.ones((270, 1))])[rng.random(270) < 0.7]
    steps = np.kron(*(np.diff(np.eye(count), axis=0) for count in shape))
    matrix = design.T @ design + block_diag(10.0 ** (3 * seed - 2) * steps.T @ steps, np.eye(34))
    sums = block_diag(np.vstack([cols.T, rows.T[1:]]), np.zeros((0, 15)), np.ones((1, 18)), np.zeros((0, 1)))
    constraints = Constraints.joined(304, [(0, Constraints(sums, np.r_[:18, 18:270:18, 290]))])
    pattern = ArrowPattern.holding(304 - border, border, *np.nonzero(matrix))
    solver = Solver(pattern, constraints)
    factor, basis = solver.factorise(on_pattern(pattern, matrix)), null_space(sums)
    assert solver.is_bordered

    covariance, root = basis @ np.linalg.inv(basis.T @ matrix @ basis) @ basis.T, factor.multiply_root(np.eye(304))
    assert_allclose(factor.log_det, np.linalg.slogdet(basis.T @ matrix @ basis).logabsdet, rtol=1e-9)
    assert_allclose(factor.solve(np.eye(304)), covariance, atol=1e-7)
    assert_allclose(root @ root.T, covariance, atol=1e-7)
    for wanted in (pattern, ArrowPattern.holding(304 - border, border, *np.indices((304, 304)).reshape(2, -1))):
        assert_allclose(factor.inverse(wanted), on_pattern(wanted, covariance), atol=1e-7)
    assert_allclose(solver.project(matrix[7]), basis @ (matrix[7] @ basis), atol=1e-8)
    assert_allclose(1 - solver.normals.shares(), np.square(basis).sum(axis=1))


def test_a_pin_does_not_hide_an_indefinite_matrix():
    matrix, pattern = (
        np.array([[1.0, 1.2, 0], [1.2, 1, 0], [0, 0, 1]]),
        ArrowPattern.holding(0, 3, *np.zeros((2, 0), int)),
    )
    with pytest.raises(NotPositiveDefinite):
        Solver(pattern, Constraints(np.array([[0.0, 0, 1]]), np.array([0]))).factorise(matrix.ravel())


@pytest.mark.parametrize("border", [0, 3])
def test_a_diagonal_sparse_part_matches_dense_algebra(border, rng):
    design = np.hstack([np.eye(9)[rng.integers(9, size=40)], rng.normal(size=(40, border))])
    matrix, size = design.T @ design + np.eye(9 + border), 9 + border
    pattern, covariance = ArrowPattern.holding(9, border, *np.nonzero(matrix)), np.linalg.inv(matrix)
    solver = Solver(pattern, Constraints.none(size), prior=np.diag_indices(size))
    assert isinstance(solver.analysis, DiagonalAnalysis)
    factor = solver.factorise(on_pattern(pattern, matrix))
    assert_allclose(factor.log_det, np.linalg.slogdet(matrix).logabsdet)
    assert_allclose(factor.solve(np.eye(size)), covariance, atol=1e-14)
    assert_allclose(factor.multiply_root(factor.whiten(np.eye(size))), covariance, atol=1e-14)
    for wanted in (pattern, ArrowPattern.holding(9, border, *np.indices(matrix.shape).reshape(2, -1))):
        assert_allclose(factor.inverse(wanted), on_pattern(wanted, covariance), atol=1e-14)
    with pytest.raises(NotPositiveDefinite):
        solver.factorise(-on_pattern(pattern, matrix))
