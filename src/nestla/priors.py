"""Priors on hyperparameters. Any object with `logpdf(value)` on its parameter's own scale can serve as one."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from nestla.arguments import check_number
from nestla.errors import ModelValidationError

__all__ = ["GaussianPrior", "PCBYM2Phi", "PCPrecision", "Prior"]


@runtime_checkable
class Prior(Protocol):
    """Any object with a log density on the parameter's own scale."""

    def logpdf(self, value: float) -> float: ...


@dataclass(frozen=True)
class GaussianPrior:
    """A normal density with variance `1 / precision`."""

    mean: float
    precision: float

    def __post_init__(self) -> None:
        check_number(self.mean, "mean")
        check_number(self.precision, "precision", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at a value."""
        return 0.5 * (math.log(self.precision / (2 * math.pi)) - self.precision * (value - self.mean) ** 2)


@dataclass(frozen=True)
class PCPrecision:
    """The penalised-complexity prior of a precision τ, with P(1/√τ > upper_sd) = alpha.

    It is an exponential density on the standard deviation (Simpson et al. 2017).
    """

    upper_sd: float
    alpha: float

    def __post_init__(self) -> None:
        check_number(self.upper_sd, "upper_sd", 0)
        check_number(self.alpha, "alpha", 0, 1)

    def logpdf(self, value: float) -> float:
        """Return the log density at a precision."""
        if value <= 0:
            return -math.inf
        rate = -math.log(self.alpha) / self.upper_sd
        return math.log(rate / 2) - 1.5 * math.log(value) - rate / math.sqrt(value)


@dataclass(frozen=True)
class PCBYM2Phi:
    """The penalised-complexity prior of BYM2's phi, with P(phi < upper) = alpha (Riebler et al. 2016).

    Its density depends on the graph, which it takes from the effect that holds it.
    """

    upper: float = 0.5
    alpha: float = 2 / 3

    def __post_init__(self) -> None:
        check_number(self.upper, "upper", 0, 1)
        check_number(self.alpha, "alpha", 0, 1)

    def logpdf(self, value: float) -> float:
        """Raise an error, since the density is defined only with the graph of a BYM2 effect."""
        raise ModelValidationError(
            "PCBYM2Phi takes its graph from a BYM2 effect, so it can only be the prior of its phi."
        )
