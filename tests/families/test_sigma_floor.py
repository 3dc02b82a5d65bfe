"""No real noise reaches the floor under a predicted sigma."""

import numpy as np
import pytest

import nestla


def effects(model):
    return {row["name"]: (row["estimate"], row["std_error"]) for row in model.summary().fixed_effects}


@pytest.mark.parametrize("wild", [9999, 1e9])
def test_one_wild_response_does_not_set_a_floor_under_the_noise(rng, wild):
    x = rng.uniform(size=300)
    y = np.r_[wild, (2 * x + 0.1 * rng.standard_t(4, 300))[1:]]
    slope, error = effects(nestla.fit({"x": x, "y": y}, "y ~ x", family="student-t", noise_formula="x"))["x"]
    assert error < 0.04
    assert slope == pytest.approx(2, abs=3 * error)


def test_the_noise_about_a_line_does_not_depend_on_its_slope(rng):
    x = rng.uniform(size=200)
    noise = 1e-5 * np.exp(2 * x) * rng.normal(size=200)
    flat, steep = (effects(nestla.fit({"x": x, "y": y}, "y ~ x", noise_formula="x")) for y in (noise, 1e3 * x + noise))
    for name in ("scale:Intercept", "scale:x"):
        assert steep[name] == pytest.approx(flat[name], rel=1e-3)


def test_groups_whose_noise_differs_vastly_get_their_sample_sds(rng):
    y = rng.normal(size=(3, 40)) * [[1e-3], [0.1], [30]]
    model = nestla.fit({"g": np.repeat(list("abc"), 40), "y": y.ravel()}, "y ~ g", noise_formula="g")
    assert model.predict({"g": list("abc")})["sigma"] == pytest.approx(y.std(axis=1, ddof=1), rel=1e-3)


def test_a_group_with_no_noise_is_named_and_spoils_no_other(rng):
    y = rng.normal(size=(3, 40)) * [[1], [0], [2]]
    with pytest.warns(nestla.NestlaWarning, match="'sigma' is at its limit in 40 rows"):
        model = nestla.fit({"g": np.repeat(list("abc"), 40), "y": y.ravel()}, "y ~ g", noise_formula="g")
    assert model.predict({"g": list("ac")})["sigma"] == pytest.approx(y[::2].std(axis=1, ddof=1), rel=1e-2)


def test_ties_from_rounding_are_not_chased(rng):
    x = rng.uniform(size=300)
    y = np.round(rng.normal(3 * x, 0.5 * x))
    sigma = nestla.fit({"x": x, "y": y}, "y ~ s(x)", noise_formula="s(x)").predict({"x": x})["sigma"]
    assert 0.005 < sigma.min() < sigma.max() < 1.5


@pytest.mark.parametrize("seed", range(3))
def test_a_noise_formula_with_no_noise_to_describe_has_no_tests(seed):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=60), np.arange(60) // 3
    data = {"x": x, "g": g, "y": 2 * x + rng.normal(size=20)[g]}
    with pytest.warns(nestla.NestlaWarning, match="no noise for the noise_formula"):
        model = nestla.fit(data, "y ~ x + (1|g)", noise_formula="x")
    rows = {row["name"]: row for row in model.summary().fixed_effects}
    assert rows["x"]["estimate"] == pytest.approx(2, abs=1e-3)
    assert np.isnan([rows["scale:Intercept"]["p_value"], rows["scale:x"]["p_value"]]).all()
