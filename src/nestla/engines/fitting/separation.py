"""This module detects separation, in which only the vague prior keeps some coefficients finite."""

from typing import NamedTuple

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.errors import listing, plural
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.trace import tolerating
from nestla.terms.base import VAGUE_SD

# With the vague prior gone, one Newton step moves a separated row's predictor by 0.05 to 1, and
# any other by about a millionth.
_RUNAWAY = 0.01
# A huge predictor must also move by this share of itself, since that millionth is relative.
_RELATIVE_RUNAWAY = 1e-5
# A smooth whose coefficients and their sds are both this many units of the predictor has run away.
_WILD = 10.0
# The variance of a prior that moves an estimate is multiplied by this. More would free the slopes of even more skewed
# covariates, but rounding then hides whether they are finite.
_WIDENING = 1e12
# Rows whose leverage is on average this near 1 have no residuals. A higher limit would withhold small but real noise.
_LEAST_RESIDUAL_SHARE = 1e-4


class Separation(NamedTuple):
    names: list[str]  # the coefficients with no valid Wald interval
    message: str


def _drift(problem: Problem, mode: Mode) -> Floats:
    """Return the Newton step (p,) that removing the vague prior would give, in units of the predictors."""
    prior_gradient, flat = np.zeros(mode.x.size), problem.prior.layout.flat
    prior_gradient[flat] = problem.prior.vague * mode.x[flat]
    return (mode.factor.solve(prior_gradient) + mode.step) / problem.structure.units


def without_shrinkage(problem: Problem, mode: Mode, observed: Source) -> Problem | None:
    """Return the problem with a much vaguer prior if what looks like separation is a finite but huge coefficient.

    A few far values of a covariate set its standard deviation, while the other rows determine its slope. Unlike a
    separated coefficient, that slope settles once the prior lets it.
    """
    inflation, flat = np.ones(mode.x.size), problem.prior.layout.flat
    inflation[flat[np.abs(_drift(problem, mode)[flat]) > 0.1 * _RUNAWAY]] = _WIDENING
    vaguer = problem.with_vaguer_prior(inflation)
    with tolerating("The search for the mode under a vaguer prior"):
        settled = Newton(vaguer, pass_likelihood_of(vaguer), mode.theta).converge(mode.x)
        if not find_separation(vaguer, settled, observed):
            return vaguer
    return None


def without_noise(problem: Problem, where: str = "") -> Separation:
    """Return the coefficients of a `noise_formula` that has nothing to describe, with a warning."""
    names = _noise_names(problem)
    return Separation(
        names,
        f"The terms account for all of the variation{where}, which leaves no noise for the noise_formula to describe. "
        f"So there is no estimate of {listing(names)}, and no valid interval or p-value. Remove the noise_formula, or "
        "a term.",
    )


def _of_noise(problem: Problem) -> set[int]:
    return {*problem.response.dispersions, *problem.response.noise_predictors}


def _noise_names(problem: Problem) -> list[str]:
    blocks = [placed.block for placed in problem.structure.blocks if placed.predictor in _of_noise(problem)]
    return [name for block in blocks for name in (block.coefficient_names() if block.role == "fixed" else [block.name])]


def find_interpolation(problem: Problem, mode: Mode) -> Separation | None:
    """Return a warning if the mean passes through all the rows that inform some fixed effect of a `noise_formula`.

    Their noise is then estimated as zero, and the curvature there is only that of the floor under it.
    """
    structure, of_noise = problem.structure, _of_noise(problem)
    own = {j: p for j, p in enumerate(structure.blocks) if p.block.role == "fixed" and p.predictor in of_noise}
    if not own or problem.dependence:
        return None
    design = problem.design.at(mode.x)
    raw, spread = structure.columns.to_raw(mode.x), design.spread(mode.covariance)
    within = np.array([[float(k == m)] for k, m in design.predictor_pairs])

    def sums(chunk: Chunk) -> list[Floats]:
        rows = chunk.observations
        density = problem.response.log_density(rows, problem.predictors(chunk, raw), mode.theta, 2)
        forms = zip(design.predictor_pairs, design.quadratic_forms(chunk.rows, spread), strict=True)
        leverage = -sum(density[pair] * form for pair, form in forms if of_noise.isdisjoint(pair))
        shares = np.clip(1 - leverage * np.minimum(rows.frequency, 1), 0, 1) - _LEAST_RESIDUAL_SHARE
        return [design.cross_products(chunk.rows, within * shares * rows.frequency, list(own))]

    chosen = np.setdiff1d(np.flatnonzero(structure.mask_of(own.values())), problem.aliasing.coefficients)
    rows, cols, values = problem.pattern.entries_among(design.assemble(*problem.sum(sums)), chosen)
    excess = np.zeros((chosen.size, chosen.size))
    excess[rows, cols] = excess[cols, rows] = values
    return without_noise(problem, " in some rows") if np.linalg.eigvalsh(excess).min(initial=0) < 0 else None


def find_separation(problem: Problem, mode: Mode, observed: Source) -> Separation | None:
    """Return the coefficients that would go on growing without the vague prior, with a warning, or None."""
    structure, design, units = problem.structure, problem.design, problem.prior.units
    if problem.response.is_quadratic:
        return None
    drift, every = _drift(problem, mode), np.arange(mode.x.size)
    sd = np.sqrt(mode.covariance[problem.pattern.locate(every, every)]) / units
    # A penalised smooth runs away by inflating its own variance, to both its size and its uncertainty.
    is_wild = (sd > _WILD) & (np.abs(mode.x) / units > _WILD)
    smooths = [p.block.name for p in structure.in_role("smooth") if is_wild[p.coefficients].any()]
    if np.abs(drift).max() < 0.1 * _RUNAWAY and not smooths:
        return None
    raw, x, theta = structure.columns.at(mode.x).to_raw(drift), mode.x, mode.theta

    def runs_away(chunk: Chunk) -> Mask:
        eta = problem.predictors(chunk, structure.columns.to_raw(x))
        return np.abs(design.multiply(chunk.rows, raw)) > np.maximum(_RUNAWAY, _RELATIVE_RUNAWAY * np.abs(eta))

    def is_lost(part: Table) -> Mask:
        held = problem.on(part)
        lost = np.hstack(held.each(runs_away))
        if smooths:
            lost[0] |= np.abs(pass_likelihood_of(held).scores(x, theta)[0]) < 1e-10
        return lost

    lost = observed.gather(lambda part: is_lost(part).sum(axis=1), np.add)
    if not lost.any():
        return None

    moving = (np.abs(drift) > 0.1 * _RUNAWAY) & (sd > 5) | (sd > VAGUE_SD / 30)
    fixed = structure.in_role("fixed")
    names = smooths + [
        placed.block.coefficient_names()[i]
        for placed in structure.shown_fixed
        for i in np.flatnonzero(abs(placed.block.report) @ moving[placed.coefficients])
    ]
    names += [f"some levels of {p.block.name}" for p in fixed if p.block.is_absorbed and moving[p.coefficients].any()]
    if lost[0] and smooths:  # The scale has shrunk around the rows that the smooth passes through.
        names += [name for name in _noise_names(problem) if name not in names]
    culprits = listing(names) or "its unpenalised part"
    verdict = f"So there is no finite estimate of {culprits}, and no valid interval or p-value."
    if not lost[0]:
        worst = int(lost.argmax())
        auxiliary, rows = problem.response.predicted[worst - 1], plural(int(lost[worst]), "row")
        return Separation(names, f"'{auxiliary.name}' is at its limit in {rows}: {auxiliary.at_zero}. {verdict}")
    factors = [factor for placed in fixed for factor in placed.block.closed_factors]

    def keys(part: Table) -> list[Ints]:
        own = is_lost(part)[0].astype(np.int64)
        return [own, *(2 * factor.codes(part) + own for factor in factors)]

    examples = observed.representatives(keys)
    levels = [phrase for placed in fixed for phrase in placed.block.unsupported_levels(examples, is_lost(examples)[0])]
    among = f", among them all those of {' and of '.join(levels)}" if levels else ""
    return Separation(
        names,
        f"The data show separation: the model predicts {plural(int(lost[0]), 'row')} perfectly{among}. {verdict} "
        "Give coefficients a GaussianPrior, fix a smooth's lambda, merge levels, or use a random effect.",
    )
