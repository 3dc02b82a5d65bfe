"""The mode of the hyperparameters' posterior and its curvature there, under the Laplace approximation."""

from copy import copy
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from nestla.engines.inla.hyperprior import Hyperprior
from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import minimise
from nestla.errors import InferenceError
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.differences import differenced
from nestla.numerics.runtime.threads import parallel_map
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Interval, Unbounded

_NEAR_ENOUGH = 0.03  # the predicted gain in log density at which to stop; a smaller one takes more steps
_WIDEST_SD = 3.0  # a cap, since on a plateau the curvature would imply far too wide a posterior
_FARTHEST_START = 7.0  # how far below a typical θ to start; an estimate of zero lies deep in the posterior's tail


class HyperPoint(NamedTuple):
    """The negative log posterior at u, (m,), with its gradient and an approximate Hessian, (m, m)."""

    u: Floats
    mode: Mode
    value: float
    gradient: Floats
    curvature: Floats
    scores: Floats  # (m, 2), the log-likelihood's derivative in each free θ, and its information about it
    dx_dtheta: Floats  # ∂x/∂u, (p, m)

    def extrapolated(self, step: Floats) -> tuple[Floats, Floats]:
        """Return u after a step, and a start for x there. The change in x is damped over a long step."""
        return self.u + step, self.mode.x + self.dx_dtheta @ (np.sign(step) * -np.expm1(-abs(step)))


class Axes(NamedTuple):
    """Coordinates t in which the posterior of u is roughly standard normal.

    Each parameter shifts the conditional means of the narrower ones. The shift levels off as a variance becomes
    negligible, or as a share or a correlation nears its bound. A straight axis would leave the ridge along which the
    posterior's tail lies. Arguments t have shape (m,) or (k, m), and so do the results.
    """

    origin: Floats
    sds: Floats  # (m,), each conditional on the wider parameters
    shifts: Floats  # (m, m), triangular when sorted by width
    is_bounded: Mask  # False for an autocorrelation, as its series' variance is unbounded near 1
    is_unbounded: Mask | bool = False  # for a parameter that ranges over the whole line, whose axis stays straight

    def u(self, t: Floats) -> Floats:
        return np.asarray(self.origin + t * self.sds + self._bent(t, 1.0) @ self.shifts.T)

    def warp(self, t: Floats) -> Floats:
        """Return coordinates in which the log marginal likelihood is smooth up to the boundaries."""
        return self._bent(t, 0.2)

    def _bent(self, t: Floats, power: float) -> Floats:
        """Return the change in u, made to level off like a bounded parameter or like a power of a variance."""
        own, share = t * self.sds, expit(self.origin.clip(-20, 20))
        bounded = (expit(self.origin.clip(-20, 20) + own) - share) / (share * (1 - share))
        vanishing = np.expm1(power * np.minimum(own, 0)) / power + np.maximum(own, 0)
        return np.where(self.is_unbounded, own, np.where(self.is_bounded, bounded.clip(-abs(own), abs(own)), vanishing))

    @property
    def log_volume(self) -> float:
        return float(np.log(self.sds).sum())


def find_peak(objective: Objective, prior: Hyperprior, estimate: Mode, at_boundary: Mask) -> tuple[HyperPoint, Axes]:
    """Return the posterior mode of u, and the axes there."""
    problem, shared = objective.problem, objective.for_threads(estimate)
    visited: list[HyperPoint] = []

    def visit(u: Floats, x: Floats, gap: float = 1e-4) -> HyperPoint:
        own = copy(shared)
        mode = own.mode(prior.theta(u), x, gap)
        derivatives, stretch = own.derivatives(mode), prior.stretch(u)
        log_prior, prior_gradient, prior_curvature = differenced(prior.log_densities, u)
        gradient = derivatives.gradient[prior.free] * stretch
        curvature = derivatives.curvature[np.ix_(prior.free, prior.free)] * stretch * stretch[:, None]
        curvature += np.diag(np.maximum(-prior_curvature, 0) + np.maximum(gradient, 0))
        gradient, dx_dtheta = gradient - prior_gradient, derivatives.dx_dtheta[:, prior.free] * stretch
        information = np.maximum(derivatives.curvature.diagonal(), derivatives.information.diagonal())
        scores = np.column_stack([-derivatives.gradient, information])[prior.free]
        return HyperPoint(
            u, mode, derivatives.value - log_prior.sum(), gradient, _positive(curvature), scores, dx_dtheta
        )

    def evaluate(u: Floats, x: Floats, gap: float) -> tuple[Floats, Derivatives]:
        visited.append(point := visit(u, x))
        found = point.value, point.gradient, point.curvature, point.curvature, point.dx_dtheta
        return point.mode.x, Derivatives(*found, np.zeros(x.size), np.zeros(u.size))

    typical = np.array([parameter.start for parameter in problem.parameters])
    start = np.where(at_boundary, estimate.theta.clip(typical - _FARTHEST_START, typical + 2), estimate.theta)
    named = zip(np.array([parameter.name for parameter in problem.parameters])[prior.free], prior.u(start), strict=True)
    space = Space([Parameter(name, Unbounded(), u, Unbounded().limits(u)) for name, u in named])
    try:
        minimise(evaluate, space, estimate.x, _NEAR_ENOUGH)
    except InferenceError as error:
        if not visited:
            raise
        # The mode only centres the integration, so the search may stop short of it.
        record("failure", f"The search for the hyperparameters' mode stopped short. {error}")
    here = min(visited, key=lambda point: point.value)

    def curvatures_along(j: int) -> Floats:
        step = min(0.2 / np.sqrt(here.curvature[j, j]), 0.2)
        with tolerating("Differencing the hyperparameters' gradient"):
            return (visit(*here.extrapolated(step * np.eye(here.u.size)[j])).gradient - here.gradient) / step
        return np.asarray(here.curvature[j])

    hessian = np.array(parallel_map(curvatures_along, range(here.u.size)))
    covariance = np.linalg.inv(_positive(0.5 * (hessian + hessian.T)))
    order = np.argsort(-covariance.diagonal())
    root, among = np.empty_like(covariance), np.ix_(order, order)
    root[among] = np.linalg.cholesky(covariance[among])
    sds = root.diagonal().copy()
    is_bounded = np.array([isinstance(p.scale, Interval) and not p.is_autocorrelation for p in problem.parameters])
    is_unbounded = np.array([isinstance(p.scale, Unbounded) for p in problem.parameters])
    return here, Axes(here.u, sds, root / sds - np.eye(sds.size), is_bounded[prior.free], is_unbounded[prior.free])


def _positive(matrix: Floats) -> Floats:
    """Return a symmetric matrix with its eigenvalues made positive, and no smaller than `_WIDEST_SD` allows."""
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(np.abs(values), _WIDEST_SD**-2) @ vectors.T)
