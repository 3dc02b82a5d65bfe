"""This module evaluates survivor functions, for the rows of one fit or for their posterior draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import can_evaluate, evaluate, names_in
from nestla.model.layout import Placed
from nestla.model.reporting import reported, reported_jacobian
from nestla.model.response import Response
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.roots import bracketed_newton
from nestla.results.estimates import Estimates, Linearised
from nestla.results.prediction.predictors import Predictors, changes, predict

_EARLIEST = 1e-300  # stands for time zero
_FARTHEST = 690.0  # in the clock's units: a search for a quantile any further out would overflow exp
_TOLERANCE = 1e-9  # in the clock's units: a smaller one costs more Newton steps


class BaselineSlopes(NamedTuple):
    """These are the coefficients of a family's monotone spline, which are its slopes at the knots."""

    placed: Placed
    values: Floats  # by stratum, any draws, and slope
    strata: Ints | None  # that of each row

    @classmethod
    def of(cls, fit: Fit, table: Table, x: Floats) -> "BaselineSlopes | None":
        """Return the slopes at coefficients x of shape (p,) or (p, draws), or None if the family has no spline."""
        assert isinstance(fit.family, CurveFamily)
        if fit.family.spline is None:
            return None
        placed = next(placed for placed in fit.structure.blocks if placed.predictor == 1)
        values = reported(fit.structure, x, fit.theta)[placed.coefficients]
        values, strata = values.reshape(-1, fit.family.spline.size, *x.shape[1:]), None
        for factor in placed.block.closed_factors:
            strata, is_known = np.zeros(len(table), dtype=np.int64), ~table.missing(names_in(factor.expression))
            strata[is_known] = factor.codes(table.take(is_known))
        return cls(placed, np.ascontiguousarray(np.moveaxis(values, 1, -1)), strata)

    def slopes(self, rows: Ints | slice) -> Floats:
        return self.values if self.strata is None else self.values[self.strata[rows]]


@dataclass(frozen=True)
class Curves:
    """These are survivor functions at predictors of shape (K, n) or (K, n, draws). Responses broadcast against η[0]."""

    response: Response
    eta: Floats
    theta: Floats
    slopes: Floats | None

    @property
    def family(self) -> CurveFamily:
        assert isinstance(self.response.family, CurveFamily)
        return self.response.family

    def clock(self, y: Floats) -> Floats:
        return self.family.clock(np.maximum(y, self.family.support.limits[0] + _EARLIEST))

    def predictors(self, u: Floats, with_rate: bool = False) -> list[Value]:
        eta: list[Value] = list(self.eta)
        if self.family.spline and self.slopes is not None:
            series = self.family.spline.series(u, 1)
            for k in range(1, 2 + with_rate):
                eta[k] = np.vecdot(next(series), self.slopes)
        return eta

    def at(self, function: Callable[..., Value], y: Floats, with_rate: bool = False) -> Floats:
        """Evaluate one of the family's functions of the clock u, η and the auxiliary parameters, at responses y."""
        eta = self.predictors(u := self.clock(y), with_rate)
        return np.asarray(function(u, eta[0], *self.response.auxiliaries(eta, self.theta)))

    def log_survival(self, y: Floats) -> Floats:
        return np.minimum(self.at(self.family.log_survival, y), 0) * (y > self.family.support.limits[0])

    def log_hazard(self, y: Floats) -> Floats:
        """Return the log hazard per unit of the family's clock."""
        return self.at(self.family.log_hazard, y, with_rate=True)

    def quantile(self, share: Floats) -> Floats:
        return solve_for_share(self.family, lambda y: (self.log_survival(y), self.log_hazard(y)), share)


def solve_for_share(family: CurveFamily, curve: Callable[[Floats], tuple[Floats, Floats]], share: Floats) -> Floats:
    """Return the quantile at each share, which may be infinite. `curve` gives log survival and log hazard.

    The log cumulative hazard is nearly straight on the clock, so Newton's method is used, within a bracket.
    """
    unit, target = family.clock_unit, np.log(-np.log1p(-share))

    def value_and_derivative(place: Floats) -> tuple[Floats, Floats]:
        log_survival, log_hazard = curve(family.response_at(family.typical + unit * place))
        level = np.log(-log_survival)
        return level - target, unit * np.exp(log_hazard - level)

    def between(low: Floats, high: Floats) -> Floats:
        """Bisect on the arcsinh scale, because the bracket is vast and the answer is most often near zero."""
        return np.sinh(0.5 * (np.arcsinh(low) + np.arcsinh(high)))

    place = bracketed_newton(value_and_derivative, np.zeros(target.shape), (-_FARTHEST, _FARTHEST), _TOLERANCE, between)
    return np.where(place > _FARTHEST - 1, np.inf, family.response_at(family.typical + unit * place))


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
    is_known = ~table.missing(name for name in names_in(node) if name in table.columns)
    known, y = table.take(is_known), np.full(len(table), np.nan)
    y[is_known] = values = family.read_response(column := evaluate(node, known))
    is_valid = np.isfinite(values) & (values >= family.support.limits[0])
    known.require(is_valid, column, f"{family.label} needs finite {family.support.description}")
    return y


class FittedCurves:
    """These are the curves of n rows, mixed over a fit's components. Responses have the shape (..., n) or (..., 1)."""

    def __init__(self, fit: Fit, table: Table) -> None:
        self._weights, self.rows = fit.weights, len(table)
        self._parts = fit.map_mixture(lambda component: _Component(component, table))
        self.family, self.clock = self._parts[0].curves.family, self._parts[0].curves.clock

    def log_survival(self, y: Floats) -> Floats:
        each = self._weighted(y)
        return each[0] if len(each) == 1 else np.minimum(logsumexp(each, axis=0), 0)

    def log_hazard(self, y: Floats) -> Floats:
        """Return the log hazard per unit of the family's clock."""
        each = np.array([part.curves.log_hazard(y) for part in self._parts])
        return each[0] if len(each) == 1 else logsumexp(each, axis=0, b=softmax(self._weighted(y), axis=0))

    def _weighted(self, y: Floats) -> list[Floats]:
        return [part.curves.log_survival(y) + np.log(w) for w, part in zip(self._weights, self._parts, strict=True)]

    def quantile(self, share: Floats) -> Floats:
        share = np.broadcast_to(share, (*share.shape[:-1], self.rows))
        return solve_for_share(self.family, lambda y: (self.log_survival(y), self.log_hazard(y)), share)

    def mean(self, function: Callable[..., Value], y: Floats) -> Floats:
        """Return the mixture's average of one of the family's functions of u, η and the auxiliary parameters."""
        return np.tensordot(self._weights, [part.curves.at(function, y) for part in self._parts], 1)

    def estimates(self, function: Callable[..., Value], y: Floats) -> Estimates:
        """Return the estimates of such a function, with its elements flattened."""
        return Estimates.of(self._weights, [part.linearised(function, y) for part in self._parts])


class _Component:
    def __init__(self, fit: Fit, table: Table) -> None:
        self._fit, self._table, self._baseline = fit, table, BaselineSlopes.of(fit, table, fit.x)
        slopes = self._baseline and self._baseline.slopes(slice(None))
        self.curves = Curves(fit.structure.response, predict(fit, table, with_variance=False).mean, fit.theta, slopes)

    def linearised(self, function: Callable[..., Value], y: Floats) -> Linearised:
        """Return a function's value and variance, allowing for the predictors, the spline and θ."""
        curves, u = self.curves, self.curves.clock(y)
        eta, forms = (
            [Jet.variable(row, k, 1) for k, row in enumerate(curves.predictors(u))],
            dict(self._predictors.forms),
        )
        if curves.family.spline:
            functions, (among, across) = curves.family.spline.functions(u, 1), self._of_baseline
            forms[1, 1] = np.vecdot((functions[..., None, :] @ among)[..., 0, :], functions)
            forms |= {(min(k, 1), max(k, 1)): 2 * np.vecdot(own, functions) for k, own in across.items()}
        found = function(u, eta[0], *curves.response.auxiliaries(eta, self._fit.theta_jets))
        return self._predictors._replace(forms=forms).linearised(found)

    @cached_property
    def _predictors(self) -> Predictors:
        return predict(self._fit, self._table, with_df=True)

    @cached_property
    def _of_baseline(self) -> tuple[Floats, dict[int, Floats]]:
        """Return the covariance of each row's spline slopes among themselves, and with each other predictor."""
        fit, baseline = self._fit, self._baseline
        assert baseline is not None
        jacobian = reported_jacobian(fit.structure, fit.x, fit.theta)[0][baseline.placed.coefficients]
        levels, size = baseline.values.shape
        with_slopes = fit.uncertainty.times(jacobian.T.toarray())
        among = np.einsum("lilj->lij", (jacobian @ with_slopes).reshape(levels, size, levels, size))
        strata = np.zeros(len(self._table), dtype=np.int64) if baseline.strata is None else baseline.strata
        across = np.empty((size, *self.curves.eta.shape))
        for level in np.unique(strata):
            own = with_slopes[:, level * size : (level + 1) * size]
            across[..., strata == level] = changes(fit, self._table.take(strata == level), own)
        others = (k for k in range(len(self.curves.eta)) if k not in baseline.placed.predictors)
        return among if baseline.strata is None else among[strata], {k: across[:, k].T for k in others}
