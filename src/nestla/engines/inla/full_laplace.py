"""The marginal posterior of one element of x, as its Gaussian times a correction factor for each row.

Given the element, each row's predictor keeps its conditional Gaussian distribution, over which the ratio of its
likelihood to its site is averaged. This is the factorised correction of Cseke and Heskes (2011).
"""

import numpy as np
import scipy  # which loads a subpackage only when it is used

from nestla.engines.inla.expectation_propagation import Sites, resolvable_sd, tilt
from nestla.engines.laplace.newton import Mode
from nestla.families.base import Observations
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import in_rows

_SCORES = np.linspace(-4.5, 4.5, 9)  # in sds; each point costs a quadrature over the rows
# a less correlated row is skipped, as it affects only the mean and variance, which are already right
_LEAST_CORRELATION = 0.01


def log_densities(
    problem: Problem, mode: Mode, sites: list[Sites], covariances: Floats, sds: Floats
) -> "list[scipy.interpolate.CubicSpline]":
    """Return each element's unnormalised log density, as a function of its standardised value.

    For k elements, `covariances` is (p, k) and holds their covariances with the coefficients. `sds` is (k,).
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
