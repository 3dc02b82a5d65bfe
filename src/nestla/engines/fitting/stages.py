"""From a description and its rows to a fit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.detached import detached
from nestla.engines.fitting.diagnostics import too_small, unidentified
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import WORTH_KEEPING, Attempt, attempt, grown
from nestla.engines.fitting.integrating import bounds_that_shape, integrated
from nestla.engines.fitting.separation import find_separation
from nestla.engines.laplace.correction import find_correction
from nestla.errors import plural, warn
from nestla.model.description import Description
from nestla.numerics.runtime.trace import record, tolerating, tracing


def fit_model(
    description: Description, observed: Source, with_targets: Source, threads: int | None, strategy: str | None = None
) -> Fit:
    """With a `strategy` for the latent marginals, the hyperparameters are integrated out."""
    with tracing() as events:
        fit = _fit_model(description, observed, with_targets, strategy)
    fit.threads, fit.trace = threads, tuple(events)
    return fit


def _fit_model(description: Description, observed: Source, with_targets: Source, strategy: str | None) -> Fit:
    description = replace(description, is_integrated=strategy is not None).learned_from(observed)
    fit, problem, information, settings, separation = in_stages(description, observed, with_targets)
    cautions = (*dict.fromkeys(settings.cautions), *([separation.message] if separation else []))
    fit.record = fit.record._replace(separation=separation)
    if strategy:
        fit = integrated(fit, problem, strategy)
        record("fit", f"integrated over {plural(fit.weights.size, 'point')}", fit.log_marginal_likelihood)
        cautions += (*bounds_that_shape(fit),)
    else:
        fit.record = fit.record._replace(correction=find_correction(problem, fit.mode, fit.record.at_boundary))
        cautions += (*unidentified(fit.structure, fit.theta, fit.edf, information, fit.record.at_boundary),)
        cautions += (*bounds_reached(fit), *too_small(fit, problem))
    for message in cautions:
        warn(message)
    fit.record = fit.record._replace(cautions=cautions)
    return _without_rows(fit) if problem.is_streamed else fit


def _without_rows(fit: Fit) -> Fit:
    """What a saved file would hold, since the rows are about to be released."""
    if fit.structure.response.is_least_squares:  # its likelihood holds the sum of squares, so that needs no pass
        half_squares = -fit.mode.point.quadratic.value - 0.5 * fit.problem.totals.frequency * fit.theta[0]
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


def in_stages(description: Description, observed: Source, with_targets: Source) -> Attempt:
    """Constant dispersions go first, or the mean could come to pass through every row with a dispersion of nothing."""
    constant, promoted = description.with_constant_auxiliaries(), description.better_as_coefficients()
    is_constant = len(constant.predictors) == len(description.predictors)
    simpler = grown(constant, observed, with_targets, {}, is_whole=is_constant)
    parameters = {parameter.name: j for j, parameter in enumerate(simpler.problem.parameters)}
    starts = dict(zip(parameters, simpler.fit.theta, strict=True))
    description = description.with_terms(
        {term.name: term for term in simpler.fit.structure.description.predictors[0].terms}
    )
    promoted = [name for name in promoted if not simpler.fit.record.at_boundary[parameters[name]]]

    def whole(variant: Description, **moved: float) -> Attempt:
        return grown(variant, observed, with_targets, starts | moved, is_whole=True)

    # The user did not ask for these intercepts, so any trouble with them leaves their dispersions hyperparameters.
    vanished = []
    with tolerating("Estimating auxiliary parameters as coefficients"):
        if promoted:
            fuller = whole(description.with_intercepts_for(promoted))
            vanished = [
                name for name in promoted if fuller.separation and f"{name}:Intercept" in fuller.separation.names
            ]
            if not vanished and (fuller.fit.record.is_exact_optimum or not is_constant):
                return fuller
    plain = simpler if is_constant else _off_the_limit(whole(description), observed, starts)
    with tolerating("The fit with auxiliary parameters at their limit"):
        if vanished:
            lowest = {name: simpler.problem.parameters[parameters[name]].limits[0] for name in vanished}
            without = whole(replace(description, vanished=frozenset(vanished)), **lowest)
            if plain.fit.mode.log_marginal_likelihood < without.fit.mode.log_marginal_likelihood + WORTH_KEEPING:
                return without
    return plain


def _off_the_limit(found: Attempt, observed: Source, starts: Mapping[str, float]) -> Attempt:
    """As a dispersion's predictor runs to its limit the posterior flattens, which the Laplace evidence rewards.

    So the other dispersions can be drawn to values that send it there, though the data speak against them.
    """
    problem = found.problem
    if found.separation and any(parameter.is_free for parameter in problem.response.parameters):
        with tolerating("The restart away from the limit"):
            restart = attempt(problem, observed, starts, found.settings, avoid_singularities=True)
            if not find_separation(problem, restart.fit.mode, observed):
                return restart
    return found
