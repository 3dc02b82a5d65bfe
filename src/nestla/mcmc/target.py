"""The posterior of a model's coefficients, in the coordinates that its Laplace approximation whitens."""

import numpy as np

from nestla.arrays import Floats
from nestla.laplace.likelihood import RowLikelihood
from nestla.laplace.mode import Mode
from nestla.model.problem import Problem

# Chains share a call for as long as that has about this many rows, and so is mostly overhead.
_ROWS_PER_CALL = 16_000


class WhitenedPosterior:
    """x = mode + Rz. Constraints leave some directions of z idle, and those are standard normal."""

    def __init__(self, problem: Problem, mode: Mode) -> None:
        self._mode, self._center, self._idle = mode, mode.x[:, None], mode.factor.idle
        self._likelihood = None if problem.response.is_least_squares else RowLikelihood(problem)
        self.size = mode.x.size
        self.chains_per_call = max(1, _ROWS_PER_CALL // (problem.totals.rows if self._likelihood else self.size))

    def coefficients(self, z: Floats) -> Floats:
        """A column of coefficients for each row of z."""
        return self._center + self._mode.factor.colour(z.T)

    def recentre(self) -> None:
        """Move the origin from the mode towards the mean, which spares the sampler a steady push.

        The first-order shift is not to be trusted if it is longer than a typical draw.
        """
        if self._likelihood:
            mode = self._mode
            pull = self._likelihood.sensitivity(mode.point.expansion, mode.theta, mode.covariance).pull
            shift = -mode.factor.whiten(pull[:, None])
            if np.square(shift).sum() < self.size:
                self._center = self._center + mode.factor.colour(shift)

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        """The log density at each row of z, less that at the mode, and its gradient."""
        if self._likelihood is None:
            return -0.5 * np.vecdot(z, z), -z
        mode, x = self._mode, self.coefficients(z)
        values, gradients = self._likelihood.slopes(x, mode.theta)
        penalties, forces = mode.prior.penalty(x)
        values = values - penalties - mode.point.value
        slopes = np.ascontiguousarray(mode.factor.whiten(gradients - forces).T)
        if self._idle.size:
            idle = z @ self._idle
            values -= 0.5 * np.vecdot(idle, idle)
            slopes -= idle @ self._idle.T
        return values, slopes
