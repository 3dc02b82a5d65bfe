"""This is the finite-element Matérn field of Lindgren, Rue and Lindström (2011), with α = 2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import kv

from nestla.arguments import as_names, check_flag, check_number
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import CompilationError, ModelValidationError, listing, plural
from nestla.formula.expressions import checked
from nestla.formula.options import flag, positive
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask, covariance_root, require
from nestla.numerics.design.strips import Strip
from nestla.numerics.runtime.memory import require_memory
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import STANDARD_DEVIATION, LogVariance
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term
from nestla.terms.precisions.factorised import SquaredSeries
from nestla.terms.products.copies import GroupableTerm
from nestla.terms.spatial.mesh import Mesh
from nestla.terms.spatial.plane import Plane
from nestla.terms.spatial.resolution import DefaultMesh, Resolution, volume_within
from nestla.terms.training import Training
from nestla.terms.view import Dimension


@dataclass(frozen=True)
class PCRange:
    """The penalised-complexity prior of a range, with P(range < lower) = alpha (Fuglstad et al. 2019)."""

    lower: float
    alpha: float
    dimension: int

    def __repr__(self) -> str:
        return f"penalised complexity, with P(range < {self.lower:.4g}) = {self.alpha}"

    def logpdf(self, value: float) -> float:
        distance = -math.log(self.alpha) * (self.lower / value) ** (self.dimension / 2)
        return float(math.log(0.5 * self.dimension * distance / value) - distance)


# The longest estimated range, in widths of the data. Longer ones fit almost alike, so the search would only drift.
_LONGEST_IN_WIDTHS = 5
# The same in edges of the mesh. More allows smoother fields, but the prior's condition grows as its fourth power.
_LONGEST_IN_EDGES = 1_000
# The range at the second start, in edges. A shorter one finds finer structure, but the mesh represents it less well.
_SHORT_RANGE_IN_EDGES = 5


@dataclass(frozen=True)
class Matern(GroupableTerm):
    """A smooth field over one or two `coordinates`. Its correlation is about 0.14 at a distance of `range`.

    `range` and `sd` are estimated if None. `mesh` is the longest edge, or a pair of vertices and triangles.
    With `lonlat`, coordinates are degrees and distances are kilometres.
    """

    coordinates: str | Sequence[str | Node]
    range: Setting | None = None
    sd: Setting | None = None
    mesh: Any = None
    lonlat: bool = False

    functions = ("matern",)
    options: ClassVar = {**GroupableTerm.options, "mesh": positive, "lonlat": flag}
    estimated = ()
    grows_for_accuracy = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", self._columns)
        super().__post_init__()
        check_flag(self.lonlat, "lonlat")
        count = len(self.coordinates)
        if count not in (2, 2 if self.lonlat else 1) or len(set(self.coordinates)) < count:
            needed = "a longitude and a latitude" if self.lonlat else "one or two different coordinates"
            raise ModelValidationError(f"'{self.name}' needs {needed}.")
        for slot, setting in (("range", self.range), ("sd", self.sd)):
            if setting is not None:
                check_setting(setting, f"The {slot} of '{self.name}'")
        if isinstance(self.mesh, tuple | list) and len(self.mesh) == 2:
            object.__setattr__(self, "mesh", Mesh.given(self.mesh[0], self.mesh[1], count))
        elif not isinstance(self.mesh, Mesh | DefaultMesh | None):
            check_number(self.mesh, f"The mesh of '{self.name}', unless it is a pair of vertices and triangles,", 0)

    @classmethod
    def _column_arguments(cls, call: Node) -> dict[str, Any]:
        return {"coordinates": tuple(map(checked, call.positional))}

    @property
    def _columns(self) -> tuple[str | Node, ...]:
        return tuple(as_names(self.coordinates, f"The coordinates of '{self.name}'"))

    def bind_one(self, data: Training) -> Block:
        return MaternBlock.learn(self, data)


class MaternBlock(Block):
    """The block of a Matérn field. It has a coefficient for each vertex, and is linear within each cell."""

    role = "random"

    _resolution: Resolution | None = None  # of a default mesh, while a fit may still refine it

    def __init__(
        self,
        term: Matern,
        plane: Plane,
        mesh: Mesh,
        sd: Parameter,
        range_: Parameter,
        edge: float | None,
        is_capped: bool,
    ) -> None:
        """Build the block. `edge` is a regular mesh's longest over the data, and `is_capped` if it can be no finer."""
        self.name, self._term, self._dimension = term.name, term, len(term.coordinates)
        require(
            self._dimension == len(plane.axes) == mesh.dimension, "the mesh and the coordinates differ in dimension"
        )
        self.plane, self.mesh, self.edge, self.is_capped = plane, mesh, edge, is_capped
        self.size, self._smoothness = len(mesh.vertices), _smoothness(self._dimension)
        self.parameters, self.precision = (sd, range_), self._precision(range_)
        if edge:
            self.notes = [
                f"The mesh of '{self.name}' has {self.size:,} vertices, and edges of up to {edge:.4g} over the data."
                + " That is the cap on a default mesh; pass mesh= for a finer one." * is_capped
            ]

    @classmethod
    def learn(cls, term: Matern, data: Training) -> Self:
        plane = Plane.learn(term.inputs[: len(term.coordinates)], term.lonlat, data)
        bounds = data.observed.gather(lambda part: _bounds(plane.points(part)), lambda *two: _bounds(np.vstack(two)))
        if not (width := float(np.ptp(bounds, axis=0).max())):
            raise CompilationError(f"'{term.name}' needs two or more distinct places in {listing(plane.names)}.")
        if isinstance(term.mesh, Mesh):
            mesh = _given_mesh(term, plane, data.observed)
            return cls(
                term, plane, mesh, *_hyperparameters(term, width, float(np.median(mesh.edges)), data), None, False
            )
        edge, resolution = _grid_edge(term, plane, bounds, data)
        mesh, is_capped = Mesh.around(bounds[0], bounds[1], edge), bool(resolution and resolution.is_capped)
        block = cls(term, plane, mesh, *_hyperparameters(term, width, edge, data), edge, is_capped)
        block._resolution = resolution
        return block

    def _precision(self, range_: Parameter) -> SquaredSeries:
        """Return Q ∝ κ^-2ν (κ²C + G)C⁻¹(κ²C + G), for κ = √(8ν) / range, the mass C and the stiffness G."""
        mass, stiffness = self.mesh.mass_and_stiffness()
        nu, half = self._smoothness, self._dimension / 2
        constant = math.gamma(nu) * (2 * nu / math.pi) ** half
        return SquaredSeries(constant * mass, constant / (8 * nu) * stiffness, (-half, 2 - half), range_)

    @property
    def is_resizable(self) -> bool:  # type: ignore[override]
        return bool(self._resolution and not self._resolution.is_capped)

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        finer = self._resolution and self._resolution.finer(float(edf.sum()))
        return replace(self._term, mesh=finer) if finer else None

    def encode(self, table: Table) -> list[Strip]:
        corners, weights = self.mesh.locate(self.plane.points(table))
        return [Strip(corners[:, k], weights[:, k, None]) for k in range(self._dimension + 1)]

    def project(self, table: Table, theta: Floats) -> Projection:
        strips = self.encode(table)
        return Projection(strips, np.exp(theta[0]) * _is_outside(strips))

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        """Treat the field beyond the mesh as an independent field with the exact Matérn covariance."""
        if not (new := np.flatnonzero(_is_outside(self.encode(table)))).size:
            return None
        places, place_of = np.unique(self.plane.points(table.take(new)), axis=0, return_inverse=True)
        require_memory(12 * len(places) ** 2, f"Drawing {len(places):,} places outside the mesh of '{self.name}'")
        nu, (sd, range_) = self._smoothness, self.estimates(theta)
        apart = np.maximum(math.sqrt(8 * nu) * cdist(places, places) / range_, 1e-12)
        root = covariance_root(2 ** (1 - nu) / math.gamma(nu) * apart**nu * kv(nu, apart))
        loadings = sparse.csr_array((np.ones(new.size), (new, place_of.ravel())), (len(table), len(places)))
        return NewLevelCovariance(loadings, sparse.csr_array(sd * root))

    def warnings(self, table: Table) -> list[str]:
        if not (outside := table.positions[_is_outside(self.encode(table))]).size:
            return []
        axes = zip(self.plane.names, self.mesh.vertices.T, strict=True)
        extent = " and ".join(f"{axis.min():.6g} to {axis.max():.6g} in '{name}'" for name, axis in axes)
        return [
            f"The mesh of '{self.name}' misses {plural(outside.size, 'row')} (first: row {outside[0]}). It spans "
            f"{extent}, and outside it the field has its prior."
        ]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return self.plane.dimensions()

    def labels(self) -> list[str]:
        return list(map(str, range(self.size)))


def _smoothness(dimension: int) -> float:
    return 2 - dimension / 2


def _hyperparameters(term: Matern, width: float, edge: float, data: Training) -> tuple[Parameter, Parameter]:
    """Return the standard deviation and the range, for data of this `width` on a mesh with this `edge`."""
    dimension = len(term.coordinates)
    # The data determine sd² / range^2ν best, and in this scale of the range that ridge is straight.
    scale = LogVariance(2 * _smoothness(dimension), width)
    bind, typical = data.settings.bind, math.log(0.25 * data.unit**2)
    sd = replace(bind(term.sd or ESTIMATE, f"sd({term.name})", STANDARD_DEVIATION, typical), marginal_share=1.0)
    range_ = bind(term.range or ESTIMATE, f"range({term.name})", scale, scale.working(0.3 * width))
    range_ = replace(range_, default_prior=PCRange(0.1 * float(width), 0.25, dimension))
    if not isinstance(term.mesh, DefaultMesh):  # a refined mesh starts from the optimum that a coarser one chose
        sd = replace(sd, undersmoothed=typical)
        range_ = replace(range_, undersmoothed=scale.working(_SHORT_RANGE_IN_EDGES * edge), is_range=True)
    longest = max(min(_LONGEST_IN_WIDTHS * width, _LONGEST_IN_EDGES * edge), 2 * edge)
    return sd, range_.within(scale.working(edge), scale.working(longest))


def _given_mesh(term: Matern, plane: Plane, rows: Source) -> Mesh:
    """Return the user's mesh, projected, after checking that it covers the rows."""
    mesh = Mesh(plane.projected(term.mesh.vertices), term.mesh.cells)

    def outside(part: Table) -> tuple[int, list[int]]:
        positions = part.positions[~mesh.locate(plane.points(part))[1].any(axis=1)]
        return positions.size, positions[:1].tolist()

    count, first = rows.gather(outside, lambda a, b: (a[0] + b[0], a[1] or b[1]))
    if count:
        raise CompilationError(
            f"The mesh of '{term.name}' must cover the data, but misses {plural(count, 'row')} (first: row {first[0]})."
        )
    return mesh


def _grid_edge(term: Matern, plane: Plane, bounds: Floats, data: Training) -> tuple[float, Resolution | None]:
    """Return the longest edge of a regular mesh over `bounds` (2, dimension), and how a default one was chosen."""
    if isinstance(term.mesh, Real):
        edge = float(term.mesh)
        size = 2000 * volume_within(bounds) / edge ** len(term.coordinates)
        require_memory(size, f"A mesh for '{term.name}' with edges of {edge:g}")
        return edge, None
    known_range = float(term.range) if isinstance(term.range, Real) else None
    resolution = Resolution.chosen(plane, bounds, data, term.mesh, known_range, term.copies(data), term.over != "iid")
    return resolution.edge, resolution


def _is_outside(strips: list[Strip]) -> Mask:
    """Return a mask (n,) of the rows that lie outside the mesh."""
    return np.asarray(~np.hstack([strip.values for strip in strips]).any(axis=1))


def _bounds(points: Floats) -> Floats:
    """Return the lowest and highest corners (2, dimension) of the box around `points` (n, dimension)."""
    return np.stack([points.min(axis=0), points.max(axis=0)])
