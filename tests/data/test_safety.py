"""No file can do harm: limits, text that stays text, and writes that are cut short."""

import errno
import gzip
import io
import json
import signal
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import simulated
from typer.testing import CliRunner

import nestla
from nestla.app.cli import app
from nestla.storage.archive import checksum

DATA = simulated(rows=3000).assign(id=np.arange(3000))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs its signals and resource limits")


@pytest.fixture(autouse=True)
def _in_a_directory_with_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)


def python(program, **options):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300, **options)


def formula(right):
    return ["fit", "--formula", f"y ~ {right}", "data.csv"]


def saved(name, content):
    header = json.dumps({"format": 1, "kind": "model", "content": content})
    arrays = {"nestla": np.frombuffer(header.encode(), np.uint8)}
    np.savez(name, checksum=checksum(arrays), **arrays)
    return ["predict", name, "data.csv"]


def with_a_tall_matrix(name):
    """A whole model, since nothing is built from a file that holds none."""
    with np.load(Path(__file__).parents[1] / "storage/format-1/corpus/own_terms.npz") as file:
        arrays = {key: file[key] for key in file if key != "checksum"}

    def stretched(item):
        return {"sparse": [*item["sparse"][:3], 10**10, item["sparse"][4]]} if "sparse" in item else item

    header = json.dumps(json.loads(arrays["nestla"].tobytes(), object_hook=stretched))
    arrays["nestla"] = np.frombuffer(header.encode(), np.uint8)
    np.savez(name, checksum=checksum(arrays), **arrays)
    return ["predict", name, "data.csv"]


def written(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def packed_zeros(name):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("nestla.npy", bytes(110_000_000))
    return name


def sheet_with_a_far_cell():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "y", 1
    book.save("far.xlsx")
    return "far.xlsx"


def excessive_commands():
    """Each with a part of its message."""
    doubling = [{"object": ["Node", {"dict": [["args", [{"same": k}] * 2 if k >= 0 else []]]}]} for k in range(-1, 60)]
    aliases = "a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(10))
    table = ["fit", "--formula", "y ~ 1"]
    return [
        ("100,000 characters", formula("x + " * 30_000 + "x")),
        ("nested 50 deep", formula("(" * 40_000 + "x" + ")" * 40_000)),
        ("10,000 terms", formula("*".join(f"x{i}" for i in range(40)))),
        ("100,000 products", formula("+".join(["(a+b+c+d+e+f+g+h+i)**9"] * 4000))),
        ("cannot stand", formula("1" * 99_000 + "x")),
        ("2,500", formula("s(x, k=10**9)")),
        ("200,000", formula("C(id):C(g):C(t)")),
        ("GiB", formula("+".join(f"s(x + {i})" for i in range(300)))),
        ("501 terms", formula("+".join(f"(1|I(id + {i}))" for i in range(500)))),
        ("products of these terms", formula("s(x, id, bs=fs, k=100)")),
        ("GiB", formula("matern(x, z, mesh=1e-9)")),
        ("200,000 values", ["fit", written("aliases.yaml", aliases), "data.csv"]),
        ("nest", ["fit", written("deep.yaml", "[" * 900_000), "data.csv"]),
        ("1,000,000 bytes", ["fit", "/dev/zero", "data.csv"]),
        ("100,000,000 bytes", [*formula("1"), "--graph", "map=/dev/zero"]),
        ("cannot be read", [*formula("1"), "--graph", "map=" + written("deep.json", "[" * 900_000)]),
        ("ends after 0", [*formula("1"), "--graph", "map=" + written("long.graph", "999999999999 1 999999999999")]),
        ("unpacks to more", [*table, written("zeros.csv.gz", gzip.compress(b"0" * 10**7) * 50)]),
        ("unpacks to more", [*table, packed_zeros("zeros.xlsx")]),
        ("cells", [*table, sheet_with_a_far_cell()]),
        ("20,000 columns", [*table, written("wide.csv", "y" + ",x" * 100_000)]),
        ("unpacks to more", ["predict", "zeros.xlsx.npz", "data.csv"]),
        ("5,000,000 objects", saved("doubling.npz", {"frozenset": doubling})),
        ("GiB", with_a_tall_matrix("tall.npz")),
    ]


CAPPED = """
import json, resource, signal, sys, psutil
from typer.testing import CliRunner
import nestla.api, nestla.app.fit_command
from nestla.app.cli import app

run = lambda words: CliRunner().invoke(app, [*words, "--output", "out"])
CliRunner().invoke(app, ["fit", "--formula", "y ~ s(x)", "data.csv", "--output", "warm"])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
for words in json.load(sys.stdin):
    signal.setitimer(signal.ITIMER_PROF, 10)  # seconds of CPU time, after which the process is killed
    print(json.dumps(run(words).stderr), flush=True)
"""


@on_linux
def test_input_past_a_limit_is_refused_under_caps_on_memory_and_time():
    messages, commands = zip(*excessive_commands(), strict=True)
    Path("zeros.xlsx.npz").symlink_to("zeros.xlsx")
    done = python(CAPPED, input=json.dumps(commands))
    assert done.returncode == 0, done.stdout + done.stderr
    for message, printed in zip(messages, done.stdout.splitlines(), strict=True):
        assert printed.startswith('"Error: ') and message in printed and len(printed) < 600, (message, printed)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "document",
    [
        "formula: !!python/object/apply:os.mkdir [sprung]",
        "formula: y ~ I(__import__('os').mkdir('sprung'))",
        "formula: y ~ x\nnoise_formula: I(open('sprung', 'w'))",
        "response: y\nlikelihood: poisson\npredictor: {fixed: \"C(x, np.save('sprung', 1))\"}",
    ],
)
def test_a_document_runs_no_code(document):
    with pytest.raises(nestla.ConfigurationError):
        nestla.load_model(written("model.yaml", document)).fit(DATA)
    assert not list(Path().glob("sprung*"))


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


NAME = "<blink>$\\bad{$"
LEVELS = {"a": '"><blink>a', "b": "=1+1", "c": "@b\x1b[2J\nc$\\bad{$"}
MARKED_UP = DATA[:200].assign(**{NAME: DATA.x, f"={NAME}": DATA.f.map(LEVELS), f"+{NAME}": DATA.h.astype(str) + NAME})
MARKED_FORMULA = f"y ~ s(`{NAME}`, by=`={NAME}`) + (1|`+{NAME}`)"


def test_names_and_levels_stay_text_in_a_summary():
    model = nestla.fit(MARKED_UP, MARKED_FORMULA)
    for summary in (model.summary(), model.sample(MARKED_UP, method="laplace").summary()):
        page = Page(summary._repr_html_())
        assert "blink" not in page.tags
        assert NAME in page.text
        assert "\x1b" not in str(summary)


def test_names_and_levels_stay_text_in_the_files_of_a_run():
    MARKED_UP.to_csv("marked.csv", index=False)
    assert CliRunner().invoke(app, ["fit", "--formula", MARKED_FORMULA, "marked.csv", "--output", "run"]).exit_code == 0
    report = Page(Path("run/report.html").read_text("utf-8"))
    assert "blink" not in report.tags
    assert NAME in report.text
    assert "ParseException" not in report.text
    CliRunner().invoke(app, ["predict", "run/model.npz", "marked.csv", "--keep", f"={NAME}", "--output", "out.csv"])
    assert set(pd.read_csv("out.csv")[f"'={NAME}"]) == {LEVELS["a"], "'" + LEVELS["b"], "'" + LEVELS["c"]}


def test_a_run_is_written_where_files_cannot_seek_or_be_reopened_for_writing(monkeypatch):
    class Sequential(io.FileIO):
        def seek(self, *_):
            raise OSError(errno.ENOTSUP, "Operation not supported")

    def on_a_volume(path, mode="r", *arguments, ordinary=Path.open, **options):
        assert "+" not in mode or sys.platform == "win32"
        return Sequential(path, "w") if mode == "wb" else ordinary(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", on_a_volume)
    monkeypatch.setattr("nestla.app.runs.directory.report_html", lambda *_: "")
    assert CliRunner().invoke(app, [*formula("x"), "--output", "run"]).exit_code == 0
    assert nestla.load("run/model.npz").summary().n_rows == len(DATA)
    assert dict(np.load("run/posterior.npz"))["mean"].shape == (2,)


# Each write is made by a forked child, which meets its fate part of the way through.
CUT_SHORT = """
import os, resource, signal, numpy, nestla
from nestla.app.cli import app

def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

def signalled(number):
    def savez(*arguments, savez=numpy.savez, **arrays):
        savez(*arguments, **arrays)
        os.kill(os.getpid(), number)
    return lambda: setattr(numpy, "savez", savez)

def interrupted_fit():
    nestla.app.documents.formula.fit = lambda *_, **__: os.kill(os.getpid(), signal.SIGINT)

def command(output):
    return lambda: app(["fit", "--formula", "y ~ s(x)", "data.csv", "--output", output])

signal.signal(signal.SIGINT, signal.default_int_handler)
model = nestla.load("earlier.npz")
for fate, write in [
    (full_disk, command("full/run")),
    (full_disk, lambda: model.save("full/model")),
    (signalled(signal.SIGKILL), command("killed/run")),
    (signalled(signal.SIGKILL), lambda: model.save("killed/model")),
    (signalled(signal.SIGTERM), command("ended/run")),
    (interrupted_fit, command("ended/never")),
]:
    if not os.fork():
        fate()
        try:
            write()
        finally:
            os._exit(1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@on_linux
def test_a_write_that_is_cut_short_leaves_no_part_and_harms_no_earlier_file():
    nestla.fit(DATA, "y ~ s(x)").save("earlier")
    before = [nestla.fit(DATA, "y ~ 1").save(f"{folder}/model").read_bytes() for folder in ("full", "killed")]
    done = python("import nestla.app.documents.formula" + CUT_SHORT)
    assert list(map(int, done.stdout.split())) == [
        1,
        1,
        -signal.SIGKILL,
        -signal.SIGKILL,
        -signal.SIGTERM,
        -signal.SIGINT,
    ]
    assert "Error: File too large: 'full/run'.\n" in done.stderr
    assert [Path(folder, "model.npz").read_bytes() for folder in ("full", "killed")] == before
    assert [path.name for path in Path("full").iterdir()] == ["model.npz"]
    assert [path.name for path in Path("killed").glob("[!.]*")] == ["model.npz"]
    assert [path.name for path in Path("ended").iterdir()] == ["run"]
    assert json.loads(Path("ended/run/summary.json").read_text())["engine"] == "exact_gaussian"
