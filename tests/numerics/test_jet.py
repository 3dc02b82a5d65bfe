from itertools import combinations_with_replacement

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nestla.numerics.calculus import special
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.calculus.probabilities import log1mexp


def tangle(math, a, b):
    return math.exp(a * b) / math.sqrt(1 + a**2) - math.log1p(b**a) * math.expm1(-a) + 2**b - math.log(3 / (4 - b))


def test_mixed_derivatives_match_mpmath():
    jet = tangle(np, Jet.variable(0.7, 0, 3), Jet.variable(1.3, 1, 3))
    for key in (key for order in (1, 2, 3) for key in combinations_with_replacement((0, 1), order)):
        exact = mpmath.diff(lambda a, b: tangle(mpmath, a, b), (0.7, 1.3), (key.count(0), key.count(1)))
        assert_allclose(jet[key], float(exact), rtol=1e-12)


def test_a_hyperparameter_lacks_only_the_third_derivatives_that_involve_it_twice():
    whole = tangle(np, Jet.variable(0.7, 0, 3), Jet.variable(1.3, 1, 3))
    jet = tangle(np, Jet.variable(0.7, ~0, 3), Jet.variable(1.3, 0, 3))
    kept = {tuple(j - 1 for j in key): term for key, term in whole.partials.items() if key[:2] != (0, 0) or not key[2:]}
    assert jet.partials == pytest.approx(kept, rel=1e-13)


EXACT = {
    special.softplus: (lambda x: mpmath.log1p(mpmath.exp(x)), [-200, -3, 0, 2, 40]),
    special.expit: (lambda x: 1 / (1 + mpmath.exp(-x)), [-200, -3, 0.1, 40]),
    special.log_normal_cdf: (lambda x: mpmath.log(mpmath.ncdf(x)), [-12, -2, 0, 3, 8]),
    special.log_gumbel_cdf: (lambda x: mpmath.log(-mpmath.expm1(-mpmath.exp(x))), [-800, -5, 0, 2, 9]),
    special.arcsinh: (mpmath.asinh, [-1e200, -4, -1e-9, 0.3, 1e5]),
    log1mexp: (lambda x: mpmath.log(-mpmath.expm1(x)), [-50, -0.7, -0.69, -1e-9]),
    special.finite_exp: (mpmath.exp, [-3, 500]),
    special.stirling_error: (
        lambda x: mpmath.loggamma(x) - (x - 0.5) * mpmath.log(x) + x - mpmath.log(2 * mpmath.pi) / 2,
        [1e-6, 0.4, 3, 9.99, 10, 250, 1e9],
    ),
}


@pytest.mark.parametrize("function", EXACT, ids=lambda function: function.__name__)
def test_special_functions_keep_their_digits_in_the_tails(function):
    exact, points = EXACT[function]
    with np.errstate(all="ignore"):
        jet = function(Jet.variable(np.array(points, float), 0, 3))
    with mpmath.workdps(120):
        for order, found in enumerate([jet.value, jet[0], jet[0, 0], jet[0, 0, 0]]):
            expected = [float(mpmath.diff(exact, mpmath.mpf(x), order)) for x in points]
            assert_allclose(found, expected, rtol=1e-8, atol=1e-15)
