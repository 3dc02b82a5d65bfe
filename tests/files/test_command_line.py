import gzip
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import simulated
from typer.testing import CliRunner

import nestla
from nestla.cli import app

FORMULA = "y ~ x + place + code + day + (1|g)"
DATA = simulated(rows=80, groups=6).round(4).assign(
    x=lambda d: (2000 * d.x).round(1),
    place=lambda d: d.f.map({"a": "Zürich", "b": "Genève, GE", "c": "Bern"}),
    code=lambda d: d.w.map({1: "01", 2: "010", 3: "1"}),
    day=lambda d: pd.Timestamp("2021-03-01") + pd.to_timedelta(d.t, "D"),
)[["x", "place", "code", "day", "g", "y"]]  # fmt: skip
CLEAN = DATA.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def run(tmp_path):
    def run(content, *options, name="data.csv", formula=FORMULA):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(
            app,
            ["fit", "--formula", formula, str(tmp_path / name), "--output", str(tmp_path / "runs" / "one"), *options],
        )

    return run


def test_a_run_prints_the_summary_and_writes_the_results(run, tmp_path):
    data = pd.concat([DATA, DATA[:2].assign(y=np.nan, place=["Bern", "Basel"])], ignore_index=True)
    model, result, output = (
        nestla.fit(data, FORMULA),
        run(data.to_parquet(), name="data.parquet"),
        tmp_path / "runs" / "one",
    )
    assert (
        result.stdout == f"{model.summary()}\n\nengine=exact_gaussian "
        f"log_marginal_likelihood={model.log_marginal_likelihood:.6f}\n"
    )
    predictions = pd.read_csv(output / "predictions.csv", index_col="row")
    assert_allclose(predictions, model.predict(data[:81], interval=0.95).reindex(range(82)))
    posterior, summary = (dict(np.load(output / "posterior.npz")), json.loads((output / "summary.json").read_text()))
    assert summary["labels"] == [row["name"] for row in model.summary().coefficients]
    assert_allclose(posterior["covariance"].diagonal(), model.latent_marginals().variance)
    assert json.loads((output / "resolved_config.json").read_text())["family"] == "gaussian"


SAVED = {
    "clean": [CLEAN],
    "excel": ["\ufeff" + CLEAN.replace("\n", "\r\n")],
    "tabs": [DATA.to_csv(index=False, sep="\t")],
    "decimal commas": [DATA.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")],
    "title and gaps": ["Trial of 2021,,,,,\nby x\n\n" + CLEAN.replace("\n", "\n,,,,,\n  \n", 3)],
    "spaces": [CLEAN.replace("Bern", " Bern ").replace("x,", " x ,")],
    "american dates": [DATA.to_csv(index=False, date_format="%m/%d/%Y")],
    "windows encoding": [CLEAN.encode("cp1252"), "--encoding", "cp1252"],
}


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them_give_the_same_fit(run, saved):
    assert run(*SAVED[saved]).stdout.startswith(str(nestla.fit(DATA, FORMULA).summary()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DATA[DATA.day.dt.day < 13].to_csv(index=False, date_format="%d/%m/%Y"), "--date-format"),
        (DATA.assign(x=DATA.x.map("{:,}".format)).to_csv(index=False), "plain numbers"),
        (
            DATA.assign(x=DATA.x.map("{:,.0f}".format).str.replace(",", ".")).to_csv(index=False, sep=";", decimal=","),
            "'x'",
        ),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN + "1,2\n", "Expected 6 columns, got 2"),
        (CLEAN.replace("place", "Place"), "Did you mean 'Place'"),
        (CLEAN.splitlines()[0] + "\n", "no rows"),
        ("", "cannot be read"),
    ],
    ids=range(8),
)
def test_an_unclear_file_is_an_error_that_leaves_nothing_behind(run, tmp_path, content, message):
    result = run(content)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


def test_existing_output_is_left_untouched(run, tmp_path):
    run(CLEAN)
    before = (tmp_path / "runs" / "one" / "summary.json").read_text()
    assert "already exists" in run(CLEAN, formula="y ~ 1").stderr
    assert (tmp_path / "runs" / "one" / "summary.json").read_text() == before


def test_a_failed_write_leaves_no_directory(run, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pyarrow.csv.write_csv", full_disk)
    assert "No space left" in run(CLEAN).stderr
    assert list((tmp_path / "runs").iterdir()) == []


def test_a_usage_error_exits_with_2():
    assert CliRunner().invoke(app, ["fit", "data.csv"]).exit_code == 2


@pytest.mark.parametrize("spelling", ["1.{}", "10000000000000000000{}"])
def test_labels_that_look_like_one_number_stay_apart(run, tmp_path, spelling):
    data = DATA.assign(g=[spelling.format(1 + row % 10) for row in range(80)])
    run(gzip.compress(data.to_csv(index=False).encode()), name="data.csv.gz")
    assert len(nestla.load(tmp_path / "runs" / "one" / "model.npz").random_effects("g")) == 10
