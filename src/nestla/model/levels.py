"""Regresses columns on the levels of large fixed factors, and finds the levels that the others make redundant."""

import numpy as np
from scipy import linalg, sparse

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Constraints, Factorisation, Solver

# So many random vectors are projected on the null space. That one of its entries is small in all is beyond chance.
_PROBES = 4
# Their projections have a norm of about 1 each, unless there is no null space.
_LEAST_NORM = 1e-2
# A smaller entry of a projection is the solver's error.
_LEAST_ENTRY = 1e-8


class LevelGram:
    """The Gram matrix G of some factors' levels, given by one triangle. It has a unit diagonal, and a jitter on that.

    Levels are `redundant` if the design falls into unlinked parts, or if one factor is nested in another.
    """

    def __init__(self, rows: Ints, cols: Ints, values: Floats, is_empty: Mask, jitter: float) -> None:
        self._pattern = pattern = ArrowPattern.holding(is_empty.size, 0, rows, cols)
        self._solver = Solver(pattern, Constraints.none(pattern.size), "Absorbing the factors", (rows[:0], cols[:0]))
        self._gram: Floats = np.zeros(pattern.length)
        self._gram[pattern.locate(rows, cols)] = values
        self.redundant, self._jitter = is_empty.copy(), jitter
        self._factor = self._factorised()
        while (found := self._more_redundant()).size:
            self.redundant[found] = True
            self._factor = self._factorised()

    def multiply(self, x: Floats) -> Floats:
        """Return G times a vector or a matrix, without the jitter."""
        return self._pattern.multiply(self._gram, x) - self._jitter * x

    def regression(self, products: Floats) -> Floats:
        """Return the coefficients on the other levels of some columns, from their products with all, (levels, k)."""
        return self._factor.solve(products * ~self.redundant[:, None])

    def _factorised(self) -> Factorisation:
        pattern, gram = self._pattern, self._gram
        if self.redundant.any():
            gram = np.where(pattern.is_among(~self.redundant), gram, pattern.rows == pattern.cols)
        return self._solver.factorise(gram)

    def _more_redundant(self) -> Ints:
        """Return some levels that can be dropped without changing the span of the rest, or none if there are none."""
        null = np.random.default_rng(0).standard_normal((self.redundant.size, _PROBES)) * ~self.redundant[:, None]
        for _ in range(2):  # The second pass removes what is only nearly null.
            null -= self.regression(self.multiply(null))
            if np.linalg.norm(null) < _LEAST_NORM:
                return np.zeros(0, dtype=np.int64)
        # Each connected part of the null vectors' support has null vectors of its own.
        sizes, rows, cols = np.linalg.norm(null, axis=1), self._pattern.rows, self._pattern.cols
        is_link = self._pattern.is_among(sizes > _LEAST_ENTRY) & (self._gram != 0)
        links = sparse.coo_array((self._gram[is_link], (rows[is_link], cols[is_link])), (sizes.size, sizes.size))
        parts, by_size = sparse.csgraph.connected_components(links, directed=False)[1], np.argsort(-sizes)
        largest = by_size[np.unique(parts[by_size], return_index=True)[1]]
        # The widest part may have many, and gives up as many as the probes show.
        widest = np.flatnonzero(parts == np.bincount(parts, sizes > _LEAST_ENTRY).argmax())
        triangle, pivots = linalg.qr(null[widest].T, mode="r", pivoting=True)
        rank = np.sum(np.abs(triangle.diagonal()) > 1e3 * _LEAST_ENTRY)
        return np.union1d(largest[sizes[largest] > _LEAST_ENTRY], widest[pivots[:rank]])
