"""Joint draws of the predictors in new rows, a batch of rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.data.table import Table
from nestla.model.structure import offsets
from nestla.results.fit import Fit
from nestla.results.prediction import complete_rows, unestimable, warn_unestimable
from nestla.runtime.progress import progress
from nestla.runtime.threads import parallel_map
from nestla.terms.base import Novelty

Result = TypeVar("Result")

BATCH_NUMBERS = 2**17  # what stays in a core's cache
_ROWS_ENCODED_AT_ONCE, _BATCHES_AT_ONCE = 2**14, 256


class JointDraws:
    """New groups and times have effects drawn from their prior, which rows share where they should.

    Each such effect has a random stream of its own, so nothing depends on how the rows are batched.
    """

    def __init__(self, fit: Fit, table: Table, coefficients: Floats, seed: int) -> None:
        """`coefficients` has a column per draw."""
        self._fit, self._seed = fit, seed
        self._table, self._places = complete_rows(fit, table)
        self._raw = np.ascontiguousarray(fit.structure.columns.to_raw(coefficients))
        self._novelties = fit.structure.novelties(self._table, fit.theta)

    def each_batch(
        self, rows: int, function: Callable[[Ints, Floats], Result], then: Callable[[Result], None] = lambda _: None
    ) -> None:
        """Call a function, on any core, with some rows' places and their draws by predictor, row and draw.

        `then` gets its results in order. Rows that cannot be predicted are passed over.
        """
        structure, lost = self._fit.structure, []
        step = min(_ROWS_ENCODED_AT_ONCE, rows * _BATCHES_AT_ONCE)
        with progress("Predicting", len(self._table)) as tick:
            for start in range(0, len(self._table), step):
                table = self._table.take(slice(start, start + step))
                encoded, _ = structure.project(table, self._fit.theta)
                designs = [encoded.matrix(k, len(self._raw)) for k in range(structure.response.predictors)]
                is_lost = unestimable(self._fit, encoded).any(axis=0)
                kept = np.flatnonzero(~is_lost)
                work = partial(self._batch, function, designs, offsets(structure.description, table), start)
                for result in parallel_map(work, np.split(kept, range(rows, kept.size, rows)) if kept.size else []):
                    then(result)
                lost.append(table.positions[is_lost])
                tick(len(table))
        if lost:
            warn_unestimable(self._fit, np.concatenate(lost))

    def _batch(
        self, function: Callable[[Ints, Floats], Result], designs: list[Any], offset: Floats, start: int, rows: Ints
    ) -> Result:
        eta = np.stack([design[rows] @ self._raw for design in designs])
        eta += offset[:, rows, None]
        for index, (predictor, novelty) in enumerate(self._novelties):
            self._add_novelty(eta[predictor], novelty, index, start + rows)
        return function(self._places[start + rows], eta)

    def _add_novelty(self, eta: Floats, novelty: Novelty, index: int, rows: Ints) -> None:
        weights = novelty.loadings[rows] @ novelty.root
        if weights.nnz:
            needed = np.unique(weights.indices)
            streams = (np.random.default_rng([self._seed, 1, index, int(effect)]) for effect in needed)
            effects = weights[:, needed]
            effects.sort_indices()
            eta += effects @ np.array([stream.standard_normal(eta.shape[1]) for stream in streams])
