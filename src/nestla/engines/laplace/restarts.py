"""The multi-start policy: each restart is tried once, where a cheap test says that it could find a better optimum."""

from collections.abc import Iterable, Sequence

import numpy as np

from nestla.engines.laplace.descent import Descent, least_edf
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import OptimizationError
from nestla.model.problem import Problem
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
# With this much information a log variance is half a standard error from a variance of zero, then two, and then four.
# A term is tried elsewhere only below the last.
_NO_INFORMATION, _LITTLE_INFORMATION, _AMPLE_INFORMATION = 0.25, 4.0, 16.0
# Another correlation or range must promise this much more for a restart to be worth its descent.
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
    if (theta := _undersmoothed_start(descent.parameters, found.theta, descent.auxiliaries)) is None:
        return None
    freed = _working(descent, mode).mode(theta, mode.x, np.inf)
    gained = 2 * freed.decrement  # By chance alone, that is at most the degrees of freedom that were spent, on average.
    spent = float(mode.prior.shrinkage(mode.covariance).sum() - freed.prior.shrinkage(freed.covariance).sum())
    if gained < spent + 2 * np.sqrt(2 * max(spent, 1)) and 4 * spent < descent.problem.totals.frequency:
        return None
    return _restart("from undersmoothed terms", descent, found, mode, theta)


def from_oversmoothed(descent: Descent, found: Optimum, mode: Mode) -> Optimum | None:
    """Restart without the terms that the fit could about as well do without, since zero can be a second optimum."""
    information = found.last.information.diagonal()
    is_tried = np.array([parameter.is_free_variance for parameter in descent.parameters])
    is_tried &= (information > _NO_INFORMATION) & (information < _AMPLE_INFORMATION)
    for placed in descent.problem.structure.blocks:  # Groups are shrunk about equally, which leaves one optimum.
        is_tried[placed.parameters] &= not placed.block.group_size
    if not is_tried.any():
        return None
    absent = np.where(is_tried, _typical(descent.problem) + _NEAR_ZERO, mode.theta)
    theta = _term_by_term(_working(descent, mode), mode.theta, mode.x, [absent], -_SLACK)
    return _restart("without some terms", descent, found, mode, theta)


def from_other_shapes(descent: Descent, found: Optimum, mode: Mode) -> Optimum | None:
    """Restart faint terms at other correlations or ranges, if those promise a gain.

    With little variance a term's correlation or range hardly matters, so a descent leaves that near where it was. A
    score test then judges the others, from a variance of zero.
    """
    parameters, information, typical = descent.parameters, found.last.information.diagonal(), _typical(descent.problem)
    is_shape, faint = np.array([p.is_free and not (p.marginal_share or p.matrix) for p in parameters]), {}
    for placed in descent.problem.structure.blocks:
        j, shapes = placed.parameters.start, placed.parameters.start + np.flatnonzero(is_shape[placed.parameters])
        if shapes.size and parameters[j].is_free_variance and information[j] < _AMPLE_INFORMATION:
            faint[j] = shapes
    if not faint:
        return None
    working, others = _working(descent, mode), np.tile(mode.theta, (len(_SHAPES), 1))
    for shapes in faint.values():
        others[:, shapes] = np.add.outer(_SHAPES, typical[shapes])
    others = others.clip(*Space(parameters, mode.theta).limits)
    start = _term_by_term(working, mode.theta, mode.x, others, _LEAST_PROMISE)
    gains, weak = 0.5 * information + _LEAST_PROMISE, [j for j in faint if information[j] < _LITTLE_INFORMATION]
    for probe in others if weak else ():
        probe[weak] = typical[weak] + _NEAR_ZERO
        there = working.derivatives(working.mode(probe, mode.x, 0.0))
        for j in weak:
            step = -there.gradient[j] / abs(there.curvature[j, j])
            if step > 0 and (gain := -0.5 * step * there.gradient[j]) > gains[j]:
                gains[j], start[j], start[faint[j]] = gain, min(probe[j] + np.log1p(step), typical[j]), probe[faint[j]]
    return _restart("at other correlations or ranges", descent, found, mode, start)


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


RESTARTS = (from_undersmoothed, from_oversmoothed, from_other_shapes, from_bent_link)


def _restart(reason: str, descent: Descent, found: Optimum, mode: Mode, theta: Floats) -> Optimum | None:
    """Descend from θ, unless that is where the search has ended, or the working model shows that it cannot win."""
    if (theta == mode.theta).all():
        return None
    record("restart", reason)
    known, theta = found.last.value, theta.clip(*Space(descent.parameters, theta).limits)

    def descend(objective: Objective, tolerance: float, hold: int) -> Optimum:
        first = descent.minimise(objective, theta, mode.x, tolerance, hold, known)
        # Terms restart together, and one can stay where it is only because its way back leads over a ridge.
        if len(_moved(descent.problem, first.theta, found.theta)) > 1:
            with tolerating("A restart with some terms back where they were"):
                mixed = _term_by_term(objective, first.theta, first.x, [found.theta], -_SLACK)
                if (mixed != first.theta).any() and _moved(descent.problem, mixed, found.theta):
                    second = descent.minimise(objective, mixed, first.x, tolerance, hold, known)
                    return second if second.last.value < first.last.value else first
        return first

    if descent.objective.likelihood.is_quadratic or (descent.auxiliaries and not descent.passes_are_expensive):
        return descend(descent.objective, descent.tolerance, 0)
    with tolerating("The restart on a working model", (OptimizationError,)):
        trial = descend(_working(descent, mode), 0.01, descent.auxiliaries)
        is_elsewhere = bool(_moved(descent.problem, trial.theta, found.theta))
        if not trial.last.value < known + (_SLACK if is_elsewhere else -_SLACK):
            return None
        theta = trial.theta
    return descent.descend(theta, mode.x, known)


def _term_by_term(objective: Objective, theta: Floats, x: Floats, others: Iterable[Floats], least: float) -> Floats:
    """Return θ with each term at the best of some `others`, if moving it there alone gains more than the `least`."""

    def value(theta: Floats) -> float:
        return objective.integral(objective.mode(theta, x, 0.1)).log_marginal_likelihood

    start, bars = theta.copy(), np.full(theta.size, value(theta) + least)
    for other in others:
        for own in _moved(objective.problem, theta, other):
            probe = theta.copy()
            probe[own] = other[own]
            with tolerating("Moving one term"):
                if (there := value(probe)) > bars[own.start]:
                    start[own], bars[own.start] = other[own], there
    return start


def _moved(problem: Problem, theta: Floats, other: Floats) -> list[slice]:
    """Return the places in θ of the terms that are in another basin at the `other`."""
    floor = _typical(problem) + _NEAR_ZERO
    is_apart = np.abs(np.maximum(theta, floor) - np.maximum(other, floor)) > _APART
    return [placed.parameters for placed in problem.structure.blocks if is_apart[placed.parameters].any()]


def _typical(problem: Problem) -> Floats:
    return np.array([parameter.start for parameter in problem.parameters])


def _working(descent: Descent, mode: Mode) -> Objective:
    """Return the objective of the Gaussian model that agrees with a result, in its marginal likelihood too.

    Its Hessian is convex, since an indefinite one would have no mode once a restart has weakened the penalties.
    """
    objective, quadratic = descent.objective, mode.point.quadratic
    if objective.likelihood.is_quadratic:
        return objective
    shortfall = mode.correction
    if descent.may_be_singular or not descent.problem.response.has_positive_weights:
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
