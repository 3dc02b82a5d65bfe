"""Choose how fine a field's default mesh is, both at first and once a fit has shown what the data resolve."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nestla.data.source import Source
from nestla.numerics.arrays import Floats
from nestla.terms.spatial.plane import Plane
from nestla.terms.training import Training

# These count the boxes of the default grid, and a pair is for one and two dimensions. More boxes follow a rough field
# better, and make each factorisation slower.
_FIRST_BOXES = (200, 1_600)
_MOST_BOXES = (5_000, 40_000)
# When each group has a copy of the field, the first grid is coarser, and no cap is lower than this.
_FIRST_FOR_A_COPY = (200, 400)
# The cap on the boxes of all copies together. It is lower if they are linked, since the factor then fills in.
_MOST_IN_INDEPENDENT_COPIES = 160_000
_MOST_IN_LINKED_COPIES = 16_000
# A mesh is refined until it has this many boxes for each effective degree of freedom.
_BOXES_PER_DEGREE = (10, 60)
# Few rows resolve little, so the first grid is no finer than the larger of these two allows.
_FEWEST_BOXES = 400
_BOXES_PER_ROW = 4


class DefaultMesh(NamedTuple):
    """A request for the default mesh with the number of boxes that an earlier fit showed it to need."""

    boxes: float


@dataclass(frozen=True)
class Resolution:
    """The fineness of a default mesh, and what is needed to decide whether to refine it."""

    edge: float  # the longest edge over the data
    boxes: float
    filled: float | None  # the share of the boxes that rows occupy, or None if the mesh is at its cap
    dimension: int

    @classmethod
    def chosen(
        cls,
        plane: Plane,
        bounds: Floats,
        data: Training,
        asked: DefaultMesh | None,
        known_range: float | None,
        copies: int,
        are_linked: bool,
    ) -> "Resolution":
        """Return the resolution for the box between the corners `bounds` (2, dimension), and a field with `copies`."""
        dimension, volume = bounds.shape[1], volume_within(bounds)
        count = float(data.sum(lambda _, counts: counts.sum(keepdims=True))[0])
        first = (_FIRST_FOR_A_COPY if copies > 1 else _FIRST_BOXES)[dimension - 1]
        boxes = asked.boxes if asked else min(first, max(_FEWEST_BOXES, _BOXES_PER_ROW * count))
        if known_range is not None:
            boxes = max(boxes, volume * (10 / known_range) ** dimension)
        share = (_MOST_IN_LINKED_COPIES if are_linked else _MOST_IN_INDEPENDENT_COPIES) / copies
        most = min(max(share, first), _MOST_BOXES[dimension - 1])
        filled = _filled_share(plane, bounds, data.observed, count) if boxes < most else None
        boxes = min(boxes, most)
        return cls(math.sqrt(dimension) * (volume / boxes) ** (1 / dimension), boxes, filled, dimension)

    @property
    def is_capped(self) -> bool:
        return self.filled is None

    def finer(self, edf: float) -> DefaultMesh | None:
        """Return a finer mesh if this one has too few boxes for the field's effective degrees of freedom."""
        if self.filled is None:
            return None
        needed = _BOXES_PER_DEGREE[self.dimension - 1] * edf / self.filled
        return DefaultMesh(1.3 * needed) if needed > self.boxes else None


def volume_within(bounds: Floats) -> float:
    """Return the volume of the box `bounds` (2, dimension), with no side shorter than a tenth of the longest."""
    sides = bounds[1] - bounds[0]
    return float(np.maximum(sides, sides.max() / 10).prod())


def _filled_share(plane: Plane, bounds: Floats, rows: Source, count: float) -> float:
    """Return roughly what share of their bounding box the rows occupy."""
    bins, extent = min(math.ceil((count / 4) ** (1 / bounds.shape[1])), 16), bounds.T.tolist()
    return float((rows.gather(lambda part: np.histogramdd(plane.points(part), bins, extent)[0], np.add) > 0).mean())
