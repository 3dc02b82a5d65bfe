"""The factor of a sparse part that is diagonal, as that of one random intercept is. It needs no order or sweep."""

from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.cholesky import NotPositiveDefinite


class DiagonalAnalysis(NamedTuple):
    flops: float

    def factorise(self, values: Floats) -> "DiagonalCholesky":
        return DiagonalCholesky(values)


class DiagonalCholesky:
    """A diagonal matrix as LDLᵀ with L = I, with the methods of `SparseCholesky`."""

    def __init__(self, values: Floats) -> None:
        if not 0 < values.min() <= values.max() < np.inf:
            raise NotPositiveDefinite
        self._inverse = 1 / values

    @property
    def log_det(self) -> float:
        return -float(np.log(self._inverse).sum())

    def forward(self, right: Floats) -> Floats:
        return right

    backward = forward

    def divide(self, right: Floats) -> Floats:
        return (right.T * self._inverse).T

    def divide_by_root(self, right: Floats) -> Floats:
        return np.asarray((right.T * np.sqrt(self._inverse)).T)

    def inverse_on_pattern(self, middle: Floats | None = None) -> Floats:
        return self._inverse

    def inverse_at(self, rows: Ints, cols: Ints, middle: Floats | None = None) -> Floats:
        return np.asarray(self._inverse[rows] * (rows == cols))
