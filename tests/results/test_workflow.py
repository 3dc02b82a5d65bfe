"""Draws from the prior, new responses from draws, and the groups that ArviZ needs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import GRAPHS, simulated

import nestla
from nestla import GaussianPrior, HalfNormal, Horseshoe, LaplacePrior, StudentTPrior

RUN = {"samples": 300, "warmup": 60, "chains": 2}
PROPER = {"Intercept": GaussianPrior(1, 4), "slopes": GaussianPrior(0, 1)}


def test_prior_draws_follow_each_prior():
    data = simulated()
    priors = PROPER | {"x": StudentTPrior(2, 3, 0.5), "x:z": LaplacePrior(2), "sd(1|h)": HalfNormal(0.3), "sigma": 1.0}
    draws = nestla.fit(data, "y ~ x * z + (1|h)", priors=priors).sample(data, prior_only=True, samples=1000)
    sd = draws.hyperparameters["sd(1|h)"]
    for values, oracle in [
        (draws["Intercept"], stats.norm(1, 0.5)),
        (draws["x"], stats.t(2, 3, 0.5)),
        (draws["z"], stats.norm()),
        (draws["x:z"], stats.laplace(0, 2)),
        (sd, stats.halfnorm(0, 0.3)),
        (draws["group(h)[2]"] / sd, stats.norm()),
    ]:
        assert stats.kstest(values, oracle.cdf).pvalue > 0.001
    assert str(draws.summary()).startswith("Prior: 2,000 independent draws")


def test_prior_draws_of_a_horseshoe_share_their_scale():
    data, rng = simulated(), np.random.default_rng(0)
    model = nestla.fit(data, "y ~ x + z", priors=PROPER | {"slopes": Horseshoe()})
    draws = model.sample(data, prior_only=True, samples=1000).samples[:, 1:] * data[["x", "z"]].std(ddof=0).to_numpy()
    exact = rng.normal(size=(20_000, 2)) * rng.standard_cauchy((20_000, 2)) * rng.standard_cauchy((20_000, 1))
    exact *= data.y.std(ddof=0) / np.sqrt(len(data))
    for combined in (np.prod, np.max):
        assert stats.ks_2samp(combined(draws, axis=1), combined(exact, axis=1)).pvalue > 0.001


def test_prior_draws_keep_constraints_and_can_hold_the_hyperparameters(tmp_path):
    data = simulated("poisson")
    model = nestla.fit(
        data, "y ~ s(x) + besag(h, graph=H)", family="poisson", graphs=GRAPHS, priors={"Intercept": GaussianPrior(0, 1)}
    )
    held, drawn = (model.sample(data, prior_only=True, hyperparameters=each, samples=50) for each in ("fixed", None))
    assert not held.hyperparameters
    assert drawn.hyperparameters.keys() == model.hyperparameters.keys()
    assert_allclose(drawn.samples[:, -7:].sum(axis=1), 0, atol=1e-8)
    loaded = nestla.load_posterior(drawn.save(tmp_path / "prior.npz"))
    assert_array_equal(loaded.simulate(data, seed=1), drawn.simulate(data, seed=1))


@pytest.mark.parametrize(
    ("priors", "named"), [({}, "'Intercept', 'x' is flat"), ({"Intercept": GaussianPrior(0, 1)}, "of 'x' is flat")]
)
def test_a_flat_prior_is_named(priors, named):
    with pytest.raises(nestla.ModelValidationError, match=named):
        nestla.fit(data := simulated(), "y ~ x", priors=priors).sample(data, prior_only=True)


def test_each_simulated_row_comes_from_its_own_draw():
    data = simulated(rows=40)
    posterior = nestla.fit(data, "y ~ x + (1|h)").sample(data, hyperparameters="integrate", **RUN)
    responses = posterior.simulate(data, seed=1)
    noise = (responses - posterior.predict_draws(data).mean) / posterior.hyperparameters["sigma"][:, None]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    assert abs(np.corrcoef(noise.std(axis=1), posterior.hyperparameters["sigma"])[0, 1]) < 0.15
    totals = [responses[:, data.h == level].sum(axis=1) for level in range(7)]
    assert_allclose(posterior.simulate(data, by="h", seed=1), np.transpose(totals))
    assert not np.isin(posterior.simulate(data), responses).any()


@pytest.mark.filterwarnings("ignore:1 row with a missing value")
def test_the_log_likelihood_is_each_rows_whole_density():
    pytest.importorskip("arviz")
    data = simulated("nbinomial", rows=80)
    data.loc[3, "x"] = data.loc[5, "y"] = np.nan
    model = nestla.fit(data, "y ~ x + offset(z) + (1|h)", family="nbinomial")
    posterior, kept = model.sample(data, hyperparameters="integrate", **RUN), data.dropna()
    found, size = posterior.to_arviz(data), posterior.hyperparameters["phi"][:, None]
    expected = stats.nbinom(size, size / (size + posterior.predict_draws(kept).mean)).logpmf(kept.y.to_numpy())
    assert_allclose(found.log_likelihood["y"].to_numpy().reshape(expected.shape), expected, rtol=1e-8)
    assert_array_equal(found.observed_data["y"], kept.y)
    assert found.posterior_predictive["y"].dtype == found.observed_data["y"].dtype == np.int64
    assert_array_equal(found.posterior_predictive["y_row"], kept.index)


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")  # ArviZ's own
def test_arviz_cross_validates_and_plots():
    arviz, pyplot = pytest.importorskip("arviz"), pytest.importorskip("matplotlib.pyplot")
    data = simulated(rows=100)
    model = nestla.fit(data, "y ~ x + f", priors=PROPER)
    found = model.sample(data, **RUN).to_arviz(data)
    assert_allclose(arviz.loo(found).elpd_loo, model.criteria.log_cpo_sum, atol=0.5)
    assert arviz.plot_ppc(found, num_pp_samples=3).lines
    prior = model.sample(data, prior_only=True, samples=5).to_arviz(data)
    assert arviz.plot_ppc(prior, group="prior").lines
    pyplot.close("all")
