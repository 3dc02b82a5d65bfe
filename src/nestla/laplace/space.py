"""The space of hyperparameters, and the coordinates in which the search takes its steps.

A step is linear in a variance or a correlation, and is measured so that to first order it is the
change in θ. The evidence is smooth in those coordinates right up to the boundary, so one step can
reach a variance of zero, or leave it. In θ the same journey is endless.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from nestla.arrays import Floats
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Logit


class Chart:
    """Steps from one θ. The domain ends at a step of -1/`down` and at one of 1/`up`."""

    def __init__(self, theta: Floats, is_interval: Floats) -> None:
        self.theta = theta
        self.up = is_interval * expit(theta)
        self.down = np.where(is_interval, expit(-theta), 1.0)
        self.stretch = np.where(is_interval, self.up * self.down, np.exp(theta))  # ∂(variance)/∂θ

    def change(self, step: Floats) -> Floats:
        return np.log1p(self.down * step) - np.log1p(-self.up * step)

    def step(self, change: Floats) -> Floats:
        return np.expm1(change) / (self.down + self.up * np.exp(change))


class Space:
    def __init__(self, parameters: Sequence[Parameter], held: Floats | None = None, hold: int = 0) -> None:
        """The first `hold` parameters are kept at their values in `held`."""
        self.parameters = parameters
        self.start = np.array([parameter.start for parameter in parameters]) if held is None else held
        self.is_free = np.array([parameter.is_free and j >= hold for j, parameter in enumerate(parameters)], dtype=bool)
        self.lower, self.upper = np.where(self.is_free, np.reshape([p.limits for p in parameters], (-1, 2)).T, self.start)
        self._is_interval = np.array([isinstance(parameter.scale, Logit) for parameter in parameters], dtype=np.float64)
        self._with_priors = [j for j, parameter in enumerate(parameters) if parameter.prior and self.is_free[j]]

    def chart(self, theta: Floats) -> Chart:
        return Chart(theta, self._is_interval)

    def add_priors(self, chart: Chart, gradient: Floats, curvature: Floats) -> float:
        """Add the slopes of -log prior, and return its value.

        A prior is any object with `logpdf`, so it is differenced, by a rule of the fourth order.
        """
        total, spacing = 0.0, 1e-3
        for j in self._with_priors:
            values = [-self.parameters[j].log_prior(chart.theta[j] + spacing * k) for k in range(-2, 3)]
            first = np.dot(values, [1, -8, 0, 8, -1]) / (12 * spacing)
            second = np.dot(values, [0, 1, -2, 1, 0]) / spacing**2
            gradient[j] += first
            curvature[j, j] += max(second - (chart.down[j] - chart.up[j]) * first, 0)
            total += values[2]
        return total
