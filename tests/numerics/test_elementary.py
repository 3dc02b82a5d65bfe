import numpy as np
import pytest
from numpy.testing import assert_array_max_ulp, assert_equal

from nestla.numerics.calculus.elementary import exp_and_expm1, log_of_sum
from nestla.numerics.runtime.kernel import kernel

ENDS = [0, 1, -1, 5e-324, 1e-310, 1.7e308, -744, -800, 709.7, 710, np.inf, -np.inf, np.nan]


@kernel
def fill(points, out):
    for at in range(points.size):
        out[0, at], out[1, at] = exp_and_expm1(points[at])
        out[2, at], out[3, at] = log_of_sum(points[at], 0.0), log_of_sum(1.0, points[at])


@pytest.mark.parametrize(("row", "function"), list(enumerate([np.exp, np.expm1, np.log, np.log1p])))
def test_they_are_those_of_the_c_library_over_all_floats(row, function, rng):
    sizes = 10 ** np.append(rng.uniform(-3, 3, 50_000), rng.uniform(-320, 307, 50_000))
    points = np.append(rng.normal(size=sizes.size) * sizes, ENDS)
    fill(points, found := np.empty((4, points.size)))
    with np.errstate(all="ignore"):
        expected = function(points)
    is_finite = np.isfinite(expected)
    assert_equal(found[row, ~is_finite], expected[~is_finite])
    assert_array_max_ulp(found[row, is_finite], expected[is_finite], 4)
