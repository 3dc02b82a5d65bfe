from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import ndtr

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.base import AMOUNTS, AuxiliaryParameter, Family, Moments, Observations
from nestla.families.poisson import draw_counts
from nestla.formula.expressions import numbers
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.cumulative import MOST_AMOUNTS, poisson_gamma_cdf
from nestla.numerics.calculus.jet import Value, in_rows, piecewise
from nestla.numerics.calculus.wright import log_wright
from nestla.parameters.declared import Setting
from nestla.parameters.scales import Interval, LogVariance

_PHI = AuxiliaryParameter(
    "phi", LogVariance(1, steps_in_logs=True), "the terms account for all of the variation", is_scale=True
)
_POWER = AuxiliaryParameter("power", Interval(1, 2), "the amounts are much like counts", keyword=None)
_LOWEST_POWER = 1.01  # nearer to 1, the density is a row of spikes
_LOWEST_ON_GRID = 1.05  # the same bound for responses on a grid, which such spikes would fit too well
_HIGHEST_POWER = 1.99  # nearer to 2, the series needs ever more terms
# If the Gamma shape is at most this times j, the density ripples by under 2% near a sum of j amounts. A larger value
# allows a lower power, and more ripple.
_SMOOTH_SHAPE = 4.0


@dataclass(frozen=True)
class Tweedie(Family):
    """Amounts that can be zero, with variance phi·μ^power.

    Each is the sum of a Poisson number of Gamma amounts. The density is the series of Dunn and Smyth (2005).

    An estimated `power` lies between 1.01 and 1.99. Near 1 the density has a spike at each multiple of `phi`, and on
    counts those would hide any extra dispersion. So if most positive responses are whole numbers, or multiples of the
    smallest, the power is at least 1.05 and at least `1 + 1/(1 + 4m)`, where the smallest is `m` such steps. That is
    1.2 if there is a count of one, and it overstates the variance of Poisson counts by about a quarter.
    """

    phi: Setting = 1.0
    power: Setting = 1.5
    link: str = field(default="log", kw_only=True)
    lowest_power: float = field(default=_LOWEST_POWER, kw_only=True, repr=False)  # bounds the estimate

    key = "tweedie"
    links = ("log",)
    support = AMOUNTS
    weights_divide_dispersion, is_orthogonal = True, True

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return _PHI, _POWER._replace(limits=(self.lowest_power, _HIGHEST_POWER))

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        """Return a copy with a higher bound on the power if the responses lie on a grid.

        Near a power of 1 the density has a spike at each multiple of phi. Those would pull phi to the grid's step,
        whatever the variance.
        """

        def smallest(part: Table) -> float:
            y = numbers(response, part)
            return float(y.min(initial=np.inf, where=y > 0))

        def count_on_grid(step: float, part: Table) -> tuple[float, float]:
            """Return the positive responses on the grid minus those off it, and the least multiple of the step."""
            multiples, counts = numbers(response, part) / step, numbers(frequencies, part) if frequencies else 1
            is_on = (np.abs(multiples - np.rint(multiples)) < 1e-6) & (multiples > 0.5)
            return np.sum(counts * (2 * is_on - 1) * (multiples > 0)), multiples.min(initial=np.inf, where=is_on)

        for step in dict.fromkeys([observed.gather(smallest, min), 1.0]):
            lead, least = observed.gather(partial(count_on_grid, step), lambda a, b: (a[0] + b[0], min(a[1], b[1])))
            if lead > 0:
                return replace(self, lowest_power=max(1 + 1 / (1 + _SMOOTH_SHAPE * round(least)), _LOWEST_ON_GRID))
        return self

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

    def cdf(self, rows: Observations, eta: Floats, phi: Value, power: Value) -> Value:
        above, below, spread = power - 1, 2 - power, phi / rows.weight
        rate, reach = np.broadcast_arrays(
            np.exp(eta * below) / (spread * below), rows.y * np.exp(eta * -above) / (spread * above)
        )
        probability, is_few = np.empty(rate.shape), rate < MOST_AMOUNTS
        probability[is_few] = poisson_gamma_cdf(rate[is_few], reach[is_few], below / above)
        probability[~is_few] = _saddlepoint_cdf(rate[~is_few], reach[~is_few], below / above)
        return probability

    def turning_point(self, rows: Observations, phi: Value, power: Value) -> tuple[Value, Value]:
        """Return log y, but at least the η at which one amount is expected, where the chance of a zero falls."""
        below, spread = 2 - power, phi / rows.weight
        eta = np.maximum(np.log(rows.y), np.log(spread * below) / below)
        return eta, np.fmin(np.sqrt(spread * np.exp(eta * -below)), 1)

    def log_constant(self, rows: Observations) -> Value:
        return -np.log(np.where(rows.y > 0, rows.y, 1))

    def initial_mean(self, rows: Observations) -> Floats:
        return np.asarray(0.5 * (rows.y + (rows.y.mean() or 1)))

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return moments.weight * moments.variance / (moments.mean or 1) ** 1.5, 1.5

    def deviance(self, rows: Observations, eta: Floats, phi: Value, power: Value) -> Value:
        above, below = power - 1, 2 - power
        fitted = rows.y * np.exp(eta * -above) / above + np.exp(eta * below) / below
        return 2 * rows.weight * (fitted - rows.y**below / (above * below))


def _saddlepoint_cdf(rate: Floats, reach: Floats, shape: float) -> Floats:
    """Return the cdf by the r* approximation (Barndorff-Nielsen 1986), which is within 1e-5 for many amounts.

    `rate` is the expected number of amounts, and `reach` the response in units of the Gamma scale. At the mean the
    correction is 0/0, and its limit is a sixth of the skewness.
    """
    tilt = np.log(reach / (rate * shape)).clip(-500, 500) / (1 + shape)
    tilted, information = np.exp(shape * tilt), rate * shape * (1 + shape)
    root = np.sign(tilt) * np.sqrt(2 * rate * np.abs(shape * tilted * np.expm1(tilt) - np.expm1(shape * tilt)))
    wald = np.expm1(tilt) * np.sqrt(information * tilted)
    is_central = np.abs(root) < 1e-3
    correction = np.where(is_central, (2 + shape) / (6 * np.sqrt(information)), np.log(wald / root) / root)
    return np.asarray(ndtr(root + np.where(np.abs(root) < 8, correction, 0)) * (reach > 0))
