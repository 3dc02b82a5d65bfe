"""Independent draws from a model's prior: the hyperparameters, any local variances, and then the coefficients."""

from collections.abc import Callable

import numpy as np
import scipy

from nestla.engines.inla.hyperprior import Hyperprior
from nestla.engines.laplace.newton import gaussian_mode
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.model.local_variances import LocalVariances
from nestla.model.problem import System
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress

_POINTS = 2001  # at which a density is tabulated; more follow it more closely, and take longer
_ZOOMS = 3  # each narrows the grid to where the density has mass; more would find a still narrower prior
_DEPTH = 20.0  # the fall in log density at which a tail is cut off; a deeper cut makes the grid coarser
_LOG_VARIANCES = (-60.0, 30.0)  # the range of a local or global variance; a wider one would be lost to rounding in Q


def draw_thetas(system: System, stream: np.random.Generator, count: int) -> Floats:
    """Return draws of θ, (count, m), under the priors of integration."""
    prior = Hyperprior(system.structure)
    thetas = prior.theta(np.zeros((count, prior.free.size)))
    for j, density in zip(prior.free, prior.densities, strict=True):
        thetas[:, j] = _quantiles(np.vectorize(density.log, [float]), density.limits, stream.random(count))
    return thetas


def draw_coefficients(system: System, stream: np.random.Generator, thetas: Floats) -> Floats:
    """Return a draw of the coefficients, (count, p), for each row of `thetas` (count, m)."""
    local, count, size = LocalVariances(system), len(thetas), system.pattern.size
    logs = np.empty((count, local.fitted.size))
    for mixture, own in zip(local.mixtures, local.slices, strict=True):
        drawn = _quantiles(mixture.prior.log_mixing, _LOG_VARIANCES, stream.random((count, 1 + len(mixture.names))))
        logs[:, own] = (drawn[:, 1:] + drawn[:, :1] * mixture.prior.has_global_variance).clip(*_LOG_VARIANCES)
    nothing = QuadraticApproximation(np.zeros(size), 0.0, np.zeros(size), np.zeros(system.pattern.length))
    x, step = stream.standard_normal((count, size)), 1 if local or np.ptp(thetas, axis=0).any() else count
    with progress("Sampling", count) as tick:
        for start in range(0, count, step):
            prior, rows = local.prior_at(thetas[start], np.exp(logs[start])), slice(start, start + step)
            mode = gaussian_mode(system, nothing, thetas[start], prior=prior)
            x[rows] = mode.x + mode.factor.multiply_root(x[rows].T).T
            tick(step)
    return x


def _quantiles(log_density: Callable[[Floats], Floats], limits: tuple[float, float], shares: Floats) -> Floats:
    """Return the quantiles at some `shares` of a density between limits, which need not be normalised."""
    for _ in range(_ZOOMS):
        heights = log_density(grid := np.linspace(*limits, _POINTS))
        first, last = np.flatnonzero(heights > heights.max() - _DEPTH)[[0, -1]].tolist()
        limits = grid[max(first - 1, 0)], grid[min(last + 1, _POINTS - 1)]
    masses = scipy.integrate.cumulative_trapezoid(np.exp(heights - heights.max()), initial=0)
    return np.asarray(np.interp(shares, masses / masses[-1], grid))
