"""All that a model learned from its training rows. It encodes any rows, and holds none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.data.table import Table
from nestla.design.design import Rows
from nestla.design.strips import Columns
from nestla.errors import ModelValidationError
from nestla.linalg.solver import Constraints
from nestla.model.description import Description
from nestla.model.response import Response
from nestla.runtime.memory import require_memory
from nestla.syntax.expressions import numbers
from nestla.terms.base import Block


class Placed(NamedTuple):
    """A block, and its place among the model's predictors, coefficients and hyperparameters."""

    block: Block
    predictor: int
    coefficients: slice
    parameters: slice


class Structure:
    def __init__(
        self, description: Description, response: Response, blocks: Sequence[tuple[int, Block]], units: Sequence[float]
    ) -> None:
        """`blocks` come with their predictors, and `units` are the natural scales of those."""
        if not blocks:
            raise ModelValidationError("The model has no coefficients. Give it an intercept or a term.")
        self.description, self.response = description, response
        self.columns = Columns([block.size for _, block in blocks], [block.basis for _, block in blocks])
        self.parameters = list(response.parameters)
        self.blocks: list[Placed] = []
        self.units, self.center = np.empty((2, self.columns.size))
        for (predictor, block), coefficients in zip(blocks, self.columns.slices, strict=True):
            first = len(self.parameters)
            self.parameters += block.parameters
            self.blocks.append(Placed(block, predictor, coefficients, slice(first, len(self.parameters))))
            self.units[coefficients], self.center[coefficients] = units[predictor], block.center
        names: set[str] = set()
        for parameter in self.parameters:
            if parameter.name in names:
                raise ModelValidationError(
                    f"Two hyperparameters are both named '{parameter.name}'. Rename or remove one."
                )
            names.add(parameter.name)
        require_memory(8 * self.panel_size, self.factor_purpose)

    @property
    def panel_size(self) -> int:
        return self.columns.raw_size * (self.columns.raw_size - self.columns.sparse_size)

    @property
    def factor_purpose(self) -> str:
        largest = max((placed.block for placed in self.blocks), key=lambda block: block.size)
        return f"A model whose largest term is '{largest.name}' ({largest.size:,} coefficients)"

    def chunks(self, table: Table) -> list[Table]:
        """Each chunk has sums of its own, so a wide model gets long chunks."""
        return table.chunks(at_least=self.panel_size // 4 + self.columns.sparse_size)

    def encode(self, table: Table) -> Rows:
        return Rows.pack(self.columns, len(table), [(p.predictor, p.block.encode(table)) for p in self.blocks])

    def project(self, table: Table, theta: Floats) -> tuple[Rows, Floats]:
        """The design of any rows, and each predictor's variance beyond that of the coefficients."""
        strips, variance = [], np.zeros((self.response.predictors, len(table)))
        for block, predictor, _, parameters in self.blocks:
            projection = block.project(table, theta[parameters])
            strips.append((predictor, projection.strips))
            variance[predictor] += projection.variance
        return Rows.pack(self.columns, len(table), strips), variance

    def can_predict(self, table: Table) -> Mask:
        """The rows that have every covariate, finite, and no level that only a refit could place."""
        names = [name for name in self.description.covariate_names if name in table.columns]
        usable = ~table.missing(names) & np.all([np.isfinite(table[name].values) for name in names], axis=0)
        rows = table.take(usable)
        known = [factor.match(rows) >= 0 for placed in self.blocks for factor in placed.block.closed_factors]
        usable[usable] = np.all(known, axis=0)
        return usable

    def constraints(self) -> Constraints:
        matrix, pins = Constraints.none(self.columns.size)
        for block, _, coefficients, _ in self.blocks:
            if block.constraints:
                rows = np.zeros((len(block.constraints.matrix), self.columns.size))
                rows[:, coefficients] = block.constraints.matrix
                matrix, pins = (np.vstack([matrix, rows]), np.append(pins, coefficients.start + block.constraints.pins))
        return Constraints(matrix, pins)


def offsets(description: Description, table: Table) -> Floats:
    """The known part of each predictor."""
    total = np.zeros((len(description.predictors), len(table)))
    for row, predictor in zip(total, description.predictors, strict=True):
        for expression in predictor.offsets:
            row += numbers(expression, table)
    return total
