"""Criteria against real refits and against posterior draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import simulated

import nestla
from nestla import IID, LGM, Fixed, Gaussian, Hyperparameter, PCPrecision, Poisson
from nestla.inference import LaplaceResult, fit_gaussian, fit_laplace


def hidden(data, row):
    return data.assign(y=data.y.where(data.index != row))


def test_gaussian_rows_are_left_out_exactly():
    data, model = hidden(simulated(rows=40), 3), LGM("y", Gaussian(0.4), Fixed("x", 0.1) + IID("g", "g", 2.0))
    criteria = model.fit(data).criteria
    assert np.isnan([criteria.cpo[3], criteria.pit[3]]).all()
    for row in (0, 7, 21):
        refit = model.fit(hidden(data, row))
        law = stats.norm(refit.predictive_mean[row], np.sqrt(refit.predictive_variance[row] + 0.16))
        assert_allclose([criteria.cpo[row], criteria.pit[row]], [law.pdf(data.y[row]), law.cdf(data.y[row])], atol=1e-4)
    assert criteria.cpo_failures == 0


def test_integrated_counts_are_left_out_as_by_a_refit():
    data = simulated("poisson", 60)
    model = LGM("y", Poisson(), Fixed("x", 0.1) + IID("g", "g", Hyperparameter("tau", 1.0, PCPrecision(1, 0.01))))
    whole = model.fit(data, hyperparameters="integrate")
    for row in (0, 7, data.y.argmax()):
        refit = model.fit(hidden(data, row), hyperparameters="integrate")
        ratio = whole.log_marginal_likelihood - refit.log_marginal_likelihood
        assert_allclose(np.log(whole.criteria.cpo[row]), ratio, atol=0.04)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_dic_and_waic_match_those_of_exact_draws(family):
    data = simulated(family, 150)
    model = nestla.fit(data, "y ~ x + (1|h) + (1|t)", family=family)
    eta = model.sample(data, samples=4000, warmup=100, chains=2).predict_draws(data).eta

    def density(eta):
        law = stats.poisson(np.exp(eta)) if family == "poisson" else stats.bernoulli(special.expit(eta))
        return law.logpmf(data.y.to_numpy())

    each, criteria = density(eta), model.criteria
    mean, spread = -2 * each.mean(axis=0).sum(), each.var(axis=0).sum()
    assert_allclose(criteria.dic, 2 * mean + 2 * density(eta.mean(axis=0)).sum(), atol=0.6)
    assert_allclose(criteria.waic_effective_parameters, spread, rtol=0.04)
    assert_allclose(criteria.waic, -2 * (np.log(np.exp(each).mean(axis=0)).sum() - spread), atol=1)


@pytest.mark.parametrize(("family", "options"), [("gaussian", {"noise_formula": "z"}), ("ordinal", {})])
def test_several_predictors_agree_with_each_other(family, options):
    criteria = nestla.fit(simulated(family, 400), "y ~ x + z", family=family, **options).criteria
    assert_allclose([criteria.dic, -2 * criteria.log_cpo_sum], criteria.waic, atol=1.5)
    assert_allclose(criteria.dic_effective_parameters, 5, atol=0.1)


def test_a_row_with_a_coefficient_of_its_own_fails():
    data = simulated(rows=30)
    assert nestla.fit(data.assign(first=data.index == 0), "y ~ x + first").criteria.cpo_failures == 1


def test_direct_fits_hold_the_initial_values(wave):
    compiled = LGM(
        "y", Gaussian(Hyperparameter("s", 0.5)), Fixed("x") + IID("g", "g", Hyperparameter("t", 2.0))
    ).compile(wave)
    expected = LGM("y", Gaussian(0.5), Fixed("x") + IID("g", "g", 2.0)).fit(wave)
    for result in (fit_gaussian(compiled), fit_laplace(compiled, allow_large_dense=True)):
        assert_allclose(result.covariance, expected.covariance)
        assert_allclose(result.log_marginal_likelihood, expected.log_marginal_likelihood)
    assert type(result) is LaplaceResult
    with pytest.raises(TypeError, match="allow_large_dense"):
        fit_gaussian(compiled, allow_large_dense=1)
    counts = LGM("y", Poisson(), Fixed("x")).compile(simulated("poisson"))
    with pytest.raises(nestla.UnsupportedEngineError):
        fit_gaussian(counts)
    with pytest.raises(nestla.InferenceConvergenceError):
        fit_laplace(counts, max_iterations=1)
