"""This module defines the curves that a survival model predicts."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nestla.arguments import check_number
from nestla.data.output import as_table
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import running
from nestla.results.prediction.curves import (
    Curves,
    bounded_by_knots,
    has_responses,
    knot_times,
    own_responses,
    read_with_response,
)
from nestla.results.prediction.fitted_curves import FittedCurves, warn_of_repairs
from nestla.results.prediction.predictors import warn_of_new_groups
from nestla.results.prediction.readings import read_times, restricted_mean

_BATCH_NUMBERS = 2**17  # larger batches of times spend less time in Python, and leave the cache


class SurvivalPrediction:
    """This holds a curve for each row of a table, from time zero. Results have the shape (rows, times).

    A group that the fit never saw gets the curve of a zero effect, with limits that allow for the variation between
    groups. After integration a curve is the average of those at each value of the hyperparameters.
    """

    def __init__(
        self,
        fit: Fit,
        data: Any,
        interval: float | None,
        kind: str,
        keys: Mapping[str, Any],
        given: Any,
        marginal: bool,
    ) -> None:
        """Read the rows. The other arguments are those of `Model.predict`, and `keys` are columns to copy."""
        frailties, effects = _frailty_terms(fit) if marginal else ([], [])
        reduced = fit.without({*fit.structure.description.excluded, *frailties}) if frailties else fit
        table = read_with_response(reduced, data, [*effects, *[given] * isinstance(given, str)])
        warn_of_new_groups(reduced, table)
        self._curves, self._threads = FittedCurves(fit, table, _survived(given, table), frailties), fit.threads
        self._interval, self._kind, self._keys = interval, kind, keys
        self._exit = own_responses(fit, table) if has_responses(fit, table) else None
        warn_of_repairs(self._curves.baseline, table)

    def __repr__(self) -> str:
        return f"SurvivalPrediction(n_rows={len(self)})"

    def __len__(self) -> int:
        return self._curves.rows

    def survival_at(self, times: ArrayLike) -> Floats:
        """Return the probability of no event by each time."""
        return self._at(times, lambda t: np.exp(self._curves.log_survival(t)))

    def failure_at(self, times: ArrayLike) -> Floats:
        """Return the probability of an event by each time."""
        return self._at(times, lambda t: 0 - np.expm1(self._curves.log_survival(t)))

    def cumulative_hazard_at(self, times: ArrayLike) -> Floats:
        """Return minus the log of survival at each time."""
        return self._at(times, lambda t: 0 - self._curves.log_survival(t))

    def hazard_at(self, times: ArrayLike) -> Floats:
        """Return the rate of events among survivors, per unit of time. That of a Cox model is smoothed."""
        curves, given = self._curves, 0 if self._curves.given is None else self._curves.given
        return self._at(times, lambda t: np.exp(curves.log_hazard(t) - curves.clock(t)) * (t >= given))

    def survival_se_at(self, times: ArrayLike) -> Floats:
        """Return the standard errors of survival, by the delta method."""

        def errors(t: Floats) -> Floats:
            return self._shaped(self._curves.estimates(lambda curves: np.exp(curves.log_survival(t))).std_error, t)

        return self._at(times, errors)

    def survival_limits_at(self, times: ArrayLike, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return pointwise limits, which are symmetric in the log cumulative hazard and so stay within 0 and 1.

        They are no wider than the limits at the baseline's knots imply of a curve that never rises.
        """
        level = check_number(level, "level", 0, 1)
        lower, upper = self._at(times, self._limits(level))
        return lower, upper

    def _limits(self, level: float) -> Callable[[Floats], Floats]:
        symmetric = partial(self._symmetric_limits, level)
        if not (knots := knot_times(self._curves.family)).size:
            return symmetric
        at_knots = self._at(knots, symmetric).mT
        return lambda t: bounded_by_knots(symmetric(t), t, at_knots, knots)

    def _symmetric_limits(self, level: float, t: Floats) -> Floats:
        def log_cumulative(curves: Curves) -> Value:
            return np.log(-np.minimum(curves.log_survival(t), -1e-290))

        ends = [self._shaped(end, t) for end in self._curves.estimates(log_cumulative).limits(level)[::-1]]
        return np.exp(-np.exp(ends) * (t > 0))

    def quantile(self, p: ArrayLike) -> Floats:
        """Return the time by which a share `p` has failed, or infinity if it never does. One `p` gives a vector."""
        shares = read_times(p, "p", below=1)
        found = self._at(shares, lambda share: self._curves.quantile(share) * (share > 0))
        return found if np.ndim(p) else found[:, 0]

    def restricted_mean(self, t: ArrayLike) -> Floats:
        """Return the mean time lived up to `t`. One `t` gives a vector."""
        with running(self._threads):
            areas = [restricted_mean(self._curves, each) for each in read_times(t, "t")]
        found = np.column_stack([np.empty((len(self), 0)), *areas])
        return found if np.ndim(t) else found[:, 0]

    def to_frame(self, times: ArrayLike) -> Any:
        """Return a long table, with limits if `predict` was given an `interval`. `row` counts the rows from 0."""
        times = read_times(times)
        curves = {"survival": self.survival_at(times)}
        if self._interval is not None:
            lower, upper = self.survival_limits_at(times, self._interval)
            curves |= {"survival_se": self.survival_se_at(times), "survival_lower": lower, "survival_upper": upper}
        curves |= {"hazard": self.hazard_at(times), "cumulative_hazard": self.cumulative_hazard_at(times)}
        rows = np.arange(len(self)).repeat(times.size)
        columns = {"row": rows, "time": np.tile(times, len(self))} | {name: v.ravel() for name, v in curves.items()}
        if self._keys.keys() & columns.keys():
            raise ModelValidationError(f"id_column cannot be one of the output's own, {listing(columns)}.")
        keys = {name: values.take(rows) for name, values in self._keys.items()}
        return as_table(keys | columns, self._kind, pd.RangeIndex(rows.size))

    def at_own_times(self) -> dict[str, Any]:
        """Return each row's linear predictor and survival at its exit time, with limits if there is an `interval`."""
        if self._exit is None:
            raise DataContractError("The table needs the column of exit times, which says when each row is predicted.")
        with running(self._threads):
            survival = np.exp(self._curves.log_survival(self._exit))
            columns = {"linear_predictor": self.linear_predictor, "survival": survival}
            if self._interval is not None:
                [lower], [upper] = self._limits(self._interval)(self._exit[None])
                columns |= {"eta_se": self.eta_se, "survival_lower": lower, "survival_upper": upper}
        return columns

    @cached_property
    def linear_predictor(self) -> Floats | None:
        """Return the linear predictor at each row's own exit time, if the table has those. A Cox model needs none."""
        with running(self._threads):
            return self._index and read_only(self._curves.mean(self._index))

    @cached_property
    def eta_se(self) -> Floats | None:
        """Return the standard error of `linear_predictor`."""
        with running(self._threads):
            return self._index and read_only(self._curves.estimates(self._index).std_error)

    @property
    def _index(self) -> Any:
        exit = self._exit if self._curves.jumps is None else np.ones(len(self))
        return None if exit is None else lambda curves: curves.linear_predictor(exit)

    def _shaped(self, values: Floats, t: Floats) -> Floats:
        return values.reshape(len(t), len(self))

    def _at(self, times: ArrayLike, function: Callable[[Floats], Floats]) -> Floats:
        """Evaluate a function of times of shape (T, 1) in batches. Return an array of shape (..., rows, T)."""
        column = read_times(times)[:, None]
        require_memory(4 * column.size * len(self), f"Holding {len(self):,} curves at {column.size:,} times")
        step = max(1, _BATCH_NUMBERS // max(len(self), 1))
        with running(self._threads):
            parts = [function(batch) for batch in np.split(column, range(step, column.size, step))]
        return np.ascontiguousarray(np.concatenate(parts, axis=-2).mT)


def _frailty_terms(fit: Fit) -> tuple[list[str], list[str]]:
    """Return the names of the terms that are effects of groups, and the columns of their random slopes."""
    description = fit.structure.description
    random = (placed.block for placed in fit.structure.blocks if placed.block.is_random)
    groups = {block.name: block.grouping for block in random if block.group_size or block.role == "smooth"}
    terms = [
        term
        for own in description.predictors
        for term in own.terms
        if term.name in groups.keys() - description.excluded
    ]
    columns = (
        names_in(*(node for node in term.inputs if not (node in term.label_inputs and node.text in groups[term.name])))
        for term in terms
    )
    return [term.name for term in terms], [name for own in columns for name in own if name in fit.record.column_names]


def _survived(given: Any, table: Table) -> Floats | None:
    """Return the time (n,) that each row is known to have survived to, from a number or the name of a column."""
    if given is None:
        return None
    if not isinstance(given, str):
        if np.ndim(given) or isinstance(given, Mapping):
            raise ModelValidationError(
                f"For a survival model, given= is a time that was survived or the name of a column of them, not a "
                f"{type(given).__name__}."
            )
        return np.full(len(table), read_times(given, "given")[0])
    column = table[given]
    times = np.where(column.missing, np.nan, column.numbers())
    table.require((times >= 0) & (times < np.inf), column, "given= needs a time of at least 0 in every row")
    return times
