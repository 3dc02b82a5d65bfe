"""Responses that could be seen only within a range."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.families.base import AuxiliaryParameter, Observations
from nestla.families.tails import log_probability, mean_between
from nestla.families.wrapper import Wrapper
from nestla.formula.expressions import numbers
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, value_of
from nestla.numerics.calculus.probabilities import Tails
from nestla.numerics.calculus.subsets import Subset

Limit = Node | float | None

_MOST_STEPS = 2100  # enough to double from the least float to the greatest
_PRECISION = 1e-10  # of a drawn response, as a share of its first bracket; a smaller one costs more bisections


@dataclass(frozen=True)
class Truncated(Wrapper):
    """The distribution of the `base` family, given that low < y ≤ high.

    A limit that is an expression reaches the methods as an auxiliary parameter, whose predictor is only an offset. So
    do any trials, on which the mean then depends.
    """

    low: Limit = None
    high: Limit = None

    residual_kinds, has_level_ridge = ("quantile", "response"), True

    @cached_property
    def own(self) -> tuple[AuxiliaryParameter, ...]:
        named = {"lower limit": self.low, "upper limit": self.high, "trials": next(iter(self.base.inputs), None)}
        return tuple(
            AuxiliaryParameter(name, None, "", None, "identity", column=node)
            for name, node in named.items()
            if isinstance(node, Node)
        )

    @property
    def label(self) -> str:
        return f"Truncated {self.base.label}"

    @property
    def key(self) -> str:  # type: ignore[override]
        return self._marked(self.base.key)

    @property
    def special_cases(self) -> tuple[tuple[str, int], ...]:  # type: ignore[override]
        return tuple((self._marked(key), count) for key, count in self.base.special_cases)

    def _marked(self, key: str) -> str:
        """Return a family's key with the limits, since families with other limits are not nested."""
        low, high = (end.text if isinstance(end, Node) else f"{end:g}" for end in self._limits(lambda node: node))
        return f"{key} in ({low}, {high}]"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(auxiliary.column for auxiliary in self.own if auxiliary.column)

    def _limits(self, of_column: Callable[[Node], Value]) -> tuple[Value, Value]:
        low, high = (of_column(end) if isinstance(end, Node) else end for end in (self.low, self.high))
        return -np.inf if low is None else low, np.inf if high is None else high

    def _window(self, eta: Value, auxiliaries: tuple[Value, ...]) -> tuple[Value, ...]:
        """Return the two limits, followed by the base's parameters."""
        columns = iter(auxiliaries[len(inner := self.inner(auxiliaries)) :])
        return *self._limits(lambda _: value_of(next(columns))), eta, *inner

    def read_response(self, response: Column) -> Floats:
        return self.base.read_response(response)

    def completed(self, rows: Observations, response: Column, table: Table) -> Observations:
        low, high = self._limits(lambda node: numbers(node, table))
        least, most = (np.where(rows.lower < rows.upper, end, rows.y) for end in (rows.lower, rows.upper))
        advice = "For zeros that were seen use a hurdle family, and for values recorded at a limit use Interval()."
        table.require((low < most) & (least <= high), response, self._marked("truncation= needs responses"), advice)
        return rows

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        window = self._window(eta, auxiliaries)
        return self.base.log_density(rows, *window[2:]) - log_probability(self.base, rows, *window)

    def log_tails(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Tails:
        low, high, *parameters = self._window(eta, auxiliaries)
        y, whole = np.clip(rows.y, low, high), log_probability(self.base, rows, low, high, *parameters)
        return Tails(*(log_probability(self.base, rows, *ends, *parameters) - whole for ends in ((low, y), (y, high))))

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        low, high, *parameters = self._window(eta, auxiliaries)
        part, whole = (log_probability(self.base, rows, low, end, *parameters) for end in (np.fmin(rows.y, high), high))
        return np.exp(part - whole)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Keep those of the base's draws that fall within the limits, and invert the cdf for the others."""
        low, high, *parameters = self._window(eta, auxiliaries)
        drawn = self.base.draw(rng, rows, *parameters)
        if not (missed := Subset((drawn <= low) | (drawn > high))):
            return drawn
        shares = rng.random(len(missed))
        own = list(map(missed.of, (*rows, eta, *auxiliaries)))

        def falls_short(y: Floats, some: Subset) -> Value:
            values = list(map(some.of, own))
            observations = Observations(*values[: len(rows)])._replace(y=some.of(y))
            return some.placed(self.cdf(observations, *values[len(rows) :]) < some.of(shares)) > 0

        lowest, highest = self.support.limits[0] - self.support.is_discrete, self.highest(rows)
        low, high = (np.full(len(missed), missed.of(end)) for end in (np.fmax(low, lowest), np.fmin(high, highest)))
        return missed.placed(_inverse(falls_short, low, high, missed.of(drawn), self.support.is_discrete), drawn)

    def predictands(self, eta: Value, /, *auxiliaries: Value) -> dict[str, Value]:
        trials = value_of(auxiliaries[-1]) if self.base.inputs else 1.0
        rows = Observations(np.zeros(np.shape(value_of(eta))), trials)
        mean = mean_between(self.base, rows, *self._window(eta, auxiliaries)) / trials
        return {"mean": self.link_function.eta(mean)}


def _inverse(
    falls_short: Callable[[Floats, Subset], Value], low: Floats, high: Floats, outside: Floats, is_whole: bool
) -> Floats:
    """Return the least y above `low` and up to `high` at which a cdf no longer `falls_short`. All arrays are (m,).

    The search moves in steps that double, from the limit beyond which a draw fell `outside`, and then bisects.
    """
    low, high = (np.floor(low), np.floor(high)) if is_whole else (low, high)
    is_rising = outside <= low
    first = np.ones(low.size) if is_whole else np.abs(outside - np.where(is_rising, low, high)) + 1e-300
    first = np.where(outside == low, 1.0, np.fmin(first, high - low))
    step = first
    for _ in range(_MOST_STEPS):
        middle = np.floor((low + high) / 2) if is_whole else (low + high) / 2
        y = np.where(is_rising, np.fmin(low + step, middle), np.fmax(high - step, middle))
        if not (unsettled := Subset(is_open := (low < y) & (y < high) & (high - low > _PRECISION * first))):
            break
        is_short = falls_short(y, unsettled)
        low, high, step = np.where(is_open & is_short, y, low), np.where(is_open & ~is_short, y, high), 2 * step
    return high
