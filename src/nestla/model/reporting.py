"""From the engines' coefficients to the values that each block reports from.

The two differ where coefficients are bounded, and where a family counts time in units of its own.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value


def reported(structure: Structure, x: Floats, theta: Floats) -> Floats:
    """For a vector, or for each column of x and of θ."""
    values = structure.columns.bounds.apply(x) if structure.columns.bounds else x
    if structure.response.family.shifts_intercept:
        values = values.copy()
        values[_intercept(structure)] += _shift(structure, list(x[_shared(structure)]), list(theta))
    return values


def reported_jacobian(structure: Structure, x: Floats, theta: Floats) -> tuple[sparse.csr_array, Floats]:
    """The derivatives of `reported` in x, and those of the intercept in the family's own hyperparameters."""
    slopes, bounds = sparse.eye_array(x.size, format="csr"), structure.columns.bounds
    count = len(structure.response.parameters)
    in_theta = np.zeros((x.size, count))
    if bounds:
        own = slopes[bounds.places]
        slopes = slopes - own.T @ own + own.T @ sparse.csr_array(bounds.jacobian(x)) @ own
    if structure.response.family.shifts_intercept:
        shared, row = _shared(structure), _intercept(structure)
        jets = [Jet.variable(value, j, 1) for j, value in enumerate((*theta[:count], *x[shared]))]
        shift = Jet(0.0, {}, 1) + _shift(structure, jets[count:], jets[:count])
        partials = np.array([shift[j] for j in range(len(jets))])
        in_theta[row] = partials[:count]
        slopes = slopes + sparse.csr_array(
            (partials[count:], (np.full(len(shared), row), np.array(shared, dtype=np.int64))), shape=slopes.shape
        )
    return sparse.csr_array(slopes), in_theta


def _shift(structure: Structure, shared: Sequence[Value], theta: Sequence[Value]) -> Value:
    response = structure.response
    return response.family.index(0.0, *response.auxiliaries([None, *shared], theta))


def _shared(structure: Structure) -> list[int]:
    """Each further predictor of such a family is one coefficient."""
    return [placed.coefficients.start for placed in structure.blocks if placed.predictor]


def _intercept(structure: Structure) -> int:
    return next(int(p.coefficients.start) for p in structure.in_role("fixed") if not p.predictor)
