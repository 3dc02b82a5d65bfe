"""The integrator alone, on densities whose answers are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from nestla.engines.inla.integration import KNOTS, knot_quantiles
from nestla.engines.inla.surrogate import explore


@pytest.mark.parametrize("size", [1, 2, 3, 6, 12])
def test_skewed_and_correlated_densities(size):
    """Logs of Gamma variables, mixed a little so that the axes are not their own."""
    mixing, law, calls = np.eye(size) + 0.12 * np.eye(size, k=1), stats.loggamma(4), []

    def log_density(t):
        calls.append(t)
        return float((law.logpdf(np.log(4) + 0.5 * mixing @ t) - law.logpdf(np.log(4))).sum())

    surface = explore(log_density, np.full(size, 0.5), np.arcsinh)
    assert_allclose(surface.log_mass, size * (np.log(2) - law.logpdf(np.log(4))), atol=0.03 * size)
    for values in (np.log(4) + 0.5 * surface.sample @ mixing.T).T:
        found = knot_quantiles(values, surface.sample_weights)
        assert_allclose(found[1:-1], law.ppf(stats.norm.cdf(KNOTS[1:-1])), atol=0.2 * law.std())
    assert_allclose(surface.weights @ (np.log(4) + 0.5 * surface.points @ mixing.T), law.mean(), atol=0.03)
    assert len(calls) < 35 * size


def test_a_wall_and_a_long_tail():
    surface = explore(lambda t: -0.3 * t[0] if t[0] > -0.5 else -np.inf, np.ones(1), np.arcsinh)
    assert_allclose(surface.log_mass, 0.15 - np.log(0.3), atol=0.01)
    assert_allclose(surface.weights @ surface.points, -0.5 + 1 / 0.3, rtol=0.03)
