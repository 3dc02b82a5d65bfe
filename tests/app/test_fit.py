import gzip
import inspect
import io
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import simulated
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app
from nestla.app.documents.formula import KEYWORDS
from nestla.data.files.cells import Reading
from nestla.data.files.tables import read_table

FORMULA = "y ~ x + place + code + day + (1|g)"
DATA = simulated(rows=80, groups=6).round(4).assign(
    x=lambda d: (2000 * d.x).round(1),
    place=lambda d: d.f.map({"a": "Zürich", "b": "Genève, GE", "c": "Bern"}),
    code=lambda d: d.w.map({1: "01", 2: "010", 3: "1"}),
    day=lambda d: pd.Timestamp("2021-03-01") + pd.to_timedelta(d.t, "D"),
)[["x", "place", "code", "day", "g", "y"]]  # fmt: skip
CLEAN = DATA.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("nestla.app.runs.directory.report_html", lambda *_: "")  # which is slow, and tested apart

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


def workbook(header_row=0, **sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False, startrow=header_row, startcol=header_row)
            if header_row:
                writer.sheets[name]["A1"] = "Trial of 2021"
    return file.getvalue()


def dated(spelling, data=DATA):
    return data.to_csv(index=False, date_format=spelling)


def with_cell(column, text, data=DATA):
    return data.assign(**{column: [text, *data[column].astype(str)[1:]]})


GROUPED = DATA.assign(x=DATA.x.map("{:,}".format))
EARLY = DATA[DATA.day.dt.day < 13]
SAVED = {
    "clean.csv": [CLEAN],
    "excel.csv": ["\ufeff" + CLEAN.replace("\n", "\r\n")],
    "old mac.csv": ["Trial\r" + CLEAN.replace("\n", "\r")],
    "tabs.tsv": [DATA.to_csv(index=False, sep="\t")],
    "unicode text.txt": [DATA.to_csv(index=False, sep="\t").encode("utf-16")],
    "decimal commas.csv": [DATA.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")],
    "comma in a name.csv": [DATA.assign(**{"dose, mg, daily": 1}).to_csv(index=False, sep=";")],
    "decimal commas.tsv": [DATA.to_csv(index=False, sep="\t", decimal=","), "--decimal", ","],
    "thousands.csv": [GROUPED.to_csv(index=False)],
    "thousands points.csv": [
        GROUPED.assign(x=GROUPED.x.str.translate({44: ".", 46: ","})).to_csv(index=False, sep=";", decimal=","),
        *("--thousands", "."),
    ],
    "typeset minus.csv": [CLEAN.replace(",-", ",−")],
    "title and gaps.csv": ["Trial of 2021,,,,,\nby x\n\n" + CLEAN.replace("\n", "\n,,,,,\n  \n", 3)],
    "spaces.csv": [CLEAN.replace("Bern", " Bern ").replace("x,", " x ,").replace(',"', ',  "')],
    "separate accents.csv": [normalize("NFD", CLEAN)],
    "missing responses.csv": [CLEAN + "".join(f"1,Bern,01,2021-03-01,1,{gap}\n" for gap in ("", "NA", " #N/A"))],
    "own missing code.csv": [CLEAN + "1,Bern,01,2021-03-01,1,-99\n", "--missing", "-99"],
    "american dates.csv": [dated("%m/%d/%Y")],
    "short years.csv": [dated("%m/%d/%y")],
    "named months.csv": [dated("%d-%b-%y")],
    "long dates.csv": [dated("%B %d, %Y")],
    "some times.csv": [CLEAN.replace("-03-05", "-03-05T00:00:00")],
    "windows encoding.csv": [CLEAN.encode("cp1252")],
    "dos encoding.csv": [CLEAN.encode("cp850"), "--encoding", "cp850"],
    "packed.csv.gz": [gzip.compress(CLEAN.encode())],
    "indexed.parquet": [DATA.set_index("g").to_parquet()],
    "plain.xlsx": [workbook(data=DATA)],
    "title and notes.XLSX": [workbook(2, notes=pd.DataFrame({"about": ["x", "y"]}), data=DATA)],
    "numbers as text.xlsx": [workbook(data=DATA.astype(str))],
    "two sheets.xlsx": [workbook(old=EARLY, new=DATA), "--sheet", "new"],
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_fit(run, name):
    result = run(*SAVED[name], name=name)
    assert result.stderr == ""
    assert result.stdout.split("\n\n")[1:-2] == str(nestla.fit(DATA, FORMULA).summary()).split("\n\n")[1:-1]
    assert result.stdout.endswith(f"={nestla.fit(DATA, FORMULA).log_marginal_likelihood:.6f}\n")


UNCLEAR = {
    "--date-format '%m/%d/%Y' or '%d/%m/%Y'": dated("%d/%m/%Y", EARLY),
    "--date-format '%m/%d/%y' or '%d/%m/%y'": dated("%d/%m/%y", EARLY),
    "either century": dated("%d/%m/55"),
    "dates such as 2021-03": with_cell("day", "unknown").to_csv(index=False),
    "--decimal or --thousands": DATA.assign(x=DATA.x.map("{:,.0f}".format)).to_csv(index=False),
    "thousands or decimals": DATA.assign(x=DATA.x.map("{:_.0f}".format).str.replace("_", ".")).to_csv(sep=";"),
    "also 'refused' (first in row 0)": with_cell("x", "refused", DATA.assign(x=DATA.g)).to_csv(index=False),
    "<0.5 in row 0": with_cell("x", "<0.5").to_csv(index=False),
    "--encoding": CLEAN.encode("cp850"),
    "line 82 has 2 cells, not 6": CLEAN + "1,2\n",
    "Did you mean 'Place'": CLEAN.replace("place", "Place"),
    "two columns named 'x'": CLEAN.replace("place", "x"),
    "no rows": CLEAN.splitlines()[0],
    "it is empty": "",
    "'old', 'new'. Choose one with --sheet": workbook(old=EARLY, new=DATA),
    "#DIV/0!": workbook(data=with_cell("y", "#DIV/0!")),
}


@pytest.mark.parametrize("message", UNCLEAR)
def test_an_unclear_file_is_an_error_that_leaves_nothing_behind(run, tmp_path, message):
    result = run(UNCLEAR[message], name="data.xlsx" if UNCLEAR[message][:2] == b"PK" else "data.csv")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_date_format_settles_the_order_and_leaves_other_dates_alone(run):
    data, formula = EARLY.assign(start=EARLY.day + pd.to_timedelta(EARLY.g, "D")), "y ~ day + start"
    content = dated("%d/%m/%Y", data.assign(start=data.start.astype(str)))
    assert run(content, "--date-format", "%d/%m/%Y", formula=formula).stdout.startswith(
        str(nestla.fit(data, formula).summary())
    )


@pytest.fixture
def predict(tmp_path):
    def predict(content, *options, model=tmp_path / "runs" / "one"):
        (tmp_path / "new.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(app, ["predict", str(model), str(tmp_path / "new.csv"), *options])
        assert (result.exit_code, result.stderr) == (0, "")
        return pd.read_csv(io.StringIO(result.stdout))["mean"]

    return predict


@pytest.mark.parametrize("formula", ["y ~ (1|g)", "y ~ g", "y ~ C(g)", "y ~ (1|g:one)"])
@pytest.mark.parametrize("levels", [["1.1", "1.10"], ["7", "007"], ["1" * 19 + "2", "1" * 19 + "3"]])
@pytest.mark.parametrize("by_command", [True, False])
def test_new_rows_keep_the_levels_of_the_fit(run, predict, tmp_path, formula, levels, by_command):
    data = DATA.assign(g=[*levels, "a", "b"] * 20, one="k", y=DATA.y + 10 * (np.arange(80) % 4))
    model = nestla.fit(data, formula)
    run(data.to_csv(index=False), formula=formula) if by_command else model.save(tmp_path / "runs/one/model")
    assert_allclose(predict(f"g,one\n{levels[1]},k\n"), model.predict(data[1:2])["mean"])


def test_new_rows_are_read_with_the_options_and_notations_of_the_fit(run, predict, tmp_path):
    data, formula = DATA.assign(place=np.where(DATA.place == "Bern", "Берн", "NA")), "y ~ x + place + day"
    content = data.to_csv(index=False, sep=";", decimal=",", date_format="%d/%m/%Y").encode("cp1251")
    run(content, "--encoding", "cp1251", "--missing", "-99", formula=formula)
    new = pd.DataFrame({"x": 1200, "place": ["Берн", "NA"], "day": pd.Timestamp("2021-03-04")})
    expected = nestla.fit(data, formula).predict(new)["mean"]
    text = "x,place,day\n1.200,Берн,04/03/2021\n1.200,NA,04/03/2021\n"
    moved = nestla.load(tmp_path / "runs/one/model.npz").save(tmp_path / "moved")
    for encoding in ("cp1251", "utf-8"):
        assert_allclose(predict(text.encode(encoding), model=moved), expected)
    assert_allclose(predict(text.replace("04/03", "03/04"), "--date-format", "%m/%d/%Y"), expected)
    assert_allclose(predict(workbook(new=new)), expected)


def test_a_missing_code_of_the_fit_holds_for_new_rows(run, tmp_path):
    run(CLEAN, "--missing", "-99", formula="y ~ x")
    (tmp_path / "new.csv").write_text("x\n-99.0\n5\n")
    printed = CliRunner().invoke(app, ["predict", str(tmp_path / "runs/one"), str(tmp_path / "new.csv")]).stdout
    assert list(pd.read_csv(io.StringIO(printed))["mean"].isna()) == [True, False]


def test_stata_labels_name_the_levels_of_a_covariate_and_leave_the_response_its_codes(run):
    data = DATA.assign(hit=(DATA.y > DATA.y.median()) * 1, place=pd.Categorical(DATA.place))
    data.to_stata(file := io.BytesIO(), version=118, value_labels={"hit": {0: "no", 1: "yes"}})
    result = run(file.getvalue(), name="data.dta", formula="hit ~ place + day")
    assert result.stdout.startswith(str(nestla.fit(data, "hit ~ place + day").summary()))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output_is_one_sentence():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "nestla", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"Error: The output could not be printed: No space left on device.\n")


def test_padded_numbers_serve_as_numbers(run):
    data, formula = DATA.assign(month=np.arange(80) % 12 + 1), "y ~ s(month) + log(month)"
    content = data.assign(month=data.month.map("{:02}".format)).to_csv(index=False)
    assert run(content, formula=formula).stdout.startswith(str(nestla.fit(data, formula).summary()))


def test_levels_that_differ_only_in_case_get_a_warning(run):
    assert "both 'BERN' and 'Bern'" in run(with_cell("place", "BERN").to_csv(index=False)).stderr


def test_further_formulas_and_truncation_are_options(tmp_path, rng):
    x = rng.normal(size=200)
    counts = pd.DataFrame({"x": x, "y": rng.negative_binomial(3, 3 / (3 + np.exp(1 + x / 2)))}).query("y > 0")
    counts.to_csv(path := tmp_path / "counts.csv", index=False)
    options = ["--formula", "y ~ x", "--family", "nbinomial", "--formulas", "phi=x", "--truncation", "0,"]
    result = CliRunner().invoke(app, ["fit", *options, str(path), "--output", str(tmp_path / "run")])
    model = nestla.fit(counts, "y ~ x", family="nbinomial", formulas={"phi": "x"}, truncation=(0, None))
    assert result.stdout.startswith(str(model.summary()))


def test_every_plain_keyword_of_fit_is_a_described_option():
    shown = CliRunner().invoke(app, ["fit", "--help"]).stdout
    for name in inspect.signature(nestla.fit).parameters.keys() - {
        "data",
        "terms",
        "priors",
        "graphs",
        "matrices",
        "max_driver_rows",
    }:
        assert re.search(rf"--{name.replace('_', '-')}\b", shown), name
    assert all(keyword.description for keyword in KEYWORDS.values())


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'xy10,,;\t\n\n\r" .-/é\0', "NA", "1/2/03", "2020-01-13", "1e999"]), max_size=25))
def test_any_text_gives_a_table_or_one_of_our_errors(tmp_path_factory, components):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes("".join(["x", *components]).encode())
    with suppress(nestla.NestlaError):
        assert read_table(path, {"x": False, "y": True}, Reading())[0].shape[1] > 0


def test_existing_output_is_left_untouched(run, tmp_path):
    run(CLEAN)
    before = (tmp_path / "runs" / "one" / "summary.json").read_text()
    assert "already exists" in run(CLEAN, formula="y ~ 1").stderr
    assert (tmp_path / "runs" / "one" / "summary.json").read_text() == before


def test_a_usage_error_exits_with_2(run):
    assert CliRunner().invoke(app, ["fit", "data.csv"]).exit_code == 2
    assert CliRunner().invoke(app, ["predict", "run", "data.csv", "--interval", "95"]).exit_code == 2
    for option in ("--hyperparameters", "--decimal", "--thousands", "--encoding"):
        result = run(CLEAN, option, "other")
        assert (result.exit_code, option in result.stderr) == (2, True)


@pytest.mark.parametrize("spelling", ["1.{}", "10000000000000000000{}"])
def test_labels_that_look_like_one_number_stay_apart(run, tmp_path, spelling):
    data = DATA.assign(g=[spelling.format(1 + row % 10) for row in range(80)])
    run(gzip.compress(data.to_csv(index=False).encode()), name="data.csv.gz")
    assert len(nestla.load(tmp_path / "runs" / "one" / "model.npz").random_effects("g")) == 10
