"""The mode of the hyperparameters' posterior, and its spread there, by the Laplace evidence."""

from copy import copy
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from nestla.engines.inla.hyperprior import Hyperprior
from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.likelihood import Likelihood, settled
from nestla.engines.laplace.newton import Mode, Newton
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.differences import differenced
from nestla.numerics.runtime.threads import parallel_map
from nestla.numerics.runtime.trace import tolerating
from nestla.parameters.scales import Interval

_MOST_STEPS, _LONGEST_STEP, _NEAR_ENOUGH = 50, 2.0, 0.03
_WIDEST_SD = 3.0  # on a plateau, the curvature says nothing of the spread
_FARTHEST_START = 7.0  # below a typical θ, where an estimate of zero is out in the posterior's tail


class Place(NamedTuple):
    """Minus the log posterior of u, with its gradient and roughly its curvature."""

    u: Floats
    mode: Mode
    value: float
    gradient: Floats
    curvature: Floats
    dx_dtheta: Floats  # ∂x/∂u

    def foresee(self, step: Floats) -> tuple[Floats, Floats]:
        """A new u, and a start for its mode. Over a long step the coefficients level off."""
        return self.u + step, self.mode.x + self.dx_dtheta @ (np.sign(step) * -np.expm1(-abs(step)))


class Axes(NamedTuple):
    """Coordinates t in which the posterior is roughly standard normal.

    Each parameter shifts the narrower ones. Once a variance is negligible, or a share or a correlation is at one
    of its ends, it can shift them no further. So a straight axis would leave the ridge that holds its tail.
    """

    origin: Floats
    sds: Floats  # of each, given the wider ones
    shifts: Floats  # triangular, in order of width
    is_bounded: Mask  # an autocorrelation is not, as its series' variance can grow without end as it nears 1

    def u(self, t: Floats) -> Floats:
        return np.asarray(self.origin + t * self.sds + self._bent(t, 1.0) @ self.shifts.T)

    def warp(self, t: Floats) -> Floats:
        """Coordinates in which the evidence is smooth up to the boundaries. It sees a correlation times an sd."""
        return self._bent(t, 0.2)

    def _bent(self, t: Floats, power: float) -> Floats:
        """The change in u at first. It levels off as a bounded parameter does, or as a power of a variance."""
        own, share = t * self.sds, expit(self.origin.clip(-20, 20))
        bounded = (expit(self.origin.clip(-20, 20) + own) - share) / (share * (1 - share))
        vanishing = np.expm1(power * np.minimum(own, 0)) / power + np.maximum(own, 0)
        return np.where(self.is_bounded, bounded.clip(-abs(own), abs(own)), vanishing)

    @property
    def log_volume(self) -> float:
        return float(np.log(self.sds).sum())


def find_peak(
    problem: Problem, likelihood: Likelihood, prior: Hyperprior, estimate: Mode, at_boundary: Mask
) -> tuple[Mode, Axes]:
    shared = settled(likelihood, estimate.x, estimate.theta)

    def visit(u: Floats, x: Floats, gap: float = 1e-4) -> Place:
        likelihood = copy(shared)
        mode = Newton(problem, likelihood, prior.theta(u)).approach(x, gap)
        slopes, stretch = objective_derivatives(mode, likelihood), prior.stretch(u)
        log_prior, rise, bend = differenced(prior.log_densities, u)
        gradient = slopes.gradient[prior.free] * stretch
        curvature = slopes.curvature[np.ix_(prior.free, prior.free)] * stretch * stretch[:, None]
        curvature += np.diag(np.maximum(-bend, 0) + np.maximum(gradient, 0))
        gradient, dx_dtheta = gradient - rise, slopes.dx_dtheta[:, prior.free] * stretch
        return Place(u, mode, slopes.value - log_prior.sum(), gradient, _positive(curvature), dx_dtheta)

    typical = np.array([parameter.start for parameter in problem.parameters])
    start = np.where(at_boundary, estimate.theta.clip(typical - _FARTHEST_START, typical + 2), estimate.theta)
    here = visit(prior.u(start), estimate.x)
    for _ in range(_MOST_STEPS):
        step, there = -np.linalg.solve(here.curvature, here.gradient), here
        if -0.5 * step @ here.gradient < _NEAR_ENOUGH:
            break
        for length in min(1, _LONGEST_STEP / np.abs(step).max()) * 0.3 ** np.arange(4):
            with tolerating("A step towards the hyperparameters' mode"):
                if (there := visit(*here.foresee(length * step))).value < here.value:
                    break
        if not there.value < here.value:
            break
        here = there

    def curvatures_along(j: int) -> Floats:
        step = min(0.2 / np.sqrt(here.curvature[j, j]), 0.2)
        with tolerating("Differencing the hyperparameters' gradient"):
            return (visit(*here.foresee(step * np.eye(here.u.size)[j])).gradient - here.gradient) / step
        return np.asarray(here.curvature[j])

    hessian = np.array(parallel_map(curvatures_along, range(here.u.size)))
    covariance = np.linalg.inv(_positive(0.5 * (hessian + hessian.T)))
    order = np.argsort(-covariance.diagonal())
    root, among = np.empty_like(covariance), np.ix_(order, order)
    root[among] = np.linalg.cholesky(covariance[among])
    sds = root.diagonal().copy()
    is_bounded = np.array([isinstance(p.scale, Interval) and not p.is_autocorrelation for p in problem.parameters])
    return here.mode, Axes(here.u, sds, root / sds - np.eye(sds.size), is_bounded[prior.free])


def _positive(matrix: Floats) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(np.abs(values), _WIDEST_SD**-2) @ vectors.T)
