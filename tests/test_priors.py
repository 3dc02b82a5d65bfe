import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from nestla import LKJ, GaussianPrior, HalfNormal, HalfStudentT, Horseshoe, LaplacePrior, PCPrecision, StudentTPrior


def test_the_gaussian_prior_is_a_normal_density():
    assert_allclose(GaussianPrior(1, 4).logpdf(0.3), stats.norm(1, 0.5).logpdf(0.3))


def test_the_pc_prior_has_its_stated_tail():
    prior = PCPrecision(upper_sd=2, alpha=0.1)
    assert_allclose(integrate.quad(lambda tau: np.exp(prior.logpdf(tau)), 0, 1 / 2**2)[0], 0.1)


@pytest.mark.parametrize(
    ("prior", "oracle", "factor"),
    [
        (HalfNormal(2), stats.halfnorm(scale=2), 1),
        (HalfStudentT(4, 2), stats.t(4, scale=2), 2),
        (StudentTPrior(3, -1, 2), stats.t(3, -1, 2), 1),
        (LaplacePrior(2, 0.5), stats.laplace(0.5, 2), 1),
        (LKJ(2.5), stats.beta(2.5, 2.5, -1, 2), 1),
    ],
)
def test_densities_are_scipys(prior, oracle, factor):
    for value in (0.01, 0.3, 0.99):
        assert_allclose(np.exp(prior.logpdf(value)), factor * oracle.pdf(value))


@pytest.mark.parametrize("prior", [StudentTPrior(3), LaplacePrior(1), Horseshoe()])
@pytest.mark.parametrize("square", [1e-18, 0.5, 40])
def test_a_gibbs_step_keeps_the_conditional_of_the_local_variance(prior, square):
    rng, logs = np.random.default_rng(0), np.linspace(-60, 30, 9001)
    heights = prior.log_mixing(logs) - 0.5 * (logs + square * np.exp(-logs))
    masses = integrate.cumulative_trapezoid(np.exp(heights - heights.max()), initial=0)
    masses /= masses[-1]
    before = np.exp(np.interp(rng.random(20_000), masses, logs))
    after = prior.redrawn(rng, before, np.full(before.size, square))
    assert stats.kstest(np.interp(np.log(after), logs, masses), "uniform").pvalue > 0.001
