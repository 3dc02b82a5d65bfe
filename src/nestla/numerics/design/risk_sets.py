"""Sums over the rows that are at risk at each event, in time that is linear in the rows."""

from typing import Any, NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.kernel import kernel
from nestla.numerics.runtime.memory import require_memory

# Times that differ by a smaller share are tied. A smaller one would let the rounding of a subtraction break a tie.
TIE_TOLERANCE = 1e-10


class RiskSets(NamedTuple):
    """The risk sets of n rows, as a matrix A with a row for each of e steps, in order of stratum and time.

    A tie of d events takes d steps. In step l of them, counted from 0, each of its rows is at risk with the weight
    1 - l/d (Efron 1977). Any other row that is at risk has the weight 1.

    A segment is a run of steps that no row connects to any other, such as a stratum.
    """

    slots: Ints  # (n,): the last step at which a row is at risk, or for an event the first of its tie; -1 if none
    befores: Ints  # (n,): the last step of its segment that came before the row entered, or -1
    heads: Ints  # (e,): the first step of each step's tie
    shares: Floats  # (e,): one over the size of the tie
    is_first: Mask  # (e,): of a segment
    events: Floats  # (e,): each step's share of the weight of its tie's events
    examples: Ints  # (e,): one of the rows whose event is in the tie

    @classmethod
    def of(
        cls, strata: Ints | None, entry: Floats | None, exit: Floats, events: Floats, copies: Floats | float = 1.0
    ) -> "RiskSets":
        """Return the risk sets of rows that are at risk after `entry` and up to `exit`. All arguments are (n,).

        `events` is the weight of each row's event, or 0. A row stands for a whole number of `copies`.
        """
        count, failed = exit.size, np.flatnonzero(events)
        keys = ranks(exit if entry is None else np.concatenate([exit, np.where(entry > 0, entry, -1)]), TIE_TOLERANCE)
        if strata is not None:
            keys = ranks(np.resize(strata, keys.size) * (keys.max() + 1) + keys)
        own, copies = keys[failed], np.broadcast_to(copies, count)[failed]
        require_memory(10 * copies.sum(), f"The risk sets of {copies.sum():,.0f} events")
        sizes = np.bincount(own, copies, keys.max() + 1).astype(np.int64)
        ends, step_keys = np.cumsum(sizes), np.repeat(np.arange(sizes.size), sizes)
        examples = np.zeros(sizes.size, dtype=np.int64)
        examples[own] = failed
        examples, heads = examples[step_keys], (ends - sizes)[step_keys]
        slots = ends[keys[:count]] - 1
        if entry is not None:
            firsts = ends[keys[count:]]
        else:
            firsts = np.zeros(count, dtype=np.int64) if strata is None else np.searchsorted(strata[examples], strata)
        slots[failed] = ends[own] - sizes[own]
        firsts[failed] = np.minimum(firsts[failed], slots[failed])  # an entry within rounding of the event
        is_idle, lasts = slots < firsts, ends[keys[:count]]
        changes = np.bincount(firsts[~is_idle] + 1, None, heads.size + 1)
        is_first = np.cumsum(changes - np.bincount(lasts[~is_idle], None, changes.size))[:-1] == 0
        befores = np.where(is_idle | np.append(is_first, True)[firsts], -1, firsts - 1)
        shares = 1 / sizes[step_keys]
        weights = np.bincount(own, events[failed], sizes.size)[step_keys] * shares
        return cls(np.where(is_idle, -1, slots), befores, heads, shares, is_first, weights, examples)

    @property
    def segments(self) -> Ints:
        """Return each row's segment (n,), counted from 1. A row that is never at risk at an event has 0."""
        return np.append(np.cumsum(self.is_first), 0)[self.slots]

    def sums(self, weights: Floats, values: Floats | None = None, scales: Floats | None = None) -> Floats:
        """Return diag(scales) A diag(weights) times `values` (n, c), with shape (e, c). No `values` give A weights."""
        columns = np.ones((weights.size, 1)) if values is None else np.ascontiguousarray(values)
        out, scales = (
            np.zeros((self.heads.size, columns.shape[1])),
            np.ones(self.heads.size) if scales is None else scales,
        )
        _sum_backwards(*self[:5], weights, columns, scales, np.empty(columns.shape[1]), out)
        return out[:, 0] if values is None else out

    def accumulated(self, weights: Floats, scales: Floats, values: Floats | None = None) -> Floats:
        """Return diag(weights) Aᵀ diag(scales) times `values` (e, c), with shape (n, c), or times ones, (n,)."""
        table = np.ones((scales.size, 1)) if values is None else np.array(values, order="C")
        out = np.zeros((weights.size, table.shape[1]))
        _sum_forwards(*self[:5], weights, table, scales, np.empty(table.shape[1]), out)
        return out[:, 0] if values is None else out

    def untied(self, events: Mask, rng: np.random.Generator) -> "RiskSets":
        """Return sets in which each row with an event (n,) leaves at a random step of its tie."""
        tied = np.flatnonzero(events)
        tied = tied[np.lexsort((rng.random(tied.size), self.slots[tied]))]
        slots, heads = self.slots.copy(), self.slots[tied]
        starts, stops = (np.searchsorted(heads, heads, side) for side in ("left", "right"))
        places = (np.arange(tied.size) - starts + rng.random(tied.size)) / (stops - starts)
        slots[tied] += (places / self.shares[heads]).astype(np.int64)
        return self._replace(slots=slots, heads=np.arange(self.heads.size), shares=np.ones(self.heads.size))

    def kaplan_meier(self, weights: Floats) -> Floats:
        """Return the estimate of Kaplan and Meier (1958) after each step (e,), for one stratum with `weights` (n,)."""
        return np.cumprod((1 - self.events / self.sums(weights)).clip(0))


def ranks(values: Floats | Ints, tolerance: float = 0.0) -> Ints:
    """Return how many distinct values are below each of (n,). Those within a relative `tolerance` count as one."""
    order, found = np.argsort(values), np.zeros(values.size, dtype=np.int64)
    ordered = values[order]
    found[order[1:]] = np.cumsum(np.diff(ordered) > tolerance * np.abs(ordered[1:]))
    return found


@kernel
def _sum_backwards(
    slots: Ints,
    befores: Ints,
    heads: Ints,
    shares: Floats,
    is_first: Mask,
    weights: Floats,
    values: Any,
    scales: Floats,
    running: Floats,
    out: Any,
) -> None:
    """Put each row in its slot of `out`, which is zero, and then add up the slots from the last to the first."""
    width = running.size
    for i in range(slots.size):
        slot, before, weight = slots[i], befores[i], weights[i]
        if slot >= 0:
            for j in range(width):
                out[slot, j] += weight * values[i, j]
        if before >= 0:
            for j in range(width):
                out[before, j] -= weight * values[i, j]
    is_new = True
    for k in range(heads.size - 1, -1, -1):
        head, share, scale = heads[k], shares[k], scales[k]
        for j in range(width):
            total = (0.0 if is_new else running[j]) + share * out[head, j] + (out[k, j] if k != head else 0.0)
            running[j], out[k, j] = total, scale * total
        is_new = is_first[k]


@kernel
def _sum_forwards(
    slots: Ints,
    befores: Ints,
    heads: Ints,
    shares: Floats,
    is_first: Mask,
    weights: Floats,
    table: Any,
    scales: Floats,
    running: Floats,
    out: Any,
) -> None:
    """Overwrite `table` with its running totals, averaged over a tie in its first step, and give each row its own."""
    width = running.size
    for k in range(heads.size):
        head, share, scale, is_new = heads[k], shares[k], scales[k], is_first[k]
        for j in range(width):
            total = (0.0 if is_new else running[j]) + scale * table[k, j]
            running[j], table[k, j] = total, total if k != head else 0.0
            table[head, j] += share * total
    for i in range(slots.size):
        slot, before, weight = slots[i], befores[i], weights[i]
        if slot >= 0:
            for j in range(width):
                out[i, j] = weight * (table[slot, j] - (table[before, j] if before >= 0 else 0.0))
