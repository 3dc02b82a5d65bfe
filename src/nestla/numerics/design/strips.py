"""Strips are the one form in which the rows of a design are stored."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints


class Strip(NamedTuple):
    """A run of w adjacent columns in each of n rows. `first`, (n,), is where it starts, and `values` is (n, w).

    A cubic B-spline is a strip of width 4, and a random intercept one of width 1. In a dense basis, `first` is a plain
    number.
    """

    first: Ints | int
    values: Floats

    def times(self, matrix: Floats) -> Floats:
        """Return the rows times a matrix of shape (columns, k), with shape (n, k)."""
        count, width = self.values.shape
        if isinstance(self.first, int):
            return self.values @ matrix[self.first : self.first + width]
        places, starts = self.first[:, None] + np.arange(width), width * np.arange(count + 1)
        return sparse.csr_array((self.values.ravel(), places.ravel(), starts), (count, len(matrix))) @ matrix
