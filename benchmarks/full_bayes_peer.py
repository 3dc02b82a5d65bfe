"""Times nutpie on a non-centred PyMC model with nestla's default priors. full_bayes.py calls it.

Each model returns the quantities that nestla reports: the coefficients, and then the hyperparameters.
"""

import sys
import time
from pathlib import Path

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

PATIENCE = 40  # CPU seconds after which no further seed is tried


def sds(count, unit=1.0):
    return pm.HalfStudentT("sd", nu=3, sigma=2.5 * unit, shape=count)


def fixed(table, columns):
    x = pd.get_dummies(table[columns], drop_first=True).to_numpy(float)
    level, slopes = pm.Flat("level"), pm.Flat("slopes", shape=x.shape[1])
    return level + (x - x.mean(axis=0)) @ slopes, [(level - x.mean(axis=0) @ slopes)[None], slopes]


def observe_binary(table, eta):
    pm.Potential("y", -pt.softplus((1.0 - 2 * table.y.to_numpy()) * eta).sum())  # quicker than pm.Bernoulli


def radon(table, folder):
    (eta, reported), floor, county = fixed(table, ["floor", "uranium"]), table.floor.to_numpy(), table.county.to_numpy()
    sd, rho = sds(3, table.y.std(ddof=0) / np.array([1, 1, floor.std()])), pm.Uniform("rho", -1, 1)
    z = pm.Normal("z", shape=(2, county.max() + 1))
    slope = sd[2] * (rho * z[0] + pt.sqrt(1 - rho**2) * z[1])
    level = sd[1] * z[0] - floor.mean() * slope  # The priors apply at the mean of floor.
    pm.Normal("y", eta + level[county] + slope[county] * floor, sd[0], observed=table.y)
    covariance = rho * sd[1] - floor.mean() * sd[2]
    at_zero = pt.sqrt(covariance**2 + (1 - rho**2) * sd[1] ** 2)
    return [*reported, pt.stack([level, slope], 1).ravel(), pt.stack([sd[0], at_zero, sd[2], covariance / at_zero])]


def bym2_small(table, folder):
    """After Morris et al. (2019), with an exact sum to zero."""
    (eta, reported), links = fixed(table, ["x"]), np.load(folder / "given.npz")["links"]
    scale = np.exp(np.log(np.linalg.pinv(np.diag(links.sum(axis=1)) - links, 1e-10).diagonal()).mean())
    (i, j), sd, phi = np.triu(links).nonzero(), sds(1), pm.Uniform("phi")
    smooth = pm.ZeroSumNormal("smooth", sigma=1e3, shape=len(table))
    pm.Potential("besag", -0.5 * pt.sum((smooth[i] - smooth[j]) ** 2))
    effect = sd * (pt.sqrt(phi / scale) * smooth + pt.sqrt(1 - phi) * pm.Normal("z", shape=len(table)))
    pm.Poisson("y", pt.exp(eta + effect + table.log_e.to_numpy()), observed=table.y)
    return [*reported, effect, sd, phi[None]]


def verbagg(table, folder):
    (eta, reported), sd = fixed(table, ["Anger", "Gender", "btype", "situ"]), sds(2)
    for j, name in enumerate(["id", "item"]):
        codes, levels = pd.factorize(table[name], sort=True)
        reported.append(sd[j] * pm.Normal(name, shape=levels.size))
        eta += reported[-1][codes]
    observe_binary(table, eta)
    return [*reported, sd]


def gam_small(table, folder):
    given = np.load(folder / "given.npz")
    parts, shares = given["parts"], given["shares"]
    level, sd, owner = pm.Flat("level"), sds(shares.size), parts.argmax(axis=0)
    beta = sd[owner] * (parts.max(axis=0) * shares[owner]) ** -0.5 * pm.Normal("z", shape=owner.size)
    observe_binary(table, level + given["design"] @ beta)
    return [level[None], beta, shares / sd**2]


def main(name, folder, chains, draws):
    with pm.Model() as model:
        pm.Deterministic("reported", pt.concatenate(globals()[name](pd.read_csv(folder / "table"), folder)))
    compiled, runs, seconds = nutpie.compile_pymc_model(model), [], []
    options = {"draws": draws, "tune": 400, "chains": chains, "progress_bar": False, "save_warmup": False}
    while len(runs) < 3 and sum(seconds) < PATIENCE:
        began = time.process_time()
        runs.append(nutpie.sample(compiled, seed=1 + len(runs), **options).posterior["reported"].to_numpy())
        seconds.append(time.process_time() - began)
    np.savez(folder / "draws.npz", cpu=seconds, draws=runs)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
