"""Simulation-based calibration (Talts et al. 2018): among exact draws, the truth has a uniform rank.

Coefficients come from the prior, a response from those, and the sampler gets only the response.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

import nestla
from nestla import LKJ, HalfNormal, HalfStudentT, Horseshoe, LaplacePrior, StudentTPrior

KEPT, THINNING, BINS = 39, 5, 10
ROWS = pd.DataFrame({"x": np.linspace(-1, 1, 60), "g": np.arange(60) % 20, "y": np.arange(60) % 2})
INTERCEPT = {"Intercept": nestla.GaussianPrior(0, 1)}
MODELS = {
    "logit GAM": (
        "y ~ s(x, k=8)",
        "binomial",
        INTERCEPT | {"lambda(s(x))": 0.3, "lambda(s(x), null)": 1.0},
        lambda rng, eta: rng.binomial(1, special.expit(eta)),
    ),
    "Poisson mixed model": (
        "y ~ x + (1|g)",
        "poisson",
        INTERCEPT | {"x": nestla.GaussianPrior(0, 1), "sd(1|g)": 1.0},
        lambda rng, eta: rng.poisson(np.exp(eta)),
    ),
}


def uniformity(name: str, simulations: int) -> np.ndarray:
    """A χ² p-value for the ranks of each coefficient, and of the log-likelihood's kernel."""
    formula, family, priors, respond = MODELS[name]
    # With weights of next to nothing, the posterior is the prior.
    weightless = nestla.fit(ROWS.assign(w=1e-12), formula, family=family, priors=priors, weights="w")
    prior = weightless.latent_marginals()
    model, rng = nestla.fit(ROWS, formula, family=family, priors=priors), np.random.default_rng(0)
    design, ranks = model.design_matrix(ROWS), []
    for seed in range(simulations):
        truth = rng.normal(prior.mean, prior.std)
        y = respond(rng, design @ truth)
        draws = model.sample(ROWS.assign(y=y), samples=KEPT * THINNING, warmup=60, chains=1, seed=seed)[::THINNING]
        every = np.vstack([truth, draws])
        eta = every @ design.T
        every = np.column_stack(
            [every, eta @ y - (np.logaddexp(0, eta) if family == "binomial" else np.exp(eta)).sum(1)]
        )
        ranks.append((every[1:] < every[0]).sum(axis=0) * BINS // (KEPT + 1))
    return _p_values(ranks)


def _p_values(ranks: list[np.ndarray]) -> np.ndarray:
    return np.array([stats.chisquare(np.bincount(column, minlength=BINS)).pvalue for column in np.transpose(ranks)])


# In these the hyperparameters and any local variances are drawn too.
WIDE = ROWS.assign(g=ROWS.index % 6, **dict(zip("abcd", np.random.default_rng(0).normal(size=(4, 60)), strict=True)))
HIERARCHIES = {
    "t and Laplace slopes": (
        "y ~ x + a + (1|g)",
        "binomial",
        INTERCEPT | {"x": StudentTPrior(3, 0.5, 0.5), "a": LaplacePrior(0.5), "sd(1|g)": HalfNormal(1)},
    ),
    "horseshoe": (
        "y ~ x + a + b + c + d",
        "gaussian",
        INTERCEPT | {"slopes": Horseshoe(2), "sigma": HalfStudentT(4, 1)},
    ),
    "Poisson random walk": (
        "y ~ x + rw1(g)",
        "poisson",
        INTERCEPT | {"x": nestla.GaussianPrior(0, 1), "sd(rw1(g))": HalfNormal(0.7)},
    ),
    "LKJ": (
        "y ~ 1 + (x + a|g)",
        "gaussian",
        INTERCEPT | {"cor(g)": LKJ(2), "sigma": 1.0} | {f"sd({name}|g)": HalfNormal(1) for name in "1xa"},
    ),
}


def joint_uniformity(name: str, simulations: int) -> np.ndarray:
    """A χ² p-value for the ranks of each coefficient, of its size, and of each hyperparameter."""
    formula, family, priors = HIERARCHIES[name]
    model = nestla.fit(WIDE, formula, family=family, priors=priors, hyperparameters="integrate")
    prior, ranks = model.sample(WIDE, prior_only=True, samples=simulations, chains=1), []

    def quantities(draws: nestla.PosteriorSamples) -> np.ndarray:
        return np.column_stack([draws.samples, abs(draws.samples), *draws.hyperparameters.values()])

    for seed, (truth, y) in enumerate(zip(quantities(prior), prior.simulate(WIDE, seed=0), strict=True)):
        draws = model.sample(WIDE.assign(y=y), samples=KEPT * THINNING, warmup=60, chains=1, seed=seed)
        ranks.append((quantities(draws)[::THINNING] < truth).sum(axis=0) * BINS // (KEPT + 1))
    return _p_values(ranks)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    warnings.filterwarnings("ignore", "The chains may not")  # They are too short for R-hat.
    for name in sys.argv[2:] or MODELS | HIERARCHIES:
        p_values = (uniformity if name in MODELS else joint_uniformity)(name, count)
        print(
            f"{name}, {count} simulations: the smallest of {p_values.size} p-values is {p_values.min():.3f}", flush=True
        )
