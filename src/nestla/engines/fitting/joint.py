"""This module fits several responses together.

Each submodel is first fitted alone, without its copies and with its tagged effects uncorrelated with any others. That
settles its basis sizes and auxiliary parameters, and starts the one search of the joint model.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.fitting.growth import Attempt, attempt
from nestla.engines.fitting.identifiability import unidentified
from nestla.engines.fitting.stages import finished, in_stages
from nestla.engines.fitting.submodels import JointFit, Share
from nestla.engines.laplace.objective import Objective
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.errors import UnsupportedEngineError, concerning, warn
from nestla.model.covariates import summarise_covariates
from nestla.model.description import Description
from nestla.model.joint.learning import Draft, learn_joint_structure, tags_in
from nestla.model.joint.problem import BoundSubmodel, JointProblem
from nestla.model.joint.structure import prefix_of
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import tolerating, tracing
from nestla.parameters.parameter import Settings, squeezed
from nestla.terms.shared.copy import Copy, CopyBlock

# A multiplier starts at least this far from zero, in units of the predictors. At zero a copy's rows say nothing of the
# term, whose variance could then vanish before they are heard. A larger start costs a step if the truth is zero.
_LEAST_START = 0.2


def fit_submodels(
    descriptions: Mapping[str, Description],
    tables: Mapping[str, Table],
    priors: Mapping[str, object],
    threads: int | None,
    strategy: str | None,
) -> JointFit:
    """Fit the submodels to their rows together, and give their warnings. `priors` are those between submodels."""
    tags_in(descriptions)  # A mistake in the tags is refused before anything is fitted.
    with tracing() as events:
        drafts, alone = {}, {}
        for name, description in descriptions.items():
            with concerning(name):
                description = replace(description, is_integrated=strategy is not None, submodel=None)
                drafts[name], alone[name] = _draft(description.learned_from(tables[name]), tables[name])
        structure, problems = learn_joint_structure(drafts, priors), {}
        for name, own in structure.submodels.items():
            with concerning(name):
                problems[name] = Problem(own, tables[name])
        problem = JointProblem(structure, problems)
        records = {own.name: _reported(problem, own, drafts[own.name], alone[own.name]) for own in problem.subproblems}
        problem.start = x = _first_coefficients(problem, alone)
        no_columns = Table({}, np.arange(1))
        whole = finished(attempt(problem, no_columns, _starts(problem, drafts, x), Settings({})), no_columns, strategy)
    whole.threads, whole.trace = threads, tuple(events)
    shares = {own.name: _share(whole, own, records[own.name], tables[own.name]) for own in problem.subproblems}
    joint = JointFit(whole, shares)
    whole.deviance = sum(own.deviance for own in joint.submodels.values())
    return joint


def _draft(description: Description, observed: Table) -> tuple[Draft, Attempt | None]:
    """Return a submodel as its fit alone leaves it, and that fit. One that has only copies cannot be fitted alone."""
    if not description.family.has_likelihood:
        raise UnsupportedEngineError(
            f"The {description.family.key} family has no likelihood, so it can share no terms."
        )
    if description.family.is_partial:
        raise UnsupportedEngineError(
            "A Cox model cannot share terms. Leave out survival_likelihood: the default has proportional hazards and a "
            "flexible baseline too."
        )
    if description.estimator.has_sandwich or description.estimator.is_kenward_roger:
        raise UnsupportedEngineError("A model with copies or tags cannot take cluster, robust or ddf='kenward-roger'.")
    if description.sampling_scale is not None:
        raise UnsupportedEngineError(
            "Weights that are not whole numbers are sampling weights, whose standard errors a joint model cannot give. "
            "Use frequencies= if they say how much each row counts."
        )
    settings = Settings(description.priors, description.is_integrated)
    if not any(t.inputs or t.has_free_intercept for t in description.predictors[0].terms if not isinstance(t, Copy)):
        return Draft(description, observed, {}, settings), None
    known = {name: prior for name, prior in description.priors.items() if not _is_shared(name, description)}
    alone = in_stages(replace(description, priors=known), observed, observed)
    fit, starts = alone.fit, dict[str, float]()
    for own in (slice(j, j + 1) for j in range(len(fit.structure.response.parameters))):
        starts |= _starts_among(fit, own)
    for placed in fit.structure.blocks:
        starts |= _starts_among(fit, placed.parameters)
    return Draft(replace(fit.structure.description, priors=description.priors), observed, starts, settings), alone


def _is_shared(name: str, description: Description) -> bool:
    """Return whether a prior may be of a hyperparameter that a submodel lacks when it is alone."""
    return "copy(" in squeezed(name) or (squeezed(name).startswith("cor(") and bool(tags_in({"": description})))


def _starts_among(fit: Fit, own: slice) -> dict[str, float]:
    """Return the estimates of some hyperparameters by name, unless any is on its boundary and so is no start."""
    names = (parameter.name for parameter in fit.structure.parameters[own])
    return {} if fit.record.at_boundary[own].any() else dict(zip(names, fit.theta[own].tolist(), strict=True))


def _reported(problem: JointProblem, own: BoundSubmodel, draft: Draft, alone: Attempt | None) -> FitRecord:
    """Give a submodel's own warnings, and return its record."""
    separation, warnings = alone.separation if alone else None, list(draft.settings.warnings)
    if alone and not _is_identified_by_copies(problem, own.name):
        warnings += unidentified(alone.problem, alone.fit.mode)
    messages = (*dict.fromkeys(warnings), *([separation.message] if separation else []))
    with concerning(own.name):
        for message in messages:
            warn(message)
    head = draft.observed.head
    return FitRecord(list(head.columns), head.zones, np.zeros(0, dtype=bool), 0, True, separation, messages)


def _is_identified_by_copies(problem: JointProblem, source: str) -> bool:
    """Return whether copies may identify variances that a submodel alone cannot.

    A single one cannot if it has as many unknowns as moments: its multiplier and its noise, with a row for each level.
    """
    adds_nothing = [
        own.problem.response.is_least_squares
        and all(parameter.is_free for parameter in (block.multiplier, *own.problem.response.parameters))
        and own.problem.totals.frequency <= block.size
        for own in problem.subproblems
        for block, *_ in own.problem.structure.blocks
        if isinstance(block, CopyBlock) and block.term.source == source
    ]
    return adds_nothing not in ([], [True])


def _first_coefficients(problem: JointProblem, alone: Mapping[str, Attempt | None]) -> Floats:
    """Return x (p,) with each block as it was fitted alone, but for those that have since learned from other rows."""
    structure, x = problem.structure, np.zeros(problem.pattern.size)
    readers = np.bincount(np.concatenate([own.embedding.places for own in problem.subproblems]))
    for name, fit in ((name, own.fit) for name, own in alone.items() if own):
        for block, _, coefficients, _ in fit.structure.blocks:
            whole = next(
                (p.coefficients for p in structure.blocks if p.block.name == prefix_of(name) + block.name), None
            )
            if whole and readers[whole.start] == 1:
                x[whole] = fit.x[coefficients] - structure.center[whole]
    x[problem.aliasing.coefficients] = 0
    return x


def _starts(problem: JointProblem, drafts: Mapping[str, Draft], x: Floats) -> dict[str, float]:
    """Return working values by name. Each multiplier is a step of Fisher scoring from zero, as in a two-stage fit."""
    structure = problem.structure
    tagged = {p.name for placed in structure.tagged for p in placed.block.parameters}
    found = {prefix_of(name) + own: value for name, draft in drafts.items() for own, value in draft.starts.items()}
    found = {name: value for name, value in found.items() if name not in tagged}
    theta = np.array([found.get(p.name, p.start) if p.is_free else p.start for p in problem.parameters])
    multipliers = [each.parameter for own in problem.subproblems for each in own.embedding.free_copies]
    if multipliers:
        steps, objective = np.zeros(theta.size), Objective(problem)
        with problem.solver.threads(), tolerating("The search for the multipliers' start"):
            derivatives = objective.derivatives(objective.mode(theta, x, 0.1))
            steps = np.nan_to_num(-derivatives.gradient / np.abs(derivatives.curvature.diagonal()), posinf=0, neginf=0)
        theta[multipliers] += np.copysign(np.maximum(np.abs(steps), _LEAST_START), steps)[multipliers]
    return {parameter.name: value for parameter, value in zip(problem.parameters, theta.tolist(), strict=True)}


def _share(whole: Fit, own: BoundSubmodel, record: FitRecord, rows: Table) -> Share:
    """Return what is kept of a submodel. Its normal priors that stand in for others are as the joint fit left them."""
    (name, problem, embedding, _), structure = own, own.problem.structure
    matched = {placed.block.name: placed.block.mixtures for placed in whole.structure.blocks}
    blocks = [b.with_mixtures(matched[prefix_of(name) + b.name]) if b.mixtures else b for b, *_ in structure.blocks]
    record = record._replace(covariates=summarise_covariates(structure, rows))
    x = embedding.local(whole.mode.x, embedding.scales(whole.theta))
    quadratic = likelihood_of(problem).quadratic_at(x, whole.theta[embedding.parameters])
    return Share(problem.with_structure(structure.with_blocks(blocks)), quadratic, record, rows)
