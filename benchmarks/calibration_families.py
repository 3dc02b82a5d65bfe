"""The calibration designs of the further families, and of censored and truncated responses."""

from collections.abc import Callable
from functools import partial

import calibration_layouts as layouts
import family_draws as draws
import numpy as np
from calibration_responses import CUTS, Response, with_null_predictor
from scipy import stats
from scipy.special import expit, ndtr, softmax

import nestla

_ZERO, _PHI = 0.3, 4.0


def of(family: object, draw: Callable, mean: Callable, intercept: float | None, new: str | None, **options) -> Response:
    """Return a response from a function of a generator and η that draws it, and one of η that gives its mean."""
    options = {"family": family, **options}
    return Response(lambda rng, eta, _: {"y": draw(rng, eta)}, lambda eta, _: mean(eta), options, intercept, new)


def hurdle(kind: str) -> Response:
    def law(eta):
        return draws.PAST_A_HURDLE[kind](np.exp(eta), _PHI)

    def draw(rng, eta):
        return draws.above(rng, law(eta)) * (rng.random(eta.size) > _ZERO)

    return of(f"hurdle-{kind}", draw, lambda eta: (1 - _ZERO) * law(eta).mean() / law(eta).sf(0), 1.5, "discrete")


def with_trials(family: str, trials: int = 20) -> Response:
    def draw(rng, eta, columns):
        chance = rng.beta(2 * _PHI * expit(eta), 2 * _PHI * expit(-eta))
        return {"y": rng.binomial(trials, chance), "trials": np.full(eta.size, trials)}

    return Response(draw, lambda eta, _: expit(eta), {"family": family, "trials": "trials"}, -0.3, "discrete")


def linear_variance(family: str, intercept: float) -> Response:
    new_response = "discrete" if intercept >= 1.5 else None
    return of(family, lambda rng, eta: rng.negative_binomial(np.exp(eta) / 1.5, 0.4), np.exp, intercept, new_response)


def ordered_beta(cuts: tuple[float, float] = (-2.0, 3.0)) -> Response:
    def mean(eta):
        return expit(eta - cuts[1]) + (expit(eta - cuts[0]) - expit(eta - cuts[1])) * expit(eta)

    return of("ordered-beta", partial(draws.ordered_beta, phi=10, cuts=cuts), mean, -0.3, None)


def multinomial() -> Response:
    """Return three classes, of which the third has half the second's predictor. The mean is the first's chance."""

    def odds(eta):
        return np.outer([0, 1, 0.5], eta)

    found = of(
        "multinomial",
        lambda rng, eta: rng.gumbel(odds(eta)).argmax(0),
        lambda eta: softmax(odds(eta), 0)[0],
        None,
        None,
    )
    return found._replace(scale=None, further={"1:w": 0.5, "2:w": 0.25, "1:arm": 0.0, "2:arm": 0.0})


def located(family: object, errors: Callable, shift: float, new: str | None = "continuous", **options) -> Response:
    """Return η plus errors, which are a function of uniform draws. The predicted mean is η plus `shift`."""
    return of(family, lambda rng, eta: eta + errors(rng.random(eta.size)), lambda eta: eta + shift, 1.0, new, **options)


def shash() -> Response:
    def errors(shares):
        return draws.shash(stats.norm.ppf(shares), 0.4, 0.8)

    return located("shash", errors, errors((np.arange(100_000) + 0.5) / 100_000).mean())


def quantile(probability: float, law: stats.rv_continuous) -> Response:
    return located(nestla.Quantile(probability), lambda shares: law.ppf(shares) - law.ppf(probability), 0.0, None)


def tobit() -> Response:
    """Return normal responses of which those below 0.5 are known only to be so."""

    def draw(rng, eta, columns):
        y = rng.normal(eta)
        return {"y": y, "low": np.where(y > 0.5, y, np.nan), "high": np.maximum(y, 0.5)}

    return Response(draw, lambda eta, _: eta, {"family": "gaussian"}, 1.0, "continuous", left="Interval(low, high)")


def zero_truncated() -> Response:
    def mean(eta):
        return np.exp(eta) / -np.expm1(-np.exp(eta))

    return of(
        "poisson", lambda rng, eta: draws.above(rng, stats.poisson(np.exp(eta))), mean, 0.5, None, truncation=(0, None)
    )


_GEV = stats.genextreme(-0.15)
# Each has the number of rows of its small design.
_RESPONSES = {
    **{f"hurdle-{kind}": (hurdle(kind), 50) for kind in draws.PAST_A_HURDLE},
    "beta-binomial": (with_trials("beta-binomial"), 30),
    "nbinomial1": (linear_variance("nbinomial1", 2.0), 30),
    "com-poisson": (
        of("com-poisson", lambda rng, eta: draws.com_poisson(rng, np.exp(eta), 0.4), np.exp, 1.5, "discrete"),
        24,
    ),
    "quasipoisson": (linear_variance("quasipoisson", 2.0), 24),
    "quasibinomial": (with_trials("quasibinomial"), 24),
    "ordered-beta": (ordered_beta(), 60),
    "lognormal": (
        of("lognormal", lambda rng, eta: rng.lognormal(eta, 0.6), lambda eta: np.exp(eta + 0.18), 1.0, "continuous"),
        14,
    ),
    "inverse-gaussian": (
        of("inverse-gaussian", lambda rng, eta: rng.wald(np.exp(eta), 15), np.exp, 1.0, "continuous"),
        24,
    ),
    "ordinal-probit": (
        of(
            "ordinal",
            lambda rng, eta: np.digitize(rng.normal(eta), CUTS),
            lambda eta: ndtr(CUTS[0] - eta),
            None,
            None,
            link="probit",
        ),
        40,
    ),
    "multinomial": (multinomial(), 90),
    "shash": (shash(), 100),
    "gev": (located("gev", _GEV.ppf, _GEV.mean()), 60),
    "quantile-0.9": (quantile(0.9, stats.norm()), 150),
    "tobit": (tobit(), 40),
    "zero-truncated": (zero_truncated(), 30),
}
_WITHOUT = {"multinomial": ("test of arm",)}  # Its classes each have a test of their own.

# At these intercepts, the estimates of the mean and of the dispersion are strongly correlated.
_ENTANGLED = {"beta-binomial": -2.0, "nbinomial1": -0.5, "hurdle-nbinomial": 1.0, "gev": 1.0, "tobit": 0.0}


def designs(design: Callable) -> dict:
    """Return the designs by name, given the class of a design."""
    found = {}
    for name, (response, count) in _RESPONSES.items():
        without = _WITHOUT.get(name, ())
        found[f"families/{name}/few-rows"] = design(partial(layouts.rows, count), response, without=without)
        grouped = with_null_predictor(response, "zero_formula") if name.startswith("hurdle") else response
        found[f"families/{name}/groups"] = design(partial(layouts.groups, 20, 10, sd=0.5), grouped, without=without)
    for name, intercept in _ENTANGLED.items():
        response = with_null_predictor(_RESPONSES[name][0]._replace(intercept=intercept), "noise_formula")
        found[f"families/{name}/further"] = design(partial(layouts.rows, 300), response)
    found["families/quasipoisson/low-counts"] = design(
        partial(layouts.rows, 200), linear_variance("quasipoisson", -1.0)
    )
    found["families/quantile-0.5/smooth"] = design(
        partial(layouts.smooth, 200, 2.0, null=False), quantile(0.5, stats.gamma(2))
    )
    return found
