"""Each class of model, from options and from a document, through its saved file to predictions."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import simulated
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app

RNG = np.random.default_rng(2)
DATA = simulated(rows=200)[["x", "f", "y"]].assign(
    t=lambda d: RNG.weibull(1.5, 200) * np.exp(-d.x),
    entry=lambda d: d.t * RNG.uniform(0, 0.3, 200),
    event=RNG.binomial(1, 0.7, 200),
    score=RNG.normal(size=200),
)
SURVIVAL = "Surv(entry, t, event) ~ x + f"
MODELS = {
    "spline": {"formula": SURVIVAL},
    "weibull": {"formula": SURVIVAL, "survival_likelihood": "weibull"},
    "cox": {"formula": SURVIVAL, "survival_likelihood": "cox"},
    "location-scale": {"formula": SURVIVAL, "survival_likelihood": "location-scale", "noise_formula": "x"},
    "latent": {"formula": SURVIVAL, "survival_likelihood": "latent", "baseline_target": "gompertz", "frailty_sd": 0.5},
    "slope": {
        "formula": "event ~ x",
        "family": "bernoulli-marginal-slope",
        "z_column": "score",
        "logslope_formula": "f",
    },
    "flexible": {"formula": "y ~ x + f", "family": "gaussian", "flexible_link": True},
    "transformation": {"formula": "t ~ x", "transformation_normal": True},
    "ordinal": {"formula": "round(y) ~ x", "family": "ordinal"},
}


@pytest.fixture(autouse=True)
def _in_a_directory_with_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)


def command(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("name", MODELS)
def test_options_and_documents_give_the_model_of_python(name, monkeypatch):
    keywords = MODELS[name]
    model = nestla.fit(DATA, **keywords)
    options = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in keywords.items()]
    printed = command("fit", *options, "data.csv", "--output", "run")
    assert printed.startswith(str(model.summary()))
    assert "could not be made" not in Path("run/report.html").read_text("utf-8")
    monkeypatch.setattr("nestla.app.runs.directory.report_html", lambda *_: "")  # for speed
    assert command("fit", "run/resolved_config.json", "data.csv", "--output", "again") == printed
    written, expected = pd.read_csv("run/predictions.csv", index_col="row"), model.predict(DATA, interval=0.95)
    assert_allclose(pd.read_csv(io.StringIO(command("predict", "run/model.npz", "data.csv")), index_col="row"), written)
    if keywords["formula"] == SURVIVAL:
        assert_allclose(written[["eta", "median_time"]].T, [expected.linear_predictor, expected.quantile(0.5)])
    else:
        assert_allclose(written, expected)


def test_curves_are_predicted_at_given_times_for_rows_with_no_outcome():
    command("fit", "--formula", SURVIVAL, "data.csv", "--output", "run")
    DATA[["x", "f"]][:3].to_csv("new.csv", index=False)
    curves = pd.read_csv(io.StringIO(command("predict", "run/model.npz", "new.csv", "--times", "0.5,1", "--keep", "f")))
    assert curves[["row", "f", "time"]].values.tolist() == [[i, DATA.f[i], t] for i in range(3) for t in (0.5, 1)]
    assert_allclose(curves.survival, nestla.fit(DATA, SURVIVAL).predict(DATA[:3]).survival_at([0.5, 1]).ravel())
    assert command("predict", "run", "new.csv").startswith('"row","median_time"\n')


def test_a_document_names_the_columns_of_a_survival_likelihood():
    likelihood = {"family": "weibullsurv", "event": "event", "entry": "entry", "shape": 1.5}
    Path("model.yaml").write_text(json.dumps({"response": "t", "likelihood": likelihood, "predictor": {"fixed": "x"}}))
    DATA.to_csv("commas.csv", sep=";", decimal=",")
    command("fit", "model.yaml", "commas.csv", "--output", "run")
    expected = nestla.LGM("t", nestla.WeibullSurv("event", 1.5, "entry"), nestla.Fixed("x")).fit(DATA)
    assert_allclose(pd.read_csv("run/predictions.csv").fitted_mean, expected.fitted_mean)
