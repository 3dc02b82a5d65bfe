"""This module estimates the multiplier of each copied term."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.results.estimates import Estimates, Linearised
from nestla.results.summaries.summary import Section

_COLUMNS = ("name", "estimate", "std_error", "ci_lower", "ci_upper", "p_value", "status")


def copy_records(fit: Fit) -> Iterator[dict[str, Any]]:
    """Yield a record for each copy: its multiplier with Wald's 95% limits, or after integration the posterior's."""
    for block, _, _, parameters in (placed for placed in fit.structure.blocks if placed.block.is_copy):
        j, multiplier, value = parameters.start, block.parameters[0], fit.hyperparameters[block.name]
        numbers = np.full(4, np.nan)
        if marginal := fit.hyperparameter_marginals().get(block.name):
            numbers[:3] = np.ravel([marginal.std, marginal.quantile(0.025), marginal.quantile(0.975)])
        elif variance := fit.uncertainty.with_theta[fit.x.size + j, j] * multiplier.scale.natural(1.0) ** 2:
            found = Estimates.of(np.ones(1), [Linearised(np.array([value]), np.array([variance]))])
            numbers[:] = np.ravel([found.std_error, *found.limits(0.95), found.p_value])
        yield dict(
            zip(_COLUMNS, (block.name, value, *numbers.tolist(), "" if multiplier.is_free else "fixed"), strict=True)
        )


def copy_section(records: list[dict[str, Any]]) -> Section:
    headings = ["", "Multiplier", "Std. error", "2.5%", "97.5%", "p-value", ""]
    return Section("Copies", headings, [[record[column] for column in _COLUMNS] for record in records])
