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
