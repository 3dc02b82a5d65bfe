"""The share of comparable pairs of rows in which the one that failed first had the higher risk."""

import numpy as np

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.design.risk_sets import TIE_TOLERANCE, ranks
from nestla.numerics.runtime.kernel import kernel

# Time is swept backwards, and what happens at one time is done in this order.
_ADD_SURVIVOR, _REMOVE, _COMPARE, _ADD_FAILURE = range(4)


def harrell(
    risks: Floats, strata: Ints, entry: Floats, alive: Floats, exit: Floats, events: Mask, weights: Floats
) -> float:
    """Return the concordance of Harrell et al. (1982) within strata, or NaN if no pair is comparable.

    A row is known to have survived from `entry` to `alive`, and any event had happened by `exit`. All are (n,).
    """
    rows, failed = np.flatnonzero(alive > entry), np.flatnonzero(events)
    added = np.where(events & (alive >= exit), _ADD_FAILURE, _ADD_SURVIVOR)[rows]
    actions = np.concatenate([added, np.repeat([_REMOVE, _COMPARE], [rows.size, failed.size])])
    times = np.concatenate([alive[rows], np.where(entry > 0, entry, -1)[rows], exit[failed]])
    rows = np.concatenate([rows, rows, failed])
    order, places, sums = np.lexsort((actions, -ranks(times, TIE_TOLERANCE), strata[rows])), ranks(risks), np.zeros(2)
    rows = rows[order]
    _count_pairs(actions[order], places[rows], weights[rows], np.zeros(risks.size + 1), sums)
    return float(sums[0] / sums[1]) if sums[1] > 0 else np.nan


@kernel
def _count_pairs(actions: Ints, places: Ints, weights: Floats, tree: Floats, sums: Floats) -> None:
    """Add up the concordant pairs and all pairs. The `tree` of Fenwick (1994) holds the weight at each place."""
    at_risk = 0.0
    for at in range(actions.size):
        if actions[at] == _COMPARE:
            for node in (places[at], places[at] + 1):  # so that a tie counts as a half
                while node > 0:
                    sums[0] += 0.5 * weights[at] * tree[node]
                    node -= node & -node
            sums[1] += weights[at] * at_risk
        else:
            node, change = places[at] + 1, -weights[at] if actions[at] == _REMOVE else weights[at]
            at_risk += change
            while node < tree.size:
                tree[node] += change
                node += node & -node
