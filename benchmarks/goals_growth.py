"""The speed goals of a new process, and of models that grow in levels, columns or rows."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from class_data import CLASSES
from goal import Goal, summarised
from install import rscript
from run import ENVIRONMENT
from stopwatch import Timing, timed
from workloads import WORKLOADS

import nestla

SMALL = WORKLOADS["gam_small"]


class Yardstick(NamedTuple):
    """A call that is timed in this process, in place of a peer."""

    name: str
    call: Callable[[pd.DataFrame], Any]

    def timed(self, table: pd.DataFrame, *_: object) -> Timing:
        return timed(lambda: self.call(table))


def in_new_process(table: pd.DataFrame, *command: str) -> None:
    """Run a command in a directory that holds the table as table.csv."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "table.csv"), index=False)
        subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)


def by_python(table: pd.DataFrame) -> None:
    call = f"nestla.fit(pandas.read_csv('table.csv'), {SMALL.formula!r}, family='binomial')"
    in_new_process(table, sys.executable, "-c", f"import nestla, pandas; {call}")


def by_rscript(table: pd.DataFrame) -> None:
    call = f"bam({SMALL.r_formula}, binomial, read.csv('table.csv'), discrete=TRUE)"
    in_new_process(table, str(rscript()), "-e", f"library(mgcv); m <- {call}")


def curves(rng: np.random.Generator, levels: int = 100) -> pd.DataFrame:
    f, x = np.arange(levels).repeat(500), rng.uniform(size=500 * levels)
    return pd.DataFrame({"f": f, "x": x, "y": rng.normal(np.sin(5 * x + f), 0.5)})


def by_level(table: pd.DataFrame) -> Any:
    return summarised(nestla.fit(table, "y ~ s(x, by=C(f))"))


def wide(rng: np.random.Generator, rows: int = 1) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(rows, 1000))).add_prefix("x")


@cache
def wide_model() -> Any:
    table = wide(rng := np.random.default_rng(1), 5000)
    return nestla.fit(table.assign(y=rng.normal(size=5000)), f"y ~ {' + '.join(table)}")


def bent_link(rng: np.random.Generator, rows: int = 100_000) -> pd.DataFrame:
    covariates = pd.DataFrame({"x": rng.uniform(size=rows), "w": rng.normal(size=rows)})
    return CLASSES["link wiggle"].with_responses(covariates, rng)


def flexible(table: pd.DataFrame, **options: Any) -> Any:
    return nestla.fit(table, "yes ~ w + s(x)", flexible_link=True, **options)


def not_compared(*_: object) -> tuple[str, bool]:
    return "", True


_A_TENTH: Any = Yardstick("a tenth of the levels", lambda table: by_level(table[: len(table) // 10]))
_RSCRIPT: Any = Yardstick("Rscript with mgcv", by_rscript)
GOALS = {
    "start_up": Goal(SMALL.data, by_python, 1.1, _RSCRIPT, not_compared),
    "by_levels": Goal(curves, by_level, round(1 / 11, 2), _A_TENTH, not_compared),
    "one_wide_row": Goal(wide, lambda row: wide_model().predict(row, interval=0.95), 0.1),
    "flexible_criteria": Goal(bent_link, lambda table: flexible(table).criteria, 2.5),
    "flexible_integrated": Goal(bent_link, lambda table: flexible(table, hyperparameters="integrate"), 5),
}
