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


def without_noise(problem: Problem) -> Separation:
    """Return the coefficients of a `noise_formula` that has nothing to describe, with a warning."""
    blocks = [placed.block for placed in problem.structure.blocks if placed.predictor in problem.response.dispersions]
    names = [
        name for block in blocks for name in (block.coefficient_names() if block.role == "fixed" else [block.name])
    ]
    return Separation(
        names,
        "The terms account for all of the variation, which leaves no noise for the noise_formula to describe. So there "
        f"is no estimate of {listing(names)}, and no valid interval or p-value. Remove the noise_formula, or a term.",
    )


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
