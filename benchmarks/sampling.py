"""Effective draws per CPU second, beside nutpie and gamfit; then one large model, and the costs around sampling."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import arviz
import numpy as np
from install import peer_python
from run import ENVIRONMENT, HERE
from workloads import WORKLOADS

import nestla
from nestla.engines.mcmc.diagnostics import rhat_and_ess
from nestla.numerics.runtime.threads import running

MOST_STANDARD_ERRORS = 0.1  # between two samplers' means

PEERS = {"gam_small": (("gamfit", "nutpie"), 5), "verbagg": (("nutpie",), 12)}


def measure(peer: str, formula: str, folder: Path, seed: int, low_rank: bool = False) -> dict:
    (folder / "job").write_text(json.dumps({"peer": peer, "formula": formula, "seed": seed, "low_rank": low_rank}))
    python = sys.executable if peer == "nestla" else peer_python(peer, *["pymc"] * (peer == "nutpie"))
    subprocess.run([python, HERE / "sampler.py", folder], env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    with np.load(folder / "draws.npz") as saved:
        draws, cpu, wall = saved["draws"], float(saved["cpu"]), float(saved["wall"])
    dataset = arviz.convert_to_dataset(draws)
    size = min(float(arviz.ess(dataset, method=method).x.min()) for method in ("bulk", "tail"))
    return {"peer": peer, "size": size, "rate": size / cpu, "wall": wall, "draws": draws.reshape(-1, draws.shape[2])}


def export(model: nestla.Model, table, groups: tuple[str, ...], folder: Path) -> None:
    """The design and each coefficient's prior sd.

    Random intercepts go as indices, as a user of PyMC would give them.
    """
    design, sds = model.design_matrix(table), []
    for block, _, _, parameters in model._fit.structure.blocks:
        sd = np.full(block.size, 1000.0)
        sd[block.precision.rows] = block.precision.at(model._fit.theta[parameters]).entries ** -0.5
        sds.append(sd)
    dense = design.shape[1] - sum(table[group].nunique() for group in groups)
    columns = dense + np.nonzero(design[:, dense:])[1].reshape(len(table), len(groups)).T
    np.savez(folder / "model.npz", dense=design[:, :dense], groups=columns, sd=np.concatenate(sds))


def compare(name: str, seed: int, folder: Path) -> bool:
    workload, (peers, goal) = WORKLOADS[name], PEERS[name]
    table = workload.data(np.random.default_rng(seed))
    table.to_csv(folder / "table", index=False)
    export(nestla.fit(table, workload.formula, **workload.options), table, workload.groups, folder)
    ours = measure("nestla", workload.formula, folder, seed)
    others = [measure(peer, workload.formula, folder, seed) for peer in peers]
    others.append(measure("nutpie", workload.formula, folder, seed, low_rank=True))
    best, same = max(others, key=lambda run: run["rate"]), max(others[-2:], key=lambda run: run["size"])["draws"]
    gap = np.sqrt(np.mean(np.square((ours["draws"].mean(axis=0) - same.mean(axis=0)) / same.std(axis=0))))
    print(
        f"| {name} | {ours['rate']:,.0f} | {best['peer']} {best['rate']:,.0f} | {ours['rate'] / best['rate']:.1f}× "
        f"| {goal}× | means within {gap:.3f} sd of nutpie's |",
        flush=True,
    )
    return bool(gap < MOST_STANDARD_ERRORS)


def large_model(seed: int, folder: Path) -> None:
    workload = WORKLOADS["insteval"]
    workload.data(None).eval("y = (y >= 4) * 1").to_csv(folder / "table", index=False)
    ours = measure("nestla", workload.formula, folder, seed)
    with running(None):
        began = time.perf_counter()
        rhat_and_ess(ours["draws"].reshape(2, 1000, -1))
    print(
        f"\nInstEval, binary: a smallest effective size of {ours['size']:.0f} in {ours['wall']:.1f} s, "
        f"of which the diagnostics take {time.perf_counter() - began:.2f} s."
    )


def prediction_memory(seed: int) -> None:
    workload = WORKLOADS["gam_logit"]
    table = workload.data(np.random.default_rng(seed))
    posterior = nestla.fit(table[:2000], workload.formula).sample(table[:2000], samples=1000, warmup=100, chains=2)
    tracemalloc.start()
    began = time.perf_counter()
    held = sum(column.nbytes for column in posterior.predict(table).values())
    seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
    print(
        f"posterior.predict, {len(table):,} rows and {posterior.n_draws:,} draws: {seconds:.1f} s, and "
        f"{(peak - held) / 2**20:.0f} MB beyond its output, of the {8 * posterior.n_draws * 4096 / 2**20:.0f} allowed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    print("| Workload | nestla | Best peer | Ratio | Goal | Answer |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [compare(name, seed, Path(folder)) for name in PEERS]
        large_model(seed, Path(folder))
    prediction_memory(seed)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
