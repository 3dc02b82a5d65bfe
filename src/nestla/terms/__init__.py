"""A term gives some coefficients a design and a prior precision. This package holds every kind of term."""

from nestla.terms.absorbed import Absorbed
from nestla.terms.parametric.fixed import Fixed
from nestla.terms.random.random_effects import IID, RandomEffects
from nestla.terms.random.related import Related
from nestla.terms.series import AR1, RW1, RW2, Seasonal
from nestla.terms.shared.copy import CopyCall
from nestla.terms.smooths.smooth import Smooth
from nestla.terms.spacetime import SpaceTime
from nestla.terms.spatial.autoregressions import SAR, ProperCAR
from nestla.terms.spatial.besag import BYM2, Besag
from nestla.terms.spatial.dynamic_panel import DynamicSpatialPanel
from nestla.terms.spatial.matern import Matern
from nestla.terms.temporal.lag_kernels import MIDASParametric
from nestla.terms.temporal.midas import MIDAS

# The terms that a formula can call by name.
CALLABLE_TERMS = (
    Smooth,
    Absorbed,
    CopyCall,
    RandomEffects,
    RW1,
    RW2,
    AR1,
    Seasonal,
    MIDAS,
    MIDASParametric,
    Besag,
    BYM2,
    ProperCAR,
    SAR,
    DynamicSpatialPanel,
    SpaceTime,
    Matern,
    Related,
)

__all__ = [
    "AR1", "BYM2", "CALLABLE_TERMS", "IID", "MIDAS", "RW1", "RW2", "SAR", "Besag", "DynamicSpatialPanel", "Fixed",
    "MIDASParametric", "Matern", "ProperCAR", "RandomEffects", "Related", "Seasonal", "Smooth", "SpaceTime",
]  # fmt: skip
