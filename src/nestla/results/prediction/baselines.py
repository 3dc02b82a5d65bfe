"""A fitted baseline adds a function of the response to a family's predictors, in each of n rows.

Responses y broadcast against (n,), or against (n, draws) if the coefficients are draws.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.formula.expressions import names_in
from nestla.model.reporting import reported, reported_jacobian
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.terms.base import Block
from nestla.terms.follow_up import TimeVarying

_BATCH_NUMBERS = 2**16  # larger batches of gradients spend less time in Python, and take more memory
# A row whose hazard would be negative somewhere keeps this share of the baseline's slopes. Less is truer to the fit,
# and makes the errors of its log hazard larger still.
_LEAST_SLOPE = 1e-3
_CHECKED_POINTS = 4  # between two knots; more would find a briefer negative hazard


class Addend(NamedTuple):
    """This names what a baseline adds to one predictor: its cumulative part or its rate, at some responses."""

    y: Floats
    u: Floats  # the same on the family's clock
    is_rate: bool


class Varying(NamedTuple):
    """An effect that changes with time, in n rows."""

    block: TimeVarying
    places: Ints  # (n, w): the coefficients of each row's curve
    multiples: Floats  # (n,)

    @classmethod
    def every(cls, fit: Fit, table: Table) -> list["Varying"]:
        found, description = [], fit.structure.description
        for block, _, coefficients, _ in fit.structure.blocks:
            if isinstance(block, TimeVarying) and block.name not in description.excluded:
                first, multiples = np.zeros(len(table), dtype=np.int64), np.zeros(len(table))
                is_known = ~table.missing(fit.covariate_names)
                first[is_known], multiples[is_known] = block.loadings(table.take(is_known))
                places = coefficients.start + first[:, None] + np.arange(len(block.to_slopes))
                found.append(cls(block, places, multiples))
        return found

    def coefficients(self, x: Floats) -> Floats:
        """Return those of each row's own curve, (n, w) or (n, draws, w), for x of shape (p,) or (p, draws)."""
        return np.moveaxis((x[self.places].T * self.multiples).T, 1, -1)

    def take(self, rows: Ints) -> "Varying":
        return Varying(self.block, self.places[rows], self.multiples[rows])


def strata_of(block: Block, table: Table) -> Ints:
    """Return the level (n,) of the factor of a baseline's block, or 0 where there is none or it is missing."""
    strata = np.zeros(len(table), dtype=np.int64)
    for factor in block.closed_factors:
        is_known = ~table.missing(names_in(factor.expression))
        strata[is_known] = factor.codes(table.take(is_known))
    return strata


@dataclass(frozen=True, eq=False)
class FittedBaseline(ABC):
    """What a baseline adds to a row depends on w coordinates, which are among the values that `jacobian` describes."""

    fit: Fit
    x: Floats  # (p,) or (p, draws)
    strata: Ints  # (n,)
    varying: list[Varying]

    def take(self, rows: Ints) -> Self:
        return replace(self, strata=self.strata[rows], varying=[each.take(rows) for each in self.varying])

    @abstractmethod
    def addends(self, y: Floats, u: Floats, with_rate: bool) -> dict[int, Addend]:
        """Return what each predictor needs, by its number, for a survivor function or `with_rate` a hazard."""

    @abstractmethod
    def value(self, addend: Addend) -> Floats:
        """Return an addend's values."""

    @abstractmethod
    def gradient(self, addend: Addend) -> Floats:
        """Return an addend's gradient in each row's own coordinates, along a new last axis."""

    @property
    @abstractmethod
    def places_by_stratum(self) -> Ints:
        """Return the positions (strata, ...) of the coordinates that come before those of the `varying` effects."""

    @property
    def places(self) -> Ints:
        """Return the positions (n, w) of each row's coordinates."""
        return np.hstack([self.places_by_stratum[self.strata], *(each.places for each in self.varying)])

    @property
    def jacobian(self) -> sparse.csr_array:
        """Return the derivatives (p, p) in x of the values among which the coordinates are."""
        return sparse.eye_array(len(self.x), format="csr")

    @property
    def jumps(self) -> Floats | None:
        """Return the sorted times at which some row's curve jumps, or None if the curves are smooth."""
        return None

    @property
    def is_repaired(self) -> Mask:
        """Return whether each row's hazard would have been negative at some time."""
        return np.zeros(self.strata.size, dtype=bool)

    def own_variance(self, derivatives: list[tuple[Addend, Floats]]) -> Floats | float:
        """Return the variance, given the coefficients, of estimands with these derivatives in some addends."""
        return 0.0

    def _own_errors(self, addend: Addend, derivatives: Floats, weights: Floats) -> Floats:
        """Return how q sums over rows, with `weights` (q, n), move with e errors that are apart from the coefficients.

        The errors are independent and standard normal, and the result is (q, e).
        """
        return np.zeros((len(weights), 0))

    def summed(self, derivatives: list[tuple[Addend, Floats]], weights: Floats) -> tuple[Floats, Floats]:
        """Return the gradients in x, (p, q), and in the baseline's own errors, (e, q), of q sums over the rows.

        The sums have the `weights` (q, n), and the rows' terms have these `derivatives` in some addends.
        """
        gradients = sum(self._pulled_back(addend, own, weights) for addend, own in derivatives)
        return np.asarray(gradients), np.transpose(sum(self._own_errors(*each, weights) for each in derivatives))

    def _pulled_back(self, addend: Addend, derivatives: Floats, weights: Floats) -> Floats:
        """Return the gradients (p, q) in x of sums over rows and times, with `derivatives` (..., n) in an addend."""
        count, places = self.strata.size, self.places
        y, u, derivatives = (
            each.reshape(-1, count) for each in np.broadcast_arrays(*addend[:2], derivatives * np.ones(count))
        )
        by_row, step = np.zeros(places.shape), max(_BATCH_NUMBERS // count, 1)
        for own in (slice(start, start + step) for start in range(0, len(y), step)):
            by_row += np.einsum("tn,tnw->nw", derivatives[own], self.gradient(Addend(y[own], u[own], addend.is_rate)))
        starts = places.shape[1] * np.arange(count + 1)
        matrix = sparse.csr_array((by_row.ravel(), places.ravel(), starts), (count, len(self.x)))
        return np.asarray(self.jacobian.T @ (matrix.T @ weights.T))


@dataclass(frozen=True, eq=False)
class SplineBaseline(FittedBaseline):
    """A monotone spline, whose value and derivative are the predictors 1 and 2. Its coordinates are its slopes."""

    spline: MonotoneSpline
    start: int  # the position of the first slope
    slopes: Floats  # by stratum, any draws, and knot

    @classmethod
    def of(cls, fit: Fit, table: Table, x: Floats, spline: MonotoneSpline) -> Self:
        placed = next(placed for placed in fit.structure.blocks if placed.predictor == 1)
        values = reported(fit.structure, x, fit.theta)[placed.coefficients].reshape(-1, spline.size, *x.shape[1:])
        slopes = np.ascontiguousarray(np.moveaxis(values, 1, -1))
        strata = strata_of(placed.block, table)
        return cls(fit, x, strata, Varying.every(fit, table), spline, placed.coefficients.start, slopes)

    def addends(self, y: Floats, u: Floats, with_rate: bool) -> dict[int, Addend]:
        return {k: Addend(y, u, k == 2) for k in range(1, 2 + with_rate)}

    def value(self, addend: Addend) -> Floats:
        level = 0 if addend.is_rate else sum(each.coefficients(self.x) @ each.block.means for each in self.varying)
        return np.vecdot(self.spline.functions(addend.u, 1 - addend.is_rate), self._of_rows[0]) - level

    def gradient(self, addend: Addend) -> Floats:
        functions = self.spline.functions(addend.u, 1 - addend.is_rate)
        if not self.varying:
            return functions
        others = (
            (functions @ block.to_slopes - block.means * (not addend.is_rate)) * multiples[:, None]
            for block, _, multiples in self.varying
        )
        return np.concatenate(np.broadcast_arrays(functions, *others), axis=-1)

    @property
    def places_by_stratum(self) -> Ints:
        return self.start + np.arange(len(self.slopes) * self.spline.size).reshape(len(self.slopes), -1)

    @property
    def jacobian(self) -> sparse.csr_array:
        return reported_jacobian(self.fit.structure, self.x, self.fit.theta)[0]

    @property
    def is_repaired(self) -> Mask:
        return np.broadcast_to(self._of_rows[1], self.strata.shape)

    @cached_property
    def _of_rows(self) -> tuple[Floats, Mask | bool]:
        """Return each row's slopes, and whether they had to be raised to keep its hazard positive."""
        plain = self.slopes if len(self.slopes) == 1 else self.slopes[self.strata]
        if not self.varying:
            return plain, False
        slopes = plain + sum(each.coefficients(self.x) @ each.block.to_slopes.T for each in self.varying)
        knots = self.spline.knots
        points = np.interp(np.arange(0, knots.size, 1 / _CHECKED_POINTS), np.arange(knots.size), knots)
        is_negative = (slopes @ self.spline.functions(points).T).min(axis=-1) <= 0
        return np.where(is_negative[..., None], np.maximum(slopes, _LEAST_SLOPE * plain), slopes), is_negative
