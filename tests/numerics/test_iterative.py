import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import nestla
from nestla.numerics.linalg import choice, krylov, solver
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis
from nestla.numerics.linalg.iterative import IterativeAnalysis
from nestla.numerics.linalg.solver import Constraints, Solver

NO_PRIOR = (np.zeros(0, dtype=int),) * 2


@pytest.fixture
def iterate(monkeypatch):
    """Return a function after whose call every model has the iterative solver."""
    return lambda: monkeypatch.setattr(solver, "cheapest_analysis", lambda *given: IterativeAnalysis(*given[:3]))


def dummies(*codes):
    return sparse.hstack([sparse.csr_array((np.ones(each.size), (np.arange(each.size), each))) for each in codes])


def crossed(rng, n=4_000, sizes=(300, 120)):
    a, b = (rng.integers(size, size=n) for size in sizes)
    x, u = rng.normal(size=n), rng.normal(size=sizes[1])[b]
    eta = 0.5 * x + 0.2 * u + rng.normal(0, 0.7, sizes[0])[a] + rng.normal(0, 0.5, sizes[1])[b]
    return pd.DataFrame({"a": a, "b": b, "x": x, "u": u, "y": eta + rng.normal(size=n), "k": rng.poisson(np.exp(eta))})


def test_krylov_functions_are_those_of_the_eigenvalues(rng):
    vectors, values = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.uniform(0.1, 3, 40)
    matrix = vectors * values @ vectors.T
    right = np.column_stack([rng.normal(size=40), np.zeros(40), vectors[:, 0]])
    lanczos = krylov.Lanczos(matrix.__matmul__, right)
    assert_allclose(krylov.solve(matrix.__matmul__, right), np.linalg.solve(matrix, right), atol=1e-7)
    assert_allclose(lanczos.apply(np.log), vectors * np.log(values) @ vectors.T @ right, atol=1e-7)
    assert_allclose(lanczos.form(np.log), np.log(values) @ np.square(vectors.T @ right), atol=1e-9)
    with pytest.raises(NotPositiveDefinite):
        krylov.solve((matrix - np.eye(40)).__matmul__, right)


@pytest.mark.parametrize("sizes", [(300, 120), (100, 300, 40)])
def test_the_iterative_factor_is_near_the_dense_one(sizes, iterate, rng):
    design = np.hstack([dummies(*(rng.integers(size, size=3_000) for size in sizes)).toarray(), rng.random((3_000, 2))])
    edge = sum(sizes)
    matrix = design.T @ design + np.diag(rng.uniform(0.1, 1, edge + 2))
    pattern, everything = (ArrowPattern.holding(edge, 2, *np.nonzero(each)) for each in (matrix, np.ones_like(matrix)))
    iterate()
    values = np.append(matrix[pattern.rows, pattern.cols], matrix[:, edge:])
    factor = Solver(pattern, Constraints.none(edge + 2), prior=NO_PRIOR).factorise(values)
    covariance, root = np.linalg.inv(matrix), factor.multiply_root(np.eye(edge + 2))
    assert abs(factor.log_det - np.linalg.slogdet(matrix).logabsdet) < 0.3
    assert_allclose(factor.solve(np.eye(edge + 2)[:, -5:]), covariance[:, -5:], atol=1e-8)
    assert_allclose(root @ root.T, covariance, atol=1e-7)
    assert_allclose(factor.whiten(np.eye(edge + 2)[:, :3]), root.T[:, :3], atol=1e-7)
    sds, rows, cols = np.sqrt(covariance.diagonal()), everything.rows, everything.cols
    errors = everything.split(factor.inverse(everything))[0] - covariance[rows, cols]
    assert np.abs(errors / sds[rows] / sds[cols]).max() < 0.04


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + u + (1|a) + (x|b)", "gaussian"),
        ("k ~ x + u + (1|a) + (1|b)", "poisson"),
        ("y ~ x + absorb(a) + absorb(b)", "gaussian"),
    ],
)
def test_an_iterative_fit_is_the_exact_one(formula, family, iterate, rng, tmp_path):
    rows = crossed(rng)
    new = rows.assign(b=rows["b"].to_numpy()[::-1])[:300]
    exact = nestla.fit(rows, formula, family=family)
    iterate()
    nestla.fit(rows, formula, family=family).save(tmp_path / "model.npz")
    model = nestla.load(tmp_path / "model.npz")
    for ask in (
        lambda m: m.coefficients()[["estimate", "std_error"]],
        lambda m: m.predict(new, interval=0.9)[["eta", "effective_se"]],
    ):
        (expected, errors), (found, own) = (ask(each).to_numpy().T for each in (exact, model))
        assert np.abs((found - expected) / errors).max() < 0.05
        assert_allclose(own, errors, rtol=0.02)
    assert abs(model.log_marginal_likelihood - exact.log_marginal_likelihood) < 0.2
    assert_allclose(model.anova().statistic, exact.anova().statistic, rtol=0.04, atol=0.05)
    draws = model.sample(rows, method="laplace", samples=500)["x"]
    assert draws.std() == pytest.approx(exact.coefficients().std_error["x"], rel=0.1)
    assert abs(nestla.compare(exact, nestla.fit(rows, formula, family=family)).elpd_diff.min()) < 2


def test_the_iterative_solver_is_chosen_only_where_every_order_fills_in(monkeypatch, rng):
    monkeypatch.setattr(choice, "_WIDEST_EXACT", 100)

    def chosen(a, b, prior=NO_PRIOR):
        design = dummies(a, b)
        pattern = ArrowPattern.holding(size := design.shape[1], 0, *(design.T @ design + sparse.eye(size)).nonzero())
        return type(choice.cheapest_analysis(size, pattern.rows, pattern.cols, "", prior))

    a, b = rng.integers(1_500, size=20_000), rng.integers(800, size=20_000)
    assert chosen(a, b) is IterativeAnalysis
    assert chosen(a, a // 3) is SparseAnalysis
    assert chosen(a, (a // 2 + b % 60) % 750) is SparseAnalysis  # a ring, which nested dissection cuts
    assert chosen(a, b, (np.arange(1, 1_500), np.arange(1_499))) is SparseAnalysis


@pytest.mark.parametrize("is_iterative", [False, True])
def test_redundant_absorbed_levels_leave_the_least_squares_fit(is_iterative, iterate, rng):
    """The design falls into three parts, `c` is coarser than `a` in one of them, and `u` is constant within `b`."""
    rows = crossed(rng, 3_000, (130, 110))
    part = rng.integers(3, size=3_000)
    rows = rows.assign(a=rows["a"] + 130 * part, b=rows["b"] + 110 * part)
    rows["c"] = np.where(part == 0, 400 + rows["a"] // 2, rng.integers(300, size=3_000))
    if is_iterative:
        iterate()
    model = nestla.fit(rows, "y ~ x + u + absorb(a) + absorb(b) + absorb(c)")
    design = np.column_stack([rows["x"], dummies(*rows[["a", "b", "c"]].to_numpy().T).toarray()])
    values, vectors = np.linalg.eigh(design.T @ design)
    inverse = vectors[:, values > 1e-8] / values[values > 1e-8] @ vectors[:, values > 1e-8].T
    estimates, df = inverse @ (rows["y"] @ design), 3_000 - np.sum(values > 1e-8)
    error = np.sqrt(np.square(rows["y"] - design @ estimates).sum() / df * inverse[0, 0])
    assert_allclose(
        model.coefficients().loc["x"][["estimate", "std_error", "df"]], [estimates[0], error, df], rtol=1e-3
    )
    assert model.coefficients().loc["u"].isna().all()
    assert_allclose(model.predict(rows)["mean"], design @ estimates, atol=1e-3)


@pytest.mark.parametrize("is_iterative", [False, True])
def test_absorbed_levels_with_no_events_leave_the_slopes(is_iterative, iterate, rng):
    rows = crossed(rng)
    rows.loc[rows["a"].isin([0, 7]), "k"] = 0
    formula = "k ~ x + absorb(a) + absorb(b)"
    kept = rows[rows.groupby("a")["k"].transform("sum") > 0]
    expected = nestla.fit(kept, formula, family="poisson").coefficients()
    if is_iterative:
        iterate()
    with pytest.warns(UserWarning, match=r"some levels of absorb\(a\)"):
        model = nestla.fit(rows, formula, family="poisson")
    assert_allclose(model.coefficients().loc["x"][:2], expected.loc["x"][:2], rtol=1e-4)
