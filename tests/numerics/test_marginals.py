import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from nestla.inference import LatentMarginals, SkewNormalMarginals, TabulatedMarginals


@given(st.floats(-8, 8), st.floats(1e-3, 0.999))
def test_one_skew_normal_matches_scipy(shape, p):
    marginal, law = SkewNormalMarginals([[2]], [[1]], [[3]], [[shape]]), stats.skewnorm(shape, 1, 3)
    assert_allclose(np.ravel([marginal.mean, marginal.variance, marginal.skewness]), law.stats("mvs"), atol=1e-9)
    assert_allclose(np.ravel([marginal.pdf(2), marginal.cdf(2)]), [law.pdf(2), law.cdf(2)], atol=1e-9)
    assert_allclose(law.cdf(marginal.quantile(p)), p, atol=1e-7)


def test_a_table_of_a_mixture_is_that_mixture():
    mixture = SkewNormalMarginals([[1, 3], [1, 1]], [[0, 2], [-1, 5]], [[1, 0.3], [2, 1]], [[0, 4], [-2, 1]])
    grid = np.linspace(-14, 14, 8001)
    table = TabulatedMarginals([grid, grid], 7 * np.array([mixture.pdf(x) for x in grid]).T)
    assert isinstance(table, LatentMarginals)
    for read in (lambda m: m.skewness, lambda m: m.std, lambda m: m.quantile(0.3), lambda m: m.cdf([2.1, -3])):
        assert_allclose(read(table), read(mixture), atol=1e-4)
    assert_allclose(table.select(slice(1, 2)).pdf(5), mixture.pdf(5)[1:], atol=1e-5)
    assert_allclose([table.pdf(20), table.cdf(20)], [[0, 0], [1, 1]])


def test_bad_arrays_are_refused():
    with pytest.raises(ValueError, match="increase"):
        TabulatedMarginals([[1, 0]], [[1, 1]])
    with pytest.raises(ValueError, match="one shape"):
        SkewNormalMarginals([[1]], [[0, 1]], [[1]], [[0]])


def test_a_single_element_takes_a_grid_and_several_do_not():
    grid, points = np.linspace([-6, -5], [6, 7], 2001).T, np.array([-1, 0.5, 2])
    tabulated = TabulatedMarginals(grid, stats.norm.pdf(grid, [[0], [1]]))
    for both in tabulated, SkewNormalMarginals([[1], [1]], [[0], [1]], [[1], [1]], [[0], [0]]):
        assert_allclose(both.select(1).pdf(points), stats.norm.pdf(points, 1), atol=1e-4)
        assert_allclose(both.select(1).cdf(points), stats.norm.cdf(points, 1), atol=1e-4)
        with pytest.raises(ValueError, match="one for each of the 2 elements"):
            both.pdf(points)
