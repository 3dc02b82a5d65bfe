"""Rules for averaging over a normal variable."""

from functools import cache

import numpy as np

from nestla.arrays import Floats


@cache
def normal_nodes(count: int) -> tuple[Floats, Floats]:
    """Gauss-Hermite nodes for a standard normal, and the logs of their weights."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights / weights.sum())
