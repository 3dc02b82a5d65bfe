"""This module evaluates survivor functions, for the rows of one fit or for their posterior draws."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import INTERVAL, can_evaluate, is_open, names_in
from nestla.model.response import Response
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value, value_of
from nestla.numerics.calculus.roots import bracketed_newton
from nestla.results.prediction.baselines import Addend, FittedBaseline, SplineBaseline
from nestla.results.prediction.steps import SteppedBaseline

_EARLIEST = 1e-300  # stands for time zero
_FARTHEST = 690.0  # in the clock's units: a search for a quantile any further out would overflow exp
_TOLERANCE = 1e-9  # in the clock's units: a smaller one costs more Newton steps


def baseline_of(fit: Fit, table: Table, x: Floats, seed: int = 0) -> FittedBaseline | None:
    """Return the baseline at coefficients x of shape (p,) or (p, draws), or None if the family has its own."""
    assert isinstance(fit.family, CurveFamily)
    if fit.record.baseline:
        return SteppedBaseline.of(fit, table, x, fit.record.baseline, seed)
    return SplineBaseline.of(fit, table, x, fit.family.spline) if fit.family.spline else None


class Frailty(NamedTuple):
    """One node of a quadrature over the groups' effects."""

    shifts: Sequence[Value]  # of each predictor
    log_weight: float


@dataclass(frozen=True)
class Curves:
    """These are survivor functions at predictors of shape (K, n) or (K, n, draws). Responses broadcast against η[0].

    They are averaged over any `frailties`, and conditional on surviving to any time that is `given`. With a `tape`,
    results are Jets. Variable K + i is then the addend of the baseline that is item i of the tape.
    """

    response: Response
    eta: Sequence[Value] | Floats
    theta: Sequence[Value] | Floats
    baseline: FittedBaseline | None
    frailties: Sequence[Frailty] = ()
    given: Floats | None = None
    tape: list[Addend] | None = field(default=None, repr=False)

    @property
    def family(self) -> CurveFamily:
        assert isinstance(self.response.family, CurveFamily)
        return self.response.family

    @property
    def jumps(self) -> Floats | None:
        """Return the times at which the curves jump, or None if they are smooth."""
        return self.baseline.jumps if self.baseline else None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(value_of(self.eta[0]))

    def differentiated(self, theta: Sequence[Value]) -> Self:
        """Return curves with an empty tape, in which predictor k is variable k."""
        return replace(self, eta=[Jet.variable(row, k, 1) for k, row in enumerate(self.eta)], theta=theta, tape=[])

    @property
    def plain(self) -> Self:
        """Return the curves without derivatives."""
        frailties = [Frailty(list(map(value_of, shifts)), weight) for shifts, weight in self.frailties]
        eta, theta = (list(map(value_of, each)) for each in (self.eta, self.theta))
        return replace(self, eta=eta, theta=theta, frailties=frailties, tape=None)

    def derivatives(self, found: Jet) -> list[tuple[Addend, Floats]]:
        """Return each addend on the tape that a result depends on, with the result's derivatives in it."""
        return [(each, found[j]) for j, each in enumerate(self.tape or (), len(self.eta)) if (j,) in found.partials]

    def clock(self, y: Floats) -> Floats:
        return self.family.clock(np.maximum(y, self.family.support.limits[0] + _EARLIEST))

    def predictors(self, y: Floats, with_rate: bool = False) -> list[Value]:
        """Return the predictors with the baseline at responses y."""
        eta: list[Value] = list(self.eta)
        if self.baseline:
            for k, addend in self.baseline.addends(np.asarray(y), self.clock(y), with_rate).items():
                value: Value = self.baseline.value(addend)
                if self.tape is not None:
                    value = Jet.variable(value, len(eta) + len(self.tape), 1)
                    self.tape.append(addend)
                eta[k] = value if k else eta[k] + value
        return eta

    def at(self, function: Callable[..., Value], y: Floats, with_rate: bool = False) -> Value:
        """Evaluate one of the family's functions of the clock u, η and the auxiliary parameters, with no frailty."""
        return self._of(function, y, self.predictors(y, with_rate))

    def linear_predictor(self, y: Floats) -> Value:
        """Return the family's index at responses y. That of a Cox model leaves out its baseline."""
        if self.jumps is None:
            return self.at(self.family.linear_predictor, y)
        return self.eta[0] + 0 * y

    def log_survival(self, y: Floats) -> Value:
        if self.given is None:
            return self._from_zero(y)
        return np.minimum(self._from_zero(np.maximum(y, self.given)) - self._from_zero(self.given), 0)

    def log_hazard(self, y: Floats) -> Value:
        """Return the log hazard per unit of the family's clock, whether or not y is before the time `given`."""
        if not self.frailties:
            return self.at(self.family.log_hazard, y, with_rate=True)
        survivals, hazards = (
            self._at_nodes(self.family.log_survival, y),
            self._at_nodes(self.family.log_hazard, y, True),
        )
        return self._averaged(list(map(np.add, survivals, hazards))) - self._averaged(survivals)

    def quantile(self, share: Floats) -> Floats:
        return solve_for_share(self.plain, share)

    def _of(self, function: Callable[..., Value], y: Floats, eta: list[Value]) -> Value:
        return function(self.clock(y), eta[0], *self.response.auxiliaries(eta, self.theta))

    def _at_nodes(self, function: Callable[..., Value], y: Floats, with_rate: bool = False) -> list[Value]:
        eta = self.predictors(y, with_rate)
        return [self._of(function, y, list(map(np.add, eta, each.shifts))) for each in self.frailties]

    def _averaged(self, logs: list[Value]) -> Value:
        """Return the log of the average over the frailties, given the log at each of them."""
        highest = np.max(list(map(value_of, logs)), axis=0).clip(-1e300)
        terms = (np.exp(own + (each.log_weight - highest)) for own, each in zip(logs, self.frailties, strict=True))
        return np.log(sum(terms)) + highest

    def _from_zero(self, y: Floats) -> Value:
        function = self.family.log_survival
        found = self._averaged(self._at_nodes(function, y)) if self.frailties else self.at(function, y)
        return np.minimum(found, 0) * (y > self.family.support.limits[0])


def solve_for_share(curves: Any, share: Floats) -> Floats:
    """Return the quantile at each share, which may be infinite. The `curves` are `Curves` or a mixture of them.

    The log cumulative hazard is nearly straight on the clock, so Newton's method is used, within a bracket.
    """
    family, share = curves.family, np.broadcast_to(share, np.broadcast_shapes(np.shape(share), curves.shape))
    if (jumps := curves.jumps) is not None:
        return _among_jumps(curves.log_survival, np.append(jumps, np.inf), np.log1p(-share))
    unit, target = family.clock_unit, np.log(-np.log1p(-share))

    def value_and_derivative(place: Floats) -> tuple[Floats, Floats]:
        y = family.response_at(family.typical + unit * place)
        level = np.log(-curves.log_survival(y))
        return level - target, unit * np.exp(curves.log_hazard(y) - level)

    def between(low: Floats, high: Floats) -> Floats:
        """Bisect on the arcsinh scale, because the bracket is vast and the answer is most often near zero."""
        return np.sinh(0.5 * (np.arcsinh(low) + np.arcsinh(high)))

    place = bracketed_newton(value_and_derivative, np.zeros(target.shape), (-_FARTHEST, _FARTHEST), _TOLERANCE, between)
    return np.where(place > _FARTHEST - 1, np.inf, family.response_at(family.typical + unit * place))


def _among_jumps(log_survival: Callable[[Floats], Floats], times: Floats, target: Floats) -> Floats:
    """Return the first of the sorted `times` at which log survival is at most the `target`, or else the last."""
    low, high = np.zeros(target.shape, dtype=np.int64), np.full(target.shape, times.size - 1)
    for _ in range(int(times.size - 1).bit_length()):
        middle = (low + high) // 2
        is_reached = (log_survival(times[middle]) <= target) | (low == high)
        low, high = np.where(is_reached, low, middle + 1), np.where(is_reached, middle, high)
    return np.where(np.isnan(log_survival(np.ones(target.shape))), np.nan, times[high])


def knot_times(family: CurveFamily) -> Floats:
    return family.response_at(family.spline.knots) if family.spline else np.empty(0)


def bounded_by_knots(limits: Floats, times: Floats, at_knots: Floats, knots: Floats) -> Floats:
    """Tighten survival limits so that they never rise with time.

    Where a slope of the spline is poorly determined, the delta method's limits turn back. But a lower limit at a knot
    holds at all earlier times too, and an upper one at all later times. `limits` has the shape (2, T, n), `times` (T,
    n) or (T, 1), and `at_knots` (2, knots, n).
    """
    places, zeros = np.broadcast_to(np.searchsorted(knots, times), limits[0].shape), np.zeros((1, limits.shape[-1]))
    floors = np.maximum.accumulate(np.vstack([at_knots[0], zeros])[::-1])[::-1]
    ceilings = np.minimum.accumulate(np.vstack([zeros + 1, at_knots[1]]))
    return limits.clip(np.take_along_axis(floors, places, 0), np.take_along_axis(ceilings, places, 0))


def read_with_response(fit: Fit, data: Any, others: Iterable[str] = ()) -> Table:
    """Read the covariates, and the response if the table has it."""
    needed, optional = [*fit.covariate_names, *others], names_in(fit.structure.description.response)
    return fit.read(data, needed + optional, set(optional) - set(needed))


def has_responses(fit: Fit, table: Table) -> bool:
    return can_evaluate(fit.structure.description.response, table)


def own_responses(fit: Fit, table: Table) -> Floats:
    """Return each row's response, or NaN where it is missing."""
    node, family = fit.structure.description.response, fit.family
    assert isinstance(family, CurveFamily)
    is_known = ~table.missing(name for name in names_in(node) if name in table.columns)
    if node.function == INTERVAL:
        is_known = ~(is_open(node.args[0], table) & is_open(node.args[1], table))
    known, y = table.take(is_known), np.full(len(table), np.nan)
    y[is_known] = values = family.read_response(column := family.response_in(node, known))
    is_valid = np.isfinite(values) & (values >= family.support.limits[0])
    known.require(is_valid, column, f"{family.label} needs finite {family.support.description}")
    return y
