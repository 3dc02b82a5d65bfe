"""Times integration over the hyperparameters, with the marginals of everything, against R-INLA's recorded times.

R-INLA is in no package registry, so its seconds were taken once, on the hardware that the docs name. They are scaled
by the time that lmer takes here on InstEval, over the time that it took there.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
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
SPACE_TIME = "y ~ offset(log_e) + bym2(area, graph=g) + rw1(time) + spacetime(area, time, interaction=II)"


class Case(NamedTuple):
    data: Callable[[np.random.Generator], tuple[pd.DataFrame, dict]]
    formula: str
    inla_seconds: float
    goal: float


CASES = {
    "bym2_small": Case(partial(disease_map, 500, 1), MAP, 0.84, 10),
    "bym2": Case(partial(disease_map, 10_000, 1), MAP, 12.9, 15),
    "spacetime": Case(partial(disease_map, 400, 20), SPACE_TIME, 87, 30),
    "insteval": Case(lambda rng: (lectures(rng), {}), LECTURES, 13.0, 15),
}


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
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=1)
    options, factor = parser.parse_args(), machine_factor()
    print("| Workload | nestla, s | R-INLA, recorded and scaled, s | Ratio | Goal |\n|---|--:|--:|--:|--:|")
    for name in options.names or CASES:
        case = CASES[name]
        data = case.data(np.random.default_rng(options.seed))
        ours, theirs = min(seconds(case, *data) for _ in range(3)), factor * case.inla_seconds
        print(f"| {name} | {ours:.3f} | {theirs:.2f} | {theirs / ours:.1f}× | {case.goal}× |", flush=True)


if __name__ == "__main__":
    main()
