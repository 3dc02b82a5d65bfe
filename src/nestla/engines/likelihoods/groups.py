"""The likelihood as a function of each group's random effects, with all other coefficients held still."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from nestla.engines.likelihoods.base import counted
from nestla.model.problem import Chunk, Problem, total
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.design.nodes import add_expectations, add_group_sums, add_shifts

# Densities are evaluated this many at a time. More need fewer Python calls, and fewer stay in the cache.
_BATCH_NUMBERS = 80_000


class GroupPosterior(NamedTuple):
    """The distribution of the change δ in each group's effects, on the nodes of a quadrature."""

    excess: Floats  # (nodes, groups): the nodes' weights, less all the weight on the mode
    mean: Floats  # E δ, (p,)
    second_moment: Floats  # E δδᵀ, on the pattern


class AtNodes(Protocol):
    """The likelihood at the nodes of every group."""

    values: Floats  # (nodes, groups), up to a constant for each group

    def gradient_changes(self, posterior: GroupPosterior) -> tuple[Floats, Floats]:
        """Return how far the expected gradient exceeds that at the mode, in x (p,) and in the auxiliary parameters."""


class Groups(Protocol):
    """What a quadrature asks of the likelihood, about the groups of one term with d effects in each."""

    def spread(self, theta: Floats, variance: Floats, edf: Floats) -> Floats:
        """Return each group's typical variance of η, on the scale over which a row's density departs from a normal.

        `variance` (groups, d, d) is the posterior's, and `edf` is (groups,).
        """

    def at_nodes(self, x: Floats, theta: Floats, steps: Floats) -> AtNodes:
        """Return the likelihood with the effects moved from x by `steps`, (d, nodes, groups)."""


class RowGroups:
    """The groups of one block, among independent rows."""

    def __init__(self, problem: Problem, index: int) -> None:
        self._problem, self._index = problem, index

    def spread(self, theta: Floats, variance: Floats, edf: Floats) -> Floats:
        problem = self._problem
        if problem.response.family.link == "identity" and not problem.structure.blocks[self._index].predictor:
            return edf * edf.size / problem.totals.frequency
        return np.einsum("gii->g", variance)

    def at_nodes(self, x: Floats, theta: Floats, steps: Floats) -> "RowsAtNodes":
        return RowsAtNodes(self._problem, x, theta, {self._index: steps})


class RowsAtNodes:
    """Independent rows at the nodes of every group. The values take one pass over them, and the gradients another."""

    def __init__(self, problem: Problem, x: Floats, theta: Floats, steps: Mapping[int, Floats]) -> None:
        """Take the steps (d, nodes, groups) of some blocks, by their number. They all have the same groups."""
        self._problem, self._x, self._theta, self._steps = problem, x, theta, steps
        self._raw, self._kept = problem.design.columns.to_raw(x), dict[int, list[tuple[slice, Jet]]]()
        self._varying = problem.response.free
        _, self._nodes, self._groups = next(iter(steps.values())).shape
        [self.values] = problem.sum(self._group_sums)

    def gradient_changes(self, posterior: GroupPosterior) -> tuple[Floats, Floats]:
        problem, design = self._problem, self._problem.design

        def sums(chunk: Chunk) -> list[Floats]:
            groups, variables = self._group_of(chunk), [*range(design.predictors), *(~j for j in self._varying)]
            found = np.zeros((len(variables), groups.size))
            for batch, density in self._kept.get(id(chunk)) or self._densities(chunk):
                for row, variable in zip(found, variables, strict=True):
                    _add_expectations(posterior.excess[batch], groups, density[variable], row)
            in_theta = np.zeros(len(problem.response.parameters))
            in_theta[self._varying] = [total(chunk, row) for row in found[design.predictors :]]
            return [design.multiply_transposed(chunk.rows, counted(chunk, list(found[: design.predictors]))), in_theta]

        in_raw, in_theta = problem.sum(sums)
        return design.columns.at(self._x).from_raw(in_raw), in_theta

    def along(self, posterior: GroupPosterior, index: int, moves: Floats) -> float:
        """Return the expected product of the gradient in one block's coefficients with `moves`, (d, nodes, groups)."""
        predictor = self._problem.structure.blocks[index].predictor

        def sums(chunk: Chunk) -> list[float]:
            groups, found = self._group_of(chunk), np.zeros(len(chunk.rows))
            for batch, density in self._kept.get(id(chunk)) or self._densities(chunk):
                products = _shifted(np.zeros(groups.size), chunk, index, moves, batch, groups) * density[predictor]
                _add_expectations(posterior.excess[batch], groups, products, found)
            return [total(chunk, found)]

        return float(self._problem.sum(sums)[0])

    def _group_sums(self, chunk: Chunk) -> list[Floats]:
        groups, sums, scores = self._group_of(chunk), np.zeros((self._nodes, self._groups)), []
        counts = np.full(groups.size, chunk.observations.frequency, dtype=np.float64)
        for batch, density in self._densities(chunk):
            add_group_sums(density.value, counts, groups, sums[batch])
            scores.append((batch, Jet(0.0, density.partials, 1)))
        if not self._problem.is_streamed:  # streamed rows are encoded afresh in each pass
            self._kept[id(chunk)] = scores
        return [sums]

    def _densities(self, chunk: Chunk) -> Iterator[tuple[slice, Jet]]:
        """Yield the rows' log density at a batch of nodes at a time."""
        problem, groups = self._problem, self._group_of(chunk)
        at_mode, size = problem.predictors(chunk, self._raw), max(_BATCH_NUMBERS // len(groups), 1)
        for batch in (slice(start, min(start + size, self._nodes)) for start in range(0, self._nodes, size)):
            eta: Any = list(at_mode)
            for index, steps in self._steps.items():
                shifted = problem.structure.blocks[index].predictor
                eta[shifted] = _shifted(eta[shifted], chunk, index, steps, batch, groups)
            yield batch, problem.response.log_density(chunk.observations, eta, self._theta, 1, self._varying)

    def _group_of(self, chunk: Chunk) -> Ints:
        """Return each row's group, (n,)."""
        first, effects = chunk.rows.strip_of(index := next(iter(self._steps)))
        return (first - self._problem.design.columns.raw_starts[index]) // effects.shape[1]


def _shifted(eta: Floats, chunk: Chunk, index: int, steps: Floats, batch: slice, groups: Ints) -> Floats:
    """Return a predictor at a batch of nodes, (k, n), after `steps` (d, nodes, groups) in one block's coefficients."""
    shifted = np.empty((batch.stop - batch.start, groups.size))
    shifted[:] = eta
    add_shifts(steps, batch.start, groups, chunk.rows.strip_of(index)[1], shifted)
    return shifted


def _add_expectations(weights: Floats, groups: Ints, values: Value, out: Floats) -> None:
    shape = len(weights), groups.size
    add_expectations(weights, groups, values if np.shape(values) == shape else np.full(shape, values), out)
