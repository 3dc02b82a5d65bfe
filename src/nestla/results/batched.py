"""The estimates of many responses, which are fitted in batches with the design of one fit."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.batch import Batches, BatchFit
from nestla.engines.laplace.batch_glm import GlmBatches
from nestla.families.base import Observations
from nestla.model.response import observe
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.estimates import ESTIMATE_COLUMNS, Estimates, Linearised

# A response whose spread is a smaller share of its size is fitted alone, since its rounding may decide the answer.
_LEAST_SPREAD = 1e-9


def gaussian_estimates(fit: Fit, batches: Batches, rows: Table, responses: Floats, level: float) -> tuple[Mask, Floats]:
    """Fit responses (k, n) in place of that of a fit to these `rows`.

    Return whether each was settled, and its fixed effects and then hyperparameters as (k, names, ESTIMATE_COLUMNS).
    A fit follows any change of its response's origin and unit, so each is given those of the fit's own.
    """
    structure = fit.structure
    observed, [offset] = observe(structure.description, rows), offsets(structure.description, rows)
    shares = np.broadcast_to(observed.frequency, len(rows)) / fit.problem.totals.frequency
    has_intercept = bool(structure.center.any())
    center = structure.center / ((observed.y - offset) @ shares if has_intercept else 1)

    def fitted(own: Ints, combinations: Floats) -> BatchFit:
        y = responses[own] - offset
        origin = np.vecdot(y, shares)[:, None] * has_intercept
        spread = np.sqrt(np.vecdot(np.square(y - origin), shares))[:, None]
        has_spread, scale = (spread > _LEAST_SPREAD * np.abs(origin))[:, 0], spread / structure.predictor_units[0]
        found = batches.fit(np.nan_to_num((y - origin) / scale, posinf=0, neginf=0), combinations)
        value, inflation = origin * (combinations @ center) + scale * found.value, np.square(scale)
        # θ and the variances go back to the responses' own units.
        moved = value, inflation * found.variance, inflation * found.variance_derivatives
        return BatchFit(found.is_settled & has_spread, _hyperparameters(fit, found.theta, inflation), *moved)

    return _in_batches(fit, fitted, len(responses), batches.size, level)


def glm_estimates(
    fit: Fit, batches: GlmBatches, rows: Table, responses: Sequence[Observations], level: float
) -> tuple[Mask, Floats]:
    """Return what `gaussian_estimates` does, for a model with no hyperparameters."""
    [offset] = offsets(fit.structure.description, rows)

    def fitted(own: Ints, combinations: Floats) -> BatchFit:
        return batches.fit([responses[index] for index in own], offset, combinations)

    return _in_batches(fit, fitted, len(responses), batches.size, level)


def _in_batches(
    fit: Fit, fitted: Callable[[Ints, Floats], BatchFit], total: int, size: Callable[[int], int], level: float
) -> tuple[Mask, Floats]:
    """Tabulate the fits of some responses. `fitted` takes their numbers and the combinations of x to report."""
    fixed = fit.structure.in_role("fixed")
    combinations = fit.report(fixed).toarray() if fixed else np.zeros((0, fit.x.size))
    is_aliased, count = np.hstack([np.zeros(0, bool), *map(fit.is_aliased, fixed)]), len(combinations)
    is_settled = np.zeros(total, dtype=bool)
    numbers = np.full((total, count + fit.theta.size, len(ESTIMATE_COLUMNS)), np.nan)

    def fill(own: Ints) -> None:
        with suppress(np.linalg.LinAlgError):
            found = fitted(own, combinations)
            effects = Linearised(found.value, found.variance, [0 * found.variance, *found.variance_derivatives])
            columns = Estimates.of(np.ones(1), [effects]).columns(level)
            numbers[own, :count] = np.stack(list(columns.values()), -1).reshape(own.size, count, len(columns))
            numbers[own, count:, 0], is_settled[own] = found.theta, found.is_settled

    # An even number of equal batches keeps two cores busy. The split never depends on the number of threads.
    parts = min(2 * math.ceil(total / (2 * size(count))), total)
    parallel_map(fill, np.array_split(np.arange(total), parts) if parts else [])
    numbers[:, :count][:, is_aliased] = np.nan
    return is_settled, numbers


def _hyperparameters(fit: Fit, thetas: Floats, inflation: Floats) -> Floats:
    """Return the values (k, m) that users read, once the variances in `thetas` are multiplied by `inflation` (k, 1)."""
    parameters = fit.problem.parameters
    thetas = np.where([bool(p.matrix) for p in parameters], thetas * inflation, thetas + np.log(inflation))
    of_terms = (own for block, _, _, places in fit.structure.blocks for own in block.estimates(thetas[:, places]))
    return np.transpose([parameters[0].scale.natural(thetas[:, 0]), *of_terms])
