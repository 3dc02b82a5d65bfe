"""A monthly or quarterly series is one however it is stamped, and a cycle has its whole period."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nestla
from nestla import AR1, LGM, Fixed, Gaussian

MONTHS, QUARTERS = (pd.period_range("1999-07", periods=90, freq=frequency) for frequency in "MQ")
YEARS = 1999.5 + np.arange(90) / 12


def dates(frequency):
    return pd.date_range("1999-07-01", periods=90, freq=frequency)


def middles(periods):
    return periods.start_time + (periods.end_time - periods.start_time) / 2


STAMPS = {
    "last business days": dates("BME"),
    "first business days": dates("BMS"),
    "third Fridays": dates("WOM-3FRI"),
    "zoned business days": dates("BME").tz_localize("America/New_York"),
    "mid-month": middles(MONTHS),
    "mid-month days": middles(MONTHS).date,
    "mid-quarter": middles(QUARTERS),
    "business quarters": dates("BQE"),
    "business years": dates("BYE"),
    "months": MONTHS,
    "quarters": QUARTERS,
    "months as text": MONTHS.astype(str),
    "quarters as text": QUARTERS.astype(str),
    "years to two places": YEARS.round(2),
    "years to three places": (YEARS + 1 / 24).round(3),
    "years in single precision": np.float32(YEARS),
    "years from days": (dates("MS").year + (dates("MS").day_of_year + 14) / 365.25).to_numpy(),
    "quarters to one place": (1999.5 + np.arange(90) / 4).round(1),
    "years since the start": (np.arange(90) / 12).round(2),
}


def fitted(times):
    y = np.sin(np.arange(len(times)) ** 2)
    return LGM("y", Gaussian(0.5), Fixed("1") + AR1("e", "t", 2.0, -0.7)).fit({"t": times, "y": y})


def assert_same_series(stamps, steps, later):
    result, expected = fitted(stamps[steps]), fitted(steps)
    assert_allclose(result.log_marginal_likelihood, expected.log_marginal_likelihood)
    assert_allclose(result.predict({"t": stamps[later]}).to_frame(), expected.predict({"t": later}).to_frame())


@pytest.mark.parametrize("kind", STAMPS)
def test_a_calendar_series_counts_whole_steps(kind):
    assert_same_series(STAMPS[kind], np.delete(np.arange(60), [7, 8, 30]), np.array([7, 30, *range(60, 90)]))


@given(st.sampled_from(list(STAMPS)), st.integers(0, 40), st.sets(st.integers(2, 29), max_size=10))
def test_any_stretch_of_a_calendar_series_counts_whole_steps(kind, start, skipped):
    steps = start + np.delete(np.arange(30), list(skipped))
    assert_same_series(STAMPS[kind], steps, steps[:2])


@pytest.mark.parametrize("stamps", [dates("ME"), dates("BME"), dates("BMS"), middles(MONTHS), MONTHS.end_time])
def test_a_period_and_a_date_within_it_are_one_time(stamps):
    expected = fitted(np.arange(60)).predict({"t": np.arange(55, 70)}).to_frame()
    assert_allclose(fitted(stamps[:60]).predict({"t": MONTHS[55:70]}).to_frame(), expected)
    assert_allclose(fitted(MONTHS[:60]).predict({"t": stamps[55:70]}).to_frame(), expected)


def test_a_calendar_is_saved_with_the_model(tmp_path):
    stamps = dates("BME")
    model = nestla.fit({"t": stamps[:60], "y": np.sin(np.arange(60) * 2.0) + np.cos(np.arange(60) ** 2)}, "y ~ ar1(t)")
    assert "a step of 1 month" in str(model.summary()) and model.hyperparameters["rho(ar1(t))"] < 0
    loaded = nestla.load(model.save(tmp_path / "model"))
    assert_allclose(loaded.predict({"t": stamps})["mean"], model.predict({"t": stamps})["mean"])
    assert len(loaded.term_effects("ar1(t)")) == 66


@pytest.mark.parametrize(
    ("times", "note"),
    [
        (dates("28D"), "28 days in 't'."),
        (dates("30D")[:8], "30 days in 't'."),
        (dates("D")[np.arange(9) ** 2 + np.arange(9)[::-1] // 8], "median gap"),
        (np.array([0, 0.2, 0.5, 0.8, 1, 1.2, 1.5]), "median gap"),
        (2000 + np.random.default_rng(0).uniform(0.06, 0.11, 40).cumsum(), "median gap"),
    ],
)
def test_other_series_follow_no_calendar(times, note):
    assert note in str(nestla.fit({"t": times, "y": np.sin(np.arange(len(times)))}, "y ~ rw1(t)").summary())


@pytest.mark.parametrize(
    ("values", "period"),
    [
        (np.arange(24), 24),
        (np.arange(1, 25), 24),
        (np.arange(1, 13), 12),
        (np.arange(7), 7),
        (np.arange(1, 366), 365),
        (np.arange(0, 360, 10), 360),
        (np.arange(48) / 2, 24),
        (np.arange(12) + 0.5, 12),
        (np.arange(8), 8),
        ((np.arange(12) / 12).round(2), 1),
        (np.arange(16) * np.pi / 8, 2 * np.pi),
        (np.delete(np.arange(24), [3, 4]), 24),
        ([datetime.time(hour) for hour in range(2, 21)], 1),
        (np.arange(25), 24),
        (np.arange(-180, 181, 10), 360),
        (np.linspace(0, 1, 40), 1),
        (np.linspace(0, 7.5, 40), 7.5),
    ],
)
@pytest.mark.parametrize("term", ["s(x, bs='cc'{})", "te(x, z, periodic=[0]{})"])
def test_a_cycle_has_its_whole_period(values, period, term):
    x = np.tile(values, 5)
    rows = np.arange(x.size)
    table = {"x": x, "z": np.cos(rows), "y": np.sin(2 * np.pi * rows / len(values)) + 0.2 * np.sin(rows**2)}
    default, given = (nestla.fit(table, "y ~ " + term.format(option)) for option in ("", f", period={period!r}"))
    assert_allclose(default.predict(table)["mean"], given.predict(table)["mean"], atol=1e-6)


def test_clock_times_are_not_counted_in_hours():
    with pytest.raises(nestla.CompilationError, match="period=1, not 24"):
        nestla.fit({"x": [datetime.time(hour) for hour in range(24)], "y": np.arange(24)}, "y ~ s(x, bs=cc, period=24)")


@pytest.mark.parametrize("form", ["%Y%m", "%Y%m%d"])
@pytest.mark.parametrize("kind", [int, float, str])
def test_dates_written_as_numbers_are_dates(form, kind, tmp_path):
    months, y = pd.date_range("2015-01-01", periods=75, freq="MS"), np.sin(np.arange(60) / 9) + YEARS[:60] % 0.3
    codes = months.strftime(form).astype(kind)
    coded, dated = (nestla.fit({"t": t[:60], "y": y}, "y ~ rw1(t)") for t in (codes, months))
    coded.save(tmp_path / "model.npz")
    for model in (coded, nestla.load(tmp_path / "model.npz")):
        assert_allclose(model.predict({"t": codes})["mean"], dated.predict({"t": months})["mean"])
    ours, theirs = (model.term_effects("rw1(t)") for model in (coded, dated))
    assert list(ours["t"].astype(int)) == list(theirs["t"].dt.strftime(form).astype(int))


def test_a_cycle_with_a_default_period_can_grow(rng):
    day = np.tile(np.arange(1, 366), 2)
    model = nestla.fit({"x": day, "y": rng.normal(np.sin(day * 18 * np.pi / 365), 0.1)}, "y ~ s(x, bs='cc')")
    assert model.summary().smooth_terms[0]["k"] > 20
