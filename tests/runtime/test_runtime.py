import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import simulated
from threadpoolctl import threadpool_info

import nestla
from nestla.runtime import progress
from nestla.runtime.threads import parallel_map, running

LONG = simulated("poisson", rows=70_000)


def predictions(threads=None):
    model = nestla.fit(LONG, "y ~ s(x) + (1|g)", family="poisson", threads=threads)
    return model.predict(LONG[:50], interval=0.9).to_numpy()


def test_threads_change_neither_the_answer_nor_the_settings_of_the_process():
    before, expected = threadpool_info(), predictions()
    assert_array_equal(predictions(threads=1), expected)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(predictions, [None] * 4)), [expected] * 4)
    assert threadpool_info() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_give_the_same_answer(tmp_path):
    expected = predictions()
    workers = [
        multiprocessing.get_context("fork").Process(target=lambda k=k: np.save(tmp_path / k, predictions()))
        for k in "ab"
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert_allclose([np.load(tmp_path / f"{k}.npy") for k in "ab"], [expected] * 2, atol=1e-10)


def test_the_first_failure_of_a_parallel_map_is_raised():
    with running(None), pytest.raises(ValueError, match="'x'"):
        parallel_map(int, ["1", "x", "y", "2"])


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path):
    program = "from nestla.calculus.special import stirling_error; print(stirling_error(2.0))"

    def run(prelude=""):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", prelude + program], env=environment, capture_output=True, check=True
        ).stdout

    first, cached = run(), list(tmp_path.rglob("*.nb?"))
    assert cached
    for path in cached:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert (
        run() == run("import os, tempfile; os.makedirs = tempfile.TemporaryFile = lambda *a, **k: open('/'); ") == first
    )


def test_a_factor_that_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**26))
    with pytest.raises(nestla.InferenceError, match=r"largest term is 'te\(x, z\)'.*GiB"):
        nestla.fit(LONG[:500], "y ~ te(x, z, k=45)")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_work_shows_progress_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    nestla.fit(LONG[:200], "y ~ s(x)")
    assert ("Fitting" in capsys.readouterr().err) == is_terminal
