"""This module evaluates draws at the observed rows, for cross-validation and predictive checks in ArviZ."""

from functools import partial
from typing import Any

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.errors import warn
from nestla.model.problem import Problem
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, parallel_map, running
from nestla.results.posterior.joint import BATCH_NUMBERS, draws_for
from nestla.results.posterior.simulation import new_responses


def groups_of_rows(fit: Fit, table: Table, kind: str, x: Floats, thetas: Floats | None, seed: int) -> dict[str, Any]:
    """Return ArviZ's groups for the n rows of a table, each (n,) or (draws, n). `kind` is "prior" or "posterior".

    `x` is (p, draws), and `thetas` is (draws, m) unless θ is fixed.
    """
    count, joint = x.shape[1], partial(draws_for(fit.family), fit, coefficients=x, seed=seed, thetas=thetas)
    require_memory(4 * count * len(table), f"Holding {count:,} draws of {len(table):,} rows")
    with running(fit.threads), blas_threads(1):
        groups: dict[str, Any] = {
            "observed_data": observe(fit.structure.description, table).y,
            f"{kind}_predictive": new_responses(fit, table, joint, count, None, seed),
        }
        # ArviZ draws a histogram of integers, and a smooth density of anything else.
        if fit.family.support.is_discrete and all((np.abs(values) < 2**63).all() for values in groups.values()):
            groups = {name: values.astype(np.int64) for name, values in groups.items()}
        if kind == "prior":
            return groups
        if (pointwise := _log_likelihoods(fit, table, x, thetas)) is None:
            warn("This model's rows have no densities of their own, so there is no log_likelihood for az.loo.")
            return groups
    return groups | {"log_likelihood": pointwise}


def _log_likelihoods(fit: Fit, table: Table, x: Floats, thetas: Floats | None) -> Floats | None:
    """Return each row's log density given the other rows, (draws, n), or None if the likelihood has no such terms."""
    likelihood, count = pass_likelihood_of(Problem(fit.structure, table, fit.problem.aliasing)), x.shape[1]
    thetas, x = np.tile(fit.theta, (count, 1)) if thetas is None else thetas, x - fit.structure.center[:, None]
    step = max(1, BATCH_NUMBERS // len(table))
    batches = [slice(start, start + step) for start in range(0, count, step)]
    parts: list[Any] = parallel_map(lambda own: likelihood.pointwise(x[:, own], thetas[own].T), batches)
    return None if parts[0] is None else np.concatenate(parts)
