"""What a term may learn from the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nestla.arrays import Floats
from nestla.data.table import Table
from nestla.parameters.declared import Estimate, Setting
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import PRECISION, STANDARD_DEVIATION
from nestla.runtime.threads import parallel_map
from nestla.syntax.expressions import LEARNING, evaluate, numbers
from nestla.syntax.tree import Node, number


@dataclass(frozen=True)
class Training:
    """The rows, and the scale of the predictor that a term belongs to."""

    observed: Table
    with_targets: Table  # also the rows that are only to be predicted
    frequencies: Node | None
    settings: Settings
    center: float = 0.0
    unit: float = 1.0
    information: float = 1.0  # the precision that the data would give an intercept alone

    def sum(self, function: Callable[[Table, Floats], Floats]) -> Floats:
        """The total over chunks of a function of their rows and frequencies."""

        def on_chunk(rows: Table) -> Floats:
            counts = np.ones(len(rows)) if self.frequencies is None else numbers(self.frequencies, rows)
            return function(rows, np.require(counts, requirements=["C", "W"]))

        return np.asarray(sum(parallel_map(on_chunk, self.observed.chunks())))

    def moments(self, expression: Node) -> tuple[float, float]:
        """The mean and standard deviation. A constant gives exactly its value and 0."""
        anchor = float(numbers(expression, self.observed)[0])

        def powers(rows: Table, counts: Floats) -> Floats:
            shifted = numbers(expression, rows) - anchor
            weighted = counts * shifted
            return np.array([counts.sum(), weighted.sum(), weighted @ shifted])

        count, first, second = self.sum(powers)
        return anchor + first / count, float(np.sqrt(max(second - first**2 / count, 0) / max(count - 1, count / 2)))

    def distinct(self, expression: Node) -> Floats:
        """The sorted distinct values."""
        values = np.sort(numbers(expression, self.observed))
        return values[np.concatenate([[True], values[1:] != values[:-1]])]

    def kind(self, expression: Node) -> str:
        """Whether an expression gives a "factor", "date" or "number"."""
        column = evaluate(expression, self.observed.take(slice(0)))
        return "factor" if column.is_factor else "date" if column.kind == "date" else "number"

    def settled(self, expression: Node) -> Node:
        """The expression with `scale` and `center` replaced by arithmetic on what they learn here."""
        if not any(node.function in LEARNING for node in expression.walk()):
            return expression
        expression = replace(expression, args=tuple(map(self.settled, expression.args)))
        if expression.function not in LEARNING:
            return expression
        mean, sd = self.moments(expression.args[0])
        centred = Node("()", (Node("+", (expression.args[0], number(-mean))),))
        return Node("/", (centred, number(sd or 1))) if expression.function == "scale" else centred

    def variance(self, precision: Setting, term: str, share: float = 0.25) -> Parameter:
        """A term's variance. When it is that `share` of the predictor's, the term's values have a quarter of it.

        A declared one is a precision, and one left to the formula API a standard deviation.
        """
        name, scale = ("sd", STANDARD_DEVIATION) if isinstance(precision, Estimate) else ("precision", PRECISION)
        parameter = self.settings.bind(precision, f"{name}({term})", scale, float(np.log(share * self.unit**2)))
        return replace(parameter, marginal_share=0.25 / share)
