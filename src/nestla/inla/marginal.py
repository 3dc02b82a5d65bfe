"""One hyperparameter's marginal, from a weighted sample of them all."""

import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator
from scipy.special import ndtr

from nestla.arrays import Floats
from nestla.inla.integration import Integral

SCORES = np.linspace(-4.5, 4.5, 361)
_KNOTS = np.array([-2.9, -2.0, -1.3, -0.65, 0, 0.65, 1.3, 2.0, 2.9])  # as far apart as the sample's noise demands


def quantiles(integral: Integral) -> Floats:
    """θ at each of the normal `SCORES`, a row per score. The coordinates of a row are not a joint draw."""
    curves = np.empty((SCORES.size, integral.sample.shape[1]))
    for u, curve in zip(integral.sample.T, curves.T, strict=True):
        order = np.argsort(u)
        weights = integral.sample_weights[order]
        at_knots = np.interp(ndtr(_KNOTS), np.cumsum(weights) - weights / 2, u[order]) + 1e-9 * _KNOTS
        inside = SCORES.clip(_KNOTS[0], _KNOTS[-1])
        spline = CubicSpline(_KNOTS, at_knots, bc_type="natural")
        if spline(inside, 1).min() < 0.3 * (np.diff(at_knots) / np.diff(_KNOTS)).min():
            spline = PchipInterpolator(_KNOTS, at_knots)  # rougher, but it never turns back
        outer = np.diff(at_knots)[[0, -1]] / np.diff(_KNOTS)[[0, -1]]
        curve[:] = spline(inside) + (SCORES - inside) * outer[(SCORES > 0).astype(int)]
    return integral.prior.theta(curves)
