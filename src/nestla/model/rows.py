"""Which rows of a table a model can use."""

from collections.abc import Collection, Iterable

import numpy as np

from nestla.data.table import Table
from nestla.errors import DataContractError, listing, plural, warn
from nestla.syntax.expressions import evaluate
from nestla.syntax.tree import Node


def usable_rows(table: Table, response: Collection[str], weights: Iterable[Node] = ()) -> tuple[Table, Table]:
    """The rows that can be fitted, and those together with the rows that lack only the response."""
    for expression in weights:
        table = _without_zeros(table, expression)
    others = [name for name in table.columns if name not in response]
    incomplete = table.missing(others)
    complete = table.take(~incomplete)
    observed = complete.take(~complete.missing(name for name in table.columns if name in response))
    if not len(observed):
        lacking = listing(name for name in table.columns if table[name].missing.any())
        reason = f"every row lacks one of {lacking}" if len(table) else "the table is empty, or every weight is zero"
        raise DataContractError(f"There are no rows to fit: {reason}.")
    if incomplete.any():
        lacking = listing(name for name in others if table[name].missing.any())
        warn(f"{plural(int(incomplete.sum()), 'row')} with a missing value in {lacking} will be left out of the fit.")
    complete.require_finite()
    return observed, complete


def _without_zeros(table: Table, weights: Node) -> Table:
    """Rows of weight zero count as absent, whatever else they hold."""
    column = evaluate(weights, table)
    values = np.where(column.missing, 1, column.numbers())
    table.require(values >= 0, column, "Weights and frequencies cannot be negative")
    return table.take(values > 0)
