"""A model bound to a table."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.data.table import Table
from nestla.design.design import Design, Rows
from nestla.families.base import Observations
from nestla.model.aliasing import Aliasing, find_aliasing
from nestla.model.response import observe
from nestla.model.structure import Structure, offsets
from nestla.model.system import System, Totals
from nestla.runtime.threads import parallel_map

Result = TypeVar("Result")

_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEFFICIENT = 12_000, 150


class Chunk(NamedTuple):
    rows: Rows
    offset: Floats
    observations: Observations


class Problem(System):
    """It hides its rows: an engine passes a function of one chunk, and gets back the total."""

    def __init__(self, structure: Structure, table: Table, aliasing: Aliasing | None = None) -> None:
        """`aliasing` is given if the structure was learned from other rows than these."""
        tables, stride = structure.chunks(table), _sample_stride(structure, len(table))
        samples = structure.chunks(table.take(_spread_rows(len(table), stride))) if stride > 1 else []
        chunks = parallel_map(partial(_encode, structure, aliasing is not None), tables + samples)
        self._chunks, self.positions = chunks[: len(tables)], table.positions
        self._sample = [_magnified(chunk, stride) for chunk in chunks[len(tables) :]]
        links = structure.prior_pattern.rows, structure.prior_pattern.cols
        self.design = Design(structure.columns, structure.response.predictors, [chunk.rows for chunk in chunks], links)
        if aliasing is None:
            aliasing = find_aliasing(structure, self.design.pattern, self._gram)
            structure.settle_center(aliasing.coefficients)
        if structure.center.any():  # its part in each predictor joins the offset
            center = structure.columns.to_raw(structure.center)
            parallel_map(lambda chunk: np.copyto(chunk.offset, self.predictors(chunk, center)), chunks)
        constant = structure.response.family.log_constant
        sums = self.sum(lambda chunk: [total(chunk, 1.0), total(chunk, constant(chunk.observations))])
        super().__init__(structure, self.design.pattern, aliasing, Totals(len(table), *sums))

    def thinned(self) -> "Problem | None":
        """If the data are long, the same problem on some of its rows, each standing for several."""
        if not self._sample:
            return None
        thinned = copy(self)
        thinned._chunks, thinned._sample = self._sample, []
        return thinned

    def each(self, function: Callable[..., Result], *others: Sequence[Any]) -> list[Result]:
        """A function's value for each chunk, in the order of the rows. It also gets that chunk's item of any others."""
        return parallel_map(lambda items: function(*items), list(zip(self._chunks, *others, strict=True)))

    def sum(self, function: Callable[[Chunk], Sequence[Any]]) -> list[Any]:
        """The totals of the numbers and arrays that a function gives for each chunk, in a fixed order."""
        return totals(self.each(function))

    def predictors(self, chunk: Chunk, raw: Floats) -> Floats:
        return self.design.multiply(chunk.rows, raw, chunk.offset)

    def _gram(self, blocks: Sequence[int]) -> Floats:
        within = np.array([[float(k == m)] for k, m in self.design.predictor_pairs])
        [sums] = self.sum(
            lambda chunk: [self.design.cross_products(chunk.rows, within.repeat(len(chunk.rows), 1), blocks)]
        )
        return self.design.assemble(sums)


def _encode(structure: Structure, is_foreign: bool, table: Table) -> Chunk:
    rows = structure.encode_known(table) if is_foreign else structure.encode(table)
    return Chunk(rows, offsets(structure.description, table), observe(structure.description, table))


def _sample_stride(structure: Structure, rows: int) -> int:
    stride = rows // max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEFFICIENT * structure.columns.size)
    return min(stride, 24) if stride >= 6 and not structure.response.is_least_squares else 1


def _spread_rows(rows: int, stride: int) -> Ints:
    """One row from each run of `stride`, so that neither order nor a cycle in the table biases them."""
    starts = np.arange(0, rows - stride + 1, stride)
    return starts + np.random.default_rng(0).integers(stride, size=starts.size)


def _magnified(chunk: Chunk, times: int) -> Chunk:
    return chunk._replace(observations=chunk.observations._replace(frequency=chunk.observations.frequency * times))


def totals(shares: Sequence[Sequence[Any]]) -> list[Any]:
    """Each chunk's numbers and arrays, added up in order. The first chunk's arrays are overwritten."""
    sums = list(shares[0])
    for share in shares[1:]:
        for index, part in enumerate(share):
            sums[index] += part
    return sums


def total(chunk: Chunk, values: Floats | float) -> float:
    """The sum of a value per row, with each row counted as often as it occurs."""
    count = chunk.observations.frequency
    if isinstance(count, np.ndarray):
        return float((values * count).sum())
    return count * float(values.sum() if isinstance(values, np.ndarray) else values * len(chunk.rows))
