"""The results, and the direct calls, of the declarative API."""

from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.marginals.gaussian import GaussianMarginals
from nestla.numerics.marginals.skew_normal import SkewNormalMarginals
from nestla.numerics.marginals.tabulated import TabulatedMarginals
from nestla.results.checking.criteria import ModelCriteria
from nestla.results.declarative import GaussianResult, INLAResult, LaplaceResult, Prediction
from nestla.results.direct import fit_gaussian, fit_laplace

__all__ = [
    "GaussianMarginals",
    "GaussianResult",
    "INLAResult",
    "LaplaceResult",
    "LatentMarginals",
    "ModelCriteria",
    "Prediction",
    "SkewNormalMarginals",
    "TabulatedMarginals",
    "fit_gaussian",
    "fit_laplace",
]
