"""The saved form of each family."""

from numbers import Real
from typing import Any

import numpy as np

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
from nestla.families.censored import Censored
from nestla.families.custom import CustomFamily
from nestla.families.frailty import Latent, LatentBinary
from nestla.families.indexed import BernoulliMarginalSlope, BinomialLocationScale, LinkWiggle
from nestla.families.transformation import (
    RoystonParmar,
    SurvivalLocationScale,
    SurvivalMarginalSlope,
    TransformationNormal,
)
from nestla.families.truncated import Truncated
from nestla.numerics.arrays import require
from nestla.storage.residuals import STRUCTURED_GAUSSIAN
from nestla.storage.schema import (
    FLAG,
    NOT_NEGATIVE,
    NUMBER,
    POSITIVE,
    TEXT,
    Converted,
    Either,
    Fields,
    ListOf,
    Named,
    Record,
    choice,
    itself,
    whole,
)
from nestla.storage.values import CODE, COLUMN, DECLARED, EXPRESSION, MONOTONE_SPLINE, OUTCOME, SETTING

FAMILY = Either(name="family")

_LINK = TEXT(lambda family: family.link)
_PHI = SETTING(lambda family: family.phi)
_ZERO = SETTING(lambda family: family.zero)
_EXPOSURE = (EXPRESSION | None)(lambda family: family.exposure, default=None)
_SPLINE = MONOTONE_SPLINE(lambda family: family.spline)
_TYPICAL = NUMBER(lambda family: family.typical)
_HAS_SCALE = FLAG(lambda family: family.has_scale)
_BASE = FAMILY(lambda family: family.base)
_SIGMA = SETTING(lambda family: family.sigma)
_LIMIT = NUMBER | EXPRESSION | None
_LOG_SCALE_WEIGHT = POSITIVE(lambda family: family.log_scale_weight)
_QUASI = {
    "link": _LINK,
    "phi": _PHI,
    "log_scale_weight": _LOG_SCALE_WEIGHT,
    "whole": FLAG(lambda family: family.is_whole),
    "margin": NOT_NEGATIVE(lambda family: family.margin),
    "least_scale": NOT_NEGATIVE(lambda family: family.least_scale, default=0.0),
}
_LOCATION = {"link": _LINK, "sigma": _SIGMA, "sigma_floor": NOT_NEGATIVE(lambda family: family.sigma_floor)}
_SURVIVAL = {
    "link": _LINK,
    "event": (TEXT | OUTCOME)(lambda family: family.event),
    "background_hazard": (COLUMN | None)(lambda family: family.background_hazard, default=None),
    "entry": (COLUMN | None)(lambda family: family.entry),
    "typical_log_time": _TYPICAL,
    "event_intervals": ListOf(ListOf(NOT_NEGATIVE, 2, 2))(lambda family: family.grid, default=()),
}
_HAZARDS = _SURVIVAL | {"log_time_unit": NUMBER(lambda family: family.origin)}
_FRAILTY = _HAZARDS | {
    "baseline": choice("weibull", "gompertz", "exponential")(lambda family: family.baseline),
    "frailty_sd": (NOT_NEGATIVE | None)(lambda family: family.frailty_sd),
}
# A level that is neither a boolean nor a number, such as an interval, is matched by its text from now on.
_LEVEL = Converted(FLAG | NUMBER | TEXT, itself, lambda v: v if isinstance(v, Real | np.bool_) else str(v))


def _survival(kind: Any, f: Fields, **own: Any) -> Any:
    grid = f["event_intervals"]
    is_ordered = (np.diff(np.ravel(grid)) >= 0).all() and all(start < end for start, end in grid)
    require(is_ordered, "the intervals of events must be in order")
    own["background_hazard"] = f["background_hazard"]
    return kind(f["event"], entry=f["entry"], link=f["link"], typical=f["typical_log_time"], grid=grid, **own)


def _frailty(kind: type[Latent], f: Fields) -> Any:
    return _survival(kind, f, origin=f["log_time_unit"], baseline=f["baseline"], frailty_sd=f["frailty_sd"])


def _categorical(tag: str, kind: type[Ordinal | Multinomial]) -> Record:
    def build(f: Fields) -> Any:
        require(len(f["levels"]) == len(f["counts"]), "each level needs a count")
        return kind(f["levels"], link=f["link"], counts=f["counts"])

    levels, counts = ListOf(_LEVEL, 1)(lambda family: family.levels), ListOf(whole(1))(lambda family: family.counts)
    return Record(tag, kind, build, link=_LINK, levels=levels, counts=counts)


def _quasi(kind: Any, f: Fields, **own: Any) -> Any:
    learned = {"log_scale_weight": f["log_scale_weight"], "is_whole": f["whole"], "margin": f["margin"]}
    return kind(f["phi"], link=f["link"], least_scale=f["least_scale"], **learned, **own)


def _ordered_beta(f: Fields) -> OrderedBeta:
    ends = tuple(end for end, key in enumerate(("has_zeros", "has_ones")) if f[key])
    return OrderedBeta(f["phi"], link=f["link"], ends=ends)


FAMILY.add(
    Record(
        "gaussian",
        Gaussian,
        lambda f: Gaussian(f["sigma"], link=f["link"], sigma_floor=f["sigma_floor"]),
        "A sigma that has a predictor is exp(η) plus `sigma_floor` times the response's standard deviation.",
        **_LOCATION,
    ),
    Record(
        "student_t",
        StudentT,
        lambda f: StudentT(f["sigma"], f["df"], link=f["link"], sigma_floor=f["sigma_floor"]),
        **_LOCATION,
        df=SETTING(lambda family: family.df),
    ),
    STRUCTURED_GAUSSIAN,
    Record("bernoulli", Bernoulli, lambda f: Bernoulli(link=f["link"]), link=_LINK),
    Record(
        "binomial",
        Binomial,
        lambda f: Binomial(f["trials"], link=f["link"]),
        link=_LINK,
        trials=COLUMN(lambda family: family.trials),
    ),
    Record(
        "poisson", Poisson, lambda f: Poisson(link=f["link"], exposure=f["exposure"]), link=_LINK, exposure=_EXPOSURE
    ),
    Record(
        "negative_binomial",
        NegativeBinomial,
        lambda f: NegativeBinomial(f["phi"], link=f["link"], exposure=f["exposure"]),
        link=_LINK,
        exposure=_EXPOSURE,
        phi=_PHI,
    ),
    Record(
        "zero_inflated_poisson",
        ZeroInflatedPoisson,
        lambda f: ZeroInflatedPoisson(zero=f["zero"], link=f["link"], exposure=f["exposure"]),
        link=_LINK,
        exposure=_EXPOSURE,
        zero=_ZERO,
    ),
    Record(
        "zero_inflated_negative_binomial",
        ZeroInflatedNegativeBinomial,
        lambda f: ZeroInflatedNegativeBinomial(phi=f["phi"], zero=f["zero"], link=f["link"], exposure=f["exposure"]),
        link=_LINK,
        exposure=_EXPOSURE,
        phi=_PHI,
        zero=_ZERO,
    ),
    Record("gamma", Gamma, lambda f: Gamma(f["phi"], link=f["link"]), link=_LINK, phi=_PHI),
    Record("beta", Beta, lambda f: Beta(f["phi"], link=f["link"]), link=_LINK, phi=_PHI),
    Record(
        "tweedie",
        Tweedie,
        lambda f: Tweedie(f["phi"], f["power"], link=f["link"], lowest_power=f["lowest_power"]),
        link=_LINK,
        phi=_PHI,
        power=SETTING(lambda family: family.power),
        lowest_power=POSITIVE(lambda family: family.lowest_power),
    ),
    _categorical("ordinal", Ordinal),
    _categorical("multinomial", Multinomial),
    Record("hurdle_poisson", HurdlePoisson, lambda f: HurdlePoisson(link=f["link"]), link=_LINK),
    Record(
        "hurdle_negative_binomial",
        HurdleNegativeBinomial,
        lambda f: HurdleNegativeBinomial(f["phi"], link=f["link"]),
        link=_LINK,
        phi=_PHI,
    ),
    Record("hurdle_gamma", HurdleGamma, lambda f: HurdleGamma(f["phi"], link=f["link"]), link=_LINK, phi=_PHI),
    Record(
        "hurdle_lognormal",
        HurdleLogNormal,
        lambda f: HurdleLogNormal(f["sigma"], link=f["link"]),
        link=_LINK,
        sigma=_SIGMA,
    ),
    Record(
        "beta_binomial",
        BetaBinomial,
        lambda f: BetaBinomial(f["trials"], f["phi"], link=f["link"]),
        link=_LINK,
        trials=COLUMN(lambda family: family.trials),
        phi=_PHI,
    ),
    Record(
        "negative_binomial_1",
        NegativeBinomial1,
        lambda f: NegativeBinomial1(f["phi"], link=f["link"], exposure=f["exposure"]),
        link=_LINK,
        exposure=_EXPOSURE,
        phi=_PHI,
    ),
    Record(
        "com_poisson",
        COMPoisson,
        lambda f: COMPoisson(f["phi"], link=f["link"], exposure=f["exposure"]),
        link=_LINK,
        exposure=_EXPOSURE,
        phi=_PHI,
    ),
    Record(
        "quasi_poisson",
        QuasiPoisson,
        lambda f: _quasi(QuasiPoisson, f),
        "The log of phi counts `log_scale_weight` times in each row. `whole` says that the responses were counts, and "
        "`margin` is the least distance from one to an end of their range. In a row at an end, that log levels off "
        "below `least_scale`.",
        **_QUASI,
    ),
    Record(
        "quasi_binomial",
        QuasiBinomial,
        lambda f: _quasi(QuasiBinomial, f, trials=f["trials"]),
        **_QUASI,
        trials=(COLUMN | None)(lambda family: family.trials),
    ),
    Record(
        "ordered_beta",
        OrderedBeta,
        _ordered_beta,
        link=_LINK,
        phi=_PHI,
        has_zeros=FLAG(lambda family: 0 in family.ends),
        has_ones=FLAG(lambda family: 1 in family.ends),
    ),
    Record("lognormal", LogNormal, lambda f: LogNormal(f["sigma"], link=f["link"]), link=_LINK, sigma=_SIGMA),
    Record(
        "inverse_gaussian", InverseGaussian, lambda f: InverseGaussian(f["phi"], link=f["link"]), link=_LINK, phi=_PHI
    ),
    Record(
        "shash",
        Shash,
        lambda f: Shash(f["sigma"], f["skew"], f["tail"], link=f["link"], sigma_floor=f["sigma_floor"]),
        **_LOCATION,
        skew=SETTING(lambda family: family.skew),
        tail=SETTING(lambda family: family.tail),
    ),
    Record(
        "gev",
        GEV,
        lambda f: GEV(f["sigma"], f["shape"], link=f["link"], sigma_floor=f["sigma_floor"]),
        **_LOCATION,
        shape=SETTING(lambda family: family.shape),
    ),
    Record(
        "quantile",
        Quantile,
        lambda f: Quantile(
            f["probability"],
            link=f["link"],
            typical_sigma=f["typical_sigma"],
            log_scale_weight=f["log_scale_weight"],
            bandwidth=f["bandwidth"],
            tilt=f["tilt"],
            errors=f["error_quantiles"],
        ),
        "The loss is that of `probability` + `tilt`. `bandwidth` and `error_quantiles` are in units of sigma, and the "
        "latter are at normal scores from -3 to 3.",
        link=_LINK,
        probability=NUMBER(lambda family: family.probability),
        typical_sigma=POSITIVE(lambda family: family.typical_sigma),
        log_scale_weight=_LOG_SCALE_WEIGHT,
        bandwidth=POSITIVE(lambda family: family.bandwidth),
        tilt=NUMBER(lambda family: family.tilt),
        error_quantiles=ListOf(NUMBER, 25, 25)(lambda family: family.errors),
    ),
    Record(
        "truncated",
        Truncated,
        lambda f: Truncated(f["base"], f["low"], f["high"], link=f["link"]),
        link=_LINK,
        base=_BASE,
        low=_LIMIT(lambda family: family.low),
        high=_LIMIT(lambda family: family.high),
    ),
    Record(
        "censored",
        Censored,
        lambda f: Censored(f["base"], link=f["link"]),
        "Its outcome is a call of Interval.",
        link=_LINK,
        base=_BASE,
    ),
    Record(
        "custom_family",
        CustomFamily,
        lambda f: CustomFamily(
            f["name"],
            f["log_density"],
            link=f["link"],
            responses=f["support"],
            estimate=f["parameters"],
            ranges=f["ranges"],
            sampler=f["sampler"],
            distribution=f["distribution"],
        ),
        name=TEXT(lambda family: family.name),
        link=_LINK,
        support=TEXT(lambda family: family.responses),
        parameters=Named(NUMBER | DECLARED)(lambda family: family.estimate),
        ranges=Named(ListOf(NUMBER, 2, 2))(lambda family: family.ranges),
        log_density=CODE(lambda family: family.logpdf),
        sampler=(CODE | None)(lambda family: family.sampler),
        distribution=(CODE | None)(lambda family: family.distribution),
    ),
    Record(
        "weibull",
        WeibullSurv,
        lambda f: _survival(WeibullSurv, f, origin=f["log_time_unit"], shape=f["shape"]),
        "The coefficients count time in units of exp(`log_time_unit`).",
        **_HAZARDS,
        shape=SETTING(lambda family: family.shape),
    ),
    Record(
        "exponential", ExponentialSurv, lambda f: _survival(ExponentialSurv, f, origin=f["log_time_unit"]), **_HAZARDS
    ),
    Record(
        "cox",
        CoxSurv,
        lambda f: _survival(CoxSurv, f, strata=f["strata"]),
        **_SURVIVAL,
        strata=(COLUMN | None)(lambda family: family.strata),
    ),
    Record("lognormal_frailty", Latent, lambda f: _frailty(Latent, f), **_FRAILTY),
    Record("binary_lognormal_frailty", LatentBinary, lambda f: _frailty(LatentBinary, f), **_FRAILTY),
    Record(
        "royston_parmar",
        RoystonParmar,
        lambda f: _survival(RoystonParmar, f, spline=f["spline"]),
        **_SURVIVAL,
        spline=_SPLINE,
    ),
    Record(
        "survival_location_scale",
        SurvivalLocationScale,
        lambda f: _survival(SurvivalLocationScale, f, spline=f["spline"], has_scale=f["scale_varies"]),
        **_SURVIVAL,
        spline=_SPLINE,
        scale_varies=_HAS_SCALE,
    ),
    Record(
        "survival_marginal_slope",
        SurvivalMarginalSlope,
        lambda f: _survival(SurvivalMarginalSlope, f, spline=f["spline"], frailty_sd=f["frailty_sd"]),
        **_SURVIVAL,
        spline=_SPLINE,
        frailty_sd=NOT_NEGATIVE(lambda family: family.frailty_sd),
    ),
    Record(
        "transformation_normal",
        TransformationNormal,
        lambda f: TransformationNormal(
            link=f["link"], spline=f["spline"], typical=f["typical_response"], has_scale=f["scale_varies"]
        ),
        link=_LINK,
        spline=_SPLINE,
        typical_response=_TYPICAL,
        scale_varies=_HAS_SCALE,
    ),
    Record(
        "binomial_location_scale",
        BinomialLocationScale,
        lambda f: BinomialLocationScale(f["base"], link=f["link"]),
        link=_LINK,
        base=_BASE,
    ),
    Record(
        "bernoulli_marginal_slope",
        BernoulliMarginalSlope,
        lambda f: BernoulliMarginalSlope(f["base"], f["marginal_link"], f["frailty_sd"], link=f["link"]),
        link=_LINK,
        base=_BASE,
        marginal_link=choice("probit", "logit", "cloglog")(lambda family: family.marginal),
        frailty_sd=NOT_NEGATIVE(lambda family: family.frailty_sd),
    ),
    Record(
        "flexible_link",
        LinkWiggle,
        lambda f: LinkWiggle(f["base"], f["spline"], link=f["link"]),
        link=_LINK,
        base=_BASE,
        spline=_SPLINE,
    ),
)
