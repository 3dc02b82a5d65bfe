"""What a term may learn from the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
import pandas as pd

from nestla.data.source import Ranked, Result, Source, Spread, merged
from nestla.data.table import Table
from nestla.formula.expressions import LEARNING, evaluate, numbers
from nestla.formula.tree import Node, number
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.threads import parallel_map
from nestla.parameters.declared import Estimate, Setting
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import PRECISION, STANDARD_DEVIATION


@dataclass(frozen=True)
class Training:
    """The rows, and the scale of the predictor that a term belongs to."""

    observed: Source
    with_targets: Source  # also the rows that are only to be predicted
    frequencies: Node | None
    settings: Settings
    center: float = 0.0
    unit: float = 1.0
    information: float = 1.0  # the precision that the data would give an intercept alone

    def sum(self, function: Callable[[Table, Floats], Floats]) -> Floats:
        """The total over chunks of a function of their rows and frequencies."""

        def on_chunk(rows: Table, counts: Floats | float) -> Floats:
            return function(rows, np.require(np.broadcast_to(counts, len(rows)), requirements=["C", "W"]))

        return self._over_chunks(on_chunk, np.add)

    def moments(self, *expressions: Node) -> list[tuple[float, float]]:
        """The mean and standard deviation of each. A constant gives exactly its value and 0."""

        def spreads(rows: Table, counts: Floats | float) -> list[Spread]:
            return [Spread.of(numbers(expression, rows), counts) for expression in expressions]

        return [(each.mean, each.variance**0.5) for each in self._over_chunks(spreads, merged)] if expressions else []

    def _over_chunks(
        self, function: Callable[[Table, Floats | float], Result], combine: Callable[[Result, Result], Result]
    ) -> Result:
        frequencies = self.frequencies

        def on_chunk(rows: Table) -> Result:
            return function(rows, 1.0 if frequencies is None else numbers(frequencies, rows))

        return self.observed.gather(lambda part: reduce(combine, parallel_map(on_chunk, part.chunks())), combine)

    def distinct(self, expression: Node) -> Ranked:
        """The sorted distinct values."""
        return self.observed.distinct(partial(numbers, expression))

    def examples(self, *expressions: Node, with_targets: bool = True) -> Table:
        """Some rows, among which every combination of the expressions' values makes its first appearance."""

        def keys(part: Table) -> list[Ints]:
            return [np.column_stack([pd.factorize(evaluate(node, part).values)[0] for node in expressions])]

        return (self.with_targets if with_targets else self.observed).representatives(keys)

    def kind(self, expression: Node) -> str:
        """Whether an expression gives a "factor", "date" or "number"."""
        column = evaluate(expression, self._no_rows)
        return "factor" if column.is_factor else "date" if column.kind == "date" else "number"

    @cached_property
    def _no_rows(self) -> Table:
        return self.observed.head.take(slice(0))

    def settled(self, expression: Node) -> Node:
        """The expression with `scale` and `center` replaced by arithmetic on what they learn here."""
        if not any(node.function in LEARNING for node in expression.walk()):
            return expression
        text, expression = expression.text, replace(expression, args=tuple(map(self.settled, expression.args)))
        if expression.function not in LEARNING:
            return expression
        [(mean, sd)] = self.moments(expression.args[0])
        centred = Node("+", (expression.args[0], number(-mean)))
        return Node(
            "learned", (Node("/", (centred, number(sd or 1))) if expression.function == "scale" else centred,), text
        )

    def variance(self, precision: Setting, term: str, share: float = 0.25) -> Parameter:
        """A term's variance. When it is that `share` of the predictor's, the term's values have a quarter of it.

        A declared one is a precision, and one left to the formula API a standard deviation.
        """
        name, scale = ("sd", STANDARD_DEVIATION) if isinstance(precision, Estimate) else ("precision", PRECISION)
        parameter = self.settings.bind(precision, f"{name}({term})", scale, float(np.log(share * self.unit**2)))
        return replace(parameter, marginal_share=0.25 / share)
