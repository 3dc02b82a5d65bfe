"""A quantity is a number, however it is stored."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import nestla
from nestla.data.quantities import read_quantities

STEPS = np.arange(60)
Y = 0.3 * STEPS + np.sin(STEPS**2)
MONTHS = pd.period_range("2015-01", periods=60, freq="M")
DAYS = (MONTHS.start_time - pd.Timestamp(0)).days.to_numpy()
DECIMALS = [Decimal(int(step)) / 4 for step in STEPS]
TIMES = [datetime.time(i // 6, i % 6 * 10) for i in STEPS]
LENGTHS = [datetime.timedelta(hours=int(step)) for step in STEPS]
ARROW = {
    "decimals": (pa.array(DECIMALS, pa.decimal128(10, 2)), STEPS / 4),
    "clock times": (pa.array(TIMES), STEPS / 144),
    "nanoseconds": (pa.array(STEPS * 10**12 + 1, pa.time64("ns")), STEPS / 86.4),
    "durations": (pa.array(LENGTHS), STEPS / 24),
    "dates": (pa.array(MONTHS.start_time.date), DAYS),
}
TABLES = {
    "pandas": lambda x: pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(x), "y": Y}),
    "polars": lambda x: pl.DataFrame({"x": x, "y": Y}),
    "arrow": lambda x: pa.table({"x": x, "y": Y}),
    "lists": lambda x: {"x": x.to_pylist(), "y": Y},
}


def assert_slope_on(numbers, table):
    model = nestla.fit(table, "y ~ x")
    slope, intercept = np.polyfit(numbers, Y, 1)
    assert_allclose([row["estimate"] for row in model.summary().fixed_effects], [intercept, slope], 1e-5, 1e-6)
    assert_allclose(model.predict(table)["mean"], intercept + slope * numbers, atol=1e-5)


@pytest.mark.parametrize("library", TABLES)
@pytest.mark.parametrize("kind", ARROW)
def test_a_quantity_has_one_slope_in_every_library(kind, library):
    values, numbers = ARROW[kind]
    assert_slope_on(numbers, TABLES[library](values))


@pytest.mark.parametrize(
    ("table", "numbers"),
    [
        (pd.DataFrame({"x": MONTHS, "y": Y}), DAYS),
        (pd.DataFrame({"x": MONTHS.astype(object), "y": Y}), DAYS),
        (pa.Table.from_pandas(pd.DataFrame({"x": MONTHS, "y": Y})), DAYS),
        (pl.DataFrame({"x": pl.Series(STEPS, dtype=pl.Int128), "y": Y}), STEPS),
        (pd.DataFrame({"x": pd.arrays.SparseArray(STEPS), "y": Y}), STEPS),
        (pa.table({"x": pa.compute.run_end_encode(STEPS // 2), "y": Y}), STEPS // 2),
    ],
)
def test_rarer_storage_is_a_quantity_too(table, numbers):
    assert_slope_on(numbers, table)


@pytest.mark.parametrize("values", [MONTHS, TIMES, DECIMALS, LENGTHS, MONTHS.start_time.date])
def test_a_missing_quantity_leaves_its_row_out(values):
    with pytest.warns(nestla.NestlaWarning, match="1 row with a missing value in 'x'"):
        assert nestla.fit({"x": [None, *values[1:]], "y": Y}, "y ~ x").summary().n_rows == 59


@pytest.mark.parametrize("values", [[[1, 2]] * 60, pa.array([{"a": 1}] * 60), STEPS * 1j])
def test_a_column_that_is_no_quantity_and_no_label_is_refused(values):
    with pytest.raises(nestla.DataContractError, match="Column 'x'"):
        nestla.fit({"x": values, "y": Y}, "y ~ x")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("007.50", 7.5),
        ("Q2 2021", pd.Timestamp("2021-04-01")),
        ("2021-W05", pd.Timestamp("2021-02-01")),
        *((text, pd.Timestamp("2021-03-21")) for text in ("2021-03-21", "21mar2021", "21-Mar-2021", "21 MAR 2021")),
        *((text, pd.Timestamp("2021-04-01")) for text in ("2021-04", "2021Q2", "2021 q2", "2021m4", "Apr 2021")),
        ("2021-03-21T09:00:00+09:00", pd.Timestamp("2021-03-21", tz="UTC")),
        *((text, pd.Timedelta(minutes=510)) for text in ("8:30", "08:30:00", "0 days 08:30:00")),
        *((text, pd.Timedelta(hours=26)) for text in ("26:00:00", "1 day, 2:00:00")),
        *((text, None) for text in ("03/04/2021", "2021-13", "abc2021", "1.2.3", "a", "inf", "")),
    ],
)
def test_text_is_read_only_in_a_notation_with_one_meaning(text, value):
    found = read_quantities(pd.Index([text]))
    assert (found if found is None else found[0]) == value
    assert read_quantities(pd.Index([text, "word"])) is None


@pytest.mark.parametrize("term", ["t", "s(t)", "rw1(t)"])
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_a_date_keeps_its_local_clock(term, zone):
    days = pd.date_range("2020-01-01", periods=60)
    zoned = days.tz_localize(zone)
    plain = [days, days.date, days.to_pydatetime(), days.astype(str), pa.array(days.date), days.to_period("D")]
    model = nestla.fit({"t": zoned, "y": Y}, f"y ~ {term}")
    expected = model.predict({"t": zoned})["mean"]
    for dates in [*plain, [zoned[0], *days[1:]]]:
        assert_allclose(model.predict({"t": dates})["mean"], expected)
    assert_allclose(nestla.fit({"t": days.date, "y": Y}, f"y ~ {term}").predict({"t": zoned})["mean"], expected, 1e-5)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (list(map(str, DECIMALS)), STEPS / 4),
        ([f"{step // 4 / 2:06.2f}" for step in STEPS], STEPS // 4 / 2),
        (list(MONTHS.astype(str)), DAYS),
        (list(MONTHS[STEPS % 12].astype(str)), DAYS[STEPS % 12]),
        (list(MONTHS.start_time.strftime("%d%b%Y").str.lower()), DAYS),
        (list(map(str, TIMES)), STEPS / 144),
    ],
)
def test_measurements_held_as_text_are_numbers(table, texts, numbers):
    assert_slope_on(numbers, table({"x": texts, "y": Y}))


@pytest.mark.parametrize("term", ["x", "z:x", "s(z, by=x)", "(0 + x|g)"])
@pytest.mark.parametrize("spelling", ["{:04}", "id{}", "{} kg"])
def test_text_with_a_level_for_nearly_every_row_is_refused(term, spelling):
    table = {"x": [spelling.format(step % 50) for step in STEPS], "z": np.cos(STEPS), "g": STEPS % 3, "y": Y}
    with pytest.raises(nestla.DataContractError, match=r"50 different values in 60 rows.*linear\(x\).*C\(x\)"):
        nestla.fit(table, f"y ~ {term}")


@pytest.mark.parametrize("spelling", ["{:03}", "{}", "{} kg", "03/{:02}/2021"])
def test_numerals_that_recur_as_measurements_do_are_refused(spelling):
    values = np.random.default_rng(0).normal(15, 6, 60).astype(int)
    with pytest.raises(nestla.DataContractError, match=r"linear\(x\).*C\(x\)"):
        nestla.fit({"x": list(map(spelling.format, values)), "y": Y}, "y ~ x")


@pytest.mark.parametrize(
    ("term", "values", "options", "count"),
    [
        ("linear(x)", [f"{step:04}" for step in STEPS], {}, 2),
        ("C(x)", [f"{step % 50:04}" for step in STEPS], {}, 50),
        ("C(x)", [str(step % 50 / 4) for step in STEPS], {}, 50),
        ("x", pd.Categorical([f"id{step % 50}" for step in STEPS]), {}, 50),
        ("x", [f"id{step % 50}" for step in STEPS], {"frequencies": "n"}, 50),
        ("x", [str(step // 2) for step in STEPS], {}, 30),
        ("x", [str(step % 3 / 2) for step in STEPS], {}, 3),
        ("x", [f"1.{step % 12 + 1}" for step in STEPS], {}, 12),
        ("x", MONTHS[STEPS % 6].astype(str), {}, 6),
        ("x", [f"variety {step % 40}" for step in STEPS], {}, 40),
        ("x", [f"{step % 12 + 1:02}" for step in STEPS], {}, 12),
    ],
)
def test_a_factor_that_is_asked_for_or_replicated_stays_one(term, values, options, count):
    model = nestla.fit({"x": values, "y": Y, "n": np.full(60, 3)}, f"y ~ {term}", **options)
    assert len(model.summary().fixed_effects) == count


@pytest.mark.parametrize(("values", "label"), [(MONTHS.asfreq("Q"), "2015Q2"), (TIMES[:2] * 30, "00:10:00")])
def test_periods_and_clock_times_keep_their_names_as_levels(values, label):
    model = nestla.fit({"x": values, "y": Y}, "y ~ C(x)")
    assert model.summary().fixed_effects[1]["name"] == f"C(x)[T.{label}]"


def test_dates_fitted_as_text_keep_their_local_clock():
    days = pd.date_range("2020-01-01", periods=60)
    model = nestla.fit({"t": days.astype(str), "y": Y}, "y ~ s(t)")
    assert_allclose(model.predict({"t": days.tz_localize("Asia/Tokyo")})["mean"], model.predict({"t": days})["mean"])


@pytest.mark.parametrize("term", ["I(end - start)", "I(end > start)"])
def test_a_plain_date_meets_a_zoned_one_on_its_clock(term):
    starts = pd.date_range("2020-01-01", periods=60)
    plain = pd.DataFrame({"start": starts.date, "end": starts + pd.to_timedelta(STEPS - 20, "h"), "y": Y})
    zoned = plain.assign(end=plain.end.dt.tz_localize("Asia/Tokyo"))
    model, expected = (nestla.fit(table, f"y ~ 0 + {term}") for table in (zoned, plain))
    for table in (zoned, plain):
        assert_allclose(model.predict(table), expected.predict(plain), atol=1e-9)
