"""A family gives the density of one row's response, given its linear predictor."""

from nestla.families.beta import Beta
from nestla.families.binomial import Bernoulli, Binomial
from nestla.families.gamma import Gamma
from nestla.families.gaussian import Gaussian
from nestla.families.negative_binomial import NegativeBinomial
from nestla.families.ordinal import Ordinal
from nestla.families.poisson import Poisson
from nestla.families.student_t import StudentT
from nestla.families.tweedie import Tweedie
from nestla.families.weibull import ExponentialSurv, WeibullSurv
from nestla.families.zero_inflated import ZeroInflatedNegativeBinomial, ZeroInflatedPoisson

# These are the families that `family=` can name.
FAMILIES = (
    Gaussian, Bernoulli, Binomial, Poisson, NegativeBinomial, Gamma, Beta, StudentT, Tweedie, ZeroInflatedPoisson,
    ZeroInflatedNegativeBinomial, Ordinal,
)  # fmt: skip

# These families also name their columns of events and entry times.
SURVIVAL_FAMILIES = (WeibullSurv, ExponentialSurv)

__all__ = [
    "FAMILIES",
    "SURVIVAL_FAMILIES",
    "Bernoulli",
    "Beta",
    "Binomial",
    "ExponentialSurv",
    "Gamma",
    "Gaussian",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Tweedie",
    "WeibullSurv",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
]
