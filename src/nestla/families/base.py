"""What every family has in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nestla.data.column import Column
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import ModelValidationError, listing
from nestla.families.links import LINKS, Link
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.jet import Jet, Value
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.parameters.scales import Scale


class Observations(NamedTuple):
    """The response of some rows. A value that is the same in all of them is a plain number."""

    y: Floats
    trials: Floats | float = 1.0
    weight: Floats | float = 1.0  # divides the dispersion
    frequency: Floats | float = 1.0  # multiplies the log density
    event: Floats | float = 1.0  # 0 if the response is censored on the right
    entry: Floats | float = 0.0  # the response was seen only because it is above this

    @property
    def copies(self) -> Value:
        """A row that counts several times is as many copies. One that counts for less than a row is one."""
        return np.maximum(self.frequency, 1.0)


class Moments(NamedTuple):
    """The response's mean and variance, and the mean weight, over the training rows."""

    mean: float
    variance: float
    weight: float


class Support(NamedTuple):
    description: str
    holds: Callable[[Observations], Mask]
    advice: str = ""
    limits: tuple[float, float] = (-np.inf, np.inf)
    is_discrete: bool = False


class AuxiliaryParameter(NamedTuple):
    """A parameter beside the mean. It can be a number, a hyperparameter or a further predictor."""

    name: str
    scale: Scale | None  # None if it can only be a predictor
    at_zero: str = ""  # what the summary says if there turns out to be none
    keyword: str | None = "noise_formula"  # that which can give it a predictor
    link: str = "log"  # from it to that predictor
    limits: tuple[float, float] | None = None  # of an estimate, if narrower than the scale's
    is_scale: bool = False  # if so, the variance of every row is about in proportion to its working variance
    trades_with_mean: bool = False  # if so it is estimated as a coefficient, so that intervals allow for it
    needs_correction: bool = False  # if so it stays a hyperparameter, whose uncertainty intervals and draws allow for
    prior_sd: float | None = None  # of one that can only be a predictor, if it is one coefficient with a normal prior
    unit: float = 1.0  # of that coefficient, in the user's terms


REALS = Support("numbers", lambda rows: np.isfinite(rows.y))
COUNTS = Support(
    "whole, non-negative counts",
    lambda rows: (rows.y >= 0) & (rows.y == np.rint(rows.y)),
    "If these are rates, model the counts and pass the log of the exposure as offset=. "
    "For other amounts use the gamma or tweedie family, and if some are negative the gaussian or student-t.",
    (0, np.inf),
    is_discrete=True,
)
POSITIVE = Support(
    "positive numbers", lambda rows: rows.y > 0, "For amounts that can be zero use the tweedie family.", (0, np.inf)
)
AMOUNTS = Support(
    "numbers that are not negative", lambda rows: rows.y >= 0, "Use the gaussian or student-t family.", (0, np.inf)
)
PROPORTIONS = Support(
    "proportions strictly between 0 and 1",
    lambda rows: (rows.y > 0) & (rows.y < 1),
    "For successes out of a number of trials use the binomial family. Otherwise move 0 and 1 "
    "inside the interval, as (y * (n - 1) + 0.5) / n does for n rows.",
    (0, 1),
)


@dataclass(frozen=True)
class Family(ABC):
    """A row's log density. It is written once, in NumPy, and differentiated by `Jet` arithmetic."""

    link: str = field(kw_only=True)

    key: ClassVar[str]  # its name in `family=`
    links: ClassVar[tuple[str, ...]]
    support: ClassVar[Support]
    means: ClassVar[tuple[float, float]] = (0, np.inf)  # which a link may fail to respect
    weights_divide_dispersion: ClassVar[bool] = False
    is_concave: ClassVar[bool] = True  # nearly enough, in η, for the posterior to have one mode
    is_jointly_concave: ClassVar[bool] = False  # in all of its predictors, if it has several
    has_intercept: ClassVar[bool] = True
    cdf_reads_one_auxiliary: ClassVar[bool] = False  # at any one response, so that their correlations do not matter
    model_class: ClassVar[str] = "standard"
    default_sampler: ClassVar[str] = "nuts"  # what method="auto" picks
    residual_kinds: ClassVar[tuple[str, ...]] = ("quantile", "deviance", "pearson", "response")
    # What to try if the residuals have the wrong shape, or a spread that changes, where the usual advice does not fit
    shape_advice: ClassVar[str] = ""
    spread_advice: ClassVar[str] = ""
    class_with_noise: ClassVar[str | None] = None  # if a `noise_formula` makes it another class

    def __post_init__(self) -> None:
        if not (isinstance(self.link, str) and self.link in self.links):
            raise ModelValidationError(
                f"The {self.key} family takes the links {listing(self.links)}, not {self.link!r}."
            )
        for auxiliary in self.auxiliaries:
            if scale := auxiliary.scale:
                check_setting(self.setting(auxiliary.name), self.field_of(auxiliary.name), scale.low, scale.high)

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        """In the order in which the other methods take them."""
        return ()

    def field_of(self, auxiliary: str) -> str:
        return auxiliary

    def setting(self, name: str) -> Setting:
        setting: Setting = getattr(self, self.field_of(name))
        return setting

    def estimating(self, names: Iterable[str] | None = None) -> Self:
        """The same family with some of its dispersions estimated, or all."""
        every = (auxiliary.name for auxiliary in self.auxiliaries if auxiliary.scale)
        return replace(self, **dict.fromkeys(map(self.field_of, every if names is None else names), ESTIMATE))  # type: ignore[arg-type]

    def with_link(self, link: str) -> Self:
        return replace(self, link=link)

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        """The family with whatever it needs to know of the training responses."""
        return self

    def read_response(self, response: Column) -> Floats:
        return response.numbers()

    def completed(self, rows: Observations, response: Column, table: Table) -> Observations:
        """The rows with their `outcomes`, read and checked."""
        return rows

    def beside_free_intercept(self) -> Self:
        """The same family for the engines, which may rely on the intercept to take up a shift of η."""
        return self

    @property
    def shifts_intercept(self) -> bool:
        """Whether users see the intercept as `index` makes it."""
        return False

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        """The `eta` that users see."""
        return eta

    @property
    def plain(self) -> "Family":
        """The family that gives the same density from the `index` alone, and its own dispersions."""
        return self

    @abstractmethod
    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        """Each row's log density, less `log_constant`."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """A response for each η. Of the rows, only their trials and weights are read."""

    @abstractmethod
    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """P(Y ≤ y), for a y that is within the support's limits, and that is whole if the support is discrete."""

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        """The probabilities between which each observation lies, under some average of `cdf`."""
        high, is_lowest = cdf(rows), rows.y <= self.support.limits[0]
        low = cdf(rows._replace(y=rows.y - ~is_lowest)) if self.support.is_discrete else high
        return np.where(is_lowest, 0, low), high

    def turning_point(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """Roughly the η at which `cdf` falls fastest, and how far η must move to change it much."""
        rows = rows._replace(y=rows.y + 0.5 * self.support.is_discrete)
        eta = self.link_function.eta(self.perfect_mean(rows))
        width = np.abs(self.log_density(rows, Jet.variable(eta, 0, 2), *auxiliaries)[0, 0]) ** -0.5
        # However wide the noise, a curved link gives one of its tails an edge.
        return eta, width if self.link == "identity" else np.fmin(width, 1)

    @property
    def scores(self) -> Floats | None:
        """If responses are read as 0, 1, 2 and so on, the numbers that stand for those in predictions."""
        return None

    def log_constant(self, rows: Observations) -> Value:
        """The part of the log density that no parameter changes, which is computed only once."""
        return 0.0

    def initial_mean(self, rows: Observations) -> Floats:
        """A mean near each response, and inside the range of every link, to start from."""
        return rows.y

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """The targets and weights of a least-squares problem whose solution is a good first guess at η."""
        targets = self.link_function.eta(self.initial_mean(rows))
        return targets, np.abs(self.log_density(rows, Jet.variable(targets, 0, 2), *auxiliaries)[0, 0])

    def perfect_mean(self, rows: Observations) -> Floats:
        """The mean that fits each response exactly, as nearly as a link can reach it."""
        return np.maximum(rows.y, self.means[0] + 1e-300 if self.link == "identity" else 1e-300)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(float(LINKS[auxiliary.link].mean(0.0)) for auxiliary in self.auxiliaries)

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        """A dispersion that has a predictor."""
        return LINKS[auxiliary.link].mean(eta)

    def deviance(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Each row's deviance: twice the log density that a perfect mean would add."""
        perfect = self.link_function.eta(self.perfect_mean(rows))
        return 2 * (self.log_density(rows, perfect, *auxiliaries) - self.log_density(rows, eta, *auxiliaries))

    def own_residuals(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> dict[str, Floats]:
        """Those of its kinds that do not set a response against its mean."""
        return {}

    @property
    def link_function(self) -> Link:
        return LINKS[self.link]

    @property
    def is_least_squares(self) -> bool:
        """Whether the log density is -½ weight (y - η)² / variance - ½ log variance."""
        return False

    @property
    def label(self) -> str:
        """Its name in a sentence."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(self).__name__)

    @property
    def title(self) -> str:
        return f"{self.label} {self.link.capitalize()}"

    @property
    def predictor_scale(self) -> str:
        """What the main predictor measures, for the label of an axis."""
        return {"identity": "mean", "log": "log mean", "logit": "log odds"}.get(self.link, self.link)

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What the family reads from a table, besides the response."""
        return ()

    @property
    def outcomes(self) -> tuple[Node, ...]:
        """Further parts of the response, which a prediction does not need."""
        return ()

    def read_trials(self, table: Table) -> Floats | float:
        return 1.0

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        """What a prediction reports with limits, on the scale of the link."""
        return {"mean": self.index(eta, *auxiliaries)}

    def expectation(self, eta: Floats, /, *auxiliaries: Value) -> Value:
        """E[y], for one trial."""
        return self.response_mean(self.predictands(eta, *auxiliaries)["mean"])

    def fitted_mean(self, eta: Floats, variance: Floats, /, *auxiliaries: Value) -> Value:
        """The declarative API's `fitted_mean` of one trial, from the posterior mean and variance of η."""
        return self.response_prediction(self.predictands(eta, *auxiliaries)["mean"], variance)

    def response_mean(self, eta: ArrayLike) -> Value:
        """The inverse of the link."""
        return self.link_function.mean(np.asarray(eta, dtype=np.float64))

    def response_prediction(self, mean: ArrayLike, variance: ArrayLike) -> Value:
        """The mean of the inverse link of a normal variable where that is simple, and otherwise a plug-in value."""
        return self.link_function.fitted_mean(np.asarray(mean, np.float64), np.asarray(variance, np.float64))
