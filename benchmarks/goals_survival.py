"""The speed goals of the Cox model: alone, with a thousand frailties, and with three smooths."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from goal import Goal, Verdict, no_worse, same_estimates, summarised
from stopwatch import Peer

import nestla

_NAMES = [f"x{j}" for j in range(10)]
_TEN = f"Surv(time, event) ~ {' + '.join(_NAMES)}"


def followed(rng: np.random.Generator, x: np.ndarray, eta: np.ndarray) -> pd.DataFrame:
    """Return the covariates with Weibull times, of which about a quarter are censored."""
    death, end = (rng.exponential(size=eta.size) / np.exp(eta)) ** (1 / 1.5), rng.uniform(0.2, 3, eta.size)
    return pd.DataFrame(x, columns=_NAMES[: x.shape[1]]).assign(time=np.minimum(death, end), event=(death <= end) * 1)


def clinics(sd: float, rng: np.random.Generator, rows: int = 100_000) -> pd.DataFrame:
    x, clinic = rng.normal(size=(rows, 10)), rng.integers(rows // 100, size=rows)
    eta = x @ np.linspace(-0.4, 0.4, 10) + rng.normal(0, sd, rows // 100)[clinic]
    return followed(rng, x, eta).assign(clinic=clinic)


def curved(rng: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    x = rng.uniform(size=(rows, 4))
    eta = 0.7 * np.sin(2 * np.pi * x[:, 0]) + 0.2 * np.exp(2 * x[:, 1]) - 3 * (x[:, 2] - 0.5) ** 2 + 0.5 * x[:, 3]
    return followed(rng, x, eta - eta.mean())


def cox(formula: str, table: pd.DataFrame) -> nestla.Model:
    return summarised(nestla.fit(table, formula, survival_likelihood="cox"))


def coxph(formula: str) -> Peer:
    return Peer(f"coxph({formula}, d, ties = 'breslow', timefix = FALSE)", "coef(m)")


def same_fit(model: nestla.Model, answer: Any) -> Verdict:
    slope = same_estimates("x3")(model, answer[0])
    loss = no_worse(-model.summary().log_likelihood, answer[1], "partial deviance")
    return f"{slope[0]}, {loss[0]}", slope[1] and loss[1]


_GAM = Peer(
    "gam(time ~ x3 + s(x0, bs = 'cr') + s(x1, bs = 'cr') + s(x2, bs = 'cr'), cox.ph(), d, weights = event)",
    "c(coef(m)[[1]], -logLik(m))",
)
GOALS = {
    "cox": Goal(partial(clinics, 0.0), partial(cox, _TEN), 4, coxph(_TEN), same_estimates(*_NAMES)),
    "cox_frailty": Goal(
        partial(clinics, 0.5),
        partial(cox, f"{_TEN} + (1|clinic)"),
        40,
        coxph(f"{_TEN} + frailty(clinic, distribution = 'gaussian', sparse = TRUE)"),
        same_estimates(*_NAMES),
    ),
    "cox_smooth": Goal(curved, partial(cox, "Surv(time, event) ~ x3 + s(x0) + s(x1) + s(x2)"), 8, _GAM, same_fit),
}
