import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG, TABLE = EXAMPLES / "forecast_comparison" / "config.yaml", EXAMPLES / "synthetic_panel" / "data.csv"
DATA = pd.read_csv(TABLE)


@pytest.fixture
def edited(tmp_path):
    def edited(*changes):
        text = CONFIG.read_text().replace("last: 6", "values: [18]")
        for old, new in changes:
            text = text.replace(old, new)
        (tmp_path / "experiment.yaml").write_text(text)
        return nestla.Experiment.from_yaml(tmp_path / "experiment.yaml")

    return edited


def test_the_example_selects_the_true_model(tmp_path):
    words = ["compare", str(CONFIG), str(TABLE), "--output", str(tmp_path / "out")]
    assert CliRunner().invoke(app, words, catch_exceptions=False).stdout.endswith("selected=full candidates=2\n")
    assert json.loads((tmp_path / "out" / "decision.json").read_text())["ranking"] == ["full", "no_promo"]
    assert len(pd.read_parquet(tmp_path / "out" / "metrics.parquet")) == 9


def test_forecasts_are_those_of_a_fit_with_later_responses_hidden(edited):
    experiment, data = edited(), DATA[DATA.month.between(4, 20)]
    scored = experiment.compare(DATA).predictions.query("horizon == 2")
    result = experiment.plan.candidates["full"].fit(data.assign(sales=data.sales.where(data.month <= 18)))
    full, naive, at = scored.query("candidate == 'full'"), scored.query("candidate == 'persistence'"), data.month == 20
    assert_allclose(full["mean"], result.predictive_mean[at], rtol=1e-5)
    assert_allclose(full["variance"], result.predictive_variance[at] + result.observation_variance, rtol=1e-4)
    assert_allclose(naive["mean"], DATA.sales[DATA.month == 18])
    assert_allclose(naive["variance"], (DATA[DATA.month <= 18].groupby("store").sales.diff(2) ** 2).mean())


@pytest.mark.parametrize("scale", [1, 100])
def test_the_density_of_a_count_averages_over_the_predictor(edited, scale):
    experiment = edited(("  sigma: 1.0", "  likelihood: poisson"), ("sigma: {", "store.precision: {"), ("100.0", "1e9"))
    data = DATA.assign(sales=(scale * DATA.sales * DATA.store / 3).round())
    scored = experiment.compare(data).predictions.query("candidate == 'full' and horizon == 1")
    eta = experiment.plan.candidates["full"].fit(data[data.month.between(4, 18)]).predict(data[data.month == 19])
    scores = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)[:, None]
    rates = np.exp(eta.predictive_mean + np.sqrt(eta.predictive_variance) * scores)
    expected = np.log(stats.poisson.pmf(scored.actual, rates).mean(axis=0))
    assert_allclose(scored.log_predictive_density, expected, atol=3e-3)
    assert_allclose(scored["mean"], eta.fitted_mean)


def test_dates_and_codes_can_be_keys(edited):
    data = DATA.assign(
        month=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA.month - 1, "D"), store=DATA.store.map(str)
    )
    dated = edited(("[18]", "[2020-01-18]")).compare(data)
    assert_allclose(dated.metrics.rmse, edited().compare(DATA).metrics.rmse, rtol=1e-5)


def test_a_failure_stops_no_other_and_bad_coverage_selects_none(edited):
    comparison = edited(('{fixed: "1"}', '{fixed: "C(month)"}'), ("error: 0.3", "error: 0")).compare(DATA)
    assert [(failure["candidate"], failure["origin"]) for failure in comparison.failures] == [("no_promo", 18)]
    assert comparison.selected is None
    assert "cover" in comparison.decision["reasons"]["full"][0]


def test_a_declaration_binds_any_effect_that_reads_the_column(edited):
    experiment = edited(
        ("covariates: {", "covariates: {shelf: {availability: unavailable_future}, "),
        ("  effects:\n", "  effects:\n    - {name: shelf, type: iid, index: shelf}\n"),
    )
    with pytest.raises(nestla.DataContractError, match="'shelf' is not available"):
        experiment.compare(DATA.assign(shelf=DATA.index % 3))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("known_future", "observed_with_lag, lag: 1", "not available"),
        ("{promo: {", "{price: {", "declare 'promo'"),
        ("[18]", "[23]", "origin '23'"),
        ("[1, 2]", "[1, 1]", "distinct"),
        ("no_promo", "persistence", "taken"),
        ("sigma: {", "sigm: {", "Did you mean 'sigma'"),
    ],
)
def test_a_mistake_is_named(edited, old, new, message):
    with pytest.raises(nestla.NestlaError, match=message):
        edited((old, new)).compare(DATA)
