"""Choose how fine a field's default mesh is, both at first and once a fit has shown what the data resolve."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats
from nestla.terms.spatial.mesh import Mesh
from nestla.terms.spatial.region import Region
from nestla.terms.spatial.spde import Ellipse
from nestla.terms.training import Training

# These count the vertices over the data, and a pair is for one and two dimensions. More follow a rough field better,
# and make each factorisation slower.
_FIRST_VERTICES = (200, 2_000)
_MOST_VERTICES = (5_000, 56_000)
# The same for all the copies of a grouped field together. They are lower for linked ones, whose factor fills in.
_IN_INDEPENDENT_COPIES = (8_000, 160_000)
_IN_LINKED_COPIES = (2_500, 16_000)
_FEWEST_IN_A_COPY = 200
# A mesh is refined if it has fewer vertices than this for each effective degree of freedom. At 6.5 in the plane,
# standard errors between the rows are some 5% too small, and at 3.2 up to 10%. Predictions lose about 2% at most.
_LEAST_PER_DEGREE_AT_FIRST = (10, 6.5)
_LEAST_PER_DEGREE = (10, 3.2)  # for a mesh that is expensive already
# It then gets this many for each that the field may have,
_WANTED_PER_DEGREE = (10, 2.5)
# and grows by at least this factor, since a smaller change would not repay a fit.
_LEAST_GROWTH = 2.4
# Detail between the rows cannot be estimated, so an estimated range asks for no more vertices than this for each.
_MOST_PER_ROW = (5, 20)
# Gaps between the data get so many edges to a range. With fewer the field's variance is too low there.
_EDGES_PER_RANGE = 3
# A range that is given gets this many, since no estimate can then make up for the mesh's error.
_EDGES_PER_GIVEN_RANGE = 7


@dataclass(frozen=True)
class DefaultMesh:
    """A request for the default mesh with the `vertices` and for the `ellipse` that an earlier fit showed."""

    vertices: float
    ellipse: Ellipse | None = None


class Resolution(NamedTuple):
    """The fineness of a default mesh, and what is needed to decide whether to refine it."""

    dimension: int
    vertices: float  # near the data
    most: float  # the cap on those
    edge: float  # on average over the box, with its gaps between the data
    least_edge: float  # the shortest that is worth having there
    finest_edge: float
    rows: float  # in each copy
    is_cheap: bool

    @classmethod
    def chosen(
        cls,
        region: Region,
        data: Training,
        asked: DefaultMesh | None,
        is_range_given: bool,
        alpha: float,
        copies: int,
        are_linked: bool,
    ) -> tuple[Mesh, Floats, "Resolution"]:
        """Return the default mesh of a field that has so many `copies`, its edges at the data, and its resolution."""
        d, shared = region.dimension, np.divide(_IN_LINKED_COPIES if are_linked else _IN_INDEPENDENT_COPIES, copies)
        first, most = np.minimum(shared.clip(_FEWEST_IN_A_COPY), (_FIRST_VERTICES[d - 1], _MOST_VERTICES[d - 1]))
        counts, reach, vertices = region.counts(data), region.ellipse.range, asked.vertices if asked else first
        vertices = min(max(vertices, region.vertices_for(reach / _EDGES_PER_GIVEN_RANGE) * is_range_given), most)
        rows, is_cheap = float(counts.rows.sum() / copies), not (asked or are_linked)
        least = region.edge_for(most if is_range_given else np.clip(_MOST_PER_ROW[d - 1] * rows, first, most))
        coarsest = max(min(region.edge_for(first / 2), reach / _EDGES_PER_RANGE), least)
        finest = min(2 * min(reach, region.width) / longest_range_in_edges(alpha), coarsest)
        mesh, edges = region.graded_mesh(counts, vertices, alpha, finest, coarsest)
        lengths = region.mean_edge(mesh), least, float(edges.min())
        return mesh, edges, cls(d, float(vertices), float(most), *lengths, rows, is_cheap)

    @property
    def is_capped(self) -> bool:
        return self.vertices >= self.most

    def finer(self, edf: float, ellipse: Ellipse) -> DefaultMesh | None:
        """Return a finer mesh if this one is too coarse for the field's effective degrees of freedom or its range."""
        if self.is_capped:
            return None
        # A range at its lower limit marks noise of each row's own, which no mesh would resolve.
        is_estimated = ellipse.range > 1.01 * self.finest_edge and edf > 1
        is_short = is_estimated and 1.5 * max(ellipse.range / _EDGES_PER_RANGE, self.least_edge) < self.edge
        least = _LEAST_PER_DEGREE[self.dimension - 1]
        if self.is_cheap:  # Where a field nearly passes through its rows, no noise hides the mesh's error.
            least = _LEAST_PER_DEGREE_AT_FIRST[self.dimension - 1] / max(1 - edf / self.rows, 0.1) ** 2
        if not is_short and least * edf <= self.vertices:
            return None
        # A mesh that the data nearly use up hides how many more degrees of freedom they would take.
        wanted = _WANTED_PER_DEGREE[self.dimension - 1] * edf / max(1 - edf / self.vertices, 0.01)
        return DefaultMesh(max(wanted, _LEAST_GROWTH * self.vertices), ellipse)


def longest_range_in_edges(alpha: float) -> float:
    """Return the longest range whose precision rounding leaves intact. Its condition is this to the power 2α."""
    return float(1e12 ** (1 / (2 * alpha)))
