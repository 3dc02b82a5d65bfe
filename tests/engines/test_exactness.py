"""Draws against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pytest
import sampler_ranks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats
from support import simulated

import nestla
from nestla import LGM, RW1, RW2, Fixed, GaussianPrior
from nestla.engines.mcmc.config import SamplingConfig
from nestla.engines.mcmc.nuts import run_chains
from nestla.engines.mcmc.trajectory import QUARTER_TURN

RUN = {"samples": 6000, "warmup": 300, "chains": 4}


def check_moments(draws, points, log_density):
    """Against quadrature on a grid of points, to within a few Monte Carlo errors."""
    weights = special.softmax(log_density)
    mean = weights @ points
    sd = np.sqrt(weights @ (points - mean) ** 2)
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.05)
    assert_allclose(draws.std(axis=0) / sd, 1, atol=0.05)
    assert_allclose(np.tanh((draws - mean) / sd).mean(axis=0), weights @ np.tanh((points - mean) / sd), atol=0.025)


def grid(*axes):
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


@pytest.mark.parametrize("method", ["nuts", "laplace"])
def test_a_constrained_gaussian_posterior_is_its_closed_form(method):
    data = simulated(rows=150, groups=110)
    result = LGM("y", nestla.Gaussian(0.7), Fixed("x") + RW1("a", "g", 8.0) + RW2("b", "t", 50.0)).fit(data)
    draws, sd = result.sample(data, method=method, **RUN).samples, np.sqrt(result.covariance.diagonal())
    assert_allclose((draws.mean(axis=0) - result.mean) / sd, 0, atol=0.035)
    assert_allclose((np.cov(draws.T) - result.covariance) / sd / sd[:, None], 0, atol=0.05)
    assert_allclose(draws[:, result.block_slices["a"]].sum(axis=1), 0, atol=1e-9)


def test_separation_with_a_prior():
    data = {"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1]}
    slope = nestla.fit(data, "y ~ x", priors={"x": GaussianPrior(0, 2.5**-2)}).sample(data, **RUN)["x"]
    assert_allclose([slope.mean(), slope.std()], [3.373, 1.581], atol=0.06)


def test_a_skewed_poisson_posterior():
    data = pd.DataFrame({"x": [0, 0, 1, 1, 2], "y": [0, 1, 0, 2, 0]})
    points = grid(np.linspace(-14, 4, 400), np.linspace(-9, 7, 400))
    eta = points[:, :1] + points[:, 1:] * data.x.to_numpy()
    posterior = nestla.fit(data, "y ~ x", family="poisson").sample(data, **RUN)
    check_moments(posterior.samples, points, eta @ data.y - np.exp(eta).sum(axis=1))


def test_a_constrained_poisson_posterior():
    data, basis = {"t": [0, 1, 2], "y": np.array([0, 7, 1])}, linalg.null_space(np.ones((1, 3)))
    points = grid(np.linspace(-4, 3, 70), *[np.linspace(-8, 8, 90)] * 2) @ linalg.block_diag(1, basis.T)
    eta = points[:, :1] + points[:, 1:]
    log_prior = -0.5 * points[:, 0] ** 2 - 0.1 * np.square(np.diff(points[:, 1:])).sum(axis=1)
    posterior = LGM("y", nestla.Poisson(), Fixed("1", 1.0) + RW1("e", "t", 0.2)).fit(data).sample(data, **RUN)
    check_moments(posterior.samples, points, log_prior + eta @ data["y"] - np.exp(eta).sum(axis=1))


def test_a_location_scale_posterior():
    data = {"y": np.array([0.3, -1, 2, 0.8, 1.1, -0.2, 0.5, 1.4])}
    points = grid(np.linspace(-4, 5, 300), np.linspace(-2, 3, 300))
    sigma = np.exp(points[:, 1:])
    posterior = nestla.fit(data, "y ~ 1", noise_formula="1").sample(data, method="nuts", **RUN)
    check_moments(posterior.samples, points, stats.norm(points[:, :1], sigma).logpdf(data["y"]).sum(axis=1))


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@pytest.mark.parametrize(("family", "others"), [("poisson", [1, 2, 3, 2]), ("binomial", [0, 1, 1, 0])])
def test_a_group_of_zeros_has_the_half_normal_of_its_vague_prior(family, others):
    data = {"g": np.repeat(["a", "b"], 4), "y": [*others, 0, 0, 0, 0]}
    posterior = nestla.fit(data, "y ~ g", family=family).sample(data, **RUN)
    expected = stats.halfnorm(scale=1000)
    assert_allclose([-posterior.mean[1], posterior.std[1]], [expected.mean(), expected.std()], rtol=0.1)
    assert_allclose(posterior.mean[0], special.digamma(8) - np.log(4) if family == "poisson" else 0, atol=0.08)


@pytest.mark.parametrize("name", sampler_ranks.MODELS)
@pytest.mark.filterwarnings("ignore:The chains may not")
def test_ranks_are_uniform(name):
    p_values = sampler_ranks.uniformity(name, 150)
    assert p_values.min() > 0.01 / p_values.size


def test_a_badly_scaled_target_gets_long_trajectories():
    sds = np.array([0.05, 1, 6])
    config = SamplingConfig(3000, 300, 4, 0.8, 1)
    draws, statistics = run_chains(lambda z: (-0.5 * np.square(z / sds).sum(axis=1), -z / sds**2), 3, config, 4)
    assert_allclose(draws.std(axis=(0, 1)), sds, rtol=0.05)
    assert statistics["step_size"].max() < 0.1 * QUARTER_TURN
    assert not statistics["diverging"].any()


@pytest.mark.parametrize("rows", [200, 20_000])
def test_equal_seeds_give_equal_draws_at_any_thread_count(rows):
    data = simulated("poisson", rows)
    model = nestla.fit(data, "y ~ s(x) + (1|g)", family="poisson")
    one, two, other = (
        model.sample(data, samples=150, warmup=40, threads=t, seed=s).samples for t, s in ((1, 5), (2, 5), (2, 6))
    )
    assert_array_equal(one, two)
    assert not np.isin(one, other).any()
