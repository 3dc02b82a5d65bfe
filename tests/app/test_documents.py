import io
import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app
from nestla.app.documents.vocabulary import EFFECT_TYPES, FAMILY_TYPES, PRIOR_TYPES
from nestla.parameters.declared import ESTIMATE

EXAMPLES = Path(__file__).parents[2] / "examples"
PANEL = EXAMPLES / "synthetic_panel"
DATA = pd.read_csv(PANEL / "data.csv", dtype={"store": str})
GRAPH = {"01": ["02"], "02": ["01", "03"], "03": ["02", "04"], "04": ["03", "05"], "05": ["04"]}
HEAD = "response: y\nlikelihood: poisson\n"


@pytest.fixture(autouse=True)
def _in_a_directory_with_a_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("map.json").write_text(json.dumps(GRAPH))


def loaded(text):
    Path("model.yaml").write_text(text)
    return nestla.load_model("model.yaml")


def effect(text):
    return f"{HEAD}predictor: {{effects: [{{name: e, {text}}}]}}"


def command(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_document_is_the_model_that_python_builds():
    precision = "{initial: 1e-6, prior: {type: pc_precision, upper_sd: 1, alpha: 0.01}}"
    model = loaded(
        effect(f"type: bym2, index: r, graph: {{010: [NO], NO: [010]}}, phi: estimate, precision: {precision}")
    )
    declared = nestla.Hyperparameter("e.precision", 1e-6, nestla.PCPrecision(1, 0.01))
    areal = nestla.BYM2("e", "r", {"010": ["NO"], "NO": ["010"]}, declared, ESTIMATE)
    assert model == nestla.LGM("y", nestla.Poisson(), nestla.Fixed("1") + areal)
    assert {"gaussian", "pc_precision", "pc_bym2_phi"} <= set(PRIOR_TYPES)


@pytest.mark.parametrize(
    "key", ["gaussian", "binomial", "nbinomial", "student_t", "tweedie", "zero_inflated_nbinomial", "ordinal"]
)
def test_a_family_loads(key):
    more = {"gaussian": "sigma: estimate", "binomial": "trials: n", "ordinal": "levels: [a, b]"}.get(key, "")
    assert (
        type(loaded(f"response: y\nlikelihood: {{family: {key}, {more}}}\npredictor: {{}}").likelihood)
        is FAMILY_TYPES[key]
    )


@pytest.mark.parametrize(
    ("key", "keys"),
    {
        **dict.fromkeys(["iid", "rw1", "rw2"], "index: t"),
        **dict.fromkeys(["proper_car", "sar"], "index: r, graph_file: map.json, rho: 0.5"),
        "ar1": "index: t, group: g, rho: {initial: 0.3, transform: logit}",
        "seasonal": "index: t, period: 12",
        "besag": "index: r, graph_file: map.json, scale: false",
        "spacetime": "space: r, time: t, graph_file: map.json",
        "matern": "coordinates: [a, b], range: estimate",
        **dict.fromkeys(["midas", "midas_parametric"], "columns: [a, b, c, d]"),
        "dynamicspatialpanel": "unit: r, time: t, rho: 0.3, graph_files: {2020: map.json, 2021: map.json}",
    }.items(),
)
def test_an_effect_loads(key, keys):
    assert type(loaded(effect(f"type: {key}, {keys}")).predictor.effects[1]) is EFFECT_TYPES[key]


MISTAKES = {
    "Did you mean 'precision'": effect("type: iid, index: g, precison: 1"),
    "Did you mean 'besag'": effect("type: besg"),
    "'index' is required": effect("type: iid"),
    "'index' must be text": effect("type: iid, index: [g]"),
    "must be a number, 'estimate'": effect("type: iid, index: g, precision: true"),
    r"effects\[0\].*precision": effect("type: iid, index: g, precision: -1"),
    "not both": effect("type: besag, index: g, graph: {}, graph_file: map.json"),
    "absent.json": effect("type: besag, index: g, graph_file: absent.json"),
    "'sigma' is required": "response: y\nlikelihood: gaussian\npredictor: {}",
    "line 3: the key 'response' is repeated": HEAD + "response: z",
    "tags": "response: !!python/name:len",
    "expected keys": "",
    "line 2": "a: [\n",
    "nest": "[" * 25 + "]" * 25,
    "nest(s|ing)": "[" * 10_000,
    "no finished value": "a: &a [*a]",
    "100 aliases": "a: &a 1\nb: [" + "*a, " * 101 + "]",
    "200,000 values": "a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)),
    "bytes": "#" * 1_000_001,
    "In 'model.yaml'": "formula: y ~ x +",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(nestla.ConfigurationError, match=message):
        loaded(MISTAKES[message])


@pytest.mark.parametrize("name", ["synthetic_panel", "count_regression"])
def test_an_example_runs_and_its_resolved_config_is_the_same_model(name):
    config, data = EXAMPLES / name / "config.yaml", EXAMPLES / name / "data.csv"
    printed, direct = command("fit", config, data, "--output", "run"), nestla.load_model(config).fit(pd.read_csv(data))
    assert printed.stdout.endswith(f"log_marginal_likelihood={direct.log_marginal_likelihood:.6f}\n")
    assert_allclose(pd.read_csv("run/predictions.csv").fitted_mean, direct.fitted_mean, rtol=1e-6)
    assert nestla.load_model("run/resolved_config.json") == nestla.load_model(config)
    assert "already exists" in command("fit", config, data, "--output", "run", code=1).stderr


def test_a_pipeline_takes_any_table_and_writes_no_spreadsheet_formula():
    data = DATA.replace({"store": {"01": "=1+1"}})
    result = nestla.Pipeline.from_yaml(PANEL / "config.yaml").run(data.to_dict("list"), "run")
    assert set(pd.read_csv("run/predictions.csv", dtype=str).store) == {"'=1+1", "02", "03", "04", "05"}
    assert json.loads(Path("run/summary.json").read_text())["labels"] == list(result.labels)


def test_a_document_can_integrate():
    model = loaded(
        "response: sales\nlikelihood: {family: gaussian, sigma: estimate}\npredictor: {}\nhyperparameters: integrate"
    )
    assert model.fit(DATA).engine == "inla"


def test_a_formula_with_a_graph_is_the_same_from_a_document_and_from_options():
    formula = "sales ~ promo + besag(store, graph=map)"
    model = loaded(f"formula: {formula}\ngraphs: {{map: map.json}}\nhyperparameters: integrate").fit(DATA)
    options = ["--formula", formula, "--graph", "map=map.json", "--hyperparameters", "integrate"]
    assert "engine=inla" in command("fit", *options, PANEL / "data.csv", "--output", "run").stdout
    printed = command("predict", "run/model.npz", PANEL / "data.csv", "--keep", "store").stdout
    table = pd.read_csv(io.StringIO(printed), dtype={"store": str})
    assert_allclose(table["mean"], model.predict(DATA)["mean"])
    assert list(table.store) == list(DATA.store)


def test_a_code_finds_its_level_in_a_file_whose_codes_all_look_like_numbers():
    data = DATA.replace({"store": {"05": "15"}})
    result = nestla.Pipeline.from_yaml(PANEL / "config.yaml").run(data, "run")
    data[-3:].to_csv("new.csv", index=False)
    command("predict", "run/model.npz", "new.csv", "--output", "out.csv")
    assert_allclose(pd.read_csv("out.csv").fitted_mean, result.fitted_mean[-3:])


def test_draws_are_saved():
    command("fit", PANEL / "config.yaml", PANEL / "data.csv", "--output", "run")
    command("sample", "run/model.npz", PANEL / "data.csv", "--output", "new/draws.npz", "--samples", 500, "--chains", 2)
    assert nestla.load_posterior("new/draws.npz").n_draws == 1000


@pytest.mark.parametrize(
    ("words", "code"),
    [("fit a.csv", 2), ("fit a.yaml a.csv --family poisson", 2), ("fit --formula y~x a.csv --graph g", 2),
     ("fit a.yaml a.csv", 1), ("predict map.json a.csv", 1), ("sample a.npz a.csv", 1)],
)  # fmt: skip
def test_a_wrong_command_has_its_exit_code(words, code):
    assert command(*words.split(), "--output", "out.npz", code=code).stderr.splitlines()[-1].startswith("Error: ")


def test_padded_codes_match_a_graph_that_numbers_its_nodes():
    Path("map.graph").write_text("5  1 1 2  2 2 1 3  3 2 2 4  4 2 3 5  5 1 4")
    words = ["fit", "--formula", "sales ~ besag(store, graph=map)", PANEL / "data.csv", "--graph"]
    numbered = command(*words, "map=map.graph", "--output", "a").stdout
    assert numbered == command(*words, "map=map.json", "--output", "b").stdout
    assert (
        "Did you mean 'store'" in command("predict", "a/model.npz", PANEL / "data.csv", "--keep", "stor", code=1).stderr
    )


def test_the_levels_of_a_fixed_factor_that_look_like_one_number_stay_apart():
    DATA.assign(g=DATA.promo.map({0: "1.1", 1: "1.10"})).to_csv("data.csv", index=False)
    loaded("response: sales\nlikelihood: {family: gaussian, sigma: 1}\npredictor: {fixed: C(g)}")
    assert "C(g)[T.1.10]" in command("fit", "model.yaml", "data.csv", "--output", "run").stdout
    command("predict", "run/model.npz", "data.csv", "--output", "out.csv")
    assert_allclose(pd.read_csv("out.csv").fitted_mean, pd.read_csv("run/predictions.csv").fitted_mean)
