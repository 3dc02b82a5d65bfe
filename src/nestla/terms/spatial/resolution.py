"""How fine the default mesh of a field is: at first, and once a fit has shown what the data resolve."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nestla.data.source import Source
from nestla.numerics.arrays import Floats
from nestla.terms.spatial.plane import Plane
from nestla.terms.training import Training

# For one and two dimensions, the boxes of the default grid: at first, at most, at most for one of several copies,
# and for each degree of freedom that the field spends.
_FIRST_BOXES, _MOST_BOXES, _MOST_FOR_A_COPY = (200, 1_600), (5_000, 40_000), (200, 400)
_BOXES_PER_DEGREE = (10, 60)
_FEWEST_BOXES, _BOXES_PER_ROW = 400, 4  # a first grid is no finer than the larger of these


class DefaultMesh(NamedTuple):
    """The default mesh, once a fit has shown how many boxes it needs."""

    boxes: float


@dataclass(frozen=True)
class Resolution:
    edge: float  # the longest over the data
    boxes: float
    filled: float | None  # the share of the boxes that rows occupy, or None if there may be no more of them
    dimension: int

    @classmethod
    def chosen(
        cls,
        plane: Plane,
        bounds: Floats,
        data: Training,
        asked: DefaultMesh | None,
        known_range: float | None,
        is_copied: bool,
    ) -> "Resolution":
        dimension, volume = bounds.shape[1], volume_within(bounds)
        count = float(data.sum(lambda _, counts: counts.sum(keepdims=True))[0])
        boxes = asked.boxes if asked else min(_FIRST_BOXES[dimension - 1], max(_FEWEST_BOXES, _BOXES_PER_ROW * count))
        if known_range is not None:
            boxes = max(boxes, volume * (10 / known_range) ** dimension)
        most = (_MOST_FOR_A_COPY if is_copied else _MOST_BOXES)[dimension - 1]
        filled = _filled_share(plane, bounds, data.observed, count) if boxes < most else None
        boxes = min(boxes, most)
        return cls(math.sqrt(dimension) * (volume / boxes) ** (1 / dimension), boxes, filled, dimension)

    @property
    def is_capped(self) -> bool:
        return self.filled is None

    def finer(self, edf: float) -> DefaultMesh | None:
        """A mesh is fine enough if it has many boxes for each feature that the data resolve."""
        if self.filled is None:
            return None
        needed = _BOXES_PER_DEGREE[self.dimension - 1] * edf / self.filled
        return DefaultMesh(1.3 * needed) if needed > self.boxes else None


def volume_within(bounds: Floats) -> float:
    """Of the box between two corners. No side counts as less than a tenth of the longest."""
    sides = bounds[1] - bounds[0]
    return float(np.maximum(sides, sides.max() / 10).prod())


def _filled_share(plane: Plane, bounds: Floats, rows: Source, count: float) -> float:
    """Roughly how much of their bounding box some rows occupy."""
    bins, extent = min(math.ceil((count / 4) ** (1 / bounds.shape[1])), 16), bounds.T.tolist()
    return float((rows.gather(lambda part: np.histogramdd(plane.points(part), bins, extent)[0], np.add) > 0).mean())
