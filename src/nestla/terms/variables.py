"""The factors and covariates of a formula keep what they have learned from the training rows."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.quantities import read_numbers, read_quantities
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError, listing
from nestla.formula.expressions import checked, evaluate, gives_factor, numbers
from nestla.formula.options import Options, whole
from nestla.formula.options import number as read_number
from nestla.formula.tree import Node, name, number
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.parameters.parameter import Parameter
from nestla.terms.contrasts import SPELLINGS
from nestla.terms.regression_splines import SPLINE_FUNCTIONS, SplineOptions, spline_columns
from nestla.terms.training import Training
from nestla.terms.view import Dimension

FACTOR_FUNCTIONS = ("C", "factor", "as.factor")
BASIS_FUNCTIONS = ("poly", *SPLINE_FUNCTIONS)  # Each gives several columns.
TERM_FUNCTIONS = (*FACTOR_FUNCTIONS, *BASIS_FUNCTIONS, "linear")
_FORMATTED_NUMBER = "[-+−($€£ ]*[0-9][0-9.,'’ \u00a0\u202f]*[-)%$€£]*"
_MANY_LEVELS = 10  # Text with fewer levels is seldom questioned. A lower limit would question doses and grades.
# Text has a level for nearly every row above this share. It is over a half so that a factor can mark pairs.
_CROWDED_SHARE = 0.6
_CROWDED_NAMES = 0.8  # This is that share for names, which are no quantity. Less would refuse small, sparse designs.
# Numerals are questioned if this share of them occur only once, as measurements do. Less would question rare codes.
_LONE_SHARE = 0.1
# A numeric `by` whose mean square exceeds its variance by this factor gets a second start. A lower factor misses fewer
# optima, and makes more fits pay for the restart.
_REMOTE = 25.0

_TREATMENT = ("contr.treatment", "Treatment")


def underlying(node: Node, other_functions: tuple[str, ...] = ()) -> Node:
    """Return the checked expression that a variable reads from the table, without any `C`, `poly` or `linear`."""
    if node.function in TERM_FUNCTIONS:
        if node.function in FACTOR_FUNCTIONS:
            _reference(node)
        elif node.function == "poly":
            _degree(node)
        elif node.function in SPLINE_FUNCTIONS:
            SplineOptions.read(node)
        else:
            slope_limits(node)
        node = node.positional[0]
    return checked(node, TERM_FUNCTIONS + other_functions)


def declared_factors(*nodes: Node | None) -> tuple[Node, ...]:
    """Return the underlying expressions of the nodes that are declared as factors, as in `C(g)`."""
    return tuple(underlying(node) for node in nodes if node and node.function in FACTOR_FUNCTIONS)


@dataclass(frozen=True, eq=False)
class Factor:
    """An expression whose values are labels."""

    name: str
    expression: Node
    levels: pd.Index
    reference: int = 0
    contrasts: str | None = None  # a key of `CONTRASTS`, or None for treatment contrasts

    @classmethod
    def learn(cls, node: Node, data: Training) -> "Factor":
        expression = data.settled(underlying(node))
        column = evaluate(expression, data.examples(expression))
        levels = column.as_written(column.distinct())
        if doubt := column.rounding_doubt(levels):
            data.settings.warnings.append(doubt)
        wanted = _reference(node) if node.function in FACTOR_FUNCTIONS else None
        if wanted is None:
            return cls(node.text, expression, levels, 0, _contrasts(node))
        reference = Column.from_series("ref", pd.Series([wanted])).match(levels)[0]
        if reference < 0:
            raise CompilationError(f"In {node.text}, '{wanted}' is none of the levels {listing(levels)}.")
        return cls(node.text, expression, levels, int(reference))

    @classmethod
    def learn_unless_quantity(cls, node: Node, data: Training) -> "Factor | None":
        """Return the factor of a variable that could be either, or None if it is text that holds a quantity.

        Text that the formula does not declare a factor is refused if it has a level for nearly every row, or if it
        starts with digits and many of its values occur only once.
        """
        factor = cls.learn(node, data)
        if node.function in FACTOR_FUNCTIONS or evaluate(factor.expression, data.observed.head).kind != "text":
            return factor
        count, rows = len(factor.levels), float(len(data.with_targets))
        if data.frequencies and count > _CROWDED_SHARE * rows:
            rows = max(rows, float(data.sum(lambda _, counts: counts.sum())))
        quantities, are_numerals = read_quantities(factor.levels), factor.levels.str.match(r"\W*\d").all()
        share = _CROWDED_SHARE if are_numerals or quantities is not None else _CROWDED_NAMES
        is_crowded, are_many = count > max(share * rows, 2), count >= _MANY_LEVELS
        if (is_crowded or are_many) and _are_measurements(quantities):
            return None
        if are_many:
            factor._refuse_stray_words(data.observed)
        if are_many and (is_crowded or (are_numerals and factor._lone_share(data) > _LONE_SHARE)):
            raise DataContractError(
                f"'{node.text}' holds text with {count:,} different values in {rows:,.0f} rows, such as "
                f"{listing(factor.levels[:3])}. If it is a quantity, convert it to numbers or dates, or for numerals "
                f"write linear({node.text}). If each value should have a coefficient, write C({node.text})."
            )
        return factor

    def labels(self) -> list[str]:
        return [str(level) for level in self.levels]

    def dimension(self) -> Dimension:
        return Dimension(self.name, "level", self.levels, self.expression)

    def match(self, table: Table) -> Ints:
        """Return each row's level (n,), or -1 for a level that the fit never saw."""
        return evaluate(self.expression, table).match(self.levels)

    def codes(self, table: Table) -> Ints:
        """Return each row's level (n,), and raise an error for a level that the fit never saw."""
        codes = self.match(table)
        if codes.min(initial=0) < 0:
            unseen = evaluate(self.expression, table).take(codes < 0).distinct()
            raise DataContractError(
                f"'{self.expression.text}' has levels that the fit never saw: {listing(unseen)} "
                f"(first in row {table.positions[codes < 0][0]}). Its known levels are "
                f"{listing(self.levels, 20)}. Only a random effect can predict a new level."
            )
        return codes.astype(np.int64, copy=False)

    def _lone_share(self, data: Training) -> float:
        """Return the share of the levels that occur in only one training row."""
        sizes = data.sum(lambda rows, counts: np.bincount(self.codes(rows), counts, len(self.levels)).astype(float))
        return float(np.mean(sizes == 1))

    def _refuse_stray_words(self, rows: Source) -> None:
        """Raise an error if the column is text that is nearly all numbers, which suggests a damaged covariate."""
        is_word = np.isnan(read_numbers(self.levels))
        if is_word.any() and (~is_word | self.levels.str.fullmatch(_FORMATTED_NUMBER)).mean() > 0.8:
            rows.gather(partial(self._refuse, is_word), lambda *_: None)

    def _refuse(self, is_word: Mask, table: Table) -> None:
        advice = f"Make them plain numbers or missing, or for a factor write C({self.name})."
        table.require(
            ~is_word[self.match(table)], evaluate(self.expression, table), "A covariate needs numbers", advice
        )


def _are_measurements(quantities: pd.Index | None) -> bool:
    """Return whether the levels of some text, read as these quantities, are better taken so.

    Whole numbers may be identifiers, and so are numerals such as 1.1 and 1.10.
    """
    if quantities is None:
        return False
    if quantities.dtype.kind in "Mm":
        return True
    return quantities.is_unique and bool((quantities.to_numpy() % 1).any())


@dataclass(frozen=True)
class Covariate:
    """An expression whose values are numbers. Dates are counted in days."""

    name: str
    expression: Node
    is_date: bool = False

    @classmethod
    def learn(cls, node: Node, data: Training) -> "Covariate":
        if node.function in BASIS_FUNCTIONS:
            raise node.error(f"{node.function}() gives several columns, and one is needed here.")
        expression = data.settled(underlying(node))
        label = node.positional[0] if node.function == "linear" else node
        return cls(label.text, expression, data.kind(expression, as_quantity=True) == "date")

    def values(self, table: Table) -> Floats:
        """Return the covariate's values (n,)."""
        column = evaluate(self.expression, table).as_quantity()
        if (column.kind == "date") != self.is_date and len(table):
            needed = "dates" if self.is_date else "numbers"
            raise DataContractError(f"'{self.name}' held {needed} in the fit, so it must hold {needed} here.")
        return column.numbers()

    def dimension(self, landmarks: Floats | None = None) -> Dimension:
        """Return the covariate as an axis of a plot. `landmarks` are increasing values that span its range."""
        values = None if landmarks is None else pd.Index(landmarks)
        if values is not None and self.is_date:
            values = pd.Index((values.to_numpy() * 86_400e6).round().astype("datetime64[us]"))
        return Dimension(self.name, "number", values, self.expression)


@dataclass(frozen=True)
class Multiplier:
    """A numeric `by` variable, divided by its root mean square so that its units do not matter."""

    covariate: Covariate
    typical: float
    remoteness: float = 1.0  # its mean square over its variance

    @classmethod
    def learn(cls, node: Node, data: Training) -> "Multiplier":
        covariate = Covariate.learn(node, data)
        [(mean, sd)] = data.moments(covariate.expression)
        return cls(covariate, math.hypot(mean, sd) or 1, 1 + (mean / sd) ** 2 if sd else 1)

    def with_second_start(self, null: Parameter) -> Parameter:
        """Return the null space's hyperparameter, with a second start if the variable is far from zero.

        Such a variable is nearly collinear with the intercept, so its own slope shows only at a very large variance.
        """
        return (
            replace(null, undersmoothed=null.start + math.log(self.remoteness)) if self.remoteness > _REMOTE else null
        )

    def values(self, table: Table) -> Floats:
        return self.covariate.values(table) / self.typical

    def dimension(self) -> Dimension:
        return self.covariate.dimension(np.ones(1))._replace(kind="multiplier")


def basis_columns(call: Node, data: Training) -> tuple[Covariate, ...]:
    """Return the columns of a call of one of the `BASIS_FUNCTIONS`."""
    columns = (_polynomials if call.function == "poly" else spline_columns)(call, data.settled(underlying(call)), data)
    return tuple(Covariate(f"{call.text}[{index}]", column) for index, column in enumerate(columns, 1))


def _polynomials(call: Node, expression: Node, data: Training) -> list[Node]:
    """Return the columns of `poly(x, degree)`, which are orthonormal over the training rows as in R."""
    degree = _degree(call)
    if len(data.distinct(expression)) <= degree:
        raise CompilationError(f"{call.text} needs more than {degree} distinct values of '{expression.text}'.")
    [(mean, sd)] = data.moments(expression)
    z = Node("/", (Node("+", (expression, number(-mean))), number(sd)))

    def cross_products(rows: Table, counts: Floats) -> Floats:
        powers = np.vander(numbers(z, rows), degree + 1, increasing=True)
        return powers.T @ (counts[:, None] * powers)

    try:
        coefficients = np.linalg.inv(np.linalg.cholesky(data.sum(cross_products)))
    except np.linalg.LinAlgError:
        raise CompilationError(f"The degree of {call.text} is too high for its values. Use s() instead.") from None
    columns = []
    for order in range(1, degree + 1):
        horner = number(coefficients[order, order])
        for coefficient in coefficients[order, order - 1 :: -1]:
            horner = Node("+", (Node("*", (horner, z)), number(coefficient)))
        columns.append(horner)
    return columns


def is_factor(node: Node, table: Table) -> bool:
    return node.function in FACTOR_FUNCTIONS or (node.function != "linear" and gives_factor(underlying(node), table))


def slope_limits(node: Node) -> tuple[float, float] | None:
    """Return the limits in `linear(x, min=, max=)`, or None if the node sets none."""
    if node.function != "linear":
        return None
    options = Options(node, ("min", "max"))
    if len(node.positional) != 1:
        raise node.error("linear() takes one column.")
    low, high = options.get("min", read_number, -np.inf), options.get("max", read_number, np.inf)
    if low >= high:
        raise node.error("min must be less than max. To fix a slope, use offset().")
    return (low, high) if options.given else None


def _degree(call: Node) -> int:
    read, options = whole(1, 10), Options(call, ("degree",))
    if not 1 <= len(call.positional) <= 2:
        raise call.error("poly() takes a column and a degree.")
    return options.get("degree", read, read(call.positional[1]) if call.positional[1:] else 1)


def _contrasts(call: Node) -> str | None:
    """Return the key of the contrasts in `C(g, Sum)` or `C(g, contr.sum)`, or None."""
    named = call.positional[1:] if call.function in FACTOR_FUNCTIONS else ()
    return SPELLINGS.get(str(named[0].value)) if len(named) == 1 and not named[0].args else None


def _reference(call: Node) -> str | float | None:
    """Return the reference level in `C(g, ref="b")` or `C(g, contr.treatment("b"))`, or None."""
    given = Options(call, ("ref",)).given.get("ref")
    match call.positional:
        case [_]:
            pass
        case [_, _] if _contrasts(call) and given is None:
            pass
        case [_, contrast] if contrast.value in _TREATMENT and len(contrast.args) <= 1 and given is None:
            given = next((node for node in contrast.walk() if node is not contrast and not node.args), None)
        case _:
            raise call.error(
                f"{call.function}() takes one column, and optionally ref= for its baseline level or one of the "
                "contrasts Sum, Helmert, Poly and Diff."
            )
    if given is None:
        return None
    return given.text if given.args else given.value


def as_expression(index: str | Node) -> Node:
    """Return an index as an expression. The declarative API gives a column's name, and a formula an expression."""
    return index if isinstance(index, Node) else name(index)
