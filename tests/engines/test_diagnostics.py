import arviz
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from nestla.engines.mcmc.diagnostics import rhat_and_ess
from nestla.engines.mcmc.pareto import pareto_shape


@given(
    st.integers(2, 4),
    st.integers(8, 400),
    st.sampled_from([-0.7, 0, 0.5, 0.98]),
    st.sampled_from([1, 12]),
    st.integers(0, 99),
)
def test_rhat_and_ess_equal_arvizs(chains, length, memory, decimals, seed):
    rng = np.random.default_rng(seed)
    draws = lfilter([1], [1, -memory], rng.standard_t(3, (chains, length, 3)), axis=1)
    draws[0] *= [1, 1, 3]
    draws = np.round(draws * 4, decimals - 1) / 4  # with few decimals, many are tied
    dataset = arviz.convert_to_dataset(draws)
    assert_allclose(rhat_and_ess(draws), [arviz.rhat(dataset).x, arviz.ess(dataset, method="bulk").x], rtol=1e-9)


# From psislw of ArviZ 0.23.4, which later versions lack
@pytest.mark.parametrize(
    ("count", "shapes"),
    [(60, [0.32121485037, 0.54847090013, 1.19436864703]), (1000, [-0.03177169359, 0.32774043332, 1.5193135368])],
)
def test_pareto_k_equals_arvizs(count, shapes, rng):
    noise = rng.normal(size=count)
    assert_allclose([pareto_shape(spread * noise) for spread in (0.01, 1, 4)], shapes, atol=1e-9)


def test_constants_have_no_diagnostics():
    assert np.isnan(rhat_and_ess(np.ones((2, 10, 1)))).all()
    assert pareto_shape(np.full(100, 3.0)) == -np.inf
