"""The base classes of the families that are defined by a survivor function, and of the survival families."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy import sparse
from scipy.special import exprel, xlogy

from nestla.data.column import Column
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.base import AuxiliaryParameter, Family, Observations, Support, check_column, expressions
from nestla.formula.expressions import INTERVAL, evaluate, interval_ends
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.rules import where
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.risk_sets import RiskSets

_MOST_CODES = 10  # An event column with more values is taken for a time, in the advice of an error.
SAME_TIME = 1e-6  # times that differ by a smaller share are equal; a smaller one would tell rounding errors apart
# Up to this many rows, a Cox model's stratum has its exact information about frailties. That of m rows is otherwise
# too high by a share of at most log(m) / m. A higher limit costs its square in each pass.
_SMALL_STRATUM = 64


@dataclass(frozen=True)
class CurveFamily(Family):
    """A family that is defined by its survivor function in u = `clock`(y), such as the log of a time.

    If it has a monotone `spline` M, then its first two auxiliary parameters are M(u) and M′(u).
    """

    spline: MonotoneSpline | None = field(default=None, kw_only=True, repr=False)
    typical: float = field(default=0.0, kw_only=True, repr=False)  # a central u of the training rows

    residual_kinds: ClassVar[tuple[str, ...]] = ("quantile",)

    @abstractmethod
    def clock(self, y: Floats) -> Floats:
        """Return u, the response on the scale on which the curve is modelled."""

    @abstractmethod
    def response_at(self, u: Floats) -> Floats:
        """Return the response at u. This is the inverse of `clock`."""

    @abstractmethod
    def standardised(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return an index that rises with u, is linear in η, and is near zero where the survivor function falls."""

    @abstractmethod
    def log_likelihood(self, u: Floats, event: Value, exposure: Value, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return `event` times the log hazard per unit of u, plus `exposure` times the log survivor function."""

    @property
    def clock_unit(self) -> float:
        """Return roughly the width in u over which the survivor function falls."""
        return 1.0

    @property
    def of_spline(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the auxiliary parameters that the spline supplies."""
        return ()

    def response_in(self, response: Node, table: Table) -> Column:
        """Return the response at which each row's curve is read."""
        return evaluate(response, table)

    def spline_points(self, response: Node, table: Table) -> list[Floats]:
        """Return each row's response, and any other points at which its likelihood reads the spline. All are (n,)."""
        return [self.response_in(response, table).numbers()]

    def log_survival(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.log_likelihood(u, 0.0, 1.0, eta, *auxiliaries)

    def log_hazard(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.log_likelihood(u, 1.0, 0.0, eta, *auxiliaries)

    def linear_predictor(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.standardised(u, eta, *auxiliaries)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        raise ModelValidationError("A new response depends on the whole curve. Use simulate().")

    def expectation(self, eta: Floats, /, *auxiliaries: Value) -> Value:
        raise ModelValidationError(f"A {self.label} model predicts a curve, and not a mean. Use predict().")

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return -np.expm1(self.log_survival(self.clock(rows.y), eta, *auxiliaries))

    def turning_point(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        index = self.standardised(self.clock(rows.y), Jet.variable(0.0, 0, 1), *auxiliaries)
        return -index.value / index[0], np.ones(rows.y.shape) / np.abs(index[0])

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        """Return targets and weights that start the cumulative hazard near the share of rows with an event."""
        index = self.standardised(np.array(self.typical), Jet.variable(0.0, 0, 1), *auxiliaries)
        share = 0.05 + 0.95 * rows.event
        return (np.log(share) - index.value) / index[0], share

    deviance = Family.minus_twice_log_likelihood


@dataclass(frozen=True)
class Survival(CurveFamily):
    """A time to an event, modelled in u = log t. It may be censored on the right, and truncated on the left.

    `grid` holds the start and end of some intervals, in order. An event at the end of one is interval-censored: it fell
    somewhere within it. So is every event if `event` is an interval, whose open upper end stands for censoring.

    With a `background_hazard`, the family is that of the excess over each row's known hazard at its exit.
    """

    event: str | Node
    link: str = field(default="log", kw_only=True)
    grid: tuple[tuple[float, float], ...] = field(default=(), kw_only=True, repr=False)
    background_hazard: str | Node | None = field(default=None, kw_only=True)

    entry = cast("str | Node | None", None)  # each subclass makes this a field, to choose its position
    links: ClassVar[tuple[str, ...]] = ("log",)
    support = Support("times that are not negative", lambda rows: rows.y >= 0, "", (0, np.inf))
    model_class: ClassVar[str] = "survival"
    knows_event_times: ClassVar[bool] = True
    residual_kinds = ("quantile", "martingale", "deviance")
    shape_advice = "Try another survival_likelihood. The default one has a free baseline, which timewiggle() can widen."
    spread_advice = "The effects seem to change with time. Try tv(), strata() for a factor, or a location-scale model."

    def __post_init__(self) -> None:
        super().__post_init__()
        for role, column in (
            ("event", self.event),
            ("entry", self.entry),
            ("background_hazard", self.background_hazard),
        ):
            if column is not None or role == "event":
                check_column(column, role)
        if self.background_hazard and (self.is_interval_censored or not self.knows_event_times):
            raise ModelValidationError("background_hazard is the hazard at an event's time, so it needs exact times.")
        if self.is_interval_censored and not self.knows_event_times:
            raise ModelValidationError("The latent-binary class has no times of events. For intervals use 'latent'.")

    @property
    def outcomes(self) -> tuple[Node, ...]:
        return expressions(self.event, self.entry, self.background_hazard)

    @property
    def is_interval_censored(self) -> bool:
        return isinstance(self.event, Node) and self.event.function == INTERVAL

    @property
    def is_concave(self) -> bool:  # type: ignore[override]
        return not self.background_hazard

    @property
    def has_free_shape(self) -> bool:
        return True

    @property
    def allows_event_at_zero(self) -> bool:
        return False

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        def extent(part: Table) -> tuple[float, float, float]:
            """Check the rows, and return their total time, the first event's time and the last time."""
            column = evaluate(response, part)
            part.require(
                self.support.holds(rows := Observations(_durations(column))),
                column,
                f"{self.label} needs {self.support.description}",
            )
            rows = self.completed(rows, column, part)
            return rows.y.sum(), rows.y[rows.event == 1].min(initial=np.inf), rows.y.max()

        total, first_event, last = observed.gather(extent, lambda a, b: (a[0] + b[0], min(a[1], b[1]), max(a[2], b[2])))
        if self.has_free_shape and first_event == np.inf:
            raise DataContractError(
                f"A {self.label} model needs at least one event, and '{self.outcomes[0].text}' has none."
            )
        if self.has_free_shape and first_event == last and not self.is_partial:
            raise DataContractError(
                f"Every event is at the same '{response.text}', and no row lasts longer, so the hazard has no shape to "
                "find. Use the exponential likelihood."
            )
        return replace(self, typical=float(np.log(total / len(observed) or 1)))

    def read_response(self, response: Column) -> Floats:
        return _durations(response)

    def completed(self, rows: Observations, response: Column, table: Table) -> Observations:
        if self.is_interval_censored:
            low, high = interval_ends(self.outcomes[0], table)
            y = np.where(high < np.inf, high, low)
            rows = rows._replace(y=y, event=(high < np.inf) * 1.0, earliest=low.clip(0))
        else:
            rows = rows._replace(event=(event := evaluate(self.outcomes[0], table)).numbers())
            advice = f"An event is 1 and censoring 0. For other codes compare, as in Surv(time, {event.name} == 2)."
            if np.unique(rows.event).size > _MOST_CODES:
                advice = "The order is Surv(time, event). For an interval, add type='interval2'."
            table.require(np.isin(rows.event, (0, 1)), event, "An event must be 0 or 1", advice)
        for column in (evaluate(node, table) for node in expressions(self.background_hazard)):
            rows = rows._replace(background=column.numbers())
            table.require(np.asarray(rows.background) >= 0, column, "A background hazard cannot be negative")
        if not self.allows_event_at_zero:
            need = f"The {self.label} likelihood has no maximum unless every event comes after time zero"
            advice = "Give those rows their true times, such as half of the unit in which times were recorded."
            table.require((rows.y > 0) | (rows.event == 0), response, need, advice)
        for column in (evaluate(node, table) for node in expressions(self.entry)):
            start = _durations(column)
            is_valid = (start == 0) | ((start > 0) & (start < rows.y))
            need = f"An entry time must be at least 0 and less than '{response.name}'"
            table.require(is_valid, column, need, "Leave out any rows that were never at risk.")
            rows = rows._replace(entry=start)
        return rows._replace(earliest=self.earliest(rows.y, rows.entry)) if self.grid else rows

    def response_in(self, response: Node, table: Table) -> Column:
        """Return the exit time, which for an interval is its upper end unless that is open."""
        column = evaluate(response, table)
        if not self.is_interval_censored:
            return column
        high = interval_ends(response, table)[1]
        return replace(column, values=np.where(high < np.inf, high, column.values))

    def spline_points(self, response: Node, table: Table) -> list[Floats]:
        times = super().spline_points(response, table) + [
            evaluate(node, table).numbers() for node in expressions(self.entry)
        ]
        if self.is_interval_censored:
            return [*times, interval_ends(response, table)[0].clip(0)]
        return [*times, self.earliest(*times)] if self.grid else times

    def earliest(self, y: Floats, entry: Floats | float = 0.0) -> Floats:
        """Return the time after which an event at each y fell, (n,). It is y itself for a time off the grid."""
        starts, ends = np.transpose(self.grid)
        nearest = np.searchsorted((ends[:-1] + ends[1:]) / 2, y)
        return np.where(np.abs(y - ends[nearest]) <= SAME_TIME * y, np.maximum(starts[nearest], entry), y)

    @property
    def gives_probabilities(self) -> bool:
        return bool(self.grid) or self.is_interval_censored

    def clock(self, y: Floats) -> Floats:
        """Return log t. A time of zero has no exposure, so any finite value can stand for it."""
        return np.log(y if np.all(y) else np.where(y == 0, np.exp(self.typical), y))

    def response_at(self, u: Floats) -> Floats:
        return np.exp(u)

    def at_entry(self, *auxiliaries: Value) -> tuple[Value, ...]:
        """Return the auxiliary parameters that give the curve at the time of entry."""
        return auxiliaries

    def at_earliest(self, *auxiliaries: Value) -> tuple[Value, ...]:
        """Return the auxiliary parameters that give the curve at the start of a row's interval."""
        return auxiliaries

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return the log density of an exact event, log S(y) if censored, or else log(S(earliest) - S(y))."""
        exact, u = self._exact_events(rows), self.clock(rows.y)
        density = self.log_likelihood(u, exact, _exposure(rows.y), eta, *auxiliaries)
        if self.background_hazard:
            survival = self.log_likelihood(u, 0.0, _exposure(rows.y), eta, *auxiliaries)
            density = survival + np.log(np.exp(density - survival) + exact * rows.background * np.exp(u))
        if self.gives_probabilities and (is_interval := rows.event != exact).any():
            before = self._log_survival_to(rows.earliest, eta, *self.at_earliest(*auxiliaries))
            # In any other row the difference could be zero, whose log would turn the derivatives to NaN.
            within = np.log(-np.expm1(where(is_interval, density - before, -1.0)))
            density = where(is_interval, before + within, density)
        if self.entry is None:
            return density
        return density - self._log_survival_to(rows.entry, eta, *self.at_entry(*auxiliaries))

    def _exact_events(self, rows: Observations) -> Value:
        return rows.event * (rows.earliest >= rows.y) if self.gives_probabilities else rows.event

    def _log_survival_to(self, times: Floats | float, eta: Value, /, *auxiliaries: Value) -> Value:
        times = np.asarray(times)
        return self.log_likelihood(self.clock(times), 0.0, _exposure(times), eta, *auxiliaries)

    def log_constant(self, rows: Observations) -> Value:
        return -self._exact_events(rows) * self.clock(rows.y)

    def log_survival_since_entry(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return log P(T > y | T > entry). With intervals, y may be either end of the row's own."""
        if self.gives_probabilities:
            pairs = zip(self.at_earliest(*auxiliaries), auxiliaries, strict=True)
            auxiliaries = tuple(where(rows.y == rows.earliest, *pair) for pair in pairs)
        return Survival.log_density(self, rows._replace(event=0.0), eta, *auxiliaries)

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return P(T ≤ y) given survival to entry. It is NaN if the row is censored, or its event may be background."""
        failed = -np.expm1(self.log_survival_since_entry(rows, eta, *auxiliaries))
        return np.where(rows.event * (rows.background == 0), failed, np.nan)

    def excess_events(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return the probability that each row ended in an event that was not due to the background hazard."""
        if not self.background_hazard:
            return rows.event
        hazard = np.exp(self.log_hazard(u := self.clock(rows.y), eta, *auxiliaries) - u)
        return np.where(rows.event, hazard / (hazard + rows.background), 0)

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        events = rows._replace(event=np.ones_like(rows.y))
        at_exit = cdf(events)
        before = cdf(events._replace(y=np.asarray(rows.earliest))) if self.gives_probabilities else at_exit
        return np.where(rows.event, before, at_exit), np.where(rows.event, at_exit, 1)

    def expected_events(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return the cumulative hazard from entry to the event or censoring, averaged over an event's interval."""
        at_exit = -self.log_survival_since_entry(rows, eta, *auxiliaries)
        if not self.gives_probabilities:
            return at_exit
        before = -self.log_survival_since_entry(rows._replace(y=np.asarray(rows.earliest)), eta, *auxiliaries)
        return np.where(rows.event, mean_hazard_between(before, at_exit), at_exit)

    def own_residuals(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> dict[str, Floats]:
        return event_residuals(
            self.excess_events(rows, eta, *auxiliaries), self.expected_events(rows, eta, *auxiliaries)
        )

    @property
    def title(self) -> str:
        return self.label


@dataclass(eq=False)
class FollowUp:
    """The n rows of a partial likelihood, which depend on each other through their risk sets."""

    observations: Observations
    table: Table
    strata: Ints | None
    copies: Floats | float  # the number of tied rows that each stands for
    sets: RiskSets
    touched: sparse.csr_array | None = None  # (strata, q): the sparse coefficients of each small stratum
    prepared: Any = None  # whatever the likelihood keeps from one pass to the next

    @classmethod
    def of(cls, rows: Observations, table: Table, strata: Ints | None) -> Self:
        counts, entry = rows.frequency / rows.sampling_weight, np.asarray(rows.entry) if np.any(rows.entry) else None
        copies = np.rint(counts) if np.allclose(counts, np.rint(counts), 1e-9, 0) else 1.0
        events = np.asarray(rows.event * rows.frequency)
        return cls(rows, table, strata, copies, RiskSets.of(strata, entry, rows.y, events, copies))

    def links(self, entries: sparse.csr_array) -> tuple[Ints, Ints]:
        """Return the entries within each small stratum. Those of a large one would make the Hessian dense."""
        every = np.arange(entries.shape[0])
        strata = np.zeros_like(every) if self.strata is None else self.strata
        sizes, touched = np.bincount(strata), sparse.csr_array((np.ones(every.size), (strata, every))) @ entries
        widest = min(_SMALL_STRATUM, 10 * np.sqrt(sizes.mean()))  # All are stored at the width of the widest.
        is_small = (sizes <= _SMALL_STRATUM) & (np.diff(touched.indptr) <= widest)
        self.touched = sparse.csr_array(sparse.diags_array(is_small * 1.0) @ touched)
        self.touched.eliminate_zeros()
        self.touched.sort_indices()
        pairs = sparse.tril(self.touched.T @ self.touched)
        return pairs.row.astype(np.int64), pairs.col.astype(np.int64)


def event_residuals(events: Floats, expected: Floats) -> dict[str, Floats]:
    """Return the martingale and deviance residuals (Therneau, Grambsch and Fleming 1990), by name."""
    gap = events - expected
    squares = -2 * (gap + xlogy(events, expected) - xlogy(events, events))
    return {"martingale": gap, "deviance": np.sign(gap) * np.sqrt(squares.clip(0))}


def mean_hazard_between(low: Floats, high: Floats) -> Floats:
    """Return the mean of H(T) given that it lies between two bounds, where H(T) is standard exponential."""
    return np.asarray(low + 1 - 1 / exprel(high - low))


def _durations(column: Column) -> Floats:
    if column.as_quantity().kind == "date":
        raise DataContractError(
            f"'{column.name}' holds dates, and a survival time is a duration. Subtract each row's starting date."
        )
    return column.numbers()


def _exposure(times: Floats) -> Any:
    """Return 1 for each positive time, and 0 for a time of zero."""
    return 1.0 if times.all() else (times > 0) * 1.0
