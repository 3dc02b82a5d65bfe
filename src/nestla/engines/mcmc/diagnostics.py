"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021)."""

import math

import numpy as np
from scipy.special import ndtri

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.kernel import kernel
from nestla.numerics.runtime.threads import parallel_map

_BATCH_NUMBERS = 2**18  # larger batches have less overhead, and fit the cache less well


def rhat_and_ess(draws: Floats) -> tuple[Floats, Floats]:
    """Return R-hat and the effective sample size, each (k,), from draws of shape (chains, iterations, k).

    Both are NaN for a constant.
    """
    chains, length, count = draws.shape
    half, results = length // 2, np.full((count, 2), np.nan)
    if half < 2:
        return results[:, 0], results[:, 1]
    total = 2 * chains * half
    # Tied draws share the mean of their ranks, so the table of normal scores has half ranks.
    scores = ndtri((np.arange(2, 2 * total + 1) / 2 - 3 / 8) / (total + 1 / 4))

    def diagnose(columns: slice) -> None:
        some = draws[:, :, columns].transpose(2, 0, 1)
        halves = np.concatenate([some[:, :, :half], some[:, :, -half:]], axis=1).reshape(len(some), total)
        halves = np.ascontiguousarray(halves)
        work, places = np.empty((3, total)), np.empty(total, dtype=np.int64)
        _diagnose(halves, np.argsort(halves, axis=1), scores, half, work, places, results[columns])

    width = max(1, _BATCH_NUMBERS // total)
    parallel_map(diagnose, [slice(start, start + width) for start in range(0, count, width)])
    return results[:, 0], results[:, 1]


@kernel
def _diagnose(
    draws: Floats, orders: Ints, scores: Floats, length: int, work: Floats, places: Ints, out: Floats
) -> None:
    ranked, normal, distances = work[0], work[1], work[2]
    for index in range(len(draws)):
        values, order = draws[index], orders[index]
        for rank in range(order.size):
            ranked[rank] = values[order[rank]]
        if not ranked[0] < ranked[-1]:
            continue
        _normal_scores(ranked, order, scores, normal)
        within, overall = _variances(normal, length)
        out[index, 1] = _effective_size(normal, length, within, overall)
        _fold(ranked, order, distances, places)
        _normal_scores(distances, places, scores, normal)
        folded_within, folded_overall = _variances(normal, length)
        out[index, 0] = math.sqrt(max(overall / within, folded_overall / folded_within))


@kernel
def _normal_scores(ranked: Floats, order: Ints, scores: Floats, out: Floats) -> None:
    start = 0
    while start < ranked.size:
        stop = start + 1
        while stop < ranked.size and ranked[stop] == ranked[start]:
            stop += 1
        for rank in range(start, stop):
            out[order[rank]] = scores[start + stop - 1]
        start = stop


@kernel
def _fold(ranked: Floats, order: Ints, distances: Floats, places: Ints) -> None:
    """Sort the distances from the median, by merging the draws on its two sides."""
    low, high = ranked.size // 2 - 1, ranked.size // 2
    median = (ranked[low] + ranked[high]) / 2
    for rank in range(ranked.size):
        takes_low = high == ranked.size or (low >= 0 and median - ranked[low] < ranked[high] - median)
        taken = low if takes_low else high
        distances[rank], places[rank] = abs(ranked[taken] - median), order[taken]
        low, high = low - takes_low, high + (not takes_low)


@kernel
def _variances(values: Floats, length: int) -> tuple[float, float]:
    """Return the within-chain variance and the pooled one. Each chain is centred in place."""
    chains, squares, means, squared_means = values.size // length, 0.0, 0.0, 0.0
    for start in range(0, values.size, length):
        chain, mean = values[start : start + length], 0.0
        for i in range(length):
            mean += chain[i]
        mean /= length
        for i in range(length):
            chain[i] -= mean
            squares += chain[i] ** 2
        means, squared_means = means + mean, squared_means + mean**2
    between = (squared_means - means**2 / chains) / (chains - 1)
    return squares / (values.size - chains), squares / values.size + between


@kernel
def _autocorrelation(centred: Floats, length: int, lag: int, within: float, overall: float) -> float:
    total = 0.0
    for start in range(0, centred.size, length):
        early, late = centred[start : start + length - lag], centred[start + lag :]
        for i in range(early.size):
            total += early[i] * late[i]
    return 1 - (within - total / centred.size) / overall


@kernel
def _effective_size(centred: Floats, length: int, within: float, overall: float) -> float:
    """Return the effective sample size by the initial monotone sequence estimator (Geyer 1992)."""
    even, odd = 1.0, _autocorrelation(centred, length, 1, within, overall)
    total, smallest, lag = 0.0, math.inf, 2
    while lag < length - 2 and even + odd > 0:
        smallest = min(smallest, even + odd)
        total += smallest
        even = _autocorrelation(centred, length, lag, within, overall)
        odd = _autocorrelation(centred, length, lag + 1, within, overall)
        lag += 2
    last = even if even > 0 or even + odd >= 0 else 0.0
    return centred.size / max(2 * total - 1 + last, 1 / math.log10(centred.size))
