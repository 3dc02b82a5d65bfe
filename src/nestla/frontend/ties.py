"""This module finds the grid on which heavily tied event times were recorded, such as whole years or visits."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.curves import SAME_TIME, Survival
from nestla.model.description import Description
from nestla.model.response import observe
from nestla.numerics.arrays import Floats

# Times are heavily tied if an event shares its time with this many others on average, times √events. Reading them as
# exact would then bias a curve by about this many standard errors. A lower value also slows fits that gain little.
_TIES_PER_ROOT_EVENT = 0.3
_FEWEST_TIES = 1.5  # A lower floor would take the chance ties of a small sample for a grid.
_MOST_POINTS = 1000  # A finer grid moves no estimate enough to repay the slower likelihood.
_SCREENED_ROWS = 10_000  # A larger sample rules out a grid more often, which spares a pass, and takes longer to tally.
_CROWDED_SHARE = 0.25  # A time with this share of the average ties sets the grid. A lower one admits chance ties.
# Beside a time with this many events, an empty point of the grid is unlikely. With fewer, a gap may be chance.
_ENOUGH_FOR_A_GAP = 5


def with_grid(description: Description, observed: Source, notes: list[str]) -> Description:
    """Return the description with heavily tied event times read as interval-censored, and add a note that says so."""
    family = description.family
    if not (isinstance(family, Survival) and family.knows_event_times):
        return description
    if family.is_partial or family.is_interval_censored or family.background_hazard:
        return description

    def tally(part: Table) -> pd.Series:
        rows = observe(description, part)
        counts = np.where(rows.frequency == np.rint(rows.frequency), rows.frequency, 1)  # sampling weights make no ties
        return pd.Series(counts * rows.event, rows.y).loc[lambda events: events > 0].groupby(level=0).sum()

    if len(observed) > _SCREENED_ROWS and len(tally(observed.sample(len(observed) // _SCREENED_ROWS))) > _MOST_POINTS:
        return description
    # A part with too many times settles the matter, so the rest of its tally need not be kept.
    events = observed.gather(
        lambda part: tally(part).iloc[: _MOST_POINTS + 1], lambda first, second: first.add(second, fill_value=0)
    )
    if not 1 < len(events) <= _MOST_POINTS or not (grid := find_grid(events.index.to_numpy(), events.to_numpy())):
        return description
    start, end = grid[1]
    notes.append(
        f"The event times in '{description.response.text}' are heavily tied, so they are read as interval-censored: an "
        f"event fell after the previous point of their grid. For example, one at {end:g} fell after {start:g}."
    )
    return replace(description, family=replace(family, grid=grid))


def find_grid(times: Floats, counts: Floats) -> tuple[tuple[float, float], ...]:
    """Return the start and end of each interval of the grid, or nothing if the times are not heavily tied.

    `times` are the sorted distinct event times and `counts` the events at each, both of shape (t,). The crowded times
    set the grid, and it continues in their usual step through the sparse ones. A time off that grid stays exact.
    """
    firsts = np.flatnonzero(np.diff(times, prepend=-np.inf) > SAME_TIME * times)
    times, counts = times[firsts], np.add.reduceat(counts, firsts)
    ties = counts @ (counts - 1) / counts.sum()
    is_crowded = counts > max(_CROWDED_SHARE * ties, 1)
    is_heavy = ties >= max(_TIES_PER_ROOT_EVENT * np.sqrt(counts.sum()), _FEWEST_TIES)
    # An event at zero shows that the times were not rounded up.
    if not is_heavy or times[0] == 0 or counts[is_crowded].sum() <= counts.sum() / 2:
        return ()
    crowded = np.append(0, times[is_crowded])
    step = np.quantile(np.diff(crowded), 0.5, method="lower")
    steps = (times - crowded[np.searchsorted(crowded, times, side="right") - 1]) / step
    is_on_grid = np.abs(steps - np.rint(steps)) * step <= SAME_TIME * times * (1 + steps)
    ends, counts = times[is_on_grid], counts[is_on_grid]
    previous = np.append(0, ends[:-1])
    starts = np.where((counts >= _ENOUGH_FOR_A_GAP) | (ends - previous < 1.5 * step), previous, ends - step)
    return tuple(zip(starts.tolist(), ends.tolist(), strict=True)) if ends.size > 1 else ()
