"""How a block is best shown."""

from typing import Literal, NamedTuple

import pandas as pd

from nestla.formula.tree import Node
from nestla.numerics.arrays import Ints


class Dimension(NamedTuple):
    """Something that a term varies along.

    A "number" is continuous, and its `values` are landmarks from end to end, or None if only the rows know its range.
    A "time" is ordered, a "level" is not, and an "area" is a level that a map can show. Each value of a "panel" has a
    scale of its own. A "multiplier" is held at 1.
    """

    name: str
    kind: Literal["number", "time", "level", "area", "panel", "multiplier"]
    values: pd.Index | None
    expression: Node | None = None  # that which gives it in a table
    last_observed: int | None = None  # the place of the time after which values are forecasts


class View(NamedTuple):
    """A term at every combination of its dimensions' values, of which the last varies fastest."""

    name: str
    dimensions: list[Dimension]
    labels: Ints | None = None  # the block's label at each, or -1 for a zero; without these the block projects them
    is_relative: bool = False  # to the middle of the rows, since its own zero may be far from them
