"""Joint models in documents and on the command line."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import simulated
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app

DOCUMENT = """
submodels:
  a: {formula: y ~ x + (1|g)}
  b: {formula: "y ~ z + copy(a, (1|g))", family: poisson}
priors: {"a:sigma": 0.7}
"""
# Only as text are the groups 01 and 1 apart, and b's formula does not say that it reads them.
A, B = (
    simulated(family, 90, groups=8).round(6).assign(g=lambda d: d.g.astype(str).replace("0", "01"))
    for family in ("gaussian", "poisson")
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("nestla.app.runs.directory.report_html", lambda *_: "")  # which is slow, and tested apart
    monkeypatch.chdir(tmp_path)
    Path("joint.yaml").write_text(DOCUMENT)
    A.to_csv("a.csv", index=False)
    B.to_csv("b.csv", index=False)


def run(line):
    return CliRunner().invoke(app, line.split())


def test_the_commands_fit_predict_and_sample_a_table_for_each_submodel():
    submodels = {
        "a": nestla.Submodel(A, "y ~ x + (1|g)"),
        "b": nestla.Submodel(B, "y ~ z + copy(a, (1|g))", family="poisson"),
    }
    joint = nestla.fit_joint(submodels, priors={"a:sigma": 0.7})
    assert run("fit joint.yaml b=b.csv a=a.csv --output run").stdout.startswith(str(joint.summary()))
    assert json.loads(Path("run/summary.json").read_text())["hyperparameters"] == pytest.approx(joint.hyperparameters)
    for found in ("run/b/predictions.csv", io.StringIO(run("predict run/b b.csv").stdout)):
        assert_allclose(pd.read_csv(found)["mean"], joint["b"].predict(B)["mean"])
    assert "Give the directory of one of 'a', 'b'" in run("predict run b.csv").output
    assert run("sample run a.csv b=b.csv --samples 20 --warmup 20 --output draws.npz").exit_code == 0
    assert nestla.load_posterior("draws.npz")["b"].n_draws == 40


@pytest.mark.parametrize("tables", ["a=a.csv", "a.csv b.csv", "a=a.csv a=b.csv", "a=a.csv b=b.csv c=b.csv"])
def test_each_submodel_needs_one_table(tables):
    result = run(f"fit joint.yaml {tables} --output run")
    assert result.exit_code == 2
    assert "a=FILE b=FILE" in result.output


def test_one_table_serves_all_the_submodels():
    model = nestla.load_model("joint.yaml")
    assert model.fit(B.to_dict("list")).hyperparameters == pytest.approx(model.fit({"a": B, "b": B}).hyperparameters)
    with pytest.raises(nestla.DataContractError, match="a table for each of 'a', 'b', not for 'a', 'c'"):
        model.fit({"a": A, "c": B})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("copy(a, (1|g))", "copy(a, (1|h))", "'a' has no term"),
        ("family: poisson", "method: ml", r"submodels\.b.*belongs beside 'submodels'"),
        ("  b:", "  b/c:", "'b/c' must be letters"),
    ],
)
def test_a_mistake_in_a_document_is_found_without_the_data(old, new, message):
    Path("joint.yaml").write_text(DOCUMENT.replace(old, new))
    with pytest.raises(nestla.ConfigurationError, match=message):
        nestla.load_model("joint.yaml")
