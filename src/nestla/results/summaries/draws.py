"""This module summarises posterior draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nestla.numerics.arrays import Floats
from nestla.results.summaries.summary import Section, Summary

_COLUMNS = ("name", "estimate", "std_error", "ci_lower", "ci_upper")
_HEADINGS = {
    "nuts": "Posterior: {:,} draws by NUTS",
    "laplace": "Posterior: {:,} draws by the Laplace approximation",
    "prior": "Prior: {:,} independent draws",
}
_MOST_SHOWN = 60  # more printed coefficients would push the diagnostics off the screen


def summarise_draws(
    run: dict[str, Any], rows: Sequence[Sequence[Any]], hyperparameters: Mapping[str, Floats], tails: Floats
) -> Summary:
    """Return the summary of some draws. `run` describes the sampler's work, and each row has the `_COLUMNS`."""
    records = [{"index": index, **dict(zip(_COLUMNS, row, strict=True))} for index, row in enumerate(rows)]
    checks = (
        f"R-hat: {run['rhat']:.4f}   Smallest ESS: {run['ess']:,.0f}   Divergent: {run['n_divergent']:,}"
        if run["pareto_k"] is None
        else f"Pareto k: {run['pareto_k']:.2f}"
    )
    limits = [f"{100 * tail:g}%" for tail in tails]
    drawn = [[name, *np.quantile(draws, [0.5, *tails]).tolist()] for name, draws in hyperparameters.items()]
    sections = [
        Section("Coefficients", ["", "Mean", "Std. dev.", *limits], rows[:_MOST_SHOWN]),
        Section("Hyperparameters", ["", "Median", *limits], drawn),
    ]
    notes = [] if run["converged"] else ["The chains may not have converged."]
    if len(rows) > _MOST_SHOWN:
        notes.append(f"{len(rows) - _MOST_SHOWN:,} more coefficients are in coefficients_frame().")
    heading = [_HEADINGS[run["method"]].format(run["n_draws"]), checks]
    return Summary(run | {"coefficients": records}, heading, sections, notes)
