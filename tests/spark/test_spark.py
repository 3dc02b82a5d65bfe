"""Fits and predictions on real Spark, against those in memory."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from local_spark import counting_passes
from numpy.testing import assert_allclose
from spark_cases import RING, assert_same, survey
from support import require_same_output

import nestla
from nestla import BYM2, IID, LGM, RW1, Fixed, Gaussian, Hyperparameter, Poisson

ROOT, DATA, FEW = Path(__file__).parents[2], survey(), {"max_driver_rows": 500}


@pytest.fixture(scope="module")
def frame(spark, tmp_path_factory):
    return from_parquet(spark, DATA, tmp_path_factory.mktemp("survey"))


def from_parquet(spark, data, folder):
    """Two files of one size, which Spark reads in order."""
    for index, rows in enumerate(np.array_split(data.index, 2)):
        data.loc[rows].to_parquet(folder / f"{index}.parquet", index=False, coerce_timestamps="us")
    first, second = (spark.read.parquet(str(folder / f"{index}.parquet")) for index in range(2))
    return first.union(second)


@pytest.fixture(autouse=True)
def nothing_is_left(spark):
    def settings():
        return {key: value for key, value in spark.conf.getAll.items() if "arrow" in key}

    before = settings()
    yield
    assert spark.sparkContext._jsc.getPersistentRDDs().isEmpty()
    assert settings() == before


def unreadable(frame):
    """Any job that computes a row of it fails."""
    return frame.where("assert_true(x < 0) is null")


@pytest.mark.parametrize(
    ("formula", "options", "passes"),
    [
        ("hit ~ s(x) + s(z)", {}, 20),
        ("hit ~ x + (1|site) + (1|item)", {"family": "binomial"}, 76),  # 34 for quadrature, 27 for standard errors
        ("Surv(time, died) ~ x + u", {"survival_likelihood": "weibull"}, 20),
    ],
    ids=["gam", "crossed", "weibull"],
)
def test_the_executors_give_the_fit_in_memory(frame, formula, options, passes):
    with counting_passes() as (_, own):
        model = nestla.fit(frame, formula, **options, **FEW)
    assert 2 < own.call_count < passes
    assert_same(model, nestla.fit(DATA, formula, **options), DATA)


def test_a_declared_bym2_with_targets(spark):
    data = DATA.assign(count=DATA["count"].mask(DATA.week > 27))
    field = BYM2("area", "area", RING, Hyperparameter("tau", 1.0), Hyperparameter("phi", 0.5, transform="logit"))
    model = LGM("count", Poisson(), Fixed("x") + field + RW1("trend", "day", 20.0))
    frame = spark.createDataFrame(pyarrow.table(data))
    result, expected = model.fit(frame, **FEW), model.fit(data)
    assert result.labels == expected.labels
    assert result.prediction_keys is None
    found = result.predict(frame).toArrow().to_pandas().set_index("x").loc[data.x]
    assert (abs(found.predictive_mean - expected.predictive_mean) / found.predictive_sd).max() < 1e-4
    assert_allclose(found.fitted_mean, expected.fitted_mean, rtol=1e-4)
    with pytest.raises(nestla.DataContractError, match="distributed"):
        _ = result.fitted_mean


@pytest.mark.parametrize("layout", [1, 7, "empty"])
def test_partitions_do_not_matter(frame, layout, monkeypatch):
    monkeypatch.setattr("nestla.data.spark.parts._FAN_IN", 4)  # so that seven are first combined on the executors
    moved = frame.where("x > 2 * u + 1").coalesce(1).union(frame) if layout == "empty" else frame.repartition(layout)
    with counting_passes() as (_, own):
        model = nestla.fit(moved, "level ~ (1|site)", family="gaussian", **FEW)
    assert own.call_count == 2  # one counts the rows' weights, and one serves every coefficient and variance
    assert_same(model, nestla.fit(DATA, "level ~ (1|site)", family="gaussian"), DATA)


def test_terms_share_the_passes_in_which_they_learn(frame):
    def learning_passes(formula):
        with counting_passes() as (every, own):
            model = nestla.fit(frame, formula, family="gaussian", **FEW)
        assert_same(model, nestla.fit(DATA, formula, family="gaussian"), DATA)
        return every.call_count - own.call_count

    few, many = "level ~ s(x, k=6) + (1|site)", "level ~ s(x, k=6) + s(u, k=7) + s(z, k=8) + (1|site)"
    assert learning_passes(many) == learning_passes(few)


def test_a_task_that_fails_half_way_is_retried(spark, frame, tmp_path):
    def logpdf(y, eta):
        from pyspark import TaskContext

        task = TaskContext.get()
        if task and task.partitionId() == 1 and task.attemptNumber() == 0 and len(list(tmp_path.iterdir())) < 3:
            (tmp_path / str(task.stageId())).touch()
            raise OSError("a passing fault")
        return y * eta - np.exp(eta)

    family = nestla.CustomFamily("counts", logpdf, link="log")
    model = nestla.fit(frame, "count ~ x", family=family, **FEW)
    assert len(list(tmp_path.iterdir())) == 3
    assert_same(model, nestla.fit(DATA, "count ~ x", family=family), DATA)


def test_missing_values_are_counted_and_bad_ones_named(spark, tmp_path):
    data = DATA.assign(
        x=DATA.x.mask(DATA.index % 1000 == 900), count=DATA["count"].mask(DATA.index.isin([1700, 2500]), -1)
    )
    frame = from_parquet(spark, data, tmp_path)
    with (
        pytest.warns(nestla.NestlaWarning, match=r"3 rows with a missing value in 'x'.*first: row 900\)"),
        pytest.raises(nestla.DataContractError, match=r"'count' has 2 other values \(first: -1 in row 1700\)"),
    ):
        nestla.fit(frame, "count ~ x", family="poisson", **FEW)
    with pytest.raises(nestla.DataContractError, match=r"2 other values \(first: -inf in row 1700\)"):
        nestla.fit(frame, "level ~ s(log(count + 1))", family="gaussian", **FEW)
    with pytest.raises(nestla.DataContractError, match=r"2 other values \(first: inf in row 1700\)"):
        nestla.fit(frame.selectExpr("level", "if(count < 0, double('inf'), u) as u"), "level ~ u", **FEW)


def test_refusals_come_before_any_pass(frame):
    with counting_passes() as (every, _):
        with pytest.raises(nestla.UnsupportedEngineError, match="integrate"):
            nestla.fit(frame, "hit ~ (1|site)", family="binomial", hyperparameters="integrate", **FEW)
        with pytest.raises(nestla.UnsupportedEngineError, match="flexible link"):
            nestla.fit(frame, "hit ~ x + u", flexible_link=True, **FEW)
        with pytest.raises(nestla.DataContractError, match="Did you mean 'level'"):
            nestla.fit(frame, "levle ~ x", **FEW)
        with pytest.raises(nestla.DataContractError, match="must identify each row"):
            LGM("level", Gaussian(), Fixed("x"), panel="kind", time="week").fit(frame, **FEW)
    assert not every.called


def test_a_distributed_fit_is_saved_pickled_and_sampled(frame, tmp_path):
    model = nestla.fit(frame, "count ~ x", family="poisson", **FEW)
    for copy in (pickle.loads(pickle.dumps(model)), nestla.load(model.save(tmp_path / "model"))):
        assert_same(copy, model, DATA)
    draws = model.sample(frame, samples=50)
    assert draws.method == "laplace"
    expected = nestla.fit(DATA, "count ~ x", family="poisson").sample(DATA, samples=50, method="laplace")
    assert_allclose(draws.samples, expected.samples, atol=1e-6)
    with pytest.raises(nestla.UnsupportedEngineError, match="thousands of passes"):
        model.sample(frame, method="nuts")


def test_a_small_frame_is_collected_in_the_order_of_its_keys(spark):
    data = DATA.drop_duplicates(["kind", "week"]).rename(columns={"x": "a.b"})
    frame = spark.createDataFrame(pyarrow.table(data)).selectExpr("*", "array(u) as unread")
    model = LGM("level", Gaussian(), Fixed("`a.b`") + IID("kind", "kind"), panel="kind", time="week")
    result, ordered = model.fit(frame, max_driver_rows=len(data)), data.sort_values(["kind", "week"])
    assert_allclose(result.predictive_mean, model.fit(ordered).predictive_mean)
    assert result.prediction_keys.to_dict("list") == ordered[["kind", "week"]].to_dict("list")
    assert_same(nestla.fit(frame, "level ~ s(`a.b`)"), nestla.fit(data, "level ~ s(`a.b`)"), data)


def test_awkward_names_and_types_reach_the_executors(frame):
    awkward = frame.selectExpr("level", "cast(x as decimal(9, 4)) as `a.b`", "date(day) as `the day`", "hit", "kind")
    formula, data = "level ~ `a.b` + `the day` + hit", awkward.toArrow().to_pandas()
    model, expected = (
        nestla.fit(awkward, formula, family="gaussian", **FEW),
        nestla.fit(data, formula, family="gaussian"),
    )
    assert_same(model, expected, data)
    found = model.predict(awkward)
    assert found.schema.fields[:5] == awkward.schema.fields
    assert_allclose(found.toArrow()["eta"], expected.predict(data).eta)


def test_prediction_is_lazy_and_keeps_the_rows_identity(frame):
    model = nestla.fit(DATA, "count ~ s(x) + day + (1|site)", family="poisson")
    whole, named = model.predict(unreadable(frame)), model.predict(frame, interval=0.9, observation=True, id_column="u")
    with pytest.raises(nestla.DataContractError, match="no column 'x'"):
        model.predict(frame.drop("x"))
    with pytest.raises(nestla.ModelValidationError, match="'eta', 'mean' would clash"):
        model.predict(whole)
    assert whole.columns == [*frame.columns, "eta", "mean"]
    expected = model.predict(DATA, interval=0.9, observation=True, id_column="u")
    pd.testing.assert_frame_equal(named.toArrow().to_pandas(), expected)
    assert_allclose(model.predict(frame, return_type="pandas").eta, expected.eta)


def test_survival_is_predicted_at_each_rows_own_time(frame):
    model = nestla.fit(DATA, "Surv(time, died) ~ x")
    found, curves = model.predict(frame, interval=0.9).toArrow()[:50], model.predict(DATA[:50])
    assert_allclose(found["survival"], curves.survival_at(DATA.time[:50]).diagonal())
    assert_allclose(found["survival_lower"], curves.survival_limits_at(DATA.time[:50], 0.9)[0].diagonal())


def test_groups_are_fitted_by_the_executors(frame):
    spoilt = frame.selectExpr("nullif(kind, 'b') as `the.kind`", "x", "if(kind = 'c', -1, count) as y")
    assert nestla.fit_groups(unreadable(frame), "level ~ x", by="kind").columns[:2] == ["kind", "error"]
    found = nestla.fit_groups(spoilt, "y ~ s(x)", by="the.kind", family="poisson")
    rows = {row["the.kind"]: row for row in found.collect()}
    assert "non-negative counts" in rows["c"].error
    for key, kind in (("a", "a"), (None, "b")):
        own = DATA[DATA.kind == kind].assign(y=lambda d: d["count"])
        assert_same(nestla.load(rows[key].model), nestla.fit(own, "y ~ s(x)", family="poisson"), own)


def test_the_example_and_the_manual_run(spark, capsys, tmp_path, monkeypatch):
    runpy.run_path(str(ROOT / "examples/count_glm/fit_spark.py"), run_name="__main__")
    assert "Fixed effects:" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    rerun = runpy.run_path(str(ROOT / "docs/write_outputs.py"))["rerun"]
    recipe = (ROOT / "docs/recipes.md").read_text("utf-8").rpartition("\n## ")[2]
    page = f"```python\nimport nestla\n```\n{recipe}"
    require_same_output(page, rerun(page))
