"""A level is found however it is stored, and two levels are never taken for one."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import simulated

import nestla
from nestla.data.table import Table

LONG = [2**53 + 1, 2**53 + 2, 2**53 + 3]
TWENTY_DIGITS = [89014103211118510720 + i for i in range(3)]
MONTHS = pd.period_range("2021-01", periods=3, freq="M")
# Each list holds ways to store the same three levels.
ALIKE = {
    "codes": [
        ["007", "010", "123"], [7, 10, 123], [7.0, 10.0, 123.0], ["7", "10", "123"], ["7.0", "10.0", "123.0"],
        np.float32([7, 10, 123]), np.uint8([7, 10, 123]), pd.Categorical([7, 10, 123]), [Decimal(7), 10, 123.0],
        pa.array(["007", "010", "123"], pa.string_view()), pl.Series([7, 10, 123], dtype=pl.Int128),
        pa.array(["007", "010", "123"], pa.string_view()).dictionary_encode(),
    ],
    "fractions": [
        [0.1, 0.2, 0.3], np.float32([0.1, 0.2, 0.3]), 0.1 * np.arange(1, 4), ["0.1", "0.2", "0.3"],
        [Decimal("0.10"), Decimal("0.20"), Decimal("0.30")], pd.Categorical(np.float32([0.1, 0.2, 0.3])),
        pd.Categorical([Decimal("0.1"), Decimal("0.2"), Decimal("0.3")]), pl.Series([0.1, 0.2, 0.3], dtype=pl.Float32),
    ],
    "thirds": [np.arange(1, 4) / 3, np.float32(np.arange(1, 4) / 3)],
    "long": [LONG, np.uint64(LONG), list(map(str, LONG)), list(map(Decimal, LONG)), pa.array(LONG), pl.Series(LONG)],
    "twenty digits": [
        TWENTY_DIGITS, list(map(str, TWENTY_DIGITS)), pl.Series(TWENTY_DIGITS, dtype=pl.Int128),
        pa.array(map(Decimal, TWENTY_DIGITS), pa.decimal128(20)),
    ],
    "exponents": [["1e+05", "2e+05", "300001"], [100_000, 200_000, 300_001]],
    "months": [
        MONTHS, MONTHS.astype(str), MONTHS.start_time, MONTHS.start_time.date, MONTHS.start_time.astype(str),
        MONTHS.start_time.tz_localize("Asia/Tokyo"), pd.Categorical(MONTHS),
        pd.Categorical(MONTHS.start_time.tz_localize("Asia/Tokyo")),
    ],
    "clock times": [
        [datetime.time(hour) for hour in (8, 9, 10)], ["08:00", "09:00", "10:00"], pd.to_timedelta([8, 9, 10], "h"),
    ],
    "intervals": [pd.cut([1, 2, 3], [0, 1, 2, 3]), ["(0, 1]", "(1, 2]", "(2, 3]"]],
}  # fmt: skip


def column(values):
    return Table.read({"g": values}, ["g"])["g"]


def grouped(levels):
    """Fit three groups whose means are 0, 10 and 20."""
    rows = np.arange(30) % 3
    repeated = (
        pa.concat_arrays([levels] * 10)
        if isinstance(levels, pa.Array)
        else levels * 10
        if isinstance(levels, list)
        else levels[rows]
    )
    return nestla.fit({"g": repeated, "y": 10 * rows + 0.1 * np.sin(np.arange(30))}, "y ~ (1|g)")


@pytest.mark.parametrize("kind", ALIKE)
def test_a_level_is_found_however_it_is_stored(kind, tmp_path):
    for fitted in ALIKE[kind]:
        model = grouped(fitted)
        for each in (model, nestla.load(model.save(tmp_path / "model"))):
            for new in ALIKE[kind]:
                assert each.predict({"g": new})["mean"] == pytest.approx([0, 10, 20], abs=0.1), (fitted, new)


@pytest.mark.parametrize(
    "table",
    [
        {"g": [*LONG, None]},
        {"g": [*LONG, np.nan]},
        {"g": [*TWENTY_DIGITS, None]},
        {"g": [2**63 + 1, 2**63 + 2, -1, None]},
        [{"g": g} for g in LONG] + [{}],
        {"g": pl.Series([*LONG, None])},
        {"g": pa.chunked_array([LONG, [None]], pa.int64())},
        pl.DataFrame({"g": pl.Series([*TWENTY_DIGITS, None], dtype=pl.Int128)}),
        pd.DataFrame({"g": pd.array([*LONG, None], "int64[pyarrow]")}),
        pd.DataFrame({"g": [*map(Decimal, LONG), None]}),
    ],
)
def test_long_identifiers_beside_a_missing_one_stay_distinct(table):
    read = Table.read(table, ["g"])["g"]
    assert read.missing.tolist() == [False, False, False, True]
    assert len(read.take(~read.missing).distinct()) == 3


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["1.1", "2.1"], ["1.10"]),
        (LONG[:2], np.uint64(LONG[2:])),
        (list(map(str, TWENTY_DIGITS[:2])), TWENTY_DIGITS[2:]),
        ([2.0**24, 1.0], [2**24 + 1]),
        ([0.5, 0.25], [0.50000001]),
        ([0.1, 0.2], [0.1000000001]),
        (["1e3", "2e3"], ["1000"]),
        (["a", "b"], ["A"]),
        (pd.to_timedelta([0, 1], "D"), pd.to_datetime(["1970-01-02"])),
    ],
)
def test_another_level_is_not_taken_for_a_known_one(known, new):
    assert column(new).match(column(known).distinct()).tolist() == [-1]


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["1.1", "1.10"], [1.1]),
        (["01", "001"], [1]),
        ([2**60, 2**60 + 1], [2.0**60]),
        ([2**24 + 2, 5], np.float32([2**24 + 3])),
    ],
)
def test_a_value_that_could_be_several_levels_is_refused(known, new):
    with pytest.raises(nestla.DataContractError, match=r"'g'.* as text"):
        column(new).match(column(known).distinct())


def test_the_levels_that_a_value_could_be_are_named():
    with pytest.raises(nestla.DataContractError, match=r"such as '1\.1', '1\.10'"):
        column(pd.Categorical([1.1])).match(column(["0.5", "1.1", "1.10", "2", "3"]).distinct())


def test_booleans_meet_their_spellings():
    for new in (["FALSE", "TRUE"], ["False", "True"], [0, 1], ["0", "1"]):
        assert column(new).match(column([True, False]).distinct()).tolist() == [0, 1]
        assert column([False, True]).match(column(new).distinct()).tolist() == [0, 1]


SPELLINGS = st.sampled_from([int, str, Decimal, "{:030}".format, "{}.0".format])


@given(
    st.sampled_from([0, 2**53, 2**63, 2**64, 10**22]), st.lists(st.integers(-4, 4), min_size=1), SPELLINGS, SPELLINGS
)
def test_identifiers_match_exactly_when_they_are_equal(base, steps, fitted_as, new_as):
    fitted, new = column([fitted_as(base + step) for step in steps]), [base + step for step in range(-5, 6)]
    known = fitted.distinct()
    places = dict(zip((base + step for step in steps), fitted.match(known), strict=True))
    assert len(set(places.values())) == len(places)
    assert column(list(map(new_as, new))).match(known).tolist() == [places.get(value, -1) for value in new]


@pytest.mark.parametrize("ids", [np.arange(6) * 4.0 + 2**53, np.float32(np.arange(6) * 4 + 2**24)])
def test_identifiers_that_floats_have_rounded_are_questioned(ids):
    with pytest.warns(nestla.NestlaWarning, match="different ones may have become equal"):
        nestla.fit({"g": ids.repeat(5), "y": np.sin(np.arange(30))}, "y ~ (1|g)")
    nestla.fit({"g": np.repeat([1e16, 3e17, 1e18], 10), "y": np.sin(np.arange(30))}, "y ~ C(g)")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("term", ["(1|g)", "(x|g)", "(1|g:h)", "s(x, g, bs=fs, k=4)", "rw1(h, group=g)"])
def test_a_prediction_says_how_many_rows_had_new_levels(term):
    model = nestla.fit(simulated(groups=4), f"y ~ {term}")
    new = pd.DataFrame({"g": [0, 9, None, 9, 8], "h": 1, "x": 0.5})
    with pytest.warns(nestla.NestlaWarning, match=r"New levels of 'g.*3 of 5 rows \(first: row 1\)") as caught:
        model.predict(new)
    assert len(caught) == 1
    model.predict(new[:1])
    model.predict(new, exclude=term)


def test_declared_models_and_draws_count_new_levels_too():
    data = simulated(groups=4)
    declared = nestla.LGM("y", nestla.Gaussian(1.0), nestla.IID("site", "g")).fit(data)
    for fitted in (declared, nestla.fit(data, "y ~ (1|g)").sample(data, method="laplace")):
        with pytest.warns(nestla.NestlaWarning, match="1 of 2 rows"):
            fitted.predict({"g": [0, 9]})


def test_a_long_identifier_is_copied_to_the_predictions():
    table = pl.DataFrame({"g": pl.Series(TWENTY_DIGITS, dtype=pl.Int128)})
    assert grouped(table["g"]).predict(table, id_column="g")["g"].to_list() == TWENTY_DIGITS
