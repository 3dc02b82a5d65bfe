"""This is the finite-element Matérn field of Lindgren, Rue and Lindström (2011)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy
from scipy import sparse
from scipy.special import kv

from nestla.arguments import as_names, check_flag, check_number
from nestla.data.polygons import is_inside, read_region, require_inside
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import CompilationError, ModelValidationError, listing, plural
from nestla.formula.expressions import checked
from nestla.formula.options import flag, items, number, positive
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Mask, covariance_root, require
from nestla.numerics.design.strips import Strip
from nestla.numerics.runtime.memory import require_memory
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term
from nestla.terms.products.copies import GroupableTerm
from nestla.terms.spatial.areal import graph_name, named_entry
from nestla.terms.spatial.coast import Shore, cut
from nestla.terms.spatial.field_parameters import field_parameters, within_mesh
from nestla.terms.spatial.mesh import Mesh
from nestla.terms.spatial.plane import Plane
from nestla.terms.spatial.region import Region
from nestla.terms.spatial.resolution import DefaultMesh, Resolution, longest_range_in_edges
from nestla.terms.spatial.spde import Ellipse, MaternPrecision
from nestla.terms.training import Training
from nestla.terms.view import Dimension

# The smoothness that a field can have in one and two dimensions, with the default first
_SMOOTHNESS = ((1.5, 2.5), (1.0, 2.0))


def _outline(node: Node) -> Any:
    """Read a boundary in a formula, which is the name of an entry of `graphs` or else lists of numbers."""

    def listed(node: Node) -> Any:
        return number(node) if items(node) == (node,) else list(map(listed, items(node)))

    return graph_name(node) if items(node) == (node,) else listed(node)


@dataclass(frozen=True)
class Matern(GroupableTerm):
    """A smooth field over one or two `coordinates`. Its correlation is about 0.14 at a distance of `range`.

    `range` and `sd` are estimated if None. `mesh` is the longest edge, or a pair of vertices and triangles. `nu` is the
    smoothness: 1 or 2 in the plane, and 1.5 or 2.5 on a line. With `lonlat` for a region, or `sphere` for the globe,
    coordinates are degrees and distances are kilometres. Correlation does not cross the polygon `boundary`.

    An `anisotropic` field has its `range` in the direction `angle`, in degrees anticlockwise from the first axis, and
    its `minor_range` across that.

    The default mesh is finest where the rows are densest. It is refined until it has several vertices for each
    effective degree of freedom of the field, up to 56,000, or 5,000 on a line. With `group` all copies share a cap of
    160,000, or 16,000 if `over` links them. Vertices are numbered from 0, and the labels are their numbers.

    An estimated range stays between one edge and five times the width of the data. The variance is above `sd²` within a
    range of a boundary, or everywhere if the range is as long as the data are wide. A point outside the mesh gets the
    field's prior, with a warning, and one outside the `boundary` is an error.
    """

    coordinates: str | Sequence[str | Node]
    range: Setting | None = None
    sd: Setting | None = None
    mesh: Any = None
    lonlat: bool = False
    nu: float | None = field(default=None, kw_only=True)
    sphere: bool = field(default=False, kw_only=True)
    boundary: Any = field(default=None, kw_only=True)
    anisotropic: bool = field(default=False, kw_only=True)
    minor_range: Setting | None = field(default=None, kw_only=True)
    angle: Setting | None = field(default=None, kw_only=True)

    functions = ("matern",)
    options: ClassVar = {
        **GroupableTerm.options, "mesh": positive, "lonlat": flag, "nu": positive, "sphere": flag,
        "boundary": _outline, "anisotropic": flag,
    }  # fmt: skip
    estimated = ()
    grows_for_accuracy = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", self._columns)
        super().__post_init__()
        for option in ("lonlat", "sphere", "anisotropic"):
            check_flag(getattr(self, option), option)
        count, are_degrees = len(self.coordinates), self.lonlat or self.sphere
        if count not in (2, 2 if are_degrees else 1) or len(set(self.coordinates)) < count:
            needed = "a longitude and a latitude" if are_degrees else "one or two different coordinates"
            raise ModelValidationError(f"'{self.name}' needs {needed}.")
        self._check_options(count)
        if isinstance(self.mesh, tuple | list) and len(self.mesh) == 2:
            object.__setattr__(self, "mesh", Mesh.given(self.mesh[0], self.mesh[1], count))
        elif not isinstance(self.mesh, Mesh | DefaultMesh | None):
            check_number(self.mesh, f"The mesh of '{self.name}', unless it is a pair of vertices and triangles,", 0)
        if not isinstance(self.boundary, Node | None):
            object.__setattr__(self, "boundary", read_region(self.boundary, f"the boundary of '{self.name}'"))

    def _check_options(self, count: int) -> None:
        for slot, low in (("range", 0), ("sd", 0), ("minor_range", 0), ("angle", -math.inf)):
            if getattr(self, slot) is not None:
                check_setting(getattr(self, slot), f"The {slot} of '{self.name}'", low)
        if not self.anisotropic and (self.minor_range, self.angle) != (None, None):
            raise ModelValidationError(f"'{self.name}' has a minor_range or an angle, which need anisotropic=True.")
        if self.nu is not None and check_number(self.nu, f"The nu of '{self.name}'") not in _SMOOTHNESS[count - 1]:
            usual, smoother = _SMOOTHNESS[count - 1]
            raise ModelValidationError(
                f"With {plural(count, 'coordinate')}, the nu of '{self.name}' must be {usual:g} or {smoother:g}, not "
                f"{self.nu:g}."
            )
        for option, is_given in (("anisotropic", self.anisotropic), ("boundary", self.boundary is not None)):
            if is_given and (self.sphere or count == 1):
                remedy = "For a region, use lonlat in place of sphere." if self.sphere else "It needs two coordinates."
                raise ModelValidationError(f"'{self.name}' is not in a plane, so it cannot use {option}. {remedy}")

    @classmethod
    def _column_arguments(cls, call: Node) -> dict[str, Any]:
        return {"coordinates": tuple(map(checked, call.positional))}

    @property
    def _columns(self) -> tuple[str | Node, ...]:
        return tuple(as_names(self.coordinates, f"The coordinates of '{self.name}'"))

    @property
    def smoothness(self) -> float:
        return self.nu or _SMOOTHNESS[len(self.coordinates) - 1][0]

    def with_graphs(self, graphs: Mapping[str, Any]) -> Self:
        if not isinstance(self.boundary, Node):
            return self
        return replace(self, boundary=named_entry(self.boundary, graphs, "polygon"))

    def bind_one(self, data: Training) -> Block:
        return MaternBlock.learn(self, data)


class Meshing(NamedTuple):
    """The mesh of a field, and how it was made."""

    mesh: Mesh
    shore: Shore | None = None  # the cells that a boundary cuts
    edge: float | None = None  # the longest over the data, unless the user gave the mesh
    is_capped: bool = False  # whether a default mesh can be no finer
    margin_edge: float = np.inf  # Only the cells of the margin around the data have longer edges.


class MaternBlock(Block):
    """The block of a Matérn field. It has a coefficient for each vertex, and is linear within each cell."""

    role = "random"
    precision: MaternPrecision

    _resolution: Resolution | None = None  # of a default mesh, while a fit may still refine it

    def __init__(self, term: Matern, plane: Plane, meshing: Meshing, parameters: Sequence[Parameter]) -> None:
        self.name, self._term, self.plane, self.meshing = term.name, term, plane, meshing
        self.mesh, self.size, self.parameters = meshing.mesh, len(meshing.mesh.vertices), tuple(parameters)
        require(
            len(term.coordinates) == len(plane.axes) == self.mesh.dimension and self.mesh.is_spherical == term.sphere,
            "the mesh and the coordinates differ in dimension",
        )
        require(len(parameters) == 2 + 2 * term.anisotropic, "the field has the wrong number of hyperparameters")
        require(not meshing.shore or len(meshing.shore.pieces) <= len(self.mesh.cells), "the shore has too many cells")
        self.precision = MaternPrecision(self.mesh, term.smoothness, parameters[1], term.anisotropic)
        self.is_discretised = bool(meshing.edge)
        if meshing.edge:
            self.notes = [
                f"The mesh of '{self.name}' has {self.size:,} vertices, and edges of up to {meshing.edge:.4g} over the "
                "data." + " That is the cap on a default mesh; pass mesh= for a finer one." * meshing.is_capped
            ]

    @classmethod
    def learn(cls, term: Matern, data: Training) -> Self:
        dimension, nu, asked = len(term.coordinates), term.smoothness, term.mesh
        plane = Plane.learn(term.inputs[:dimension], term.lonlat, term.sphere, data)
        if not (width := (region := Region.learn(plane, data)).width):
            raise CompilationError(f"'{term.name}' needs two or more distinct places in {listing(plane.names)}.")
        outline = term.boundary and plane.projected_polygon(term.boundary)
        if outline:
            data.observed.gather(lambda part: _require_within_boundary(term, plane, part), lambda *_: None)
        settings = (term.sd, term.range, term.minor_range, term.angle)[: 2 + 2 * term.anisotropic]
        _, *shape = parameters = field_parameters(term.name, settings, nu, dimension, width, data)
        given = None if shape[0].is_free else Ellipse.at(shape[0], [each.start for each in shape])
        alpha, resolution = nu + dimension / 2, None
        if isinstance(asked, Mesh):
            mesh = _given_mesh(term, plane, data.observed)
            edges = np.median(mesh.edges, keepdims=True)
        elif isinstance(asked, Real):
            edges, region = np.array([float(asked)]), region.shaped(given and Ellipse(given.axes()[0]), outline, data)
            require_memory(2000 * region.vertices_for(edges[0]), f"A mesh for '{term.name}' with edges of {asked:g}")
            mesh = region.regular_mesh(edges[0])
        else:
            region = region.shaped(given or (asked and asked.ellipse), outline, data)
            copies = term.copies(data), term.over != "iid"
            mesh, edges, resolution = Resolution.chosen(region, data, asked, bool(given), alpha, *copies)
        meshing = Meshing(*cut(mesh, outline)) if outline else Meshing(mesh)
        if not isinstance(asked, Mesh):
            stretch = float(Ellipse(1, *region.ellipse[1:]).axes()[0])
            is_capped, usual = bool(resolution and resolution.is_capped), resolution.edge if resolution else 0
            meshing = Meshing(*meshing[:2], float(edges.max()), is_capped, 2 * stretch * max(usual, float(edges.max())))
        longest, is_first = longest_range_in_edges(alpha) * edges.min(), not isinstance(asked, DefaultMesh)
        block = cls(term, plane, meshing, within_mesh(parameters, width, float(edges.min()), longest, is_first))
        block._resolution = resolution
        return block

    @property
    def is_resizable(self) -> bool:  # type: ignore[override]
        return bool(self._resolution and not self._resolution.is_capped)

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        finer = self._resolution and self._resolution.finer(float(edf.sum()), self._ellipse(theta))
        return replace(self._term, mesh=finer) if finer else None

    def _ellipse(self, theta: Floats) -> Ellipse:
        return Ellipse.at(self.parameters[1], list(theta[1:]))

    def reported_thetas(self, thetas: Floats) -> Floats:
        if not self._term.anisotropic:
            return thetas
        major, minor, angle = (ellipse := self._ellipse(thetas.T)).axes()
        # An angle repeats every 180°, so those of a sample are taken within 90° of their mean direction.
        mean = Ellipse(1, np.mean(ellipse.along_axis), np.mean(ellipse.along_diagonal)).axes()[2]
        pairs = zip(self.parameters[1:], (major, minor, angle - 180 * np.round((angle - mean) / 180)), strict=True)
        return np.column_stack([thetas[:, 0], *(list(map(own.scale.working, values)) for own, values in pairs)])

    def _strips(self, table: Table, longest_edge: float = np.inf) -> list[Strip]:
        """Return the design, with zeros outside the mesh and in cells that have a longer edge than this."""
        points, shore = self.plane.points(table), self.meshing.shore
        cells, weights = shore.locate(self.mesh, points) if shore else self.mesh.locate(points)
        weights[self.mesh.edges[cells] > longest_edge] = 0
        return [Strip(corners.take(cells), weights[:, k, None]) for k, corners in enumerate(self.mesh.cells.T)]

    def _resolved_strips(self, table: Table, theta: Floats) -> list[Strip]:
        """Return the design without the margin's cells that are longer than the range, whose variance is too low."""
        return self._strips(table, max(self.meshing.margin_edge, self._ellipse(theta).axes()[0]))

    def encode(self, table: Table) -> list[Strip]:
        return self._strips(table)

    def project(self, table: Table, theta: Floats) -> Projection:
        strips = self._resolved_strips(table, theta)
        return Projection(strips, np.exp(theta[0]) * _is_outside(strips))

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        """Treat the field beyond the mesh as an independent field with the exact Matérn covariance."""
        if not (new := np.flatnonzero(_is_outside(self._resolved_strips(table, theta)))).size:
            return None
        nu, ellipse = self._term.smoothness, self._ellipse(theta)
        places, place_of = np.unique(ellipse.rounded(self.plane.points(table.take(new))), axis=0, return_inverse=True)
        require_memory(12 * len(places) ** 2, f"Drawing {len(places):,} places outside the mesh of '{self.name}'")
        apart = np.maximum(math.sqrt(8 * nu) * scipy.spatial.distance.cdist(places, places) / ellipse.range, 1e-12)
        root = covariance_root(2 ** (1 - nu) / math.gamma(nu) * apart**nu * kv(nu, apart))
        loadings = sparse.csr_array((np.ones(new.size), (new, place_of.ravel())), (len(table), len(places)))
        return NewLevelCovariance(loadings, sparse.csr_array(np.exp(theta[0] / 2) * root))

    def is_undefined(self, table: Table) -> Mask:
        boundary = self._term.boundary
        return ~is_inside(boundary, self.plane.read(table)) if boundary else super().is_undefined(table)

    def warnings(self, table: Table) -> list[str]:
        if self._term.boundary:
            _require_within_boundary(self._term, self.plane, table)
        if not (outside := table.positions[_is_outside(self.encode(table))]).size:
            return []
        axes = zip(self.plane.names, self.mesh.vertices.T, strict=False)
        extent = " and ".join(f"{axis.min():.6g} to {axis.max():.6g} in '{name}'" for name, axis in axes)
        extent = "covers the region of the data" if self._term.sphere else f"spans {extent}"
        return [
            f"The mesh of '{self.name}' misses {plural(outside.size, 'row')} (first: row {outside[0]}). It {extent}, "
            "and outside it the field has its prior."
        ]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return self.plane.dimensions()

    def labels(self) -> list[str]:
        return list(map(str, range(self.size)))


def _require_within_boundary(term: Matern, plane: Plane, table: Table) -> None:
    require_inside(term.boundary, plane.read(table), table.positions, f"the boundary of '{term.name}', and in no hole")


def _given_mesh(term: Matern, plane: Plane, rows: Source) -> Mesh:
    """Return the user's mesh, projected, after checking that it covers the rows."""
    mesh = Mesh(plane.projected(term.mesh.vertices, "of the mesh's vertices"), term.mesh.cells)

    def outside(part: Table) -> tuple[int, list[int]]:
        positions = part.positions[~mesh.locate(plane.points(part))[1].any(axis=1)]
        return positions.size, positions[:1].tolist()

    count, first = rows.gather(outside, lambda a, b: (a[0] + b[0], a[1] or b[1]))
    if count:
        raise CompilationError(
            f"The mesh of '{term.name}' must cover the data, but misses {plural(count, 'row')} (first: row {first[0]})."
        )
    return mesh


def _is_outside(strips: list[Strip]) -> Mask:
    """Return a mask (n,) of the rows that lie outside the mesh."""
    return np.asarray(~np.hstack([strip.values for strip in strips]).any(axis=1))
