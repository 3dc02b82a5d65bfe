"""Second starts, from which the search may find a better optimum than its first."""

from collections.abc import Sequence

import numpy as np

from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.likelihood import Likelihood
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import Optimum
from nestla.model.problem import System
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import tolerating
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance

# Changes from a typical θ: where a variance is as good as zero, and the shapes that are tried there.
_VANISHED, _SHAPES = -10.0, (-9.0, -5.0, -2.5, 2.5, 7.0)
_APART = 2.0  # a change in θ that takes a term to another optimum
_SLACK = 0.5  # what a descent may regain, in log evidence
_FAINT, _LEAST_GAIN = 4.0, 0.03  # a faint variance is within two standard errors of zero


def undersmoothed_start(parameters: Sequence[Parameter], theta: Floats, auxiliaries: int) -> Floats | None:
    """θ with every term that has a rough optimum next to unpenalised, or None if there is no such term."""
    undersmoothed = theta.copy()
    for j, parameter in enumerate(parameters):
        if parameter.is_free and parameter.undersmoothed is not None:
            undersmoothed[j] = (min if parameter.is_range else max)(
                theta[j], np.clip(parameter.undersmoothed, *parameter.limits)
            )
    if not (np.abs(undersmoothed - theta) > 1).any():
        return None
    # Slopes that pivot far outside the data need their intercepts to be as free.
    lifted = max(
        (p.undersmoothed for p in parameters if p.undersmoothed is not None and p.lifts_intercepts), default=-np.inf
    )
    for j, parameter in enumerate(parameters[auxiliaries:], auxiliaries):
        if parameter.is_free and isinstance(parameter.scale, LogVariance) and not parameter.matrix:
            undersmoothed[j] = max(undersmoothed[j], min(lifted, parameter.limits[1]))
    return undersmoothed


def mixed_start(problem: System, likelihood: Likelihood, undersmoothed: Optimum, smooth: Floats) -> Floats | None:
    """The θ of a rough optimum with some terms put back as they were, or None if none is better so.

    All terms start rough together, and one can stay there only because its way back leads uphill.
    """
    vanished = np.array([parameter.start for parameter in problem.parameters]) + _VANISHED
    is_apart = np.abs(np.maximum(undersmoothed.theta, vanished) - np.maximum(smooth, vanished)) > _APART
    moved = [placed.parameters for placed in problem.structure.blocks if is_apart[placed.parameters].any()]
    start, returned = undersmoothed.theta.copy(), 0
    for own in moved if len(moved) > 1 else ():
        probe = undersmoothed.theta.copy()
        probe[own] = smooth[own]
        with tolerating("Smoothing one term again"):
            if (
                Newton(problem, likelihood, probe).approach(undersmoothed.x, 0.1).log_marginal_likelihood
                > -undersmoothed.last.value - _SLACK
            ):
                start[own], returned = smooth[own], returned + 1
    return start if 0 < returned < len(moved) else None


def revived_start(
    parameters: Sequence[Parameter], mode: Mode, information: Floats, working: Likelihood
) -> Floats | None:
    """θ with faint terms in another shape, or None if a score test finds none that promises more.

    With little variance a term's correlation or range hardly matters, so the search leaves that near where it was.
    """
    typical = np.array([parameter.start for parameter in parameters])
    is_shape = np.array([p.is_free and not (p.marginal_share or p.matrix) for p in parameters])
    faint = {}
    for placed in mode.problem.structure.blocks:
        j, shapes = placed.parameters.start, placed.parameters.start + np.flatnonzero(is_shape[placed.parameters])
        is_variance = shapes.size and parameters[j].is_free and parameters[j].marginal_share
        if is_variance and information[j, j] < _FAINT:
            faint[j] = shapes
    start, gains = mode.theta.copy(), 0.5 * information.diagonal() + _LEAST_GAIN
    for change in _SHAPES if faint else ():
        probe = mode.theta.copy()
        for j, shapes in faint.items():
            probe[j], probe[shapes] = typical[j] + _VANISHED, typical[shapes] + change
        probe = probe.clip(*Space(parameters, mode.theta).limits)
        slopes = objective_derivatives(Newton(mode.problem, working, probe).approach(mode.x, 0.0), working)
        for j, shapes in faint.items():
            step = -slopes.gradient[j] / abs(slopes.curvature[j, j])
            if step > 0 and (gain := -0.5 * step * slopes.gradient[j]) > gains[j]:
                gains[j], start[j], start[shapes] = gain, min(probe[j] + np.log1p(step), typical[j]), probe[shapes]
    return start if (start != mode.theta).any() else None
