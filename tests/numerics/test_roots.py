import numpy as np
from numpy.testing import assert_allclose

from nestla.numerics.calculus.differences import differenced
from nestla.numerics.calculus.roots import bracketed_newton


def test_the_bracket_holds_newton_where_it_would_diverge():
    roots = np.array([-30.0, 0.0, 0.5, 80.0, np.nan])

    def value_and_derivative(x):
        return np.arctan(x - roots), 1 / (1 + np.square(x - roots))

    assert_allclose(bracketed_newton(value_and_derivative, np.zeros(5), (-100, 100), 1e-10), roots, atol=1e-12)


def test_differences_match_the_closed_form():
    x = np.linspace(-3, 3, 7)
    assert_allclose(differenced(np.sin, x), [np.sin(x), np.cos(x), -np.sin(x)], atol=1e-7)
