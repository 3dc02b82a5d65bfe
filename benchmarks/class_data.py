"""A simulation for each class of model, with its known truth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

FRAILTY_SD = 0.6
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


class Simulation(NamedTuple):
    """`law` is P(Y > y) given the covariates. A binary response is 1 with the probability that it gives at y = 0."""

    left: str
    options: dict[str, Any]
    law: Callable[[Any, pd.DataFrame], np.ndarray]
    slope: float | None = 0.5  # the coefficient of w, unless a learned scale multiplies it

    def formula(self, right: str = "w + s(x)") -> str:
        return f"{self.left} ~ {right}"

    @property
    def is_survival(self) -> bool:
        return self.left.startswith("Surv")

    @property
    def is_binary(self) -> bool:
        return self.left == "yes"

    def table(self, rows: int, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"x": rng.uniform(size=rows), "w": rng.normal(size=rows), "z": rng.normal(size=rows)})
        return self.with_responses(table.assign(v=rng.integers(2, size=rows), g=rng.integers(12, size=rows)), rng)

    def with_responses(self, table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        share = rng.uniform(size=(rows := len(table)))
        if self.is_binary:
            return table.assign(yes=(share < self.law(0, table)) * 1)
        if not self.is_survival:
            return table.assign(y=self.quantile(share, table))
        # A third of the rows enter late, and so are drawn from what is left of their curves.
        entry = rng.uniform(0, 0.5, rows) * (rng.random(rows) < 1 / 3)
        time = self.quantile(share * self.law(np.maximum(entry, 1e-12), table), table)
        time = np.maximum(time, entry * (1 + 1e-6))  # Survival to the entry can underflow.
        end = entry + rng.uniform(0.2, 4, rows)
        is_window = self.options.get("survival_likelihood") == "latent-binary"
        return table.assign(entry=entry, exit=end if is_window else np.minimum(time, end), event=(time <= end) * 1)

    def quantile(self, above: np.ndarray, table: pd.DataFrame) -> np.ndarray:
        response = np.exp if self.is_survival else np.sinh
        low, high = np.full((2, len(table)), [[-20.0], [20.0]])
        for _ in range(40):
            middle = (low + high) / 2
            is_low = self.law(response(middle), table) > above
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        return response(low)


def eta(table: pd.DataFrame) -> np.ndarray:
    return 0.5 * table.w.to_numpy() + 0.7 * np.sin(5 * table.x.to_numpy()) - 0.3


def sigma(table: pd.DataFrame) -> np.ndarray:
    return np.exp(0.4 * table.v.to_numpy())


def bent(time: np.ndarray) -> np.ndarray:
    """A baseline that is not straight in log time."""
    return np.log(time) + 0.4 * np.tanh(np.log(time))


def given_score(marginal: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    slope = 0.4 + 0.5 * table.v.to_numpy()
    return marginal * np.hypot(1, slope) + slope * table.z.to_numpy()


def frail(time: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    return np.exp(-np.outer(time**1.4 * np.exp(eta(table)), np.exp(FRAILTY_SD * _NODES))) @ _WEIGHTS / _WEIGHTS.sum()


def survival(likelihood: str, law: Callable[..., np.ndarray], **options: Any) -> Simulation:
    return Simulation("Surv(entry, exit, event)", {"survival_likelihood": likelihood} | options, law)


_SLOPE = {"z_column": "z", "logslope_formula": "v"}
CLASSES = {
    "standard": Simulation("yes", {}, lambda _, d: expit(eta(d))),
    "link wiggle": Simulation("yes", {"flexible_link": True}, lambda _, d: -np.expm1(-np.exp(1.5 * eta(d))), None),
    "royston-parmar": survival("transformation", lambda t, d: np.exp(-np.exp(bent(t) + eta(d)))),
    "weibull": survival("weibull", lambda t, d: np.exp(-(t**1.4) * np.exp(eta(d)))),
    "survival location-scale": survival(
        "location-scale", lambda t, d: ndtr((eta(d) - bent(t)) / sigma(d)), noise_formula="v"
    ),
    "survival marginal-slope": survival(
        "marginal-slope", lambda t, d: ndtr(-given_score(bent(t) + eta(d), d)), **_SLOPE
    ),
    "latent": survival("latent", frail),
    "latent-binary": survival("latent-binary", frail, frailty_sd=FRAILTY_SD),
    "gaussian location-scale": Simulation("y", {"noise_formula": "v"}, lambda y, d: ndtr((eta(d) - y) / sigma(d))),
    "binomial location-scale": Simulation(
        "yes", {"noise_formula": "v"}, lambda _, d: expit(3 * eta(d) / sigma(d)), 1.5
    ),
    "bernoulli marginal-slope": Simulation(
        "yes", {"family": "bernoulli-marginal-slope"} | _SLOPE, lambda _, d: ndtr(given_score(eta(d), d))
    ),
    "transformation-normal": Simulation(
        "y",
        {"transformation_normal": True, "noise_formula": "v"},
        lambda y, d: ndtr((eta(d) - 1.5 * np.arcsinh(y)) / sigma(d)),
    ),
}


def covered(simulation: Simulation, model: Any, table: pd.DataFrame, level: float) -> float:
    """Return the share of rows whose limits hold the truth: of survival at three times, of a score, or of the mean."""
    predicted = model.predict(table, interval=level)
    if simulation.is_survival:
        times = [0.5, 1.0, 2.0]
        lower, upper = predicted.survival_limits_at(times, level)
        truth = np.transpose([simulation.law(np.full(len(table), time), table) for time in times])
    else:
        lower, upper = predicted.mean_lower, predicted.mean_upper
        truth = simulation.law(0, table) if simulation.is_binary else eta(table)
        if "transformation_normal" in simulation.options:
            truth = -ndtri(simulation.law(table.y.to_numpy(), table))
    return float(np.mean((lower <= truth) & (truth <= upper)))
