"""The posterior of a model's coefficients, in the coordinates that its Laplace approximation whitens."""

import numpy as np

from nestla.engines.inla.hyperprior import Density, Hyperprior
from nestla.engines.laplace.correction import ThetaUncertainty
from nestla.engines.laplace.derivatives import mean_shift
from nestla.engines.laplace.newton import Mode
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.differences import differenced

# Chains share a call of the density up to this many rows in all. That saves overhead, at the cost of parallelism.
_ROWS_PER_CALL = 16_000


def sampled_likelihood(problem: Problem, correction: ThetaUncertainty | None = None) -> PassLikelihood | None:
    """Return the likelihood that gives a trajectory its gradients, or None if its target is normal at every θ."""
    return None if problem.response.is_quadratic and not correction else pass_likelihood_of(problem)


class WhitenedPosterior:
    """The posterior of z, where x = mode + Rz and RRᵀ = Σ. With no `likelihood`, it is standard normal.

    Constraints leave some directions of z unused, and those are standard normal. With a `correction`, further entries
    of z move the hyperparameters that it covers, and the mode with them.
    """

    def __init__(
        self, likelihood: PassLikelihood | None, mode: Mode, correction: ThetaUncertainty | None = None
    ) -> None:
        self._likelihood, self._mode, self._center, self._correction = likelihood, mode, mode.x[:, None], correction
        self.size = self._count = mode.x.size
        self.is_normal = likelihood is None
        # Adding this to the log density gives that of z and the data together, given θ, up to a constant.
        self.level = 0.5 * (mode.prior.log_det - mode.factor.log_det) if likelihood else mode.log_marginal_likelihood
        if correction:
            self.size += correction.x.shape[1]
            prior = Hyperprior(mode.problem.structure)
            self._among_free = np.flatnonzero(correction.theta[prior.free].any(axis=1))
            self._varying = {prior.free[k]: prior.densities[k] for k in self._among_free}
        self.chains_per_call = max(1, _ROWS_PER_CALL // (mode.problem.totals.rows if likelihood else self.size))

    def coefficients(self, z: Floats) -> Floats:
        """Return the coefficients, (p, k), for z of shape (k, size)."""
        x = self._center + self._mode.factor.multiply_root(z[:, : self._count].T)
        return x + self._correction.x @ z[:, self._count :].T if self._correction else x

    def whitened(self, x: Floats, earlier: Floats, stream: np.random.Generator) -> Floats:
        """Return a z (size,) that gives the coefficients x (p,), with the hyperparameters of an `earlier` z.

        Its unused directions are drawn from the `stream`.
        """
        mode, z = self._mode, np.append(np.zeros(self._count), earlier[self._count :])
        pull, idle = mode.multiply_hessian(x - self.coefficients(z[None])[:, 0]), mode.factor.idle
        z[: self._count] = mode.factor.whiten(pull[:, None])[:, 0] + idle @ stream.standard_normal(idle.shape[1])
        return z

    def thetas(self, z: Floats) -> Floats | None:
        """Return θ, (k, m), for z of shape (k, size), or None if θ is fixed."""
        return self._mode.theta + z[:, self._count :] @ self._correction.theta.T if self._correction else None

    def recentre(self) -> None:
        """Move the origin from the mode towards the mean, so that the target is nearer to a standard normal."""
        if self._likelihood:
            log_det_gradient, is_sound = mean_shift(self._mode, self._likelihood)
            self._center = self._center - is_sound * self._mode.factor.solve(log_det_gradient)[:, None]

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the log density up to a constant, (k,), and its gradient, (k, size), at each row of z."""
        if self._likelihood is None:
            return -0.5 * np.vecdot(z, z), -z
        mode, x, thetas = self._mode, self.coefficients(z), self.thetas(z)
        values, gradients, in_theta = self._likelihood.values_and_gradients(
            x, mode.theta if thetas is None else thetas.T
        )
        penalties, prior_gradients = mode.prior.penalty(x)
        values, gradients = values - penalties, gradients - prior_gradients
        in_z = np.ascontiguousarray(mode.factor.whiten(gradients).T)
        if (basis := mode.factor.idle).size:
            idle = z[:, : self._count] @ basis
            values -= 0.5 * np.vecdot(idle, idle)
            in_z -= idle @ basis.T
        if self._correction is None or thetas is None:
            return values, in_z
        in_theta = in_theta[self._among_free]
        for derivative, (j, density) in zip(in_theta, self._varying.items(), strict=True):
            level, prior_derivative = _log_prior(density, thetas[:, j])
            values += level
            derivative += prior_derivative
        further = gradients.T @ self._correction.x + in_theta.T @ self._correction.theta[list(self._varying)]
        return values, np.hstack([in_z, further])


def _log_prior(density: Density, thetas: Floats) -> tuple[Floats, Floats]:
    """Return the log prior density and its derivative at k values of one hyperparameter, each (k,)."""
    inside = thetas.clip(*density.limits)
    value, derivative, _ = np.transpose([differenced(density.log, theta) for theta in inside.tolist()])
    return np.where(inside == thetas, value, -np.inf), derivative
