"""This module corrects the coefficients' covariance for the uncertainty of a family's auxiliary parameters."""

from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.likelihood import RowLikelihood
from nestla.engines.laplace.newton import Mode, Newton
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.differences import differenced

_SPACING = 1e-4  # a longer difference suffers less from rounding, and more from truncation
_WIDEST_SD = 3.0  # on a plateau, the curvature says nothing of the spread


class ThetaCorrection(NamedTuple):
    """Each of r columns is a change of one standard error in θ, of shape (m, r), and in x, of shape (p, r)."""

    theta: Floats
    x: Floats


def find_correction(problem: Problem, mode: Mode, at_boundary: Mask) -> ThetaCorrection | None:
    """Return the first-order correction of Kass and Steffey (1989), or None if no parameter needs it."""
    slots = zip(problem.response.estimated, problem.response.parameters, at_boundary, strict=False)
    carried = [
        j for j, (slot, own, is_stuck) in enumerate(slots) if slot.needs_correction and own.is_free and not is_stuck
    ]
    if not carried:
        return None
    likelihood = RowLikelihood(problem)
    here, steps = objective_derivatives(mode, likelihood), np.eye(mode.theta.size)[:, carried]
    for j, step in zip(carried, steps.T, strict=True):
        beside = Newton(problem, likelihood, mode.theta + _SPACING * step)
        there = objective_derivatives(beside.approach(mode.x + _SPACING * here.dx_dtheta[:, j], np.inf), likelihood)
        curvature = (there.gradient[j] - here.gradient[j]) / _SPACING
        if (parameter := problem.parameters[j]).prior:
            curvature -= differenced(parameter.log_prior, mode.theta[j])[2]
        step /= np.sqrt(max(curvature, _WIDEST_SD**-2))
    return ThetaCorrection(steps, here.dx_dtheta @ steps)
