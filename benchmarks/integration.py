"""Times integration, with the marginals of everything, against R-INLA's recorded times, and some large models.

R-INLA is in no package registry, so its seconds were taken once, on the hardware that the docs name. They are scaled
by the time that lmer takes here on InstEval, over the time that it took there.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from run import measure
from workloads import LECTURES, WORKLOADS, disease_map, lectures

import nestla

LMER_SECONDS = 2.9
MAP = "y ~ x + offset(log_e) + bym2(area, graph=g)"
FRAILTY = "Surv(time, event) ~ x0 + x1 + x2 + (1|clinic)"
SPACE_TIME = "y ~ offset(log_e) + bym2(area, graph=g) + rw1(time) + spacetime(area, time, interaction=II)"


class Case(NamedTuple):
    data: Callable[[np.random.Generator], tuple[pd.DataFrame, dict]]
    formula: str
    inla_seconds: float
    floor: float


def clinics(rng: np.random.Generator, rows: int = 50_000, count: int = 1_000) -> tuple[pd.DataFrame, dict]:
    """Censored Weibull times, with a frailty for each clinic."""
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x0", "x1", "x2"])
    clinic = rng.integers(count, size=rows)
    hazard = np.exp(table.to_numpy() @ [0.5, -0.3, 0.1] + rng.normal(0, 0.5, count)[clinic])
    death, lost = (rng.exponential(size=rows) / hazard) ** (1 / 1.5), rng.uniform(0.2, 3, rows)
    table = table.assign(clinic=clinic, time=np.minimum(death, lost), event=(death <= lost) * 1)
    return table, {"survival_likelihood": "weibull"}


def long_series(rng: np.random.Generator, steps: int = 1_000_000) -> tuple[pd.DataFrame, dict]:
    return pd.DataFrame({"time": np.arange(steps), "y": rng.normal(rng.normal(0, 0.1, steps).cumsum())}), {}


CASES = {
    "bym2_small": Case(partial(disease_map, 500, 1), MAP, 0.84, 6),
    "bym2": Case(partial(disease_map, 10_000, 1), MAP, 12.9, 15),
    "spacetime": Case(partial(disease_map, 400, 20), SPACE_TIME, 87, 80),
    "frailty": Case(clinics, FRAILTY, 5.3, 15),
    "insteval": Case(lambda rng: (lectures(rng), {}), LECTURES, 13.0, 15),
}

# These have no peer. Each is fitted once, in a process of its own, so that its memory can be told.
LARGE = {
    "walk": (long_series, "y ~ rw1(time)", "optimize"),
    "large_map": (partial(disease_map, 200_000, 1), MAP, "optimize"),
    "weekly": (partial(disease_map, 300, 260), SPACE_TIME.replace("interaction=II", "graph=g"), "integrate"),
}


def large_row(name: str, seed: int) -> str:
    make, formula, treatment = LARGE[name]
    table, options = make(np.random.default_rng(seed))
    began = time.perf_counter()
    nestla.fit(table, formula, hyperparameters=treatment, **options).latent_marginals()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return f"| {name} | {time.perf_counter() - began:.1f} | {gigabytes:.1f} |"


def seconds(case: Case, table: pd.DataFrame, options: dict) -> float:
    began = time.perf_counter()
    model = nestla.fit(table, case.formula, hyperparameters="integrate", **options)
    model.latent_marginals(), model.hyperparameter_marginals()
    return time.perf_counter() - began


def machine_factor() -> float:
    with tempfile.TemporaryDirectory() as folder:
        WORKLOADS["insteval"].data(None).to_csv(Path(folder) / "table", index=False)
        return measure("lme4", WORKLOADS["insteval"], Path(folder), 2)["seconds"] / LMER_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(CASES | LARGE))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    names = options.names or [*CASES, *LARGE]
    if compared := [name for name in names if name not in LARGE]:
        compare(compared, options.seed)
    if large := [name for name in names if name in LARGE]:
        print("\n| Workload | nestla, s | Peak memory, GB |\n|---|--:|--:|")
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            for row in pool.map(partial(large_row, seed=options.seed), large):
                print(row, flush=True)


def compare(names: list[str], seed: int) -> None:
    factor = machine_factor()
    print("| Workload | nestla, s | R-INLA, recorded and scaled, s | Ratio | Floor |\n|---|--:|--:|--:|--:|")
    for name in names:
        case = CASES[name]
        data = case.data(np.random.default_rng(seed))
        ours, theirs = min(seconds(case, *data) for _ in range(3)), factor * case.inla_seconds
        print(f"| {name} | {ours:.3f} | {theirs:.2f} | {theirs / ours:.1f}× | {case.floor}× |", flush=True)


if __name__ == "__main__":
    main()
