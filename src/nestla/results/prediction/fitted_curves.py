"""This module gives the curves of a fit's rows their estimates and their uncertainty."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import plural, warn
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value
from nestla.results.effects.spread import RowSpread
from nestla.results.estimates import Estimates, Linearised
from nestla.results.prediction.baselines import FittedBaseline
from nestla.results.prediction.curves import Curves, Frailty, baseline_of, solve_for_share
from nestla.results.prediction.predictors import Predictors, changes, predict
from nestla.results.prediction.steps import repeated_variances

Estimand = Callable[[Curves], Value]


class FittedCurves:
    """These are the curves of n rows, mixed over a fit's components. Responses have the shape (..., n) or (..., 1)."""

    def __init__(self, fit: Fit, table: Table, given: Floats | None = None, frailties: Collection[str] = ()) -> None:
        """Take any times (n,) that the rows have survived to, and the names of any terms to average over."""
        self._weights, self.rows, self.shape, self.given = fit.weights, len(table), (len(table),), given
        self._parts = fit.map_mixture(lambda component: _Component(component, table, given, frailties))
        first = self._parts[0].curves
        self.family, self.clock, self.jumps, self.baseline = first.family, first.clock, first.jumps, first.baseline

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
        return solve_for_share(self, share)

    def mean(self, estimand: Estimand) -> Floats:
        """Return the mixture's average of a function of the curves."""
        return np.tensordot(self._weights, [estimand(part.curves) for part in self._parts], 1)

    def estimates(self, estimand: Estimand) -> Estimates:
        """Return the estimates of such a function, with its elements flattened."""
        return Estimates.of(self._weights, [part.linearised(estimand) for part in self._parts])


def warn_of_repairs(baseline: FittedBaseline | None, table: Table) -> None:
    """Name the rows in which the effects that change with time would take the hazard below zero."""
    if baseline and (rows := table.positions[baseline.is_repaired]).size:
        warn(
            f"At some times tv() would give {plural(rows.size, 'row')} a negative hazard (first: row {rows[0]}), so it "
            "is kept just above zero there. The effect is too strong for this class: try survival_likelihood='cox'."
        )


class _Alike(NamedTuple):
    """Some rows whose baselines have the same w coordinates, which are followed by the m hyperparameters."""

    rows: Ints | slice
    among: Floats  # (w + m, w + m): their covariance
    across: Floats  # (w + m, K, rows): their covariance with the predictors


class _Component:
    def __init__(self, whole: Fit, table: Table, given: Floats | None, frailties: Collection[str]) -> None:
        fit = self._fit = whole.without({*whole.structure.description.excluded, *frailties}) if frailties else whole
        self._table, nodes = table, _frailties(whole, table, frailties) if frailties else []
        self._in_theta = {~key[0] for each in nodes for shift in each.shifts for key in shift.partials}
        eta, baseline = predict(fit, table, with_variance=False).mean, baseline_of(fit, table, fit.x)
        self._with_jets = Curves(fit.structure.response, eta, fit.theta, baseline, nodes, given)
        self.curves = self._with_jets.plain

    def linearised(self, estimand: Estimand) -> Linearised:
        """Return a function's value and variance, allowing for the predictors, the baseline and θ."""
        curves = self._with_jets.differentiated(self._fit.theta_jets)
        found, baseline, predictors = estimand(curves), curves.baseline, range(len(curves.eta))
        shape, derivatives = np.broadcast_shapes(np.shape(found.value), curves.shape), curves.derivatives(found)
        in_eta = Jet(found.value, {(k,): found[k] for k in predictors if (k,) in found.partials}, 1)
        value, variance, variance_derivatives = self._predictors.linearised(in_eta)
        variance, parts = variance + np.zeros(shape), [np.asarray(found[~j])[..., None] for j in self._uncertain]
        if baseline:
            variance += baseline.own_variance(derivatives)
            terms = (np.asarray(own)[..., None] * baseline.gradient(addend) for addend, own in derivatives)
            parts.insert(0, sum(terms, np.zeros(baseline.places.shape[1])))
        if parts:
            gradient = np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], axis=-1)
            for rows, among, across in self._groups:
                own = gradient[..., rows, :]
                variance[..., rows] += np.vecdot(own @ among, own)
                for (k,), partial in in_eta.partials.items():
                    variance[..., rows] += (
                        2 * np.broadcast_to(partial, shape)[..., rows] * np.vecdot(own, across[:, k].T)
                    )
        return Linearised(value, variance, variance_derivatives)

    @cached_property
    def _uncertain(self) -> list[int]:
        """Return the hyperparameters on which a curve depends directly."""
        return sorted({*self._fit.uncertainty.auxiliaries, *self._in_theta})

    @cached_property
    def _predictors(self) -> Predictors:
        return predict(self._fit, self._table, with_df=True)

    @cached_property
    def _groups(self) -> list[_Alike]:
        fit, baseline, size = self._fit, self.curves.baseline, self._fit.x.size
        with_theta = fit.uncertainty.with_theta[:, self._uncertain]
        x_with_theta, of_theta = with_theta[:size], with_theta[size:][self._uncertain]
        if baseline is None:
            return [_Alike(slice(None), of_theta, changes(fit, self._table, x_with_theta))]
        groups, jacobian, repeated = [], baseline.jacobian, repeated_variances(fit)
        for rows, places in _distinct(baseline.places):
            own = jacobian[places]
            with_x = np.hstack([fit.uncertainty.times(own.T.toarray()), x_with_theta])
            among = np.vstack([upper := own @ with_x, np.hstack([upper[:, places.size :].T, of_theta])])
            among[: places.size, : places.size] -= np.diag(repeated[places])
            groups.append(_Alike(rows, among, changes(fit, self._table.take(rows), with_x)))
        return groups


def _distinct(places: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
    """Yield each distinct row of a matrix, after the positions at which it stands."""
    varying = places[:, (places != places[:1]).any(axis=0)]
    if not varying.size:
        yield from ((slice(None), first) for first in places[:1])
        return
    order = np.lexsort(varying.T)
    for rows in np.split(order, 1 + np.flatnonzero(np.diff(varying[order], axis=0).any(axis=1))):
        yield rows, places[rows[0]]


def _frailties(fit: Fit, table: Table, names: Collection[str]) -> list[Frailty]:
    """Return the nodes that average some random terms over their populations. Their shifts are Jets in θ."""
    bare = fit.without({placed.block.name for placed in fit.structure.blocks if placed.block.is_random})
    is_known = ~table.missing(name for name in table.columns if name in fit.covariate_names)
    spread = RowSpread.of(bare, table.take(is_known), np.zeros((0, is_known.sum())), names, of_all_terms=False)
    nodes = spread.nodes((np.cumsum(is_known) - 1).clip(0)) if is_known.any() else ()
    return [
        Frailty([Jet(own, {(~j,): each[k] for j, each in in_theta}, 1) for k, own in enumerate(shifts)], np.log(weight))
        for shifts, weight, in_theta in nodes
    ]
