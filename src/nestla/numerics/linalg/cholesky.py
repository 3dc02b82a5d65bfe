"""A sparse Cholesky factorisation, analysed once and refilled many times."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg import supernodal
from nestla.numerics.linalg.elimination import Adjacency, inverse_permutation
from nestla.numerics.linalg.ordering import elimination_before
from nestla.numerics.linalg.subtrees import FLOPS_PER_ENTRY, WORTH_SHARING, Schedule
from nestla.numerics.linalg.symbolic import Supernodes
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, threads_for_block

_SOLVE_BATCH_NUMBERS = 2**22  # larger batches of right-hand sides take more memory and fewer sweeps
# Threads wait for each other at every call of BLAS. Over this many panels, none of them this tall, that costs more
# than they save, and many times more on a busy machine.
_MANY_PANELS = 200
_TALL_PANEL = 2_500


class NotPositiveDefinite(ArithmeticError):
    """A matrix has no Cholesky factor. Callers recover, or raise an error in the user's terms."""


class SparseAnalysis:
    """The symbolic analysis of a pattern, which lists each entry of one triangle once.

    Any `appended` columns C extend the matrix to [[A, C], [Cᵀ, 0]], so that L⁻¹C stays sparse. The pattern of a mesh
    comes with the `points` of its vertices.
    """

    def __init__(
        self,
        size: int,
        rows: Ints,
        cols: Ints,
        purpose: str = "The factor",
        appended: sparse.csr_array | None = None,
        points: Floats | None = None,
    ) -> None:
        self.appended, self.held = appended, 0 if appended is None else appended.shape[1]
        links = np.stack([rows, cols])
        if appended is not None:
            extra = appended.tocoo()
            outer = np.stack([extra.row, size + extra.col]).astype(np.int64)
            links = np.hstack([links, outer, size + np.array(np.tril_indices(self.held))])
        graph = Adjacency.from_links(size + self.held, *links)
        elimination = elimination_before(graph, self.held, points).postordered()
        # Two factors and an inverse are alive at once, each with the padding of its panels.
        require_memory(6 * elimination.entries, purpose)
        self.size = size
        self.order, self.place = elimination.order[:size], inverse_permutation(elimination.order)
        self.layout = Supernodes.from_elimination(graph, elimination, self.held)
        self.entries, self.appended_entries = self.locate(rows, cols), None if appended is None else self.locate(*outer)
        self.diagonal = self.layout.locate(self.place[:size], self.place[:size])
        self.flops, self.schedule = elimination.flops, Schedule.balanced(self.layout)
        self._serial = Schedule.serial(self.layout)
        heights = np.diff(self.layout.below_at)
        self.tallest = int(heights.max(initial=0))
        self.largest_panel = int((heights * np.diff(self.layout.first)).max(initial=0))
        self._widest = max(self.tallest, int(np.diff(self.layout.first).max(initial=0)))
        self._is_fragmented = (np.diff(self.layout.first) > 1).sum() > _MANY_PANELS and self.tallest < _TALL_PANEL

    def threads(self) -> AbstractContextManager[None]:
        """Return a context that sets the threads of BLAS for a sweep over the supernodes."""
        return blas_threads(1) if self._is_fragmented else threads_for_block(self._widest)

    def schedule_for(self, count: int) -> Schedule:
        """Return the schedule of a solve for so many right-hand sides, which is far less work than a factor."""
        flops = self.layout.panel_at[-1] * (FLOPS_PER_ENTRY / 4 + 4 * count)
        return self.schedule if flops > WORTH_SHARING else self._serial

    def factorise(self, values: Floats) -> "SparseCholesky":
        return SparseCholesky(self, values)

    def locate(self, rows: Ints, cols: Ints) -> Ints:
        return self.layout.locate(self.place[rows], self.place[cols])


class SparseCholesky:
    """The factorisation A = PᵀLLᵀP of a matrix that is given by its values on the analysed pattern."""

    def __init__(self, analysis: SparseAnalysis, values: Floats) -> None:
        self.analysis = analysis
        self._factor = np.zeros(analysis.layout.panel_at[-1])
        self._factor[analysis.entries] = values
        if analysis.appended is not None:
            self._factor[analysis.appended_entries] = analysis.appended.data
        layout, schedule = analysis.layout, analysis.schedule

        def sweep(nodes: Ints, spill: Floats) -> bool:
            return supernodal.factorise(
                layout, nodes, schedule.ends, self._factor, spill, np.empty(analysis.tallest**2)
            )

        with analysis.threads():
            if not all(schedule.up(sweep, self._factor, layout.panel_at)):
                raise NotPositiveDefinite

    @property
    def pivots(self) -> Floats:
        """Return the diagonal of L, in the order of A."""
        return self._factor[self.analysis.diagonal]

    @property
    def log_det(self) -> float:
        return 2 * float(np.log(self.pivots).sum())

    def divide(self, right: Floats) -> Floats:
        """Return D⁻¹ times a matrix, where A = LDLᵀ. For a Cholesky factor D is the identity."""
        return right

    divide_by_root = divide

    def forward(self, right: Floats) -> Floats:
        """Return L⁻¹P times a vector, (size,), or a matrix, (size, k)."""
        return self._sweep(self._solve_lower, right.take(self.analysis.order, axis=0))

    def backward(self, right: Floats) -> Floats:
        """Return PᵀL⁻ᵀ times a vector, (size,), or a matrix, (size, k)."""
        return self._sweep(self._solve_upper, right.copy()).take(self.analysis.place[: len(right)], axis=0)

    def solve(self, right: Floats) -> Floats:
        return self.backward(self.forward(right))

    @property
    def appended_gram(self) -> Floats:
        """Return CᵀA⁻¹C, for the appended columns C."""
        lower = np.tril(self._held_block(self._factor))
        return -lower - np.tril(lower, -1).T

    def _held_block(self, values: Floats) -> Floats:
        held = self.analysis.held
        return values[values.size - held**2 :].reshape(held, held)

    def inverse_on_pattern(self, middle: Floats | None = None) -> Floats:
        """Return the entries of A⁻¹ on the pattern of A, plus those of A⁻¹CNCᵀA⁻¹ if a `middle` N is given."""
        return (
            self._inverted(middle)[self.analysis.entries]
            if middle is not None
            else self._inverse[self.analysis.entries]
        )

    def inverse_at(self, rows: Ints, cols: Ints, middle: Floats | None = None) -> Floats:
        """Return any entries of that same matrix. Those outside the factor's pattern cost a solve per column."""
        at, appended = self.analysis.locate(rows, cols), self.analysis.appended
        entries, outside = (self._inverse if middle is None else self._inverted(middle))[at], np.flatnonzero(at < 0)
        if not outside.size:
            return entries
        rows, cols = rows[outside], cols[outside]
        demand = np.bincount(np.concatenate([rows, cols]))
        swap = demand[rows] > demand[cols]  # solve for the end that serves more entries
        rows, cols = np.where(swap, cols, rows), np.where(swap, rows, cols)
        needed, column = np.unique(cols, return_inverse=True)
        batch = max(1, _SOLVE_BATCH_NUMBERS // self.analysis.size)
        for start in range(0, needed.size, batch):
            some = needed[start : start + batch]
            units = np.zeros((self.analysis.size, some.size))
            units[some, np.arange(some.size)] = 1
            served = (column >= start) & (column < start + batch)
            solved = self.solve(units)
            if middle is not None and appended is not None:
                solved += self.solve(appended @ (middle @ (appended.T @ solved)))
            entries[outside[served]] = solved[rows[served], column[served] - start]
        return entries

    @cached_property
    def _inverse(self) -> Floats:
        return self._inverted(0.0)

    def _inverted(self, middle: Floats | float) -> Floats:
        """Run Takahashi's recursion with `middle` as the last block, which adds A⁻¹CNCᵀA⁻¹ to the inverse."""
        analysis, inverse = self.analysis, np.empty_like(self._factor)
        self._held_block(inverse)[:] = middle

        def sweep(nodes: Ints) -> None:
            gathered, work = np.empty(analysis.tallest**2), np.empty(analysis.largest_panel)
            supernodal.invert(analysis.layout, nodes, self._factor, inverse, gathered, work)

        with analysis.threads():
            analysis.schedule.down(sweep)
        return inverse

    def _sweep(self, triangular_solve: Callable[[Floats, int], None], x: Floats) -> Floats:
        size, held = len(x), self.analysis.held
        if x.size:
            x = np.concatenate([x, np.zeros((held, *x.shape[1:]))]) if held else x
            with self.analysis.threads():
                triangular_solve(x.reshape(-1), x.size // len(x))
        return x[:size]

    def _solve_lower(self, x: Floats, count: int) -> None:
        layout, schedule = self.analysis.layout, self.analysis.schedule_for(count)

        def sweep(nodes: Ints, spill: Floats) -> None:
            work = np.empty(self.analysis.tallest * count)
            supernodal.solve_lower(layout, nodes, schedule.ends, self._factor, x, spill, count, work)

        schedule.up(sweep, x, layout.first, count)

    def _solve_upper(self, x: Floats, count: int) -> None:
        def sweep(nodes: Ints) -> None:
            work = np.empty(self.analysis.tallest * count)
            supernodal.solve_upper(self.analysis.layout, nodes, self._factor, x, count, work)

        self.analysis.schedule_for(count).down(sweep)
