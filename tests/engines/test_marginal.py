"""Fixed effects maximise the likelihood with the random effects integrated out."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, gammaln, logsumexp
from support import central_difference, simulated

import nestla
from nestla.engines.laplace.quadrature import GroupQuadrature
from nestla.engines.laplace.reml import marginal_objective
from nestla.engines.laplace.space import Chart, Space
from nestla.numerics.runtime.threads import running

GRID = np.linspace(-6, 6, 61)
LOG_WEIGHTS = -(GRID**2) / 2 - logsumexp(-(GRID**2) / 2)
DENSITIES = {
    "binomial": lambda y, eta: (y * eta - np.logaddexp(0, eta), y - expit(eta)),
    "poisson": lambda y, eta: (y * eta - np.exp(eta) - gammaln(y + 1), y - np.exp(eta)),
}


def fixed(model):
    return pd.DataFrame(model.summary().fixed_effects).set_index("name")


def exact_loss(parameters, family, y, design, size):
    """Minus the likelihood of the coefficients and a log sd, with its gradient, by the trapezoid rule in each group."""
    effects = np.exp(parameters[-1]) * GRID
    density, score = DENSITIES[family](y[:, None], (design @ parameters[:-1])[:, None] + effects)
    joint = density.reshape(-1, size, GRID.size).sum(axis=1) + LOG_WEIGHTS
    marginal = logsumexp(joint, axis=1)
    expected = np.exp(joint - marginal[:, None]).repeat(size, axis=0) * score
    return -marginal.sum(), -np.append(design.T @ expected.sum(axis=1), (expected * effects).sum())


@pytest.mark.parametrize(
    ("family", "groups", "size", "sd", "intercept"),
    [
        ("binomial", 300, 2, 2.0, -1),
        ("binomial", 2000, 2, 3.0, -1),
        ("binomial", 800, 5, 1.5, -3),
        ("poisson", 1500, 1, 0.8, -1),
        ("poisson", 1000, 2, 1.0, -2),
    ],
)
def test_small_groups_give_the_estimates_of_exact_maximum_likelihood(family, groups, size, sd, intercept, rng):
    g = np.arange(groups * size) // size
    design = np.column_stack([np.ones(g.size), rng.normal(size=g.size), rng.normal(size=groups)[g]])
    eta = design @ [intercept, 0.5, 0.4] + rng.normal(0, sd, groups)[g]
    y = rng.binomial(1, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta))
    table = {"y": y, "a": design[:, 1], "b": design[:, 2], "g": g}
    model = nestla.fit(table, "y ~ a + b + (1|g)", family=family)
    found = np.append(fixed(model).estimate, np.log(model.hyperparameters["sd(1|g)"]))

    problem = (family, y, design, size)
    exact = minimize(exact_loss, found, problem, jac=True).x
    hessian = [central_difference(lambda h, e=e: exact_loss(exact + h * e, *problem)[1]) for e in np.eye(4)]
    errors = np.sqrt(np.linalg.inv(hessian).diagonal())
    assert np.all(np.abs(found - exact) / errors < [0.15, 0.15, 0.15, 0.25])
    held = nestla.fit(table, "y ~ a + b + (1|g)", family=family, priors={"sd(1|g)": np.exp(exact[-1])})
    assert_allclose(fixed(held).std_error, np.sqrt(np.linalg.inv(np.array(hessian)[:3, :3]).diagonal()), rtol=0.02)


def test_a_series_with_no_correlation_is_integrated_as_groups_are(rng):
    g, x = np.arange(1500) // 3, rng.normal(size=1500)
    table = {"y": rng.binomial(1, expit(0.7 * x + rng.normal(0, 1.5, 500)[g])), "x": x, "g": g}
    groups, series = nestla.fit(table, "y ~ x + (1|g)"), nestla.fit(table, "y ~ x + ar1(g)", priors={"rho(ar1(g))": 0})
    assert_allclose(series.hyperparameters["sd(ar1(g))"], groups.hyperparameters["sd(1|g)"], rtol=0.005)
    assert_allclose(fixed(series)[["estimate", "std_error"]], fixed(groups)[["estimate", "std_error"]], atol=0.002)


def test_random_slopes_are_integrated_with_their_intercepts(rng):
    g, x = np.arange(1600) // 4, np.tile([-1.5, -0.5, 0.5, 1.5], 400)
    effects = rng.multivariate_normal([-0.5, 0.6], [[2, 0.4], [0.4, 0.6]], 400)[g]
    y = rng.binomial(1, expit(effects[:, 0] + effects[:, 1] * x))
    model = nestla.fit({"y": y, "x": x, "g": g}, "y ~ x + (1 + x|g)")
    patterns, counts = np.unique(y.reshape(-1, 4), axis=0, return_counts=True)
    first, second = (axis.ravel() for axis in np.meshgrid(GRID, GRID))

    def loss(p):
        eta = p[0] + p[2] * first + (p[1] + p[3] * first + p[4] * second) * x[:4, None]
        joint = patterns @ eta - np.logaddexp(0, eta).sum(axis=0) + np.add.outer(LOG_WEIGHTS, LOG_WEIGHTS).ravel()
        return -counts @ logsumexp(joint, axis=1)

    exact = minimize(loss, [0, 0.5, 1, 0, 0.5]).x
    assert np.all(np.abs(fixed(model).estimate - exact[:2]) < 0.15 * fixed(model).std_error)
    sds = [model.hyperparameters[name] for name in ("sd(1|g)", "sd(x|g)")]
    assert_allclose(sds, [abs(exact[2]), np.hypot(*exact[3:])], atol=0.03)  # their standard errors are 0.17 and 0.13


def test_a_slope_beside_groups_of_ten_binary_rows(rng):
    g, x = np.repeat(np.arange(2000), 10), rng.normal(size=20_000)
    y = rng.binomial(1, expit(-1 + x + rng.normal(0, 1, 2000)[g]))
    model = nestla.fit({"g": g, "x": x, "y": y}, "y ~ x + (1|g)")
    # lme4's glmer with nAGQ=15. The joint mode is -0.941 and 0.897, with standard errors of 0.028 and 0.020.
    assert_allclose(fixed(model).estimate, [-1.015, 0.958], atol=0.004)
    assert model.hyperparameters["sd(1|g)"] == pytest.approx(1.007, abs=0.008)


def test_simulated_totals_surround_the_observed_one(rng):
    g = np.repeat(np.arange(400), 2)
    table = pd.DataFrame({"g": g, "y": rng.poisson(np.exp(-1 + rng.normal(0, 1.2, 400)[g]))})
    totals = nestla.fit(table, "y ~ (1|g)", family="poisson").simulate(table, seed=1).sum(axis=1)
    assert 0.2 < np.mean(totals < table.y.sum()) < 0.8


@pytest.mark.filterwarnings("ignore:.*is at its limit")
def test_a_predictor_that_has_no_effect_on_extra_zeros(rng):
    site, species = np.divmod(np.arange(644), 28)
    table, p_values = pd.DataFrame({"site": site, "species": species % 7, "mined": site % 2}), []
    for _ in range(20):
        mean = np.exp(0.7 - 2.2 * table.mined + np.linspace(-1.2, 0.6, 7)[table.species] + rng.normal(0, 0.5, 23)[site])
        table["y"] = rng.negative_binomial(1, 1 / (1 + mean)) * (rng.uniform(size=644) > 0.1)
        model = nestla.fit(
            table, "y ~ C(species) + mined + (1|site)", family="zero-inflated-nbinomial", zero_formula="mined"
        )
        p_values.append(fixed(model).p_value["zero:mined"])
    assert np.sum(np.less(p_values, 0.05)) <= 3


@pytest.mark.filterwarnings("ignore:The posterior is far from its Laplace")  # in the effects of the pairs
def test_laplace_draws_and_a_saved_copy_follow_the_fit(rng, tmp_path):
    g, x = np.arange(2000) // 2, rng.normal(size=2000)
    table = pd.DataFrame({"g": g, "x": x, "y": rng.binomial(1, expit(x + rng.normal(0, 1.5, 1000)[g]))})
    model = nestla.fit(table, "y ~ x + (1|g)")
    loaded = nestla.load(model.save(tmp_path / "model"))
    assert loaded.log_marginal_likelihood == pytest.approx(model.log_marginal_likelihood, abs=1e-8)
    draws = loaded.sample(table, method="laplace", samples=500)["x"]
    slope = fixed(model).loc["x"]
    assert draws.mean() == pytest.approx(slope.estimate, abs=0.15 * slope.std_error)


def test_a_group_that_is_not_at_a_mode_is_a_failed_step_and_no_crash():
    fit = nestla.fit(simulated("binomial"), "y ~ x + (1 + x|g)", family="binomial")._fit
    mode, [term] = fit.mode, GroupQuadrature._of_each_term(fit.problem, fit.mode, np.ones(fit.x.size, dtype=bool))
    saddle = mode.point.quadratic._replace(hessian=-2 * mode.prior.added_to(mode.point.quadratic.hessian))
    with np.errstate(invalid="ignore"), pytest.raises(nestla.InferenceError, match="not at a mode"):
        term.integrate(replace(mode, point=replace(mode.point, quadratic=saddle)))


def test_an_aliased_column_changes_nothing():
    table = simulated("poisson")
    plain, aliased = (nestla.fit(table, f"y ~ {terms} + (1|g)", family="poisson") for terms in ("x", "x + I(2 * x)"))
    assert_allclose(fixed(aliased).estimate[:2], fixed(plain).estimate, atol=1e-6)


def test_the_laplace_engine_is_the_joint_mode_only_by_name():
    table = simulated("poisson")
    model = nestla.LGM("y", nestla.Poisson(), nestla.Fixed("1") + nestla.IID("unit", "g", 1.0))
    named, default = model.fit(table, engine="laplace"), model.fit(table)
    at_mode = np.exp(named.predict(table).predictive_mean)
    assert at_mode.sum() == pytest.approx(table.y.sum(), rel=1e-6)
    assert "joint mode" in str(named.summary())
    assert default.mean[0] < named.mean[0] - 0.02


@pytest.mark.parametrize(
    ("family", "formula", "options"),
    [
        ("binomial", "y ~ x + (1|g)", {}),
        ("poisson", "y ~ s(x, k=6) + (1 + z|g) + ar1(t)", {}),
        ("nbinomial", "y ~ x + (1|g) + (1|h)", {}),
        ("ordinal", "y ~ x + (1|g)", {}),
        ("gamma", "y ~ x + (1|g)", {"noise_formula": "z"}),
        ("zero-inflated-poisson", "y ~ x + (1|g)", {"zero_formula": "z"}),
        ("gaussian", "y ~ x + (1|g)", {"noise_formula": "s(z, k=5)"}),
    ],
)
def test_the_gradients_of_the_nested_objective_are_those_of_its_values(family, formula, options):
    fit = nestla.fit(simulated(family), formula, family=family, **options)._fit
    problem, space = fit.problem, Space(fit.problem.parameters)
    chart = Chart(space, space.start)
    with running(1):
        objective = marginal_objective(problem, marginal_objective(problem, fit.mode).mode(chart.theta, fit.mode.x, 1))
        mode = objective.mode(chart.theta, fit.mode.x, 1e-12)
        found = objective.derivatives(mode)

        def value(step):
            return objective.derivatives(objective.mode(chart.moved(step), mode.x, 1e-12)).value

        differences = [central_difference(lambda h, e=e: value(h * e), 0.01) for e in np.eye(chart.theta.size)]
    # How the outer coefficients move with θ is known only roughly, and matters through their own log determinant.
    errors = ((found.gradient + found.omitted) @ chart.jacobian - differences) / np.sqrt(found.curvature.diagonal())
    assert_allclose(errors, 0, atol=0.03)
