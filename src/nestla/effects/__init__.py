"""The effects of the declarative API, under the paths that pyLGM gives them."""

from nestla.data.files.graphs import load_graph_file
from nestla.frontend.panels import forecast_dynamic_spatial_panel
from nestla.terms import (
    AR1,
    BYM2,
    IID,
    MIDAS,
    RW1,
    RW2,
    SAR,
    Besag,
    DynamicSpatialPanel,
    Fixed,
    Matern,
    MIDASParametric,
    ProperCAR,
    Seasonal,
    SpaceTime,
)
from nestla.terms.base import Predictor
from nestla.terms.temporal.lag_kernels import midas_weights

__all__ = [
    "AR1", "BYM2", "IID", "MIDAS", "RW1", "RW2", "SAR", "Besag", "DynamicSpatialPanel", "Fixed", "MIDASParametric",
    "Matern", "Predictor", "ProperCAR", "Seasonal", "SpaceTime", "forecast_dynamic_spatial_panel", "load_graph_file",
    "midas_weights",
]  # fmt: skip
