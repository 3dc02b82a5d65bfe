"""Expectation propagation: each row's Gaussian stand-in is matched over its predictor's whole spread.

Laplace's stand-in is matched at the mode alone, which misleads when few rows inform each effect. This
corrects the evidence, the means and the variances together (Minka 2001; Cseke and Heskes 2011).
"""

from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.likelihood import QuadraticApproximation
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.errors import InferenceConvergenceError
from nestla.families.base import Observations
from nestla.model.problem import Chunk, Problem, totals
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.quadrature import normal_nodes, normalised

_MOST_SWEEPS, _LEAST_DAMPING = 60, 0.2
_FARTHEST_MOVE = 2.0  # in sds: the nodes say nothing of what lies further out


class Sites(NamedTuple):
    """For one copy of each row in a chunk, a log density with this slope at `eta`, and this curvature."""

    eta: Floats
    slope: Floats
    weight: Floats
    third: Floats  # the third derivative that would give the predictor its skewness, for all copies

    def moved_to(self, eta: Floats) -> "Sites":
        return Sites(eta, self.slope - self.weight * (eta - self.eta), self.weight, self.third)


class Propagated(NamedTuple):
    log_marginal_likelihood: float
    quadratic: QuadraticApproximation  # of all the sites together
    sites: list[Sites]


class Tilted(NamedTuple):
    """Each row's predictor with the row's own site replaced by its true density, on quadrature nodes."""

    nodes: Floats  # in sds from the mean
    weights: Floats  # by node and row
    log_scale: Floats  # the log of their total, before they were normalised


def sites_at(problem: Problem, x: Floats, theta: Floats) -> list[Sites]:
    """Those of the Laplace approximation."""
    raw = problem.design.columns.to_raw(x)

    def of_chunk(chunk: Chunk) -> Sites:
        eta, rows = problem.predictors(chunk, raw), chunk.observations
        density, share = problem.response.log_density(rows, eta, theta, 3), np.ones(eta[0].size) * _share(rows)
        return Sites(eta[0], share * density[0], -share * density[0, 0], share * rows.copies * density[0, 0, 0])

    return problem.each(of_chunk)


def propagate(problem: Problem, theta: Floats, start: Propagated, tolerance: float) -> Propagated:
    """Stop when a sweep changes the approximation by less than `tolerance`, as a divergence."""
    damping, previous = 1.0, np.inf
    for _ in range(_MOST_SWEEPS):
        start, change = _sweep(problem, gaussian_mode(problem, start.quadratic, theta), start.sites, damping)
        if change < tolerance:
            return start
        if not np.isfinite(change):
            break
        damping, previous = max(damping * (0.6 if change > 0.8 * previous else 1), _LEAST_DAMPING), change
    raise InferenceConvergenceError("Expectation propagation did not settle.")


def _sweep(problem: Problem, mode: Mode, sites: list[Sites], damping: float) -> tuple[Propagated, float]:
    design, x = problem.design, mode.x
    raw, spread = design.columns.to_raw(x), design.spread(mode.covariance)

    def update(chunk: Chunk, old: Sites) -> tuple[Sites, list[Any]]:
        old = old.moved_to(problem.predictors(chunk, raw)[0])
        sd, count = (
            resolvable_sd(problem, design.quadratic_forms(chunk.rows, spread)[0], old),
            chunk.observations.copies,
        )
        tilted = tilt(problem, chunk.observations, mode.theta, old, sd)
        mean, second, third = (tilted.nodes**power @ tilted.weights for power in (1, 2, 3))
        variance = (second - mean**2).clip(0.2, 5)
        new = Sites(
            old.eta,
            old.slope + damping * mean / (variance * sd),
            old.weight + damping * (1 / variance - 1) / sd**2,
            count * (third - 3 * mean * second + 2 * mean**3) / sd**3,
        )
        change = 0.25 * (count * np.square(variance - 1)).sum() if np.abs(mean).max() < _FARTHEST_MOVE else np.nan
        gradient = design.multiply_transposed(chunk.rows, (count * new.slope)[None])
        products = design.cross_products(chunk.rows, (count * new.weight)[None])
        return new, [(count * tilted.log_scale).sum(), change, gradient, products]

    updated = problem.each(update, sites)
    level, change, gradient, products = totals([sums for _, sums in updated])
    quadratic = QuadraticApproximation(x, level, design.columns.from_raw(gradient), design.assemble(products))
    penalty, force = mode.prior.penalty(x)
    push = problem.solver.project(quadratic.gradient - force) / damping
    log_marginal_likelihood = (
        level - penalty + problem.totals.log_constant + 0.5 * (mode.prior.log_det - mode.factor.log_det)
    )
    change += 0.5 * abs(push @ mode.factor.solve(push))
    return Propagated(float(log_marginal_likelihood), quadratic, [new for new, _ in updated]), float(change)


def tilt(problem: Problem, rows: Observations, theta: Floats, sites: Sites, sd: Floats) -> Tilted:
    """The sites are at the predictors' means. The number of nodes suits the widest spread."""
    response, widest = problem.response, sd.max() / problem.structure.units.min()
    nodes, log_weights = normal_nodes(5 if widest < 0.25 else 9 if widest < 0.7 else 19)
    steps = nodes[:, None] * sd
    auxiliaries = response.auxiliaries([0.0], theta)
    density = response.family.log_density(rows, sites.eta + steps, *auxiliaries) * _share(rows)
    weights = density - steps * (sites.slope - 0.5 * sites.weight * steps) + log_weights[:, None]
    np.fmax(weights, -np.inf, out=weights)  # a mean that the family cannot have has no weight
    return Tilted(nodes, *normalised(weights))


def resolvable_sd(problem: Problem, variance: Floats, sites: Sites) -> Floats:
    """Across a narrower spread, rounding would hide the density's curvature."""
    return np.sqrt(np.maximum(variance, 1e-8 / np.maximum(np.abs(sites.weight), problem.structure.units.min() ** -2)))


def _share(rows: Observations) -> Any:
    return np.minimum(rows.frequency, 1.0)
