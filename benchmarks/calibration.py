"""Measure how often 95% intervals cover the truth, and how often 5% tests reject a true null, in default fits."""

import argparse
import json
import math
import re
import sys
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import null_sweep
import numpy as np
from calibration_designs import DESIGNS
from calibration_peers import peer_misses, peer_of
from calibration_questions import QUESTIONS, run_question
from calibration_study import LIMITS, Outcome, run_study, simulate
from joblib import Parallel, delayed

FOLDER = Path(__file__).parents[1] / ".calibration"
NAMES = [*DESIGNS, *QUESTIONS, *null_sweep.SWEEPS]
BATCH = 25  # Larger batches of simulations send fewer messages, and smaller ones keep all processes busy to the end.
COLUMNS = {
    "w": "Slope",
    "test of arm": "Null test",
    "contrast": "Contrast",
    "mean": "Mean",
    "new response": "New response",
    "band": "Band",
    "test of s(u)": "Smooth's test",
    "sd(1|g)": "Group sd",
}

Result = dict[str, Any]  # of one design, as it is stored


class Cell(NamedTuple):
    output: str
    kind: str
    rate: float  # of misses or false rejections
    error: float  # the Monte Carlo standard error of that rate
    least_p_value: float

    @property
    def is_test(self) -> bool:
        return self.output.startswith("test of ")

    @property
    def passes(self) -> bool:
        low, high = LIMITS[self.kind]
        return low <= round(self.rate, 9) <= high and self.least_p_value >= null_sweep.LEAST_P_VALUE

    def percent(self, rate: float) -> str:
        """Return a rate of misses as it is printed: as rejections for a test, and as coverage for an interval."""
        return f"{100 * (rate if self.is_test else 1 - rate):.1f}"

    def __str__(self) -> str:
        return self.percent(self.rate) if self.passes else f"**{self.percent(self.rate)}**"


def run_batch(name: str, seeds: range) -> tuple[list[Outcome], float]:
    """Return the outcomes of some simulations, and the processor time that they took."""
    run = run_study if name in DESIGNS else run_question if name in QUESTIONS else null_sweep.run_null_case
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # a warning does not excuse a wrong interval
        return [run(name, seed) for seed in seeds], time.process_time() - began


def cells_of(name: str, outcomes: list[Outcome]) -> list[Cell]:
    kinds = {null_sweep.OUTPUT: "exact"}
    if name not in null_sweep.SWEEPS:
        targets = (QUESTIONS[name] if name in QUESTIONS else simulate(name, 0)).targets
        kinds = {key: each.kind for key, each in targets.items()}
    least, cells = min(outcome.least_p_value for outcome in outcomes), []
    for output, kind in kinds.items():
        misses = np.concatenate([outcome.misses[output] for outcome in outcomes])
        cells.append(Cell(output, kind, float(misses.mean()), float(misses.std() / np.sqrt(misses.size)), least))
    return cells


def seeds_of(name: str, first: int, simulations: int) -> range:
    models = null_sweep.MODELS_PER_SIMULATION if name in null_sweep.SWEEPS else 1
    return range(first, first + math.ceil(simulations * models))


def measure(names: list[str], first: int, simulations: int, processes: int) -> Iterator[tuple[str, Result]]:
    """Yield each design's result as soon as its simulations are done."""
    seeds = {name: seeds_of(name, first, simulations) for name in names}
    batches = {name: [own[start : start + BATCH] for start in range(0, len(own), BATCH)] for name, own in seeds.items()}
    jobs = (delayed(run_batch)(name, batch) for name in names for batch in batches[name])
    done = Parallel(processes, return_as="generator", batch_size=1)(jobs)
    for name in names:
        parts, seconds = zip(*islice(done, len(batches[name])), strict=True)
        outcomes = [outcome for part in parts for outcome in part]
        yield (
            name,
            {
                "first": first,
                "simulations": simulations,
                "fits": len(outcomes),
                "seconds": sum(seconds),
                "cells": cells_of(name, outcomes),
                "failures": [outcome.failures[0] for outcome in outcomes if outcome.failures],
            },
        )


def path_of(name: str) -> Path:
    return FOLDER / f"{name}.json"


def store(name: str, result: Result) -> None:
    path_of(name).parent.mkdir(parents=True, exist_ok=True)
    path_of(name).write_text(json.dumps(result))


def stored(names: list[str]) -> dict[str, Result]:
    results = {name: json.loads(path_of(name).read_text()) for name in names if path_of(name).exists()}
    return {name: result | {"cells": [Cell(*cell) for cell in result["cells"]]} for name, result in results.items()}


def add_peers(results: dict[str, Result], rscript: str, processes: int) -> None:
    """Run the R peer of each design that has a failing cell, unless its result is already stored."""
    failing = [name for name in DESIGNS if name in results and not all(cell.passes for cell in results[name]["cells"])]
    peers = {name: peer for name in failing if "peer" not in results[name] and (peer := peer_of(simulate(name, 0)))}
    seeds = {name: seeds_of(name, results[name]["first"], results[name]["simulations"]) for name in peers}
    jobs = (delayed(peer_misses)(name, seeds[name], rscript) for name in peers)
    for name, misses in zip(peers, Parallel(processes, return_as="generator")(jobs), strict=True):
        results[name] |= {"peer": peers[name], "peer_misses": misses}
        store(name, results[name])


def markdown_table(heading: list[str], rows: list[list[Any]]) -> str:
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) if rows else ""


def report(results: dict[str, Result]) -> str:
    """Return the matrix, the sweep, the count of passing cells and a list of the rest, in Markdown."""
    matrix, sweep, failing = [], [], []
    for name, result in results.items():
        cells = {cell.output: cell for cell in result["cells"]}
        cost = [result["fits"], len(result["failures"]), f"{1000 * result['seconds'] / result['fits']:.0f}"]
        if name not in null_sweep.SWEEPS:
            others = ", ".join(
                f"{key.removeprefix('test of ')} {cell}" for key, cell in cells.items() if key not in COLUMNS
            )
            matrix.append([name, *(cells.get(output, "") for output in COLUMNS), others, *cost])
        else:
            sweep.append([name, cell := cells[null_sweep.OUTPUT], f"{cell.least_p_value:.1e}", *cost])
        failing += [describe(name, cell, result) for cell in cells.values() if not cell.passes]
    cells = [cell for result in results.values() for cell in result["cells"]]
    costs, passing = ["Fits", "Failed", "ms each"], len(cells) - len(failing)
    minutes = sum(result["seconds"] for result in results.values()) / 60
    verdict = (
        f"{passing} of {len(cells)} cells pass ({passing / len(cells):.1%}). "
        f"Intervals that cover under 90%: {sum(round(cell.rate, 9) > 0.1 and not cell.is_test for cell in cells)}. "
        f"The simulations took {minutes:.1f} minutes of processor time.\n"
    )
    errors = [
        f"- Error in {name}, {result['failures'][0][:200]}\n" for name, result in results.items() if result["failures"]
    ]
    parts = [
        markdown_table(["Design", *COLUMNS.values(), "Others", *costs], matrix),
        markdown_table(["Family", "Rejected", "Least p-value", *costs], sweep),
        verdict,
        "".join(failing),
        "".join(errors),
    ]
    return "\n".join(filter(None, parts))


def describe(name: str, cell: Cell, result: Result) -> str:
    """Return a failing cell's line, with twice its Monte Carlo standard error and any peer's figure."""
    verb, wanted = "rejects" if cell.is_test else "covers", " to ".join(sorted(map(cell.percent, LIMITS[cell.kind])))
    line = f"- {name}, `{cell.output}`: {verb} {cell.percent(cell.rate)}% ± {200 * cell.error:.1f} (wanted {wanted})"
    if cell.least_p_value < null_sweep.LEAST_P_VALUE:
        line += f", with a p-value of {cell.least_p_value:.1e}"
    if (rate := result.get("peer_misses", {}).get(cell.output)) is not None:
        line += f"; {result['peer']} {verb} {cell.percent(rate)}%"
    return line + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The designs are {', '.join(NAMES)}.")
    parser.add_argument("patterns", nargs="*", help="regular expressions, of which a design's name must contain one")
    parser.add_argument("--simulations", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=-1, help="by default, one for each core")
    parser.add_argument("--resume", action="store_true", help="keep the stored results that have these same seeds")
    parser.add_argument("--peers", nargs="?", const="Rscript", metavar="RSCRIPT", help="run R on designs that fail")
    arguments = parser.parse_args()
    names = [name for name in NAMES if re.search("|".join(arguments.patterns), name)]
    if not names:
        parser.error(f"No design matches. They are {', '.join(NAMES)}.")
    if arguments.simulations < 1:
        parser.error("--simulations must be at least 1.")
    seeds = arguments.first, arguments.simulations
    kept = [
        name for name, own in stored(names).items() if arguments.resume and (own["first"], own["simulations"]) == seeds
    ]
    for name, result in measure([name for name in names if name not in kept], *seeds, arguments.processes):
        store(name, result)
        print(f"{name}: {result['seconds']:.0f} s", file=sys.stderr)
    results = stored(names)
    if arguments.peers:
        add_peers(results, arguments.peers, arguments.processes)
    print(report(results), end="")


if __name__ == "__main__":
    main()
