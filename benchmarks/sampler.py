"""Times one sampler on one table. sampling.py calls it with a folder that describes the job."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

CHAINS, DRAWS = 2, 1000


def nestla_sampler(job, table, folder):
    import nestla

    model = nestla.fit(table, job["formula"], family="binomial")
    return lambda draws, seed: model.sample(table, samples=draws, warmup=100, chains=CHAINS, seed=seed).samples


def gamfit_sampler(job, table, folder):
    import gamfit

    model = gamfit.fit(table, job["formula"], family="binomial")
    return lambda draws, seed: np.asarray(model.sample(table, samples=draws, seed=seed).samples)  # its own chains


def nutpie_sampler(job, table, folder):
    """The posterior that nestla samples, from its design and its prior, with the hyperparameters fixed."""
    import nutpie
    import pymc as pm

    given = np.load(folder / "model.npz")
    dense = given["dense"]
    scale = np.where(given["sd"] < 100, given["sd"], 1.0)  # non-centred, but for the vague priors
    with pm.Model() as model:
        beta = scale * pm.Normal("z", sigma=given["sd"] / scale)
        eta = dense @ beta[: dense.shape[1]] + sum(beta[columns] for columns in given["groups"])
        pm.Bernoulli("y", logit_p=eta, observed=table.y)
    compiled = nutpie.compile_pymc_model(model)

    def sample(draws, seed):
        options = {"tune": 400, "chains": CHAINS, "seed": seed, "progress_bar": False}
        trace = nutpie.sample(compiled, draws=draws, low_rank_modified_mass_matrix=job["low_rank"], **options)
        return trace.posterior["z"].to_numpy().reshape(CHAINS * draws, -1) * scale

    return sample


def main(folder):
    job = json.loads((folder / "job").read_text())
    sample = globals()[f"{job['peer']}_sampler"](job, pd.read_csv(folder / "table"), folder)
    sample(200, 0)  # so that nothing is compiled or loaded while the clock runs
    began, cpu = time.perf_counter(), time.process_time()
    draws = sample(DRAWS, job["seed"])
    seconds = {"wall": time.perf_counter() - began, "cpu": time.process_time() - cpu}
    np.savez(folder / "draws.npz", draws=draws.reshape(-1, DRAWS, draws.shape[1]), **seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
