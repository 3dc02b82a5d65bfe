"""Shares the subtrees of an elimination tree between threads (Geist and Ng 1989)."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.symbolic import Supernodes
from nestla.numerics.runtime.kernel import kernel
from nestla.numerics.runtime.threads import parallel_map

# This is fixed, so that no result depends on the number of threads. More would leave more of the tree at the top.
_SHARES = 2
# Moving an entry of a factor takes as long as this many flops of BLAS.
FLOPS_PER_ENTRY = 200
# A sweep that takes fewer flops, or a millisecond, would not repay waking a thread.
WORTH_SHARING = 3e7
# The top holds each supernode whose subtree has more than some part of the work, and these parts are tried.
_PARTS = (0.6, 0.45, 0.3, 0.2, 0.1, 0.03)
_LEAST_SAVING = 0.1


class Schedule(NamedTuple):
    """The supernodes of each of the `shares` make whole subtrees. Their ancestors are the `top`. All are in order."""

    shares: list[Ints]
    top: Ints
    top_spans: list[
        list[int]
    ]  # the start and end of each run of its supernodes, with any last one that is not eliminated
    ends: Ints  # For each supernode in a share, the rows from this one on belong to the top.

    @classmethod
    def serial(cls, layout: Supernodes) -> "Schedule":
        return cls([], np.arange(layout.eliminated), [], layout.first[1:])

    @classmethod
    def balanced(cls, layout: Supernodes) -> "Schedule":
        """Return the quickest of a few schedules."""
        widths, heights, entries = np.diff(layout.first), np.diff(layout.below_at), np.diff(layout.panel_at)
        own = widths * (widths**2 / 3 + heights * (widths + heights)) + FLOPS_PER_ENTRY * entries
        best, least = cls.serial(layout), (1 - _LEAST_SAVING) * own.sum()
        if own.sum() < WORTH_SHARING:
            return best
        parents = np.where(heights, layout.owner[np.append(layout.below, 0)[layout.below_at[:-1]]], widths.size)
        _add_descendants(parents, totals := np.append(own, 0))
        for part in _PARTS:
            is_top = totals > part * totals[-1]
            is_top[layout.eliminated :] = True
            roots = np.flatnonzero(~is_top[:-1] & is_top[parents])
            work = totals[roots]
            share_of = (_SHARES * (work.cumsum() - work / 2) / work.sum()).astype(np.int64)
            top = np.flatnonzero(is_top[:-1])
            # Each share but the first also gathers its updates of the top in a copy.
            time = np.bincount(share_of, work).max(initial=0) + (own + FLOPS_PER_ENTRY / 4 * entries)[top].sum()
            if time < least:
                nodes, ends = np.flatnonzero(~is_top), layout.first[1:].copy()
                root_of = np.searchsorted(roots, nodes)  # A subtree is consecutive, and ends at its root.
                ends[nodes] = ends[roots[root_of]]
                shares = [nodes[share_of[root_of] == k] for k in range(_SHARES)]
                spans = np.flatnonzero(np.diff(is_top[:-1], prepend=False, append=False)).reshape(-1, 2).tolist()
                best, least = cls(shares, top[top < layout.eliminated], spans, ends), time
        return best

    def up(self, sweep: Callable[[Ints, Floats], Any], values: Floats, starts: Ints, width: int = 1) -> list[Any]:
        """Return `sweep(nodes, spill)` for each share at once, and then for the top.

        The sweep updates `values`, where each supernode's own begin at `width` times its entry of `starts`.
        """
        if not self.shares:
            return [sweep(self.top, values)]
        spans = [slice(starts[first] * width, starts[stop] * width) for first, stop in self.top_spans]
        spills = [values, *(np.empty_like(values) for _ in self.shares[1:])]
        for spill, span in product(spills[1:], spans):
            spill[span] = 0
        results = parallel_map(lambda k: sweep(self.shares[k], spills[k]), range(len(spills)))
        for spill, span in product(spills[1:], spans):
            values[span] += spill[span]
        return [*results, sweep(self.top, values)]

    def down(self, sweep: Callable[[Ints], None]) -> None:
        """Call `sweep(nodes)` for the top, and then for each share at once."""
        sweep(self.top)
        parallel_map(sweep, self.shares)


@kernel
def _add_descendants(parents: Ints, totals: Floats) -> None:
    for node in range(parents.size):
        totals[parents[node]] += totals[node]
