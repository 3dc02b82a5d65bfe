"""This module holds an adjustment to the covariance of some coefficients, which all others follow by regression."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from nestla.engines.laplace.newton import Mode
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.memory import require_memory

# A combination of coefficients with less than this share of their sds is one that a constraint has fixed. A lower
# limit would take rounding for a direction.
_LEAST_SD = 1e-7


class Adjustment(NamedTuple):
    """The covariance of x and θ gains `loadings @ excess @ loadings.T`.

    A sandwich is itself uncertain. Its error is a sum of r independent `errors`, in the coordinates of the excess.
    """

    loadings: Floats  # (p + m, k): independent directions, each one standard error long under the model
    excess: Floats  # (k, k)
    errors: Floats  # (r, k, k), or none if the degrees of freedom still come from θ
    clusters: int = 0

    @classmethod
    def none(cls, size: int) -> "Adjustment":
        return cls(np.zeros((size, 0)), np.zeros((0, 0)), np.zeros((0, 0, 0)))


def loadings_of(mode: Mode, is_chosen: Mask) -> Floats:
    """Return independent directions (p + m, k) that hold all the variance of the chosen coefficients, given θ."""
    size, chosen = mode.x.size, np.flatnonzero(is_chosen & (mode.problem.solver.normals.shares() < 1 - _LEAST_SD))
    require_memory(5 * size * chosen.size, f"Adjusting the covariance of {chosen.size:,} coefficients")
    units = np.zeros((size, chosen.size))
    units[chosen, np.arange(chosen.size)] = 1
    whitened = mode.factor.whiten(units)
    basis = linalg.orth(whitened / np.linalg.norm(whitened, axis=0), _LEAST_SD)
    return np.pad(mode.factor.multiply_root(np.ascontiguousarray(basis)), ((0, mode.theta.size), (0, 0)))
