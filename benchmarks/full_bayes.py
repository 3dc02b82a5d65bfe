"""Effective draws per CPU second with the hyperparameters drawn too, beside nutpie. The fit and warm-up count."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import arviz
import numpy as np
import pandas as pd
from install import peer_python
from run import ENVIRONMENT, HERE
from scipy.special import ndtri
from workloads import WORKLOADS, disease_map

import nestla

CHAINS, DRAWS = 2, 1000
MOST_GAP = 0.3  # between two samplers' quartiles, in sds


def radon(rng: np.random.Generator, rows: int = 919, counties: int = 85) -> tuple[pd.DataFrame, dict]:
    """Like the Minnesota survey: very unequal counties, few of whose homes have no basement."""
    sizes = rng.lognormal(0, 1.1, counties)
    county = np.append(np.arange(counties), rng.choice(counties, rows - counties, p=sizes / sizes.sum()))
    floor, uranium = rng.binomial(1, 0.17, rows), rng.normal(0, 0.37, counties)[county]
    level, slope = (rng.normal(size=(counties, 2)) @ np.linalg.cholesky([[1, 0.2], [0.2, 1]]).T * [0.16, 0.35])[
        county
    ].T
    y = 1.46 + 0.77 * uranium + level + (slope - 0.64) * floor + rng.normal(0, 0.75, rows)
    return pd.DataFrame({"county": county, "floor": floor, "uranium": uranium, "y": y}), {"family": "gaussian"}


def shared(name: str, rng: np.random.Generator) -> tuple[pd.DataFrame, dict]:
    return WORKLOADS[name].data(rng), WORKLOADS[name].options


# Each has its table and options, its formula, and the goal for our rate over nutpie's.
MODELS = {
    "radon": (radon, "y ~ floor + uranium + (floor|county)", 3),
    "bym2_small": (partial(disease_map, 500, 1), "y ~ x + offset(log_e) + bym2(area, graph=g)", 3),
    "verbagg": (partial(shared, "verbagg"), WORKLOADS["verbagg"].formula, 12),
    "gam_small": (partial(shared, "gam_small"), WORKLOADS["gam_small"].formula, 30),
}


def rate(draws: np.ndarray, seconds: float) -> float:
    dataset = arviz.convert_to_dataset(draws)
    return min(float(arviz.ess(dataset, method=method).x.min()) for method in ("bulk", "tail")) / seconds


def ours(table: pd.DataFrame, formula: str, options: dict, draws: int, seed: int) -> tuple[np.ndarray, float]:
    """The draws of the coefficients and then the hyperparameters, by chain, and the CPU seconds."""
    began = time.process_time()
    model = nestla.fit(table, formula, **options)
    found = model.sample(table, hyperparameters="integrate", samples=draws, warmup=100, chains=CHAINS, seed=seed)
    seconds = time.process_time() - began
    return np.column_stack([found.samples, *found.hyperparameters.values()]).reshape(CHAINS, draws, -1), seconds


def export(name: str, table: pd.DataFrame, formula: str, options: dict, folder: Path) -> None:
    """The table, and what the peer needs to have the same prior: a graph, or the smooths' columns and penalties."""
    table.to_csv(folder / "table", index=False)
    if name == "bym2_small":
        np.savez(folder / "given.npz", links=options["graphs"]["g"].toarray())
    if name == "gam_small":
        model = nestla.fit(table, formula, **options)
        structure = model._fit.structure
        parts = np.zeros((len(structure.parameters), structure.columns.size))
        for block, _, coefficients, parameters in structure.in_role("smooth"):
            parts[parameters, coefficients] = block.precision.diagonal_parts
        shares = [parameter.marginal_share for parameter in structure.parameters]
        np.savez(folder / "given.npz", design=model.design_matrix(table)[:, 1:], parts=parts[:, 1:], shares=shares)


def compare(name: str, seed: int, with_peer: bool, folder: Path) -> bool:
    make, formula, goal = MODELS[name]
    table, options = make(np.random.default_rng(seed))
    ours(table, formula, options, 200, 0)  # so that nothing is compiled or loaded while the clock runs
    runs = [ours(table, formula, options, DRAWS, each) for each in (1, 2, 3)]
    median = np.median([rate(*run) for run in runs])
    if not with_peer:
        print(f"| {name} | {median:,.0f} | | | {goal}× | |", flush=True)
        return True
    export(name, table, formula, options, folder)
    command = [peer_python("nutpie", "pymc"), HERE / "full_bayes_peer.py", name, folder, str(CHAINS), str(DRAWS)]
    subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    with np.load(folder / "draws.npz") as saved:
        theirs = np.concatenate(np.concatenate(saved["draws"]))
        their_rate = np.median(list(map(rate, saved["draws"], saved["cpu"])))
    quartiles = np.quantile(theirs, [0.25, 0.5, 0.75], axis=0)
    pooled = np.concatenate([np.concatenate(draws) for draws, _ in runs])
    # Ranks make the gap comparable between quantities, whatever their skewness.
    gap = np.abs(ndtri((pooled[:, None] < quartiles).mean(axis=0)) - ndtri([[0.25], [0.5], [0.75]])).max()
    print(
        f"| {name} | {median:,.0f} | {their_rate:,.0f} | {median / their_rate:.1f}× | {goal}× "
        f"| all quartiles within {gap:.2f} sd |",
        flush=True,
    )
    return bool(gap < MOST_GAP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    print("| Workload | nestla | nutpie | Ratio | Goal | Answer |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [compare(name, given.seed, not given.no_peers, Path(folder)) for name in given.names]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
