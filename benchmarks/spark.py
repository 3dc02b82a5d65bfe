"""Times fits on Spark's executors, from Parquet files: an additive model at two sizes, and a GLM against MLlib's."""

import argparse
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from local_spark import counting_passes, start
from workloads import WORKLOADS, four_curves

import nestla

FILE_ROWS = 1_250_000
COVARIATES = [f"x{j}" for j in range(10)]


def counts(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    table = pd.DataFrame(rng.normal(size=(rows, len(COVARIATES))), columns=COVARIATES)
    return table.assign(y=rng.poisson(np.exp(0.1 * table.sum(axis=1))))


def curves(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return four_curves(rows, "binary", rng)


def write_file(make, folder: Path, index: int) -> str:
    path = folder / f"{make.__name__}-{index}.parquet"
    make(FILE_ROWS, np.random.default_rng(index)).to_parquet(path)
    return str(path)


def write(make, folder: Path, millions: int) -> list[str]:
    """In other processes, so that the rows never count towards the driver's memory."""
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(write_file, make, folder), range(files_for(millions))))


def files_for(millions: int) -> int:
    return -(-millions * 10**6 // FILE_ROWS)


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def additive(spark, files: list[str], sizes: list[int]) -> None:
    workload = WORKLOADS["gam_logit"]
    print("| Rows | Seconds | Per million | Passes | Of the engine | Peak of the driver's Python, MB |")
    nestla.fit(spark.read.parquet(files[0]).limit(200_000), workload.formula, **workload.options)  # to warm up
    for millions in sorted(sizes):
        frame = spark.read.parquet(*files[: files_for(millions)])
        with counting_passes() as (every, own):
            model, seconds = timed(partial(nestla.fit, frame, workload.formula, **workload.options))
        rows, peak = model.summary().n_rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        cells = (
            f"{rows:,}",
            f"{seconds:.1f}",
            f"{seconds / rows * 1e6:.2f}",
            every.call_count,
            own.call_count,
            f"{peak:.0f}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def against_mllib(spark, files: list[str]) -> None:
    """Each gets the better of two runs, and MLlib the better of reading the files in each pass and caching them."""
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import GeneralizedLinearRegression

    frame = spark.read.parquet(*files)
    vectors = VectorAssembler(inputCols=COVARIATES, outputCol="features").transform(frame).select("features", "y")
    peer = GeneralizedLinearRegression(family="poisson", labelCol="y")
    ours = [timed(partial(nestla.fit, frame, f"y ~ {' + '.join(COVARIATES)}", family="poisson")) for _ in range(2)]
    theirs = [timed(partial(peer.fit, vectors)) for _ in range(2)]
    theirs.append(timed(partial(peer.fit, vectors.cache())))
    vectors.unpersist(blocking=True)
    estimates, other = ours[0][0].summary().coefficients_frame().estimate, theirs[0][0]
    gap = np.abs(estimates - [other.intercept, *other.coefficients]).max()
    our_times, their_times = ([round(seconds, 1) for _, seconds in runs] for runs in (ours, theirs))
    print(
        f"Poisson GLM, {len(files) * FILE_ROWS:,} rows: nestla {our_times} s, MLlib {their_times} s (the last cached), "
        f"{min(their_times) / min(our_times):.2f}× against a goal of 1.2×. The coefficients differ by {gap:.0e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--additive", type=int, nargs="*", default=[5, 20], help="millions of rows; none to skip it")
    parser.add_argument("--glm", type=int, default=5, help="millions of rows; 0 to skip it")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "PySpark does not yet")
    with tempfile.TemporaryDirectory() as folder:
        curved = write(curves, Path(folder), max(arguments.additive, default=0))
        counted = write(counts, Path(folder), arguments.glm)
        with start("local[*]", "6g") as spark:
            if curved:
                additive(spark, curved, arguments.additive)
            if counted:
                against_mllib(spark, counted)


if __name__ == "__main__":
    main()
