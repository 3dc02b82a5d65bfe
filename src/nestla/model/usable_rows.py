"""Selects the rows of a table that a model can use."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from nestla.data.source import Source, added
from nestla.data.table import Table
from nestla.errors import DataContractError, listing, plural, warn
from nestla.formula.expressions import INTERVAL, evaluate, is_open, names_in
from nestla.formula.tree import Node
from nestla.model.description import Description
from nestla.numerics.arrays import Mask


class NoRowsError(DataContractError):
    """The table has no rows that can be fitted."""


def usable_rows(source: Source, outcomes: Collection[Node], weights: Iterable[Node] = ()) -> tuple[Source, Source]:
    """Return the rows that can be fitted, and then those together with the rows that lack only the response.

    A row lacks the response if it lacks any of the `outcomes`, and it lacks an interval only if both ends are open.
    """
    weights, response = list(weights), set(names_in(*outcomes))
    intervals = [node for node in outcomes if node.function == INTERVAL]
    needed = set(names_in(*(node for node in outcomes if node not in intervals)))

    def weighed(part: Table) -> tuple[Table, Mask, Mask]:
        """Return the rows of nonzero weight, with masks of those that lack a covariate and that lack the response."""
        part = reduce(_without_zeros, weights, part)
        unobserved = part.missing(part.columns.keys() & needed)
        for low, high in (node.args for node in intervals):
            unobserved |= is_open(low, part) & is_open(high, part)
        return part, part.missing(part.columns.keys() - response), unobserved

    def count_missing(part: Table) -> list[Any]:
        part, incomplete, unobserved = weighed(part)
        closed = {name: column for name, column in part.columns.items() if name not in response - needed}
        Table(closed, part.positions).require_finite(unless=incomplete)
        lacking = Counter(name for name in part.columns if part[name].missing.any())
        return [len(part), np.count_nonzero(incomplete), np.count_nonzero(incomplete | unobserved), lacking]

    def keep(with_targets: bool, part: Table) -> Table:
        part, incomplete, unobserved = weighed(part)
        return part.take(~incomplete if with_targets else ~(incomplete | unobserved))

    def first_incomplete(part: Table) -> float:
        part, incomplete, _ = weighed(part)
        return int(part.positions[incomplete][0]) if incomplete.any() else np.inf

    rows, incomplete, unfit, lacking = source.gather(count_missing, added)
    if rows == unfit:
        reason = f"every row lacks one of {listing(lacking)}" if rows else "the table is empty, or every weight is zero"
        raise NoRowsError(f"There are no rows to fit: {reason}.")
    if incomplete:
        warn(
            f"{plural(incomplete, 'row')} with a missing value in {listing(n for n in lacking if n not in response)} "
            f"will be left out of the fit (first: row {source.gather(first_incomplete, min)})."
        )
    observed = source.narrowed(partial(keep, False), rows - unfit)
    return observed, observed if unfit == incomplete else source.narrowed(partial(keep, True), rows - incomplete)


def _without_zeros(table: Table, weights: Node) -> Table:
    """Return the table without its rows of weight zero, which count as absent whatever else they hold."""
    column = evaluate(weights, table)
    values = np.where(column.missing, 1, column.numbers())
    table.require(values >= 0, column, "Weights and frequencies cannot be negative")
    return table.take(values > 0)


def rows_to_fit(description: Description, source: Source) -> Source:
    """Return the rows that have a response, every covariate and a weight above zero."""
    weights = filter(None, (description.weights, description.frequencies))
    return usable_rows(source, [description.response, *description.family.outcomes], weights)[0]
