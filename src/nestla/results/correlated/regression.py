"""The regression of a subject's residuals at new visits on those that were observed."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.residuals.base import Correlation

_BATCH_NUMBERS = 2**22  # Larger batches of small systems make fewer calls, and take more memory.


class ResidualRegression:
    """The n new rows, each with the run of the o observed rows that it depends on."""

    def __init__(self, structure: Correlation, new: Table, observed: Table) -> None:
        seen, self._structure, self._new = structure.arranged(observed), structure, structure.visits(new)
        self._order, self._seen = seen.order, seen.visits[seen.order]
        owners, subjects = seen.subjects[seen.order], structure.panel.subjects(new, among=observed)
        self._starts, self._stops = (np.searchsorted(owners, subjects, side) for side in ("left", "right"))
        if structure.is_markov:
            times, ranks = np.unique(np.append(self._seen, self._new), return_inverse=True)
            keys = np.append(owners, subjects) * times.size + ranks
            places = np.searchsorted(keys[: owners.size], keys[owners.size :])
            self._starts, self._stops = np.maximum(self._starts, places - 1), np.minimum(self._stops, places + 1)

    def at(self, theta: Floats) -> tuple[sparse.csr_array, Floats]:
        """Return the coefficients (n, o), and the variance (n,) that they leave, at the structure's own parameters."""
        between, lengths = self._structure.between, self._stops - self._starts
        remaining, starts = between(theta, self._new, self._new) * 1.0, np.append(0, lengths.cumsum())
        coefficients, columns = np.empty(starts[-1]), np.empty(starts[-1], np.int64)
        for rows, run in self._batches():
            visits = self._seen[self._starts[rows, None] + run]
            across = between(theta, self._new[rows, None], visits)
            own = np.linalg.solve(between(theta, visits[:, :, None], visits[:, None]), across[..., None])[..., 0]
            coefficients[starts[rows, None] + run] = own
            columns[starts[rows, None] + run] = self._order[self._starts[rows, None] + run]
            remaining[rows] -= np.vecdot(own, across)
        return sparse.csr_array((coefficients, columns, starts), (lengths.size, self._order.size)), remaining.clip(0)

    def _batches(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield some new rows that depend on equally many observed ones, and the numbers from 0 up to that many."""
        lengths = self._stops - self._starts
        for length in np.unique(lengths[lengths > 0]):
            rows = np.flatnonzero(lengths == length)
            for batch in np.array_split(rows, min(rows.size, 1 + rows.size * length**2 // _BATCH_NUMBERS)):
                yield batch, np.arange(length)
