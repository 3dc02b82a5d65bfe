"""Sessions as other platforms set them up: Java's time zones, large Arrow types, and the limits of serverless Spark."""

from contextlib import contextmanager

import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_allclose
from spark_cases import assert_same, survey

import nestla
from nestla.data.spark_frames import arrow_zone

DATA = survey(600)[["level", "x", "kind", "day"]].assign(day=lambda d: d.day.dt.tz_localize("UTC"))
FEW = {"max_driver_rows": 200, "family": "gaussian"}


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(pyarrow.table(DATA))


@contextmanager
def setting(spark, key, value):
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.unset(key)


def test_a_prediction_that_cannot_be_made_is_null(frame):
    found = nestla.fit(DATA, "level ~ x").predict(frame.selectExpr("if(x < 0.5, null, x) as x"), interval=0.9)
    assert found.where("mean > 1000").count() == 0
    assert {column.null_count for column in found.toArrow().columns} == {(DATA.x < 0.5).sum()}


def test_every_spelling_of_a_zone_has_javas_offset(spark):
    spelled = ["GMT+8", "GMT-08:00", "UTC+5:30", "UT-3", "+8", "+0530", "-03:30:00", "+08:3", "Z", "Etc/GMT+8", "CET"]
    for zone in [*spark._jvm.java.time.ZoneId.SHORT_IDS, *spelled]:
        java = spark._jvm.org.apache.spark.sql.catalyst.util.DateTimeUtils.getZoneId(zone).getRules()
        for second in (1_705_000_000, 1_720_000_000):
            ours = pyarrow.scalar(second, pyarrow.timestamp("s", arrow_zone(zone))).as_py().utcoffset()
            theirs = java.getOffset(spark._jvm.java.time.Instant.ofEpochSecond(second))
            assert ours.total_seconds() == theirs.getTotalSeconds(), zone


def test_instants_are_read_in_the_zone_of_the_session(spark, frame):
    formula, naive = "level ~ day", pd.DataFrame({"day": pd.to_datetime(["2024-02-01", "2024-07-01"])})
    expected = nestla.fit(DATA.assign(day=DATA.day.dt.tz_convert("America/Los_Angeles")), formula)
    with setting(spark, "spark.sql.session.timeZone", "PST"):
        saved = nestla.fit_groups(frame.selectExpr("*", "1 as one"), formula, by="one").first().model
        for model in (nestla.fit(frame, formula), nestla.fit(frame, formula, **FEW), nestla.load(saved)):
            assert_allclose(model.predict(naive).eta, expected.predict(naive).eta, rtol=1e-7)
        assert_allclose(expected.predict(frame).toArrow()["eta"], expected.predict(DATA).eta)


def test_large_arrow_types(spark, frame):
    formula = "level ~ s(x) + kind"
    with setting(spark, "spark.sql.execution.arrow.useLargeVarTypes", "true"):
        groups = nestla.fit_groups(frame, "level ~ x", by="kind").collect()
        model = nestla.fit(frame, formula, **FEW)
        assert_allclose(model.predict(frame).toArrow()["eta"], model.predict(DATA).eta)
    assert {row.kind: row.n_rows for row in groups} == DATA.kind.value_counts().to_dict()
    assert_same(model, nestla.fit(DATA, formula, family="gaussian"), DATA)


def test_groups_convert_no_column_that_they_do_not_use(frame):
    odd = frame.selectExpr("*", "named_struct('a', 1, 'a', 2) as twins", "make_ym_interval(1, 2) as span")
    assert [row.error for row in nestla.fit_groups(odd, "level ~ x", by="kind").collect()] == [None] * 3


def test_a_session_that_forbids_caching_and_settings(spark, frame, monkeypatch):
    from pyspark.errors import AnalysisException

    def refuse(*_, **__):
        raise AnalysisException("not supported on serverless compute")

    get = type(spark.conf).get
    monkeypatch.setattr(type(spark.conf), "get", lambda *given: (refuse if ".arrow." in given[1] else get)(*given))
    for owner, method in [(spark.conf, "set"), (spark.conf, "unset"), (frame, "persist"), (frame, "unpersist")]:
        monkeypatch.setattr(type(owner), method, refuse)
    assert_same(nestla.fit(frame, "level ~ s(x)", **FEW), nestla.fit(DATA, "level ~ s(x)", family="gaussian"), DATA)
