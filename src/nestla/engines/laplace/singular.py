"""Ways to an estimate when the exact descent is drawn into a pole of the Laplace evidence."""

import numpy as np

from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.descent import Descent, SearchResult
from nestla.engines.laplace.newton import Newton
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import InferenceError, OptimizationError, listing
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import record, tolerating

_AUXILIARY_ROUNDS, _LEAST_AUXILIARY_GAIN, _SETTLED = 60, 1e-4, 1e-6
_PLAIN_LINK, _LINK_LOG_VARIANCES = -20.0, (-6.0, -3.5, -1.0, 1.0, 3.0)


def loosening_link(descent: Descent, theta: Floats, x: Floats) -> SearchResult:
    """A link that bends within the uncertainty of a row's predictor gives the evidence poles.

    So it starts as the plain one, and is allowed to bend further in stages. The best that meets none is kept.
    """

    def loosened(theta: Floats, most: float) -> Floats:
        descent.parameters = [
            parameter.within(high=most) if is_of_link else parameter
            for parameter, is_of_link in zip(descent.problem.parameters, descent.of_link, strict=True)
        ]
        return np.where(descent.of_link, [p.limits[1] if p.is_free else p.start for p in descent.parameters], theta)

    descent.passes_are_expensive, theta = False, loosened(theta, _PLAIN_LINK)
    try:
        best = descent.finish(descent.descend(theta, x))
    except InferenceError as error:
        record("failure", f"The search with the plain link failed. {error}")
        best = among_several_modes(descent, theta, x)
    for most in _LINK_LOG_VARIANCES:
        with tolerating("Letting the link bend further"):
            found = descent.finish(descent.descend(loosened(best.mode.theta, most), best.mode.x))
            best = max(best, found, key=lambda estimate: estimate.mode.log_marginal_likelihood)
    return best._replace(evaluations=descent.evaluations, is_exact_optimum=False)


def among_several_modes(descent: Descent, theta: Floats, x: Floats) -> SearchResult:
    """With bounded coefficients, or a density that is not log-concave, the posterior can have several modes.

    Where one is about to vanish the Laplace evidence has a pole, which draws the search in. The working
    model's has none.
    """
    x = Newton(descent.problem, descent.likelihood, theta, convex=True).approach(x, 1.0).x
    free = [j for j in range(descent.auxiliaries) if descent.parameters[j].is_free]
    gain = 10.0 * bool(free)
    for _ in range(_AUXILIARY_ROUNDS):
        # While the dispersions are on the move, the rest need only keep up with them.
        enough = 0.1 * gain if gain > _LEAST_AUXILIARY_GAIN else _SETTLED
        settled, _ = descent.settle_on_working_models(theta, x, rounds=20, enough=enough, convex=True)
        if settled is None:
            raise OptimizationError(
                "The posterior has several modes, and the variances do not settle among them. Simplify the model."
            )
        (theta, gain), x = _rescored(descent, settled, free) if free else (settled.theta, 0.0), settled.x
        if enough == _SETTLED and not gain > _LEAST_AUXILIARY_GAIN:
            return descent.finish(settled)._replace(is_exact_optimum=False)
    raise OptimizationError(
        f"The posterior has several modes, and the estimate of {listing(descent.parameters[j].name for j in free)} "
        "does not settle among them. Fix that with priors=, or simplify the model."
    )


def _rescored(descent: Descent, settled: Optimum, free: list[int]) -> tuple[Floats, float]:
    """A working model holds the dispersions still. This is θ after a step in the `free` ones, and its likely gain."""
    theta = settled.theta.copy()
    mode = Newton(descent.problem, descent.likelihood, theta, convex=True).approach(settled.x, np.inf)
    slopes = objective_derivatives(mode, descent.likelihood)
    gradient = slopes.gradient[free]
    step = -0.5 * gradient / (np.abs(slopes.curvature.diagonal()[free]) + np.abs(gradient) / 2 + 1e-300)
    theta[free] = (theta[free] + step).clip(*np.transpose([descent.parameters[j].limits for j in free]))
    return theta, float(gradient @ (settled.theta - theta)[free])
