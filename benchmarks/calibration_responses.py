"""The responses of the calibration matrix: how each family and class is drawn from η, and its true mean there."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from class_data import CLASSES
from scipy.special import expit

TIME = 1.0  # A survival model's mean is its probability of surviving this long.
HORIZON = 2.0  # the end of a restricted mean
CUTS = (-0.8, 0.8)  # An ordinal model's mean is the probability of its lowest level.

Columns = dict[str, Any]


class Response(NamedTuple):
    """`draw` and `mean` take η (n,) and the covariates, among which `v` is 0 or 1 and `z` is standard normal."""

    draw: Callable[[np.random.Generator, np.ndarray, Columns], Columns]
    mean: Callable[[np.ndarray, Columns], np.ndarray]
    options: Mapping[str, Any]
    intercept: float | None = None  # None if the model has no coefficient that is the intercept of η
    new_response: str | None = None  # "continuous" or "discrete", or None if its limits would hold nearly all values
    further: Mapping[str, float] = MappingProxyType({})  # the true coefficients of further predictors
    scale: float | None = 1.0  # the model's coefficients over those of η, or None if a learned link absorbs that
    left: str = "y"


def gaussian(sigma: float = 1.0) -> Response:
    def draw(rng, eta, columns):
        return {"y": rng.normal(eta, sigma)}

    return Response(draw, lambda eta, _: eta, {"family": "gaussian"}, 1.0, "continuous")


def student() -> Response:
    def draw(rng, eta, columns):
        return {"y": eta + rng.standard_t(4, eta.size)}

    return Response(draw, lambda eta, _: eta, {"family": "student-t"}, 1.0, "continuous")


def binomial(trials: int = 1, link: str = "logit") -> Response:
    inverse = {"logit": expit, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}[link]

    def draw(rng, eta, columns):
        return {"y": rng.binomial(trials, inverse(eta)), "trials": np.full(eta.size, trials)}

    options = {"family": "binomial", "link": link} | ({"trials": "trials"} if trials > 1 else {})
    return Response(draw, lambda eta, _: inverse(eta), options, -0.5, "discrete" if trials >= 20 else None)


def counts(intercept: float = 2.0, phi: float | None = None, zero: float = 0.0) -> Response:
    """Return Poisson counts, or with `phi` negative binomial ones, of which a share `zero` is set to zero."""

    def draw(rng, eta, columns):
        mean = np.exp(eta) * (rng.gamma(phi, 1 / phi, eta.size) if phi else 1)
        return {"y": rng.poisson(mean) * (rng.random(eta.size) >= zero)}

    family = "zero-inflated-" * bool(zero) + ("nbinomial" if phi else "poisson")
    new_response = "discrete" if intercept >= 1.5 else None
    return Response(draw, lambda eta, _: (1 - zero) * np.exp(eta), {"family": family}, intercept, new_response)


def gamma(phi: float = 3.0) -> Response:
    def draw(rng, eta, columns):
        return {"y": rng.gamma(phi, np.exp(eta) / phi)}

    return Response(draw, lambda eta, _: np.exp(eta), {"family": "gamma"}, 1.0, "continuous")


def beta(phi: float = 15.0) -> Response:
    def draw(rng, eta, columns):
        return {"y": rng.beta(expit(eta) * phi, expit(-eta) * phi).clip(1e-12, 1 - 1e-12)}

    return Response(draw, lambda eta, _: expit(eta), {"family": "beta"}, -0.3, "continuous")


def tweedie() -> Response:
    """Return a Tweedie response of power 1.5 and dispersion 1. Its atom at zero makes its limits discrete."""

    def draw(rng, eta, columns):
        return {"y": rng.gamma(rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2) / 2)}

    return Response(draw, lambda eta, _: np.exp(eta), {"family": "tweedie"}, 0.5, "discrete")


def ordinal() -> Response:
    def draw(rng, eta, columns):
        return {"y": np.digitize(rng.logistic(eta), CUTS)}

    return Response(draw, lambda eta, _: expit(CUTS[0] - eta), {"family": "ordinal"})


def whole_years() -> Response:
    """Return exponential times that are rounded up to whole years, and censored after eight."""

    def draw(rng, eta, columns):
        years = np.ceil(rng.exponential(3 * np.exp(-eta)))
        return {"exit": np.minimum(years, 8), "event": (years <= 8) * 1}

    return Response(draw, lambda eta, _: np.exp(-TIME * np.exp(eta) / 3), {}, left="Surv(exit, event)")


def with_null_predictor(response: Response, keyword: str) -> Response:
    """Return the response with a `noise_formula` or `zero_formula` in `arm`, which has no effect there either."""
    name = {"noise_formula": "scale:arm", "zero_formula": "zero:arm"}[keyword]
    return response._replace(options={**response.options, keyword: "arm"}, further={name: 0.0})


def of_class(name: str) -> Response:
    """Return one of the classes of class_data.py."""
    simulation = CLASSES[name]
    is_transformed = "transformation_normal" in simulation.options

    def table(eta, columns):
        # A class's law reads its predictor as w/2 - 0.3 where x is zero.
        return pd.DataFrame({"w": 2 * eta + 0.6, "x": 0.0, "v": columns["v"], "z": columns["z"]})

    def draw(rng, eta, columns):
        return dict(simulation.with_responses(table(eta, columns), rng).drop(columns=["w", "x", "v", "z"]))

    def mean(eta, columns):
        if simulation.is_survival or simulation.is_binary:
            return simulation.law(np.full(eta.size, TIME), table(eta, columns))
        return np.sinh(eta / 1.5) if is_transformed else eta  # a transformation-normal model predicts the median

    further = {"scale:v": 0.4} if "noise_formula" in simulation.options else {}
    further |= {"slope:v": 0.5} if "logslope_formula" in simulation.options else {}
    new_response, scale = "continuous" if simulation.left == "y" else None, simulation.slope and simulation.slope / 0.5
    return Response(draw, mean, simulation.options, None, new_response, further, scale, simulation.left)
