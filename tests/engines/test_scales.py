"""Models whose mean and scale have no useful joint mode, and links that could bend to fit the noise."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import approx_fprime, minimize
from scipy.special import expit
from support import simulated

import nestla
from nestla.engines.laplace.newton import not_converged


@pytest.fixture
def pairs(rng):
    """Two rows to a group, so the groups take nearly half of the degrees of freedom."""
    g, v = np.arange(160) // 2, np.arange(160) // 80
    return pd.DataFrame({"g": g, "v": v, "y": rng.normal(size=80)[g] + rng.normal(0, 0.3 + 0.4 * v)})


def test_a_varying_sigma_beside_small_groups_is_that_of_dense_reml(pairs):
    same = np.equal.outer(*[pairs.g.to_numpy()] * 2)

    def loss(logs):
        sigmas, sd = np.exp(logs[:2]), np.exp(logs[2])
        return -stats.multivariate_normal.logpdf(pairs.y, cov=np.diag(sigmas[pairs.v] ** 2) + sd**2 * same + 1e4)

    model = nestla.fit(pairs, "y ~ (1|g)", noise_formula="v")
    found = [*model.predict({"g": [0, 0], "v": [0, 1]})["sigma"], model.hyperparameters["sd(1|g)"]]
    assert_allclose(found, np.exp(minimize(loss, np.zeros(3), options={"eps": 1e-5}).x), rtol=0.01)


LAWS = {
    "beta": (-2.5, lambda eta, phi: stats.beta(expit(eta) * 7 * phi, expit(-eta) * 7 * phi), np.log(7)),
    "nbinomial1": (-0.5, lambda eta, phi: stats.nbinom(np.exp(eta) / (2 * phi), 1 / (1 + 2 * phi)), np.log(2)),
    "gamma": (0.0, lambda eta, phi: stats.gamma(phi, scale=np.exp(eta) / phi), 0.0),
    "gaussian": (-0.8, stats.norm, 0.0),  # This one is censored below zero.
}


@pytest.mark.parametrize("family", LAWS)
def test_errors_beside_a_varying_dispersion_are_those_of_the_observed_information(family, rng):
    (intercept, law, log_unit), x = LAWS[family], rng.normal(size=3000)
    y = law(intercept + 0.4 * x, np.exp(0.2 * x)).rvs(random_state=rng)
    is_censored = (y < 0) & (family == "gaussian")
    table = {"x": x, "y": y, "low": np.where(is_censored, np.nan, y), "high": y.clip(0)}
    left = "Interval(low, high)" if is_censored.any() else "y"
    found = nestla.fit(table, f"{left} ~ x", family=family, noise_formula="x").coefficients()

    def loss(b):
        rows = law(b[0] + b[1] * x, np.exp(b[2] - log_unit + b[3] * x))
        return -np.where(is_censored, rows.logcdf(0), rows.logpmf(y) if y.dtype == int else rows.logpdf(y)).sum()

    information = approx_fprime(found.estimate.to_numpy(), lambda b: approx_fprime(b, loss, 1e-4), 1e-4)
    assert_allclose(found.std_error, np.sqrt(np.linalg.inv(information).diagonal()), rtol=0.005)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "beta", "nbinomial", "student-t"])
def test_a_constant_noise_formula_changes_nothing(family):
    table = simulated(family, rows=120)
    plain, varying = (nestla.fit(table, "y ~ z + s(x, k=8)", family=family, noise_formula=n) for n in (None, "1"))
    found, expected = (model.predict(table, interval=0.9) for model in (varying, plain))
    assert_allclose((found.eta - expected.eta) / expected.effective_se, 0, atol=0.02)


def test_a_varying_sigma_under_maximum_likelihood_leaves_the_mean_its_dense_error(pairs):
    model = nestla.fit(pairs, "y ~ (1|g)", noise_formula="v", method="ml")
    of_groups = model.hyperparameters["sd(1|g)"] ** 2 * np.equal.outer(*[pairs.g.to_numpy()] * 2)
    precision = np.linalg.inv(np.diag(model.predict(pairs)["sigma"] ** 2) + of_groups)
    assert model.coefficients().std_error.iloc[0] == pytest.approx(precision.sum() ** -0.5, rel=0.01)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_rows_near_the_end_of_their_support_do_not_swamp_the_errors(cluster, rng):
    g, x = np.arange(1200) % 100, rng.normal(size=1200)
    errors = stats.genextreme.rvs(0.25, scale=0.15 * np.exp(0.3 * x), random_state=rng)
    table = {"g": g, "x": x, "y": rng.normal(0, 0.4, 100)[g] + errors}
    model = nestla.fit(table, "y ~ x + (1|g)", family="gev", noise_formula="x", cluster=cluster)
    intercept = model.coefficients().iloc[0]  # It is nearly the mean of the hundred groups' effects.
    assert intercept.std_error == pytest.approx(model.hyperparameters["sd(1|g)"] / 10, rel=0.05)
    assert 50 < intercept.df < 150


@pytest.mark.parametrize("seed", [1, 2])
def test_a_vague_further_predictor_does_not_inflate_the_sandwich_of_the_mean(seed):
    rng, g = np.random.default_rng(seed), np.arange(1200) % 100
    x, z = rng.normal(size=(2, 1200))
    y = rng.poisson(np.exp(0.4 * x + rng.normal(0, 0.5, 100)[g])) * (rng.random(1200) > expit(8 * z - 20))
    table, options = {"g": g, "x": x, "z": z, "y": y}, {"family": "zero-inflated-poisson", "zero_formula": "z"}
    plain, robust = (nestla.fit(table, "y ~ x + (1|g)", cluster=cluster, **options) for cluster in (None, "g"))
    assert_allclose(robust.coefficients().std_error[:2], plain.coefficients().std_error[:2], rtol=0.25)


def test_random_effects_on_sigma_maximise_the_penalised_restricted_likelihood(pairs, rng):
    table = pairs.assign(x=rng.uniform(size=160))
    table["y"] += rng.normal(0, np.exp(np.sin(5 * table.x) - 1))
    table["bin"] = (6 * table.x).astype(int)
    priors = {"sd(1|g)": 1.0, "sd(scale:1|bin)": 0.5}
    model = nestla.fit(table, "y ~ (1|g)", noise_formula="0 + (1|bin)", priors=priors)
    same = np.equal.outer(*[table.g.to_numpy()] * 2)

    def loss(logs):
        covariance = np.diag(np.exp(2 * logs)[table.bin]) + same + 1e4
        return 2 * logs @ logs - stats.multivariate_normal.logpdf(table.y, cov=covariance)

    found = model.predict({"g": [0] * 6, "bin": range(6)})["sigma"]
    assert_allclose(found, np.exp(minimize(loss, np.zeros(6), options={"eps": 1e-5}).x), rtol=0.01)


@pytest.mark.filterwarnings("ignore:The posterior is far from its Laplace")  # its Pareto k is about at the limit
def test_such_a_fit_integrates_samples_and_saves(pairs, tmp_path):
    plain, mixed = (nestla.fit(pairs, "y ~ (1|g)", noise_formula="v", hyperparameters=h) for h in (None, "integrate"))
    assert_allclose(mixed.predict(pairs).sigma, plain.predict(pairs).sigma, rtol=0.05)
    assert_allclose(mixed.criteria.waic, plain.criteria.waic, rtol=0.03)
    plain.save(tmp_path / "model.npz")
    draws = nestla.load(tmp_path / "model.npz").sample(pairs, method="laplace", seed=1)
    assert_allclose(draws.predict(pairs)["eta_mean"], plain.predict(pairs).eta, atol=0.06)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({}, "suit the response"), ({"noise_formula": "x"}, "'phi' from running off.*noise_formula")],
)
def test_a_failure_blames_only_a_formula_that_the_user_gave(options, advice, rng):
    table = {"x": rng.normal(size=200), "y": rng.gamma(2, size=200) * rng.integers(2, size=200)}
    problem = nestla.fit(table, "y ~ x", family="hurdle-gamma", **options)._fit.problem
    assert re.search(advice, str(not_converged(problem, "it ran off")))


def test_a_transformation_beside_a_scale_is_never_held_straight(rng):
    table = {"v": (v := np.arange(100) % 2), "y": rng.normal(0, np.exp(0.4 * v))}
    plain, scaled = (nestla.fit(table, "y ~ 1", transformation_normal=True, noise_formula=n) for n in (None, "v"))
    assert plain.summary().smooth_terms[0]["edf"] + 1 < scaled.summary().smooth_terms[0]["edf"] < 6


def test_a_binomial_scale_beside_many_effects_does_not_run_off(rng):
    g, v = rng.integers(150, size=1500), rng.integers(2, size=1500)
    data = {"g": g, "v": v, "y": rng.random(1500) < expit(rng.normal(0, 1.5, 150)[g] / np.exp(0.5 * v))}
    [scale] = (r for r in nestla.fit(data, "y ~ (1|g)", noise_formula="v").summary().fixed_effects if "v" in r["name"])
    assert scale["ci_lower"] < 0.5 < scale["ci_upper"] < 1.5


def test_a_flexible_link_does_not_follow_the_noise_in_many_effects(rng):
    g = rng.integers(300, size=700)
    data = {"g": g, "y": rng.random(700) < expit(rng.normal(0, 1.3, 300)[g])}
    plain = nestla.fit(data, "y ~ (1|g)")
    flexible = nestla.fit(data, "y ~ (1|g)", flexible_link=True)
    assert flexible.log_marginal_likelihood > plain.log_marginal_likelihood - 1e-3
    assert_allclose(flexible.predict(data)["mean"], plain.predict(data)["mean"], atol=0.1)


@pytest.mark.filterwarnings("ignore:'phi' is at its limit")
@pytest.mark.parametrize("seed", range(6))
def test_a_size_that_runs_off_to_the_poisson_limit_has_no_tiny_p_values(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(400, 5)), columns=list("abcde")).assign(y=rng.binomial(40, 0.2, 400))
    model = nestla.fit(table, "y ~ a", family="nbinomial", noise_formula="a + b + c + d + e")
    assert not any(row["p_value"] < 1e-3 for row in model.summary().fixed_effects if row["name"][6:] in list("abcde"))


def surface_with_two_scales(seed, rows):
    rng = np.random.default_rng(seed)
    (x, z), v = rng.uniform(size=(2, rows)), np.arange(rows) % 2
    return {"x": x, "z": z, "v": v, "y": np.sinh(np.sin(4 * x) + z + np.exp(0.4 * v) * rng.normal(size=rows))}


@pytest.mark.parametrize(("seed", "rows"), [(7, 32), (8, 32), (12, 32), (44, 60)])
def test_a_relative_scale_beside_a_surface_on_few_rows_has_limits_that_hold_it(seed, rows):
    table = surface_with_two_scales(seed, rows)
    model = nestla.fit(table, "y ~ s(x, z)", transformation_normal=True, noise_formula="v")
    scale = model.summary().fixed_effects[-1]
    assert abs(scale["estimate"] - 0.4) < min(0.25, scale["std_error"])


@pytest.mark.parametrize(("seed", "is_relative"), [(89, True), (110, True), (134, False)])
def test_a_scale_that_collapses_onto_half_the_rows_gets_no_p_value(seed, is_relative):
    table = surface_with_two_scales(seed, 32)
    table["y"] = table["y"] if is_relative else np.arcsinh(table["y"])
    with pytest.warns(nestla.NestlaWarning, match="'scale:v'.* no valid interval"):
        model = nestla.fit(table, "y ~ s(x, z)", transformation_normal=is_relative, noise_formula="v")
    assert np.isnan(model.coefficients().p_value["scale:v"])


def test_noise_that_only_unreplicated_groups_show_is_never_known_closely():
    g = np.r_[np.arange(20), 20 + np.arange(60) // 3]
    for seed in (1, 110, 125):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=40)[g] + 0.5 * np.exp(0.4 * (g >= 20)) * rng.normal(size=80)
        with pytest.warns(nestla.NestlaWarning, match="all of the variation in some rows"):
            model = nestla.fit({"g": g, "v": 1 * (g >= 20), "y": y}, "y ~ (1|g)", noise_formula="v")
        assert np.isnan(model.coefficients().p_value["scale:v"])
