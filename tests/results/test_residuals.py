import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import RESPONSES, patterned, simulated

import nestla
from nestla import DataContractError, NestlaError, NestlaWarning

TRUTH = "y ~ te(x, z, k=c(7, 4)) + s(t, k=8) + (1|g) + (1 + z|h)"
ROWS = [3, 50, 119, 196]


@pytest.mark.parametrize("family", RESPONSES)
def test_quantile_residuals_are_normal_under_the_true_model(family):
    data = simulated(family, 1600)
    model = nestla.fit(data[:800], TRUTH, family=family)
    for residuals in (model.residuals(), model.residuals(data=data[800:])):
        assert stats.kstest(residuals, "norm").pvalue > 0.01
        assert residuals.std() == pytest.approx(1, abs=0.08)
    assert model.check().advice == []


@pytest.mark.parametrize(
    ("truth", "family", "advice"),
    [
        ("nbinomial", "poisson", 'Try family="nbinomial"'),
        ("zero-inflated-poisson", "nbinomial", "Try a zero-inflated family"),
        ("student-t", "gaussian", 'try family="student-t"'),
        ("gamma", "gaussian", 'try family="gamma"'),
    ],
)
def test_under_a_wrong_family_they_are_not_and_the_check_names_a_better(truth, family, advice):
    model = nestla.fit(simulated(truth, 3000), TRUTH, family=family)
    assert stats.kstest(model.residuals(), "norm").pvalue < 0.001
    assert advice in str(model.check())


@pytest.mark.parametrize("hyperparameters", ["optimize", "integrate"])
def test_an_effect_for_each_row_does_not_shrink_them(hyperparameters, rng):
    data = {"row": np.arange(600), "y": rng.poisson(np.exp(rng.normal(2, 0.7, 600)))}
    model = nestla.fit(data, "y ~ (1|row)", family="poisson", hyperparameters=hyperparameters)
    assert model.residuals("pearson").std() < 0.6
    assert model.residuals().std() == pytest.approx(1, abs=0.08)
    assert model.check().advice == []


def test_the_classical_kinds_are_those_of_r():
    """residuals(glm(n ~ f + u + x, poisson, d), kind) and rstandard(lm(y ~ f + u + x, d))"""
    model = nestla.fit(patterned(), "n ~ f + u + x", family="poisson")
    assert_allclose(model.residuals("deviance")[ROWS], [-2.113591, -1.286116, -1.632649, 1.518654], atol=2e-6)
    assert_allclose(model.residuals("pearson")[ROWS], [-1.798342, -1.178244, -1.376691, 1.855899], atol=2e-6)
    assert_allclose(model.residuals("response")[ROWS], [-4.630786, -3.150723, -2.618957, 1.924598], atol=2e-6)
    assert model.check().tests["Overdispersion"]["statistic"] == pytest.approx(2.3885209, abs=1e-5)
    linear = nestla.fit(patterned(), "y ~ f + u + x")
    assert_allclose(linear.residuals()[ROWS], [-1.052056, -0.452921, -0.900280, 1.457544], atol=1e-5)


@pytest.mark.parametrize("family", RESPONSES)
def test_pearson_residuals_follow_the_variance_function_or_are_refused(family):
    data = simulated(family)
    model = nestla.fit(data, "y ~ x", family=family)
    h, mean = model.hyperparameters, model.predict(data).get("mean")
    variances = {
        "gaussian": lambda: h["sigma"] ** 2,
        "binomial": lambda: mean * (1 - mean),
        "poisson": lambda: mean,
        "nbinomial": lambda: mean + mean**2 / h["phi"],
        "gamma": lambda: mean**2 / h["phi"],
        "tweedie": lambda: h["phi"] * mean ** h["power"],
    }
    assert (model.residuals("deviance") * model.residuals("response") >= 0).all()
    if family in variances:
        assert_allclose(model.residuals("pearson"), (data.y - mean) / np.sqrt(variances[family]()))
    else:
        with pytest.raises(NestlaError, match="no Pearson"):
            model.residuals("pearson")


def test_rows_keep_their_places_and_a_loaded_model_takes_them_as_data(wave, tmp_path):
    data = wave.set_axis(wave.index[::-1] * 2).assign(x=wave.x.where(wave.index != 5).to_numpy())
    with pytest.warns(NestlaWarning):
        model = nestla.fit(data, "y ~ s(x) + (1|g)")
    own, loaded = model.residuals(), nestla.load(model.save(tmp_path / "model"))
    assert own.index.equals(data.index) and list(np.flatnonzero(own.isna())) == [5]
    assert_allclose(loaded.residuals(data=data.dropna()[::-1]), own.dropna()[::-1], atol=1e-7)
    assert str(loaded.check(data=data.dropna())) == str(model.check())
    assert "new data" in str(loaded.check(data=data.dropna().assign(y=lambda d: d.y + 0.01)))
    for member in (loaded.residuals, loaded.check):
        with pytest.raises(DataContractError, match="data="):
            member()


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: nestla.fit(data, "y ~ x + (1|g)", family="poisson"),
        nestla.LGM("y", nestla.Poisson(), nestla.Fixed("x") + nestla.IID("g", "g")).fit,
    ],
    ids=["formula", "declarative"],
)
def test_changing_the_table_after_the_fit_changes_nothing(fit, wave):
    data = wave.assign(y=wave.y.abs().round(), g=wave.g.astype("category"))
    untouched, model = fit(data.copy()), fit(data)
    data.loc[:30, "x"] = data.loc[:30, "y"] = data.loc[:30, "g"] = 0
    assert model.residuals().equals(untouched.residuals())
    assert model.criteria.waic == untouched.criteria.waic
    assert str(model.summary()) == str(untouched.summary())


def test_small_groups_of_low_counts_do_not_tilt_them(rng):
    group = np.arange(10_000) // 5
    data = {"g": group, "y": rng.poisson(np.exp(rng.normal(-1, 1, 2000)[group]))}
    model = nestla.fit(data, "y ~ (1|g)", family="poisson")
    assert model.residuals().mean() == pytest.approx(0, abs=0.025)
    assert model.check().advice == []
