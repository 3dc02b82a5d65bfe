"""Proportional hazards with a Weibull baseline."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

from nestla.errors import ModelValidationError
from nestla.families.base import AuxiliaryParameter
from nestla.families.curves import Survival
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import finite_exp
from nestla.parameters.declared import Estimate, Hyperparameter, Setting
from nestla.parameters.scales import LogVariance

_SHAPE = AuxiliaryParameter(
    "alpha", LogVariance(1), "the times say nothing of it", None, limits=(1e-3, 1e3), is_always_drawn=True
)


@dataclass(frozen=True)
class ProportionalHazards(Survival):
    """The cumulative hazard is exp(η) times a baseline that is a power of time, or nearly so.

    The engines measure time in units of a typical time. Otherwise the intercept would be strongly correlated with the
    power whenever times are far from 1.
    """

    origin: float = field(default=0.0, kw_only=True, repr=False)  # the log of that unit

    predictor_scale = "log hazard"

    def beside_free_intercept(self) -> Self:
        return replace(self, origin=self.typical)

    @property
    def shifts_intercept(self) -> bool:
        return self.origin != 0

    def power(self, *auxiliaries: Value) -> Value:
        return 1.0

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        return eta - self.power(*auxiliaries) * self.origin

    def standardised(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return eta + self.power(*auxiliaries) * (u - self.origin)


@dataclass(frozen=True)
class Weibull(ProportionalHazards):
    """The base class of the Weibull family and of the exponential, which has no shape parameter."""

    def log_likelihood(self, u: Floats, event: Value, exposure: Value, eta: Value, /, *shape: Value) -> Value:
        level = self.standardised(u, eta, *shape)
        return (level + np.log(self.power(*shape))) * event - finite_exp(level) * exposure

    def expectation(self, eta: Floats, /, *shape: Value) -> Value:
        alpha = self.power(*shape)
        return np.exp(gammaln(1 + 1 / alpha) + self.origin - eta / alpha)

    def fitted_mean(self, eta: Floats, variance: Floats, /, *shape: Value) -> Value:
        return self.expectation(eta, *shape)

    def response_mean(self, eta: ArrayLike) -> Value:
        """Return the expected time to the event, from time zero."""
        shape = [self.setting(auxiliary.name) for auxiliary in self.auxiliaries]
        if any(isinstance(value, Hyperparameter | Estimate) for value in shape):
            raise ModelValidationError("The mean time needs a shape that is a number.")
        return replace(self, origin=0.0).expectation(np.asarray(eta, dtype=np.float64), *shape)

    def response_prediction(self, mean: ArrayLike, variance: ArrayLike) -> Value:
        return self.response_mean(mean)

    @property
    def label(self) -> str:
        return type(self).__name__.removesuffix("Surv")


@dataclass(frozen=True)
class WeibullSurv(Weibull):
    """A time whose cumulative hazard is t^shape · exp(η), so that exp(β) is a hazard ratio.

    `event` names a column that is 1 for an event and 0 for right censoring, and `entry` one of left-truncation times.
    """

    shape: Setting = 1.0
    entry: str | Node | None = None

    key = "weibullsurv"
    special_cases = (("exponentialsurv", 0),)
    auxiliaries = (_SHAPE,)

    def field_of(self, auxiliary: str) -> str:
        return "shape"

    def power(self, *auxiliaries: Value) -> Value:
        return auxiliaries[0]

    @property
    def has_free_shape(self) -> bool:
        return isinstance(self.shape, Hyperparameter | Estimate)

    @property
    def allows_event_at_zero(self) -> bool:
        return self.shape == 1


@dataclass(frozen=True)
class ExponentialSurv(Weibull):
    """A time with the constant hazard exp(η). `event` and `entry` are as in `WeibullSurv`."""

    entry: str | Node | None = None

    key = "exponentialsurv"
    has_free_shape, allows_event_at_zero = False, True
