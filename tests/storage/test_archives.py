import json
import subprocess
import sys
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import saved_examples
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from saved_examples import TABLE, answers
from support import RESPONSES, simulated

import nestla
from nestla.storage.archive import FORMAT_VERSION, checksum

HERE = Path(__file__).parent
MODEL = HERE / "format-1" / "model.npz"


def opened(path):
    return (nestla.load_posterior if path.stem in ("posterior", "joint") else nestla.load)(path)


def rewritten(path, change, forge_checksum=True):
    with np.load(MODEL) as saved:
        arrays = dict(saved)
    header = json.loads(arrays["nestla"].tobytes())
    change(header, arrays)
    arrays["nestla"], stored = np.frombuffer(json.dumps(header).encode(), np.uint8), arrays.pop("checksum")
    np.savez(path, checksum=checksum(arrays) if forge_checksum else stored, **arrays)
    return path


@pytest.mark.parametrize("path", sorted(HERE.glob("format-1/*.npz")), ids=lambda path: path.stem)
def test_the_first_fixtures_keep_opening_and_can_be_saved_anew(path, tmp_path):
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]
    for loaded in (opened(path), opened(opened(path).save(tmp_path / path.name))):
        assert_allclose(answers(loaded), expected, rtol=1e-6, atol=1e-9)


def test_a_round_trip_changes_nothing(tmp_path):
    for name, fitted in saved_examples.fits().items():
        loaded = opened(opened(fitted.save(tmp_path / name)).save(tmp_path / name))
        assert type(loaded) is type(fitted)
        assert_array_equal(answers(loaded), answers(fitted))
        assert str(loaded.summary()) == str(fitted.summary())


@pytest.mark.parametrize("zone", ["Europe/Paris", "dateutil/Europe/Paris", "UTC+05:30"])
def test_any_kind_of_time_zone_or_number_is_saved(zone, tmp_path):
    data = TABLE.assign(day=pd.date_range("2020-03-20", periods=15, tz=zone)[np.arange(90) // 6])
    model = nestla.fit(data, "y ~ rw1(day)", priors={"sigma": Fraction(3, 2)})
    before, after = (each.term_effects("rw1(day)") for each in (model, nestla.load(model.save(tmp_path / "model"))))
    assert list(after.day) == list(before.day)
    assert_allclose(after.estimate, before.estimate, atol=1e-12)


def test_a_file_that_was_edited_is_refused(tmp_path):
    changes = [
        lambda header, _: header["content"]["dict"].pop(),
        lambda _, arrays: arrays.update(a3=arrays["a3"] + 1),
        lambda _, arrays: arrays.update(a3=arrays["a3"][None]),
        lambda _, arrays: arrays.update(a3=arrays["a4"], a4=arrays["a3"]),
    ]
    for change in changes:
        with pytest.raises(nestla.ConfigurationError, match="changed after nestla saved it"):
            nestla.load(rewritten(tmp_path / "edited.npz", change, forge_checksum=False))
    assert nestla.load(rewritten(tmp_path / "repacked.npz", lambda *_: None, forge_checksum=False)).formula


@pytest.mark.parametrize("family", RESPONSES)
def test_a_loaded_model_samples_the_same_and_holds_no_rows(family, tmp_path):
    data = simulated(family, rows=20_000)
    model = nestla.fit(data, "y ~ z + s(x, k=6)", family=family)
    fewer = nestla.fit(data[:1000], "y ~ z + s(x, k=6)", family=family)
    model._fit.trace = fewer._fit.trace = ()  # whose lengths follow the searches
    path, shorter = model.save(tmp_path / "model.v1"), fewer.save(tmp_path / "shorter")
    assert (path.name, path.stat().st_size < shorter.stat().st_size + 500) == ("model.v1.npz", True)
    run = {"samples": 100, "warmup": 20}
    assert_array_equal(
        nestla.load(tmp_path / "model.v1").sample(data[:500], **run).samples, model.sample(data[:500], **run).samples
    )


def test_a_fresh_process_predicts_the_same():
    row = {"x": [0.5], "z": [0.5], "f": ["a"], "g": [1]}
    call = f"nestla.load({str(MODEL)!r}).predict({row}, exclude=['band', 'rw2(month)'])"
    done = subprocess.run([sys.executable, "-c", f"import nestla; print({call})"], capture_output=True, check=True)
    assert done.stdout.decode().strip() == str(eval(call))


def test_members_that_need_the_rows_say_so():
    with pytest.raises(nestla.DataContractError, match=r"predict\(data\)"):
        _ = nestla.load(HERE / "format-1" / "result.npz").fitted_mean


def test_a_prior_of_ones_own_is_saved_by_its_description(tmp_path):
    class Flat:
        def logpdf(self, value):
            return 0.0

    model = nestla.fit(TABLE, "y ~ x", priors={"sigma": Flat()})
    assert str(nestla.load(model.save(tmp_path / "model")).summary()) == str(model.summary())


def test_bad_files_get_clear_errors(tmp_path):
    path = tmp_path / "bad.npz"
    for content in (b"", b"x,y\n1,2\n", MODEL.read_bytes()[:5000]):
        path.write_bytes(content)
        with pytest.raises(nestla.ConfigurationError, match="cut short or damaged"):
            nestla.load(path)
    with pytest.raises(nestla.ConfigurationError, match="newer format"):
        nestla.load(rewritten(path, lambda header, _: header.update(format=FORMAT_VERSION + 1)))
    with pytest.raises(nestla.ConfigurationError, match=r"holds a model, not a posterior"):
        nestla.load_posterior(MODEL)


def test_a_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    changes = [lambda _, arrays: arrays.update(a0=np.array([Trap()]))]
    changes += [
        lambda header, _, name=name: header.update(content={"object": [name, {"dict": []}]})
        for name in ("Path", "os.system")
    ]
    for change in changes:
        with pytest.raises(nestla.ConfigurationError):
            nestla.load(rewritten(tmp_path / "bad.npz", change, forge_checksum=change is not changes[0]))
    assert not (tmp_path / "sprung").exists()


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.binary(max_size=4), st.integers(0, 6))
def test_any_damage_to_the_bytes_is_noticed_or_harmless(place, inserted, removed):
    content = MODEL.read_bytes()
    place = place % len(content) if place % 2 else len(content) - place % 8000  # the zip's directory is at its end
    with suppress(nestla.NestlaError):
        damaged = nestla.load(content[:place] + inserted + content[place + removed :])
        assert damaged.log_marginal_likelihood == nestla.load(MODEL).log_marginal_likelihood
