"""How often each class's 95% intervals hold the truth, over simulated tables."""

import argparse
import warnings

import numpy as np
from class_data import CLASSES, covered

import nestla


def measure(name: str, rows: int, simulations: int) -> str:
    simulation, slopes, hits, bands = CLASSES[name], [], [], []
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        for seed in range(simulations):
            table = simulation.table(rows, seed)
            model = nestla.fit(table, simulation.formula(), **simulation.options)
            bands.append(covered(simulation, model, table[:200], 0.95))
            if simulation.slope is not None:
                slope = next(record for record in model.summary().fixed_effects if record["name"] == "w")
                slopes.append(slope["estimate"] / simulation.slope)
                hits.append(slope["ci_lower"] <= simulation.slope <= slope["ci_upper"])
    of_slope = f"{np.mean(slopes):.3f} | {np.mean(hits):.1%}" if slopes else " | "
    return f"| {name} | {of_slope} | {np.mean(bands):.1%} | {len(raised)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help=", ".join(CLASSES))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--simulations", type=int, default=200)
    arguments = parser.parse_args()
    print("| Class | Mean slope over the truth | Its interval covers | Bands cover | Warnings |\n|---|--:|--:|--:|--:|")
    for name in arguments.names or CLASSES:
        print(measure(name, arguments.rows, arguments.simulations), flush=True)


if __name__ == "__main__":
    main()
