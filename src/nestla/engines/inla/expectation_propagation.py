"""Expectation propagation with parallel updates (Minka 2001; Cseke and Heskes 2011).

Each row's likelihood is replaced by a Gaussian site. Laplace's sites match the likelihood at the mode alone, which is
poor when few rows inform each effect. These match the moments of the tilted distributions, which corrects the log
marginal likelihood, the means and the variances together.
"""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.newton import Mode, Point, gaussian_mode
from nestla.engines.laplace.quadrature import GroupQuadrature
from nestla.engines.likelihoods.base import QuadraticApproximation, WorkingModel
from nestla.errors import InferenceConvergenceError
from nestla.families.base import Observations
from nestla.model.problem import Chunk, Problem, totals
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.quadrature import normal_nodes, normalised

_MOST_SWEEPS = 60  # more would rescue slow cases, and delay the fallback to Laplace's approximation
_LEAST_DAMPING = 0.2  # the smallest share of an update that is taken; less is steadier and slower
_FARTHEST_MOVE = 2.0  # in sds; the quadrature nodes cannot locate a tilted mean that lies further out


class Sites(NamedTuple):
    """The Gaussian site of one copy of each row in a chunk. Every field has shape (n,).

    Its log has the derivative `slope` at `eta`, and the second derivative -`weight`.
    """

    eta: Floats
    slope: Floats
    weight: Floats
    third: Floats  # the third derivative that reproduces the tilted skewness, summed over the row's copies

    def moved_to(self, eta: Floats) -> "Sites":
        """Return the same sites, expanded around another η."""
        return Sites(eta, self.slope - self.weight * (eta - self.eta), self.weight, self.third)


class Propagated(NamedTuple):
    log_marginal_likelihood: float
    quadratic: QuadraticApproximation  # the product of all the sites, as a function of x
    sites: list[Sites]


class Tilted(NamedTuple):
    """Each row's tilted distribution, which is its cavity times its true likelihood, on q quadrature nodes."""

    nodes: Floats  # (q,), in sds from the current mean
    weights: Floats  # (q, n), normalised
    log_scale: Floats  # (n,), the log of the normalising constant


def sites_at(problem: Problem, x: Floats, theta: Floats) -> list[Sites]:
    """Return each chunk's sites under the Laplace approximation at the coefficients x, of shape (p,)."""
    raw = problem.design.columns.to_raw(x)

    def of_chunk(chunk: Chunk) -> Sites:
        eta, rows = problem.predictors(chunk, raw), chunk.observations
        density, share = problem.response.log_density(rows, eta, theta, 3), np.ones(eta[0].size) * _share(rows)
        return Sites(eta[0], share * density[0], -share * density[0, 0], share * rows.copies * density[0, 0, 0])

    return problem.each(of_chunk)


def propagate(problem: Problem, theta: Floats, start: Propagated, tolerance: float) -> Propagated:
    """Update the sites until a sweep changes the approximation by a divergence of less than `tolerance`."""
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
    """Update every site at once, and return the result with roughly its Kullback-Leibler divergence from the last."""
    design, x = problem.design, mode.x
    raw, spread = design.columns.to_raw(x), design.spread(mode.covariance)

    def update(chunk: Chunk, old: Sites) -> tuple[Sites, list[Any]]:
        old = old.moved_to(problem.predictors(chunk, raw)[0])
        sd, count = (
            resolvable_sd(problem, design.quadratic_forms(chunk.rows, spread)[0], old),
            chunk.observations.copies,
        )
        tilted = tilt(problem, chunk.observations, mode.theta, old, sd)
        mean, second, third = tilted.nodes ** np.array([[1], [2], [3]]) @ tilted.weights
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
    penalty, prior_gradient = mode.prior.penalty(x)
    residual = problem.solver.project(quadratic.gradient - prior_gradient) / damping
    log_marginal_likelihood = (
        level - penalty + problem.totals.log_constant + 0.5 * (mode.prior.log_det - mode.factor.log_det)
    )
    change += 0.5 * abs(residual @ mode.factor.solve(residual))
    return Propagated(float(log_marginal_likelihood), quadratic, [new for new, _ in updated]), float(change)


def group_correction(problem: Problem, mode: Mode, sites: list[Sites], groups: GroupQuadrature) -> float:
    """Return what the log marginal likelihood gains if the rows of each group are tilted together, and not one by one.

    `mode` is the Gaussian that the sites give. Both ways hold the other coefficients at their means, so the gain is
    zero for groups of one row. It is the correction of Paquet, Winther and Opper (2009), summed within groups.
    """
    design, theta, raw = problem.design, mode.theta, problem.design.columns.to_raw(mode.x)
    at_mean = WorkingModel(problem, mode.point.quadratic).quadratic_at(mode.x, theta)
    # A quadrature remembers its number of nodes, which must not depend on what other threads have asked of it.
    integrals = copy(groups).integrate(replace(mode, point=Point.at(problem, mode.prior, at_mean), step=0 * mode.step))
    spread = design.spread(integrals.laplace_variance)

    def row_by_row(chunk: Chunk, own: Sites) -> float:
        rows, own = chunk.observations, own.moved_to(problem.predictors(chunk, raw)[0])
        sd = resolvable_sd(problem, design.quadratic_forms(chunk.rows, spread)[0], own)
        density = problem.response.family.log_density(rows, own.eta, *problem.response.auxiliaries([0.0], theta))
        return float((rows.copies * tilt(problem, rows, theta, own, sd).log_scale - rows.frequency * density).sum())

    return integrals.value - sum(problem.each(row_by_row, sites))


def tilt(problem: Problem, rows: Observations, theta: Floats, sites: Sites, sd: Floats) -> Tilted:
    """Return the tilted distributions, for predictors with the means `sites.eta` and the sds `sd`, both (n,).

    The number of nodes grows with the largest sd.
    """
    response, widest = problem.response, sd.max() / problem.structure.units.min()
    nodes, log_weights = normal_nodes(5 if widest < 0.25 else 9 if widest < 0.7 else 19)
    steps = nodes[:, None] * sd
    auxiliaries = response.auxiliaries([0.0], theta)
    density = response.family.log_density(rows, sites.eta + steps, *auxiliaries) * _share(rows)
    weights = density - steps * (sites.slope - 0.5 * sites.weight * steps) + log_weights[:, None]
    np.fmax(weights, -np.inf, out=weights)  # an invalid mean gives NaN, which gets no weight
    return Tilted(nodes, *normalised(weights))


def resolvable_sd(problem: Problem, variance: Floats, sites: Sites) -> Floats:
    """Return the predictors' sds, (n,), raised to where rounding no longer hides the density's curvature."""
    return np.sqrt(np.maximum(variance, 1e-8 / np.maximum(np.abs(sites.weight), problem.structure.units.min() ** -2)))


def _share(rows: Observations) -> Any:
    """Return the frequency of one copy of each row, which is at most 1."""
    return np.minimum(rows.frequency, 1.0)
