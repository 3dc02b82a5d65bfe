"""Times the goals of each goals_*.py beside their peers, checks that the answers agree, and prints the ratios."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import numpy as np
from goal import Goal
from run import ENVIRONMENT, UNSET
from stopwatch import ratio, timed

_PATIENCE = 120.0  # seconds for a peer
GOALS: dict[str, Goal] = {
    name: goal
    for path in sorted(Path(__file__).parent.glob("goals_*.py"))
    for name, goal in importlib.import_module(path.stem).GOALS.items()
}


def measure(name: str, seed: int, with_peer: bool) -> bool:
    """Print one row of the table, and return whether the answers agree."""
    goal = GOALS[name]
    table = goal.data(np.random.default_rng(seed))
    goal.call(table)  # loads the compiled kernels, which are no part of a fit
    ours = timed(lambda: goal.call(table))
    theirs = goal.peer.timed(table, _PATIENCE, goal.factors) if goal.peer and with_peer else None
    verdict, agrees = goal.agreement(ours.value, theirs.value) if theirs and not theirs.is_cut_off else ("", True)
    peer = f"{goal.peer.name} {theirs or 'failed'}" if goal.peer and with_peer else ""
    print(
        f"| {name} | {len(table):,} | {ours} | {peer} | {ratio(ours, theirs)} "
        f"| {goal.goal:g}{'×' if goal.peer else ' s'} | {ours.megabytes:.0f} "
        f"| {verdict}{'' if agrees else ' (DISAGREES)'} |",
        flush=True,
    )
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(GOALS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    print("| Workload | Rows | nestla, s | Peer, s | Ratio | Goal | Memory, MB | Agreement |\n" + "|---" * 8 + "|")
    verdicts = [measure(name, options.seed, not options.no_peers) for name in options.names or GOALS]
    return not all(verdicts)


if __name__ == "__main__":
    if UNSET & os.environ.keys():  # OpenBLAS has read its settings by now
        os.execve(sys.executable, sys.orig_argv, ENVIRONMENT)
    sys.exit(main())
