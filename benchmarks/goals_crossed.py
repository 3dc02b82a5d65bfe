"""The goals of large factors that are crossed at random."""

from functools import partial

import numpy as np
import pandas as pd
from goal import Goal, same_estimates, summarised
from stopwatch import Peer

import nestla

RATING_FACTORS = {"f0": 5, "f1": 10, "f2": 20, "f3": 50, "f4": 200}
_RATED = ["x0", "x1", *RATING_FACTORS]


def crossed(rows: int, family: str, rng: np.random.Generator) -> pd.DataFrame:
    a, b, x = rng.integers(rows // 20, size=rows), rng.integers(rows // 50, size=rows), rng.normal(size=(2, rows))
    eta = 0.2 + [0.5, -0.3] @ x + rng.normal(0, 0.7, rows // 20)[a] + rng.normal(0, 0.5, rows // 50)[b]
    y = eta + rng.normal(size=rows) if family == "gaussian" else 1 * (rng.logistic(size=rows) < eta)
    return pd.DataFrame({"x0": x[0], "x1": x[1], "a": a, "b": b, "y": y})


def two_way(rng: np.random.Generator, rows: int = 1_000_000) -> pd.DataFrame:
    """The factors' effects are confounded with the covariates."""
    a, b = rng.integers(rows // 20, size=rows), rng.integers(rows // 200, size=rows)
    effect = rng.normal(size=rows // 20)[a] + rng.normal(0, 0.5, rows // 200)[b]
    x = rng.normal(size=(2, rows)) + 0.3 * effect
    return pd.DataFrame({"x0": x[0], "x1": x[1], "a": a, "b": b, "y": [0.5, -0.3] @ x + effect + rng.normal(size=rows)})


def claims(rng: np.random.Generator, rows: int = 1_000_000) -> pd.DataFrame:
    """Return counts with five rating factors of 5 to 200 unequal levels."""
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x0", "x1"]).assign(exposure=rng.uniform(0.1, 1, rows))
    eta = -1.5 + 0.2 * table.x0 - 0.1 * table.x1
    for name, count in RATING_FACTORS.items():
        level = rng.choice(count, rows, p=rng.dirichlet(np.full(count, 5)))
        table[name], eta = pd.Categorical(level), eta + rng.normal(0, 0.2, count)[level]
    return table.assign(y=rng.poisson(table.exposure * np.exp(eta)))


def crossed_goal(rows: int, family: str) -> Goal:
    likelihood = "gaussian" if family == "gaussian" else "bernoulli_logit"
    call = (
        f"gpboost.GPModel(group_data=d[['a', 'b']], likelihood='{likelihood}', matrix_inversion_method='iterative')"
        ".fit(y=d.y, X=d[['x0', 'x1']].assign(one=1.0), params={'num_rand_vec_trace': 2})"
    )
    return Goal(
        partial(crossed, rows, family),
        lambda d: summarised(nestla.fit(d, "y ~ x0 + x1 + (1|a) + (1|b)", family=family)),
        2,
        Peer(call, "numpy.atleast_2d(m.get_coef())[0, :2]", "gpboost"),
        same_estimates("x0", "x1"),
    )


GOALS = {
    "crossed_small": crossed_goal(200_000, "gaussian"),
    "crossed_small_logit": crossed_goal(200_000, "binomial"),
    "crossed": crossed_goal(1_000_000, "gaussian"),
    "crossed_logit": crossed_goal(1_000_000, "binomial"),
    "glm_factors": Goal(
        claims,
        lambda d: summarised(nestla.fit(d, f"y ~ {' + '.join(_RATED)} + offset(log(exposure))", family="poisson")),
        5,
        Peer(
            "glum.GeneralizedLinearRegressor(family='poisson', alpha=0, drop_first=True, gradient_tol=1e-6,"
            " solver='irls-ls', robust=False)"
            f".fit(d[{_RATED}], d.y, offset=numpy.log(d.exposure), store_covariance_matrix=True)",
            "m.coef_[:2]",
            "glum",
        ),
        same_estimates("x0", "x1"),
        tuple(RATING_FACTORS),
    ),
    "two_way": Goal(
        two_way,
        lambda d: summarised(nestla.fit(d, "y ~ x0 + x1 + absorb(a) + absorb(b)")),
        1,
        Peer("fixest::feols(y ~ x0 + x1 | a + b, d, vcov = 'iid', nthreads = 2)", "coef(m)"),
        same_estimates("x0", "x1"),
    ),
}
