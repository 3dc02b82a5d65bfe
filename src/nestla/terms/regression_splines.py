"""This module builds the columns of `ns(x, df=)` and `bs(x, df=)`, the unpenalised splines of R (Hastie 1992)."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import numbers
from nestla.formula.options import Options, items, number, whole
from nestla.formula.piecewise import Piecewise
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.training import Training

SPLINE_FUNCTIONS = ("ns", "bs")
_MOST_COLUMNS = 200  # Each is dense and is evaluated by itself, so a larger basis is better made by s().
_CANDIDATES = 1024  # More values in each pass find a quantile in fewer passes, and make each slower.


class SplineOptions(NamedTuple):
    degree: int
    inner_count: int  # of the knots
    knots: list[float] | None  # if they are not at quantiles
    ends: list[float] | None  # if they are not those of the range

    @classmethod
    def read(cls, call: Node) -> "SplineOptions":
        is_natural = call.function == "ns"
        options = Options(call, ("df", "knots", "Boundary.knots", *["degree"] * (not is_natural)))
        if not 1 <= len(call.positional) <= 2 - ("df" in options.given):
            raise call.error(f"{call.function}() takes a column and its degrees of freedom, as in ns(x, df=4).")
        options.given |= dict(zip(["df"], call.positional[1:], strict=False))
        options.exclusive("df", "knots")
        degree = options.get("degree", whole(1, 7), 3)
        fewest = 1 if is_natural else degree
        knots, ends = (options.get(option, _sorted_numbers, None) for option in ("knots", "Boundary.knots"))
        if ends is not None and not len(set(ends)) == len(ends) == 2:
            raise options.given["Boundary.knots"].error("Boundary.knots takes two different numbers.")
        return cls(degree, options.get("df", whole(fewest, _MOST_COLUMNS), fewest) - fewest, knots, ends)


def _sorted_numbers(node: Node) -> list[float] | None:
    return sorted(map(number, items(node)))


def spline_columns(call: Node, expression: Node, data: Training) -> list[Node]:
    """Return an expression for each column of a spline in the `expression`. None of them is constant."""
    from scipy.interpolate import BSpline

    options, is_natural = SplineOptions.read(call), call.function == "ns"
    degree, (low, high), inner = options.degree, *_knots(call, options, expression, data)
    knots = np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])
    basis, breaks = BSpline(knots, np.eye(knots.size - degree - 1)[:, 1:], degree), np.unique(knots)
    starts = np.append(low, breaks)
    pieces = np.stack([basis(starts, power) / math.factorial(power) for power in range(degree + 1)], axis=1)
    if is_natural:  # It has no curvature at the ends, and goes on as a line beyond them.
        pieces = pieces @ np.linalg.qr(basis([low, high], 2).T, mode="complete")[0][:, 2:]
        pieces[[0, -1], 2:] = 0
    return [Piecewise(breaks, own).of(expression) for own in np.moveaxis(pieces, 2, 0)]


def _knots(call: Node, options: SplineOptions, expression: Node, data: Training) -> tuple[list[float], Floats]:
    """Return the boundary knots and the inner ones."""
    distinct = data.distinct(expression)
    low, high = options.ends or (float(distinct[0]), float(distinct[len(distinct) - 1]))
    if low == high:
        raise CompilationError(f"{call.text} needs more than one value of '{expression.text}'.")
    if options.knots is not None:
        if not all(low < knot < high for knot in options.knots):
            raise CompilationError(f"The knots of {call.text} must lie between its ends, {low:g} and {high:g}.")
        return [low, high], np.array(options.knots)

    def counts_up_to(limits: Floats, rows: Table, counts: Floats) -> Floats:
        x = numbers(expression, rows)
        return np.bincount(np.searchsorted(limits, x), counts * ((low <= x) & (x <= high)), limits.size + 1).cumsum()

    # Each quantile lies between two order statistics, which a search among the distinct values finds.
    total = data.sum(partial(counts_up_to, np.zeros(0)))[0]
    places = np.arange(1, options.inner_count + 1) / (options.inner_count + 1) * (total - 1)
    wanted = np.concatenate([np.floor(places), np.ceil(places)])
    below: Ints = np.full(wanted.size, -1)
    above: Ints = np.full(wanted.size, len(distinct) - 1)
    while (above - below > 1).any():
        ranks = np.unique(np.linspace(below, above, _CANDIDATES).round().astype(np.int64).clip(0))
        first = np.searchsorted(data.sum(partial(counts_up_to, distinct[ranks]))[:-2], wanted, side="right")
        below, above = np.append(-1, ranks)[first], ranks[first]
    before, after = np.split(distinct[above], 2) if wanted.size else (places, places)
    inner = before + places % 1 * (after - before)
    if (is_on_end := (inner <= low) | (inner >= high)).any():
        data.settings.warnings.append(
            f"So many values of '{expression.text}' are at an end of its range that {call.text} loses "
            f"{is_on_end.sum()} of its knots. Give your own with knots=."
        )
    return [low, high], inner[~is_on_end]
