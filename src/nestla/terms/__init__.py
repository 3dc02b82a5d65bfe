"""Terms: each is a design and a prior precision for some coefficients."""

from nestla.terms.ar1 import AR1
from nestla.terms.fixed import Fixed
from nestla.terms.random_effects import IID, RandomEffects
from nestla.terms.random_walks import RW1, RW2
from nestla.terms.smooth import Smooth

# The terms that a formula can call by name.
CALLABLE_TERMS = (Smooth, RandomEffects, RW1, RW2, AR1)

__all__ = ["AR1", "CALLABLE_TERMS", "IID", "RW1", "RW2", "Fixed", "RandomEffects", "Smooth"]
