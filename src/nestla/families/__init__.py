"""A family gives the density of one row's response, given its linear predictor."""

from nestla.families.beta import Beta
from nestla.families.beta_binomial import BetaBinomial
from nestla.families.binomial import Bernoulli, Binomial
from nestla.families.com_poisson import COMPoisson
from nestla.families.cox import CoxSurv
from nestla.families.gamma import Gamma
from nestla.families.gaussian import Gaussian
from nestla.families.gev import GEV
from nestla.families.hurdle import HurdleGamma, HurdleLogNormal, HurdleNegativeBinomial, HurdlePoisson
from nestla.families.inverse_gaussian import InverseGaussian
from nestla.families.lognormal import LogNormal
from nestla.families.multinomial import Multinomial
from nestla.families.nbinomial1 import NegativeBinomial1
from nestla.families.negative_binomial import NegativeBinomial
from nestla.families.ordered_beta import OrderedBeta
from nestla.families.ordinal import Ordinal
from nestla.families.poisson import Poisson
from nestla.families.quantile import Quantile
from nestla.families.quasi import QuasiBinomial, QuasiPoisson
from nestla.families.shash import Shash
from nestla.families.student_t import StudentT
from nestla.families.tweedie import Tweedie
from nestla.families.weibull import ExponentialSurv, WeibullSurv
from nestla.families.zero_inflated import ZeroInflatedNegativeBinomial, ZeroInflatedPoisson

# These are the families that `family=` can name.
FAMILIES = (
    Gaussian, Bernoulli, Binomial, Poisson, NegativeBinomial, Gamma, Beta, StudentT, Tweedie, ZeroInflatedPoisson,
    ZeroInflatedNegativeBinomial, Ordinal, HurdlePoisson, HurdleNegativeBinomial, HurdleGamma, HurdleLogNormal,
    BetaBinomial, NegativeBinomial1, COMPoisson, QuasiPoisson, QuasiBinomial, OrderedBeta, LogNormal, InverseGaussian,
    Multinomial, Shash, GEV, Quantile,
)  # fmt: skip

# These families also name their columns of events and entry times.
SURVIVAL_FAMILIES = (WeibullSurv, ExponentialSurv, CoxSurv)

__all__ = [
    "FAMILIES",
    "GEV",
    "SURVIVAL_FAMILIES",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "COMPoisson",
    "CoxSurv",
    "ExponentialSurv",
    "Gamma",
    "Gaussian",
    "HurdleGamma",
    "HurdleLogNormal",
    "HurdleNegativeBinomial",
    "HurdlePoisson",
    "InverseGaussian",
    "LogNormal",
    "Multinomial",
    "NegativeBinomial",
    "NegativeBinomial1",
    "OrderedBeta",
    "Ordinal",
    "Poisson",
    "Quantile",
    "QuasiBinomial",
    "QuasiPoisson",
    "Shash",
    "StudentT",
    "Tweedie",
    "WeibullSurv",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
]
