"""A model bound to a table: chunks of rows, one sparsity pattern, one symbolic factor."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.data.table import Table
from nestla.design.design import Design, Rows
from nestla.families.base import Observations
from nestla.linalg.solver import Solver
from nestla.model.aliasing import find_aliasing
from nestla.model.description import Description
from nestla.model.prior import CoefficientPrior, PriorPattern
from nestla.model.response import Response, mean_and_variance, observe
from nestla.model.structure import Structure, offsets
from nestla.parameters.parameter import Settings
from nestla.runtime.threads import parallel_map
from nestla.terms.training import Training

Result = TypeVar("Result")

_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEFFICIENT = 12_000, 150


class Chunk(NamedTuple):
    rows: Rows
    offset: Floats
    observations: Observations


class Problem:
    """It hides its rows: an engine passes a function of one chunk, and gets back the total.

    The engines' coefficients are measured from their prior mean, whose part in each predictor has
    joined the offset. So every prior is centred on zero.
    """

    def __init__(self, description: Description, observed: Table, with_targets: Table) -> None:
        structure = self.structure = learn_structure(description, observed, with_targets)
        self.response, self.parameters = structure.response, structure.parameters
        stride = 1 if self.response.is_least_squares else _sample_stride(len(observed), structure.columns.size)
        tables = structure.chunks(observed)
        samples = structure.chunks(observed.take(_spread_rows(len(observed), stride))) if stride > 1 else []
        chunks = parallel_map(
            lambda table: Chunk(structure.encode(table), offsets(description, table), observe(description, table)),
            tables + samples,
        )
        self._chunks = chunks[: len(tables)]
        self._sample = [_magnified(chunk, stride) for chunk in chunks[len(tables) :]]
        layout = PriorPattern(structure)
        every_rows = [chunk.rows for chunk in chunks]
        self.design = Design(structure.columns, self.response.predictors, every_rows, (layout.rows, layout.cols))
        self.row_count, pattern = len(observed), self.design.pattern
        self.solver = Solver(pattern, structure.constraints(), structure.factor_purpose)
        self.aliasing = find_aliasing(structure, pattern, self._gram)
        self.prior = CoefficientPrior(layout, pattern, structure.units, self.aliasing.coefficients)
        structure.center[self.aliasing.coefficients] = 0
        if structure.center.any():
            center = structure.columns.to_raw(structure.center)
            parallel_map(lambda chunk: np.copyto(chunk.offset, self.predictors(chunk, center)), chunks)
        family = self.response.family
        [self.log_constant] = self.sum(lambda chunk: [total(chunk, family.log_constant(chunk.observations))])

    def thinned(self) -> "Problem | None":
        """If the data are long, the same problem on some of its rows, each standing for several."""
        if not self._sample:
            return None
        thinned = copy(self)
        thinned._chunks, thinned._sample = self._sample, []
        return thinned

    def each(self, function: Callable[[Chunk], Result]) -> list[Result]:
        """A function's value for each chunk, in the order of the rows."""
        return parallel_map(function, self._chunks)

    def sum(self, function: Callable[[Chunk], Sequence[Any]]) -> list[Any]:
        """The totals of the numbers and arrays that a function gives for each chunk, in a fixed order."""
        first, *others = self.each(function)
        totals = list(first)
        for shares in others:
            for index, share in enumerate(shares):
                totals[index] += share
        return totals

    def predictors(self, chunk: Chunk, raw: Floats) -> Floats:
        return self.design.multiply(chunk.rows, raw, chunk.offset)

    def _gram(self, blocks: Sequence[int]) -> Floats:
        within = np.array([[float(k == m)] for k, m in self.design.predictor_pairs])
        [sums] = self.sum(
            lambda chunk: [self.design.cross_products(chunk.rows, within.repeat(len(chunk.rows), 1), blocks)]
        )
        return self.design.assemble(sums)


def _sample_stride(rows: int, coefficients: int) -> int:
    stride = rows // max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEFFICIENT * coefficients)
    return min(stride, 24) if stride >= 6 else 1


def _spread_rows(rows: int, stride: int) -> Ints:
    """One row from each run of `stride`, so that neither order nor a cycle in the table biases them."""
    starts = np.arange(0, rows - stride + 1, stride)
    return starts + np.random.default_rng(0).integers(stride, size=starts.size)


def _magnified(chunk: Chunk, times: int) -> Chunk:
    return chunk._replace(observations=chunk.observations._replace(frequency=chunk.observations.frequency * times))


def total(chunk: Chunk, values: Floats | float) -> float:
    """The sum of a value per row, with each row counted as often as it occurs."""
    count = chunk.observations.frequency
    if isinstance(count, np.ndarray):
        return float((values * count).sum())
    return count * float(values.sum() if isinstance(values, np.ndarray) else values * len(chunk.rows))


def learn_structure(description: Description, observed: Table, with_targets: Table) -> Structure:
    settings, rows = Settings(description.priors), observe(description, observed)
    response = Response(description, rows, settings)
    data = Training(observed, with_targets, description.frequencies, settings)
    stride = 1 + len(observed) // 50_000  # the information only sets where the search starts
    pilot = response.pilot(observe(description, observed.take(slice(None, None, stride))))
    scales = [replace(data, information=stride * float(weights.sum())) for weights in pilot.weights]
    if response.is_least_squares:
        scales[0] = replace(scales[0], information=scales[0].information / response.rough_dispersions[0] ** 2)
    if response.family.link == "identity":
        mean, variance = mean_and_variance(
            rows.y / np.maximum(rows.trials, 1) - offsets(description, observed)[0], rows.frequency
        )
        scales[0] = replace(scales[0], center=mean, unit=variance**0.5)
    for k in range(1, len(scales)):
        scales[k] = replace(scales[k], center=float(np.log(response.rough_dispersions[k - 1])))
    blocks = [
        (k, block)
        for k, (predictor, scale) in enumerate(zip(description.predictors, scales, strict=True))
        for term in predictor.terms
        if (block := term.bind(scale))
    ]
    settings.require_all_claimed()
    units = [scale.unit for scale in scales]
    if not any(k == 0 and np.any(block.center) for k, block in blocks):  # no intercept takes up the mean
        units[0] = float(np.hypot(units[0], scales[0].center))
    return Structure(description, response, blocks, units)
