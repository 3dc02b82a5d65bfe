"""`compare(by=)` against real refits without each group."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import nestla
from nestla import DataContractError, NestlaWarning, compare


def trial(groups, size, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(groups * size) // size
    x, arm = rng.normal(size=g.size), g % 2
    eta = 1.5 * arm + 0.4 * x + rng.normal(0, 0.7, groups)[g] - 0.5
    responses = {"y": eta + rng.normal(0, 0.5, g.size), "k": rng.poisson(np.exp(eta)), "b": rng.binomial(1, expit(eta))}
    return pd.DataFrame({"g": g, "x": x, "arm": arm, "item": rng.permutation(g.size) % 150, **responses})


def refitted(table, formula, density, **options):
    """Return each group's sum of log predictive densities, from a fit to the others."""
    sums, z = [], np.linspace(-7, 7, 401)[:, None]
    for _, rows in table.groupby("g"):
        model = nestla.fit(table.drop(index=rows.index), formula, **options)
        with pytest.warns(NestlaWarning, match="new|never"):
            found = model.predict(rows, interval=0.9)
        eta = found.eta.values + z * found.effective_se.values
        sums.append(np.log(np.average(density(rows, eta, model), 0, stats.norm.pdf(z[:, 0]))).sum())
    return np.array(sums)


@pytest.mark.parametrize(("groups", "size"), [(70, 3), (3, 100)])
def test_known_variances_give_the_exact_conditional_densities(groups, size):
    table, priors = trial(groups, size), {"sigma": 0.5, "sd(1|g)": 0.7, "sd(1|item)": 0.3}
    shared = [np.equal.outer(table[name].values, table[name].values) for name in ("g", "item")]
    v, sums = 0.25 * np.eye(len(table)) + 0.49 * shared[0] + 0.09 * shared[1], {}
    for name, x in {"1": np.ones((len(table), 1)), "x": table.assign(one=1)[["one", "x"]].values}.items():
        whole, sums[name] = v + 1e6 * x @ x.T, np.zeros(groups)
        for g in range(groups):
            own, rest = table.g.values == g, table.g.values != g
            regression = np.linalg.solve(whole[np.ix_(rest, rest)], whole[np.ix_(rest, own)]).T
            sd = np.sqrt(np.diag(whole[np.ix_(own, own)] - regression @ whole[np.ix_(rest, own)]))
            sums[name][g] = stats.norm.logpdf(table.y[own], regression @ table.y[rest], sd).sum()
    found = compare({x: nestla.fit(table, f"y ~ {x} + (1|g) + (1|item)", priors=priors) for x in sums}, by="g").loc["1"]
    shortfall = sums["1"] - max(sums.values(), key=np.sum)
    expected = [
        sums["1"].sum(),
        sums["1"].std(ddof=1) * groups**0.5,
        shortfall.sum(),
        shortfall.std(ddof=1) * groups**0.5,
    ]
    assert_allclose(found.iloc[:4], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("response", "family", "density"),
    [
        ("y", "gaussian", lambda rows, eta, model: stats.norm.pdf(rows.y, eta, model.hyperparameters["sigma"])),
        ("k", "poisson", lambda rows, eta, model: stats.poisson.pmf(rows.k, np.exp(eta))),
        ("b", "binomial", lambda rows, eta, model: stats.bernoulli.pmf(rows.b, expit(eta))),
    ],
)
def test_estimated_variances_follow_the_refits(response, family, density):
    table = trial(20, 8)
    small, large = (f"{response} ~ {terms} + (1|g)" for terms in ("x", "x + arm"))
    found = compare(*(nestla.fit(table, formula, family=family) for formula in (small, large)), by="g")
    assert list(found.index) == [large, small]
    assert found.aic.notna().all()
    sums = refitted(table, small, density, family=family)
    assert abs(found.elpd_loo[small] - sums.sum()) < 0.1 * found.diff_se[small]


def test_other_kinds_of_fit_score_alike_and_any_column_gives_groups(tmp_path):
    table = trial(20, 8).assign(pair=lambda t: t.g // 2)
    plain = nestla.fit(table, "y ~ x + arm + (1|g)")
    models = {
        "plain": plain,
        "loaded": nestla.load(plain.save(tmp_path / "model")),
        "integrated": nestla.fit(table, "y ~ s(x) + arm + (1|g)", hyperparameters="integrate"),
        "noise": nestla.fit(table, "y ~ x + arm + (1|g)", noise_formula="1"),
    }
    found = compare(models, by="pair", data=table)
    assert found.elpd_loo["loaded"] == pytest.approx(found.elpd_loo["plain"])
    assert_allclose(found.elpd_loo, found.elpd_loo["plain"], atol=2)
    assert "other groups of 'pair'" in repr(found)


def test_groups_that_cannot_be_left_out_are_named():
    table = trial(6, 5).assign(one=1, gap=lambda t: t.g.mask(t.g == 2))
    models = [nestla.fit(table, formula) for formula in ("y ~ C(g)", "y ~ x")]
    with pytest.warns(NestlaWarning, match="30 rows that the other groups cannot predict"):
        assert compare(*models, by="g").index[0] == "y ~ x"
    for by, data, message in [("arm", None, "data="), ("one", table, "only one"), ("gap", table, "every row")]:
        with pytest.raises(DataContractError, match=message):
            compare(*models, by=by, data=data)
