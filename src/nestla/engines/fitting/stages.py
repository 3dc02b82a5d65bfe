"""This module runs the stages that lead from a description and its rows to a fit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.breslow import step_baseline
from nestla.engines.fitting.detached import detached
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import WORTH_KEEPING, Attempt, Precedent, grown, working_values
from nestla.engines.fitting.identifiability import unidentified
from nestla.engines.fitting.integrating import bounds_that_shape, integrated
from nestla.engines.fitting.pilot import pilot_rows
from nestla.engines.fitting.sandwich import sandwich
from nestla.engines.fitting.separation import without_noise
from nestla.engines.fitting.standard_errors import adjusted, require_rows_at_hand
from nestla.engines.laplace.correction import theta_uncertainty
from nestla.engines.laplace.ml import by_maximum_likelihood, maximum, under_its_method
from nestla.engines.laplace.objective import random_coefficients
from nestla.engines.laplace.reml import marginalised
from nestla.errors import OptimizationError, plural, warn
from nestla.families.base import Family, PilotFit
from nestla.model.covariates import summarise_covariates
from nestla.model.description import Description
from nestla.model.joint.learning import tags_in
from nestla.model.prior import refusal_alone
from nestla.model.response import observe
from nestla.numerics.runtime.trace import record, tolerating, tracing

# So many responses show whether they were rounded. More would see finer rounding, and take longer to sort.
_SAMPLED_RESPONSES = 20_000
_AT_JOINT_MODE = (
    "engine='laplace' gives the joint mode of the fixed and random effects, which understates the size of the fixed "
    "ones. With no engine named, they maximise the marginal likelihood."
)
_NOT_MARGINAL = (
    "The likelihood with the random effects integrated out has no maximum that could be reached. So the fixed effects "
    "are at their joint mode with the random effects, which understates their size. Simplify the model."
)


def fit_model(
    description: Description,
    observed: Source,
    with_targets: Source,
    threads: int | None,
    strategy: str | None = None,
    at_joint_mode: bool = False,
    precedent: Precedent | None = None,
) -> Fit:
    """Fit a model to the `observed` rows, give its warnings, and keep its trace.

    `with_targets` also has the rows that are only to be predicted. With a `strategy` for the latent marginals, the
    hyperparameters are integrated out. With `at_joint_mode`, random effects are not integrated out for the fixed ones.
    """
    require_rows_at_hand(description, observed)
    if description.submodel is not None or tags_in({"": description}):
        raise refusal_alone(description.submodel or "")
    with tracing() as events:
        description = replace(description, is_integrated=strategy is not None).learned_from(observed)
        if description.sampling_scale is not None and description.family.is_partial and not strategy:
            # Only the sandwich over clusters follows a score through the risk sets, so each row becomes a cluster.
            estimator = replace(description.estimator, is_robust=not description.estimator.cluster)
            description = replace(description, estimator=estimator)
        best = in_stages(_calibrated(description, observed), observed, with_targets, precedent)
        cheapest = best.coarsest or best
        best.settings.warnings += unidentified(cheapest.problem, cheapest.fit.mode)
        fit = finished(best, observed, strategy, at_joint_mode)
    if at_joint_mode and not strategy and random_coefficients(best.problem).any():
        fit.record = fit.record._replace(estimator_notes=(_AT_JOINT_MODE,))
    fit.record = fit.record._replace(covariates=summarise_covariates(fit.structure, observed))
    fit.threads, fit.trace = threads, tuple(events)
    return _without_rows(fit) if best.problem.is_streamed else fit


def _calibrated(description: Description, observed: Source) -> Description:
    """Return the description whose family has learned from any pilot fits that it asks for."""

    def fitted_with(family: Family) -> PilotFit:
        return pilot_rows(in_stages(replace(description, family=family), observed, observed), observed)

    return replace(description, family=description.family.calibrated(fitted_with))


def finished(best: Attempt, observed: Source, strategy: str | None, at_joint_mode: bool = False) -> Fit:
    """Go on from the first search to the estimator that was asked for, with its uncertainty and its warnings."""
    if best.fit.structure.description.estimator.method == "ml":
        best = _by_maximum_likelihood(best, observed)
    elif not (strategy or at_joint_mode):
        best = _marginalised(best, observed)
    fit = _completed(best, strategy)
    fit.record = adjusted(fit, best.problem, observed)
    return fit


def _marginalised(first: Attempt, observed: Source) -> Attempt:
    """Return the fit whose fixed effects maximise the marginal likelihood, or failing that the first with a warning."""
    if not first.problem.response.dispersions:  # No REML adjustment holds a relative scale up.
        _require_bounded(first)
    with tolerating("Integrating the random effects out"):
        if (found := marginalised(first.problem, first.found)) is first.found:
            return first
        record("fit", "with the random effects integrated out", found.mode.log_marginal_likelihood)
        return Attempt.of(first.problem, found, observed, first.settings)._replace(separation=first.separation)
    _require_bounded(first)
    first.settings.warnings += [] if first.separation else [_NOT_MARGINAL]
    return first


def _require_bounded(first: Attempt) -> None:
    """Refuse a search that stopped short where a density can grow without limit, by shrinking around the rows."""
    problem = first.problem
    has_scale = problem.response.noise_predictors and not problem.response.family.support.is_discrete
    if has_scale and problem.pattern.size >= problem.totals.frequency and not first.found.is_exact_optimum:
        raise OptimizationError(
            "The terms can pass through every row, so the scale that noise_formula describes falls to zero, and the "
            "likelihood has no maximum. Use fewer random effects, or leave out noise_formula."
        )


def _by_maximum_likelihood(first: Attempt, observed: Source) -> Attempt:
    found = by_maximum_likelihood(first.problem, first.found)
    best = Attempt.of(first.problem, found, observed, first.settings)._replace(separation=first.separation)
    best.fit.maximum = maximum(first.problem, found.mode)
    record("fit", "by maximum likelihood", best.fit.maximum.log_likelihood)
    return best


def _completed(best: Attempt, strategy: str | None) -> Fit:
    """Add the uncertainty of the hyperparameters to the best attempt, and give its warnings."""
    fit, problem, found, settings, separation, _ = best
    warnings = (*dict.fromkeys(settings.warnings), *([separation.message] if separation else []))
    fit.record = fit.record._replace(separation=separation)
    description = problem.structure.description
    if description.sampling_scale is not None and not description.estimator.has_sandwich:
        fit.record = fit.record._replace(sandwich=sandwich(problem, fit.mode))
    if strategy:
        fit = integrated(fit, problem, strategy)
        record("fit", f"integrated over {plural(fit.weights.size, 'point')}", fit.log_marginal_likelihood)
        warnings += (*bounds_that_shape(fit), *fit.record.warnings)
    else:
        if problem.structure.description.is_corrected:
            fit.record = fit.record._replace(theta_uncertainty=theta_uncertainty(under_its_method(problem), found))
        warnings += (*bounds_reached(fit),)
    if problem.structure.in_role("nuisance"):
        fit.record = fit.record._replace(baseline=step_baseline(problem, fit.mode))
    for message in warnings:
        warn(message)
    fit.record = fit.record._replace(warnings=warnings)
    return fit


def _without_rows(fit: Fit) -> Fit:
    """Return the fit as a saved file would hold it, since the rows are about to be released."""
    if fit.structure.response.is_least_squares:  # its likelihood holds the sum of squares, so that needs no pass
        half_squares = -fit.mode.point.quadratic.value - 0.5 * fit.problem.totals.frequency * fit.theta[0]
        fit.deviance = max(float(2 * np.exp(fit.theta[0]) * half_squares), 0.0)
    return detached(fit, fit.threads)


def pilot_fit(description: Description, observed: Table) -> Fit:
    """Return a fit that only serves to shape a fuller model, and so gives no warnings."""
    return grown(description.learned_from(observed), observed, observed, {}, is_whole=False).fit


def bounds_reached(fit: Fit) -> Iterator[str]:
    """Yield a warning for each hyperparameter that stopped at a bound which the user gave."""
    for j in np.flatnonzero(fit.record.at_boundary):
        parameter = fit.problem.parameters[j]
        if any(abs(fit.theta[j] - limit) < 1e-6 for limit in parameter.given_limits):
            yield (
                f"'{parameter.name}' stopped at its bound, {parameter.scale.natural(fit.theta[j]):.6g}. "
                "The data would take it further; widen the bound unless it is meant."
            )


def _given_constant_fit(description: Description, constant: Fit, observed: Source) -> Description:
    """Return the description whose family has learned from the fit with constant auxiliary parameters."""
    response = constant.structure.response
    estimates = {
        auxiliary.name: float(response.parameters[j].scale.natural(constant.theta[j]))
        for j, auxiliary in enumerate(response.estimated)
    }
    responses = observe(description, observed.sample(1 + len(observed) // _SAMPLED_RESPONSES)).y
    family = description.family.given_constant_fit(estimates, _has_no_noise(constant), response.moments, responses)
    return replace(description, family=family)


def _has_no_noise(constant: Fit) -> bool:
    """Return whether a fit's noise variance, which is its first parameter if it has one, fell to its limit."""
    return any(each.is_scale for each in constant.structure.response.estimated[:1]) and constant.record.at_boundary[0]


def in_stages(
    description: Description, observed: Source, with_targets: Source, precedent: Precedent | None = None
) -> Attempt:
    """Fit with constant auxiliary parameters first, and then give them their predictors.

    Fitted together from a cold start, the mean could come to pass through every row while the dispersion falls to zero.
    """
    constant, promoted = description.with_constant_auxiliaries(), description.better_as_coefficients()
    is_constant = len(constant.predictors) == len(description.predictors)
    simpler = grown(constant, observed, with_targets, {}, is_constant, precedent)
    parameters = {parameter.name: j for j, parameter in enumerate(simpler.problem.parameters)}
    starts = working_values(simpler.fit.mode)
    description = description.with_terms(
        {term.name: term for term in simpler.fit.structure.description.predictors[0].terms}
    )
    if not is_constant:
        description = _given_constant_fit(description, simpler.fit, observed)
    promoted = [name for name in promoted if not simpler.fit.record.at_boundary[parameters[name]]]

    def whole(variant: Description, **moved: float) -> Attempt:
        found = grown(variant, observed, with_targets, starts | moved, True, Precedent(simpler=simpler.fit))
        if _has_no_noise(simpler.fit) and found.problem.response.dispersions:
            return found._replace(separation=without_noise(found.problem))
        return found

    # The user did not ask for these intercepts, so any trouble with them leaves them hyperparameters.
    vanished = []
    with tolerating("Estimating auxiliary parameters as coefficients"):
        if promoted:
            fuller = whole(description.with_intercepts_for(promoted))
            vanished = [
                name for name in promoted if fuller.separation and f"{name}:Intercept" in fuller.separation.names
            ]
            if not vanished and (fuller.fit.record.is_exact_optimum or not is_constant):
                return fuller
    plain = simpler if is_constant else whole(description)
    with tolerating("The fit with auxiliary parameters at their limit"):
        if vanished:
            lowest = {name: simpler.problem.parameters[parameters[name]].limits[0] for name in vanished}
            without = whole(replace(description, vanished=frozenset(vanished)), **lowest)
            if plain.fit.mode.log_marginal_likelihood < without.fit.mode.log_marginal_likelihood + WORTH_KEEPING:
                return without
    return plain
