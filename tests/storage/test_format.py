"""Format 2 describes a model, and not the code that fitted it."""

import ast
import inspect
import math
import re
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from saved_answers import CORPUS, RECORDED, assert_answers_as_released, opened, rows_of
from saved_examples import TABLE

import nestla
from nestla.families.base import Family
from nestla.numerics.design import columns
from nestla.storage import format_1
from nestla.storage.archive import SCHEMAS, read_archive, read_document, write_document
from nestla.storage.schema import NUMBER, Record, records_in
from nestla.terms.base import Block, Term

HERE = Path(__file__).parent
RECORDS = records_in(*SCHEMAS.values())
RELEASED = {CORPUS / name: entry["kind"] for name, entry in RECORDED["files"].items()} | {
    path: "posterior" if path.stem in ("posterior", "joint") else "model" for path in CORPUS.parent.glob("*.npz")
}


def kinds_in(plain):
    if isinstance(plain, dict):
        yield plain["kind"]
    for item in plain.values() if isinstance(plain, dict) else plain if isinstance(plain, list) else ():
        yield from kinds_in(item)


def assert_within(upgraded, written):
    """The fields that the format has gained since are only in the second."""
    if isinstance(upgraded, dict):
        for key, item in upgraded.items():
            assert_within(item, written[key])
    elif isinstance(upgraded, list):
        for pair in zip(upgraded, written, strict=True):
            assert_within(*pair)
    else:
        assert_equal(written, upgraded)


def test_upgrading_gives_the_document_that_saving_does():
    for path, kind in RELEASED.items():
        assert_within(read_document(path, kind), SCHEMAS[kind].write(read_archive(path, kind)))


def test_the_upgrade_imports_nothing_of_ours():
    program = f"import runpy, sys; runpy.run_path({format_1.__file__!r}); assert 'nestla' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    imports = (
        n for n in ast.walk(ast.parse(inspect.getsource(format_1))) if isinstance(n, ast.Import | ast.ImportFrom)
    )
    assert not [node for node in imports if "nestla" in ast.unparse(node) or getattr(node, "level", 0)]


def test_the_released_files_hold_every_kind_that_the_upgrade_writes():
    held = {kind for path, own in RELEASED.items() for kind in kinds_in(read_document(path, own))}
    written = set(re.findall(r'_(?:copy|record|effects)\(\s*"(\w+)"', inspect.getsource(format_1)))
    assert written == held <= {record.name for record in RECORDS}


def test_every_family_term_and_block_can_be_saved():
    classes = {
        kind
        for package in map(import_module, ("nestla.families", "nestla.terms"))
        for found in walk_packages(package.__path__, f"{package.__name__}.")
        for _, kind in inspect.getmembers(import_module(found.name), inspect.isclass)
        if issubclass(kind, Family | Term | Block)
    }
    # These only serve while a joint model is bound or a posterior is averaged, and no fitted model holds one.
    classes = {kind for kind in classes if kind.__name__ not in ("CopyCall", "_AllMembers", "SinceEntry")}
    leaves = {kind for kind in classes if not set(kind.__subclasses__()) & classes}
    assert len(leaves) > 60
    assert not leaves - {record.of for record in RECORDS}


def test_kinds_are_distinct_and_all_names_are_plain_lower_case():
    kinds = [record.name for record in RECORDS]
    assert len(kinds) == len(set(kinds))
    assert all(re.fullmatch(r"[a-z][a-z0-9_]*", name) for record in RECORDS for name in (record.name, *record.fields))
    assert not any("kind" in record.fields for record in RECORDS)


def test_the_manual_has_the_schema_as_it_is():
    docs = HERE.parents[1] / "docs"
    page = runpy.run_path(str(docs / "write_format.py"))["page"]()
    assert (docs / "file-format.md").read_text("utf-8") == page, "Run docs/write_format.py."


def test_renaming_attributes_and_classes_breaks_no_file(tmp_path):
    names = [name for name in RECORDED["files"] if not name.startswith("random")]
    for index, name in enumerate(names):
        opened(name).save(tmp_path / str(index))
    done = subprocess.run([sys.executable, HERE / "renamed.py", tmp_path, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 150  # names that were changed


@pytest.mark.parametrize("small_block", [0, 10, 1000])
@pytest.mark.parametrize("name", ["aliased_sparse.npz", "constrained.npz", "integrated_sparse.npz", "draws_nuts.npz"])
def test_a_file_does_not_depend_on_the_engines_order_of_columns(name, small_block, monkeypatch, tmp_path):
    monkeypatch.setattr(columns, "_SMALL_BLOCK", small_block)
    assert_answers_as_released(name, loaded := opened(name))
    path = loaded.save(tmp_path / "reordered")
    monkeypatch.undo()
    assert_answers_as_released(name, type(loaded).load(path) if name.startswith("draws") else nestla.load(path))


def changed(name, change, folder):
    change(document := read_document(CORPUS / name, "model"))
    return nestla.load(write_document(folder / "changed.npz", "model", document))


def test_the_vague_prior_is_that_of_the_file(tmp_path):
    """Each coefficient that the data determine pays for a prior ten times as wide with log 10."""
    model, wider = (
        opened("cause.npz"),
        changed("cause.npz", lambda d: d["specification"].update(vague_sd=1e4), tmp_path),
    )
    lost = model.log_marginal_likelihood - wider.log_marginal_likelihood
    assert_allclose(lost, len(model.summary().fixed_effects) * math.log(10), rtol=1e-5)


def test_the_floor_under_sigma_is_that_of_the_file(tmp_path):
    name, rows = "small_groups_scale.npz", rows_of("panel")
    raised = changed(name, lambda d: d["specification"]["responses"][0]["family"].update(sigma_floor=0.51), tmp_path)
    variance = read_document(CORPUS / name, "model")["learned_state"]["responses"][0]["variance"]
    assert_allclose(raised.predict(rows).sigma - opened(name).predict(rows).sigma, 0.5 * math.sqrt(variance))


def test_a_file_of_several_responses_is_refused_for_now(tmp_path):
    def double(document):
        for part in ("specification", "learned_state"):
            document[part]["responses"] *= 2

    with pytest.raises(nestla.ConfigurationError, match="reads one response"):
        changed("cause.npz", double, tmp_path)


def test_a_file_that_lacks_an_optional_field_gets_its_default():
    record = Record(
        "point", complex, lambda f: complex(f["x"], f["y"]), x=NUMBER(np.real), y=NUMBER(np.imag, default=2)
    )
    assert record.read({"kind": "point", "x": 1}) == 1 + 2j
    assert record.read(record.write(1 + 3j)) == 1 + 3j


def test_the_trace_is_saved_and_a_released_file_has_none(tmp_path):
    model = nestla.fit(TABLE, "y ~ s(x, k=5)")
    assert model._fit.trace
    assert_equal(nestla.load(model.save(tmp_path / "model"))._fit.trace, model._fit.trace)
    assert opened("cause.npz")._fit.trace == ()


@pytest.mark.parametrize("formula", ["y ~ z + ar1(month) + (1|g)", "y ~ s(x, k=5) + (1 + z|g)"])
def test_a_loaded_model_needs_no_hint_to_draw_its_hyperparameters_as_before(formula, tmp_path):
    model, run = nestla.fit(TABLE, formula), {"samples": 20, "method": "laplace", "hyperparameters": "integrate"}
    loaded = nestla.load(model.save(tmp_path / "model"))
    assert_array_equal(loaded.sample(TABLE, **run).samples, model.sample(TABLE, **run).samples)
