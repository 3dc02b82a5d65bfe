import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import nestla
from nestla.families.base import Observations
from nestla.numerics.calculus.cumulative import MOST_AMOUNTS, poisson_gamma_cdf


@pytest.mark.parametrize("shape", [0.0101, 0.3, 1, 2.7, 12, 99])
def test_a_poisson_sum_of_gammas_matches_its_series(shape, rng):
    rate = np.geomspace(1e-4, MOST_AMOUNTS, 400)
    reach = rng.gamma((1 + rng.poisson(rate)) * shape) * rng.choice([0, 1e-9, 0.5, 1, 1, 1, 2, 1e9], rate.size)
    counts = np.arange(1, 200)[:, None]
    series = np.exp(-rate) + (stats.poisson.pmf(counts, rate) * stats.gamma.cdf(reach, counts * shape)).sum(axis=0)
    assert_allclose(poisson_gamma_cdf(rate, reach, shape), series, rtol=0, atol=3e-8)


@pytest.mark.parametrize("phi", [0.01, 1, 30, 1e6, None])
def test_counts_match_scipy_whether_or_not_they_are_summed(phi):
    y, mean = np.array([0, 1, 7, 100, 101, 5000.0]), np.geomspace(1e-6, 1e5, 60)[:, None]
    family, auxiliaries = (nestla.NegativeBinomial(), [phi]) if phi else (nestla.Poisson(), [])
    exact = stats.nbinom(phi, phi / (phi + mean)) if phi else stats.poisson(mean)
    assert_allclose(family.cdf(Observations(y), np.log(mean), *auxiliaries), exact.cdf(y), rtol=1e-7, atol=1e-15)
