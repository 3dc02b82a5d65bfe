"""The names that `nestla` offers."""

from nestla.app.documents.models import Pipeline, load_model
from nestla.app.experiments.experiment import Experiment
from nestla.data.files.graphs import load_graph_file
from nestla.engines.mcmc.config import SamplingConfig
from nestla.errors import (
    CompilationError,
    ConfigurationError,
    DataContractError,
    DenseReferenceLimitError,
    FormulaError,
    InferenceConvergenceError,
    InferenceError,
    ModelValidationError,
    NestlaError,
    NestlaWarning,
    OptimizationError,
    UnknownNameError,
    UnsupportedEngineError,
)
from nestla.families import (
    GEV,
    Bernoulli,
    Beta,
    BetaBinomial,
    Binomial,
    COMPoisson,
    CoxSurv,
    ExponentialSurv,
    Gamma,
    Gaussian,
    HurdleGamma,
    HurdleLogNormal,
    HurdleNegativeBinomial,
    HurdlePoisson,
    InverseGaussian,
    LogNormal,
    Multinomial,
    NegativeBinomial,
    NegativeBinomial1,
    OrderedBeta,
    Ordinal,
    Poisson,
    Quantile,
    QuasiBinomial,
    QuasiPoisson,
    Shash,
    StudentT,
    Tweedie,
    WeibullSurv,
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)
from nestla.families.custom import CustomFamily
from nestla.frontend.fit import fit
from nestla.frontend.fit_groups import fit_groups
from nestla.frontend.fit_many import fit_many
from nestla.frontend.joint import Submodel, fit_joint
from nestla.frontend.lgm import LGM
from nestla.parameters.declared import Hyperparameter
from nestla.priors import (
    LKJ,
    GaussianPrior,
    HalfNormal,
    HalfStudentT,
    Horseshoe,
    LaplacePrior,
    PCBYM2Phi,
    PCPrecision,
    StudentTPrior,
)
from nestla.results.comparison import compare
from nestla.results.joint import JointModel
from nestla.results.likelihood.ratios import anova
from nestla.results.loading import load, load_posterior
from nestla.results.model import Model
from nestla.results.posterior.paired import CumulativeIncidenceDraws, PairedPosteriorSamples
from nestla.results.posterior.predictive import PosteriorPredictive
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.submodels import JointSamples
from nestla.results.prediction.survival import SurvivalPrediction
from nestla.results.summaries.summary import Summary
from nestla.terms import AR1, BYM2, IID, MIDAS, RW1, RW2, SAR, Besag, Fixed, Matern, ProperCAR, Seasonal, SpaceTime
from nestla.terms.base import Predictor
from nestla.terms.custom import CustomTerm
from nestla.terms.random.pedigree import Pedigree, pedigree
from nestla.terms.random.related import Related

__all__ = [
    "AR1",
    "BYM2",
    "GEV",
    "IID",
    "LGM",
    "LKJ",
    "MIDAS",
    "RW1",
    "RW2",
    "SAR",
    "Bernoulli",
    "Besag",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "COMPoisson",
    "CompilationError",
    "ConfigurationError",
    "CoxSurv",
    "CumulativeIncidenceDraws",
    "CustomFamily",
    "CustomTerm",
    "DataContractError",
    "DenseReferenceLimitError",
    "Experiment",
    "ExponentialSurv",
    "Fixed",
    "FormulaError",
    "Gamma",
    "Gaussian",
    "GaussianPrior",
    "HalfNormal",
    "HalfStudentT",
    "Horseshoe",
    "HurdleGamma",
    "HurdleLogNormal",
    "HurdleNegativeBinomial",
    "HurdlePoisson",
    "Hyperparameter",
    "InferenceConvergenceError",
    "InferenceError",
    "InverseGaussian",
    "JointModel",
    "JointSamples",
    "LaplacePrior",
    "LogNormal",
    "Matern",
    "Model",
    "ModelValidationError",
    "Multinomial",
    "NegativeBinomial",
    "NegativeBinomial1",
    "NestlaError",
    "NestlaWarning",
    "OptimizationError",
    "OrderedBeta",
    "Ordinal",
    "PCBYM2Phi",
    "PCPrecision",
    "PairedPosteriorSamples",
    "Pedigree",
    "Pipeline",
    "Poisson",
    "PosteriorPredictive",
    "PosteriorSamples",
    "Predictor",
    "ProperCAR",
    "Quantile",
    "QuasiBinomial",
    "QuasiPoisson",
    "Related",
    "SamplingConfig",
    "Seasonal",
    "Shash",
    "SpaceTime",
    "StudentT",
    "StudentTPrior",
    "Submodel",
    "Summary",
    "SurvivalPrediction",
    "Tweedie",
    "UnknownNameError",
    "UnsupportedEngineError",
    "WeibullSurv",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
    "anova",
    "compare",
    "fit",
    "fit_groups",
    "fit_joint",
    "fit_many",
    "load",
    "load_graph_file",
    "load_model",
    "load_posterior",
    "pedigree",
]
