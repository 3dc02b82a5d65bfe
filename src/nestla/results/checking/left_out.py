"""The density of each row given all groups but its own, from one fit (Liu and Rue 2023).

A group's cavity is the posterior with the Gaussian sites of all its rows divided out. For a Gaussian response at known
hyperparameters that is exactly the refit. The hyperparameters follow to first order, or after integration by weights.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.engines.fitting.fit import Fit
from nestla.engines.inla.conditional import with_sites
from nestla.engines.inla.expectation_propagation import Sites
from nestla.engines.laplace.newton import Mode
from nestla.families.base import Observations
from nestla.model.prior import refusal_alone
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints, Mask, covariance_root
from nestla.numerics.calculus.quadrature import normalised
from nestla.numerics.linalg.arrow import ArrowPattern, pairs_within_rows
from nestla.numerics.linalg.elimination import bucket
from nestla.numerics.runtime.memory import require_memory
from nestla.results.checking.cavity import WIDEST_SD, Site, divided_out
from nestla.results.checking.criteria import quadrature_rules, site_integrals
from nestla.results.checking.optimism import balanced_mode, optimism

# A group with more sparse coefficients than this solves for their covariance. Others read it from a selected inverse.
_MOST_SELECTED = 64
# Each row's quadrature is centred by at most this many damped Newton steps. Far tails of a count need the most.
_MOST_STEPS = 40


class LeftOut(NamedTuple):
    """What the other groups predict."""

    log_density: Floats  # of each row, (n,)
    log_joint: Floats  # of all rows of each group, (groups,)
    is_informed: Mask  # whether they can predict each row, (n,)


def left_out_groups(fit: Fit, problem: Problem, groups: Ints) -> LeftOut:
    """Leave out each group in turn. `groups` (n,) numbers them from zero, and `problem` holds the fit's own rows."""
    if fit.joint:
        raise refusal_alone(fit.structure.description.submodel or "")
    fit.family.require_independent_rows("Leaving out one group at a time")

    def of_component(component: Fit) -> LeftOut:
        is_regular = problem.response.predictors == 1 and not fit.record.separation
        mode, sites = with_sites(problem, component.mode) if is_regular else (balanced_mode(problem, component), None)
        return _at_one_theta(problem, mode, sites, groups)

    log_density, log_joint, is_informed = map(np.array, zip(*fit.map_mixture(of_component), strict=True))
    log_weights = np.log(fit.weights)[:, None] - log_joint
    log_total = normalised(log_weights)[1]
    mixed = normalised((log_weights - log_total)[:, groups] + log_density)[1]

    def scores(mode: Mode) -> Floats:
        found = _at_one_theta(problem, mode, None, groups)
        return np.where(found.is_informed, [found.log_density, found.log_joint[groups]], np.nan)

    return LeftOut(mixed - optimism(fit, problem, scores), -log_total, fit.weights @ is_informed > 0.5)


def _at_one_theta(problem: Problem, mode: Mode, sites: list[Sites] | None, groups: Ints) -> LeftOut:
    x, size, pairs = (
        mode.x if sites else mode.point.quadratic.x,
        problem.design.predictors,
        problem.design.predictor_pairs,
    )
    raw = problem.design.columns.to_raw(x)
    eta = np.hstack(problem.each(lambda chunk: problem.predictors(chunk, raw)))
    rows = Observations(*np.hstack(problem.each(lambda chunk: np.array(np.broadcast_arrays(*chunk.observations)))))
    local = problem.response.log_density(rows, eta, mode.theta, 2) * rows.frequency
    scores, weights = np.empty(eta.shape), np.empty((size, *eta.shape))
    for k, m in pairs:
        scores[k], weights[k, m], weights[m, k] = local[k], -local[k, m], -local[k, m]
    if sites:
        joined = Sites(*(np.concatenate(each) for each in zip(*sites, strict=True)))
        scores[0], weights[0, 0] = joined.moved_to(eta[0]).slope * rows.copies, joined.weight * rows.copies
    log_joint, covariance = np.bincount(groups, local.value).astype(float), np.empty(weights.shape)
    for group, (own, root) in enumerate(_posterior_roots(problem, mode, groups)):
        a, b = np.einsum("kn,knd->d", scores[:, own], root), np.einsum("kmn,mnd->knd", weights[..., own], root)
        wider, shift, log_scale, _ = divided_out(a[None], np.tensordot(root, b, ((0, 1), (0, 1)))[None])
        root = root @ wider[0]
        eta[:, own] -= root @ shift[0]
        covariance[..., own] = np.einsum("knd,mnd->kmn", root, root)
        log_joint[group] += log_scale[0]
    forms = [covariance[k, m] * (1 + (m > k)) for k, m in pairs]
    is_informed = covariance[0, 0] < (WIDEST_SD * problem.structure.main_unit) ** 2
    return LeftOut(_log_predictive(problem, mode.theta, rows, eta, forms), log_joint, is_informed)


def _posterior_roots(problem: Problem, mode: Mode, groups: Ints) -> Iterator[tuple[Ints, Floats]]:
    """Yield each group's rows, and a root (K, rows, d) of the posterior covariance of their predictors."""
    size, edge, count = mode.x.size, problem.pattern.sparse_size, problem.design.predictors
    border = problem.design.columns.at(mode.x).to_raw(np.eye(size, size - edge, -edge))
    to_raw = sparse.hstack([sparse.eye_array(len(border), edge), sparse.csr_array(border)], "csr")
    starts, order = bucket(groups, groups.max() + 1)
    by_row = (order[:, None] + groups.size * np.arange(count)).ravel()
    design = sparse.vstack([problem.raw_design(k) for k in range(count)], "csr")[by_row] @ to_raw
    members = sparse.csr_array((np.ones(by_row.size), np.arange(by_row.size), count * starts))
    touched = (members @ abs(design[:, :edge])).tocsr()
    lengths = np.diff(touched.indptr)
    _, first, second = pairs_within_rows(touched.indptr, np.where(lengths > _MOST_SELECTED, 0, lengths))
    pattern = ArrowPattern.holding(edge, size - edge, *touched.indices[[first, second]].astype(np.int64))
    selected, keys = mode.factor.inverse(pattern), pattern.cols * edge + pattern.rows
    entries, panel = pattern.split(selected)
    for group, length in enumerate(lengths):
        own, block = order[starts[group] : starts[group + 1]], design[count * starts[group] : count * starts[group + 1]]
        places = np.unique(block.indices).astype(np.int64)
        require_memory(24 * places.size * (block.shape[0] + size), f"Leaving out a group of {own.size:,} rows")
        if length > _MOST_SELECTED:
            among = mode.factor.solve(1.0 * (np.arange(size)[:, None] == places))[places]
        else:
            inner, among = places[places < edge], np.empty((places.size, places.size))
            among[:, inner.size :] = panel[np.ix_(places, places[inner.size :] - edge)]
            among[inner.size :] = among[:, inner.size :].T.copy()
            low, high = np.minimum.outer(inner, inner), np.maximum.outer(inner, inner)
            among[: inner.size, : inner.size] = entries[np.searchsorted(keys, low * edge + high)]
        dense = block[:, places].toarray()
        root = covariance_root(dense @ among @ dense.T) if len(dense) < places.size else dense @ covariance_root(among)
        yield own, root.reshape(own.size, count, -1).swapaxes(0, 1)


def _log_predictive(problem: Problem, theta: Floats, rows: Observations, mean: Floats, forms: list[Floats]) -> Floats:
    """Return each row's log density (n,) when its predictors are normal, by adaptive Gauss-Hermite quadrature."""
    response, pairs, share = problem.response, problem.design.predictor_pairs, rows.frequency / rows.copies
    size, count = mean.shape

    def site_at(eta: Floats) -> tuple[Floats, Site]:
        local = response.log_density(rows, eta, theta, 2) * share
        return local.value, Site.of(eta, forms, [local[k] for k in range(size)], [-local[pair] for pair in pairs])

    (value, site), xi, length = site_at(mean), np.zeros((count, size)), np.ones((count, 1))
    for _ in range(_MOST_STEPS):
        curvatures, axes = np.linalg.eigh(np.nan_to_num(site.b))
        spread = axes / np.sqrt(1 + curvatures.clip(0))[:, None]
        gradient = np.vecmat(np.nan_to_num(site.a) - xi, spread)
        if (length * np.abs(gradient)).max() < 1e-3:
            break
        trial = xi + length * np.matvec(spread, gradient)
        there, ahead = site_at(mean + np.matvec(site.root, trial).T)
        is_better = there - 0.5 * np.vecdot(trial, trial) >= value - 0.5 * np.vecdot(xi, xi)
        xi[is_better], value[is_better] = trial[is_better], there[is_better]
        site.a[is_better], site.b[is_better] = ahead.a[is_better], ahead.b[is_better]
        length = np.where(is_better[:, None], np.minimum(2 * length, 1), length / 4)
    # In the coordinates of the nodes, the normal density over the nodes' own is the reciprocal of this site.
    site = Site(
        mean + np.matvec(site.root, xi).T, site.root @ spread, np.vecmat(xi, spread), np.eye(size) - spread.mT @ spread
    )
    log_scale = np.linalg.slogdet(spread)[1] - 0.5 * np.vecdot(xi, xi)
    return np.asarray(
        log_scale + site_integrals(response, theta, rows, site, np.arange(count), quadrature_rules(size)[0])[4]
    )
