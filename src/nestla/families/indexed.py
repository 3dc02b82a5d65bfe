"""Families that evaluate a base family at an index q, which is a function of several predictors."""

from dataclasses import dataclass, field
from itertools import chain, islice, repeat

import numpy as np

from nestla.families.base import AuxiliaryParameter, Family, Moments, Observations
from nestla.families.links import LINKS
from nestla.families.wrapper import Derived, of_base
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value, value_of
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.special import normal_quantile_of_log
from nestla.numerics.calculus.splines import MonotoneSpline

SCALE = AuxiliaryParameter("sigma", None, "the responses do not bound it")
SLOPE = AuxiliaryParameter("slope", None, "the responses do not bound it", "logslope_formula", "identity")
SCORE = AuxiliaryParameter("score", None, "", None, "identity")  # its predictor is only an offset


@dataclass(frozen=True)
class Indexed(Derived):
    """A `base` family evaluated at `index`, which reads its `own` auxiliary parameters. The base's follow those."""

    title, predictor_scale = of_base("title"), "index"

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return *self.own, *self.base.auxiliaries

    def _plain(self, eta: Value, auxiliaries: tuple[Value, ...]) -> tuple[Value, ...]:
        return self.index(eta, *auxiliaries), *auxiliaries[len(self.own) :]

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.base.log_density(rows, *self._plain(eta, auxiliaries))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.draw(rng, rows, *self._plain(eta, auxiliaries))

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.cdf(rows, *self._plain(eta, auxiliaries))

    def deviance(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return self.base.deviance(rows, *self._plain(eta, auxiliaries))

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        return self.base.pilot(rows, *auxiliaries[len(self.own) :])

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *super().initial_auxiliaries(moments)[: len(self.own)], *self.base.initial_auxiliaries(moments)

    @property
    def plain(self) -> Family:
        return self.base


@dataclass(frozen=True)
class BinomialLocationScale(Indexed):
    """A binomial family with the index q = η/σ, in which σ has a predictor of its own."""

    own = (SCALE,)
    model_class, default_sampler = "binomial location-scale", "laplace"

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        return eta / auxiliaries[0]


@dataclass(frozen=True)
class BernoulliMarginalSlope(Indexed):
    """A probit regression on a standard normal score.

    The intercept is set so that the probability, averaged over the score, is the inverse `marginal` link of η.
    """

    marginal: str = "probit"
    frailty_sd: float = 0.0

    own = (SLOPE, SCORE)
    model_class, default_sampler = "bernoulli marginal-slope", "laplace"

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        if self.marginal != "probit":  # use the smaller tail probability, which keeps its precision
            link, is_low = LINKS[self.marginal], value_of(eta) < 0
            tail = normal_quantile_of_log(where(is_low, link.log_mean(eta), link.log_complement(eta)))
            eta = tail * np.where(is_low, 1.0, -1.0)
        return conditional_on_score(eta, auxiliaries[0], auxiliaries[1], self.frailty_sd)[0]

    @property
    def title(self) -> str:
        return f"Binomial {self.marginal.capitalize()}"


def conditional_on_score(marginal: Value, slope: Value, score: Value, frailty_sd: float) -> tuple[Value, Value]:
    """Return the probit at a given score, such that the probit of the average probability is `marginal`.

    The second result is the log of its derivative in `marginal`.
    """
    slope = slope / np.hypot(1, frailty_sd)
    log_stretch = 0.5 * np.log1p(np.square(slope))
    return marginal * np.exp(log_stretch) + slope * score, log_stretch


@dataclass(frozen=True)
class LinkWiggle(Indexed):
    """A flexible link, with the index q = c + Σ exp(ωⱼ) Rⱼ(η) for rising splines Rⱼ that vanish at the anchor c.

    One ω is fixed at zero, which identifies the scale of η.
    """

    spline: MonotoneSpline = field(repr=False)

    @property
    def pinned(self) -> int:
        """Return the position of the ω that is fixed at zero."""
        return int(self.spline.functions(np.array(self.spline.anchor)).argmax())

    @property
    def own(self) -> tuple[AuxiliaryParameter, ...]:
        template = AuxiliaryParameter("", None, "the responses do not bound it", None)
        return tuple(template._replace(name=f"the link's slope {j}") for j in range(1, self.spline.size))

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        slopes = list(auxiliaries[: self.spline.size - 1])
        slopes.insert(self.pinned, 1.0)
        count = eta.order + 1 if isinstance(eta, Jet) else 1
        series = [np.moveaxis(part, -1, 0) for part in islice(self.spline.series(value_of(eta), 1), count)]
        terms = (
            slope * (eta.compose(lambda _, own=own: chain(own, repeat(0.0))) if count > 1 else own[0])
            for slope, *own in zip(slopes, *series, strict=True)
        )
        return sum(terms, self.spline.anchor)
