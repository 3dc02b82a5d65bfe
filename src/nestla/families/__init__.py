"""Families: the density of one row, given its linear predictor."""

from nestla.families.beta import Beta
from nestla.families.binomial import Bernoulli, Binomial
from nestla.families.gamma import Gamma
from nestla.families.gaussian import Gaussian
from nestla.families.negative_binomial import NegativeBinomial
from nestla.families.poisson import Poisson

FAMILIES = (Gaussian, Bernoulli, Binomial, Poisson, NegativeBinomial, Gamma, Beta)

__all__ = ["FAMILIES", "Bernoulli", "Beta", "Binomial", "Gamma", "Gaussian", "NegativeBinomial", "Poisson"]
