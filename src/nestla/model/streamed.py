"""A model bound to rows that are not in memory, such as those of a Spark table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nestla.data.source import Source, added
from nestla.data.table import Table
from nestla.model.aliasing import Aliasing
from nestla.model.problem import SAMPLE_ROWS_PER_COEFFICIENT, Chunk, Problem, encode, magnified
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.design.design import Design


def problem_of(structure: Structure, rows: Source, aliasing: Aliasing | None = None) -> Problem:
    return (Problem if isinstance(rows, Table) else StreamedProblem)(structure, rows, aliasing)


class StreamedProblem(Problem):
    """A problem that supports `sum` but not `each`.

    Every pass encodes the rows again, which beats moving the design.
    """

    is_streamed = True
    _center: Floats | None = None

    def _bind_rows(self, rows: Source) -> None:
        structure, self._rows = self.structure, rows
        structure.response.family.require_independent_rows(
            "A fit on Spark's executors", "Raise max_driver_rows to fit on the driver."
        )
        predictors, pattern = structure.response.predictors, structure.prior_pattern
        example = [self._encode(rows.head).rows]
        design = Design(structure.columns, predictors, example)
        tiles = design.tiles_in(example[0]) and rows.gather(
            lambda part: design.tiles_in(self._encode(part).rows), lambda *both: list(map(np.union1d, *both))
        )
        self.design = Design(structure.columns, predictors, example, (pattern.rows, pattern.cols), tiles)

    def _shift_offsets(self, center: Floats) -> None:
        self._center = center

    def _encode(self, table: Table) -> Chunk:
        return encode(self.structure, self._is_foreign, table)

    def on(self, part: Table) -> Problem:
        held = object.__new__(Problem)
        vars(held).update(vars(self), _chunks=list(map(self._encode, self.structure.chunks(part))), _sample=[])
        for chunk in held._chunks:
            self.design.find_tiles(chunk.rows)
        if self._center is not None:
            held._shift_offsets(self._center)
        return held

    def thinned(self) -> Problem | None:
        if len(sample := self._rows.sample(1)) < SAMPLE_ROWS_PER_COEFFICIENT * self.pattern.size:
            return None  # the sample's mode would be too noisy to start from
        thinned = self.on(sample)
        thinned._chunks = [magnified(chunk, len(self._rows) / len(sample)) for chunk in thinned._chunks]
        return thinned

    def sum(self, function: Callable[[Chunk], Sequence[Any]]) -> list[Any]:
        return self._rows.gather(lambda part: self.on(part).sum(function), added)

    def __copy__(self) -> "StreamedProblem":
        """Return a copy with every attribute, including those that pickling leaves out."""
        twin = object.__new__(StreamedProblem)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the solver and the prior. The problem is sent to workers on every pass, and they need neither."""
        return {name: value for name, value in vars(self).items() if name not in ("solver", "prior")}
