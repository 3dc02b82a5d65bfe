"""The position of each block among a model's coefficients, and the sparsity pattern of the prior precision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints, require_within
from nestla.numerics.design.columns import Columns
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.terms.base import Block
from nestla.terms.precisions.base import Diagonal, Precision


class Placed(NamedTuple):
    """A block, and its place among the model's predictors, coefficients and hyperparameters."""

    block: Block
    predictor: int
    coefficients: slice
    parameters: slice

    @property
    def predictors(self) -> range:
        return range(self.predictor, self.predictor + self.block.span)


class PriorPart(NamedTuple):
    """A part is one diagonal block of Q, with the indices of its coefficients and hyperparameters."""

    precision: Precision
    coefficients: slice
    parameters: Ints


class PriorPattern:
    """The sparsity pattern of Q. The diagonal blocks in the dense border are merged into one last part."""

    def __init__(self, blocks: Sequence[Placed], columns: Columns, parameter_count: int) -> None:
        edge, size = columns.sparse_size, columns.size
        self.parts: list[PriorPart] = []
        parts = np.zeros((parameter_count, size - edge))
        for block, _, coefficients, parameters in blocks:
            precision = block.precision
            require_within(coefficients.stop - coefficients.start, precision.rows, precision.cols, block.flat)
            if (own := precision.diagonal_parts) is not None and coefficients.start >= edge:
                parts[parameters, coefficients.start - edge + precision.rows] = own
            else:
                self.parts.append(PriorPart(precision, coefficients, np.arange(parameters.start, parameters.stop)))
        merged = np.flatnonzero(parts.any(axis=1))
        self.border = PriorPart(Diagonal(parts[merged]), slice(edge, size), merged)
        self.parts.append(self.border)
        self.flat = np.concatenate([placed.coefficients.start + placed.block.flat for placed in blocks])
        self.rows = np.concatenate([part.coefficients.start + part.precision.rows for part in self.parts] + [self.flat])
        self.cols = np.concatenate([part.coefficients.start + part.precision.cols for part in self.parts] + [self.flat])
        require_within(size, self.rows, self.cols)

    def points_of(self, pattern: ArrowPattern) -> Floats | None:
        """Return the vertices of a mesh if the sparse part of H is one field, and has no more links than its prior."""
        for precision, own, _ in self.parts:
            if (own.start, own.stop) == (0, pattern.sparse_size) and precision.rows.size == pattern.rows.size:
                return precision.points
        return None
