import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, stats

from nestla import GaussianPrior, PCPrecision


def test_the_gaussian_prior_is_a_normal_density():
    assert_allclose(GaussianPrior(1, 4).logpdf(0.3), stats.norm(1, 0.5).logpdf(0.3))


def test_the_pc_prior_has_its_stated_tail():
    prior = PCPrecision(upper_sd=2, alpha=0.1)
    assert_allclose(integrate.quad(lambda tau: np.exp(prior.logpdf(tau)), 0, 1 / 2**2)[0], 0.1)
