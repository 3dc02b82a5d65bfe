"""The posterior of a model's coefficients, in the coordinates that its Laplace approximation whitens."""

import numpy as np

from nestla.engines.inla.hyperprior import Density, Hyperprior
from nestla.engines.laplace.correction import ThetaCorrection
from nestla.engines.laplace.derivatives import mean_shift
from nestla.engines.laplace.likelihood import RowLikelihood
from nestla.engines.laplace.newton import Mode
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.differences import differenced

# Chains share a call for as long as that has about this many rows, and so is mostly overhead.
_ROWS_PER_CALL = 16_000


class WhitenedPosterior:
    """x = mode + Rz. Constraints leave some directions of z idle, and those are standard normal.

    With a `correction`, further entries of z move the carried hyperparameters, and the mode along with them.
    """

    def __init__(self, problem: Problem, mode: Mode, correction: ThetaCorrection | None = None) -> None:
        self._mode, self._center, self._idle, self._correction = mode, mode.x[:, None], mode.factor.idle, correction
        self._likelihood = None if problem.response.is_least_squares else RowLikelihood(problem)
        self.size = self._count = mode.x.size
        if correction:
            self.size += correction.x.shape[1]
            prior = Hyperprior(problem.structure)
            self._carried = {
                j: own for j, own in zip(prior.free, prior.densities, strict=True) if correction.theta[j].any()
            }
        self.chains_per_call = max(1, _ROWS_PER_CALL // (problem.totals.rows if self._likelihood else self.size))

    def coefficients(self, z: Floats) -> Floats:
        """A column of coefficients for each row of z."""
        x = self._center + self._mode.factor.multiply_root(z[:, : self._count].T)
        return x + self._correction.x @ z[:, self._count :].T if self._correction else x

    def thetas(self, z: Floats) -> Floats | None:
        """A row of θ for each row of z, if any of it varies."""
        return self._mode.theta + z[:, self._count :] @ self._correction.theta.T if self._correction else None

    def recentre(self) -> None:
        """Move the origin from the mode towards the mean, which spares the sampler a steady push."""
        if self._likelihood:
            pull, is_sound = mean_shift(self._mode, self._likelihood)
            self._center = self._center - is_sound * self._mode.factor.solve(pull)[:, None]

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        """The log density at each row of z, less that at the mode, and its gradient."""
        if self._likelihood is None:
            return -0.5 * np.vecdot(z, z), -z
        mode, x, thetas = self._mode, self.coefficients(z), self.thetas(z)
        values, gradients, in_theta = self._likelihood.values_and_gradients(
            x, mode.theta if thetas is None else thetas.T
        )
        penalties, forces = mode.prior.penalty(x)
        values, gradients = values - penalties - mode.point.value, gradients - forces
        slopes = np.ascontiguousarray(mode.factor.whiten(gradients).T)
        if self._idle.size:
            idle = z[:, : self._count] @ self._idle
            values -= 0.5 * np.vecdot(idle, idle)
            slopes -= idle @ self._idle.T
        if self._correction is None or thetas is None:
            return values, slopes
        for slope, (j, density) in zip(in_theta, self._carried.items(), strict=True):
            level, rise = _log_prior(density, thetas[:, j])
            values += level
            slope += rise
        further = gradients.T @ self._correction.x + in_theta.T @ self._correction.theta[list(self._carried)]
        return values, np.hstack([slopes, further])


def _log_prior(density: Density, thetas: Floats) -> tuple[Floats, Floats]:
    """With its slope."""
    inside = thetas.clip(*density.limits)
    value, slope, _ = np.transpose([differenced(density.log, theta) for theta in inside.tolist()])
    return np.where(inside == thetas, value, -np.inf), slope
