"""Strips, the one form that design rows take."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints


class Strip(NamedTuple):
    """In each row, a run of neighbouring columns: where it starts, and its values.

    A B-spline is one strip of width 4, a random intercept one of width 1, and a dense basis one
    whose `first` is a plain number.
    """

    first: Ints | int
    values: Floats

    def times(self, matrix: Floats) -> Floats:
        """The rows times a matrix that has a row for each column."""
        count, width = self.values.shape
        if isinstance(self.first, int):
            return self.values @ matrix[self.first : self.first + width]
        places, starts = self.first[:, None] + np.arange(width), width * np.arange(count + 1)
        return sparse.csr_array((self.values.ravel(), places.ravel(), starts), (count, len(matrix))) @ matrix
