"""The base class of all families.

Unless a method says otherwise, it works elementwise. The response, `eta` and each auxiliary parameter are numbers or
arrays that broadcast against (n,), and the result has their common shape. A `Value` may also be a `Jet`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from nestla.arguments import check_name
from nestla.data.column import Column
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import DataContractError, ModelValidationError, UnsupportedEngineError, listing
from nestla.families.links import LINKS, LevelledLog, Link, ScaledLogit
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats, Ints, Mask, snapped
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.probabilities import Tails
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.parameters.scales import Scale
from nestla.priors import Prior


class Observations(NamedTuple):
    """The responses of n rows. Each field has shape (n,), or is a number if it is the same in every row."""

    y: Floats
    trials: Floats | float = 1.0
    weight: Floats | float = 1.0  # divides the dispersion
    frequency: Floats | float = 1.0  # multiplies the log density
    event: Floats | float = 1.0  # 0 if the response is censored on the right
    entry: Floats | float = 0.0  # the point of left truncation
    earliest: Floats | float = 0.0  # with a grid of times, an event fell after this, or at y if the two are equal
    sampling_weight: Floats | float = 1.0  # the factor of `frequency` that does not stand for more rows
    visit: Floats | float = 0.0  # the number of the visit, if each has a variance of its own
    background: Floats | float = 0.0  # the known hazard at y, to which a survival model adds
    lower: Floats | float = 0.0  # if this is below `upper`, the response is known only to lie from one to the other
    upper: Floats | float = 0.0

    @property
    def copies(self) -> Value:
        """Return how many observations each row stands for: its frequency, but at least one."""
        return np.maximum(self.frequency, 1.0)


class Moments(NamedTuple):
    """The response's mean and variance, and the mean weight, over the training rows."""

    mean: float
    variance: float
    weight: float


class PilotFit(NamedTuple):
    """What a pilot fit says of n training rows, which on long data are a sample. Each array has shape (n,)."""

    rows: Observations
    eta: Floats  # the main predictor
    left_out: Floats  # what that would be without the row itself
    variance: Floats  # of η
    auxiliaries: list[Floats]
    edf: float
    count: float  # type: ignore[assignment]  # the sum of the frequencies of all rows
    is_penalised: bool  # whether any term has a variance or a smoothing parameter


class Support(NamedTuple):
    """The values that a family's response can take, and the advice to give for any others."""

    description: str
    holds: Callable[[Observations], Mask]
    advice: str = ""
    limits: tuple[float, float] = (-np.inf, np.inf)
    is_discrete: bool = False

    def has_mass_at(self, limit: float) -> bool:
        """Return whether a response can equal one of the `limits`."""
        return bool(np.isfinite(limit) and self.holds(Observations(np.full(1, limit))).all())


class AuxiliaryParameter(NamedTuple):
    """A parameter beside the mean, such as a dispersion, a shape or a cutpoint.

    It can be a fixed number, a hyperparameter or a further predictor.
    """

    name: str
    scale: Scale | None  # None if it can only be a predictor
    at_zero: str = ""  # what the summary says if the estimate is at its boundary
    keyword: str | None = "noise_formula"  # the argument of `fit` that gives it a predictor
    link: str = "log"  # maps the parameter to that predictor
    limits: tuple[float, float] | None = None  # bounds on its estimate, if narrower than the scale's
    is_scale: bool = False  # whether every row's variance is roughly proportional to exp(θ)
    trades_with_mean: bool = False  # whether to estimate it as a coefficient, so that intervals allow for it
    is_always_drawn: bool = False  # whether intervals and draws are corrected for its uncertainty
    prior_sd: float | None = None  # the sd of its normal prior, if it is a single coefficient
    unit: float = 1.0  # the unit of that coefficient, on the user's scale
    takes_formula: bool = False  # whether `formulas=` can give it a predictor, although it has no `keyword`
    prior: Prior | None = None  # what keeps its estimate from running off on few rows, unless the user gives another
    column: Node | None = None  # if it is known in each row, the expression that gives it

    @property
    def link_function(self) -> Link:
        """Return the link to its predictor, which keeps it within its range and any `limits`."""
        if self.scale and self.link == "logit":
            return ScaledLogit(*self.limits or (self.scale.low, self.scale.high))
        return LevelledLog(*self.limits) if self.limits and self.link == "log" else LINKS[self.link]


class Dependence(Protocol):
    """How the n rows of one table depend on each other. Only the family's own likelihood reads more of it than this."""

    def links(self, entries: sparse.csr_array) -> tuple[Ints, Ints]:
        """Return the rows and columns of the entries that the dependence adds to XᵀWX, among q sparse coefficients.

        `entries` (n, q) is positive where a row has a coefficient.
        """


REALS = Support("numbers", lambda rows: np.isfinite(rows.y))
COUNTS = Support(
    "whole, non-negative counts",
    lambda rows: (rows.y >= 0) & (rows.y == np.rint(rows.y)),
    "If these are rates, give their exposure as weights=, or model the counts with its log as offset=. "
    "For other amounts use the quasipoisson, gamma or tweedie family, and if some are negative the gaussian.",
    (0, np.inf),
    is_discrete=True,
)
POSITIVE = Support(
    "positive numbers",
    lambda rows: rows.y > 0,
    "For amounts that can be zero use the tweedie, hurdle-gamma or hurdle-lognormal family, and if some are negative "
    "the gaussian or shash.",
    (0, np.inf),
)
AMOUNTS = Support(
    "numbers that are not negative", lambda rows: rows.y >= 0, "Use the gaussian or student-t family.", (0, np.inf)
)
PROPORTIONS = Support(
    "proportions strictly between 0 and 1",
    lambda rows: (rows.y > 0) & (rows.y < 1),
    "For successes out of a number of trials use the binomial family, and for other proportions that can be exactly "
    "0 or 1 the ordered-beta. Divide percentages by 100.",
    (0, 1),
)


def check_column(column: object, role: str) -> None:
    if not isinstance(column, Node):
        check_name(column, f"{role}, the name of a column,")


def expressions(*columns: str | Node | None) -> tuple[Node, ...]:
    """Return those of some columns that are given, with each name made an expression."""
    return tuple(each if isinstance(each, Node) else name(each) for each in columns if each)


def numeric(response: Column) -> Floats:
    """Return a response as numbers (n,), or raise an error that names the families of labels."""
    try:
        return response.numbers()
    except DataContractError as error:
        advice = "For categories use the multinomial or ordinal family."
        if len(labels := response.distinct()) == 2:
            advice = f"For a binary response name the event, as in {response.name} == '{labels[1]}' ~ ..."
        raise DataContractError(f"{error} {advice}") from None


@dataclass(frozen=True)
class Family(ABC):
    """A family states one row's log density, in NumPy. `Jet` arithmetic gives its derivatives."""

    link: str = field(kw_only=True)

    key: ClassVar[str]  # its name in `family=`
    links: ClassVar[tuple[str, ...]]
    support: ClassVar[Support]
    means: ClassVar[tuple[float, float]] = (0, np.inf)  # the valid range of the mean, which a link may leave
    weights_divide_dispersion: ClassVar[bool] = False
    is_concave: ClassVar[bool] = True  # whether the log density is concave enough in η for the posterior to be unimodal
    is_jointly_concave: ClassVar[bool] = False  # whether it is concave in all of its predictors together
    # Whether the expected information between η and the auxiliary parameters is zero (Cox and Reid 1987)
    is_orthogonal: ClassVar[bool] = False
    # Whether the mean can run off with a dispersion, to a limit at which the likelihood is level. REML rewards that.
    has_level_ridge: ClassVar[bool] = False
    has_intercept: ClassVar[bool] = True
    # The keys of the families that this one contains, each with how many parameters are then on their boundary
    special_cases: ClassVar[tuple[tuple[str, int], ...]] = ()
    has_likelihood: ClassVar[bool] = True  # False if `log_density` is only minus a loss, with no distribution behind it
    is_partial: ClassVar[bool] = False  # whether the likelihood is a partial one, which leaves a baseline free
    is_ordered: ClassVar[bool] = True  # whether one response can be called larger than another
    cdf_reads_one_auxiliary: ClassVar[bool] = False  # whether `cdf` reads only one auxiliary parameter in each row
    model_class: ClassVar[str] = "standard"
    default_sampler: ClassVar[str] = "nuts"  # what method="auto" picks
    residual_kinds: ClassVar[tuple[str, ...]] = ("quantile", "deviance", "pearson", "response")
    # These replace the usual advice when the residuals have the wrong shape, or a spread that changes.
    shape_advice: ClassVar[str] = ""
    spread_advice: ClassVar[str] = ""
    class_with_noise: ClassVar[str | None] = None  # the model class when there is a `noise_formula`, if that differs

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
        """Return the auxiliary parameters, in the order in which the other methods take them."""
        return ()

    def field_of(self, auxiliary: str) -> str:
        """Return the name of the field that holds an auxiliary parameter's setting."""
        return auxiliary

    def setting(self, name: str) -> Setting:
        setting: Setting = getattr(self, self.field_of(name))
        return setting

    def estimating(self, names: Iterable[str] | None = None) -> Self:
        """Return a copy in which the named auxiliary parameters are estimated, or all of them by default."""
        every = (auxiliary.name for auxiliary in self.auxiliaries if auxiliary.scale)
        return replace(self, **dict.fromkeys(map(self.field_of, every if names is None else names), ESTIMATE))  # type: ignore[arg-type]

    def with_link(self, link: str) -> Self:
        return replace(self, link=link)

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        """Return a copy that holds whatever the family needs to know about the training responses."""
        return self

    def calibrated(self, fitted_with: Callable[["Family"], PilotFit]) -> Self:
        """Return a copy that holds whatever it needs from pilot fits, which `fitted_with` makes in any family."""
        return self

    def with_trials(self, trials: str | Node) -> "Family":
        """Return the family that counts successes among these trials, or raise an error if there is none."""
        reason = "already names its trials" if self.inputs else "has no trials"
        raise ModelValidationError(f"The {self.key} family {reason}, so it cannot take cbind() or trials=.")

    def observed(self, rows: Observations, response: Node, table: Table) -> Observations:
        """Read and check the responses, and return them with the trials and weights that `rows` holds."""
        column, support = evaluate(response, table), self.support
        rows = rows._replace(y=self.read_response(column))
        table.require(support.holds(rows), column, f"{self.label} needs {support.description}", support.advice)
        return self.completed(rows, column, table)

    def read_response(self, response: Column) -> Floats:
        return snapped(numeric(response)) if self.support.is_discrete else numeric(response)

    def completed(self, rows: Observations, response: Column, table: Table) -> Observations:
        """Read and check the `outcomes` columns, and return the rows with them added."""
        return rows

    @property
    def dependence_label(self) -> str:
        """Return what makes the rows depend on each other, in the user's words, or an empty string if nothing does."""
        return ""

    @property
    def has_independent_rows(self) -> bool:
        """Return whether the likelihood is the product of the rows' densities. If not, `dependence_in` is needed."""
        return not self.dependence_label

    @property
    def dependence_inputs(self) -> tuple[Node, ...]:
        """Return the expressions that say which new rows are drawn together."""
        return ()

    def dependence_in(self, rows: Observations, table: Table) -> Dependence:
        """Return how all the rows of a table depend on each other."""
        raise NotImplementedError

    def require_independent_rows(self, subject: str, advice: str = "") -> None:
        """Refuse a method, named by `subject`, that takes the rows to be independent, unless they are."""
        if not self.has_independent_rows:
            raise UnsupportedEngineError(
                f"{subject} needs independent rows, and with {self.dependence_label} they are not. {advice}".rstrip()
            )

    def require_likelihood(self, subject: str) -> None:
        """Refuse a method, named by `subject`, that needs the responses' own likelihood, unless the family has one."""
        if not self.has_likelihood:
            raise UnsupportedEngineError(
                f"{subject} needs a likelihood, and a {self.label} model has only a loss. Test its terms with anova()."
            )

    def beside_free_intercept(self) -> Self:
        """Return an equivalent family that may shift η by a constant, which a free intercept will absorb."""
        return self

    @property
    def shifts_intercept(self) -> bool:
        """Return whether the intercept must pass through `index` before it is shown to users."""
        return False

    def index(self, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return the `eta` that users see, which may combine several predictors."""
        return eta

    @property
    def plain(self) -> "Family":
        """Return the family that gives the same density with `index` as its only predictor."""
        return self

    @abstractmethod
    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return each row's log density, without `log_constant`."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Draw a response for each η. Only the trials and weights of `rows` are read."""

    @abstractmethod
    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return P(Y ≤ y). The y must be within the support's limits, and whole if the support is discrete."""

    def near(self, eta: Value, /, *auxiliaries: Value) -> "Family":
        """Return the form of this family to average over normal predictors that have these means."""
        return self

    def log_tails(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Tails | None:
        """Return log P(Y ≤ y) and log P(Y > y) in Jet arithmetic, or None to have them summed from the density."""
        return None

    def highest(self, rows: Observations) -> Value:
        """Return the upper end of each row's support, which may depend on its trials."""
        return self.support.limits[1]

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        """Return P(Y < y) and P(Y ≤ y) under the given `cdf`, which may be a posterior average.

        A randomised quantile residual is drawn between the two (Dunn and Smyth 1996).
        """
        high, is_lowest = cdf(rows), rows.y <= self.support.limits[0]
        low = cdf(rows._replace(y=rows.y - ~is_lowest)) if self.support.is_discrete else high
        if self.support.has_mass_at(top := self.support.limits[1]):
            low = cdf(rows._replace(y=np.minimum(rows.y, np.nextafter(top, 0))))
        return np.where(is_lowest, 0, low), high

    def turning_point(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """Return roughly the η at which `cdf` falls fastest, and the width of that fall. They guide quadrature."""
        rows = rows._replace(y=rows.y + 0.5 * self.support.is_discrete)
        eta = self.link_function.eta(self.perfect_mean(rows))
        width = np.abs(self.log_density(rows, Jet.variable(eta, 0, 2), *auxiliaries)[0, 0]) ** -0.5
        # A nonlinear link makes one tail of the cdf fall sharply, however large the noise is.
        return eta, width if self.link == "identity" else np.fmin(width, 1)

    @property
    def gives_probabilities(self) -> bool:
        """Return whether the likelihood of a row is a probability, and not a density."""
        return self.support.is_discrete

    @property
    def scores(self) -> Floats | None:
        """Return the numbers that stand for the response's levels in predictions, or None if it has no levels."""
        return None

    def as_response(self, drawn: Floats) -> Any:
        """Return the column of a table that some values from `draw` stand for."""
        return drawn

    def log_constant(self, rows: Observations) -> Value:
        """Return the part of the log density that depends on no parameter, so that it is computed only once."""
        return 0.0

    def initial_mean(self, rows: Observations) -> Floats:
        """Return a starting mean that is near each response and inside the domain of every link."""
        return rows.y

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """Return the targets and weights of a least-squares problem whose solution is a starting value for η."""
        targets = self.link_function.eta(self.initial_mean(rows))
        return targets, np.abs(self.log_density(rows, Jet.variable(targets, 0, 2), *auxiliaries)[0, 0])

    def perfect_mean(self, rows: Observations) -> Floats:
        """Return the saturated model's mean, moved just inside the domain of the link."""
        return np.maximum(rows.y, self.means[0] + 1e-300 if self.link == "identity" else 1e-300)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        """Return a starting value for each auxiliary parameter, on its own scale."""
        return tuple(float(auxiliary.link_function.mean(0.0)) for auxiliary in self.auxiliaries)

    def given_constant_fit(
        self, estimates: Mapping[str, float], has_no_noise: bool, moments: Moments, responses: Floats
    ) -> Self:
        """Return the family to use with further predictors, given the auxiliary parameters' constant `estimates`.

        It `has_no_noise` if the terms left none. `responses` (n,) are those of the training rows, or of a sample.
        """
        return self

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        """Return the value of an auxiliary parameter, given its own predictor `eta`."""
        return auxiliary.link_function.mean(eta)

    def deviance(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return each row's deviance, which is twice the saturated model's gain in log density."""
        perfect = self.link_function.eta(self.perfect_mean(rows))
        return 2 * (self.log_density(rows, perfect, *auxiliaries) - self.log_density(rows, eta, *auxiliaries))

    def minus_twice_log_likelihood(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return what serves as each row's deviance in a family whose saturated model is not known."""
        return -2 * (self.log_density(rows, eta, *auxiliaries) + self.log_constant(rows))

    def own_residuals(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> dict[str, Floats]:
        """Return the residuals that only this family defines, such as martingale residuals, by name."""
        return {}

    @property
    def link_function(self) -> Link:
        return LINKS[self.link]

    @property
    def is_least_squares(self) -> bool:
        """Return whether the log density is -½ weight (y - η)² / variance - ½ log variance."""
        return False

    @property
    def label(self) -> str:
        """Return the family's name as it appears in a sentence."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(self).__name__)

    @property
    def title(self) -> str:
        return f"{self.label} {self.link.capitalize()}"

    @property
    def predictor_scale(self) -> str:
        """Return what the main predictor measures, for the label of an axis."""
        return {"identity": "mean", "log": "log mean", "logit": "log odds"}.get(self.link, self.link)

    @property
    def inputs(self) -> tuple[Node, ...]:
        """Return the expressions that the family reads from a table besides the response, such as the trials."""
        return ()

    @property
    def shares_terms(self) -> tuple[str, ...]:
        """Return the names of the predictors that each get a copy of the main one's terms, with that one's first."""
        return ()

    @property
    def outcomes(self) -> tuple[Node, ...]:
        """Return the further columns of the response, such as the event. A prediction does not need them."""
        return ()

    def read_trials(self, table: Table) -> Floats | float:
        return 1.0

    def with_inputs(self, rows: Observations, table: Table) -> Observations:
        """Return the rows with whatever else than trials their `inputs` give."""
        return rows

    def reported_thetas(self, thetas: Floats) -> Floats:
        """Return, for each row of `thetas` (k, a), the working values of the parameters that users read."""
        return thetas

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        """Return the quantities that a prediction reports with limits, by name, on the scale of the link."""
        return {"mean": self.index(eta, *auxiliaries)}

    def expectation(self, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return the expected response, for one trial."""
        return self.response_mean(self.predictands(eta, *auxiliaries)["mean"])

    def fitted_mean(self, eta: Floats, variance: Floats, /, *auxiliaries: Value) -> Value:
        """Return the declarative API's `fitted_mean` for one trial, from the posterior mean and variance of η."""
        return self.response_prediction(self.predictands(eta, *auxiliaries)["mean"], variance)

    def response_mean(self, eta: ArrayLike) -> Value:
        """Return the inverse link of η."""
        return self.link_function.mean(np.asarray(eta, dtype=np.float64))

    def response_prediction(self, mean: ArrayLike, variance: ArrayLike) -> Value:
        """Return the expected inverse link of a normal η if that has a closed form, and otherwise a plug-in value."""
        return self.link_function.fitted_mean(np.asarray(mean, np.float64), np.asarray(variance, np.float64))
