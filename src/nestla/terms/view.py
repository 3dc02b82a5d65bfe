"""A block describes how it should be tabulated and plotted with these classes."""

from typing import Any, Literal, NamedTuple

import pandas as pd

from nestla.formula.tree import Node
from nestla.numerics.arrays import Ints


class Dimension(NamedTuple):
    """An axis along which a term varies.

    A "number" is continuous. Its `values` are points that span its range, or None if the range must come from the rows.
    A "time" is ordered, a "level" is not, and an "area" is a level that a map can show. Each value of a "panel" is
    plotted on its own scale. A "multiplier" is held at 1.
    """

    name: str
    kind: Literal["number", "time", "level", "area", "panel", "multiplier"]
    values: pd.Index | None
    expression: Node | None = None  # what computes its values from a table
    last_observed: int | None = None  # the index of the last observed time, after which come forecasts
    axis: Literal["planar", "longitude", "latitude"] | None = None  # what it is on a map
    links: Any = None  # the sparse weights between areas


class View(NamedTuple):
    """A term evaluated at every combination of its dimensions' values. The last dimension varies fastest."""

    name: str
    dimensions: list[Dimension]
    # The index of the block's label at each grid point, or -1 for an effect of zero. If None, the grid is projected.
    labels: Ints | None = None
    is_relative: bool = False  # whether to centre the effect on the rows, since its own zero may be far from them
    remark: str = ""  # what a plot adds to the meaning of its values
