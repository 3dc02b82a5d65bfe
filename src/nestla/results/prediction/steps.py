"""The baseline of a Cox model, evaluated in some rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.breslow import StepBaseline
from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.risk_sets import TIE_TOLERANCE
from nestla.numerics.runtime.memory import require_memory
from nestla.results.prediction.baselines import Addend, FittedBaseline, Varying, strata_of

_NOTHING = 1e-300  # stands for a hazard of zero, which has no log


class Steps:
    """The t jumps at some coefficients, with a column for each of d draws, or with one.

    A run is the jumps of one stratum within one of the j periods of the effects that change with time. Its `sizes` are
    in a unit of its own, so that a running total over all the runs keeps the digits of each.
    """

    def __init__(self, saved: StepBaseline, log_jumps: Floats) -> None:
        self.saved, count = saved, len(saved.places)
        self.clocks, self.periods = np.unique(saved.clocks, return_inverse=True)
        runs = saved.strata * self.clocks.size + self.periods
        edges = np.searchsorted(runs, np.arange(count * self.clocks.size + 1))
        self.starts, self.stops = edges[:-1].reshape(count, -1), edges[1:].reshape(count, -1)
        np.maximum.at(units := np.full(self.starts.size, -np.inf), runs, saved.log_jumps)
        self.log_units, self.sizes = units.reshape(count, -1), np.exp(log_jumps - units[runs, None])
        self.totals = _running(self.sizes)
        self.times, ranks = np.unique(saved.times, return_inverse=True)
        self._keys = saved.strata * (self.times.size + 1) + ranks

    def passed(self, strata: Ints, y: Floats) -> Ints:
        """Return the position just after the last jump of each stratum that is not later than y."""
        ranks = np.searchsorted(self.times, y * (1 + TIE_TOLERANCE), "right")
        return np.searchsorted(self._keys, strata * (self.times.size + 1) + ranks)

    @cached_property
    def variances(self) -> Floats:
        """Return the running totals (t + 1, 1) of the jumps' variances."""
        return _running(np.square(self.sizes) * self.saved.variances[:, None])

    @cached_property
    def log_rates(self) -> Floats:
        """Return the log of a smoothed hazard (t,) up to each jump. A stratum with m jumps averages 2√m + 1 of them."""
        strata, times, log_jumps = self.saved.strata, self.saved.times, self.saved.log_jumps
        start, stop, units = self.starts[strata, 0], self.stops[strata, -1], self.log_units.max(axis=1)[strata]
        reach, places = np.sqrt(stop - start).astype(np.int64), np.arange(times.size)
        low, high = np.maximum(places - reach, start), np.minimum(places + reach + 1, stop)
        totals, lengths = _running(np.exp(log_jumps - units)), times[high - 1] - times[low - 1] * (low > start)
        return np.log((totals[high] - totals[low]) / lengths.clip(_NOTHING)) + units


def _running(values: Floats) -> Floats:
    return np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0)])


def _drawn(saved: StepBaseline, rng: np.random.Generator, draws: int) -> Floats:
    """Return draws (t, draws) of the logs of the jumps' own errors. Given the coefficients, a jump has a gamma law."""
    shapes = 1 / saved.variances[:, None]
    gammas = rng.standard_gamma(shapes, (shapes.size, draws)).clip(_NOTHING)
    if not saved.periods.size:
        return np.log(gammas / shapes)
    firsts = np.flatnonzero(np.diff(saved.periods, prepend=-1))  # A period's level has been drawn as a coefficient.
    levels = np.add.reduceat(gammas, firsts) / np.add.reduceat(shapes, firsts)
    return np.log(gammas / shapes / levels.repeat(np.diff(firsts, append=shapes.size), axis=0))


def repeated_variances(fit: Fit) -> Floats:
    """Return the variance (p,) that each coefficient has from the errors of a step baseline, which also count apart."""
    variances = np.zeros(fit.x.size)
    for placed in fit.structure.in_role("nuisance") if fit.record.baseline and fit.record.baseline.periods.size else ():
        variances[placed.coefficients] = 1
    return variances


@dataclass(frozen=True, eq=False)
class SteppedBaseline(FittedBaseline):
    """It adds to the only predictor the log of the cumulative hazard, or of the hazard per unit of log time."""

    steps: Steps

    @classmethod
    def of(cls, fit: Fit, table: Table, x: Floats, saved: StepBaseline, seed: int) -> Self:
        """Move the jumps to x by their gradients. For draws of x, also draw the jumps' own errors from the `seed`."""
        [placed], changes = fit.structure.in_role("nuisance"), x.reshape(len(x), -1) - saved.x[:, None]
        require_memory(4 * saved.times.size * changes.shape[1], f"Drawing a baseline of {saved.times.size:,} jumps")
        log_jumps = saved.log_jumps[:, None] + (
            _drawn(saved, np.random.default_rng([seed, 5]), x.shape[1]) if x.ndim > 1 else 0
        )
        if x.ndim > 1:  # The saved levels already allow for the spread of the frailties, and so do exact draws.
            changes[placed.coefficients] -= changes[placed.coefficients].mean(axis=1, keepdims=True) * (x.shape[1] > 1)
        is_shared = (saved.places == saved.places[0]).all(axis=0)
        log_jumps = log_jumps + saved.gradients[:, is_shared] @ changes[saved.places[0, is_shared]]
        for column in np.flatnonzero(~is_shared):
            log_jumps += saved.gradients[:, column, None] * changes[saved.places[saved.strata, column]]
        return cls(fit, x, strata_of(placed.block, table), Varying.every(fit, table), Steps(saved, log_jumps))

    def addends(self, y: Floats, u: Floats, with_rate: bool) -> dict[int, Addend]:
        return {0: Addend(y, u, with_rate)}

    def value(self, addend: Addend) -> Floats:
        steps, (multiples, log_units) = self.steps, self._scales
        if addend.is_rate:
            place = steps.passed(self.strata, addend.y * (1 - 2 * TIE_TOLERANCE))
            rates = np.append(steps.log_rates, 0)[place]
            varying = sum(np.vecdot(own, self.x[each.places]) for each, own in self._at_own_times(addend))
            return np.where(place < steps.stops[self.strata, -1], rates, np.log(_NOTHING)) + addend.u + varying
        columns = np.arange(self.x.shape[1]) if self.x.ndim > 1 else 0
        totals = self._total(steps.totals, addend.y, multiples, columns)
        return np.where(totals > 0, np.log(totals.clip(_NOTHING)) + log_units, np.log(_NOTHING))

    def gradient(self, addend: Addend) -> Floats:
        """Return it as if the smoothed hazard were known, since only a ratio within a stratum is given limits."""
        width = self.steps.saved.places.shape[1]
        if addend.is_rate:
            known = np.zeros((*np.broadcast_shapes(addend.y.shape, self.strata.shape), width))
            return np.concatenate([known, *(own for _, own in self._at_own_times(addend))], axis=-1)
        found = self._total(self._gradient_totals, addend.y, self._scales[0], slice(None))
        found *= self._inverses(addend.y)[..., None]
        for each in self.varying:
            found[..., width : (width := width + each.places.shape[1])] *= each.multiples[:, None]
        return found

    @property
    def places_by_stratum(self) -> Ints:
        return self.steps.saved.places

    @property
    def jumps(self) -> Floats:
        return np.unique(self.steps.saved.times[np.isin(self.steps.saved.strata, self.strata)])

    def own_variance(self, derivatives: list[tuple[Addend, Floats]]) -> Floats | float:
        scaled = [(each.y, own * self._inverses(each.y)) for each, own in derivatives if not each.is_rate]
        squares = np.square(self._scales[0])
        return sum(
            a * b * self._total(self.steps.variances, np.minimum(s, t), squares, 0)
            for s, a in scaled
            for t, b in scaled
        )

    def _own_errors(self, addend: Addend, derivatives: Floats, weights: Floats) -> Floats:
        steps, changes = self.steps, np.zeros((len(weights), len(self.steps.totals)))
        passed, derivatives = np.broadcast_arrays(
            steps.passed(self.strata, addend.y), derivatives * self._inverses(addend.y)
        )
        for period, multiples in enumerate(self._scales[0][..., 0] if not addend.is_rate else ()):
            starts, stops = (
                np.broadcast_to(steps.starts[self.strata, period], passed.shape),
                steps.stops[self.strata, period],
            )
            for change, shares in zip(changes, weights, strict=True):
                own = (derivatives * (shares * multiples)).ravel()
                change += np.bincount(starts.ravel(), own, change.size)
                change -= np.bincount(passed.clip(starts, stops).ravel(), own, change.size)
        return np.cumsum(changes, axis=1)[:, :-1] * (steps.sizes[:, 0] * np.sqrt(steps.saved.variances))

    def _at_own_times(self, addend: Addend) -> list[tuple[Varying, Floats]]:
        """Return each varying effect's design (..., n, w). It is constant before the first event and after the last."""
        times = self.steps.times
        u = addend.u.clip(*np.log([times[times > 0].min(initial=times[-1]), times[-1]])) if self.varying else addend.u
        return [(each, each.block.functions(u) * each.multiples[:, None]) for each in self.varying]

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        """Return what multiplies each row's jumps in each period, (j, n, d), and the log of that row's unit."""
        logs = self.steps.log_units[self.strata].T[..., None] + np.zeros(self.steps.sizes.shape[1])
        for each in self.varying:
            effects = each.coefficients(self.x.reshape(len(self.x), -1)) @ each.block.functions(self.steps.clocks).T
            logs = logs + np.moveaxis(effects, -1, 0)
        units = np.nan_to_num(logs.max(axis=0), neginf=0)
        return np.exp(logs - units), units if self.x.ndim > 1 else units[:, 0]

    @cached_property
    def _gradient_totals(self) -> Floats:
        saved = self.steps.saved
        columns = [saved.gradients, *(each.block.functions(saved.clocks) for each in self.varying)]
        return _running(np.hstack(columns) * self.steps.sizes)

    def _inverses(self, y: Floats) -> Floats:
        """Return one over the cumulative hazard in each row's unit, or zero before the first jump."""
        totals = self._total(self.steps.totals, y, self._scales[0], 0)
        return (totals > 0) / totals.clip(_NOTHING)

    def _total(self, running: Floats, y: Floats, multiples: Floats, columns: Ints | slice | int) -> Floats:
        """Return each row's sum up to y of what `running` adds up, with each period's part times its `multiples`."""
        steps, rows = self.steps, np.arange(self.strata.size).reshape(-1, *[1] * (self.x.ndim - 1))
        strata, passed = self.strata[rows], steps.passed(self.strata[rows], y)
        if steps.clocks.size == 1:
            return running[passed, columns] - running[steps.starts[strata, 0], columns]
        period = np.where(passed > steps.starts[strata, 0], steps.periods[passed - 1], 0)
        wholes = multiples * (running[steps.stops[self.strata].T] - running[steps.starts[self.strata].T])
        part = running[passed, columns] - running[steps.starts[strata, period], columns]
        return _running(wholes)[period, rows, columns] + multiples[period, rows, columns] * part
