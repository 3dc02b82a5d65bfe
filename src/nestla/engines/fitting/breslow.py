"""The baseline hazard of a Cox model, as a step function (Breslow 1972), with its linearisation in the coefficients."""

from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.newton import Mode, Subset, gaussian_mode
from nestla.engines.likelihoods.partial import PartialLikelihood
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints


class StepBaseline(NamedTuple):
    """The jumps of the cumulative hazard at η = 0, one for each of t distinct event times within the s strata.

    They are in order of stratum and time. The log of a jump is linear in the w coefficients at its stratum's `places`.
    """

    strata: Ints  # (t,)
    times: Floats  # (t,)
    clocks: Floats  # (t,): the log time at which any effect that changes with time is taken
    log_jumps: Floats  # (t,), at the coefficients `x`
    variances: Floats  # (t,): of the log of each jump, given the coefficients
    periods: Ints  # (t,): the level that moves each jump, and so repeats part of its variance; empty if there are none
    gradients: Floats  # (t, w)
    places: Ints  # (s, w)
    x: Floats  # (p,)


def step_baseline(problem: Problem, mode: Mode) -> StepBaseline:
    """Return the baseline at a mode, with the correction for ties that matches Efron's likelihood."""
    likelihood, structure, columns = PartialLikelihood(problem), problem.structure, problem.structure.columns
    (episodes, periods), edge = (likelihood.prepared.episodes, likelihood.prepared.periods), columns.sparse_size
    x, sets, strata = mode.x + structure.center, episodes.sets, likelihood.prepared.strata
    raw = columns.to_raw(mode.x)
    eta = episodes.predictor(raw) + raw[edge:] @ episodes.center
    risks = episodes.at(eta + 0.5 * _frailty_variances(problem, mode)[episodes.rows] if periods else eta)
    gradients = likelihood.baseline_gradients(likelihood.centred(risks.means(episodes.border)))
    gradients -= episodes.center
    steps, heads = sets.events * risks.inverses, np.flatnonzero(np.diff(sets.heads, prepend=-1))
    shares = steps / np.add.reduceat(steps, heads).repeat(np.diff(heads, append=steps.size))
    log_jumps = (np.log(sets.events / shares) - risks.log_totals)[heads]
    variances = np.add.reduceat(np.square(shares) / sets.events, heads)
    if heads.size < steps.size:
        gradients = np.add.reduceat(gradients * shares[:, None], heads)
    gradients = gradients @ columns.at(mode.x).to_raw(np.eye(x.size, x.size - edge, -edge))[edge:]
    [placed] = structure.in_role("nuisance")
    count = len(placed.block.closed_factors[0].levels) if placed.block.closed_factors else 1
    places = np.broadcast_to(np.arange(edge, x.size), (count, x.size - edge))
    levels = periods.of_steps[heads] if periods else heads[:0]
    if periods and placed.coefficients.start < edge:
        places = np.column_stack([places, periods.columns])
        gradients = np.column_stack([gradients, 1 / periods.roots[levels]])
    found: list[Any] = [
        strata[heads],
        episodes.times[heads],
        episodes.clocks[heads],
        log_jumps,
        variances,
        levels,
        gradients,
    ]
    if (np.diff(found[0]) < 0).any():  # The rows' own order of the strata is not that of the fitted levels.
        order = np.argsort(found[0], kind="stable")
        found = [each[order] if len(each) else each for each in found]
    return StepBaseline(*found, np.array(places), x)  # type: ignore[call-arg]


def _frailty_variances(problem: Problem, mode: Mode) -> Floats:
    """Return the posterior variance of each row's random effects (n,), given all the other coefficients.

    A row's expected risk is higher than that at its estimated frailty. Without this the baseline would be too high.
    """
    random = Subset(problem, problem.structure.mask_of(problem.structure.in_role("random")))
    quadratic, design = mode.point.quadratic, problem.design.at(mode.x)
    factor = gaussian_mode(problem, quadratic, mode.theta, random).factor
    spread = design.spread(factor.inverse(problem.pattern))
    return np.concatenate(problem.each(lambda chunk: design.quadratic_forms(chunk.rows, spread)[0]))
