"""Forecast a dynamic spatial panel through the graphs of further periods."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nestla.engines.fitting.fit import Fit
from nestla.errors import ArgumentTypeError, ModelValidationError, listing
from nestla.numerics.arrays import Floats
from nestla.numerics.marginals.gaussian import NormalMixture
from nestla.results.base import BaseResult
from nestla.terms.spatial.dynamic_panel import DynamicSpatialPanel, PanelBlock, read_periods


def forecast_dynamic_spatial_panel(
    result: BaseResult, effect: DynamicSpatialPanel | str, future_graphs: Mapping[Any, Any]
) -> pd.DataFrame:
    """Return the `latent_mean` and `latent_variance` of an effect for each `unit`, at each `time` of `future_graphs`.

    Those periods follow the last one of the `effect`, which may be given by its name. The values are the effect's
    alone, without the rest of the predictor.
    """
    if not isinstance(result, BaseResult):
        raise ArgumentTypeError(f"result must be a fitted model, not a {type(result).__name__}.")
    placed = result._fit.find(result._named(str(getattr(effect, "name", effect)))[0])
    if not isinstance(block := placed.block, PanelBlock):
        raise ModelValidationError(f"'{block.name}' is no dynamic spatial panel.")
    graphs, units = read_periods(future_graphs, "future_graphs"), block.units.nodes
    if past := [period for period in graphs if period in block.periods.nodes]:
        raise ModelValidationError(f"future_graphs has {listing(past)}, which '{block.name}' covers already.")
    if new := sorted({node for graph in graphs.values() for node in graph.nodes} - set(units)):
        raise ModelValidationError(f"future_graphs has units that '{block.name}' lacks: {listing(new)}.")

    def moments(fit: Fit) -> Floats:
        last = slice(-len(units), None)
        mean, covariance = fit.means([placed])[last], fit.covariance(fit.report([placed])[last], allow_large=True)
        return block.forecast(fit.theta[placed.parameters], mean, covariance, list(graphs.values())).reshape(2, -1)

    means, variances = np.stack(result._fit.map_mixture(moments), axis=1)
    mixed = NormalMixture(result._fit.weights, means, np.sqrt(variances))
    places = {"unit": np.tile(units, len(graphs)), "time": np.repeat(list(graphs), len(units))}
    return pd.DataFrame(places | {"latent_mean": mixed.mean, "latent_variance": mixed.variance})
