"""The examples and the manual's code run, its links lead somewhere, and its reference is current.

What needs Spark runs in tests/spark.
"""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from support import require_same_output
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for pattern in ("README.md", "docs/*.md", "examples/**/README.md")
    for page in sorted(ROOT.glob(pattern))
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for own, code in BLOCK.findall(PAGES[page]) if own == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    """A directory that looks like the root of a clone, and can be written to."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    "script",
    sorted(set(ROOT.glob("examples/*/*.py")) - set(ROOT.glob("examples/*/*_spark.py"))),
    ids=lambda path: path.parent.name,
)
def test_an_example_prints_its_summary(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert "Fixed effects" in capsys.readouterr().out


def test_every_block_is_of_a_kind_that_is_run_or_is_marked_as_text():
    assert {language for text in PAGES.values() for language, _ in BLOCK.findall(text)} <= {
        "python",
        "yaml",
        "sh",
        "text",
    }


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_of_a_page_runs_and_prints_what_the_page_shows(page):
    require_same_output(PAGES[page], runpy.run_path(str(ROOT / "docs/write_outputs.py"))["rerun"](PAGES[page], False))


@pytest.mark.parametrize("document", [block for page in PAGES for block in blocks(page, "yaml")], ids=lambda _: "")
def test_a_yaml_block_runs_on_a_table_with_its_columns(document, rng):
    unit, time = np.divmod(np.arange(96), 12)
    level = np.sin(unit) + np.sin(time / 2)
    wards = {"ward": unit, "week": time, "temperature": rng.normal(size=96), "log_population": 2.0}
    stores = {"store": unit, "month": time, "promo": rng.integers(2, size=96), "sales": rng.normal(level)}
    table = pd.DataFrame(wards | stores | {"admissions": rng.poisson(rng.gamma(5, np.exp(level + 1)))})
    Path("wards.json").write_text(json.dumps({ward: [(ward - 1) % 8, (ward + 1) % 8] for ward in range(8)}))
    Path("model.yaml").write_text(document)
    assert np.isfinite(nestla.Pipeline.from_yaml("model.yaml").run(table, "run").log_marginal_likelihood)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_of_a_page_succeed(page):
    """The targets of make, and scripts, need only exist: they build environments or have tests of their own."""
    targets = re.findall(r"[\w-]+", *re.findall(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text()))
    for line in "".join(blocks(page, "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["nestla", *arguments]:
                result = CliRunner().invoke(app, arguments)
                assert result.exit_code == 0, result.output
            case ["make", target, *_]:
                assert target in targets
            case ["python", script, *_]:
                assert (ROOT / script).exists()
            case _:
                pytest.fail(f"Nothing checks '{line}'.")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page])):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text("utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_readme_and_the_site_list_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and page not in (ROOT / "mkdocs.yml").read_text()] == []
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in PAGES["README.md"]] == []


def test_the_reference_is_that_of_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["reference"]()
    assert written == PAGES["docs/api.md"], "Run `make docs`, or `python docs/write_api.py`."
