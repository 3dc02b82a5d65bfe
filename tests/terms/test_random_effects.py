import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import given_theta, simulated

import nestla

DATA = simulated(rows=500).assign(fh=lambda d: d.f + d.h.astype(str))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("(1|h)", "group(h)"),
        ("(1|h)", "s(h, bs='re')"),
        ("(1|h)", "(1|C(h))"),
        ("(1|f/h)", "(1|f) + (1|fh)"),
        ("(1 + z||h)", "(1|h) + (0 + z|h)"),
        ("(z|h)", "(1 + I(3 * z - 40)|h)"),
        ("(1 + f|h)", "(0 + f|h)"),
    ],
)
def test_spellings_of_one_model_agree(first, second):
    one, other = (nestla.fit(DATA, f"y ~ x + {terms}").predict(DATA, interval=0.9) for terms in (first, second))
    assert_allclose(one, other, atol=1e-4)


def test_fixing_the_reported_values_reproduces_a_correlated_fit():
    free = nestla.fit(DATA, "y ~ z + (1 + z|h)")
    held = nestla.fit(DATA, "y ~ z + (1 + z|h)", priors={"cor(1, z | h)": free.hyperparameters["cor(1,z|h)"]})
    assert_allclose(list(held.hyperparameters.values()), list(free.hyperparameters.values()), rtol=1e-4)
    assert_allclose(held.random_effects("h"), free.random_effects("h"), atol=1e-4)


def test_a_new_group_has_the_variance_of_its_intercept_and_slope():
    model, row = given_theta(nestla.fit(DATA, "y ~ z + (1 + z|h)")), np.array([1, 3.0])
    _, first, second, correlation = model.hyperparameters.values()
    between = np.array([[first**2, correlation * first * second], [correlation * first * second, second**2]])
    predicted = model.predict({"z": [3.0], "h": [-1]}, interval=0.9)
    assert_allclose(predicted["effective_se"] ** 2, row @ (model.covariance() + between) @ row)


def test_new_pairings_of_crossed_groups_have_their_exact_variance(rng):
    data = pd.DataFrame({"a": np.arange(400) % 100, "b": np.arange(400) * 7 % 90, "y": rng.normal(size=400)})
    result = nestla.LGM("y", nestla.Gaussian(), nestla.Fixed("1") + nestla.IID("a", "a") + nestla.IID("b", "b")).fit(
        data
    )
    a, b = rng.integers(90, size=(2, 300))
    design = np.hstack([np.ones((300, 1)), np.eye(100)[a], np.eye(90)[b]])
    assert_allclose(
        result.predict({"a": a, "b": b}).predictive_variance, (design @ result.covariance * design).sum(axis=1)
    )


def test_effects_are_a_table_by_level():
    effects = nestla.fit(DATA, "y ~ (1|h) + (0 + z|h) + (1|f:h)")
    assert effects.random_effects("h").columns.tolist() == ["Intercept", "z"]
    assert effects.random_effects("h").index.tolist() == list(range(7))
    assert effects.random_effects("f:h").index[:2].tolist() == ["a:0", "a:1"]
    with pytest.raises(KeyError, match="'h', 'f:h'"):
        effects.random_effects("site")


def test_a_pc_prior_on_a_standard_deviation_is_that_on_the_precision():
    prior = nestla.PCPrecision(0.2, 0.01)
    model = nestla.fit(DATA, "y ~ x + (1|h)", priors={"sd(1|h)": prior, "sigma": 1})
    effect = nestla.IID("h", "h", nestla.Hyperparameter("tau", 1.0, prior))
    result = nestla.LGM("y", nestla.Gaussian(), nestla.Fixed("x") + effect).fit(DATA)
    assert_allclose(model.hyperparameters["sd(1|h)"] ** -2, result.hyperparameters["tau"], rtol=1e-4)
    assert_allclose(model.log_marginal_likelihood, result.log_marginal_likelihood, atol=1e-4)
