"""Times any call: one of ours in this process, or a peer's in one of its own. Memory is read from Linux's /proc."""

import ctypes
import gc
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from install import peer_python, rscript
from run import ENVIRONMENT

_REPEATS, _WORTH_REPEATING = 3, 1.0  # seconds
_STARTING = 3.0  # what a peer may take to start and read a small table

# Each peer's program reads `d`, says so, and then prints the seconds of each call and the value of `answer`.
_IN_R = """
suppressWarnings(suppressMessages({{{attached}library(mgcv); library(lme4); library(survival)}}))
d <- read.csv('{path}', stringsAsFactors = TRUE)
for (name in intersect(names(d), c({factors}))) d[[name]] <- factor(d[[name]])
invisible(gc())  # or the first call would pay for collecting the file's text
cat('ready\\n')
for (each in 1:{repeats}) {{
  began <- Sys.time()
  m <- suppressWarnings(suppressMessages({call}))
  seconds <- as.numeric(Sys.time() - began, units = 'secs')
  cat('timed', seconds, format(as.numeric({answer}), digits = 15), '\\n')
  if (seconds > {enough}) break
}}
"""
_IN_PYTHON = """
import time, warnings, numpy, pandas, {package}
warnings.simplefilter('ignore')
d = pandas.read_csv('{path}', dtype=dict.fromkeys([{factors}], 'category'))
print('ready', flush=True)
for each in range({repeats}):
    began = time.perf_counter()
    m = {call}
    seconds = time.perf_counter() - began
    print('timed', seconds, *numpy.ravel({answer}).astype(float), flush=True)
    if seconds > {enough}:
        break
"""


class Timing(NamedTuple):
    seconds: float
    value: Any = None
    megabytes: float = 0.0
    is_cut_off: bool = False

    def __str__(self) -> str:
        return f"over {self.seconds:g}" if self.is_cut_off else f"{self.seconds:.3g}"


class Peer(NamedTuple):
    """`call` fits the table `d`, and `answer` takes numbers from its result `m`. It is R, unless it has a `package`."""

    call: str
    answer: str = "0"
    package: str | None = None

    @property
    def name(self) -> str:
        return self.package or self.call.removeprefix("summary(").partition("(")[0].rpartition(":")[2]

    def timed(self, table: pd.DataFrame, patience: float, factors: tuple[str, ...] = ()) -> Timing | None:
        """None means that it failed."""
        with tempfile.TemporaryDirectory() as folder:
            used = [name for name in table if self.package or re.search(rf"\b{re.escape(name)}\b", self.call)]
            table[used].to_csv(path := Path(folder, "table.csv"), index=False)
            fields = self._asdict() | {"path": path, "factors": ", ".join(map(repr, factors))}
            # Some functions look for their own package's other functions where they are called.
            fields["attached"] = "".join(f"library({name}); " for name in re.findall(r"^(\w+)::", self.call))
            program = (_IN_PYTHON if self.package else _IN_R).format(
                repeats=_REPEATS, enough=patience / (_REPEATS + 1), **fields
            )
            (script := Path(folder, "program")).write_text(program)
            command = [peer_python(self.package) if self.package else rscript(), script]
            # The threads of BLAS only slow the R packages down.
            environment = ENVIRONMENT | ({} if self.package else {"OPENBLAS_NUM_THREADS": "1"})
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as peer:
                peer.stdout.readline()
                try:
                    peer.wait(patience + _STARTING)
                except subprocess.TimeoutExpired:
                    peer.kill()
                    return Timing(patience, is_cut_off=True)
                lines = [line.split()[1:] for line in peer.stdout.read().splitlines() if line.startswith(b"timed ")]
        if peer.returncode:
            return None
        seconds, *answer = min([float(word) for word in line] for line in lines)
        return Timing(seconds, answer[0] if len(answer) == 1 else np.array(answer))


def _resident_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def timed(call: Callable[[], Any], repeats: int = _REPEATS) -> Timing:
    """The best of a few calls, and the most that one added to the resident size."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse what earlier ones freed, and seem to need nothing
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, seconds, megabytes = _resident_megabytes("VmRSS"), [], None
    while len(seconds) < repeats and sum(seconds) < _WORTH_REPEATING:
        began = time.perf_counter()
        value = call()
        seconds.append(time.perf_counter() - began)
        megabytes = _resident_megabytes("VmHWM") - before if megabytes is None else megabytes
    return Timing(min(seconds), value, megabytes)


def ratio(ours: Timing, theirs: Timing | None) -> str:
    return "" if theirs is None else f"{'over ' * theirs.is_cut_off}{theirs.seconds / ours.seconds:,.1f}×"
