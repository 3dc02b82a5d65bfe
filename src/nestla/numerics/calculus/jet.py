"""Forward-mode automatic differentiation by truncated Taylor series (Griewank and Walther 2008)."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, combinations_with_replacement, islice
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from nestla.numerics.arrays import Ints

_PLANS = 4096  # cached plans of products; more take memory, and spare planning again
_ONE = 1.0  # recognised with `is`, so that no array is multiplied by it

Key = tuple[int, ...]
Partials = dict[Key, Any]
# Yields a function's value and then its first three derivatives, each only if it is asked for.
Series = Callable[[Any], Iterator[Any]]
Value = Any  # a number, an array or a Jet
# Other NumPy functions that may be given Jets, each with what to call instead.
RULES: dict[Any, Callable[..., Value]] = {}


class NotDifferentiable(TypeError):
    """An operation on a Jet would lose its derivatives."""


class Jet(NDArrayOperatorsMixin):
    """A function of numbered variables, with its derivatives up to some order.

    `jet[0, 0, 1]` is ∂³/∂x₀²∂x₁, with the variables in ascending order. Derivatives that are zero
    are not stored, and those that are the same in every row stay plain numbers.

    Hyperparameter j is the variable `~j`. No engine needs a third derivative that involves two of those,
    so none is computed.
    """

    __slots__ = ("order", "partials", "value")

    def __init__(self, value: Any, partials: Partials, order: int) -> None:
        self.value, self.partials, self.order = value, partials, order

    @classmethod
    def variable(cls, value: Any, number: int, order: int) -> "Jet":
        return cls(value, {(number,): _ONE}, order)

    def __getitem__(self, key: int | Key) -> Any:
        return self.partials.get(key if isinstance(key, tuple) else (key,), 0.0)

    def __add__(self, other: Value) -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.partials, self.order)
        return Jet(self.value + other.value, _accumulate(dict(self.partials), other.partials), self.order)

    def __sub__(self, other: Value) -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.value - other, self.partials, self.order)
        partials = dict(self.partials)
        for key, term in other.partials.items():
            partials[key] = partials[key] - term if key in partials else -term
        return Jet(self.value - other.value, partials, self.order)

    def __neg__(self) -> "Jet":
        return self * -1.0

    def __mul__(self, other: Value) -> "Jet":
        if not isinstance(other, Jet):
            is_one = type(other) is float and other == 1
            return self if is_one else Jet(self.value * other, _scaled(self.partials, other), self.order)
        partials = _leibniz(self.partials, other.partials, self.order)
        _accumulate(partials, self.partials, other.value)
        _accumulate(partials, other.partials, self.value)
        return Jet(self.value * other.value, partials, self.order)

    def __truediv__(self, other: Value) -> "Jet":
        return self * (other.compose(_reciprocal) if isinstance(other, Jet) else 1 / other)

    def __pow__(self, exponent: Value) -> "Jet":
        if isinstance(exponent, Jet):
            return (exponent * self.compose(_log)).compose(_exp)
        return self.compose(functools.partial(_power, exponent))

    __radd__, __rmul__ = __add__, __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Any) -> Any:
        if options and ufunc in _OPERATIONS and options.keys() == {"out"} and options["out"][0] is inputs[0]:
            options = {}  # `a += b` makes a new Jet, because arrays are shared between them
        if method != "__call__" or options:
            raise NotDifferentiable(f"{ufunc.__name__} can only be called plainly, row by row.")
        if ufunc in _SERIES:
            return self.compose(_SERIES[ufunc])
        if ufunc not in _OPERATIONS:
            return self.__array_function__(ufunc, (), inputs, {})
        left, right = inputs
        forward, reflected = _OPERATIONS[ufunc]
        return forward(left, right) if left is self else reflected(right, left)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if function not in RULES or options:
            raise NotDifferentiable(f"there is no rule for {function.__name__}{' with keywords' * bool(options)}.")
        return RULES[function](*arguments)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NotDifferentiable("it turns eta or a parameter into a plain array or number.")

    __float__ = __array__

    def compose(self, series: Series) -> "Jet":
        """Return f(self) = f + f′h + f″h²/2 + f‴h³/6, where `series` gives f and h is the part that varies."""
        value, *derivatives = islice(series(self.value), self.order + 1)
        inner = self.partials
        partials = _scaled(inner, derivatives[0])
        for (weight, first), endings in _partitions(tuple(inner), self.order):
            if type(product := derivatives[len(first)]) is float and product == 0:
                continue
            for factor in (weight, *map(inner.get, first)):
                product = product if factor is _ONE else product * factor
            for key, last in endings:
                term = product if (factor := inner[last]) is _ONE else product * factor
                partials[key] = partials[key] + term if key in partials else term
        return Jet(value, partials, self.order)


def differentiable(series: Series) -> Callable[[Value], Value]:
    """Make a function of arrays and of Jets from a generator of its value and derivatives."""

    @functools.wraps(series)
    def function(x: Value) -> Value:
        return x.compose(series) if isinstance(x, Jet) else next(series(x))

    return function


def substituted(function: Jet, *arguments: Value) -> Jet:
    """Apply the chain rule: `function` is a jet in its numbered arguments, which are themselves jets or constants."""
    powers: dict[Key, Partials] = {(j,): x.partials for j, x in enumerate(arguments) if isinstance(x, Jet)}
    partials: Partials = {}
    for key in sorted(function.partials, key=len):
        if len(key) > 1:
            powers[key] = _leibniz(powers[key[:-1]], powers[key[-1:]], function.order, 1 / key.count(key[-1]))
        _accumulate(partials, powers[key], function[key])
    return Jet(function.value, partials, function.order)


def piecewise(size: int, pieces: Iterable[tuple[Ints, Value]]) -> Value:
    """Join values that were each computed for some rows, along a last axis of length `size`. Other rows are zero."""
    joined: Partials = {}
    order = 0
    for rows, piece in pieces:
        is_jet = isinstance(piece, Jet)
        order = piece.order if is_jet else order
        for key, term in ({(): piece.value} | piece.partials if is_jet else {(): piece}).items():
            if key not in joined:
                joined[key] = np.zeros((*np.shape(value_of(piece))[:-1], size))
            joined[key][rows if joined[key].ndim == 1 else (..., rows)] = term  # NumPy is slow with an ellipsis.
    value = joined.pop(())
    return Jet(value, joined, order) if order else value


def in_rows(x: Value, rows: Ints) -> Value:
    """Select rows along the last axis. A number is returned as it is."""
    if isinstance(x, Jet):
        return Jet(in_rows(x.value, rows), {key: in_rows(term, rows) for key, term in x.partials.items()}, x.order)
    return x.take(rows, axis=-1) if np.ndim(x) else x


def value_of(x: Value) -> Any:
    return x.value if isinstance(x, Jet) else x


def _scaled(partials: Partials, factor: Any) -> Partials:
    return {key: factor if term is _ONE else term * factor for key, term in partials.items()}


def _accumulate(total: Partials, partials: Partials, factor: Any = _ONE) -> Partials:
    for key, term in partials.items():
        if factor is not _ONE:
            term = factor if term is _ONE else term * factor
        total[key] = total[key] + term if key in total else term
    return total


def _leibniz(left: Partials, right: Partials, order: int, share: float = 1.0) -> Partials:
    """Return the derivatives of the product of two functions whose values are zero, by Leibniz's rule."""
    total: Partials = {}
    for key, weight, a, b in _pairings(tuple(left), tuple(right), order, share) if order > 1 else ():
        term = left[a] if weight is _ONE else weight * left[a]
        if (factor := right[b]) is not _ONE:
            term = factor if term is _ONE else term * factor
        total[key] = total[key] + term if key in total else term
    return total


@functools.lru_cache(_PLANS)
def _pairings(
    left: tuple[Key, ...], right: tuple[Key, ...], order: int, share: float
) -> list[tuple[Key, float, Key, Key]]:
    return [(key, _weight(share * _ways(a, b)), a, b) for a in left for b in right if (key := _merged(order, a, b))]


@functools.lru_cache(_PLANS)
def _partitions(keys: tuple[Key, ...], order: int) -> list[tuple[tuple[float, tuple[Key, ...]], list[tuple[Key, Key]]]]:
    """List the ways to form a derivative from two or more others, as in Faà di Bruno's formula.

    They are grouped by their weight and first factors, so that this product is computed once for each group.
    """
    ranked, groups = sorted(keys, key=len), defaultdict(list)
    for parts in (parts for count in range(2, order + 1) for parts in combinations_with_replacement(ranked, count)):
        if key := _merged(order, *parts):
            groups[_weight(_ways(*parts) / _symmetries(parts)), parts[:-1]].append((key, parts[-1]))
    return list(groups.items())


def _weight(number: float) -> float:
    return _ONE if number == 1 else number


def _merged(order: int, *parts: Key) -> Key | None:
    """Return the key of the derivative that the parts form together, or None if it is not kept."""
    key = tuple(sorted(chain(*parts)))
    return None if len(key) > order or (len(key) > 2 and key[1] < 0) else key


def _ways(*parts: Key) -> float:
    """Return the number of ways in which a derivative splits into these parts, in this order."""
    return _symmetries(chain(*parts)) / math.prod(map(_symmetries, parts))


def _symmetries(items: Iterable[Any]) -> int:
    return math.prod(map(math.factorial, Counter(items).values()))


def _exp(x: Any) -> Iterator[Any]:
    yield from [np.exp(x)] * 4


def _expm1(x: Any) -> Iterator[Any]:
    yield np.expm1(x)
    yield from _exp(x)


def _reciprocal(x: Any) -> Iterator[Any]:
    term = inverse = np.reciprocal(x, dtype=np.float64)
    for degree in range(1, 5):
        yield term
        term = term * (-degree * inverse)


def _log(x: Any) -> Iterator[Any]:
    yield np.log(x)
    yield from _reciprocal(x)


def _log1p(x: Any) -> Iterator[Any]:
    yield np.log1p(x)
    yield from _reciprocal(1 + x)


def _power(exponent: Any, x: Any) -> Iterator[Any]:
    factor = 1.0
    for _ in range(4):
        yield np.where(factor == 0, 0.0, factor * np.power(x, exponent))
        factor, exponent = factor * exponent, exponent - 1


def _square(x: Any) -> Iterator[Any]:
    yield x * x
    yield from (2 * x, 2.0, 0.0)


def _log_gamma(x: Any) -> Iterator[Any]:
    yield special.gammaln(x)
    yield from (special.polygamma(order, x) for order in range(3))


def _negative(x: Any) -> Iterator[Any]:
    yield from (-x, -1.0, 0.0, 0.0)


_SERIES: dict[Any, Series] = {
    np.exp: _exp, np.expm1: _expm1, np.log: _log, np.log1p: _log1p, np.square: _square,
    np.negative: _negative, np.reciprocal: _reciprocal, np.sqrt: functools.partial(_power, 0.5),
    special.gammaln: _log_gamma,
}  # fmt: skip
_OPERATIONS: dict[Any, tuple[Callable[[Jet, Value], Jet], Callable[[Jet, Value], Jet]]] = {
    np.add: (Jet.__add__, Jet.__add__),
    np.multiply: (Jet.__mul__, Jet.__mul__),
    np.subtract: (Jet.__sub__, lambda jet, other: -jet + other),
    np.divide: (Jet.__truediv__, lambda jet, other: jet.compose(_reciprocal) * other),
    np.power: (Jet.__pow__, lambda jet, other: (jet * np.log(other)).compose(_exp)),
}
