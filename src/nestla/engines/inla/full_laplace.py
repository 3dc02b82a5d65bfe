"""An element's marginal on a grid: its Gaussian, times what each row's true density adds given the element.

The others sit around their Gaussian conditional mean, and each row is averaged over what spread is left
(Cseke and Heskes 2011).
"""

import numpy as np
import scipy  # which loads a subpackage only when it is used

from nestla.engines.inla.expectation_propagation import Sites, resolvable_sd, tilt
from nestla.engines.laplace.newton import Mode
from nestla.families.base import Observations
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import in_rows

_SCORES = np.linspace(-4.5, 4.5, 9)
_LEAST_CORRELATION = 0.01  # below this a row changes the mean and variance alone, which are right already


def log_densities(
    problem: Problem, mode: Mode, sites: list[Sites], covariances: Floats, sds: Floats
) -> "list[scipy.interpolate.CubicSpline]":
    """For each element, its unnormalised log density as a function of its Gaussian score.

    `covariances` has a column per element, of its covariances with the coefficients.
    """
    design, raws = problem.design, np.ascontiguousarray(problem.design.columns.to_raw(covariances / sds).T)
    raw, spread = design.columns.to_raw(mode.x), design.spread(mode.covariance)

    def of_chunk(chunk: Chunk, own: Sites) -> Floats:
        own, variance = own.moved_to(problem.predictors(chunk, raw)[0]), design.quadratic_forms(chunk.rows, spread)[0]
        gains = np.zeros((len(raws), _SCORES.size))
        for gain, element in zip(gains, raws, strict=True):
            slopes = design.multiply(chunk.rows, element)[0]
            near = np.flatnonzero(slopes**2 > _LEAST_CORRELATION**2 * variance)
            rows, slopes = Observations(*(in_rows(column, near) for column in chunk.observations)), slopes[near]
            at_mean = Sites(*(column[near] for column in own))
            sd, steps = resolvable_sd(problem, variance[near] - slopes**2, at_mean), _SCORES[:, None] * slopes
            for place, step in enumerate(steps if near.size else ()):
                scale = tilt(problem, rows, mode.theta, at_mean.moved_to(at_mean.eta + step), sd).log_scale
                gain[place] = (rows.copies * (scale - step * (at_mean.slope - 0.5 * at_mean.weight * step))).sum()
        return gains

    gains = np.sum(problem.each(of_chunk, sites), axis=0)
    heights = np.fmax(gains - gains[:, _SCORES.size // 2, None] - 0.5 * _SCORES**2, -60)
    return [scipy.interpolate.CubicSpline(_SCORES, row) for row in heights]
