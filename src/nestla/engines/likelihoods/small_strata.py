"""The part of a partial likelihood's information that small strata give among the sparse coefficients."""

import numpy as np
from scipy import sparse

from nestla.engines.likelihoods.episodes import Episodes
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import ArrowPattern


class SmallStrata:
    """Each of s strata has at most w sparse coefficients. Numbered within their stratum, they make a dense `design`."""

    def __init__(self, episodes: Episodes, strata: Ints, touched: sparse.csr_array, pattern: ArrowPattern) -> None:
        """`strata` is that of each episode, and `touched` (s, q) marks the coefficients of each that is small."""
        widths, own, count = np.diff(touched.indptr), episodes.sparse.tocoo(), touched.shape[1]
        owners = np.repeat(np.arange(widths.size), widths)
        row, column, values = (each[widths[strata[own.row]] > 0] for each in (own.row, own.col, own.data))
        places = np.searchsorted(owners * count + touched.indices, strata[row] * count + column)
        self.design = np.zeros((strata.size, widths.max()))
        np.add.at(self.design, (row, places - touched.indptr[strata[row]]), values)
        is_used = np.arange(widths.max()) < widths[:, None]
        columns = np.zeros(is_used.shape, dtype=np.int64)
        columns[is_used] = touched.indices
        self._is_pair = is_used[:, :, None] & is_used[:, None]
        owner, first, second = np.nonzero(self._is_pair)
        self._entries, self._is_lower = pattern.locate(columns[owner, first], columns[owner, second]), first >= second
        self._of_steps, steps = strata[episodes.sets.examples], np.arange(episodes.sets.events.size)
        self._summing = sparse.csr_array((episodes.sets.events, (self._of_steps, steps)), (widths.size, steps.size))

    def subtract_products(self, entries: Floats, means: Floats) -> None:
        """Subtract Σ mₖmₖᵀ over the events from a matrix's sparse `entries`, for `means` (e, w) of the design."""
        products = np.stack([self._summing @ (means * column[:, None]) for column in means.T], axis=1)
        entries -= np.bincount(self._entries, products[self._is_pair] * self._is_lower, entries.size)

    def multiply(self, entries: Floats, means: Floats) -> Floats:
        """Return each row of `means` (e, w) times its stratum's part of the matrix that has these sparse `entries`."""
        blocks = np.zeros(self._is_pair.shape)
        blocks[self._is_pair] = entries[self._entries]
        return np.asarray(sum(blocks[self._of_steps, j] * column[:, None] for j, column in enumerate(means.T)))
