from itertools import combinations_with_replacement

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from support import central_difference

from nestla.numerics.calculus import rules
from nestla.numerics.calculus.jet import Jet

A, B = np.array([0.2, 0.45, 0.9]), np.array([0.7, 0.3, 1.6])
ARGUMENTS = {np.where: lambda a, b: (a < b, a * b, np.exp(b)), np.clip: lambda a, b: (a * b, 0.137, b * b)}
SIGNED = (np.absolute, np.tanh, np.arcsinh, special.gamma, special.i0e, special.erf)


@pytest.mark.parametrize("function", rules.RULES, ids=lambda function: function.__name__)
def test_a_rule_gives_the_value_and_derivatives_of_its_function(function):
    def apply(a, b):
        if function in ARGUMENTS:
            return function(*ARGUMENTS[function](a, b))
        if getattr(function, "nin", 1) == 2:
            return function(a, b)
        return function(a - b - 0.1 if function in SIGNED and function is not special.gamma else a / (1 + b))

    def derivative(key, moved=None, step=0.0):
        jet = apply(*(Jet.variable(value + step * (j == moved), j, 3) for j, value in enumerate((A, B))))
        return jet[key] if key else getattr(jet, "value", jet)

    assert_allclose(derivative(()), apply(A, B), rtol=1e-12)
    if isinstance(apply(Jet.variable(A, 0, 1), B), Jet):
        for key in (key for order in (1, 2, 3) for key in combinations_with_replacement((0, 1), order)):
            expected = central_difference(lambda step, key=key: derivative(key[:-1], key[-1], step), 2e-4)
            assert_allclose(derivative(key), expected, rtol=1e-7, atol=1e-8, err_msg=str(key))


def test_what_is_not_chosen_or_is_multiplied_by_zero_leaves_no_nan():
    x = Jet.variable(np.array([0.0, 2.0]), 0, 2)
    with np.errstate(all="ignore"):
        assert_allclose(np.where(x > 0, np.log(x), x)[0], [1, 0.5])
        assert_allclose(special.xlogy(np.array([0, 3]), x)[0], [0, 1.5])
        assert_allclose(np.logaddexp(x, np.array([-np.inf, 2]))[0], [1, 0.5])


def test_augmented_assignment_changes_no_operand():
    x, y = Jet.variable(A.copy(), 0, 1), B.copy()
    total, other = x, y
    total *= x
    other += total
    assert_allclose([other.value, other[0], x.value, y], [B + A * A, 2 * A, A, B])
