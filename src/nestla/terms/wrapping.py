"""Some blocks are another block, multiplied by something or written in another basis."""

from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Mask
from nestla.terms.base import Block
from nestla.terms.view import Dimension


class WrappingBlock(Block):
    """A block that has the labels, levels and domain of its `original`."""

    original: Block

    def labels(self) -> list[str]:
        return self.original.labels()

    def reported_thetas(self, thetas: Floats) -> Floats:
        return self.original.reported_thetas(thetas)

    def warnings(self, table: Table) -> list[str]:
        return self.original.warnings(table)

    def is_undefined(self, table: Table) -> Mask:
        return self.original.is_undefined(table)

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return self.original.new_groups(table)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return self.original.dimensions(horizon)
