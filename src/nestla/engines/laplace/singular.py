"""Ways to an estimate when the exact search is drawn to a singular Hessian.

With bounded coefficients, or a density that is not log-concave, the posterior can have several modes. Where one is
about to vanish, |H| falls to zero and Laplace's approximation grows without bound. These searches stop short of there.
"""

import numpy as np

from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.descent import Descent, SearchResult
from nestla.engines.laplace.newton import Newton
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import InferenceError, OptimizationError, listing
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.trace import record, tolerating

# The log variance at which a term of a further predictor is as good as absent
_ABSENT = -20.0
# The limits to which it is then raised in turn. More stages get nearer to the singularity, at a search each.
_LOG_VARIANCE_LIMITS = (-6.0, -3.5, -1.0, 1.0, 3.0)
# Auxiliary parameters move by half steps, so they need many rounds. One that has not settled by then will not.
_MOST_ROUNDS = 120
# They have settled when a step gains less than this.
_LEAST_GAIN = 1e-3
# What the coefficients may then leave to gain
_SETTLED = 1e-6


def short_of_singularity(descent: Descent, theta: Floats, x: Floats) -> SearchResult:
    """Return an estimate by continuation if further predictors have terms to stiffen, and otherwise by PQL."""
    response, is_stiffened = descent.problem.response, descent.of_link.copy()
    for placed in descent.problem.structure.blocks:
        if placed.predictor in response.scales:
            is_stiffened[placed.parameters] = [bool(p.marginal_share) for p in placed.block.parameters]
    found = _by_continuation(descent, theta, x, is_stiffened) if is_stiffened.any() else _by_pql(descent, theta, x)
    return found._replace(evaluations=descent.evaluations)


def _by_continuation(descent: Descent, theta: Floats, x: Floats, is_stiffened: Mask) -> SearchResult:
    """Start with some variances at zero, and raise their upper limit in stages. Keep the best stage that converges."""

    def limited(theta: Floats, limit: float) -> Floats:
        descent.parameters = [
            parameter.within(high=limit) if is_chosen else parameter
            for parameter, is_chosen in zip(descent.problem.parameters, is_stiffened, strict=True)
        ]
        return np.where(is_stiffened, [p.limits[1] if p.is_free else p.start for p in descent.parameters], theta)

    descent.passes_are_expensive, theta = False, limited(theta, _ABSENT)
    try:
        best = descent.finish_at(descent.descend(theta, x))
    except InferenceError as error:
        record("failure", f"The search without the terms of further predictors failed. {error}")
        best = _by_pql(descent, theta, x)
    for limit in _LOG_VARIANCE_LIMITS:
        with tolerating("Loosening the terms of further predictors"):
            found = descent.finish_at(descent.descend(limited(best.mode.theta, limit), best.mode.x))
            # A scale that varies so much, and would vary more, is on its way to passing through a few rows.
            if not (limit > 0 and (found.mode.theta >= limit)[is_stiffened & ~descent.of_link].any()):
                best = max(best, found, key=lambda result: result.mode.log_marginal_likelihood)
    return best._replace(is_exact_optimum=False)


def _by_pql(descent: Descent, theta: Floats, x: Floats) -> SearchResult:
    """Use penalised quasi-likelihood with convex working models, whose Hessians are never singular."""
    x = Newton(descent.problem, descent.objective.likelihood, theta, convex=True).approach(x, 1.0).x
    free = [j for j in range(descent.auxiliaries) if descent.parameters[j].is_free]
    gain, share, last = 10.0 * bool(free), 0.5, np.zeros(len(free))
    for _ in range(_MOST_ROUNDS):
        # While the auxiliary parameters are on the move, the rest need only keep up with them.
        enough = 0.1 * gain if gain > _LEAST_GAIN else _SETTLED
        settled, _ = descent.penalised_quasi_likelihood(theta, x, rounds=20, enough=enough, convex=True)
        if settled is None:
            raise OptimizationError(
                "The posterior has several modes, and the variances do not settle among them. Simplify the model."
            )
        theta, x = settled.theta.copy(), settled.x
        if free:
            gradient, step = _scoring_step(descent, settled, free)
            # Among several modes the gradient is rough, so steps shrink whenever they turn back (Kesten 1958).
            share *= 0.6 if gradient @ last > 0 else 1
            theta[free] = (theta[free] + share * step).clip(*np.transpose([descent.parameters[j].limits for j in free]))
            gain = -float(gradient @ (last := (theta - settled.theta)[free]))
        if enough == _SETTLED and not gain > _LEAST_GAIN:
            return descent.finish_at(settled)._replace(is_exact_optimum=False)
    raise OptimizationError(
        f"The posterior has several modes, and the estimate of {listing(descent.parameters[j].name for j in free)} "
        "does not settle among them. Fix that with priors=, or simplify the model."
    )


def _scoring_step(descent: Descent, settled: Optimum, free: list[int]) -> tuple[Floats, Floats]:
    """Return the objective's gradient in the `free` auxiliary parameters, which PQL holds, and a bounded step."""
    theta, likelihood = settled.theta, descent.objective.likelihood
    mode = Newton(descent.problem, likelihood, theta, convex=True).approach(settled.x, np.inf)
    _, gradient, curvature, *_ = objective_derivatives(mode, likelihood)
    space = Space(descent.parameters, theta)
    space.add_priors(Chart(space, theta), gradient, curvature)
    gradient = gradient[free]
    return gradient, -gradient / (np.abs(curvature.diagonal()[free]) + np.abs(gradient) / 2 + 1e-300)
