"""Times fits in as many processes at once as there are cores, with the default threads and with one."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
from stopwatch import timed
from workloads import WORKLOADS

import nestla


def maximal(rng: np.random.Generator, subjects: int = 104, items: int = 96) -> pd.DataFrame:
    """A 2 × 2 experiment in a Latin square, in which every effect varies by subject and by item."""
    subject, item = np.divmod(np.arange(subjects * items), items)
    u, v = np.array(np.divmod((subject + item) % 4, 2)) - 0.5
    slopes = [6, 0.3, 0.2, 0.1] + rng.normal(0, 0.4, (subjects, 4))[subject] + rng.normal(0, 0.3, (items, 4))[item]
    y = np.vecdot(np.column_stack([np.ones(u.size), u, v, u * v]), slopes) + rng.normal(size=u.size)
    return pd.DataFrame({"subject": subject, "item": item, "u": u, "v": v, "y": y})


FITS = {"maximal": (maximal, "y ~ u * v + (u * v|subject) + (u * v|item)", {})} | {
    name: (WORKLOADS[name].data, WORKLOADS[name].formula, WORKLOADS[name].options) for name in ("insteval", "gam_logit")
}


def seconds(name: str, threads: int | None) -> float:
    data, formula, options = FITS[name]
    table = data(np.random.default_rng(0))
    times = [
        timed(lambda: nestla.fit(table, formula, threads=threads, **options).summary(), 1).seconds for _ in range(6)
    ]
    return float(np.median(times[1:]))


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    print("| Workload | Default threads, s | One thread, s | Ratio |\n" + "|---" * 4 + "|")
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        for name in FITS:
            default, one = (
                np.mean(list(pool.map(seconds, [name] * cores, [threads] * cores))) for threads in (None, 1)
            )
            print(f"| {name} | {default:.3g} | {one:.3g} | {one / default:.2f}× |", flush=True)
