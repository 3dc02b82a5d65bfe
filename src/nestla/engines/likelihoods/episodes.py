"""The design of a partial likelihood, as matrices that hold all the rows at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.families.curves import FollowUp
from nestla.model.layout import Placed
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.design import Rows
from nestla.numerics.design.risk_sets import TIE_TOLERANCE, RiskSets
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import parallel_map
from nestla.terms.follow_up import TimeVarying

# An effect that changes with time is held still in this many periods. More follow it more closely, and a pass costs
# about half as many times that over the plain rows.
_PERIODS = 32


class Risks(NamedTuple):
    """The relative risks at some coefficients, for n episodes and e steps.

    They define the matrix P (e, n), each of whose rows holds the episodes' chances of being the one that fails.
    """

    sets: RiskSets
    risks: Floats  # (n,), times the episodes' weights, in a unit of each segment's own
    inverses: Floats  # (e,): one over the total risk, in that unit
    log_totals: Floats  # (e,): the log of the total risk
    log_likelihood: float

    def means(self, values: Floats) -> Floats:
        """Return P times `values` (n, c), which are their means over each risk set."""
        return self.sets.sums(self.risks, values, self.inverses)

    def shared_out(self, scales: Floats, values: Floats | None = None) -> Floats:
        """Return Pᵀ diag(scales) times `values` (e, c), or times ones."""
        return self.sets.accumulated(self.risks, scales * self.inverses, values)

    @property
    def expected(self) -> Floats:
        """Return each episode's expected number of events (n,), times its weight."""
        return self.shared_out(self.sets.events)


class Episodes:
    """An episode is a row, or if some effects change with time, the part of a row within one period.

    The raw design is [Z B], where the `border` B is dense. Its columns are centred, which changes no partial likelihood
    and keeps its digits.
    """

    def __init__(self, structure: Structure, follow_up: FollowUp, chunks: Sequence[Rows], offset: Floats) -> None:
        """Join the `chunks` of a table's design. `offset` is (rows,)."""
        columns, observed = structure.columns, follow_up.observations
        edge, self.row_count = columns.sparse_size, offset.size
        self.rows: Ints = np.arange(offset.size)  # that of each episode
        self.sets, self.events = follow_up.sets, observed.event * observed.frequency * np.ones(offset.size)
        require_memory(3 * offset.size * (columns.raw_size - edge), f"{structure.factor_purpose}, in a Cox model,")
        self.border = np.concatenate(parallel_map(lambda rows: rows.dense(edge, columns.raw_size), chunks))
        self.sparse = sparse.vstack([rows.matrix(0, edge, with_border=False) for rows in chunks], "csr")
        self.times = observed.y[self.sets.examples]  # of each step
        self.clocks = np.zeros(self.times.size)  # the log time at which each step takes the effects that change
        if varying := [(j, p) for j, p in enumerate(structure.blocks) if isinstance(p.block, TimeVarying)]:
            self._split(structure, follow_up, varying)
        self._sort()
        self.weights, self.offset = np.broadcast_to(observed.frequency, offset.size)[self.rows], offset[self.rows]
        self.center = np.ones(len(self.border)) @ self.border / len(self.border)
        self.border -= self.center
        self._segments = self.sets.segments if self.sets.is_first[1:].any() else None

    def _sort(self) -> None:
        """Put the episodes in the order of their steps, so that a sum over the risk sets reads memory in order."""
        order, sets = np.argsort(self.sets.slots), self.sets
        places = np.empty_like(order)
        places[order] = np.arange(order.size)
        self.sets = sets._replace(slots=sets.slots[order], befores=sets.befores[order], examples=places[sets.examples])
        self.rows, self.events, self.border = self.rows[order], self.events[order], np.take(self.border, order, axis=0)
        self.sparse = self.sparse[order] if self.sparse.nnz else self.sparse

    def _split(self, structure: Structure, follow_up: FollowUp, varying: list[tuple[int, Placed]]) -> None:
        """Split the rows into periods with equally many events, and give each the effects at its median event."""
        observed, times, count = follow_up.observations, np.sort(self.times), self.row_count
        ends = np.unique(np.quantile(times, np.arange(1, _PERIODS + 1) / _PERIODS, method="inverted_cdf"))
        stops = np.searchsorted(times, edges := ends * (1 + TIE_TOLERANCE), "right")
        clocks = structure.response.family.clock(times[(np.append(0, stops[:-1]) + stops - 1) // 2])  # type: ignore[attr-defined]
        entry, last = np.broadcast_to(observed.entry, count), np.searchsorted(edges, observed.y).clip(max=ends.size - 1)
        first = np.minimum(np.searchsorted(ends, entry), last)
        lengths = last - first + 1
        require_memory(3 * lengths.sum() * self.border.shape[1], f"Splitting {count:,} rows into periods for tv()")
        rows = self.rows = np.repeat(np.arange(count), lengths)
        periods = np.arange(rows.size) - (np.cumsum(lengths) - lengths - first)[rows]
        is_last, strata = periods == last[rows], 0 if follow_up.strata is None else follow_up.strata[rows]
        self.events, exit = self.events[rows] * is_last, np.where(is_last, observed.y[rows], ends[periods])
        copies = np.broadcast_to(follow_up.copies, count)[rows]
        self.sets = RiskSets.of(
            strata * ends.size + periods, entry[rows] if entry.any() else None, exit, self.events, copies
        )
        self.times, self.clocks = exit[self.sets.examples], clocks[periods[self.sets.examples]]
        self.border, self.sparse = self.border[rows], self.sparse[rows]
        for index, (block, *_) in varying:
            assert isinstance(block, TimeVarying)
            (starts, multiples), functions = block.loadings(follow_up.table), block.functions(clocks)
            start = structure.columns.raw_starts[index] - structure.columns.sparse_size
            places = start + starts[rows, None] + np.arange(functions.shape[1])
            np.put_along_axis(self.border, places, functions[periods] * multiples[rows, None], axis=1)

    def predictor(self, raw: Floats) -> Floats:
        """Return η (n,), less a constant, at the raw coefficients."""
        edge = self.sparse.shape[1]
        eta = self.border @ raw[edge:] + self.offset
        return eta + self.sparse @ raw[:edge] if edge else eta

    def multiply_transposed(self, scores: Floats) -> Floats:
        """Return the raw design's transpose times a vector (n,)."""
        on_border = scores @ self.border
        return np.concatenate([scores @ self.sparse, on_border]) if self.sparse.shape[1] else on_border

    def by_row(self, values: Floats) -> Floats:
        """Add up the episodes' values, (n,) or (n, c), within each row."""
        count = self.rows.size
        return sparse.csc_array((np.ones(count), self.rows, np.arange(count + 1)), (self.row_count, count)) @ values

    def at(self, eta: Floats) -> Risks:
        """Return the risks at a predictor (n,). Their log-likelihood is NaN if a risk set's total has underflowed."""
        if self._segments is None:
            highest = of_steps = eta.max(where=self.sets.slots >= 0, initial=-np.inf)
        else:
            np.maximum.at(greatest := np.full(self._segments.max() + 1, -np.inf), self._segments, eta)
            highest = greatest[self._segments]
            of_steps = highest[self.sets.examples]
        risks = self.weights * np.exp(np.minimum(eta - highest, 0))
        totals = self.sets.sums(risks)
        log_totals = np.log(totals) + of_steps
        value = float(self.events @ eta - self.sets.events @ log_totals)
        return Risks(self.sets, risks, 1 / totals, log_totals, value if totals.min(initial=1) > 1e-290 else np.nan)
