import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.polynomial import polyval
from numpy.testing import assert_allclose, assert_array_equal

from nestla.numerics.calculus.splines import horner, piece_of


@given(st.sets(st.floats(-5, 5), min_size=1, max_size=12), st.lists(st.floats(allow_nan=False), max_size=20))
def test_a_value_is_in_the_piece_that_bisection_finds(distinct, values):
    knots = np.array(sorted(distinct))
    for u in (np.array(values), knots, np.array(knots[0]), np.add.outer(knots, [-0.1, 0.1]).T):
        assert_array_equal(piece_of(knots, u), np.searchsorted(knots, u), strict=True)


@pytest.mark.parametrize("degree", range(5))
def test_pieces_of_any_degree_are_their_polynomials(degree):
    rng = np.random.default_rng(degree)
    pieces, piece, local = rng.normal(size=(degree + 1, 4, 3)), rng.integers(4, size=(2, 7)), rng.normal(size=(2, 7))
    assert_allclose(horner(pieces, piece, local), polyval(local[..., None], pieces[:, piece], tensor=False))
