"""A default basis that grows ends at the model that its last size describes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nestla


@pytest.mark.parametrize("family", ["gaussian", "student-t"])
def test_a_grown_basis_leaves_the_default_priors_as_they_were(rng, family):
    x = rng.uniform(size=100)
    data, options = (
        {"x": x, "y": rng.normal(3 * np.sin(38 * x), 0.2)},
        {"family": family, "hyperparameters": "integrate"},
    )
    grown = nestla.fit(data, "y ~ s(x)", **options)
    k = grown.summary().smooth_terms[0]["k"]
    given = nestla.fit(data, f"y ~ s(x, k={k})", **options)
    assert k > 20
    assert grown.summary().notes == given.summary().notes
    assert_allclose(grown.log_marginal_likelihood, given.log_marginal_likelihood, atol=0.05)


def test_terms_of_one_name_in_two_predictors_stay_apart_as_a_basis_grows(rng):
    x, g = rng.uniform(size=2000), rng.integers(8, size=2000)
    data = {"x": x, "g": g, "time": rng.exponential(np.exp(2 * np.sin(44 * x))), "event": np.ones(2000)}
    model = nestla.fit(data, "Surv(time, event) ~ s(x)", terms=nestla.IID("baseline", "g"))
    assert model.summary().smooth_terms[0]["k"] > 20


def test_an_outlier_that_leaves_no_room_for_a_basis_is_named(rng):
    x = np.append(-1e17, rng.uniform(size=399))
    with pytest.raises(nestla.CompilationError, match="'x' runs from -1e"):
        nestla.fit({"x": x, "y": rng.normal(size=400)}, "y ~ s(x)")
