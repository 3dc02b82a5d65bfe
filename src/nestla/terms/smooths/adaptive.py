"""An adaptive smooth is a P-spline whose penalty varies smoothly along its range (Wood 2011, section 5.1).

Its coefficients are the second differences themselves, so each weighted penalty is diagonal.
"""

import numpy as np

from nestla.numerics.arrays import Floats
from nestla.numerics.design.strips import Strip
from nestla.terms.smooths.bspline import BSpline, Spectrum


def local_spectrum(spline: BSpline) -> Spectrum:
    """Return the constant, a line, and for each second difference the function that has only that one.

    Each of those is orthogonal to the first two and has unit norm, but they are not orthogonal to each other.
    """
    vectors, _ = spline.spectrum(2)
    in_spectrum = np.linalg.inv(spline.differences(2) @ vectors[:, 2:])
    norms = np.linalg.norm(in_spectrum, axis=0)
    return Spectrum(np.hstack([vectors[:, :2], vectors[:, 2:] @ in_spectrum / norms]), np.append([0, 0], norms**-2))


def local_weights(differences: int, count: int) -> Floats:
    """Return the weights (at most count, differences) of the penalties, which are B-splines and add up to 1."""
    if (count := min(count, differences // 2)) < 2:
        return np.ones((1, differences))
    degree = min(3, count - 1)
    spline = BSpline(np.linspace(0, 1, count - degree + 1), degree, is_cyclic=False)
    return Strip(*spline.evaluate((np.arange(differences) + 0.5) / differences)).times(np.eye(count)).T
