"""A model bound to a table."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.base import Dependence, Observations
from nestla.families.curves import FollowUp
from nestla.model.absorbed import with_absorbed
from nestla.model.aliasing import Aliasing, find_aliasing
from nestla.model.prior import CoefficientPrior, ConditionedPrior, NoPrior
from nestla.model.response import observe
from nestla.model.structure import Structure, offsets
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Solver
from nestla.numerics.runtime.threads import parallel_map


class Totals(NamedTuple):
    rows: int
    frequency: float  # the sum of the rows' frequencies
    log_constant: float  # the part of the log-likelihood that no parameter changes


class System:
    """A problem without its rows, which is all that a saved fit needs.

    The engines measure coefficients from their prior mean, so every prior is centred on zero. Only a user's constraints
    can move that mean, and `PriorValue.penalty` allows for them.
    """

    is_streamed = False  # whether each pass over the rows is a job on other machines
    maximised: Mask | None = None  # the coefficients that the objective for θ does not integrate out

    def __init__(self, structure: Structure, pattern: ArrowPattern, aliasing: Aliasing, totals: Totals) -> None:
        self.structure, self.pattern, self.aliasing, self.totals = structure, pattern, aliasing, totals
        self.response, self.parameters = structure.response, structure.parameters
        # The constraints leave out aliased coefficients, since projection would move them from exactly zero.
        constraints, prior = structure.constraints().without(aliasing.coefficients), structure.prior_pattern
        self.solver = Solver(
            pattern, constraints, structure.factor_purpose, (prior.rows, prior.cols), prior.points_of(pattern)
        )
        self.prior = self._coefficient_prior()
        # These are estimated with all the others integrated out.
        self.outer_predictors = [] if self.response.family.has_level_ridge else self.response.dispersions

    def _coefficient_prior(self) -> CoefficientPrior:
        if self.structure.description.submodel is not None:
            return NoPrior(self.structure.description.submodel)
        if self.structure.imposed.size:
            return ConditionedPrior(self.structure, self.solver, self.aliasing)
        return CoefficientPrior(self.structure, self.pattern, self.aliasing)

    def with_outer_predictors(self, predictors: list[int]) -> Self:
        """Return a copy in which these predictors are estimated with all the others integrated out."""
        changed = copy(self)
        changed.outer_predictors = predictors
        return changed

    def with_maximised(self, is_maximised: Mask) -> Self:
        """Return a copy whose objective for θ maximises over the coefficients that a mask (p,) marks."""
        changed = copy(self)
        changed.maximised = is_maximised
        return changed

    def with_structure(self, structure: Structure) -> Self:
        """Return a copy with a structure that differs from its own only in the values of the prior precision."""
        changed = copy(self)
        changed.structure = structure
        changed.prior = changed._coefficient_prior()
        return changed

    def with_vaguer_prior(self, inflation: Floats) -> Self:
        """Return a copy in which the variances of the vague prior are multiplied by `inflation`, (p,)."""
        vaguer, earlier = copy(self), self.aliasing.inflation
        vaguer.aliasing = self.aliasing._replace(inflation=inflation if earlier is None else earlier * inflation)
        vaguer.prior = vaguer._coefficient_prior()
        return vaguer


Result = TypeVar("Result")

# Long data are first fitted on a sample of at least this size. A larger one gives a better start, and costs more.
_SAMPLE_ROWS = 12_000
SAMPLE_ROWS_PER_COEFFICIENT = 150  # with fewer, the sample's mode is too noisy to be a useful start


class Chunk(NamedTuple):
    """The design, the offsets (K, n) and the responses of n consecutive rows."""

    rows: Rows
    offset: Floats
    observations: Observations


class Problem(System):
    """A model with its rows. An engine never sees them all: it passes a function of one chunk, and gets the total."""

    dependence: Dependence | None = None  # None if the rows are independent
    start: Floats | None = None  # coefficients (p,) that simpler fits have given to search from, and NaN for the rest

    def __init__(self, structure: Structure, rows: Source, aliasing: Aliasing | None = None) -> None:
        """Encode the rows. `aliasing` is given if the structure was learned from other rows than these."""
        self.structure, self._is_foreign = structure, aliasing is not None
        self._bind_rows(rows)
        sums: list[float] = []

        def gram(blocks: Sequence[int]) -> Floats:
            """Return XᵀX among the blocks, and compute the counts in the same pass over the rows."""
            products, *sums[:] = self.sum(lambda chunk: [self._gram(chunk, blocks), *self._counts(chunk)])
            return self.design.at(np.zeros(structure.columns.size)).assemble(products)

        if aliasing is None:
            aliasing = find_aliasing(structure, self.design.pattern, gram)
            if isinstance(self.dependence, FollowUp):
                chunks = [chunk.rows for chunk in self._chunks]
                aliasing = with_absorbed(aliasing, structure, self.design.pattern, chunks, self.dependence.sets)
            structure.settle_center(aliasing.coefficients)
        if structure.center.any():
            self._shift_offsets(structure.columns.linear.to_raw(structure.center))
        sums = sums or self.sum(self._counts)
        super().__init__(structure, self.design.pattern, aliasing, Totals(len(rows), *sums))

    def _bind_rows(self, table: Source) -> None:
        assert isinstance(table, Table)
        structure = self.structure
        tables, stride = structure.chunks(table), _sample_stride(structure, len(table))
        samples = structure.chunks(table.sample(stride)) if stride > 1 else []
        chunks = parallel_map(partial(encode, structure, self._is_foreign), tables + samples)
        self._chunks, self.positions = chunks[: len(tables)], table.positions
        self._sample = [magnified(chunk, stride) for chunk in chunks[len(tables) :]]
        links: Any = structure.prior_pattern.rows, structure.prior_pattern.cols
        if not (family := structure.response.family).has_independent_rows:
            self.dependence = family.dependence_in(observe(structure.description, table), table)
            if structure.columns.sparse_size:
                entries = sparse.vstack([_sparse_entries(structure, chunk.rows) for chunk in self._chunks], "csr")
                links = tuple(map(np.concatenate, zip(links, self.dependence.links(entries), strict=True)))
        self.design = Design(structure.columns, structure.response.predictors, [chunk.rows for chunk in chunks], links)

    def _shift_offsets(self, center: Floats) -> None:
        """Add X times the coefficients' center to the offsets."""
        parallel_map(lambda chunk: np.copyto(chunk.offset, self.predictors(chunk, center)), self._chunks + self._sample)

    @property
    def pass_flops(self) -> float:
        """Return roughly the cost of a pass over the rows."""
        return self.totals.rows * (self.design.row_cost + 100)

    def on(self, part: Table) -> "Problem":
        """Return the problem on one part of its rows, in memory. Rows that are already in memory form a single part."""
        return self

    def thinned(self) -> "Problem | None":
        """Return the problem on a reweighted sample of its rows, or None if there are too few for that to pay."""
        if not self._sample:
            return None
        thinned = copy(self)
        thinned._chunks, thinned._sample = self._sample, []
        return thinned

    def for_response(self, structure: Structure, table: Table) -> "Problem | None":
        """Return the problem of another response to the same terms, with this one's design, order and analysis.

        Return None if the rows differ, or if the design could depend on the response.
        """
        ours, theirs = ([(p.block.name, p.coefficients) for p in own.blocks] for own in (self.structure, structure))
        is_plain = self.response.predictors == structure.response.predictors == 1 and not structure.columns.bounds
        kept = {id(placed.block) for placed in self.structure.blocks}
        is_settled = all(id(placed.block) in kept or not placed.block.is_resizable for placed in structure.blocks)
        if not (is_plain and is_settled and ours == theirs and np.array_equal(self.positions, table.positions)):
            return None
        if self.dependence or self._sample:  # These hold responses too.
            return None
        other, description = copy(self), structure.description
        other.structure, other.response, other.parameters = structure, structure.response, structure.parameters
        other.aliasing = self.aliasing._replace(inflation=None)
        other._chunks = [
            Chunk(chunk.rows, offsets(description, part), observe(description, part))
            for chunk, part in zip(self._chunks, structure.chunks(table), strict=True)
        ]
        structure.settle_center(self.aliasing.coefficients)
        other._shift_offsets(structure.columns.to_raw(structure.center))
        other.totals = Totals(len(table), *other.sum(other._counts))
        return other.with_structure(structure)

    def each(self, function: Callable[..., Result], *others: Sequence[Any]) -> list[Result]:
        """Return a function's value for each chunk, in order.

        It also receives that chunk's item of each of `others`.
        """
        return parallel_map(lambda items: function(*items), list(zip(self._chunks, *others, strict=True)))

    def sum(self, function: Callable[[Chunk], Sequence[Any]]) -> list[Any]:
        """Return the totals of the numbers and arrays that a function gives for each chunk, added in a fixed order."""
        return totals(parallel_map(function, self._chunks))

    def predictors(self, chunk: Chunk, raw: Floats) -> Floats:
        """Return η for a chunk, with shape (K, n), given the coefficients of the raw design's columns."""
        return self.design.multiply(chunk.rows, raw, chunk.offset)

    def raw_design(self, k: int) -> sparse.csr_array:
        """Return the raw design (n, raw_size) of predictor k."""
        return sparse.vstack(self.each(lambda chunk: chunk.rows.matrix(k, self.design.columns.raw_size)), "csr")

    def _counts(self, chunk: Chunk) -> list[float]:
        return [total(chunk, 1.0), total(chunk, self.structure.response.family.log_constant(chunk.observations))]

    def _gram(self, chunk: Chunk, blocks: Sequence[int]) -> Floats:
        within = np.array([[float(k == m)] for k, m in self.design.predictor_pairs])
        return self.design.cross_products(chunk.rows, within.repeat(len(chunk.rows), 1), blocks)


def encode(structure: Structure, is_foreign: bool, table: Table) -> Chunk:
    rows = structure.encode_known(table) if is_foreign else structure.encode(table)
    return Chunk(rows, offsets(structure.description, table), observe(structure.description, table))


def _sparse_entries(structure: Structure, rows: Rows) -> sparse.csr_array:
    """Return a matrix (n, sparse_size) that is positive where a row has a sparse coefficient in any predictor."""
    columns, predictors = structure.columns, range(structure.response.predictors)
    matrices = [rows.matrix(k, columns.raw_size)[:, : columns.sparse_size] for k in predictors]
    for matrix in matrices:
        matrix.data[:] = 1
    return sum(matrices[1:], matrices[0])


def _sample_stride(structure: Structure, rows: int) -> int:
    stride = rows // max(_SAMPLE_ROWS, SAMPLE_ROWS_PER_COEFFICIENT * structure.columns.size)
    can_thin = structure.response.family.has_independent_rows and not structure.response.is_least_squares
    return min(stride, 24) if stride >= 6 and can_thin else 1


def magnified(chunk: Chunk, times: float) -> Chunk:
    """Return the chunk with every frequency multiplied by `times`."""
    return chunk._replace(observations=chunk.observations._replace(frequency=chunk.observations.frequency * times))


def totals(shares: Sequence[Sequence[Any]]) -> list[Any]:
    """Add up the chunks' numbers and arrays in order. The first chunk's arrays are overwritten."""
    sums = list(shares[0])
    for share in shares[1:]:
        for index, part in enumerate(share):
            sums[index] += part
    return sums


def total(chunk: Chunk, values: Floats | float) -> float:
    """Return the sum of `values`, a number or (n,), weighted by the rows' frequencies."""
    count = chunk.observations.frequency
    if isinstance(count, np.ndarray):
        return float((values * count).sum())
    return count * float(values.sum() if isinstance(values, np.ndarray) else values * len(chunk.rows))
