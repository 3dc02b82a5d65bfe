"""Terms: each is a design and a prior precision for some coefficients."""

from nestla.terms.ar1 import AR1
from nestla.terms.autoregressions import SAR, ProperCAR
from nestla.terms.besag import BYM2, Besag
from nestla.terms.fixed import Fixed
from nestla.terms.matern import Matern
from nestla.terms.midas import MIDAS
from nestla.terms.random_effects import IID, RandomEffects
from nestla.terms.random_walks import RW1, RW2
from nestla.terms.seasonal import Seasonal
from nestla.terms.smooth import Smooth
from nestla.terms.spacetime import SpaceTime

# The terms that a formula can call by name.
CALLABLE_TERMS = (Smooth, RandomEffects, RW1, RW2, AR1, Seasonal, MIDAS, Besag, BYM2, ProperCAR, SAR, SpaceTime, Matern)

__all__ = [
    "AR1", "BYM2", "CALLABLE_TERMS", "IID", "MIDAS", "RW1", "RW2", "SAR", "Besag", "Fixed", "Matern", "ProperCAR",
    "RandomEffects", "Seasonal", "Smooth", "SpaceTime",
]  # fmt: skip
