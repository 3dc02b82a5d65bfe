"""Maps between a hyperparameter's own scale and its working coordinate θ, which ranges over the real line."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import logit

from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import expit


@dataclass(frozen=True)
class LogVariance:
    """θ is the log of a variance, and the user sees `unit · exp(θ / power)`: an sd for power 2, a precision for -1."""

    power: float
    unit: float = 1.0
    # whether to optimise in θ, where its ridge with another parameter is straight
    steps_in_logs: bool = field(default=False, compare=False)

    low: ClassVar[float] = 0.0
    high: ClassVar[float] = math.inf
    transforms: ClassVar[tuple[str, ...]] = ("log", "identity")

    def natural(self, theta: Value) -> Value:
        return np.exp(theta / self.power) * self.unit

    def working(self, value: float) -> float:
        return self.power * math.log(value / self.unit)

    def limits(self, typical: float) -> tuple[float, float]:
        """Return bounds on θ that are wide enough to stand for zero and infinity."""
        return typical - 50, typical + 40


@dataclass(frozen=True)
class Interval:
    """θ is the logit of the parameter's place in an interval."""

    low: float
    high: float

    transforms: ClassVar[tuple[str, ...]] = ("logit",)

    def natural(self, theta: Value) -> Value:
        return expit(theta) * (self.high - self.low) + self.low

    def working(self, value: float) -> float:
        return float(logit((value - self.low) / (self.high - self.low)))

    def limits(self, typical: float) -> tuple[float, float]:
        return self.working(self.low + 1e-6), self.working(self.high - 1e-6)

    def log_stretch(self, theta: float) -> float:
        """Return the log derivative of the parameter in the value that θ is the logit of, if those two differ."""
        return 0.0


@dataclass(frozen=True)
class SpacedCorrelation(Interval):
    """The parameter is a correlation at a lag of 1, and θ is that of the correlation across a `spacing` of the times.

    The two have the same sign.
    """

    spacing: int

    def natural(self, theta: Value) -> Value:
        spaced = super().natural(theta)
        return spaced * (spaced * spaced + 1e-300) ** (0.5 / self.spacing - 0.5)

    def working(self, value: float) -> float:
        return super().working(math.copysign(abs(value) ** self.spacing, value))

    def limits(self, typical: float) -> tuple[float, float]:
        return CORRELATION.limits(typical)

    def log_stretch(self, theta: float) -> float:
        return (1 / self.spacing - 1) * math.log(abs(super().natural(theta)) + 1e-300) - math.log(self.spacing)


@dataclass(frozen=True)
class Decay(Interval):
    """The parameter is the correlation exp(-1 / range) at a distance of 1, and θ is the log of range / `gap`.

    That is the logit of range / (range + gap), which does not depend on the unit of time as the correlation does.
    """

    gap: float

    def natural(self, theta: Value) -> Value:
        return np.exp(np.exp(-theta) / -self.gap)

    def working(self, value: float) -> float:
        return -math.log(-self.gap * math.log(max(value, 1e-300)))

    def limits(self, typical: float) -> tuple[float, float]:
        return -20.0, 14.0

    def log_stretch(self, theta: float) -> float:
        return 2 * float(np.logaddexp(0, -theta)) - math.exp(-theta) / self.gap - math.log(self.gap)


@dataclass(frozen=True)
class Unbounded:
    """The parameter is any real number, and θ is that number in multiples of `unit`."""

    unit: float = 1.0

    low: ClassVar[float] = -math.inf
    high: ClassVar[float] = math.inf
    transforms: ClassVar[tuple[str, ...]] = ("identity",)

    def natural(self, theta: Value) -> Value:
        return theta * self.unit

    def working(self, value: float) -> float:
        return value / self.unit

    def limits(self, typical: float) -> tuple[float, float]:
        """Return bounds on θ that are wide enough to stand for infinity."""
        return typical - 1e4, typical + 1e4


Scale = LogVariance | Interval | Unbounded

STANDARD_DEVIATION = LogVariance(2)
PRECISION = LogVariance(-1)
CORRELATION = Interval(-1, 1)
