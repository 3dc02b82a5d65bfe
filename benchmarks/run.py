"""Times nestla beside its peers, checks that the answers agree, and prints the ratios.

Each program runs in a process of its own. Memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from install import peer_python, rscript
from workloads import WORKLOADS, Workload

HERE = Path(__file__).parent
# These would hold OpenBLAS to the kernels of an older processor, for the peers and for us.
UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}
MOST_EXTRA_DEVIANCE, MOST_STANDARD_ERRORS = 0.005, 0.25


def measure(peer: str, workload: Workload, folder: Path, repeats: int) -> dict:
    """The best time, the peak memory above the table, the linear predictor and the fixed effects."""
    job = {key: value for key, value in vars(workload).items() if key != "data"} | {
        "peer": peer,
        "family": workload.options["family"],
        "repeats": repeats,
        "threads": len(os.sched_getaffinity(0)),
        **{name: str(folder / name) for name in ("table", "eta", "fixed", "se")},
    }
    (folder / "job").write_text(json.dumps(job))
    if peer in ("nestla", "gpboost"):
        command = [sys.executable if peer == "nestla" else peer_python("gpboost"), HERE / "peer.py"]
    else:
        command = [rscript(), HERE / "peer.R"]
    # bam has threads of its own, which those of BLAS only get in the way of.
    environment = ENVIRONMENT | ({"OPENBLAS_NUM_THREADS": "1"} if peer == "bam" else {})
    done = subprocess.run([*command, folder / "job"], env=environment, stdout=subprocess.PIPE, check=True)
    answers = {name: np.fromfile(folder / name) for name in ("eta", "fixed") if (folder / name).exists()}
    return json.loads(done.stdout.splitlines()[-1]) | {"peer": peer} | answers


def deviance(workload: Workload, y: np.ndarray, eta: np.ndarray) -> float:
    if workload.options["family"] == "gaussian":
        return np.square(y - eta).sum()
    return 2 * (np.logaddexp(0, eta) - y * eta).sum()


def agreement(workload: Workload, y: np.ndarray, ours: dict, theirs: dict, errors: np.ndarray) -> tuple[str, bool]:
    """Smooths have different bases, so their deviances are compared; otherwise, the fixed effects."""
    if workload.has_smooths:
        extra = deviance(workload, y, ours["eta"]) / deviance(workload, y, theirs["eta"]) - 1
        return f"deviance {extra:+.3%}", extra <= MOST_EXTRA_DEVIANCE
    gap = np.abs((ours["fixed"] - theirs["fixed"]) / errors).max()
    return f"fixed effects within {gap:.3f} se", gap <= MOST_STANDARD_ERRORS


def compare(name: str, seed: int, repeats: int) -> bool:
    workload = WORKLOADS[name]
    table = workload.data(np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        table.to_csv(folder / "table", index=False)
        peers = [measure(peer, workload, folder, repeats) for peer in workload.peers]
        ours = measure("nestla", workload, folder, repeats)
        errors = np.fromfile(folder / "se")
    best = min(peers, key=lambda peer: peer["seconds"])
    verdict, agrees = agreement(workload, table.y.to_numpy(), ours, best, errors)
    ratio = best["seconds"] / ours["seconds"]
    print(
        f"| {name} | {len(table):,} | {ours['seconds']:.3f} | {best['peer']} {best['seconds']:.3f} "
        f"| {ratio:.1f}× | {workload.floor}× | {ours['megabytes']:.0f} / {best['megabytes']:.0f} "
        f"| {verdict}{'' if agrees else ' (DISAGREES)'} |",
        flush=True,
    )
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | Rows | nestla, s | Fastest peer, s | Ratio | Floor | Peak MB, ours / peer's | Answer |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    verdicts = [compare(name, options.seed, options.repeats) for name in options.names or WORKLOADS]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
