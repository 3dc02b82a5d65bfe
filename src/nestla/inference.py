"""The results, and the direct calls, of the declarative API."""

from nestla.results.criteria import ModelCriteria
from nestla.results.declarative import GaussianResult, INLAResult, LaplaceResult, Prediction
from nestla.results.direct import fit_gaussian, fit_laplace
from nestla.results.marginals import GaussianMarginals, LatentMarginals
from nestla.results.mixtures import SkewNormalMarginals, TabulatedMarginals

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
