import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import simulated
from threadpoolctl import threadpool_info, threadpool_limits

import nestla
from nestla.numerics.runtime import cgroups, kernel, progress, threads
from nestla.numerics.runtime.threads import parallel_map, running

LONG = simulated("poisson", rows=70_000)
FORMULA = "y ~ s(x) + (1 | g)"


@pytest.fixture(params=["short", "long", "long counts"])
def predictions(request, wave):
    """A function that fits and predicts. The long tables are split among threads."""
    data = {"short": wave, "long": pd.concat([wave] * 2000, ignore_index=True), "long counts": LONG}[request.param]
    family = "poisson" if data is LONG else "gaussian"
    return lambda threads=None: (
        nestla.fit(data, FORMULA, family=family, threads=threads).predict(data[:60], interval=0.9).to_numpy()
    )


def settings_of_the_process():
    return threadpool_info(), multiprocessing.get_start_method(allow_none=True), dict(os.environ)


def test_threads_change_neither_the_answer_nor_the_settings_of_the_process(predictions):
    before, expected = settings_of_the_process(), predictions(threads=2)
    assert_array_equal(predictions(threads=2), expected)
    assert_array_equal(predictions(threads=1), expected)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(predictions, [None] * 4))
    assert_array_equal(together, together[:1] * 4)
    assert_allclose(together[0], expected, rtol=0, atol=1e-10)  # off the main thread, rounding can differ by 1e-12
    assert settings_of_the_process() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_give_the_same_answer(predictions, tmp_path):
    expected = predictions()
    workers = [
        multiprocessing.get_context("fork").Process(
            target=lambda k=k: np.save(tmp_path / k, predictions()), daemon=True
        )
        for k in "ab"
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert_allclose([np.load(tmp_path / f"{k}.npy") for k in "ab"], [expected] * 2, rtol=0, atol=1e-10)


def test_the_first_failure_of_a_parallel_map_is_raised():
    with running(None), pytest.raises(ValueError, match="'x'"):
        parallel_map(int, ["1", "x", "y", "2"])


def fit_in_fresh_processes(count, wave, environment, **options):
    """They start together, and each must give the ordinary fit and no warning."""
    program = f"""
import json, sys, nestla
data = json.load(sys.stdin)
print(nestla.fit(data, {FORMULA!r}).predict(data, interval=0.9, return_type="numpy").tolist())"""

    def run(_):
        given = {"input": json.dumps(wave.to_dict("list")), "env": environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", program], timeout=300, **given, **options)

    expected = nestla.fit(wave, FORMULA).predict(wave, interval=0.9)
    with ThreadPoolExecutor(count) as pool:
        for done in pool.map(run, range(count)):
            assert (done.returncode, done.stderr) == (0, "")
            assert_allclose(json.loads(done.stdout), expected, rtol=0, atol=1e-10)


def test_an_empty_cache_is_shared_and_a_damaged_one_only_costs_time(wave, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fit_in_fresh_processes(4, wave, environment)
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("*.nb?")}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    fit_in_fresh_processes(1, wave, environment)
    assert sum(path.stat().st_size for path in sizes) > 0.9 * sum(sizes.values()) > 0


def test_a_fit_needs_nowhere_to_write(wave, tmp_path):
    """A file stands where each cache directory would go, which stops even the superuser."""
    package = shutil.copytree(Path(nestla.__file__).parent, tmp_path / "nestla", ignore=lambda *_: ["__pycache__"])
    for directory in {path.parent for path in package.rglob("*.py")}:
        (directory / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    fit_in_fresh_processes(1, wave, environment, cwd=tmp_path)
    assert not list(tmp_path.rglob("*.nb?"))


@pytest.fixture
def compile_anew(tmp_path, monkeypatch):
    """Each call gives one kernel as a new process would have it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def double(value):
        return 2 * value

    return lambda: kernel.kernel(double)


@pytest.mark.parametrize(("name", "value"), [("__version__", "99"), ("_source_digest", lambda: "changed")])
def test_an_upgrade_never_runs_cached_code(compile_anew, monkeypatch, name, value):
    def is_loaded():
        (compiled := compile_anew())(1)
        return bool(compiled.stats.cache_hits)

    assert [is_loaded(), is_loaded()] == [False, True]
    monkeypatch.setattr(kernel, name, value)
    assert not is_loaded()


def test_code_that_a_race_filed_under_another_name_is_not_run(compile_anew, tmp_path):
    assert [compile_anew()(value) for value in (1, 0.25)] == [2, 0.5]
    whole, fractional = sorted(tmp_path.rglob("*.nbc"))
    fractional.write_bytes(whole.read_bytes())
    assert compile_anew()(0.25) == 0.5


@pytest.fixture
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_is_not_lost_in_the_compiler(compile_anew, monkeypatch):
    interrupt_inside_c = ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(kernel._Cache, "save_overload", lambda *_: interrupt_inside_c())
    with pytest.raises(KeyboardInterrupt):
        compile_anew()(1)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_stops_the_other_threads_and_restores_the_settings():
    before, started = settings_of_the_process(), []

    def step(index):
        started.append(index)
        if index == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt), running(None):
        parallel_map(step, range(10_000))
    assert len(started) < 1000
    assert settings_of_the_process() == before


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


def test_a_limit_on_threads_holds_within_an_inner_setting():
    def thread(_):
        time.sleep(0.01)
        return threading.get_ident()

    with running(1), running(None):
        assert set(parallel_map(thread, range(4))) == {threading.get_ident()}


def overlapping_limits(inside=lambda: None):
    """Two threads hold a limit, and the first to set it is the first to leave. Both stay alive until the end."""
    steps = threading.Barrier(2, timeout=30)

    def hold(before, during, after):
        [steps.wait() for _ in range(before)]
        with running(1):
            [steps.wait() for _ in range(during)]
            found = inside()
        [steps.wait() for _ in range(after)]
        return found, inside()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(hold, (0, 1), (2, 2), (2, 1)))


def test_overlapping_fits_restore_the_threads_of_blas():
    with threadpool_limits(2):
        before = threadpool_info()
        overlapping_limits()
        assert threadpool_info() == before


class PerThreadBlas(threading.local):
    internal_api, num_threads = "mkl", 8

    def set_num_threads(self, count):
        self.num_threads = count


def test_a_limit_that_is_per_thread_is_set_and_restored_in_each(monkeypatch):
    library, together = PerThreadBlas(), threading.Barrier(2, timeout=30)
    monkeypatch.setattr(threads, "_blas_libraries", lambda per_thread: [(library, False)] * per_thread)
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    monkeypatch.setattr(threads._shared, "pool", ThreadPoolExecutor(1))
    assert overlapping_limits(lambda: library.num_threads) == [(1, 8), (1, 8)]
    with running(None):
        assert parallel_map(lambda _: (together.wait(), library.num_threads)[1], range(2)) == [1, 1]
    assert library.num_threads == 8


CGROUPS = {
    "0::/jobs/7/step": {
        "jobs/7/step/memory.max": "max",
        "jobs/7/step/cpu.max": "max 100000",
        "jobs/7/memory.max": "1000",
        "jobs/7/memory.stat": "anon 300\nfile 650",
        "jobs/7/cpu.max": "250000 100000",
        "jobs/cpu.max": "800000 100000",
    },
    "0::/": {"memory.max": "900", "memory.stat": "anon 200", "cpu.max": "300000 100000"},
    "4:memory:/docker/abc\n2:cpu,cpuacct:/job\n0::/": {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.stat": "rss 1\ntotal_rss 300",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "150000",
        "cpu/job/cpu.cfs_period_us": "50000",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["nested", "container", "version 1"])
def test_the_limits_of_control_groups_are_found(membership, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    assert (cgroups.free_memory(), cgroups.cpu_quota()) == (np.inf, None)
    for name, text in (CGROUPS[membership] | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroups.free_memory(), cgroups.cpu_quota()) == (700, 3)


def test_a_quota_limits_the_threads(monkeypatch):
    monkeypatch.setattr(threads._shared, "quota", 1)
    with running(None):
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} <= {1}


def test_kernels_compile_though_numba_is_told_not_to(compile_anew, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert (compiled := compile_anew())(2) == 4
    assert compiled.signatures
    assert numba.config.DISABLE_JIT


def test_a_fit_runs_with_the_jit_disabled(wave):
    fit_in_fresh_processes(1, wave, os.environ | {"NUMBA_DISABLE_JIT": "1"})


def test_only_a_large_block_gets_the_threads_of_blas(monkeypatch):
    library = type(
        "Library", (), {"num_threads": 8, "set_num_threads": lambda self, count: vars(self).update(num_threads=count)}
    )()
    monkeypatch.setattr(threads, "_blas_libraries", lambda per_thread: [(library, False)] * per_thread)
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)

    def within(*widths):
        with ExitStack() as stack:
            for width in widths:
                stack.enter_context(threads.threads_for_block(width))
            return library.num_threads

    with running(None), running(3):
        assert [within(100), within(5_000), within(5_000, 5_000), within(5_000, 20_000), within()] == [1, 3, 3, 1, 1]
        assert parallel_map(within, [5_000, 5_000]) == [1, 1]
    assert library.num_threads == 8
