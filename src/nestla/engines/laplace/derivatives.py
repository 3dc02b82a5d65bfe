"""The exact gradient of the Laplace evidence in θ, and an approximation to its curvature.

With F = -log evidence, Σ = H⁻¹ and bⱼ the derivative in θⱼ of the inner gradient, the mode moves
by -Σbⱼ. One selected inversion gives every trace, and one solve every move.

The curvature is with respect to relative changes in variances, in which a Gaussian model's
covariance is linear. There the Hessian is 2·AI - Fisher, where the average information
AI = ½(xᵀQⱼQ⁻¹Qₖx - bⱼᵀΣbₖ) costs nothing more (Gilmour, Thompson and Cullis 1995).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.likelihood import Likelihood
from nestla.engines.laplace.newton import Mode
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.kernel import kernel


class Derivatives(NamedTuple):
    value: float  # F, corrected to first order for the Newton step that was not taken
    gradient: Floats
    curvature: Floats  # positive, but for rounding and approximation
    information: Floats  # the average information alone
    dx_dtheta: Floats  # ∂x/∂θ, a column per parameter


def objective_derivatives(mode: Mode, likelihood: Likelihood) -> Derivatives:
    x, covariance = mode.x, mode.covariance
    rows = likelihood.sensitivity(mode.point.quadratic._replace(x=x), mode.theta, covariance)
    forces, observed, expected, information, surprise, fisher = mode.prior.derivatives(x, covariance)
    own = slice(count := rows.observed.size)
    forces[own], observed[own], expected[own] = rows.forces, rows.observed, rows.expected
    dx_dtheta = -mode.factor.solve(forces.T)
    gradient = expected - observed + rows.pull @ dx_dtheta
    if count and rows.score_products is None:
        # Were the data as large as expected, AI would be Fisher's information. Scoring with that lands
        # on a balanced design's variance in one step, from anywhere, and also when it is zero.
        surprise[own], information[own, own] = rows.observed / rows.expected, np.diag(2 * rows.curvature)
    elif count:
        is_scale = np.array([slot.is_scale for slot in mode.problem.response.estimated])
        _inform_from_scores(rows.score_products, rows.curvature, gradient, is_scale, np.empty(count), information)
    average, curvature = 0.5 * (information + forces @ dx_dtheta), np.empty(information.shape)
    _blend(average, fisher, surprise, gradient, np.empty(gradient.size), curvature)
    return Derivatives(
        float(rows.pull @ mode.step) - mode.log_marginal_likelihood, gradient, curvature, average, dx_dtheta
    )


def mean_shift(mode: Mode, likelihood: Likelihood) -> tuple[Floats, bool]:
    """The p for which the mean is the mode less Σp, and whether it holds: not if that is longer than a typical draw."""
    pull = likelihood.sensitivity(mode.point.quadratic, mode.theta, mode.covariance).pull
    return pull, bool(mode.factor.solve(pull) @ pull < pull.size)


@kernel
def _inform_from_scores(
    products: Any, curvature: Floats, gradient: Floats, is_scale: Mask, stretch: Floats, information: Floats
) -> None:
    """Twice the information about the dispersions. Two can trade off closely, so their scores' correlation is kept."""
    for j in range(stretch.size):
        squares, slack = products[j, j], abs(gradient[j])  # far from the optimum, second derivatives say little
        bounded = min(max(squares, curvature[j] - slack), curvature[j] + slack)
        if is_scale[j]:  # then this sum is Fisher's information, from however far above
            bounded = max(bounded, curvature[j] + gradient[j])
        # A dispersion that is far too small has scores whose squares outgrow any curvature, and would stall it.
        least = min(0.05 * squares, abs(curvature[j]) + slack)
        stretch[j] = math.sqrt(max(bounded, least) / (squares + 1e-300))
        for k in range(j + 1):
            information[j, k] = information[k, j] = 2 * products[j, k] * stretch[j] * stretch[k]


@kernel
def _blend(average: Floats, fisher: Floats, surprise: Floats, gradient: Floats, scale: Floats, out: Floats) -> None:
    """Fisher's information where it is known, from which the Hessian takes over near the optimum. Elsewhere, AI."""
    for j in range(scale.size):
        if fisher[j, j] > 0:
            scale[j] = 1 / math.hypot(1, 4 * gradient[j] / (fisher[j, j] + 1e-300))
        else:
            scale[j] = 1 / math.sqrt(min(max(surprise[j], 1e-6), 1e6)) if surprise[j] > 0 else 1.0
    for j in range(scale.size):
        for k in range(scale.size):
            excess = 2 * (average[j, k] - fisher[j, k]) if fisher[j, j] > 0 and fisher[k, k] > 0 else average[j, k]
            out[j, k] = excess * scale[j] * scale[k] + fisher[j, k]
