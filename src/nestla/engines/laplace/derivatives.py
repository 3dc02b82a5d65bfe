"""The gradient of the log marginal likelihood in θ, and an approximation to its Hessian.

Let F be minus the log marginal likelihood, Σ = H⁻¹, and bⱼ the derivative in θⱼ of the gradient of minus the log
posterior. The mode moves by -Σbⱼ. One selected inversion gives every trace, and one solve every move (Wood 2011).

The Hessian is with respect to relative changes in variances, in which a Gaussian model's covariance is linear. There it
is 2·AI - Fisher, where the average information AI = ½(xᵀQⱼQ⁻¹Qₖx - bⱼᵀΣbₖ) costs nothing more (Gilmour, Thompson and
Cullis 1995).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.nested import NestedMode, sensitivity_of
from nestla.engines.laplace.newton import Mode
from nestla.engines.likelihoods.base import Likelihood
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.kernel import inlined, kernel


class Derivatives(NamedTuple):
    """F and its derivatives at one θ."""

    value: float  # corrected to first order for the Newton step that was not taken
    gradient: Floats  # (m,)
    curvature: Floats  # (m, m), and positive but for rounding and approximation
    information: Floats  # the average information alone
    dx_dtheta: Floats  # (p, m)
    log_det_gradient: Floats  # of ½ log|H| in x, (p,)
    omitted: Floats  # the part of the value's gradient that the estimator leaves out of `gradient`

    def through(self, jacobian: Floats) -> "Derivatives":
        """Return the derivatives in other coordinates, given those of θ in them, (m, m)."""
        return self._replace(
            gradient=self.gradient @ jacobian,
            curvature=jacobian.T @ self.curvature @ jacobian,
            information=jacobian.T @ self.information @ jacobian,
            dx_dtheta=self.dx_dtheta @ jacobian,
            omitted=self.omitted @ jacobian,
        )


def objective_derivatives(mode: Mode, likelihood: Likelihood, integral: Mode | None = None) -> Derivatives:
    """Differentiate F. Its log determinant is that of the `integral`, if that is not the mode itself."""
    integral, nested = integral or mode, mode if isinstance(mode, NestedMode) else None
    covariance, integrals = integral.covariance, nested.integrals if nested else None
    rows = sensitivity_of(mode, likelihood, nested.level.weighted(covariance) if nested else covariance, integrals)
    if integrals:
        covariance = covariance + integrals.second_moment - integrals.laplace_variance
    mixed, observed, expected, information, surprise, fisher = mode.prior.derivatives(mode.x, covariance)
    own = slice(count := rows.observed.size)
    mixed[own], observed[own], expected[own] = rows.mixed, rows.observed, rows.expected
    dx_dtheta = -mode.respond(mixed.T)
    in_x = uncounted = rows.log_det_gradient
    if nested:  # the log posterior is not level there
        in_x = in_x - mode.point.gradient + mode.multiply_hessian(mode.step)
        uncounted = uncounted - nested.inner_log_det_gradient
    gradient = expected - observed + in_x @ dx_dtheta
    if rows.information is not None:
        surprise[own], information[own, own] = rows.surprise, rows.information
    elif count and rows.score_products is None:
        # Were the data as large as expected, AI would be Fisher's information. Scoring with that lands
        # on a balanced design's variance in one step, from anywhere, and also when it is zero.
        surprise[own], information[own, own] = rows.observed / rows.expected, np.diag(2 * rows.curvature)
    elif count:
        is_scale = np.array([auxiliary.is_scale for auxiliary in mode.problem.response.estimated])
        _inform_from_scores(rows.score_products, rows.curvature, gradient, is_scale, np.empty(count), information)
    average = 0.5 * (information + (taken := mixed @ dx_dtheta))
    if rows.score_products is not None:
        shares = _systematic_shares(mode, information[own, own], taken[own, own])
        average[own, own] += 0.5 * taken[own, own] * np.sqrt(np.outer(shares, shares))
    for j, complete, push in rows.multipliers:
        average[j] = average[:, j] = complete + push @ dx_dtheta
    curvature = blended(average[None], fisher[None], surprise[None], gradient[None])[0]
    value = float(uncounted @ mode.step) - integral.log_marginal_likelihood
    return Derivatives(value, gradient, curvature, average, dx_dtheta, rows.log_det_gradient, np.zeros(gradient.size))


def _systematic_shares(mode: Mode, information: Floats, taken: Floats) -> Floats:
    """Return the share of each auxiliary parameter's bᵀΣb, which is `-taken` (a, a), that is more than noise.

    The average information subtracts half of it, as suits a variance, whose b has a mean of zero. A shape that trades
    with some coefficients loses all of it. Noise would give at most the share p/n of twice the `information`.
    """
    noise = information.diagonal() * mode.x.size / mode.problem.totals.frequency
    return np.asarray((1 - noise / (-taken.diagonal()).clip(1e-300)).clip(0))


def mean_shift(mode: Mode, likelihood: Likelihood) -> tuple[Floats, bool]:
    """Return the s for which the posterior mean is the mode less Σs, to first order, and whether to trust that.

    It is not to be trusted if the shift is longer than a typical draw.
    """
    gradient = likelihood.sensitivity(mode.point.quadratic, mode.theta, mode.covariance).log_det_gradient
    return gradient, bool(mode.factor.solve(gradient) @ gradient < gradient.size)


@kernel
def _inform_from_scores(
    products: Any, curvature: Floats, gradient: Floats, is_scale: Mask, stretch: Floats, information: Floats
) -> None:
    """Fill in twice the information about the auxiliary parameters, with the correlations of the rows' scores."""
    for j in range(stretch.size):
        squares, slack = products[j, j], abs(gradient[j])  # far from the optimum, second derivatives say little
        bounded = min(max(squares, curvature[j] - slack), curvature[j] + slack)
        if is_scale[j]:  # then this sum is Fisher's information, from however far above
            bounded = max(bounded, curvature[j] + gradient[j])
        # A parameter that is far too small has scores whose squares outgrow any curvature, and would stall it.
        least = min(0.05 * squares, abs(curvature[j]) + slack)
        stretch[j] = math.sqrt(max(bounded, least) / (squares + 1e-300))
        for k in range(j + 1):
            information[j, k] = information[k, j] = 2 * products[j, k] * stretch[j] * stretch[k]


def blended(average: Floats, fisher: Floats, surprise: Floats, gradient: Floats) -> Floats:
    """Return k curvatures (k, m, m): Fisher's information where known, blended into the Hessian near the optimum.

    Elsewhere they are the `average` information.
    """
    curvature = np.empty(average.shape)
    _blend_each(average, fisher, surprise, gradient, np.empty(gradient.shape[1]), curvature)
    return curvature


@kernel
def _blend_each(
    average: Floats, fisher: Floats, surprise: Floats, gradient: Floats, scale: Floats, out: Floats
) -> None:
    for k in range(len(out)):
        _blend(average[k], fisher[k], surprise[k], gradient[k], scale, out[k])


@inlined
def _blend(average: Floats, fisher: Floats, surprise: Floats, gradient: Floats, scale: Floats, out: Floats) -> None:
    for j in range(scale.size):
        if fisher[j, j] > 0:
            scale[j] = 1 / math.hypot(1, 4 * gradient[j] / (fisher[j, j] + 1e-300))
        else:
            scale[j] = 1 / math.sqrt(min(max(surprise[j], 1e-6), 1e6)) if surprise[j] > 0 else 1.0
    for j in range(scale.size):
        for k in range(scale.size):
            excess = 2 * (average[j, k] - fisher[j, k]) if fisher[j, j] > 0 and fisher[k, k] > 0 else average[j, k]
            out[j, k] = excess * scale[j] * scale[k] + fisher[j, k]
