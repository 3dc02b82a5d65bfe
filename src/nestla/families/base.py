"""What every family has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nestla.arrays import Floats, Mask
from nestla.calculus.jet import Value
from nestla.data.table import Table
from nestla.errors import ModelValidationError, listing
from nestla.families.links import LINKS, Link
from nestla.parameters.declared import check_setting
from nestla.parameters.scales import LogVariance
from nestla.syntax.tree import Node


class Observations(NamedTuple):
    """The response of some rows. A value that is the same in all of them is a plain number."""

    y: Floats
    trials: Floats | float = 1.0
    weight: Floats | float = 1.0  # divides the dispersion
    frequency: Floats | float = 1.0  # multiplies the log density


class Moments(NamedTuple):
    """The response's mean and variance, and the mean weight, over the training rows."""

    mean: float
    variance: float
    weight: float


class Support(NamedTuple):
    description: str
    holds: Callable[[Observations], Mask]
    advice: str = ""


class Dispersion(NamedTuple):
    """A parameter beside the mean. It can be a number, a hyperparameter or a second predictor."""

    name: str
    scale: LogVariance
    at_zero: str  # what the summary says if there turns out to be none


REALS = Support("numbers", lambda rows: np.isfinite(rows.y))
COUNTS = Support(
    "whole, non-negative counts",
    lambda rows: (rows.y >= 0) & (rows.y == np.rint(rows.y)),
    "If these are rates, model the counts and pass the log of the exposure as offset=. "
    "For other amounts use the gaussian or gamma family.",
)


@dataclass(frozen=True)
class Family(ABC):
    """A row's log density. It is written once, in NumPy, and differentiated by `Jet` arithmetic."""

    link: str = field(kw_only=True)

    key: ClassVar[str]  # its name in `family=`
    links: ClassVar[tuple[str, ...]]
    support: ClassVar[Support]
    dispersions: ClassVar[tuple[Dispersion, ...]] = ()  # each is also a field
    means: ClassVar[tuple[float, float]] = (0, np.inf)  # which a link may fail to respect
    weights_divide_dispersion: ClassVar[bool] = False
    class_with_noise: ClassVar[str] = "standard"  # its `model_class` with a `noise_formula`

    def __post_init__(self) -> None:
        if self.link not in self.links:
            raise ModelValidationError(
                f"The {self.key} family takes the links {listing(self.links)}, not {self.link!r}."
            )
        for dispersion in self.dispersions:
            check_setting(getattr(self, dispersion.name), dispersion.name)

    @abstractmethod
    def log_density(self, rows: Observations, eta: Value, /, *dispersions: Value) -> Value:
        """Each row's log density, less `log_constant`."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *dispersions: Value) -> Value:
        """A response for each η. Of the rows, only their trials and weights are read."""

    def log_constant(self, rows: Observations) -> Value:
        """The part of the log density that no parameter changes, which is computed only once."""
        return 0.0

    def rough_mean(self, rows: Observations) -> Floats:
        """A mean near each response, and inside the range of every link, to start from."""
        return rows.y

    def perfect_mean(self, rows: Observations) -> Floats:
        """The mean that fits each response exactly, as nearly as a link can reach it."""
        return np.maximum(rows.y, 1e-300)

    def rough_dispersions(self, moments: Moments) -> tuple[float, ...]:
        return (1.0,) * len(self.dispersions)

    def dispersion_from(self, eta: Value, moments: Moments) -> Value:
        """The first dispersion, where a `noise_formula` gives it a predictor."""
        return np.exp(eta)

    def deviance(self, rows: Observations, eta: Floats, /, *dispersions: Value) -> Value:
        """Each row's deviance: twice the log density that a perfect mean would add."""
        perfect = self.link_function.eta(self.perfect_mean(rows))
        return 2 * (self.log_density(rows, perfect, *dispersions) - self.log_density(rows, eta, *dispersions))

    @property
    def link_function(self) -> Link:
        return LINKS[self.link]

    @property
    def is_least_squares(self) -> bool:
        """Whether the log density is -½ weight (y - η)² / variance - ½ log variance."""
        return False

    @property
    def title(self) -> str:
        return f"{type(self).__name__} {self.link.capitalize()}"

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What the family reads from a table, besides the response."""
        return ()

    def read_trials(self, table: Table) -> Floats | float:
        return 1.0

    def response_mean(self, eta: ArrayLike) -> Value:
        """E[y | η], for one trial."""
        return self.link_function.mean(np.asarray(eta, dtype=np.float64))

    def response_prediction(self, mean: ArrayLike, variance: ArrayLike) -> Value:
        """The `fitted_mean` of one trial, from the posterior mean and variance of η."""
        return self.link_function.fitted_mean(np.asarray(mean, np.float64), np.asarray(variance, np.float64))
