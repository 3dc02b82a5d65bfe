"""The goals of two large factors that are crossed at random, so that their sparse factor would fill in."""

from functools import partial

import numpy as np
import pandas as pd
from goal import Goal, same_estimates, summarised
from stopwatch import Peer

import nestla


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
    "two_way": Goal(
        two_way,
        lambda d: summarised(nestla.fit(d, "y ~ x0 + x1 + absorb(a) + absorb(b)")),
        1,
        Peer("fixest::feols(y ~ x0 + x1 | a + b, d, vcov = 'iid', nthreads = 2)", "coef(m)"),
        same_estimates("x0", "x1"),
    ),
}
