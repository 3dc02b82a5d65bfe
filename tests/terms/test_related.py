"""`related()` and `nestla.pedigree`, against the tabular method and a dense construction."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx
from scipy import linalg, sparse, stats
from scipy.optimize import minimize_scalar
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app
from nestla.errors import DataContractError, FormulaError, ModelValidationError


def tabular(parents):
    """The relationship matrix of animals whose parents come before them, with -1 for an unknown one."""
    a = np.zeros((len(parents) + 1,) * 2)
    for i, (sire, dam) in enumerate(parents):
        a[i, :i] = a[:i, i] = (a[sire, :i] + a[dam, :i]) / 2
        a[i, i] = 1 + a[sire, dam] / 2
    return a[:-1, :-1]


def herd():
    """Seven generations of 40 with two sires in each. The founders have no records."""
    rng = np.random.default_rng(109)
    ids, parents = [f"a{k}" for k in rng.permutation(280)], [(-1, -1)] * 40
    parents += [(first + rng.integers(2), first + rng.integers(2, 40)) for first in np.arange(240) // 40 * 40]
    a, x = tabular(parents), rng.normal(size=280)
    effects = np.linalg.cholesky(a + 1e-8 * np.eye(280)) @ rng.normal(size=280)
    data = pd.DataFrame({"animal": ids, "x": x, "y": 5 + 0.5 * x + 1.2 * effects + rng.normal(size=280)})
    table = pd.DataFrame(np.array([*ids, None])[parents], columns=["sire", "dam"]).assign(id=ids)
    return data[40:], table, pd.DataFrame(a, ids, ids)


DATA, PEDIGREE, A = herd()
INVERSE = np.linalg.inv(A)


@pytest.mark.parametrize(
    ("option", "matrix"),
    [
        ("covariance", lambda: A),
        ("covariance", lambda: A.iloc[:, ::-1]),
        ("precision", lambda: nestla.pedigree(PEDIGREE)),
        ("precision", lambda: nestla.pedigree(PEDIGREE[:39:-1])),
        ("precision", lambda: (sparse.csr_array(INVERSE * (abs(INVERSE) > 1e-9)), A.index)),
    ],
)
def test_a_fit_is_that_of_dense_reml(option, matrix):
    # NumPy 2.4.6: REML with the dense tabular matrix
    model = nestla.fit(DATA, f"y ~ x + related(animal, {option}=A)", matrices={"A": matrix()})
    found = [(row["estimate"], row["std_error"]) for row in model.summary().fixed_effects]
    assert_allclose(found, [(5.15165, 0.405567), (0.655534, 0.0820944)], rtol=1e-3)
    assert model.hyperparameters == approx({"sigma": 1.04067, "sd(related(animal))": 0.986613}, rel=3e-3)


def test_animals_without_records_get_their_breeding_values_and_are_saved(tmp_path):
    model = nestla.fit(DATA, "y ~ x + related(animal, precision=A)", matrices={"A": nestla.pedigree(PEDIGREE)})
    sigma, sd = model.hyperparameters.values()
    level = model.predict(DATA, exclude="related(animal)")["mean"]
    among = A.loc[DATA.animal, DATA.animal] + (sigma / sd) ** 2 * np.eye(len(DATA))
    values = A[DATA.animal] @ np.linalg.solve(among, DATA.y - level)
    assert_allclose(model.random_effects("related(animal)").Intercept[A.index], values, atol=1e-7)
    loaded, founders = nestla.load(model.save(tmp_path / "model.npz")), pd.DataFrame({"animal": A.index[:3], "x": 0})
    assert_allclose(loaded.predict(founders, interval=0.9), model.predict(founders, interval=0.9))
    declared = nestla.Related("genes", "animal", sd**-2, covariance=A)
    result = nestla.LGM("y", nestla.Gaussian(sigma), nestla.Fixed("x") + declared).fit(DATA)
    assert result.log_marginal_likelihood == approx(model.log_marginal_likelihood)


@pytest.mark.parametrize("pens", ["", " + (1|pen)"])
def test_the_limits_of_a_heritability_are_those_of_the_dense_profile(pens):
    data = DATA[:80].assign(pen=np.arange(80) % 8, y=lambda rows: rows.y + np.sin(rows.pen))
    model = nestla.fit(data, "y ~ x + related(animal, covariance=A)" + pens, matrices={"A": A})
    genes = A.loc[data.animal, data.animal].to_numpy() / np.diag(A).mean()
    contrasts, same_pen = linalg.null_space([data.x**0, data.x]), np.equal.outer(*[data.pen.to_numpy()] * 2)

    def deviance(share, of_pens):
        whole = share * genes + (1 - share) * (of_pens * same_pen + (1 - of_pens) * np.eye(80))
        covariance, z = contrasts.T @ whole @ contrasts, data.y @ contrasts
        return z.size * np.log(z @ np.linalg.solve(covariance, z)) + np.linalg.slogdet(covariance)[1]

    best, *at_limits = (
        minimize_scalar(partial(deviance, share), bounds=(0, 0.99 * bool(pens))).fun
        for share in model.confint(0.6, icc=True).loc["related(animal)"]
    )
    assert_allclose(np.subtract(at_limits, best), stats.chi2.ppf(0.6, 1), atol=0.01)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_pedigree_inverts_the_tabular_matrix(seed):
    """The rows are shuffled, ids are numbers, and there are single parents, selfing and overlapping generations."""
    rng = np.random.default_rng(seed)
    parents = np.array([rng.integers(max(i - 6, -1), i, 2) for i in range(rng.integers(1, 30))])
    parents[rng.random(parents.shape) < 0.15] = -1
    ids = 1 + rng.permutation(len(parents))
    table = pd.DataFrame(np.append(ids, np.nan)[parents], columns=["sire", "dam"]).assign(id=ids)
    found, a = nestla.pedigree(table.sample(frac=1, random_state=seed)), tabular(parents)
    assert_allclose(found.to_frame().loc[ids, ids] @ a, np.eye(len(a)), atol=1e-8)
    assert_allclose(found.inbreeding[ids], a.diagonal() - 1, atol=1e-12)
    assert found.log_det == approx(-np.linalg.slogdet(a)[1], abs=1e-8)


@pytest.mark.parametrize("table", [PEDIGREE, A.reset_index()], ids=["pedigree", "matrix"])
def test_the_command_line_reads_a_matrix_or_a_pedigree(table, tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    table.to_csv(tmp_path / "a.csv", index=False)
    formula = f"y ~ x + related(animal, {'precision' if table is PEDIGREE else 'covariance'}=A)"
    options = ["--formula", formula, "--matrix", f"A={tmp_path / 'a.csv'}", "--output", str(tmp_path / "run")]
    result = CliRunner().invoke(app, ["fit", str(tmp_path / "data.csv"), *options])
    assert result.exit_code == 0, result.output
    assert "0.9866" in result.output


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "c", None), ("b", "a", None), ("c", "b", "d")], "loop: 'a' is its own ancestor, through 'b', 'c'"),
        ([("a", None, "a")], "loop: 'a' is its own ancestor, as its own parent"),
        ([("a", None, None), ("a", "b", None)], r"each animal in one row only, but 'id' has 1 other value \(first: a"),
        ([(1, 0, 0), (2, 1, 0)], "'sire' holds '0'"),
        ([("a", None, None), (None, "a", None)], "'id' is missing in row 1"),
    ],
)
def test_a_bad_pedigree_is_refused(rows, message):
    with pytest.raises(DataContractError, match=message):
        nestla.pedigree(pd.DataFrame(rows, columns=["id", "sire", "dam"]))


CENTRED = A - A.mean() - A.mean().to_numpy()[:, None] + A.to_numpy().mean()


@pytest.mark.parametrize(
    ("option", "matrix", "error", "message"),
    [
        (
            "covariance=A",
            A - 0.9 * np.eye(280),
            ModelValidationError,
            r"'A' of related\(animal\) is not positive definite",
        ),
        ("covariance=A", CENTRED, ModelValidationError, "not positive definite"),
        ("precision=A", CENTRED, ModelValidationError, "not positive definite"),
        ("covariance=A", A + np.tri(280), ModelValidationError, "must be symmetric"),
        ("covariance=A", A.where(A < 1.2), ModelValidationError, "missing or infinite value"),
        ("covariance=A", A.to_numpy(), ModelValidationError, "needs labels"),
        ("covariance=A", A.rename(columns={"a7": "b7"}), ModelValidationError, "no column is 'a7'"),
        ("covariance=A", A.rename(index={"a7": "a8"}), ModelValidationError, "repeated: 'a8'"),
        ("covariance=A", A.iloc[:-1, :-1], DataContractError, f"'animal' has values .*'{A.index[-1]}'"),
        ("covariance=B", A, FormulaError, "no matrix named 'B'"),
        ("covariance=A, precision=A", A, FormulaError, "either covariance= or precision="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_matrix_is_refused(option, matrix, error, message):
    with pytest.raises(error, match=message):
        nestla.fit(DATA, f"y ~ x + related(animal, {option})", matrices={"A": matrix})


def test_a_pedigree_is_no_covariance():
    with pytest.raises(ModelValidationError, match="is a precision"):
        nestla.fit(DATA, "y ~ related(animal, covariance=A)", matrices={"A": nestla.pedigree(PEDIGREE)})
