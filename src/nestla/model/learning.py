"""Binds a model's terms to its training rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nestla.data.source import Source, Spread, merged
from nestla.data.table import Table
from nestla.families.base import Moments
from nestla.model.description import Description
from nestla.model.layout import Placed
from nestla.model.response import Response, observe
from nestla.model.structure import Structure, offsets
from nestla.parameters.parameter import Settings
from nestla.terms.base import Block, Term
from nestla.terms.training import Training

# The information that sets where the search starts comes from this many rows. More make it more precise, and slower.
_SAMPLE_ROWS = 50_000


def learn_structure(
    description: Description,
    observed: Source,
    with_targets: Source,
    starts: Mapping[str, float],
    settings: Settings,
    kept: Iterable[Placed] = (),
) -> Structure:
    """Learn the levels, knots and scales of every term from the training rows.

    `with_targets` holds the `observed` rows and any that are only to be predicted, whose levels get coefficients too.
    `starts` are working values from a simpler model, and `kept` are its blocks for the terms that both models have.
    """
    bound = {(placed.predictor, placed.block.name): placed.block for placed in kept}
    return structure_of(description, *learn_response(description, observed, with_targets, starts, settings), bound)


def learn_response(
    description: Description, observed: Source, with_targets: Source, starts: Mapping[str, float], settings: Settings
) -> tuple[Response, list[Training]]:
    """Return the response, and what the terms of each predictor learn from."""
    y, weight, *less_offset = observed.gather(partial(_response_moments, description), merged)
    response = Response.learn(description, Moments(y.mean, _positive_variance(y), weight.mean), settings, starts)
    data = Training(observed, with_targets, description.frequencies, settings)
    sample = observed.sample(1 + len(observed) // _SAMPLE_ROWS)
    information = len(observed) / len(sample) * response.pilot(observe(description, sample)).weights
    if response.is_least_squares:
        information /= response.initial[response.estimated[0].name] ** 2
    trainings = [replace(data, information=float(weights.sum())) for weights in information]
    if less_offset:
        trainings[0] = replace(trainings[0], center=less_offset[0].mean, unit=_positive_variance(less_offset[0]) ** 0.5)
    if not (link := description.family.link_function).is_increasing:  # η then has the response's unit, to some power
        center = float(link.eta(np.abs(y.mean) or _positive_variance(y) ** 0.5))
        trainings[0] = replace(trainings[0], center=center, unit=center)
    for k, center in enumerate(response.initial_predictors, 1):
        trainings[k] = replace(trainings[k], center=center)
    return response, trainings


def structure_of(
    description: Description, response: Response, trainings: list[Training], bound: Mapping[tuple[int, str], Block]
) -> Structure:
    """Return the structure with every term bound, but for those in `bound`, by their predictor and name."""
    settings = trainings[0].settings
    terms = [(k, term) for k, predictor in enumerate(description.predictors) for term in predictor.terms]

    def block_of(k: int, term: Term) -> Block | None:
        return bound.get((k, term.name)) or term.bind(trainings[k])

    found = trainings[0].observed.together([partial(block_of, k, term) for k, term in terms])
    blocks = [(k, block) for (k, _), block in zip(terms, found, strict=True) if block]
    for predictor in description.predictors:
        settings.warnings += [warning for term in predictor.terms for warning in term.warnings(predictor.terms)]
    units = [training.unit for training in trainings]
    if not any(k == 0 and np.any(block.center) for k, block in blocks):  # no intercept absorbs the mean
        units[0] = float(np.hypot(units[0], trainings[0].center))
    return Structure(description, response, blocks, units)


def _response_moments(description: Description, part: Table) -> list[Spread]:
    """Return the moments of the response, of the weights and, under the identity link, of response minus offset."""
    rows = observe(description, part)
    values = [rows.y, np.broadcast_to(rows.weight, len(part))]
    if description.family.link == "identity":
        values.append(rows.y / np.maximum(rows.trials, 1) - offsets(description, part)[0])
    return [Spread.of(each, rows.frequency) for each in values]


def _positive_variance(spread: Spread) -> float:
    """Return the variance. For a constant return its square, or 1, so that there is always a positive scale."""
    return spread.variance or spread.mean * spread.mean or 1.0
