"""Binding a model's terms to its training rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nestla.data.table import Table
from nestla.model.description import Description
from nestla.model.response import Response, mean_and_variance, observe
from nestla.model.structure import Structure, offsets
from nestla.parameters.parameter import Settings
from nestla.terms.training import Training


def learn_structure(
    description: Description, observed: Table, with_targets: Table, starts: Mapping[str, float], settings: Settings
) -> Structure:
    """`starts` are working values from a simpler model."""
    rows = observe(description, observed)
    response = Response(description, rows, settings, starts)
    data = Training(observed, with_targets, description.frequencies, settings)
    stride = 1 + len(observed) // 50_000  # the information only sets where the search starts
    information = stride * response.pilot(observe(description, observed.take(slice(None, None, stride)))).weights
    if response.is_least_squares:
        information /= response.rough[response.estimated[0].name] ** 2
    scales = [replace(data, information=float(weights.sum())) for weights in information]
    if response.family.link == "identity":
        shares = rows.y / np.maximum(rows.trials, 1) - offsets(description, observed)[0]
        mean, variance = mean_and_variance(shares, rows.frequency)
        scales[0] = replace(scales[0], center=mean, unit=variance**0.5)
    for k, center in enumerate(response.rough_predictors, 1):
        scales[k] = replace(scales[k], center=center)
    blocks = [
        (k, block)
        for k, (predictor, scale) in enumerate(zip(description.predictors, scales, strict=True))
        for term in predictor.terms
        if (block := term.bind(scale))
    ]
    for predictor in description.predictors:
        settings.cautions += [caution for term in predictor.terms for caution in term.cautions(predictor.terms)]
    units = [scale.unit for scale in scales]
    if not any(k == 0 and np.any(block.center) for k, block in blocks):  # no intercept takes up the mean
        units[0] = float(np.hypot(units[0], scales[0].center))
    return Structure(description, response, blocks, units)
