"""Converts the engines' coefficients to the values that are reported.

The two differ where coefficients are bounded, and where a family measures time in units of its own.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value


def reported(structure: Structure, x: Floats, theta: Floats) -> Floats:
    """Return the reported values, in the shape of x. The shapes of x and θ are (p,) and (m,), or (p, k) and (m, k)."""
    values = structure.columns.bounds.apply(x) if structure.columns.bounds else x
    if structure.response.family.shifts_intercept:
        values = values.copy()
        values[_intercept(structure)] += _shift(structure, list(x[_shared(structure)]), list(theta))
    return values


def reported_jacobian(structure: Structure, x: Floats, theta: Floats) -> tuple[sparse.csr_array, Floats]:
    """Return the Jacobians of `reported`: (p, p) in x, and one with p rows in the family's hyperparameters."""
    in_x, bounds = sparse.eye_array(x.size, format="csr"), structure.columns.bounds
    count = len(structure.response.parameters)
    in_theta = np.zeros((x.size, count))
    if bounds:
        own = in_x[bounds.places]
        in_x = in_x - own.T @ own + own.T @ sparse.csr_array(bounds.jacobian(x)) @ own
    if structure.response.family.shifts_intercept:
        shared, row = _shared(structure), _intercept(structure)
        jets = [Jet.variable(value, j, 1) for j, value in enumerate((*theta[:count], *x[shared]))]
        shift = Jet(0.0, {}, 1) + _shift(structure, jets[count:], jets[:count])
        partials = np.array([shift[j] for j in range(len(jets))])
        in_theta[row] = partials[:count]
        in_x = in_x + sparse.csr_array(
            (partials[count:], (np.full(len(shared), row), np.array(shared, dtype=np.int64))), shape=in_x.shape
        )
    return sparse.csr_array(in_x), in_theta


def _shift(structure: Structure, shared: Sequence[Value], theta: Sequence[Value]) -> Value:
    response = structure.response
    return response.family.index(0.0, *response.auxiliaries([None, *shared], theta))


def _shared(structure: Structure) -> list[int]:
    """Return the coefficient of each further predictor. In a family that shifts its intercept, each has only one."""
    return [placed.coefficients.start for placed in structure.blocks if placed.predictor]


def _intercept(structure: Structure) -> int:
    return next(int(p.coefficients.start) for p in structure.in_role("fixed") if not p.predictor)
