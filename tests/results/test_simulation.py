import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import coefficients, given_theta, simulated

import nestla
from nestla import AR1, LGM, RW1, RW2, Fixed, Gaussian


def test_rows_of_one_new_group_share_its_effect(wave):
    model, new = nestla.fit(wave, "y ~ x + (1|g)"), pd.DataFrame({"x": 0.5, "g": [99, 99, 98]})
    eta = model.sample(wave, samples=10_000).predict_draws(new).eta
    assert_array_equal(eta[:, 0], eta[:, 1])
    assert_allclose(np.var(eta[:, 0] - eta[:, 2]) / 2, model.hyperparameters["sd(1|g)"] ** 2, rtol=0.04)
    assert_allclose(eta.std(axis=0), model.predict(new, interval=0.9).effective_se, rtol=0.02)
    y = model.simulate(new, 20_000, seed=1)
    assert_allclose(np.std(y[:, 0] - y[:, 1]) / np.sqrt(2), model.hyperparameters["sigma"], rtol=0.02)


def test_a_new_groups_slope_is_correlated_with_its_intercept():
    data = simulated(rows=500)
    model, new = nestla.fit(data, "y ~ z + (1 + z|f:h)"), pd.DataFrame({"z": [-3, 0, 3], "f": "a", "h": 50})
    eta = model.sample(data, samples=10_000).predict_draws(new).eta
    assert_allclose(eta.std(axis=0), given_theta(model).predict(new, interval=0.9).effective_se, rtol=0.02)
    assert_allclose(eta[:, 0] + eta[:, 2], 2 * eta[:, 1], atol=1e-9)


@pytest.mark.parametrize(
    "effect", [RW1("e", "t", 2.0), RW2("e", "t", 5.0), AR1("e", "t", 2.0, -0.7)], ids=lambda e: type(e).__name__
)
def test_new_times_are_drawn_as_a_fit_with_them_missing_would_have_them(effect):
    data, new = (
        pd.DataFrame({"t": [0, 1, 2, 6, 7], "y": [1, 2, 1.5, -1, -0.5]}),
        pd.DataFrame({"t": [-4, -1, 3, 5, 6, 8, 9, 12]}),
    )
    model = LGM("y", Gaussian(0.5), Fixed("1") + effect)
    joint = model.fit(pd.concat([data, new]))
    rows = np.array([[label in ("fixed:Intercept", f"e:{t}") for label in joint.labels] for t in new.t])
    expected, eta = (
        rows @ joint.covariance @ rows.T,
        model.fit(data).sample(data, samples=20_000).predict_draws(new).eta,
    )
    sd = np.sqrt(expected.diagonal())
    assert_allclose((np.cov(eta.T) - expected) / sd / sd[:, None], 0, atol=0.03)


VARIANCES = {
    "gaussian": lambda mean, h: h["sigma"] ** 2 / 2,
    "binomial": lambda mean, h: mean * (1 - mean),
    "poisson": lambda mean, h: mean,
    "nbinomial": lambda mean, h: mean + mean**2 / h["phi"],
    "gamma": lambda mean, h: mean**2 / h["phi"] / 2,
    "beta": lambda mean, h: mean * (1 - mean) / (1 + h["phi"]),
}


@pytest.mark.parametrize("family", VARIANCES)
def test_responses_have_their_familys_moments(family):
    model, new = nestla.fit(simulated(family, 20_000), "y ~ x", family=family, weights="w"), {"x": [0.1], "w": [2]}
    y, mean = model.simulate(new, 100_000, seed=1), model.predict(new)["mean"][0]
    assert_allclose([y.mean(), y.var()], [mean, VARIANCES[family](mean, model.hyperparameters)], rtol=0.03)


def test_totals_are_the_sums_of_the_same_draws():
    data = simulated("poisson").assign(n=lambda d: d.y + d.w)
    model = nestla.fit(data, "y ~ x + (1|h)", trials="n")
    new = data.assign(x=data.x.mask(data.index == data.f.eq("c").idxmax()))
    rows, totals = model.simulate(new, 2000, seed=3), model.simulate(new, 2000, by="f", seed=3)
    assert_array_equal(totals, np.column_stack([rows[:, new.f == level].sum(axis=1) for level in "abc"]))
    assert np.isnan(totals).all(axis=0).tolist() == [False, False, True]
    assert_allclose(totals[:, 0].mean(), data.y[data.f == "a"].sum(), rtol=0.05)


def test_excluded_terms_and_their_columns_are_left_out():
    data = simulated().assign(x=lambda d: d.x + 5)
    model = nestla.fit(data, "y ~ x * z + f + s(t, k=5) + (1|h/g) + offset(w)")
    beta, new = coefficients(model).estimate, data[["x", "z"]][:5]
    others = ["f", "s(t, k=5)", "(1 | h/g)", "offset(w)"]
    assert_allclose(
        model.predict(new, exclude=[*others, "x"]).eta, beta["Intercept"] + new.z * (beta["z"] + new.x * beta["x:z"])
    )
    predicted = model.predict(new[["x"]], exclude=[*others, "z", "x:z"], interval=0.9)
    design = np.column_stack([np.ones(5), new.x])
    assert_allclose(predicted.effective_se**2, (design @ model.covariance().iloc[:2, :2] * design).sum(axis=1))
    assert_allclose(
        model.simulate(new, 50_000, exclude=others, seed=1).mean(axis=0),
        model.predict(new, exclude=others).eta,
        atol=0.03,
    )
    with pytest.raises(KeyError, match=r"Did you mean 's\(t\)'"):
        model.predict(new, exclude="s(tt)")
