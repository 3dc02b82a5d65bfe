"""The multi-start policy: each restart is tried once, where a cheap test says that it could find a better optimum."""

from collections.abc import Sequence

import numpy as np

from nestla.engines.laplace.descent import Descent, least_edf
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import OptimizationError
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance

# This far below its typical θ, a variance is as good as zero, but its gradient is still more than rounding.
_NEAR_ZERO = -10.0
# The changes from a typical θ at which a correlation or range is tried. Each costs a factorisation.
_SHAPES = (-9.0, -5.0, -2.5, 2.5, 7.0)
# A term whose θ differs by more than this between two optima is taken to be in another basin.
_APART = 2.0
# What a descent may be expected to regain. More tries more starts in vain.
_SLACK = 0.5
# A log variance with less information than this is within two standard errors of a variance of zero.
_LITTLE_INFORMATION = 4.0
# A score test must promise this much more for a restart to be worth its descent.
_LEAST_PROMISE = 0.03
# A flexible link is restarted if it has fewer degrees of freedom than this, so that it is nearly the plain one,
_BENT_LINK_EDF = 2.0
# and if it has fewer rows than this. With more, the first descent sees the bend.
_MOST_ROWS_FOR_LINK = 5_000
# The log variance that it restarts from, at which its slopes can vary tenfold
_LOOSE_LINK = 1.5
# If any term has fewer degrees of freedom than this, a loose link's lead may be owed to a singular Hessian.
_LEAST_SOUND_EDF = -0.25


def from_undersmoothed(descent: Descent, found: Optimum, mode: Mode) -> Optimum | None:
    """Restart with terms nearly unpenalised, since they may have a second optimum where they follow finer detail.

    That can only be better if freeing them explains more than chance would.
    """
    objective, known = descent.objective, found.last.value
    if (theta := _undersmoothed_start(descent.parameters, found.theta, descent.auxiliaries)) is None:
        return None
    working = _working(descent, mode)
    freed = working.mode(theta, mode.x, np.inf)
    gained = 2 * freed.decrement  # By chance alone, that is at most the degrees of freedom that were spent, on average.
    spent = float(mode.prior.shrinkage(mode.covariance).sum() - freed.prior.shrinkage(freed.covariance).sum())
    if gained < spent + 2 * np.sqrt(2 * max(spent, 1)) and 4 * spent < descent.problem.totals.frequency:
        return None
    record("restart", "from undersmoothed terms")

    def descend(objective: Objective, theta: Floats, x: Floats, tolerance: float, hold: int) -> Optimum:
        first = descent.minimise(objective, theta, x, tolerance, hold, known)
        with tolerating("A restart with some terms smooth again"):
            if (start := _mixed_start(objective, first, found.theta)) is not None:
                second = descent.minimise(objective, start, first.x, tolerance, hold, known)
                return second if second.last.value < first.last.value else first
        return first

    if working is objective or (descent.auxiliaries and not descent.passes_are_expensive):
        return descend(objective, theta, freed.x if working is objective else mode.x, descent.tolerance, 0)
    # The working model only spares a search that cannot win.
    with tolerating("The restart on a working model", (OptimizationError,)):
        trial = descend(working, theta, freed.x, 0.01, descent.auxiliaries)
        if not trial.last.value < known - _SLACK:
            return None
        theta = trial.theta
    return descent.descend(theta, mode.x, known)


def from_other_shapes(descent: Descent, found: Optimum, mode: Mode) -> Optimum | None:
    """Restart near-zero variance components at other correlations or ranges, if a score test promises a gain there.

    With little variance a term's correlation or range hardly matters, so a descent leaves that near where it was.
    """
    parameters, information = descent.parameters, found.last.information
    typical = np.array([parameter.start for parameter in parameters])
    is_shape = np.array([p.is_free and not (p.marginal_share or p.matrix) for p in parameters])
    weak = {}
    for placed in descent.problem.structure.blocks:
        j, shapes = placed.parameters.start, placed.parameters.start + np.flatnonzero(is_shape[placed.parameters])
        is_variance = shapes.size and parameters[j].is_free and parameters[j].marginal_share
        if is_variance and information[j, j] < _LITTLE_INFORMATION:
            weak[j] = shapes
    if not weak:
        return None
    working, start = _working(descent, mode), mode.theta.copy()
    gains = 0.5 * information.diagonal() + _LEAST_PROMISE
    for change in _SHAPES:
        probe = mode.theta.copy()
        for j, shapes in weak.items():
            probe[j], probe[shapes] = typical[j] + _NEAR_ZERO, typical[shapes] + change
        probe = probe.clip(*Space(parameters, mode.theta).limits)
        there = working.derivatives(working.mode(probe, mode.x, 0.0))
        for j, shapes in weak.items():
            step = -there.gradient[j] / abs(there.curvature[j, j])
            if step > 0 and (gain := -0.5 * step * there.gradient[j]) > gains[j]:
                gains[j], start[j], start[shapes] = gain, min(probe[j] + np.log1p(step), typical[j]), probe[shapes]
    if (start == mode.theta).all():
        return None
    record("restart", "of near-zero variances at other correlations or ranges")
    return descent.descend(start, mode.x, found.last.value)


def from_bent_link(descent: Descent, found: Optimum, mode: Mode) -> Optimum | None:
    """Restart a nearly plain flexible link with weak penalties.

    A link that levels off needs log slopes far from zero, of which a nearly plain one gives no hint.
    """
    problem, objective = descent.problem, descent.objective
    is_loosened = descent.of_link & [parameter.is_free for parameter in descent.parameters]
    own = [placed.coefficients for placed in problem.structure.blocks if is_loosened[placed.parameters].any()]
    if not own or problem.totals.rows > _MOST_ROWS_FOR_LINK or mode.edf[own[0]].sum() > _BENT_LINK_EDF:
        return None
    record("restart", "from a strongly bent link")
    loose = [np.clip(_LOOSE_LINK, *parameter.limits) for parameter in descent.parameters]
    theta = np.where(is_loosened, loose, found.theta)
    other = descent.minimise(objective, theta, mode.x, descent.tolerance, known=found.last.value)
    return other if least_edf(descent.finish_at(other).mode) > _LEAST_SOUND_EDF else None


RESTARTS = (from_undersmoothed, from_other_shapes, from_bent_link)


def _working(descent: Descent, mode: Mode) -> Objective:
    """Return the objective of the Gaussian model that agrees with a result, in its marginal likelihood too.

    Its Hessian is convex, since an indefinite one would have no mode once a restart has weakened the penalties.
    """
    objective, quadratic = descent.objective, mode.point.quadratic
    if objective.likelihood.is_quadratic:
        return objective
    shortfall = mode.correction
    if descent.may_be_singular:
        quadratic = quadratic._replace(hessian=objective.likelihood.quadratic_at(quadratic.x, mode.theta, True).hessian)
        shortfall = (
            mode.log_marginal_likelihood - gaussian_mode(descent.problem, quadratic, mode.theta).log_marginal_likelihood
        )
    return objective.working(quadratic._replace(value=quadratic.value + shortfall))


def _undersmoothed_start(parameters: Sequence[Parameter], theta: Floats, auxiliaries: int) -> Floats | None:
    """Return θ with every term that can have a second optimum nearly unpenalised, or None if that changes nothing."""
    start = theta.copy()
    for j, parameter in enumerate(parameters):
        if parameter.is_free and parameter.undersmoothed is not None:
            further = min if parameter.is_range else max
            start[j] = further(theta[j], np.clip(parameter.undersmoothed, *parameter.limits))
    if not (np.abs(start - theta) > 1).any():
        return None
    # Slopes that pivot far outside the data need their intercepts to be as free.
    lifts = [p.undersmoothed for p in parameters if p.undersmoothed is not None and p.lifts_intercepts]
    for j, parameter in enumerate(parameters[auxiliaries:], auxiliaries):
        if lifts and parameter.is_free and isinstance(parameter.scale, LogVariance) and not parameter.matrix:
            start[j] = max(start[j], min(max(lifts), parameter.limits[1]))
    return start


def _mixed_start(objective: Objective, undersmoothed: Optimum, smooth: Floats) -> Floats | None:
    """Return an undersmoothed optimum's θ with some terms put back at their `smooth` θ, or None if none is better so.

    All terms restart together, and one can stay undersmoothed only because its way back leads over a ridge.
    """
    problem, theta = objective.problem, undersmoothed.theta
    floor = np.array([parameter.start for parameter in problem.parameters]) + _NEAR_ZERO
    is_apart = np.abs(np.maximum(theta, floor) - np.maximum(smooth, floor)) > _APART
    moved = [placed.parameters for placed in problem.structure.blocks if is_apart[placed.parameters].any()]
    start, returned = theta.copy(), 0
    for own in moved if len(moved) > 1 else ():
        probe = theta.copy()
        probe[own] = smooth[own]
        with tolerating("Smoothing one term again"):
            there = objective.integral(objective.mode(probe, undersmoothed.x, 0.1))
            if there.log_marginal_likelihood > -undersmoothed.last.value - _SLACK:
                start[own], returned = smooth[own], returned + 1
    return start if 0 < returned < len(moved) else None
