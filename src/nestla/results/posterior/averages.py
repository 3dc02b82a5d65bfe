"""This module averages the predictions of a table's rows within each posterior draw."""

from collections.abc import Collection, Hashable

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.numerics.arrays import Floats, Ints
from nestla.results.effects.averages import require_estimable
from nestla.results.effects.spread import RowSpread, population_variance
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws
from nestla.results.prediction.readings import Readings


def drawn_averages(
    fit: Fit,
    table: Table,
    shares: sparse.csr_array,
    joint: JointDraws,
    readings: Readings | None,
    integrated_out: Collection[str] = (),
) -> tuple[list[Hashable], Floats]:
    """Return the names of what is predicted, and draws (names, averages, draws) with `shares` (averages, n).

    The `joint` draws leave out the random terms that are `integrated_out`, which are averaged over their populations.
    """
    spread, by_row = RowSpread.none(fit, table), shares.tocsc()
    for placed in (placed for placed in fit.structure.blocks if placed.block.name in integrated_out):
        spread.variances[placed.predictor] += population_variance(fit, placed, table, fit.theta)
    totals, is_seen = dict[Hashable, Floats](), np.zeros(len(table), dtype=bool)

    def sums(places: Ints, eta: Floats) -> list[tuple[Hashable, Floats]]:
        is_seen[places] = True
        return [
            (name, weight * (by_row[:, places] @ values))
            for shifts, weight, _ in spread.nodes(places)
            for name, values in joint.predictands(places, eta + shifts[..., None], readings).items()
        ]

    def add(parts: list[tuple[Hashable, Floats]]) -> None:
        for name, part in parts:
            totals[name] = totals.get(name, 0) + part

    joint.each_batch(max(shares.shape[0], BATCH_NUMBERS // joint.draws), sums, add)
    require_estimable(table, is_seen)
    return list(totals), np.array(list(totals.values()))
