"""The speed goals of hurdles, ordered and unordered categories, and growth charts."""

import numpy as np
import pandas as pd
from goal import Goal, Verdict, no_worse, same_estimates, summarised
from scipy.special import expit, softmax
from stopwatch import Peer

import nestla


def hurdle(rng: np.random.Generator, rows: int = 50_000) -> pd.DataFrame:
    """Return zeros by a logit, and otherwise negative binomial counts above zero. Each part has site effects."""
    site, (x0, x1) = rng.integers(rows // 100, size=rows), rng.normal(size=(2, rows))
    of_counts, of_zeros = rng.normal(0, 0.5, (2, rows // 100))[:, site]
    mean, count = np.exp(1 + 0.4 * x0 - 0.2 * x1 + of_counts), np.zeros(rows, int)
    while (again := count == 0).any():
        count[again] = rng.negative_binomial(2, 2 / (2 + mean[again]))
    is_zero = rng.random(rows) < expit(-0.5 - 0.6 * x0 + of_zeros)
    return pd.DataFrame({"x0": x0, "x1": x1, "site": site, "y": count * ~is_zero})


def ratings(rng: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    judge, (x0, x1) = rng.integers(rows // 40, size=rows), rng.normal(size=(2, rows))
    latent = rng.logistic(0.8 * x0 - 0.4 * x1 + rng.normal(0, 0.8, rows // 40)[judge])
    return pd.DataFrame({"x0": x0, "x1": x1, "judge": judge, "y": 1 + np.digitize(latent, [-2, -0.6, 0.6, 2])})


def choices(rng: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    """Return four classes, numbered from 0."""
    x0, x1 = rng.uniform(size=(2, rows))
    shares = softmax([k * 0.4 * np.sin((3 + k) * x0) + k * 0.3 * np.cos(2 * k * x1) for k in range(4)], axis=0)
    return pd.DataFrame({"x0": x0, "x1": x1, "y": (shares.cumsum(axis=0) < rng.random(rows)).sum(axis=0)})


def growth(rng: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    """Return the body mass index by age: a Box-Cox t whose median, spread and skew all change."""
    age = rng.uniform(0, 20, rows)
    median = 15 + 3 * age * np.exp(-age) + 7 * expit((age - 13) / 2.5)
    spread, power = 0.07 + 0.04 * expit((age - 8) / 2), -0.3 - 0.04 * age
    base = np.maximum(1 + power * spread * rng.standard_t(10, rows), 0.05)
    return pd.DataFrame({"age": age, "y": median * base ** (1 / power)})


def same_deviance(model: nestla.Model, answer: float) -> Verdict:
    return no_worse(model.summary().deviance, answer)


_CLASS = "~ s(x0, bs = 'cr') + s(x1, bs = 'cr')"
GOALS = {
    "hurdle": Goal(
        hurdle,
        lambda d: summarised(
            nestla.fit(d, "y ~ x0 + x1 + (1|site)", family="hurdle-nbinomial", zero_formula="x0 + (1|site)")
        ),
        100,
        Peer(
            "glmmTMB::glmmTMB(y ~ x0 + x1 + (1|site), d, glmmTMB::truncated_nbinom2, ziformula = ~ x0 + (1|site), "
            "control = glmmTMB::glmmTMBControl(parallel = 2))",
            "unlist(glmmTMB::fixef(m)[c('cond', 'zi')])",
        ),
        same_estimates("Intercept", "x0", "x1", "zero:Intercept", "zero:x0"),
        ("site",),
    ),
    "ratings": Goal(
        ratings,
        lambda d: summarised(nestla.fit(d, "y ~ x0 + x1 + (1|judge)", family="ordinal")),
        100,
        Peer("ordinal::clmm2(y ~ x0 + x1, random = judge, data = d, Hess = TRUE)", "m$beta"),
        same_estimates("x0", "x1"),
        ("y", "judge"),
    ),
    "choices": Goal(
        choices,
        lambda d: summarised(nestla.fit(d, "y ~ s(x0) + s(x1)", family="multinomial")),
        10,
        Peer(f"gam(list(y {_CLASS}, {_CLASS}, {_CLASS}), multinom(K = 3), d, optimizer = 'efs')", "deviance(m)"),
        same_deviance,
    ),
    "growth_quantile": Goal(
        growth,
        lambda d: summarised(nestla.fit(d, "y ~ s(age, k=20)", family=nestla.Quantile(0.9))),
        4,
        Peer(
            "qgam::qgam(y ~ s(age, k = 20, bs = 'cr'), d, qu = 0.9, discrete = TRUE, control = list(progress = FALSE))",
            "2 * sum((d$y - fitted(m)) * (0.9 - (d$y < fitted(m))))",
        ),
        same_deviance,
    ),
    "growth_shash": Goal(
        growth,
        lambda d: summarised(
            nestla.fit(d, "y ~ s(age)", family="shash", formulas={"sigma": "s(age)", "skew": "s(age)"})
        ),
        20,
        Peer("gamlss::gamlss(y ~ pb(age), ~ pb(age), ~ pb(age), ~ 1, BCT, d, trace = FALSE)", "deviance(m)"),
        same_deviance,
    ),
}
