"""The loops of a quadrature within groups. An array has a row for each node, and a column for each group or row."""

import math

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.elementary import exp_and_expm1, log_of_sum
from nestla.numerics.runtime.kernel import inlined, kernel

# Groups are weighed this many at a time. More have less overhead, until their nodes no longer fit the cache.
_BATCH = 512


@kernel
def add_shifts(steps: Floats, first: int, groups: Ints, effects: Floats, out: Floats) -> None:
    """Add to `out` (k, n) the `effects` (n, d) times their groups' `steps` (d, nodes, groups), from node `first` on."""
    for node in range(len(out)):
        for axis in range(len(steps)):
            shifted, own = out[node], steps[axis, first + node]
            for row in range(groups.size):
                shifted[row] += effects[row, axis] * own[np.uint64(groups[row])]


@kernel
def add_group_sums(values: Floats, counts: Floats, groups: Ints, out: Floats) -> None:
    """Add the rows' values (k, n), times their counts, to their groups' totals."""
    for node in range(len(values)):
        totals, own = out[node], values[node]
        for row in range(groups.size):
            totals[np.uint64(groups[row])] += own[row] * counts[row]


@kernel
def add_expectations(weights: Floats, groups: Ints, values: Floats, out: Floats) -> None:
    """Add the values (k, n) under their groups' weights to `out` (n,). A node with no weight may have NaN."""
    for node in range(len(values)):
        shares, own = weights[node], values[node]
        for row in range(groups.size):
            share = shares[np.uint64(groups[row])]
            out[row] += share * own[row] if share else 0.0


@kernel
def weigh(values: Floats, features: Floats, coefficients: Floats, top: Floats, total: Floats) -> None:
    """Turn log densities (nodes, groups) into each group's posterior weights, in place.

    `features` (nodes, f) times `coefficients` (f, groups) are added first. NaN gets no weight. The log of each
    group's total is left in `total`, and `top` is scratch.
    """
    for start in range(0, total.size, _BATCH):
        _weigh_batch(values, features, coefficients, start, top[start : start + _BATCH], total[start : start + _BATCH])


@inlined
def _weigh_batch(
    values: Floats, features: Floats, coefficients: Floats, start: int, top: Floats, total: Floats
) -> None:
    for group in range(top.size):
        top[group], total[group] = -math.inf, 0.0
    for node in range(len(values)):
        own = values[node][start:]
        for feature in range(len(coefficients)):
            size, factors = features[node, feature], coefficients[feature][start:]
            for group in range(top.size):
                own[group] += size * factors[group]
        for group in range(top.size):
            top[group] = own[group] if own[group] > top[group] else top[group]
    for node in range(len(values)):
        own = values[node][start:]
        for group in range(top.size):
            own[group] = exp_and_expm1(own[group] - top[group])[0] if own[group] > -math.inf else 0.0
            total[group] += own[group]
    for group in range(top.size):
        top[group], total[group] = 1 / total[group], top[group] + log_of_sum(total[group], 0.0)
    for node in range(len(values)):
        own = values[node][start:]
        for group in range(top.size):
            own[group] *= top[group]
