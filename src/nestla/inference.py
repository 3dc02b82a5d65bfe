"""The result classes of the declarative API."""

from nestla.results.declarative import GaussianResult, LaplaceResult, Prediction
from nestla.results.marginals import GaussianMarginals, LatentMarginals

__all__ = ["GaussianMarginals", "GaussianResult", "LaplaceResult", "LatentMarginals", "Prediction"]
