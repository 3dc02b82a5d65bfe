"""What release 0.1.0 saved must keep opening, with the answers that it gave. Nothing in `format-1` may ever change."""

import hashlib
import io
import subprocess
import sys

import pandas as pd
import pytest
from saved_answers import CORPUS, RECORDED, assert_answers_as_released, assert_same, opened, rows_of

import nestla


def test_the_released_files_are_never_regenerated():
    digest, root = hashlib.sha256(), CORPUS.parent
    for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("[!.]*") if path.is_file()):
        digest.update(name.encode() + hashlib.sha256((root / name).read_bytes()).digest())
    assert digest.hexdigest() == "67f1be36cb76002a10b2d38c1eea954d1d5a3a0d5620b79f4944d22c3fe3e544"


@pytest.mark.parametrize("name", RECORDED["files"])
def test_a_released_file_answers_as_it_did_and_again_once_saved_anew(name, tmp_path):
    assert_answers_as_released(name, loaded := opened(name))
    load = nestla.load_posterior if isinstance(loaded, nestla.PosteriorSamples) else nestla.load
    assert_answers_as_released(name, load(loaded.save(tmp_path / "again")))


def test_released_draws_of_competing_risks_give_the_same_incidence():
    pair = nestla.PairedPosteriorSamples(opened("draws_target.npz"), opened("draws_competing.npz"))
    found = pair.cumulative_incidence(rows_of("panel")[:3], RECORDED["incidence"]["times"])
    for key in ("mean", "lower", "upper"):
        assert_same(getattr(found, key), RECORDED["incidence"][key], key)


@pytest.mark.parametrize("run", ["command_run", "pipeline_run"])
def test_a_released_run_directory_predicts_as_it_did(run):
    command = [sys.executable, "-m", "nestla", "predict", CORPUS / run, CORPUS / "rows" / "run.csv"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_same(*(pd.read_csv(io.StringIO(text)).to_dict("list") for text in (printed, RECORDED[run])), run)
