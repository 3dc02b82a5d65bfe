"""Confidence limits for the hyperparameters, by profiling the criterion that a fit maximised (Bates and Watts 1988)."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import scipy
from scipy.linalg import null_space
from scipy.special import expit

from nestla.engines.laplace.derivatives import Derivatives
from nestla.engines.laplace.descent import NOISE
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.laplace.subproblem import Visit
from nestla.engines.laplace.trust_region import minimise
from nestla.model.layout import Placed
from nestla.model.problem import System
from nestla.numerics.arrays import Floats
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import CORRELATION, LogVariance

# What a search may leave to gain. Less costs more steps, and changes a limit by under a thousandth of its reach.
_TOLERANCE = 1e-5
# The longest stride on the working scale. A longer one finds a far limit sooner, and can land where no fit converges.
_LONGEST_STRIDE = 2.0
# This far from its typical working value, a variance is as good as zero and a correlation as good as ±1.
_EDGE = 14.0
# A search starts within this distance of the typical values of a matrix. Further out, a correlation has no gradient.
_FARTHEST_START = 6.0
# A limit is located to this share of a standard error. Each further digit costs about one more search.
_PRECISION = 0.002
# The step by which a change of coordinates is differenced. A longer one suffers less from rounding.
_SPACING = 1e-4


class _Plain:
    """The coordinates φ in which parameter j is profiled, as their entry `held`. Here they are θ itself."""

    def __init__(self, system: System, j: int) -> None:
        # A series steps in its marginal variance here, so that every search has the same straight coordinates.
        self.parameters, self.held = [replace(parameter, is_marginal=False) for parameter in system.parameters], j

    def of(self, theta: Floats) -> Floats:
        return theta

    def theta(self, phi: Floats) -> Floats:
        return phi

    def start(self, phi: Floats) -> Floats:
        """Return a start for a search, given the end of one nearby."""
        return phi.copy()

    def derivatives(self, phi: Floats, in_theta: Derivatives) -> Derivatives:
        return in_theta


class _InMatrix(_Plain):
    """A covariance matrix's entries give way to the log variances and partial correlations of other effects.

    Those begin with the user's one or two that parameter j describes, so that it is one of the coordinates.
    """

    def __init__(self, system: System, j: int, placed: Placed) -> None:
        super().__init__(system, j)
        self._own, self._space, self._width = placed.parameters, Space(system.parameters), placed.block.group_size
        self._pairs, index = list(combinations(range(self._width), 2)), j - self._own.start
        matrix = system.parameters[j].matrix
        assert matrix
        effects = [index] if index < self._width else list(self._pairs[index - self._width])
        first = placed.block.report[effects][:, : self._width].toarray()
        sizes = np.linalg.norm(first, axis=1)
        self._mixing, self._places = np.vstack([first / sizes[:, None], null_space(first).T]), matrix.places
        # A covariate that is counted from far away makes the user's correlation nearly ±1.
        reach = _EDGE + 2 * np.log(np.linalg.cond(self._mixing))
        name, typical = system.parameters[j].name, np.log(system.parameters[self._own.start].start)
        variance = Parameter(name, LogVariance(2, sizes[0]), typical, (typical - _EDGE - 4, typical + 40))
        correlation = Parameter(name, CORRELATION, 0.0, (-reach, reach))
        self.parameters[self._own] = [variance] * self._width + [correlation] * len(self._pairs)
        self.held = self._own.start + self._width * (index >= self._width)
        self._slack = np.repeat([0, reach - _EDGE], [self._width, len(self._pairs)])

    def of(self, theta: Floats) -> Floats:
        covariance, phi = np.empty((self._width, self._width)), theta.copy()
        covariance[self._places] = covariance.T[self._places] = theta[self._own]
        covariance += np.eye(self._width) * np.exp(self.parameters[self._own.start].limits[0]) * 1e-2
        root = np.linalg.cholesky(self._mixing @ (covariance + 1e-12 * np.diag(covariance.diagonal())) @ self._mixing.T)
        partials = [root[row, col] / np.linalg.norm(root[row, col:]) for col, row in self._pairs]
        logits = 2 * np.arctanh(np.clip(partials, -1 + 1e-15, 1 - 1e-15))
        limits = np.transpose([parameter.limits for parameter in self.parameters[self._own]])
        phi[self._own] = np.append(np.log(np.square(root).sum(axis=1)), logits).clip(*limits)
        return phi

    def theta(self, phi: Floats) -> Floats:
        own, theta = phi[self._own], phi.copy()
        root = np.diag(np.exp(own[: self._width] / 2))
        for (col, row), half in zip(self._pairs, own[self._width :] / 2, strict=True):
            root[row, col], root[row, row] = root[row, row] * np.tanh(half), root[row, row] / np.cosh(half)
        root = np.linalg.solve(self._mixing, root)
        theta[self._own] = (root @ root.T)[self._places]
        return theta

    def start(self, phi: Floats) -> Floats:
        start, typical = phi.copy(), np.array([parameter.start for parameter in self.parameters[self._own]])
        highest = np.where(np.arange(typical.size) < self._width, np.inf, _FARTHEST_START + self._slack)
        start[self._own] = phi[self._own].clip(typical - _FARTHEST_START - self._slack, highest)
        return start

    def derivatives(self, phi: Floats, in_theta: Derivatives) -> Derivatives:
        own, jacobian = self._own, np.eye(phi.size)
        changes = [self.theta(phi + step)[own] - self.theta(phi - step)[own] for step in _SPACING * jacobian[own]]
        shrink = Chart(self._space, self.theta(phi)).shrink[own, own]
        jacobian[own, own] = shrink @ np.transpose(changes) / (2 * _SPACING)
        return in_theta.through(jacobian)


class _InShare(_Plain):
    """Log variance j is counted against the total of some others, so that it gives the odds of its share.

    The `weights` (m,) of the others make that total 1 at the estimates.
    """

    def __init__(self, system: System, j: int, weights: Floats) -> None:
        super().__init__(system, j)
        self._others, self._weights = np.flatnonzero(weights), weights[weights > 0]

    def _parts(self, theta: Floats) -> Floats:
        return np.asarray(self._weights * np.exp(theta[self._others]))

    def theta(self, phi: Floats) -> Floats:
        return np.asarray(phi + np.log(self._parts(phi).sum()) * (np.arange(phi.size) == self.held))

    def derivatives(self, phi: Floats, in_theta: Derivatives) -> Derivatives:
        jacobian = np.eye(phi.size)
        jacobian[self.held, self._others] = self._parts(phi) / self._parts(phi).sum()
        return in_theta.through(jacobian)


def share_limits(objective: Objective, mode: Mode, j: int, shares: Floats, scores: Floats) -> Floats:
    """Return the profile limits of log variance j's share of a total, given all the `shares` (m,) at the mode."""
    others = shares * (np.arange(shares.size) != j)
    weights = others / others.sum() * np.exp(-mode.theta * (others > 0))
    profile = Profile(objective, mode, j, _InShare(objective.problem, j, weights))
    return np.asarray(expit(np.log(shares[j] / others.sum()) + profile.working_limits(scores) - mode.theta[j]))


class Profile:
    """The greatest value of an objective at each value of hyperparameter j."""

    def __init__(self, objective: Objective, mode: Mode, j: int, coordinates: _Plain | None = None) -> None:
        problem, self._objective = objective.problem, objective
        blocks = [p for p in problem.structure.blocks if p.parameters.start <= j < p.parameters.stop]
        self._coordinates = coordinates or (
            _InMatrix(problem, j, *blocks) if problem.parameters[j].matrix else _Plain(problem, j)
        )
        self._parameter = self._coordinates.parameters[held := self._coordinates.held]
        self._centre = self._search(self._coordinates.of(mode.theta), mode.x, self._parameter)
        self._sd = min(float(np.sqrt(np.linalg.pinv(self._centre.curvature)[held, held])), 1.0) or 1.0

    def limits(self, scores: Floats) -> list[float]:
        """Return the values at which the signed root of the likelihood ratio has these scores, in increasing order."""
        return sorted(float(self._parameter.scale.natural(limit)) for limit in self.working_limits(scores))

    def working_limits(self, scores: Floats) -> Floats:
        return np.array([self._limit(score) for score in scores])

    def _limit(self, score: float) -> float:
        """Return a limit's working value. If the profile never falls so far, that is the end of the range."""
        parameter, held, sign = self._parameter, self._coordinates.held, np.sign(score)
        inner, end = float(self._centre.chart.theta[held]), parameter.limits[int(score > 0)]
        visits = {inner: self._centre}

        @cache
        def excess(value: float) -> float:
            if value not in visits:
                near = visits[min(visits, key=lambda known: abs(known - value))]
                start = self._coordinates.start(near.chart.theta)
                start[held] = value
                visits[value] = self._search(start, near.x, replace(parameter, is_free=False))
            return np.sqrt(2 * max(self._loss(visits[value]), 0)) - abs(score)

        # From a boundary, the profile is level until the parameter begins to matter.
        stride = min(1.2 * abs(score) * self._sd, _LONGEST_STRIDE)
        outer = sign * max(sign * inner + stride, sign * parameter.start - _EDGE / 2)
        while excess(outer := sign * min(sign * outer, sign * end)) < 0:
            is_level = sign * (outer - parameter.start) > _EDGE and excess(outer) - excess(inner) < _PRECISION
            if outer == end or is_level:
                return end if end in parameter.given_limits else sign * np.inf
            stride = min(2 * stride, _LONGEST_STRIDE)
            inner, outer = outer, outer + sign * stride
        return float(scipy.optimize.brentq(excess, inner, outer, xtol=_PRECISION * self._sd))

    def _loss(self, visit: Visit) -> float:
        """Return the fall in the criterion from its maximum, less any part that the estimator leaves out."""
        centre = self._centre
        omitted = 0.5 * (visit.straight_omitted + centre.straight_omitted)
        return visit.value - centre.value - float(omitted @ (visit.chart.straight - centre.chart.straight))

    def _search(self, phi: Floats, x: Floats, parameter: Parameter) -> Visit:
        objective, coordinates = self._objective, self._coordinates

        def evaluate(phi: Floats, x: Floats, gap: float) -> tuple[Floats, Derivatives]:
            mode = objective.mode(coordinates.theta(phi), x, min(gap, _TOLERANCE))
            found = coordinates.derivatives(phi, objective.derivatives(mode))
            if parameter.prior and not parameter.is_free:  # The search adds only the priors of free parameters.
                found = found._replace(value=found.value - parameter.log_prior(phi[coordinates.held]))
            return mode.x, found

        parameters = [parameter if j == coordinates.held else own for j, own in enumerate(coordinates.parameters)]
        noise = NOISE * objective.is_noisy
        return minimise(evaluate, Space(parameters, phi), x, _TOLERANCE, 0.0, np.inf, noise).last
