"""Measures the smooths: their accuracy and speed beside mgcv's, and the calibration of their bands and tests."""

import argparse
import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from install import rscript
from run import ENVIRONMENT
from scipy.special import expit, ndtri, xlogy
from smooth_data import CONFIRMATION, DEVELOPMENT, FOLD_COLUMNS, FOLDS, OVERDISPERSED, Case

import nestla

MOST_EXTRA_DEVIANCE, COVERAGE, REJECTIONS = 0.02, (0.93, 0.97), (0.03, 0.07)
DEVIANCES = {
    "gaussian": lambda y, mean: np.square(y - mean),
    "binomial": lambda y, mean: -2 * np.log(np.where(y > 0, mean, 1 - mean)),
    "poisson": lambda y, mean: 2 * (xlogy(y, y / mean) - y + mean),
    "gamma": lambda y, mean: 2 * (y / mean - 1 - np.log(y / mean)),
}


def mgcv(task: str, table: pd.DataFrame, formula: str, family: str, **options: object) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        files = {name: str(Path(folder) / name) for name in ("table", "answer", "job")}
        table.to_csv(files["table"], index=False)
        Path(files["job"]).write_text(
            json.dumps({"task": task, "formula": formula, "family": family} | options | files)
        )
        environment = ENVIRONMENT | ({} if task == "gam" else {"OPENBLAS_NUM_THREADS": "1"})
        subprocess.run([rscript(), Path(__file__).with_suffix(".R"), files["job"]], env=environment, check=True)
        return np.fromfile(files["answer"])


def held_out_means(case: Case, table: pd.DataFrame) -> np.ndarray:
    means = np.empty((len(FOLD_COLUMNS), len(table)))
    for row, column in zip(means, FOLD_COLUMNS, strict=True):
        for fold in range(FOLDS):
            held = (table[column] == fold).to_numpy()
            model = nestla.fit(table[~held], case.formula, family=case.family, threads=1)
            row[held] = model.predict(table[held])["mean"]
    return means


def accuracy() -> bool:
    """Cross-validated deviance per row, with each program's defaults."""
    print("| Data | Rows | Family | Model | nestla | mgcv | Difference |\n|---|--:|---|---|--:|--:|--:|")
    verdicts = []
    collections = {"development": DEVELOPMENT, "confirmation": CONFIRMATION, "overdispersed": OVERDISPERSED}
    for title, cases in collections.items():
        extras = []
        for case in cases:
            table = case.table()
            peer = mgcv("cross_validate", table, case.formula, case.family, folds=FOLD_COLUMNS).reshape(-1, len(table))
            ours, theirs = (
                DEVIANCES[case.family](table.response.to_numpy(), means).mean()
                for means in (held_out_means(case, table), peer)
            )
            extras.append(ours / theirs - 1)
            print(
                f"| {case.package}::{case.item} | {len(table):,} | {case.family} | `{case.response} ~ {case.terms}` "
                f"| {ours:.4g} | {theirs:.4g} | {extras[-1]:+.1%} |",
                flush=True,
            )
        print(f"| **Mean of the {len(cases)} {title} sets** | | | | | | **{np.mean(extras):+.1%}** |")
        verdicts.append(np.mean(extras) < 0 and max(extras) <= MOST_EXTRA_DEVIANCE)
    return all(verdicts)


MEANS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp}
RESPONSES = {
    "gaussian": lambda rng, eta: rng.normal(eta, 1.0),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
}


def covariates(rng: np.random.Generator, rows: int, groups: int = 10) -> pd.DataFrame:
    x, z, u = rng.uniform(size=(3, rows))
    return pd.DataFrame({"x": x, "z": z, "u": u, "skewed": np.exp(ndtri(x)), "g": rng.integers(groups, size=rows)})


def wave(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return np.sin(2 * np.pi * table.x)


def bump(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return table.x - 1 + 2 * np.exp(-30 * (table.x - 0.4) ** 2)


def hill(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return table.z - 1 + 2 * np.exp(-6 * ((table.x - 0.4) ** 2 + (table.z - 0.6) ** 2))


def ridge(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return 1.5 * np.sin(3 * table.x + 2 * table.z) * table.z


def slight(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return 0.4 * wave(table, rng) + 2 * (table.z - 0.5) ** 2


def additive(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return wave(table, rng) + np.cos(3 * table.z)


def curves(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    effects = rng.normal(0, 0.5, (3, table.g.max() + 1))[:, table.g]
    return wave(table, rng) + effects[0] + effects[1] * table.x + effects[2] * np.sin(5 * table.x)


def second_wave(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    return np.sin(2 * np.pi * table.u)


def gu_wahba(table: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """The usual test functions of Gu and Wahba (1991), at half their size and roughly centred."""
    x, z, u = table.x, table.z, table.u
    peaks = 0.2 * u**11 * (10 * (1 - u)) ** 6 + 10 * (10 * u) ** 3 * (1 - u) ** 10
    return (2 * np.sin(np.pi * x) + np.exp(2 * z) + peaks) / 2 - 4


BANDS = [
    ("s(x) + s(z) + s(u)", gu_wahba),
    ("s(x) + s(z) + s(u)", wave),
    ("s(x) + s(z)", slight),
    ("s(x)", bump),
    ("s(skewed)", bump),
    ("s(x, double_penalty=false)", bump),
    ("s(x, bs='cr')", bump),
    ("s(x, bs='cc')", wave),
    ("s(x, bs='tp')", bump),
    ("s(x, z)", hill),
    ("te(x, z)", hill),
    ("te(x, z)", ridge),
    ("te(x, z, k=8)", hill),
    ("te(x, z, bs='ps')", hill),
    ("s(x) + s(z) + ti(x, z)", hill),
    ("s(x) + s(z) + ti(x, z, k=8)", hill),
    ("s(x) + s(x, g, bs='fs')", curves),
    ("s(x) + s(x, g, bs='fs', m=1)", curves),
]
BAND_SAMPLES = [("gaussian", 500), ("poisson", 500), ("binomial", 500), ("binomial", 2000)]
# The last term of each has no effect.
NULLS = [
    ("s(u) + s(x)", second_wave),
    ("s(u) + s(skewed)", second_wave),
    ("s(u) + s(x, double_penalty=false)", second_wave),
    ("s(u) + s(x, bs='cc')", second_wave),
    ("s(u) + s(x, z)", second_wave),
    ("s(u) + te(x, z)", second_wave),
    ("s(x) + s(z) + ti(x, z)", additive),
    ("s(x) + s(x, g, bs='fs')", wave),
]
NULL_SAMPLES, COMPARED_SAMPLES = BAND_SAMPLES[:3], BAND_SAMPLES[::2]


def simulated_tables(truth: Callable, family: str, rows: int, count: int) -> Iterator[pd.DataFrame]:
    for seed in range(count):
        rng = np.random.default_rng(seed)
        table = covariates(rng, rows)
        eta = truth(table, rng)
        yield table.assign(y=RESPONSES[family](rng, eta), truth=eta, seed=seed)


def coverage(terms: str, truth: Callable, family: str, rows: int, count: int = 200, **options: str) -> float:
    shares = []
    for table in simulated_tables(truth, family, rows, count):
        model = nestla.fit(table, f"y ~ {terms}", family=family, threads=1, **options)
        band, mean = model.predict(table, interval=0.95), MEANS[family](table.truth)
        shares.append(np.mean((band.mean_lower <= mean) & (mean <= band.mean_upper)))
    return np.mean(shares)


def peer_coverage(terms: str, truth: Callable, family: str, rows: int, count: int = 100) -> float:
    tables = pd.concat(simulated_tables(truth, family, rows, count))
    formula = f"y ~ {terms}".replace(", double_penalty=false", "")  # which is its default
    return mgcv("coverage", tables.assign(g="g" + tables.g.astype(str)), formula, family).mean()


def rejections(terms: str, truth: Callable, family: str, rows: int, count: int = 1000) -> float:
    tables = simulated_tables(truth, family, rows, count)
    models = (nestla.fit(table, f"y ~ {terms}", family=family, threads=1) for table in tables)
    return np.mean([model.summary().smooth_terms[-1]["p_value"] < 0.05 for model in models])


def tabulate(measure: Callable, models: list, samples: list, goal: tuple[float, float]) -> bool:
    """Shares outside the goal are printed in bold."""
    print("| Model | Truth | " + " | ".join(f"{family}, {rows:,}" for family, rows in samples), "|")
    print("|---|---|" + "--:|" * len(samples))
    verdicts = []
    for terms, truth in models:
        shares = [measure(terms, truth, *sample) for sample in samples]
        verdicts.append([goal[0] <= round(share, 3) <= goal[1] for share in shares])
        cells = (f"{share:.1%}" if met else f"**{share:.1%}**" for share, met in zip(shares, verdicts[-1], strict=True))
        print(f"| `{terms}` | {truth.__name__} | " + " | ".join(cells), "|", flush=True)
    return np.all(verdicts)


def bands() -> bool:
    """How much of the true mean the 95% bands cover."""
    return tabulate(coverage, BANDS, BAND_SAMPLES, COVERAGE)


def integrated_bands() -> bool:
    """The same with the smoothing parameters integrated out."""
    return tabulate(partial(coverage, count=100, hyperparameters="integrate"), BANDS, COMPARED_SAMPLES, COVERAGE)


def peer_bands() -> bool:
    """The same for mgcv, of which no goal is asked."""
    tabulate(peer_coverage, BANDS, COMPARED_SAMPLES[1:], COVERAGE)
    return True


def tests() -> bool:
    """How often the 5% test rejects a term that has no effect."""
    return tabulate(rejections, NULLS, NULL_SAMPLES, REJECTIONS)


# Both programs get the same formula, and so bases of the same size.
TIMED = [
    ("s(x, bs='cr', k=20) + s(z, bs='cr', k=20)", additive),
    ("s(x, bs='tp') + s(z, bs='tp')", additive),
    ("s(x, z)", hill),
    ("ti(x, k=5) + ti(z, k=5) + ti(x, z, k=5)", hill),
    ("te(x, z, bs=c('cc', 'cr'), k=c(8, 5))", additive),
    ("s(x, k=10) + s(x, g, bs='fs', k=6)", curves),
]
RIVALS, PEER_SECONDS = (("gam", 20_000, 5), ("bam", 200_000, 2)), 15


def speed() -> bool:
    """Our best time of three and mgcv's one. A peer that takes too long is stopped, which bounds the ratio."""
    print(
        "| Model | Family | Rows | nestla, s | mgcv, s | Ratio | Goal | Deviance |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    verdicts = []
    for (terms, truth), family, (peer, rows, goal) in product(TIMED, ("gaussian", "binomial"), RIVALS):
        rng = np.random.default_rng(1)
        table = covariates(rng, rows)[["x", "z", "g"]]
        table = table.assign(y=RESPONSES[family](rng, truth(table, rng)), g=pd.Categorical("g" + table.g.astype(str)))
        deviance, theirs = mgcv(peer, table, f"y ~ {terms}", family, limit=PEER_SECONDS)
        fit = partial(nestla.fit, table, f"y ~ {terms}", family=family)
        mean, ours = fit().predict(table)["mean"], min(timeit.repeat(fit, number=1, repeat=3))
        extra = DEVIANCES[family](table.y, mean).sum() / deviance - 1
        bound, theirs = "> " if theirs > PEER_SECONDS else "", min(theirs, PEER_SECONDS)
        print(
            f"| `{terms}` | {family} | {rows:,} | {ours:.3f} | {peer} {bound}{theirs:.2f} | {bound}{theirs / ours:.1f}×"
            f" | {goal}× | {'' if np.isnan(extra) else f'{extra:+.2%}'} |",
            flush=True,
        )
        verdicts.append(theirs >= goal * ours)
    return all(verdicts)


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, bands, integrated_bands, peer_bands, tests, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().names or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"There is no part '{unknown.pop()}'. The parts are {', '.join(parts)}.")
    verdicts = [parts[name]() for name in names]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
