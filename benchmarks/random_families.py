"""The responses of the random models in the further families. They have seeds of their own."""

from functools import partial

import family_draws as draws
import numpy as np
from random_data import NOISE_TERMS, Study, each, exposed, gamma, located, nbinomial, precision, predictor, spread
from scipy import stats
from scipy.special import expit

import nestla

_LARGEST_TABULATED = 60.0  # Larger means of COM-Poisson counts need longer tables to be drawn.


def varying(study: Study, parameter: str, size: float) -> np.ndarray | float:
    """The effect on a parameter, in the quarter of the cases that give it a formula."""
    if study.rng.random() > 0.25:
        return 0.0
    study.options.setdefault("formulas", {})[parameter], effect = predictor(study, NOISE_TERMS, 1, size)
    return effect


def hurdle(kind: str, study: Study, eta: np.ndarray) -> np.ndarray:
    odds = study.choose(0.1, 0.5, 2) * spread(study, "zero_formula")
    phi = study.between(0.7, 50) * (1 if kind == "poisson" else spread(study))
    mean = exposed(study, eta) if kind in ("poisson", "nbinomial") else np.exp(eta) * study.unit()
    return draws.above(study.rng, draws.PAST_A_HURDLE[kind](mean, phi)) * (
        study.rng.random(eta.size) > odds / (1 + odds)
    )


def beta_binomial(study: Study, eta: np.ndarray) -> np.ndarray:
    trials, phi = study.rng.integers(1, study.choose(6, 20, 1000), study.rows), study.between(1, 200) * spread(study)
    study.options["trials"] = study.add("n", trials)
    return study.rng.binomial(trials, study.rng.beta(expit(eta) * phi, expit(-eta) * phi))


def nbinomial1(study: Study, eta: np.ndarray) -> np.ndarray:
    phi = study.between(0.05, 10) * spread(study)
    return study.rng.poisson(study.rng.gamma(exposed(study, eta) / phi, phi))


def com_poisson(study: Study, eta: np.ndarray) -> np.ndarray:
    mean = np.exp(eta) * min(study.between(1, 10), _LARGEST_TABULATED / np.exp(eta.max()))
    return draws.com_poisson(study.rng, mean, study.between(0.2, 4) * spread(study))


def quasipoisson(study: Study, eta: np.ndarray) -> np.ndarray:
    phi = study.between(0.05, 5) * spread(study) + 1
    return study.rng.poisson(study.rng.gamma(exposed(study, eta) / (phi - 1), phi - 1)) * study.choose(1, study.unit())


def quasibinomial(study: Study, eta: np.ndarray) -> np.ndarray:
    trials, phi = study.choose(5, 30), study.between(1, 100)
    successes = study.rng.binomial(trials, study.rng.beta(expit(eta) * phi, expit(-eta) * phi))
    if study.rng.random() < 0.5:
        return successes / trials
    study.options["trials"] = study.add("n", np.full(study.rows, trials))
    return successes


def ordered_beta(study: Study, eta: np.ndarray) -> np.ndarray:
    cuts = study.choose(-1, -2.5, -30), study.choose(1.5, 3, 30)
    return draws.ordered_beta(study.rng, eta, study.between(3, 200) * spread(study), cuts)


def lognormal(study: Study, eta: np.ndarray) -> np.ndarray:
    sigma = study.between(0.02, 2) * spread(study) / np.sqrt(precision(study))
    return study.rng.lognormal(eta, sigma) * study.unit()


def inverse_gaussian(study: Study, eta: np.ndarray) -> np.ndarray:
    return study.rng.wald(np.exp(eta), study.between(1, 200) * spread(study) * precision(study)) * study.unit()


def multinomial(study: Study, eta: np.ndarray) -> np.ndarray:
    loadings = np.append(0, study.rng.uniform(-1, 1, study.choose(1, 2, 3)))
    return np.char.add("class", study.rng.gumbel(loadings[:, None] * eta).argmax(axis=0).astype(str))


def shash(study: Study, eta: np.ndarray) -> np.ndarray:
    skew, tail = study.choose(0, 0.5, -1) + varying(study, "skew", 0.3), study.choose(0.6, 1, 1.4)
    return located(draws.shash(study.rng.normal(size=study.rows), skew, tail), study, eta)


def gev(study: Study, eta: np.ndarray) -> np.ndarray:
    shape = study.choose(-0.25, 0, 0.1, 0.4) + varying(study, "shape", 0.05)
    return located(stats.genextreme.rvs(-shape, size=study.rows, random_state=study.rng), study, eta)


def quantile(study: Study, eta: np.ndarray) -> np.ndarray:
    law, probability = study.choose(stats.norm(), stats.t(3), stats.gamma(2)), study.choose(0.1, 0.5, 0.75, 0.9)
    study.options["family"] = nestla.Quantile(probability)
    errors = (law.rvs(study.rows, random_state=study.rng) - law.ppf(probability)) * np.exp(varying(study, "sigma", 0.4))
    return (eta + errors * study.between(0.05, 3) + study.choose(0, 1e4)) * study.unit()


FAMILIES = {
    **{f"hurdle-{kind}": partial(hurdle, kind) for kind in draws.PAST_A_HURDLE},
    "beta-binomial": beta_binomial,
    "nbinomial1": nbinomial1,
    "com-poisson": com_poisson,
    "quasipoisson": quasipoisson,
    "quasibinomial": quasibinomial,
    "ordered-beta": ordered_beta,
    "lognormal": lognormal,
    "inverse-gaussian": inverse_gaussian,
    "multinomial": multinomial,
    "shash": shash,
    "gev": gev,
    "quantile": quantile,
}


def of_family(name: str, study: Study, eta: np.ndarray) -> str:
    study.options["family"] = name
    study.columns["y"] = FAMILIES[name](study, eta)
    return "y"


def censored(study: Study, eta: np.ndarray) -> str:
    """Responses below one limit or above another are known only to be so."""
    study.options["family"], study.largest_count = study.choose("gaussian", "gamma", "nbinomial"), 100.0
    draw = {"gamma": gamma, "nbinomial": nbinomial}.get(study.options["family"])
    y = draw(study, eta) if draw else located(study.rng.normal(size=study.rows), study, eta)
    low, high = np.quantile(y, study.choose((0, 0.7), (0.3, 1), (0.1, 0.9)), method="nearest")
    study.columns["low"] = np.where(y <= low, np.nan, np.minimum(y, high))
    study.columns["high"] = np.where(y >= high, np.nan, np.maximum(y, low))
    return "Interval(low, high)"


def truncated(study: Study, eta: np.ndarray) -> str:
    """Counts above zero, or amounts above a limit that differs between rows."""
    kind = study.options["family"] = study.choose(*draws.PAST_A_HURDLE)
    is_count = kind in ("poisson", "nbinomial")
    mean, low = (
        (exposed(study, eta), 0) if is_count else (np.exp(eta), study.rng.uniform(0.1, 0.6, eta.size) * np.exp(eta))
    )
    study.options["truncation"] = (0 if is_count else study.add("limit", low), None)
    study.columns["y"] = draws.above(study.rng, draws.PAST_A_HURDLE[kind](mean, study.between(2, 50)), low)
    return "y"


RESPONSES = {name: each(of_family, name) for name in FAMILIES} | {"censored": [censored], "truncated": [truncated]}
