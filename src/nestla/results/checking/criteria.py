"""Information criteria and leave-one-out scores are computed from one fit, by quadrature in each row.

DIC follows Spiegelhalter et al. (2002), WAIC follows Watanabe (2010), and CPO and PIT use the cavity distributions.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.inla.conditional import with_sites
from nestla.engines.inla.expectation_propagation import Sites
from nestla.errors import DataContractError, NestlaError
from nestla.families.base import Observations
from nestla.model.problem import Chunk, Problem, System
from nestla.model.response import Response
from nestla.numerics.arrays import Floats, Ints, read_only
from nestla.numerics.calculus.quadrature import normalised, product_rule, scattered_rule
from nestla.results.checking.cavity import LEAST_SHARE, Site
from nestla.results.correlated.rows import correlation_of
from nestla.results.correlated.whitened import correlated_criteria
from nestla.results.prediction.new_response import NewResponses
from nestla.results.prediction.predictors import Predictors

# A site below each of these strengths gets the next smaller rule. Higher values are faster and less accurate.
_WEAK_SITES = (0.2, 0.05)
# For K predictors, these are the nodes along each in the three rules, whose cost grows as their Kth power.
_NODES_PER_PREDICTOR = {1: (21, 5, 3), 2: (7, 4, 3), 3: (5, 3, None), 4: (None, 3, None)}
# Scattered nodes replace a product rule that would be too large. However few, they are exact for a cubic, and so miss
# only the fourth power of a site's strength.
_SCATTERED_NODES = 256
_FEWEST_NODES_PER_PREDICTOR = 4
_BATCH_NUMBERS = 2**17  # Larger batches make fewer calls, but leave the cache.


@dataclass(frozen=True, eq=False)
class ModelCriteria:
    """`cpo` is p(yᵢ | the other rows) and `pit` is P(Yᵢ ≤ yᵢ | the other rows). Rows that were not fitted have NaN."""

    dic: float
    dic_effective_parameters: float
    waic: float
    waic_effective_parameters: float
    cpo: Floats
    log_cpo_sum: float
    pit: Floats
    cpo_failures: int
    _log_cpo: Floats = field(repr=False)  # of the fitted rows alone


def model_criteria(fit: Fit, problem: System) -> ModelCriteria:
    """Return the criteria of a fit. `problem` is the fit's own, or one built again from the same rows."""
    if not isinstance(problem, Problem):
        raise DataContractError(
            "A saved or distributed fit holds none of its rows, so it has no criteria. nestla.compare takes data=."
        )
    parts = np.stack(fit.map_mixture(lambda component: row_criteria(problem, component)), axis=1)
    at_mean, expected, mean, variance, log_mean, log_cpo, pit, is_informed = parts
    count = np.concatenate(problem.each(lambda chunk: np.broadcast_to(chunk.observations.copies, len(chunk.rows))))
    weights, log_weights = fit.weights, np.log(fit.weights)[:, None]
    overall = weights @ mean
    mean_deviance, waic_parameters = (
        -2 * weights @ expected @ count,
        weights @ (variance + np.square(mean - overall)) @ count,
    )
    dic_parameters = mean_deviance + 2 * weights @ at_mean @ count
    # Leaving a row out also reweights the hyperparameters.
    left_out, log_total = normalised(log_weights - log_cpo)
    mixed, by_row = -log_total, np.full((2, max(fit.input_rows, problem.positions[-1] + 1)), np.nan)
    by_row[:, problem.positions] = np.exp(mixed), (left_out * pit).sum(axis=0)
    return ModelCriteria(
        float(mean_deviance + dic_parameters),
        float(dic_parameters),
        float(-2 * (normalised(log_weights + log_mean)[1] @ count - waic_parameters)),
        float(waic_parameters),
        read_only(by_row[0]),
        float(mixed @ count),
        read_only(by_row[1]),
        int(np.count_nonzero((weights @ is_informed < 0.5) | ~np.isfinite(mixed))),
        mixed,
    )


def row_criteria(problem: Problem, fit: Fit) -> Floats:
    """Return each row's terms of the criteria at one θ (8, n).

    They are the first two of `_integrals` for DIC, its second to fourth for WAIC, the log CPO, the PIT and whether the
    other rows can predict it.
    """
    if correlation_of(fit):
        return correlated_criteria(problem, fit)
    fit.family.require_independent_rows(
        "Leaving out one row at a time", "Compare such models by aic or nestla.anova()."
    )
    is_regular = problem.response.predictors == 1 and not (fit.record.separation or fit.joint)
    mode, sites = with_sites(problem, fit.mode) if is_regular else (fit.mode, None)
    design, response, theta = problem.design, problem.response, fit.theta
    raw, spread, size = design.columns.to_raw(mode.x), design.at(mode.x).spread(mode.covariance), design.predictors
    rules, unit = quadrature_rules(size), problem.structure.units.min()

    def of_chunk(chunk: Chunk, own: Sites | None) -> Floats:
        forms = dict(zip(design.predictor_pairs, design.quadratic_forms(chunk.rows, spread), strict=True))
        eta, rows = problem.predictors(chunk, raw), chunk.observations
        local = response.near(eta, theta).log_density(rows, eta, theta, 2) * (rows.frequency / rows.copies)
        gradients = [own.moved_to(eta[0]).slope] if own else [local[k] for k in range(size)]
        curvature = [own.weight] if own else [-local[pair] for pair in forms]
        site = Site.of(eta, list(forms.values()), gradients, curvature)
        rows, cavity = Observations(*(np.broadcast_to(column, eta.shape[1]) for column in rows)), site.cavity()
        _, read = Predictors(eta, forms).as_read_by(response, theta)
        strength = site.strength(np.sqrt(sum(read.forms[k, k].clip(0) for k in range(len(read.mean)))) / unit)
        tiers, integrals = np.less.outer(strength, _WEAK_SITES).sum(axis=1), np.empty((5, eta.shape[1]))
        for tier, rule in enumerate(rules):
            places = np.flatnonzero(tiers == tier)
            integrals[:, places] = site_integrals(response, theta, rows, site, places, rule)
        at_mean, mean, variance, log_mean, log_scale = integrals
        # If the log density is not concave, a cavity can have negative precision. WAIC's term replaces the CPO there.
        log_cpo = np.where(cavity.share < -LEAST_SHARE, log_mean - variance, log_scale + cavity.log_scale)
        pit = np.full(mean.size, np.nan)
        with suppress(NestlaError):  # a user's family may have no distribution function
            pit = NewResponses.of(response, theta, rows, cavity.predictors).cdf(rows.y)
        return np.array(
            [at_mean, mean, mean, variance, log_mean, log_cpo, pit, cavity.is_informed(problem.structure.main_unit)]
        )

    return np.hstack(problem.each(of_chunk, sites) if sites else problem.each(lambda chunk: of_chunk(chunk, None)))


def quadrature_rules(size: int) -> list[tuple[Floats, Floats]]:
    """Return the nodes and log weights for `size` predictors: for an ordinary site, and then for weaker ones."""
    totals = _SCATTERED_NODES, _SCATTERED_NODES, _FEWEST_NODES_PER_PREDICTOR * size
    counts = zip(_NODES_PER_PREDICTOR.get(size, (None,) * 3), totals, strict=True)
    return [product_rule(each, size) if each else scattered_rule(total, size) for each, total in counts]


def site_integrals(
    response: Response, theta: Floats, rows: Observations, site: Site, places: Ints, rule: tuple[Floats, Floats]
) -> Floats:
    """Return the `_integrals` (5, places) of some rows, in batches."""
    found, step = np.empty((5, places.size)), max(_BATCH_NUMBERS // rule[0].size, 1)
    for batch in (slice(start, start + step) for start in range(0, places.size, step)):
        some = Observations(*(np.take(column, places[batch]) for column in rows))
        found[:, batch] = _integrals(response, theta, some, site.take(places[batch]), *rule)
    return found


def _integrals(
    response: Response, theta: Floats, rows: Observations, site: Site, nodes: Floats, log_weights: Floats
) -> Floats:
    """Return five quantities for each row (5, n), by quadrature with `nodes` (q, K) and `log_weights` (q,).

    They are the log density at the posterior mean; the mean and variance of the log density, and the log of the mean
    density, under the tilted distribution (the cavity times the likelihood); and the log of the posterior mean of the
    density over the site.
    """
    response = response.near(site.eta, theta)
    constant, share = response.family.log_constant(rows), rows.frequency / rows.copies

    def log_density(eta: Floats) -> Floats:
        return (response.family.log_density(rows, eta[0], *response.auxiliaries(eta, theta)) + constant) * share

    eta, root, a, b = site
    # A node whose mean is outside the family's range gives NaN, and gets no weight.
    density = np.fmax(log_density(eta[:, None] + nodes @ root.transpose(1, 2, 0)), -1e100)
    squares = (nodes[:, :, None] * nodes[:, None]).reshape(len(nodes), -1) @ b.reshape(len(b), -1).T
    tilted = log_weights[:, None] + density - nodes @ a.T + 0.5 * squares
    weights, log_scale = normalised(tilted)
    mean = (weights * density).sum(axis=0)
    variance = (weights * np.square(density - mean)).sum(axis=0)
    return np.array([log_density(eta), mean, variance, normalised(tilted + density)[1] - log_scale, log_scale])
