"""What the summary of an integrated fit says in place of estimates and tests."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtri

from nestla.fitting.integrated import IntegratedFit
from nestla.inla.hypermarginal import SCORES
from nestla.summaries.summary import Section

Fields = dict[str, Any]

_LEVELS = (0.5, 0.025, 0.975)


def with_posterior_limits(fit: IntegratedFit, fixed: list[Fields]) -> list[Fields]:
    """Quantiles take the place of Wald limits."""
    blocks = [placed.block for placed in fit.structure.in_role("fixed")]
    marginals = [fit.marginals(block.name, is_quick=True) for block in blocks]
    limits = [
        pair for m in marginals for pair in zip(m.quantile(0.025).tolist(), m.quantile(0.975).tolist(), strict=True)
    ]
    return [
        record if record["status"] else record | {"ci_lower": low, "ci_upper": high}
        for record, (low, high) in zip(fixed, limits, strict=True)
    ]


def posterior_sections(fit: IntegratedFit, fixed: list[Fields], smooths: list[Fields]) -> list[Section]:
    columns = ("name", "estimate", "std_error", "ci_lower", "ci_upper", "status")
    return [
        Section("Fixed effects", ["", "Mean", "Sd", "2.5%", "97.5%", ""], [[r[c] for c in columns] for r in fixed]),
        Section("Smooth terms", ["", "k", "edf"], [[r["name"], r["k"], r["edf"]] for r in smooths]),
        Section("Hyperparameters", ["", "Median", "2.5%", "97.5%", ""], list(_hyperparameter_rows(fit))),
    ]


def _hyperparameter_rows(fit: IntegratedFit) -> Iterator[list[Any]]:
    random = [p for placed in fit.structure.in_role("random") for p in placed.block.parameters]
    for parameter, thetas in zip(fit.problem.parameters, fit.mixture.quantiles.T, strict=True):
        theta = np.interp(ndtri(_LEVELS), SCORES, thetas)
        median, *limits = parameter.scale.natural(theta).tolist()
        yield [
            parameter.name,
            median,
            *(sorted(limits) if parameter.is_free else [None, None]),
            "" if parameter.is_free else "fixed",
        ]
        if parameter.is_precision and parameter.is_free and parameter in random:
            yield [f"{parameter.name}, as an sd", *np.exp(theta / 2).tolist(), ""]
