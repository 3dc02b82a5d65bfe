"""This module draws new responses jointly from the posterior predictive distribution."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from nestla.arguments import check_count, check_name
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, approximate_draws
from nestla.families.base import Observations
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, running
from nestla.results.correlated.draws import correlated_responses
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws, draws_for
from nestla.results.posterior.streams import simulation_seed
from nestla.results.prediction.predictors import read_with_trials, unobserved


def simulate(
    fit: Fit,
    data: Any,
    draws: int,
    by: str | None,
    seed: int | None,
    given: Callable[[Table], JointDraws] | None = None,
) -> Floats:
    """Return new responses (draws, n), or their totals (draws, groups) within each level of the column `by`.

    The predictors are those that `given` draws for the rows, or else come from the Laplace approximation.
    """
    draws = check_count(draws, "draws", 1)
    stream = simulation_seed(seed, fit)
    if by is not None:
        check_name(by, "by, the name of a column,")

    def approximately(table: Table) -> JointDraws:
        coefficients, thetas = approximate_draws(fit, draws, stream)
        return draws_for(fit.family)(fit, table, coefficients, stream, thetas)

    others = [*filter(None, [by]), *names_in(*fit.family.dependence_inputs)]
    with running(fit.threads), blas_threads(1):
        return new_responses(fit, read_with_trials(fit, data, others), given or approximately, draws, by, stream)


def new_responses(
    fit: Fit, table: Table, predictors: Callable[[Table], JointDraws], draws: int, by: str | None, seed: int
) -> Floats:
    """Return what `simulate` does, for a table that has been read and a seed of its own."""
    groups, count = _groups(table, by)
    require_memory(draws * (count + 3 * fit.x.size), f"Holding {draws:,} draws of {count:,} responses or totals")
    rows, joint = unobserved(fit, table), predictors(table)
    responses = correlated_responses(fit, table, joint.theta, draws, seed) or joint.responses
    totals, waiting = np.zeros((draws, count)), np.bincount(groups, minlength=count)

    def draw(places: Ints, eta: Floats) -> tuple[Ints, Ints, Floats]:
        own = Observations(*(np.broadcast_to(column, len(table))[places, None] for column in rows))
        is_known = np.isfinite(own.trials * own.weight)[:, 0]
        own, eta = Observations(*(column[is_known] for column in own)), eta[:, is_known]  # type: ignore[index]
        stream = np.random.default_rng([seed, 2, int(places[0])])
        values = responses(stream, own, places[is_known], eta)
        present, group, sizes = np.unique(groups[places[is_known]], return_inverse=True, return_counts=True)
        return present, sizes, sparse.eye_array(present.size, format="csc")[:, group] @ values

    def add(sums: tuple[Ints, Ints, Floats]) -> None:
        present, sizes, values = sums
        totals[:, present] += values.T
        waiting[present] -= sizes

    joint.each_batch(max(1, BATCH_NUMBERS // draws), draw, add)
    totals[:, waiting > 0] = np.nan  # a total that lacks a row is unknown
    return totals


def _groups(table: Table, by: str | None) -> tuple[Ints, int]:
    """Return each row's group (n,) and the number of groups. Without `by`, each row is its own group."""
    if by is None:
        return np.arange(len(table)), len(table)
    column = table[by]
    table.require(~column.missing, column, "Totals need a group for every row")
    levels = column.distinct()
    return column.match(levels), len(levels)
