"""The values other than numbers that a user can give to a family or term: hyperparameters and functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from nestla.arguments import check_choice, check_name, check_number
from nestla.errors import ArgumentTypeError, ModelValidationError
from nestla.priors import Prior


class Estimate(Enum):
    """Estimate the parameter under its default name, with a start and range that suit the data."""

    ESTIMATE = "estimate"


ESTIMATE = Estimate.ESTIMATE


@dataclass(frozen=True)
class Hyperparameter:
    """Marks a value for estimation. `initial` and the bounds are on the parameter's own scale.

    `transform` is "log" or "identity" for a positive parameter and "logit" for a correlation.
    Bounds that are given are hard limits; without them the whole domain is searched.

    Reaching a bound gives a warning. Under integration, one without a `prior` is uniform between its bounds, on the log
    scale for "log". They then default to `initial` over and times 1,000, and a warning says if one shapes the
    posterior.
    """

    name: str
    initial: float
    prior: Prior | None = None
    transform: str = "log"
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A hyperparameter's name")
        check_choice(self.transform, "transform", ("log", "logit", "identity"))
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise ArgumentTypeError(f"The prior of '{self.name}' needs a logpdf(value) method.")
        floor = 0 if self.transform == "log" else -math.inf
        lower, upper = (
            default if bound is None else check_number(bound, f"A bound of '{self.name}'", floor)
            for bound, default in ((self.lower, floor), (self.upper, math.inf))
        )
        check_number(self.initial, f"The initial value of '{self.name}'", lower, upper)


Setting = float | Hyperparameter | Estimate


def check_setting(value: object, what: str, low: float = 0, high: float = math.inf) -> None:
    if not isinstance(value, Hyperparameter | Estimate):
        check_number(value, what, low, high)


class Code:
    """A user's function. A saved model holds no code and keeps only the description, while pickle keeps both."""

    def __init__(self, function: Callable[..., Any] | None, description: str) -> None:
        if not (function is None or callable(function)):
            raise ArgumentTypeError(f"The {description} must be a function, not {function!r}.")
        self.function, self.description = function, description

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def __call__(self, *arguments: Any) -> Any:
        if self.function is None:
            raise ModelValidationError(
                f"The {self.description} is code, which was not saved with the model. "
                "Fit the model again, or keep it with pickle."
            )
        return self.function(*arguments)
