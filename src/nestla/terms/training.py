"""A term learns from the training rows through this interface, whether they are in memory or not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
import pandas as pd

from nestla.data.source import Ranked, Result, Source, Spread, merged
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import LEARNING, evaluate, numbers
from nestla.formula.piecewise import Cut, with_breaks
from nestla.formula.tree import Node, number
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.threads import parallel_map
from nestla.parameters.declared import Estimate, Setting
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import PRECISION, STANDARD_DEVIATION, LogVariance


@dataclass(frozen=True)
class Training:
    """The training rows, and the `center` and `unit` of the predictor that a term belongs to."""

    observed: Source
    with_targets: Source  # the observed rows, and those that are only to be predicted
    frequencies: Node | None
    settings: Settings
    center: float = 0.0
    unit: float = 1.0
    information: float = 1.0  # the precision that the data would give an intercept alone
    multiplier: float = 1.0  # the typical size of a covariate whose coefficient the term is

    def sum(self, function: Callable[[Table, Floats], Floats]) -> Floats:
        """Return the sum over chunks of `function(rows, frequencies)`, where the frequencies have shape (n,)."""

        def on_chunk(rows: Table, counts: Floats | float) -> Floats:
            return function(rows, np.require(np.broadcast_to(counts, len(rows)), requirements=["C", "W"]))

        return self.over_chunks(on_chunk, np.add)

    def moments(self, *expressions: Node) -> list[tuple[float, float]]:
        """Return the mean and standard deviation of each expression. A constant gives exactly its value and 0."""

        def spreads(rows: Table, counts: Floats | float) -> list[Spread]:
            return [Spread.of(numbers(expression, rows), counts) for expression in expressions]

        return [(each.mean, each.variance**0.5) for each in self.over_chunks(spreads, merged)] if expressions else []

    def over_chunks(
        self, function: Callable[[Table, Floats | float], Result], combine: Callable[[Result, Result], Result]
    ) -> Result:
        """Return `function(rows, frequencies)` for each chunk of the observed rows, merged by `combine`."""
        frequencies = self.frequencies

        def on_chunk(rows: Table) -> Result:
            return function(rows, 1.0 if frequencies is None else numbers(frequencies, rows))

        return self.observed.gather(lambda part: reduce(combine, parallel_map(on_chunk, part.chunks())), combine)

    def distinct(self, expression: Node) -> Ranked:
        """Return the sorted distinct values of a numeric expression."""
        return self.observed.distinct(partial(numbers, expression))

    def examples(self, *expressions: Node, with_targets: bool = True) -> Table:
        """Return some rows that include the first occurrence of every combination of the expressions' values."""

        def keys(part: Table) -> list[Ints]:
            return [np.column_stack([pd.factorize(evaluate(node, part).values)[0] for node in expressions])]

        return (self.with_targets if with_targets else self.observed).representatives(keys)

    def kind(self, expression: Node, as_quantity: bool = False) -> str:
        """Return whether an expression gives a "factor", a "date" or a "number"."""
        column = evaluate(expression, self._no_rows)
        column = column.as_quantity() if as_quantity else column
        return "factor" if column.is_factor else "date" if column.kind == "date" else "number"

    @cached_property
    def _no_rows(self) -> Table:
        return self.observed.head.take(slice(0))

    def settled(self, expression: Node) -> Node:
        """Return the expression with `scale` and `center` replaced by arithmetic with the training means and sds.

        A number of intervals in `cut` becomes their breaks.
        """
        if not any(node.function in (*LEARNING, "cut") for node in expression.walk()):
            return expression
        text, expression = expression.text, replace(expression, args=tuple(map(self.settled, expression.args)))
        if expression.function == "cut" and (cut := Cut.read(expression)).needs_range:
            if len(values := self.distinct(expression.args[0])) < 2:
                raise CompilationError(f"{text} needs more than one value of '{expression.args[0].text}'.")
            return Node(
                "learned", (with_breaks(expression, cut.over(values[0], values[len(values) - 1]).breaks),), text
            )
        if expression.function not in LEARNING:
            return expression
        [(mean, sd)] = self.moments(expression.args[0])
        centred = Node("+", (expression.args[0], number(-mean)))
        return Node(
            "learned", (Node("/", (centred, number(sd or 1))) if expression.function == "scale" else centred,), text
        )

    def per_unit(self, scale: LogVariance) -> LogVariance:
        """Return the scale of an sd or a precision, such that users read it for one unit of any multiplier."""
        return replace(scale, unit=scale.unit * self.multiplier ** (-2 / scale.power))

    def variance(self, precision: Setting, term: str, share: float = 0.25) -> Parameter:
        """Return the hyperparameter for a term's variance, which starts at `share` times the predictor's variance.

        Choose `share` so that the term's values then have a quarter of the predictor's variance. The hyperparameter is
        reported as a precision if it was declared, and as a standard deviation if it came from a formula.
        """
        name, scale = ("sd", STANDARD_DEVIATION) if isinstance(precision, Estimate) else ("precision", PRECISION)
        parameter = self.settings.bind(
            precision, f"{name}({term})", self.per_unit(scale), float(np.log(share * self.unit**2))
        )
        return replace(parameter, marginal_share=0.25 / share)
