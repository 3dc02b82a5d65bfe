from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dense import ar1_covariance, walk_covariance
from numpy.testing import assert_allclose
from scipy import linalg, stats
from support import central_difference, simulated

import nestla
from nestla import AR1, IID, LGM, RW1, RW2, CompilationError, Fixed, Gaussian, Hyperparameter, Poisson
from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.newton import Newton
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.numerics.runtime.threads import running

ROWS = [({"g:0": 1, "g:1": -2}, 0.7), {"t:3": 1, "g:2": 1, "h:1": 3}, ({"fixed:x": 2, "h:0": 1}, -0.4)]


def estimated(likelihood, rows=ROWS):
    tau = [Hyperparameter(name, 1.0) for name in "abc"]
    series = AR1("h", "h", tau[2], Hyperparameter("rho", 0.3, transform="logit"))
    return LGM("y", likelihood, Fixed("x") + IID("g", "g", tau[0]) + RW1("t", "t", tau[1]) + series, constraints=rows)


def test_the_posterior_is_that_of_the_conditioned_prior():
    data = simulated(rows=600)
    effects = Fixed("x", 0.5) + IID("g", "g", 2.0) + RW1("t", "t", 3.0) + AR1("h", "h", 1.0, 0.6)
    implied = [{f"t:{t}": 1 for t in range(25)}, ({"g:0": 2, "g:1": -4}, 1.4)]
    result = LGM("y", Gaussian(0.5), effects, constraints=ROWS + implied).fit(data)
    design = np.column_stack([np.ones(600), data.x, *(pd.get_dummies(data[c]) for c in "gth")])
    prior = linalg.block_diag(2 * np.eye(2), np.eye(80) / 2, walk_covariance(25, 1) / 3, ar1_covariance(7, 0.6))
    rows = np.array([[row.get(label, 0) for label in result.labels] for row in (ROWS[0][0], ROWS[1], ROWS[2][0])])
    gain = np.linalg.solve(rows @ prior @ rows.T, rows @ prior).T
    mean, prior = gain @ [0.7, 0, -0.4], prior - gain @ rows @ prior
    marginal = stats.multivariate_normal(design @ mean, design @ prior @ design.T + 0.25 * np.eye(600))
    gain = np.linalg.solve(marginal.cov, design @ prior).T
    assert_allclose(result.log_marginal_likelihood, marginal.logpdf(data.y), rtol=1e-10)
    assert_allclose(result.mean, mean + gain @ (data.y - marginal.mean), atol=1e-9)
    assert_allclose(result.covariance, prior - gain @ design @ prior, atol=1e-9)
    assert_allclose(result.predictive_mean, design @ result.mean, atol=1e-9)
    assert result.diagnostics["constraint_count"] == 4


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_gradient_matches_finite_differences_and_vanishes_at_the_estimate(family):
    likelihood = Poisson() if family == "poisson" else Gaussian(Hyperparameter("sigma", 1.0))
    fit = estimated(likelihood).fit(simulated(family), engine="laplace" if family == "poisson" else None)._fit
    with running(1):
        rows, start = likelihood_of(fit.problem), np.linspace(-1, 0.5, fit.theta.size)

        def evidence_and_mode(theta):
            mode = Newton(fit.problem, rows, theta).converge(fit.mode.x, tolerance=1e-11)
            return np.append(-mode.log_marginal_likelihood, mode.x)

        slopes = objective_derivatives(Newton(fit.problem, rows, start).converge(fit.mode.x, tolerance=1e-11), rows)
        for unit, gradient, move in zip(np.eye(start.size), slopes.gradient, slopes.dx_dtheta.T, strict=True):
            expected = central_difference(lambda step, unit=unit: evidence_and_mode(start + step * unit), 2e-3)
            assert_allclose([gradient, *move], expected, rtol=1e-6, atol=2e-6)
        assert_allclose(objective_derivatives(fit.mode, rows).gradient, 0, atol=1e-3)


def test_a_saved_fit_and_its_draws_keep_the_constraints(tmp_path):
    data = simulated("poisson")
    result = estimated(Poisson()).fit(data)
    loaded = nestla.load(result.save(tmp_path / "fit.npz"))
    assert_allclose(loaded.log_marginal_likelihood, result.log_marginal_likelihood)
    draws = pd.DataFrame(loaded.sample(data, samples=300, chains=2).samples, columns=result.labels)
    assert_allclose(2 * draws["fixed:x"] + draws["h:0"], -0.4)
    assert (np.abs(draws.mean() - result.mean) < 0.6 * result.latent_marginals().std).all()


def test_a_variance_can_vanish_under_a_constraint_that_keeps_its_effect_from_zero():
    data = pd.DataFrame({"g": np.repeat(np.arange(4), 3), "y": 10 + np.tile([-1.0, 0, 1], 4)})
    effects = Fixed("1") + IID("g", "g", Hyperparameter("tau", 1.0))
    result = LGM("y", Gaussian(1.0), effects, constraints=[({f"g:{g}": 1 for g in range(4)}, 8)]).fit(data)
    assert_allclose(result.mean, [8, 2, 2, 2, 2], atol=1e-5)
    assert result.diagnostics["hyperparameters_at_bound"] == "tau"


@pytest.mark.parametrize("fixed", ["1", "t"])
def test_a_label_with_a_hidden_part_is_constrained_as_a_whole(fixed):
    result = LGM("y", Gaussian(), Fixed(fixed) + RW2("e", "t"), constraints=[({"e:0": 1}, 2)]).fit(simulated())
    marginals = result.latent_marginals("e")
    assert_allclose([marginals.mean[0], marginals.variance[0]], [2, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"g:north": 1}], "'g:north', which is no label"),
        ([({"g:0": 1}, 1), ({"g:0": 2}, 1)], r"constraints\[1\] contradicts"),
        ([({f"t:{t}": 1 for t in range(25)}, 1)], r"constraints\[0\] contradicts"),
        ([{"fixed:z": 1, "fixed:x": -1}], "'fixed:z', which is aliased"),
    ],
)
def test_constraints_that_cannot_hold_are_refused(rows, message):
    model = LGM("y", Gaussian(), Fixed("x + z") + IID("g", "g") + RW1("t", "t"), constraints=rows)
    with pytest.raises(CompilationError, match=message):
        model.fit(simulated().eval("z = 2 * x"))


@pytest.mark.parametrize(
    "rows", [[{}], [{"a": 0}], [{"a": np.nan}], [({"a": 1}, np.inf)], [{1: 1}], ["a"], {"a": 1}], ids=str
)
def test_a_bad_row_fails_on_construction(rows):
    with pytest.raises(ValueError, match="constraint"):
        replace(estimated(Gaussian()), constraints=rows)


def test_a_constraint_may_name_the_label_after_an_aliased_one():
    data, fixed = simulated("ordinal"), nestla.Fixed("x + I(2 * x) + z")
    result = nestla.LGM("y", nestla.Ordinal(), fixed, constraints=[({"fixed:z": 1}, 0.5)]).fit(data)
    offset = nestla.LGM("y", nestla.Ordinal(), nestla.Fixed("x"), offset="half").fit(data.assign(half=data.z / 2))
    assert_allclose(result.mean, np.insert(offset.mean, 1, [0, 0.5]), atol=1e-5)
    with pytest.raises(nestla.CompilationError, match="aliased"):
        nestla.LGM("y", nestla.Ordinal(), fixed, constraints=[{"fixed:I(2 * x)": 1}]).fit(data)
