"""The result classes of the declarative API."""

from nestla.results.declarative import GaussianResult, INLAResult, LaplaceResult, Prediction
from nestla.results.marginals import GaussianMarginals, LatentMarginals
from nestla.results.mixtures import SkewNormalMarginals, TabulatedMarginals

__all__ = [
    "GaussianMarginals",
    "GaussianResult",
    "INLAResult",
    "LaplaceResult",
    "LatentMarginals",
    "Prediction",
    "SkewNormalMarginals",
    "TabulatedMarginals",
]
