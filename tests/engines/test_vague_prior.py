"""The default prior moves no estimate that the data determine. Each oracle is the same model in better coordinates."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import nestla
from nestla import GaussianPrior

RESPONSES = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "student-t": lambda rng, eta: eta + rng.standard_t(4, eta.size),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta)),
    "ordinal": lambda rng, eta: np.digitize(rng.logistic(eta), [-1, 0, 1]),
}


def effect(model, name):
    row = next(row for row in model.summary().fixed_effects if row["name"] == name)
    return row["estimate"], row["std_error"]


def powers(year):
    return pd.DataFrame({"a": year, "b": year**2, "c": year**3})


def cubic(rng, family, first_year):
    year = np.tile(np.arange(first_year, 2021.0), 6)
    z, g = (year - year.mean()) / year.std(), rng.integers(6, size=year.size)
    y = RESPONSES[family](rng, 0.3 * z**3 - 0.5 * z + rng.normal(0, 0.4, 6)[g])
    return [powers(year - origin).assign(y=y, g=g, arm=g % 2) for origin in (0, 2000)]


def test_a_cubic_in_calendar_years_is_that_of_least_squares(rng):
    year = np.arange(1960.0, 2021)
    y = 3e-4 * (year - 1990) ** 3 + rng.normal(size=61)
    model = nestla.fit(powers(year).assign(y=y), "y ~ a + b + c")
    assert effect(model, "c")[0] == pytest.approx(np.polyfit(year - 1990, y, 3)[0], rel=1e-6)


@pytest.mark.parametrize("first_year", [1960, 2005])
@pytest.mark.parametrize("family", RESPONSES)
def test_a_cubic_does_not_depend_on_its_origin(rng, family, first_year):
    tables = cubic(rng, family, first_year)
    raw, shifted = (nestla.fit(table, "y ~ a + b + c + (1|g)", family=family) for table in tables)
    assert effect(raw, "c")[0] == pytest.approx(effect(shifted, "c")[0], rel=1e-4)
    assert raw.summary().log_likelihood == pytest.approx(shifted.summary().log_likelihood, abs=1e-4)
    # A slight allowance for an estimated variance is only approximate, so errors are compared at a known one.
    known = {"family": family, "priors": {"sd(1|g)": 0.4}}
    raw, shifted = (nestla.fit(table, "y ~ a + b + c + (1|g)", **known) for table in tables)
    assert effect(raw, "c") == pytest.approx(effect(shifted, "c"), rel=1e-4)


@pytest.mark.parametrize(
    ("terms", "name", "priors"),
    [("C(arm) * (a + b + c)", "C(arm)[T.1]:c", {}), ("arm + a + b + c", "c", {"arm": GaussianPrior(0, 1)})],
)
def test_a_cubic_within_levels_or_beside_a_prior(rng, terms, name, priors):
    raw, shifted = (nestla.fit(table, f"y ~ {terms}", priors=priors) for table in cubic(rng, "gaussian", 1900))
    assert effect(raw, name) == pytest.approx(effect(shifted, name), rel=1e-4)


def test_a_covariate_that_hardly_varies_within_a_large_factor(rng):
    g, within = np.arange(1600) // 4, rng.normal(size=1600)
    table = pd.DataFrame({"g": g, "within": within, "x": 2e3 * rng.normal(size=400)[g] + within})
    table["y"] = rng.normal(within)
    raw, centred = (effect(nestla.fit(table, f"y ~ C(g) + {name}"), name) for name in ("x", "within"))
    assert raw == pytest.approx(centred, rel=1e-4)


def test_a_very_skewed_covariate_is_not_taken_for_separation(rng):
    x = np.exp(4 * rng.normal(size=2000))
    y = rng.binomial(1, expit(x - 1))
    # Beyond 60 the outcome is certain to rounding, so those values cannot matter.
    raw, capped = (effect(nestla.fit({"x": each, "y": y}, "y ~ x"), "x") for each in (x, x.clip(max=60)))
    assert raw == pytest.approx(capped, rel=1e-4)


def test_separation_beside_a_cubic_names_only_its_own_coefficient(rng):
    table = cubic(rng, "binomial", 1960)[0]
    with pytest.warns(nestla.NestlaWarning, match=r"no finite estimate of 'C\(g\)\[T.5\]', and"):
        model = nestla.fit(table.assign(y=table.y * (table.g < 5)), "y ~ a + b + c + C(g)")
    assert -30 < effect(model, "C(g)[T.5]")[0] < -10
    assert np.isfinite(effect(model, "c")).all()


def test_collinear_columns_survive_saving(rng, tmp_path):
    table = cubic(rng, "poisson", 1900)[0]
    model = nestla.fit(table, "y ~ C(arm) * (a + b + c)", family="poisson")
    model.save(tmp_path / "model.npz")
    loaded = nestla.load(tmp_path / "model.npz")
    for name in ("c", "C(arm)[T.1]:c"):
        assert effect(loaded, name) == pytest.approx(effect(model, name), rel=1e-6)
    pd.testing.assert_frame_equal(loaded.predict(table, interval=0.9), model.predict(table, interval=0.9))
