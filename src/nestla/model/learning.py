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
from nestla.terms.training import Training


def learn_structure(
    description: Description,
    observed: Source,
    with_targets: Source,
    starts: Mapping[str, float],
    settings: Settings,
    kept: Iterable[Placed] = (),
) -> Structure:
    """Learn the levels, knots and scales of every term from the training rows.

    `starts` are working values from a simpler model, and `kept` are its blocks for the terms that both models have.
    """
    y, weight, *share = observed.gather(partial(_spreads, description), merged)
    response = Response.learn(description, Moments(y.mean, _scale(y), weight.mean), settings, starts)
    data = Training(observed, with_targets, description.frequencies, settings)
    sample = observed.sample(1 + len(observed) // 50_000)  # the information only sets where the search starts
    information = len(observed) / len(sample) * response.pilot(observe(description, sample)).weights
    if response.is_least_squares:
        information /= response.initial[response.estimated[0].name] ** 2
    scales = [replace(data, information=float(weights.sum())) for weights in information]
    if share:
        scales[0] = replace(scales[0], center=share[0].mean, unit=_scale(share[0]) ** 0.5)
    for k, center in enumerate(response.initial_predictors, 1):
        scales[k] = replace(scales[k], center=center)
    bound = {(placed.predictor, placed.block.name): placed.block for placed in kept}
    blocks = [
        (k, block)
        for k, (predictor, scale) in enumerate(zip(description.predictors, scales, strict=True))
        for term in predictor.terms
        if (block := bound.get((k, term.name)) or term.bind(scale))
    ]
    for predictor in description.predictors:
        settings.cautions += [caution for term in predictor.terms for caution in term.cautions(predictor.terms)]
    units = [scale.unit for scale in scales]
    if not any(k == 0 and np.any(block.center) for k, block in blocks):  # no intercept absorbs the mean
        units[0] = float(np.hypot(units[0], scales[0].center))
    return Structure(description, response, blocks, units)


def _spreads(description: Description, part: Table) -> list[Spread]:
    """Return the moments of the response, of the weights and, under the identity link, of response minus offset."""
    rows = observe(description, part)
    values = [rows.y, np.broadcast_to(rows.weight, len(part))]
    if description.family.link == "identity":
        values.append(rows.y / np.maximum(rows.trials, 1) - offsets(description, part)[0])
    return [Spread.of(each, rows.frequency) for each in values]


def _scale(spread: Spread) -> float:
    """Return the variance. For a constant return its square, or 1, so that there is always a positive scale."""
    return spread.variance or spread.mean * spread.mean or 1.0
