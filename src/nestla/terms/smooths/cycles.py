"""This module chooses the period of a cyclic smooth whose formula gives none."""

import math

import numpy as np

from nestla.data.source import Ranked

_USUAL_PERIODS = np.array([1, 2 * math.pi, 12, 24, 60, 100, 360, 365, 1440])
_MOST_VALUES = 10_000  # With more distinct values one gap is too small to matter, and reading them all is slow.
_UNEVENNESS = 1.3  # The widest gap of a grid over its narrowest. More allows coarser rounding, and chance grids.


def period_of(distinct: Ranked) -> float | None:
    """Return the period of sorted values that stop a step short of a whole cycle, or None if their ends meet.

    The hours 0 to 23 and the months 1 to 12 stop short. The hours 0 to 24 and the angles -180 to 180 do not.
    """
    if len(distinct) > _MOST_VALUES:
        return None
    values = distinct[np.arange(len(distinct))]
    gaps, span = np.diff(values), values[-1] - values[0]
    if values[0] in (0, -values[-1]) and np.isclose(span, _USUAL_PERIODS).any():
        return None
    if (gaps == np.rint(gaps)).all():
        return float(span + gaps.min())
    is_reached = np.abs(span + gaps.mean() - _USUAL_PERIODS) < gaps.mean() / 4
    return float(_USUAL_PERIODS[is_reached][0]) if is_reached.any() and gaps.max() < _UNEVENNESS * gaps.min() else None
