"""This module reads the functions that split a number's range at breaks: `cut`, and the columns of a spline."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from nestla.errors import suggestion
from nestla.formula.tree import Node, flag, items, number
from nestla.numerics.arrays import Floats, Ints

_CUT_OPTIONS = ("breaks", "labels", "right", "include.lowest", "include_lowest")
_INFINITIES = ("Inf", "inf", "np.inf")
_MOST_INTERVALS = 10_000  # More are surely a mistake, and their labels would take long to write.
_MARGIN = 1e-3  # As in R, even intervals reach this share of the range beyond it, so that they hold both ends.


def as_list(values: Floats) -> Node:
    return Node("list", tuple(map(number, values)))


def literal(node: Node) -> float:
    """Return a number that is written out, with any sign. It may be infinite."""
    if node.kind == "minus":
        return -literal(node.args[0])
    if node.kind == "name" and node.value in _INFINITIES:
        return np.inf
    if node.kind != "number":
        raise node.error(f"Expected a number here, not '{node.text}'.")
    return float(node.value)


class Cut(NamedTuple):
    """These are the options of `cut(x, breaks)`, as in R. A single break is a number of even intervals."""

    breaks: Floats
    labels: list[str] | None
    closes_right: bool
    includes_end: bool

    @classmethod
    def read(cls, call: Node) -> "Cut":
        given = {str(arg.value): arg.args[0] for arg in call.args if arg.kind == "keyword"}
        for option in given.keys() - _CUT_OPTIONS:
            raise call.error(f"cut() has no option '{option}'. {suggestion(option, _CUT_OPTIONS)}")
        given = dict(zip(("x", "breaks"), call.positional, strict=False)) | given
        if len(given) != len(call.args) or not {"x", "breaks"} <= given.keys() or call.args[0].kind == "keyword":
            raise call.error("Write cut(x, 3) for even intervals, or cut(x, [0, 10, Inf]) for your own breaks.")
        breaks = np.sort([literal(each) for each in items(given["breaks"])])
        count = breaks[0] if breaks.size == 1 else breaks.size - 1
        if not (1 + (breaks.size == 1) <= count <= _MOST_INTERVALS) or count % 1 or (breaks[1:] == breaks[:-1]).any():
            raise given["breaks"].error("cut() needs distinct breaks, or a whole number of intervals from 2 up.")
        labels = None
        if "labels" in given:
            labels = [str(each.value) for each in items(given["labels"]) if each.kind in ("string", "number")]
            if not len(set(labels)) == len(items(given["labels"])) == count:
                raise given["labels"].error(f"cut() needs {count:.0f} distinct labels here, one for each interval.")
        end = given.get("include.lowest") or given.get("include_lowest")
        return cls(breaks, labels, "right" not in given or flag(given["right"]), end is not None and flag(end))

    @property
    def needs_range(self) -> bool:
        return self.breaks.size == 1

    def over(self, low: float, high: float) -> "Cut":
        """Return the cut with its number of intervals turned into breaks, for values in this range."""
        breaks, margin = np.linspace(low, high, int(self.breaks[0]) + 1), _MARGIN * (high - low)
        return self._replace(breaks=np.concatenate([[low - margin], breaks[1:-1], [high + margin]]))

    def codes(self, x: Floats) -> Ints:
        """Return the interval (n,) of each value, or -1 if it is in none."""
        codes = np.searchsorted(self.breaks, x, side="left" if self.closes_right else "right") - 1
        if self.includes_end:
            codes[x == self.breaks[0]], codes[x == self.breaks[-1]] = 0, self.breaks.size - 2
        return np.where(codes < self.breaks.size - 1, codes, -1)

    def levels(self) -> pd.Index:
        """Return the labels, or else the intervals with as few digits as tell the breaks apart, from 3 up."""
        if self.labels:
            return pd.Index(self.labels)
        spellings = ([f"{each:.{digits}g}".replace("inf", "Inf") for each in self.breaks] for digits in range(3, 18))
        ends = next(spelled for spelled in spellings if len(set(spelled)) == len(spelled))
        names = [f"({a},{b}]" if self.closes_right else f"[{a},{b})" for a, b in pairwise(ends)]
        if self.includes_end:
            end = 0 if self.closes_right else -1
            names[end] = f"[{names[end][1:-1]}]"
        return pd.Index(names)


def with_breaks(call: Node, breaks: Floats) -> Node:
    """Return a call of `cut` with these breaks in place of its own."""
    others = (arg for arg in call.args if arg.kind == "keyword" and arg.value != "breaks")
    return replace(call, args=(call.args[0], as_list(breaks), *others))


class Piecewise(NamedTuple):
    """This is `piecewise(x, breaks, coefficients)`, a polynomial before, between and after b breaks.

    Each is in the distance from the break that starts it, or for the first from the one that ends it.
    """

    breaks: Floats  # (b,)
    coefficients: Floats  # (b + 1, degree + 1), lowest power first

    @classmethod
    def read(cls, call: Node) -> "Piecewise":
        lists = [np.array([literal(each) for each in items(arg)]) for arg in call.args[1:]]
        if len(lists) != 2 or not min(map(len, lists)) or lists[1].size % (lists[0].size + 1):
            raise call.error("piecewise() takes a column, its breaks, and equally many coefficients for each piece.")
        return cls(lists[0], lists[1].reshape(lists[0].size + 1, -1))

    def of(self, x: Node) -> Node:
        return Node("call", (x, as_list(self.breaks), as_list(self.coefficients.ravel())), "piecewise")

    def values(self, x: Floats) -> Floats:
        piece = np.searchsorted(self.breaks, x, side="right")
        distance, total = x - self.breaks[np.maximum(piece - 1, 0)], np.zeros(np.shape(x))
        for coefficients in self.coefficients.T[::-1]:
            total = total * distance + coefficients[piece]
        return total
