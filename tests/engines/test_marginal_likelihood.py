"""The declarative API against dense algebra that is built straight from the definitions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats
from support import simulated

from nestla import AR1, IID, LGM, RW1, RW2, Fixed, Gaussian, GaussianPrior, Hyperparameter, PCPrecision, Poisson


def walk_covariance(times, order):
    """A walk on all whole steps, seen at some of them, and orthogonal there to what it leaves free."""
    differences = np.diff(np.eye(np.ptp(times) + 1), order, axis=0)
    covariance = np.linalg.pinv(differences.T @ differences, 1e-10)[np.ix_(times - times[0], times - times[0])]
    basis = linalg.null_space(np.vander(times, order).T)
    return basis @ basis.T @ covariance @ basis @ basis.T


def dense_model(data, index):
    """Each effect, its design and its prior covariance."""
    times, level = np.unique(data[index], return_inverse=True)
    at_times = np.eye(times.size)[level]
    return [
        (
            Fixed(f"1 + x + {index}", prior_precision=0.1),
            np.column_stack([np.ones(len(data)), data.x, data[index]]),
            10 * np.eye(3),
        ),
        (IID("herd", "h", 3.0), np.eye(7)[data.h], np.eye(7) / 3),
        (RW1("level", index, 8.0), at_times, walk_covariance(times, 1) / 8),
        (RW2("trend", index, 500.0), at_times, walk_covariance(times, 2) / 500),
        (AR1("cycle", index, 2.0, -0.6), at_times, (-0.6) ** np.abs(times[:, None] - times) / 2),
    ]


def assembled(data, index):
    effects, designs, covariances = zip(*dense_model(data, index), strict=True)
    return sum(effects[1:], effects[0]), np.hstack(designs), linalg.block_diag(*covariances)


def square_root(covariance):
    variances, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(variances.clip(0)))[:, variances > 1e-10]


# Few times put every effect in the dense border. Many, with gaps, put them in the sparse part.
INDICES = pytest.mark.parametrize("index", ["t", "g"])


@INDICES
def test_a_gaussian_model_is_a_dense_normal_density(index):
    data = simulated(rows=150, groups=110)
    predictor, design, prior = assembled(data, index)
    result = LGM("y", Gaussian(0.7), predictor, offset="z").fit(data)

    marginal = design @ prior @ design.T + 0.49 * np.eye(len(data))
    root = square_root(prior)
    covariance = root @ np.linalg.inv((design @ root).T @ (design @ root) / 0.49 + np.eye(root.shape[1])) @ root.T
    gain = covariance @ design.T / 0.49
    mean = gain @ (data.y - data.z)
    assert_allclose(
        result.log_marginal_likelihood, stats.multivariate_normal(data.z, marginal).logpdf(data.y), atol=1e-7
    )
    assert_allclose(result.mean, mean, atol=1e-7)
    assert_allclose(result.covariance, covariance, atol=1e-7)
    assert_allclose(result.latent_marginals().variance, covariance.diagonal(), atol=1e-7)
    assert_allclose(result.predictive_mean, data.z + design @ mean, atol=1e-7)
    assert_allclose(result.predictive_variance, (design @ covariance * design).sum(axis=1), atol=1e-7)
    assert_allclose(result.linear_combinations(design[:5]).variance, result.predictive_variance[:5])
    assert_allclose(result.summary().edf_total, np.trace(design @ gain), atol=1e-6)
    assert result.diagnostics["constraint_count"] == 3


@INDICES
def test_a_poisson_model_is_the_dense_laplace_approximation(index):
    data = simulated("poisson", rows=150, groups=110)
    predictor, design, prior = assembled(data, index)
    result = LGM("y", Poisson(), predictor).fit(data, engine="laplace")

    root = square_root(prior)
    whitened, y = design @ root, data.y.to_numpy()
    z = np.linalg.lstsq(root, result.mean)[0]
    rate = np.exp(whitened @ z)
    assert_allclose(whitened.T @ (y - rate), z, atol=1e-6)  # so it is the mode, which is unique
    hessian = whitened.T * rate @ whitened + np.eye(z.size)
    evidence = stats.poisson(rate).logpmf(y).sum() - z @ z / 2 - np.linalg.slogdet(hessian).logabsdet / 2
    assert_allclose(result.log_marginal_likelihood, evidence, atol=1e-7)
    assert_allclose(result.covariance, root @ np.linalg.inv(hessian) @ root.T, atol=1e-7)
    assert_allclose(result.fitted_mean, rate * np.exp(result.predictive_variance / 2))


def test_the_default_prior_is_vague_on_the_standardised_scale(wave):
    standard = (wave.x - wave.x.mean()) / wave.x.std()
    design = np.column_stack([np.ones(60), standard, wave.g > 2]) * 1000 * wave.y.std()
    density = stats.multivariate_normal(np.full(60, wave.y.mean()), design @ design.T + 0.25 * np.eye(60))
    result = LGM("y", Gaussian(0.5), Fixed("x + I(g > 2)")).fit(wave)
    assert_allclose(result.log_marginal_likelihood, density.logpdf(wave.y), atol=1e-5)


def test_a_second_order_walk_keeps_its_slope_unless_a_fixed_effect_has_it():
    data = pd.DataFrame({"t": np.arange(30), "y": 0.5 * np.arange(30) + np.sin(np.arange(30))})
    alone, beside = (
        LGM("y", Gaussian(0.5), Fixed(formula) + RW2("trend", "t", 4.0)).fit(data) for formula in ("1", "t")
    )
    assert_allclose(alone.log_marginal_likelihood, beside.log_marginal_likelihood)
    assert_allclose(alone.predictive_mean, beside.predictive_mean, atol=1e-9)
    assert_allclose(np.polyfit(data.t, alone.latent_marginals("trend").mean, 1)[0], beside.mean[1])
    assert_allclose(np.polyfit(data.t, beside.latent_marginals("trend").mean, 1), 0, atol=1e-9)


@pytest.mark.parametrize(
    "priors", [(None, None, None), (GaussianPrior(1, 50), PCPrecision(0.5, 0.01), GaussianPrior(0, 10))]
)
@pytest.mark.parametrize("initial", [1e-8, 1, 1e8])
def test_the_optimum_is_that_of_a_dense_search_from_any_start(priors, initial):
    data = simulated(rows=80).eval("y = y + 2 * cos(t / 4)")
    lags = np.abs(data.t.to_numpy()[:, None] - data.t.to_numpy())

    def loss(working):
        values = sigma, tau, rho = np.exp(working[0]), np.exp(working[1]), np.tanh(working[2])
        density = stats.multivariate_normal(None, 1 + rho**lags / tau + sigma**2 * np.eye(80))
        return -density.logpdf(data.y) - sum(
            prior.logpdf(value) for prior, value in zip(priors, values, strict=True) if prior
        )

    best = optimize.minimize(loss, [0, 1, 0.5], method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-12}).x
    series = AR1(
        "series", "t", Hyperparameter("tau", initial, priors[1]), Hyperparameter("rho", 0.1, priors[2], "logit")
    )
    result = LGM("y", Gaussian(Hyperparameter("sigma", initial, priors[0])), Fixed("1", 1.0) + series).fit(data)
    assert_allclose(list(result.hyperparameters.values()), [*np.exp(best[:2]), np.tanh(best[2])], rtol=2e-4)
    assert result.diagnostics["hyperparameter_penalized"] == any(priors)
