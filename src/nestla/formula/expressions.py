"""This module checks and evaluates arithmetic on columns, which may use only a fixed list of functions."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from nestla.data.column import Column
from nestla.data.dtypes import SINGLE, as_text
from nestla.data.quantities import read_quantities
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import DataContractError, listing, suggestion
from nestla.formula.piecewise import Cut, Piecewise
from nestla.formula.tree import PIECEWISE, Node, items
from nestla.numerics.arrays import Floats, Mask

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_ISO_DATE = re.compile(r"\d{4}-\d\d")  # Alphabetical order is also the order in time for such text.


def compare(node: Node, left: Column | str, right: Column | str) -> Mask:
    """Evaluate a comparison for each row. Labels and dates are compared as such, and all else as numbers."""
    try:
        sides = _comparable(node, left, right), _comparable(node, right, left)
        return np.asarray(COMPARISONS[node.kind](*sides), dtype=bool)
    except DataContractError:
        raise
    except (TypeError, ValueError):
        compared = listing(arg.text for arg in node.args)
        raise DataContractError(f"In '{node.text}', the two sides ({compared}) cannot be compared.") from None


def _comparable(node: Node, side: Column | str, other: Column | str) -> Any:
    """Return one side of a comparison, converted so that it can be compared with the other."""
    if isinstance(side, str):
        storage = other.take(slice(0)).labels().dtype.kind if isinstance(other, Column) else "O"
        times = read_quantities(pd.Index([side])) if storage in "Mm" else None
        if times is not None and times.dtype.kind == storage:
            return str(times[0])  # pandas reads text on the column's own clock.
        return float(side) if storage in "iuf" else side
    if isinstance(other, Column) and other.levels is None:
        return side.numbers() if side.levels is None or side.levels.dtype.kind not in "biuf" else side.labels()
    if side.kind == "date" and side.zone:
        return side.labels().tz_localize("UTC").tz_convert(side.zone)
    if side.kind == "boolean" and isinstance(other, str):
        raise TypeError
    if side.levels is None or node.kind in ("==", "!=") or side.levels.dtype.kind in "biufmM":
        return side.labels()
    if side.kind == "ordered":
        return pd.Categorical.from_codes(side.values, side.levels, ordered=True)
    # New rows given as plain text would silently be compared alphabetically, not in the fitted order of the levels.
    if not all(_ISO_DATE.match(str(level)) for level in side.levels):
        raise DataContractError(
            f"In '{node.text}', '{side.name}' holds labels with no order. Make it an ordered categorical, or use ==."
        )
    return side.labels()


CONSTANTS = {"pi": np.pi, "tau": 2 * np.pi, "np.pi": np.pi, "np.e": np.e}

# `scale` and `center` are replaced by arithmetic once they have learned from the training rows.
LEARNING = ("scale", "center")
INTERVAL = "Interval"  # Only a response can be one.
_COMBINED = "interaction"

_NUMPY = "log log2 log10 log1p exp expm1 sqrt abs sign square sin cos tan tanh arcsin arctan floor ceil"
_IN_PLACE_OF_R = {"frailty": "(1|g)", "tt": "tv(x)", "pspline": "s(x)", "relevel": "C(f, ref='b')"}
FUNCTIONS: dict[str, Any] = {name: getattr(np, name) for name in _NUMPY.split()} | {
    "asin": np.arcsin, "atan": np.arctan, "ceiling": np.ceil, "round": np.rint,
    "minimum": np.minimum, "maximum": np.maximum, "pmin": np.minimum, "pmax": np.maximum,
    "power": np.power, "logit": special.logit, "expit": special.expit, "ifelse": np.where, "where": np.where,
}  # fmt: skip
_CHOICES = ("ifelse", "where")
_WRAPPERS = ("()", "{}", "learned")
_ARITHMETIC: dict[str, Any] = {
    "+": np.add, "minus": np.negative, "*": np.multiply, "/": np.divide,
    "//": np.floor_divide, "%": np.mod, "**": np.power, "&": np.logical_and, "|": np.logical_or,
}  # fmt: skip


def checked(expression: Node, other_functions: Iterable[str] = ()) -> Node:
    """Return the expression, or raise if it uses an operator or a function that is not allowed."""
    if expression.function == _COMBINED and expression.args:
        return replace(expression, args=tuple(map(checked, expression.args)))
    for node in expression.walk():
        if node.function in PIECEWISE:
            (Cut if node.function == "cut" else Piecewise).read(node)
        elif node.function is not None:
            known = [*FUNCTIONS, *LEARNING, "I", "cut"]
            if node.function not in known:
                hint = suggestion(node.function, [*other_functions, *known])
                if node.function in other_functions:
                    hint = "It can only stand as a term of its own."
                elif node.function in _IN_PLACE_OF_R:
                    hint = f"In its place write {_IN_PLACE_OF_R[node.function]}."
                raise node.error(f"The function '{node.value}' cannot be used here. {hint}")
            count = 3 if node.function in _CHOICES else getattr(FUNCTIONS.get(node.function), "nin", 1)
            if len(node.args) != count or node.positional != node.args:
                arguments = ("one argument", "two arguments", "a condition and two values,")[count - 1]
                raise node.error(f"{node.function}() takes {arguments} and no options.")
        elif node.kind == "%in%":
            _memberships(node)
        elif node.kind not in ("name", "number", "string", "()", "{}", "learned", *_ARITHMETIC, *COMPARISONS):
            raise node.error(f"'{node.text}' cannot be computed from columns.")
        if node.kind in COMPARISONS and node.args[0].kind in COMPARISONS:
            raise node.error("Comparisons cannot be chained. Join them with &, as in (1 < x) & (x < 2).")
        operands = node.args[:1] if node.kind == "%in%" or node.function in _CHOICES else node.args
        if node.kind not in COMPARISONS and any(part.kind == "string" for part in (expression, *operands)):
            raise node.error("Text in quotes can only be compared. Put a column's name in backticks.")
    return expression


def _memberships(node: Node) -> list[Node]:
    """Return the comparisons of which any must hold for `x %in% c(...)`."""
    members = items(node.args[1])
    if not members or not all(each.kind == "string" or not names_in(checked(each)) for each in members):
        raise node.args[1].error("Here %in% takes a list of values, as in f %in% c('a', 'b').")
    return [Node("==", (node.args[0], member)) for member in members]


def names_in(*expressions: Node) -> list[str]:
    return [str(node.value) for expression in expressions for node in expression.walk() if node.kind == "name"]


def constants_among(*expressions: Node) -> set[str]:
    """Return the names of constants that these expressions may use without a column of that name.

    A name that stands alone needs a column, so that a mistyped `tau` is never taken for 2π.
    """
    return CONSTANTS.keys() - {str(expression.value) for expression in expressions if expression.kind == "name"}


def can_evaluate(expression: Node, table: Table) -> bool:
    return all(name in table.columns or name in CONSTANTS for name in names_in(expression))


def on_one_clock(rows: Source, expressions: Iterable[Node]) -> Source:
    """Return the rows with each date that has no time zone put in that of a date that an expression combines it with.

    A fit records the zones, and reads new rows in them. Rows that are not in memory are left as they are.
    """
    if not isinstance(rows, Table):
        return rows
    columns = dict(rows.columns)
    for expression in (node for node in expressions if node.args):
        names = [name for name in names_in(expression) if name in columns]
        if zone := next(filter(None, (columns[name].zone for name in names)), None):
            columns |= {name: columns[name].read_as_in(zone) for name in names}
    return Table(columns, rows.positions)


def standing_for(expression: Node) -> str:
    """Return the name under which a table can supply an expression's values directly. No formula can spell it."""
    return f"`{expression.text}`"


def evaluate(expression: Node, table: Table) -> Column:
    """Return the column that an expression gives. No row may lack any of its inputs.

    An `interval` may lack one end. It gives its lower end, or without that its upper one.
    """
    if expression.kind == "name" and expression.value in table.columns:
        return table[str(expression.value)]
    if standing_for(expression) in table.columns:
        return table[standing_for(expression)]
    if expression.function == _COMBINED:
        return _combinations(expression, table)
    if expression.function == INTERVAL:
        low, high = interval_ends(expression, table)
        return Column(expression.text, "number", np.where(low > -np.inf, low, high), np.zeros(len(table), bool))
    if _gives_labels(expression):
        return replace(_labels(expression, table), name=expression.text)
    values = np.broadcast_to(_compute(expression, table), len(table))
    column = Column(
        expression.text, "boolean" if values.dtype == bool else "number", values, np.zeros(len(table), bool)
    )
    table.require(np.isfinite(values), column, "A model needs finite numbers", "Check the range of its inputs.")
    return column


def _gives_labels(node: Node) -> bool:
    if node.kind in _WRAPPERS or node.function == "I":
        return _gives_labels(node.args[0])
    is_choice = node.function in _CHOICES
    return node.kind == "string" or node.function == "cut" or (is_choice and any(map(_gives_labels, node.args[1:])))


def _labels(node: Node, table: Table) -> Column:
    """Return the factor that `cut` gives, or `ifelse` with text among its values."""
    if node.function in _CHOICES:
        condition = np.broadcast_to(_compute(node.args[0], table), len(table))
        yes, no = (
            each.value if each.kind == "string" else evaluate(each, table).labels().astype(str)
            for each in node.args[1:]
        )
        return Column.from_series(node.text, pd.Series(np.where(condition, yes, no), dtype="category"))
    if node.function != "cut":
        return evaluate(node.args[0], table)
    cut, column = Cut.read(node), evaluate(node.args[0], table)
    if cut.needs_range and len(table):
        raise node.error("Here cut() cannot learn its breaks from the rows. List them, as in cut(x, [0, 10, Inf]).")
    cut = cut.over(0, 1) if cut.needs_range else cut
    codes, need = cut.codes(column.numbers()), f"{node.text} needs values in one of its intervals"
    table.require(codes >= 0, column, need, "Widen the breaks, as to -Inf and Inf, or give include.lowest=true.")
    return Column(node.text, "category", codes, codes < 0, cut.levels())


def numbers(expression: Node, table: Table) -> Floats:
    return evaluate(expression, table).numbers()


def combined(factors: Sequence[Node]) -> Node:
    """Return the factor with a level for each combination of some expressions' values, or else the only one."""
    return Node("call", tuple(factors), _COMBINED) if factors[1:] else factors[0]


def _combinations(expression: Node, table: Table) -> Column:
    """Return labels such as "F, 2"."""
    spelled = []
    for column in (evaluate(node, table) for node in expression.args):
        codes, levels = column.labels().factorize()
        spelled.append(np.array(list(map(as_text, levels)), dtype=object)[codes])
    return Column.from_series(expression.text, pd.Series(reduce(lambda a, b: a + ", " + b, spelled), dtype="category"))


def interval(low: Node, high: Node) -> Node:
    """Return the expression of a response that lies between two others, either of which a row may lack."""
    return Node("call", (checked(low), checked(high)), INTERVAL)


def checked_response(response: Node) -> Node:
    """Return a response's expression, or raise unless it is an `interval` or can be computed from columns."""
    if response.function != INTERVAL:
        return checked(response, ("cbind", "Surv", INTERVAL))
    if len(response.args) != 2 or response.positional != response.args:
        raise response.error("Interval() takes the lower end and the upper end.")
    return interval(*response.args)


def is_open(end: Node, table: Table) -> Mask:
    """Return whether each row lacks one end of an interval, shape (n,). An infinite end counts as lacking."""
    names = table.columns.keys() & names_in(end)
    lacking = table.missing(names)
    return lacking | np.isinf(table[end.text].values) if end.kind == "name" and names else lacking


def interval_ends(response: Node, table: Table) -> tuple[Floats, Floats]:
    """Return the lower and upper ends of an `interval`, each of shape (n,). Those that are open are infinite."""
    low, high = np.full((2, len(table)), [[-np.inf], [np.inf]])
    for values, end in zip((low, high), response.args, strict=True):
        if (is_known := ~is_open(end, table)).any():
            values[is_known] = numbers(end, table.take(is_known))
    order = f"{response.text} needs a lower end that is at most the upper one"
    column = Column(response.args[0].text, "number", low, np.zeros(len(table), bool))
    table.require(low <= high, column, order, "The lower end comes first.")
    return low, high


def gives_factor(expression: Node, table: Table) -> bool:
    return evaluate(_without_learning(expression), table.take(slice(0))).is_factor


def _without_learning(node: Node) -> Node:
    return replace(
        node, args=tuple(map(_without_learning, node.args)), value="I" if node.function in LEARNING else node.value
    )


def constant(expression: Node) -> float:
    """Return the value of an expression that uses no column, such as `5/2` or `2*pi`."""
    if not set(names_in(checked(expression))) <= CONSTANTS.keys() or any(
        node.kind == "string" or node.function in LEARNING for node in expression.walk()
    ):
        raise expression.error(f"Expected a number here, not '{expression.text}'.")
    with np.errstate(all="ignore"):
        value = float(np.ravel(_compute(expression, Table({}, np.arange(1))))[0])
    if not np.isfinite(value):
        raise expression.error(f"Expected a finite number here, not '{expression.text}'.")
    return value


def _equals_level(node: Node, table: Table) -> Mask | None:
    """Compare a column with a literal as levels are matched, if comparing them as doubles would be wrong."""
    for side, literal in (node.args, node.args[::-1]):
        if side.kind == "name" and side.value in table.columns and literal.kind in ("number", "string"):
            column, written = table[str(side.value)], str(literal.value)
            if (column.notation == SINGLE and "." in written) or (written.isdigit() and len(written) > 15):
                return column.match(pd.Index([written])) == 0
    return None


def _compute(node: Node, table: Table) -> Any:
    if node.kind == "number":
        return np.float64(node.value)
    if node.kind == "name":
        name = str(node.value)
        return table[name].numbers() if name in table.columns else np.float64(CONSTANTS[name])
    if node.kind in _WRAPPERS or node.function == "I":
        return _compute(node.args[0], table)
    if _gives_labels(node):
        raise node.error(f"'{node.text}' gives labels, which can be compared but not computed with.")
    if node.kind == "%in%":
        return reduce(np.logical_or, (_compute(each, table) for each in _memberships(node)))
    if node.function == "piecewise":
        return Piecewise.read(node).values(_compute(node.args[0], table))
    if node.kind in ("==", "!=") and (is_equal := _equals_level(node, table)) is not None:
        return is_equal if node.kind == "==" else ~is_equal
    if node.kind in COMPARISONS:
        return compare(node, *(str(arg.value) if arg.kind == "string" else evaluate(arg, table) for arg in node.args))
    if node.function and node.function not in FUNCTIONS:
        raise node.error(f"The function '{node.value}' cannot be used here.")
    operands = [np.asarray(_compute(arg, table), dtype=np.float64) for arg in node.args]
    function = FUNCTIONS[node.function] if node.function else _ARITHMETIC[node.kind]
    return reduce(function, operands) if node.kind == "+" else function(*operands)
