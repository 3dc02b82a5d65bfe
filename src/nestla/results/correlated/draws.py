"""This module draws new responses whose residuals are correlated within subjects."""

from collections.abc import Callable

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.likelihoods.correlated import predicted_sigma
from nestla.families.base import Observations
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.memory import require_memory
from nestla.results.correlated.rows import correlation_of

Responses = Callable[[np.random.Generator, Observations, Ints, Floats], Value]


def correlated_responses(fit: Fit, table: Table, theta: Floats, draws: int, seed: int) -> Responses | None:
    """Return a stand-in for `JointDraws.responses`, or None if the rows are independent. θ is (m,) or (m, draws).

    The residuals of all rows are drawn at once, since a subject may lie in several batches.
    """
    if not (correlation := correlation_of(fit)):
        return None
    require_memory(2 * draws * len(table), f"Holding {draws:,} draws of {len(table):,} correlated residuals")
    response, is_placed = fit.structure.response, ~table.missing(names_in(*correlation.panel.inputs))
    errors = np.full((len(table), draws), np.nan)
    if is_placed.any():
        rows, own = correlation.rows_of(table.take(is_placed)), theta[: len(response.parameters)]
        normal = np.random.default_rng([seed, 5]).standard_normal((rows.size, draws))
        distinct, which = np.unique(np.broadcast_to(own.T, (draws, len(own))), axis=0, return_inverse=True)
        for index, each in enumerate(distinct):
            normal[:, which == index] = rows.at(each).multiply_root(normal[:, which == index])
        errors[is_placed] = normal

    def responses(rng: np.random.Generator, rows: Observations, places: Ints, eta: Floats) -> Value:
        return fit.family.response_mean(eta[0]) + errors[places] * predicted_sigma(response, eta) / np.sqrt(rows.weight)

    return responses
