"""What a user may put in the slot of a precision, correlation or dispersion."""

import math
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Protocol, runtime_checkable


@runtime_checkable
class Prior(Protocol):
    """Any object with a log density on the parameter's own scale."""

    def logpdf(self, value: float) -> float: ...


class Estimate(Enum):
    """Estimate the parameter under its default name, with a start and range that suit the data."""

    ESTIMATE = "estimate"


ESTIMATE = Estimate.ESTIMATE


@dataclass(frozen=True)
class Hyperparameter:
    """Marks a value for estimation. `initial` and the bounds are on the parameter's own scale.

    `transform` is "log" or "identity" for a positive parameter and "logit" for a correlation.
    Bounds that are given are hard limits; without them the whole domain is searched.
    """

    name: str
    initial: float
    prior: Prior | None = None
    transform: str = "log"
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A hyperparameter's name")
        if self.transform not in ("log", "logit", "identity"):
            raise ValueError(f"transform must be 'log', 'logit' or 'identity', not {self.transform!r}.")
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise TypeError(f"The prior of '{self.name}' needs a logpdf(value) method.")
        floor = 0 if self.transform == "log" else -math.inf
        lower, upper = (
            default if bound is None else check_number(bound, f"A bound of '{self.name}'", floor)
            for bound, default in ((self.lower, floor), (self.upper, math.inf))
        )
        check_number(self.initial, f"The initial value of '{self.name}'", lower, upper)


Setting = float | Hyperparameter | Estimate


def check_name(value: object, what: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}.")
    if not value:
        raise ValueError(f"{what} must not be empty.")


def check_number(value: object, what: str, low: float = -math.inf, high: float = math.inf) -> float:
    """The value as a float, if it is a number strictly between the limits."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not low < float(value) < high:
        limits = [f" above {low:g}"] * (low > -math.inf) + [f" below {high:g}"] * (high < math.inf)
        raise ValueError(f"{what} must be a finite number{' and'.join(limits)}, not {value}.")
    return float(value)


def check_setting(value: object, what: str, low: float = 0, high: float = math.inf) -> None:
    if not isinstance(value, Hyperparameter | Estimate):
        check_number(value, what, low, high)
