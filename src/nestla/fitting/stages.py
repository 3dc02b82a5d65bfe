"""From a description and its rows to a fit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import warn
from nestla.fitting.detached import detached
from nestla.fitting.dispersions import in_stages
from nestla.fitting.fit import Fit
from nestla.fitting.growth import grown
from nestla.fitting.identifiability import unidentified
from nestla.fitting.integrating import bounds_that_shape, integrated
from nestla.fitting.small_groups import too_small
from nestla.laplace.leeway import find_leeway
from nestla.model.description import Description


def fit_model(
    description: Description, observed: Source, with_targets: Source, threads: int | None, strategy: str | None = None
) -> Fit:
    """With a `strategy` for the latent marginals, the hyperparameters are integrated out."""
    description = replace(description, is_integrated=strategy is not None).learned_from(observed)
    fit, problem, information, settings, separation = in_stages(description, observed, with_targets)
    cautions = (*dict.fromkeys(settings.cautions), *([separation.message] if separation else []))
    fit.record = fit.record._replace(separation=separation)
    if strategy:
        fit = integrated(fit, problem, strategy)
        cautions += (*bounds_that_shape(fit),)
    else:
        fit.record = fit.record._replace(leeway=find_leeway(problem, fit.mode, fit.record.at_boundary))
        cautions += (*unidentified(fit.structure, fit.theta, fit.edf, information, fit.record.at_boundary),)
        cautions += (*bounds_reached(fit), *too_small(fit, problem))
    for message in cautions:
        warn(message)
    fit.record = fit.record._replace(cautions=cautions)
    if problem.is_streamed:
        fit = _without_rows(fit)
    fit.threads = threads
    return fit


def _without_rows(fit: Fit) -> Fit:
    """What a saved file would hold, since the rows are about to be released."""
    if fit.structure.response.is_least_squares:  # its likelihood holds the sum of squares, so that needs no pass
        half_squares = -fit.mode.point.expansion.value - 0.5 * fit.problem.totals.frequency * fit.theta[0]
        fit.deviance = max(float(2 * np.exp(fit.theta[0]) * half_squares), 0.0)
    return detached(fit, fit.threads)


def pilot_fit(description: Description, observed: Table) -> Fit:
    """A fit that only shapes a fuller model, and so warns of nothing."""
    return grown(description.learned_from(observed), observed, observed, {}, is_whole=False).fit


def bounds_reached(fit: Fit) -> Iterator[str]:
    for j in np.flatnonzero(fit.record.at_boundary):
        parameter = fit.problem.parameters[j]
        if any(abs(fit.theta[j] - limit) < 1e-6 for limit in parameter.given_limits):
            yield (
                f"'{parameter.name}' stopped at its bound, {parameter.scale.natural(fit.theta[j]):.6g}. "
                "The data would take it further; widen the bound unless it is meant."
            )
