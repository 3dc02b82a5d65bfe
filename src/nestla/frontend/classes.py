"""This module builds a model's description from a request. Each class of model is a family and some predictors."""

from dataclasses import replace

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.integrating import require_integrable
from nestla.errors import ModelValidationError, listing, suggestion, warn
from nestla.families import FAMILIES, Bernoulli, Binomial, ExponentialSurv, WeibullSurv
from nestla.families.base import AuxiliaryParameter, Family
from nestla.families.cox import CoxSurv
from nestla.families.curves import Survival
from nestla.families.frailty import Latent, LatentBinary
from nestla.families.indexed import SCORE, BernoulliMarginalSlope, BinomialLocationScale
from nestla.families.links import LINKS
from nestla.families.transformation import (
    RoystonParmar,
    SurvivalLocationScale,
    SurvivalMarginalSlope,
    Transformation,
    TransformationNormal,
)
from nestla.formula.expressions import INTERVAL
from nestla.formula.tree import Node
from nestla.frontend.memory import in_memory
from nestla.frontend.request import Request
from nestla.frontend.responses import guess_family, with_counted_response
from nestla.frontend.restrictions import restricted
from nestla.frontend.splines import with_baseline, with_flexible_link
from nestla.frontend.survival import with_free_baseline, with_shapes_by, with_time_varying
from nestla.frontend.ties import with_grid
from nestla.model.description import Description, LinearPredictor
from nestla.parameters.parameter import Settings
from nestla.terms import Smooth
from nestla.terms.training import Training

_LAWS = {"gaussian": "probit", "logistic": "logit", "gumbel": "cloglog"}
_LAWS |= {link: link for link in _LAWS.values()}
# A covariate of a relative scale is centred if its mean is more than this many standard deviations from zero.
# A higher limit agrees with other packages more often, and a lower one keeps the scale better conditioned.
_FARTHEST_ORIGIN = 3.0
_WEIBULL_WITH_STRATA = "Each stratum has a Weibull baseline of its own, whose shape is its coefficient 'baseline:M'."
_WEIBULL_WITH_TV = "With tv() no row has a Weibull hazard, so the baseline is the spline of the Royston-Parmar model."


def require_within_reach(request: Request, rows: Source) -> None:
    """Refuse, before any pass, what cannot be done with rows that are not in memory."""
    is_plain = request.kind == "standard" and "family" in request.options and not request.further
    is_plain &= not (request.truncation or request.left.response.function == INTERVAL)
    family = choose_family(request.options["family"], request.link, request.trials) if is_plain else None
    if request.strategy:
        require_integrable(rows, family)
    if request.is_flexible:
        in_memory(rows, "A flexible link, which needs every row's predictor to place its knots,")


def describe(request: Request, observed: Source, notes: list[str]) -> Description:
    """Return the description of the requested model, and append any remarks for the summary to `notes`."""
    data = Training(observed, observed, request.frequencies, Settings({}))
    request = request.settled(data)
    if request.weights and "family" in request.options:
        is_marginal = request.kind == "bernoulli-marginal-slope"
        named = Bernoulli() if is_marginal else choose_family(request.options["family"], None, None)
        request = with_counted_response(request, observed, named, notes)
    for column in (column for column in observed.head.columns.values() if column.kind == "duration"):
        notes.append(f"'{column.name}' holds durations or clock times, which are counted in days.")
    if request.left.event:
        family: Family = replace(_survival_family(request, data, notes), background_hazard=request.background_hazard)
    else:
        family = _other_family(request, observed, notes)
        family = restricted(family, request.left.response, request.truncation, request.is_flexible)
    main = replace(request.main, stratifiers=[]) if isinstance(family, CoxSurv) else request.main
    predictors = [main.predictor(observed.head, request.graphs, None)]
    for keyword, side in request.further.items():
        slot = _parameter(request, keyword, family, observed)
        if slot is None and isinstance(family, Transformation):
            continue  # The spline's own slope already gives a constant scale.
        if slot is None:
            raise ModelValidationError(
                f"The {family.key} family has no extra zeros for {keyword}. Choose a zero-inflated or hurdle family."
                if keyword == "zero_formula"
                else f"The {family.key} family has no dispersion for {keyword} to describe."
            )
        predictor = side.predictor(observed.head, request.graphs, slot.name)
        predictors.append(predictor if slot.scale or slot.link != "log" else _relative(predictor, family))
        subject = f"{slot.link} of {slot.name}".removeprefix("identity of ")
        text = request.options.get(keyword) or request.options.get("formulas", {}).get(keyword, "the main formula")
        notes.append(f"The {subject} follows '{text}', in the terms marked '{side.prefix}'.")
    if request.score:
        _check_score(request, data)
        predictors.append(LinearPredictor((), (request.score,), SCORE.name))
    description = Description(
        request.left.response,
        family,
        tuple(predictors),
        request.weights,
        request.frequencies,
        request.priors,
        is_corrected=True,
        estimator=request.estimator,
    )
    description = with_grid(description, observed, notes)
    description = request.residuals.applied_to(description, observed, notes, request.is_flexible)
    if isinstance(family, Transformation):
        is_straight = request.kind == "weibull" and not ("timewiggle" in main.directives or main.varying)
        description = with_baseline(description, main, data, is_straight)
    if request.left.event:
        description = with_time_varying(description, request.main, data, notes)
        return with_free_baseline(with_shapes_by(description, request.main.strata))
    if request.is_flexible:
        assert isinstance(observed, Table)
        return with_flexible_link(description, request.main, observed)
    return description


def _parameter(request: Request, key: str, family: Family, observed: Source) -> AuxiliaryParameter | None:
    """Return the auxiliary parameter that a further formula is for, or None if a keyword matches none."""
    if (name := request.parameters.get(key)) is None or (isinstance(family, Transformation) and name == "sigma"):
        return next((slot for slot in family.auxiliaries if slot.keyword == key), None)
    learned = family.learned_from(request.left.response, observed, request.frequencies)  # Levels name some parameters.
    slots = {slot.name: slot for slot in learned.auxiliaries if slot.keyword or slot.takes_formula}
    if name not in slots:
        others = f"It takes one for {listing(slots)}." if slots else "It has none beside its main predictor."
        raise ModelValidationError(f"The {family.key} family has no parameter '{name}' that takes a formula. {others}")
    return slots[name]


def _survival_family(request: Request, data: Training, notes: list[str]) -> Survival:
    (exit, _, event, entry), options, main = request.left, request.options, request.main
    assert event is not None
    match request.kind:
        case "exponential":
            return ExponentialSurv(event, entry)
        case "cox":
            return CoxSurv(event, entry, main.strata)
        case "weibull" if "timewiggle" not in main.directives:
            if not (main.strata or main.varying):
                return WeibullSurv(event, entry=entry).estimating()
            notes.append(_WEIBULL_WITH_TV if main.varying else _WEIBULL_WITH_STRATA)
        case "location-scale":
            law = _LAWS[request.main.choice("survmodel", "distribution", _LAWS) or "gaussian"]
            return SurvivalLocationScale(event, entry, link=law, has_scale=_has_scale(request))
        case "marginal-slope":
            return SurvivalMarginalSlope(event, entry, options.get("frailty_sd", 0.0))
        case "latent":
            return Latent(event, entry, options.get("baseline_target", "weibull"), options.get("frailty_sd"))
        case "latent-binary":  # A single window says nothing about how the hazard changes.
            has_one_window = all(len(data.distinct(node)) == 1 for node in (exit, entry) if node)
            baseline = "exponential" if has_one_window else options.get("baseline_target", "weibull")
            return LatentBinary(event, entry, baseline, options["frailty_sd"])
    return RoystonParmar(event, entry)


def _other_family(request: Request, observed: Source, notes: list[str]) -> Family:
    if request.kind == "transformation-normal":
        return TransformationNormal(has_scale=_has_scale(request))
    link, family = request.link, request.options.get("family", "gaussian" if any(request.residuals) else None)
    if request.kind == "bernoulli-marginal-slope":
        marginal = _on_whole_line(choose_family(Bernoulli.key, link or "probit", request.trials), request.kind)
        if request.is_flexible:
            raise ModelValidationError(f"A {request.kind} model cannot have a flexible link.")
        frailty_sd = request.options.get("frailty_sd", 0.0)
        return BernoulliMarginalSlope(marginal.with_link("probit"), marginal.link, frailty_sd, link="probit")
    if family is None:
        family = guess_family(request, observed)
        notes.append(f"The {family} family was chosen from the response. Pass family= for another.")
    chosen = choose_family(family, link, request.trials)
    if isinstance(chosen, Bernoulli | Binomial) and "noise_formula" in request.further:
        return BinomialLocationScale(_on_whole_line(chosen, "binomial location-scale"), link=chosen.link)
    return chosen


def _has_scale(request: Request) -> bool:
    return "noise_formula" in request.further and bool(request.further["noise_formula"].inputs)


def _on_whole_line(family: Family, kind: str) -> Family:
    if family.link not in _LAWS:
        raise ModelValidationError(
            f"A {kind} model takes the links 'logit', 'probit' and 'cloglog', not '{family.link}'."
        )
    return family


def _relative(scale: LinearPredictor, family: Family) -> LinearPredictor:
    """Return the predictor of a relative scale, which has no intercept.

    The data say little about a binomial scale, so the linear parts of its smooths are penalised too.
    """
    has_spline = isinstance(family, Transformation)
    terms = (term.without_intercept(_FARTHEST_ORIGIN) for term in scale.terms)
    return replace(
        scale,
        terms=tuple(replace(t, double_penalty=True) if isinstance(t, Smooth) and not has_spline else t for t in terms),
    )


def _check_score(request: Request, data: Training) -> None:
    assert request.score is not None
    [(mean, sd)] = data.moments(request.score)
    if max(abs(mean), abs(sd - 1)) > max(0.1, 4 / np.sqrt(len(data.observed))):
        warn(
            f"'{request.score.text}' has mean {mean:.3g} and standard deviation {sd:.3g}, but the main formula is "
            "marginal only for a standard normal score. A transformation-normal model makes one."
        )


_BY_KEY: dict[str, type[Family]] = {family.key: family for family in FAMILIES}


def choose_family(family: object, link: str | None, trials: Node | str | None) -> Family:
    """Return the family with its link and trials. A family given by name has its auxiliary parameters estimated."""
    if link is not None and link not in LINKS:
        raise ModelValidationError(f"Unknown link '{link}'. {suggestion(link, LINKS)}")
    if not isinstance(family, Family):
        kind = _BY_KEY.get(family.lower().replace("_", "-")) if isinstance(family, str) else None
        if kind is None:
            raise ModelValidationError(f"Unknown family {family!r}. {suggestion(family, _BY_KEY)}")
        family = (Bernoulli if kind is Binomial else kind)().estimating()  # type: ignore[call-arg]
    if trials is not None:
        family = family.with_trials(trials)
    return family.with_link(link) if link else family
