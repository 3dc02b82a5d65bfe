"""This module defines the curves that a survival model predicts."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nestla.arguments import check_number
from nestla.data.column import Column
from nestla.data.output import as_table
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import running
from nestla.results.prediction.curves import FittedCurves, bounded_by_knots, has_responses, knot_times, own_responses

_BATCH_NUMBERS = 2**17  # larger batches of times spend less time in Python, and leave the cache
# A restricted mean is integrated between the times by which these shares have failed, and takes each piece in log time.
_LANDMARKS = -np.expm1(-np.exp([-24, -12, -6, -3, -1.5, -0.5, 0.25, 1, 2, 3.4]))
_NODES = 10  # more Gauss-Legendre nodes in each piece give more digits, and take longer


class SurvivalPrediction:
    """This holds a curve for each row of a table, from time zero. Results have the shape (rows, times)."""

    def __init__(self, fit: Fit, table: Table, interval: float | None, kind: str, keys: Mapping[str, Any]) -> None:
        self._curves, self._threads = FittedCurves(fit, table), fit.threads
        self._interval, self._kind, self._keys = interval, kind, keys
        self._exit = own_responses(fit, table) if has_responses(fit, table) else None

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
        """Return the rate of events among survivors, per unit of time."""
        return self._at(times, lambda t: np.exp(self._curves.log_hazard(t) - self._curves.clock(t)))

    def survival_se_at(self, times: ArrayLike) -> Floats:
        """Return the standard errors of survival, by the delta method."""

        def survival(*arguments: Value) -> Value:
            return np.exp(self._curves.family.log_survival(*arguments))

        return self._at(times, lambda t: self._shaped(self._curves.estimates(survival, t).std_error, t) * (t > 0))

    def survival_limits_at(self, times: ArrayLike, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return pointwise limits, which are symmetric in the log cumulative hazard and so stay within 0 and 1."""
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
        def log_cumulative(*arguments: Value) -> Value:
            return np.log(-np.minimum(self._curves.family.log_survival(*arguments), -1e-300))

        ends = [self._shaped(end, t) for end in self._curves.estimates(log_cumulative, t).limits(level)[::-1]]
        return np.exp(-np.exp(ends) * (t > 0))

    def quantile(self, p: ArrayLike) -> Floats:
        """Return the time by which a share `p` has failed, or infinity if it never does. One `p` gives a vector."""
        shares = read_times(p, "p", below=1)
        found = self._at(shares, lambda share: self._curves.quantile(share) * (share > 0))
        return found if np.ndim(p) else found[:, 0]

    def restricted_mean(self, t: ArrayLike) -> Floats:
        """Return the mean time lived up to `t`. One `t` gives a vector."""
        landmarks, (nodes, weights) = self.quantile(_LANDMARKS).T, np.polynomial.legendre.leggauss(_NODES)

        def area(horizon: float) -> Floats:
            # No piece is longer than a factor of e⁴, which matters where the curve is still near 1.
            steps = horizon * np.exp(-np.array([[0], [1.5], [4], [8], [14], [24]])) * np.ones(len(self))
            edges = np.log(np.sort(np.vstack([landmarks.clip(steps[-1], horizon), steps]), axis=0))
            total = np.exp(edges[0])
            for low, high in pairwise(edges):
                u = 0.5 * (low + high + (high - low) * nodes[:, None])
                total += 0.5 * (high - low) * (weights @ np.exp(self._curves.log_survival(np.exp(u)) + u))
            return total

        with running(self._threads):
            found = np.column_stack([area(max(each, 1e-250)) * (each > 0) for each in read_times(t, "t")])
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
        """Return the linear predictor at each row's own exit time, if the table has those."""
        if self._exit is None:
            return None
        with running(self._threads):
            return read_only(self._curves.mean(self._curves.family.linear_predictor, self._exit))

    @cached_property
    def eta_se(self) -> Floats | None:
        """Return the standard error of `linear_predictor`."""
        if self._exit is None:
            return None
        with running(self._threads):
            return read_only(self._curves.estimates(self._curves.family.linear_predictor, self._exit).std_error)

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


def read_times(given: ArrayLike, what: str = "times", below: float = np.inf) -> Floats:
    """Check a number or a list of them, and return a vector. Durations are converted to days, as in a table."""
    column = Column.from_series(what, pd.Series(np.atleast_1d(given))) if np.ndim(given) <= 1 else None
    values = column.numbers() if column and column.kind in ("number", "duration") else None
    if column is None or values is None or column.missing.any() or not ((values >= 0) & (values < below)).all():
        raise ModelValidationError(
            f"{what} must be a number or a list of them, from 0 to below {below:g}, not {given!r:.80}."
        )
    return values
