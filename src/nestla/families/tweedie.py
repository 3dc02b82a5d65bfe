from dataclasses import dataclass, field

import numpy as np

from nestla.arrays import Floats
from nestla.calculus.jet import Value, in_rows, piecewise
from nestla.calculus.wright import log_wright
from nestla.families.base import Dispersion, Family, Moments, Observations, Support
from nestla.families.poisson import draw_counts
from nestla.parameters.declared import Setting
from nestla.parameters.scales import Interval, LogVariance


@dataclass(frozen=True)
class Tweedie(Family):
    """Amounts that can be zero, with variance phi·μ^power. Each is a Poisson number of Gamma amounts, added up."""

    phi: Setting = 1.0
    power: Setting = 1.5
    link: str = field(default="log", kw_only=True)

    key = "tweedie"
    links = ("log",)
    support = Support(
        "numbers that are not negative", lambda rows: rows.y >= 0, "Use the gaussian or student-t family."
    )
    dispersions = (
        Dispersion("phi", LogVariance(1), "the terms account for all of the variation"),
        Dispersion("power", Interval(1, 2), "the amounts are much like counts", keyword=None, limits=(1.01, 1.99)),
    )
    weights_divide_dispersion = True

    def log_density(self, rows: Observations, eta: Value, phi: Value, power: Value) -> Value:
        above, below, precision = power - 1, 2 - power, rows.weight / phi
        positive, shape = np.flatnonzero(rows.y > 0), below / above
        log_z = (np.log(rows.y[positive]) - np.log(above)) * shape + (
            np.log(in_rows(precision, positive)) / above - np.log(below)
        )
        series = piecewise(rows.y.size, [(positive, log_wright(log_z, shape))])
        return series - (np.exp(eta * -above) * rows.y / above + np.exp(eta * below) / below) * precision

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value, power: Value) -> Value:
        above, below, spread = power - 1, 2 - power, phi / rows.weight
        amounts = draw_counts(rng, np.exp(eta * below) / (spread * below))
        return rng.gamma(amounts * (below / above), spread * above * np.exp(eta * above))

    def log_constant(self, rows: Observations) -> Value:
        return -np.log(np.where(rows.y > 0, rows.y, 1))

    def rough_mean(self, rows: Observations) -> Floats:
        return np.asarray(0.5 * (rows.y + (rows.y.mean() or 1)))

    def rough_dispersions(self, moments: Moments) -> tuple[float, ...]:
        return moments.weight * moments.variance / (moments.mean or 1) ** 1.5, 1.5

    def deviance(self, rows: Observations, eta: Floats, phi: Value, power: Value) -> Value:
        above, below = power - 1, 2 - power
        fitted = rows.y * np.exp(eta * -above) / above + np.exp(eta * below) / below
        return 2 * rows.weight * (fitted - rows.y**below / (above * below))
