"""Read the graph of a spatial effect from any of the forms in which users have it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.column import Column
from nestla.data.dtypes import as_text
from nestla.data.levels import find_levels, looked_up
from nestla.data.polygons import read_areas, shapes_by_area, touching
from nestla.data.table import column_names, select
from nestla.errors import ArgumentTypeError, ModelValidationError, NestlaError, listing, plural
from nestla.numerics.arrays import Floats, Ints

_FORMS = (
    "A graph is a mapping from each node to its neighbours, a square array or sparse matrix, a table of edges "
    "with two or three columns, a GeoDataFrame, a NetworkX graph, or a libpysal W or Graph"
)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes, and the `weights` (nodes, nodes) of their links. Row i lists what influences node i.

    A graph that has just been read has its nodes sorted as strings.
    """

    nodes: pd.Index
    weights: sparse.csr_array
    is_edge_table: bool = False

    def __repr__(self) -> str:
        return f"<graph of {plural(len(self.nodes), 'node')}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.nodes.equals(other.nodes) and not (self.weights != other.weights).nnz

    def __hash__(self) -> int:
        return hash(len(self.nodes))

    @staticmethod
    def labels_of(nodes: Iterable[object]) -> list[str]:
        return [as_text(node) for node in nodes]

    @classmethod
    def unlinked(cls, labels: Collection[str]) -> "Graph":
        """Return a graph with no links, which only finds the nodes of rows."""
        return cls(pd.Index(sorted(labels)), sparse.csr_array((len(labels),) * 2))

    def means_among(self, nodes: pd.Index) -> sparse.csr_array:
        """Return the matrix that takes values at some `nodes`, which include its own, to their neighbours' means."""
        totals, links, place = self.weights.sum(axis=1), self.weights.tocoo(), nodes.get_indexer(self.nodes)
        entries = links.data / totals[links.row], (place[links.row], place[links.col])
        return sparse.csr_array(entries, (len(nodes),) * 2)

    @cached_property
    def _numbers(self) -> pd.Index:
        """Return the nodes as numbers if each parses to a different one, and otherwise as they are."""
        numbers = pd.Index(pd.to_numeric(self.nodes, errors="coerce"))
        return self.nodes if numbers.hasnans or not numbers.is_unique else numbers

    def match(self, column: Column) -> Ints:
        """Return each row's node (n,), or -1 for a value that is not in the graph."""
        is_numeric = (column.values if column.levels is None else column.levels).dtype.kind in "iuf"
        nodes = column.match(self._numbers if is_numeric else self.nodes).astype(np.int64, copy=False)
        if column.kind == "text" and (nodes < 0).any() and self._numbers is not self.nodes:
            # R-INLA's files number their nodes from 1, where a table may pad the same codes with zeros.
            by_value = looked_up(pd.to_numeric(column.labels(), errors="coerce"), self._numbers)
            return np.where(nodes < 0, by_value, nodes)
        return nodes

    def in_natural_order(self) -> "Graph":
        """Return the graph with numbered nodes in the order of their numbers, as a formula's groups are."""
        order = self._numbers.argsort()
        return Graph(self.nodes[order], sparse.csr_array(self.weights[order][:, order]), self.is_edge_table)

    def undirected(self) -> sparse.csr_array:
        """Return symmetric weights (nodes, nodes), in which each one-way link runs both ways."""
        both = sparse.csr_array(self.weights.maximum(self.weights.T))
        rows, cols = ((both - self.weights) * (self.weights != 0) > 1e-10 * both).nonzero()
        if rows.size:
            a, b = sorted((rows[0], cols[0]))
            raise ModelValidationError(
                f"The link between '{self.nodes[a]}' and '{self.nodes[b]}' has a weight of {self.weights[a, b]:g} one "
                f"way and {self.weights[b, a]:g} the other. Make the weights symmetric, as in (W + W.T) / 2, and do "
                "not standardise their rows."
            )
        return both

    def one_way_warnings(self, term: str) -> list[str]:
        """Return a warning if the graph has one-way links, unless it is a table of edges, where they are usual."""
        linked = self.weights != 0
        rows, cols = (linked > linked.T).nonzero()
        if self.is_edge_table or not rows.size:
            return []
        return [
            f"The graph of '{term}' has {plural(rows.size, 'one-way link')}, such as '{self.nodes[rows[0]]}' to "
            f"'{self.nodes[cols[0]]}'. Each is taken to run both ways."
        ]


def read_graph(graph: Any) -> Graph:
    """Return a `Graph` from a mapping, a matrix, a table of edges, the shapes of areas, or a graph of a library."""
    if isinstance(graph, Graph):
        return graph
    if (shapes := _shapes_in(graph)) is not None:
        rows, cols = touching(read_areas(shapes, "the graph"))
        return _assembled(Graph.labels_of(shapes.keys()), rows, cols, np.ones(rows.size))
    if isinstance(graph, Mapping):
        return _from_mapping(graph)
    if sparse.issparse(graph):
        return _from_matrix(graph, range(graph.shape[0]))
    if hasattr(graph, "is_multigraph"):
        if graph.is_multigraph():
            raise ModelValidationError("A multigraph has no one weight for a link. Convert it to a plain graph.")
        return _from_mapping(
            {a: {b: link.get("weight", 1) for b, link in near.items()} for a, near in graph.adjacency()}
        )
    if isinstance(near := getattr(graph, "neighbors", None), Mapping):
        weights = graph.weights
        return _from_mapping({node: dict(zip(near[node], weights[node], strict=True)) for node in near})
    if isinstance(graph, pd.DataFrame):
        return _from_table(graph)
    if isinstance(graph, np.ndarray | list | tuple):
        return _from_rows(graph)
    try:
        columns = select(graph, column_names(graph))[0]
    except NestlaError:
        raise ArgumentTypeError(f"{_FORMS}, not a {type(graph).__name__}.") from None
    return _from_table(pd.DataFrame(columns))


def _shapes_in(graph: Any) -> Any:
    """Return the shape of each area if a graph is given by those, and otherwise None."""
    shapes = shapes_by_area(graph)
    first = None if shapes is None else next((shape for _, shape in shapes.items() if shape is not None), None)
    first = getattr(first, "__geo_interface__", first)
    return shapes if isinstance(first, Mapping) and isinstance(first.get("type"), str) else None


def _from_table(frame: pd.DataFrame) -> Graph:
    """Read an adjacency table, whose rows are named by its index, its first column or its header, or else edges."""
    size, width = frame.shape
    matrix = frame.set_index(frame.columns[0]) if width == size + 1 > 2 else frame
    if matrix.shape[1] == size and _is_numeric(matrix):
        # A CSV reader leaves the header as text, and turns the same codes into numbers where they name the rows.
        weights, header = matrix.to_numpy(np.float64), pd.Index([as_text(name) for name in matrix.columns])
        rows = find_levels("graph", matrix.index, header) if header.is_unique else np.full(size, -1)
        if sorted(rows) == list(range(size)):
            return _from_matrix(weights[np.argsort(rows)], header)
        if width > 3 or (size == 3 and np.array_equal(weights, weights.T) and not weights.diagonal().any()):
            if matrix is frame and frame.index.equals(pd.RangeIndex(size)):
                return _from_matrix(weights, header)
            if (rows < 0).all():  # R makes up column names such as V1 or X01001.
                return _from_matrix(weights, matrix.index)
            raise ModelValidationError(
                f"The rows and columns of an adjacency table must name the same nodes, but only one of them has "
                f"{listing([*matrix.index[rows < 0], *header.delete(rows[rows >= 0])], 4)}."
            )
    return _from_edges(frame)


def _is_numeric(frame: pd.DataFrame) -> bool:
    return all(dtype.kind in "biuf" for dtype in frame.dtypes)


def _from_rows(rows: Any) -> Graph:
    """Read a square of numbers as an adjacency matrix unless its rows are tuples, and anything else as edges."""
    try:
        cells = rows if isinstance(rows, np.ndarray) else np.array(rows, dtype=object)
    except ValueError:
        cells = np.empty(0)
    if cells.ndim != 2 or not len(cells):
        raise ModelValidationError(f"{_FORMS}. This has no rows of values, or rows of different lengths.")
    try:
        frame = pd.DataFrame(cells).infer_objects()
    except OverflowError:
        raise ModelValidationError("The numbers in a graph must be finite.") from None
    is_tuples = isinstance(rows[0], tuple) and frame.shape[1] <= 3
    if frame.shape[0] == frame.shape[1] and _is_numeric(frame) and not is_tuples:
        return _from_matrix(frame.to_numpy(), frame.index)
    return _from_edges(frame)


def _from_matrix(matrix: Any, nodes: Iterable[object]) -> Graph:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelValidationError(f"An adjacency matrix must be square, not of shape {matrix.shape}.")
    links = sparse.coo_array(matrix, dtype=np.float64, copy=True)
    links.sum_duplicates()
    links.eliminate_zeros()
    return _assembled(Graph.labels_of(nodes), links.row, links.col, links.data)


def _from_edges(frame: pd.DataFrame) -> Graph:
    if frame.shape[1] not in (2, 3):
        raise ModelValidationError(f"{_FORMS}. This has {frame.shape[0]} rows and {frame.shape[1]} columns.")
    if (is_missing := frame.isna().to_numpy().any(axis=1)).any():
        raise ModelValidationError(f"Row {is_missing.argmax()} of the table of edges has a missing value.")
    if not _is_numeric(frame.iloc[:, 2:]):
        raise ModelValidationError("The third column of a table of edges must hold their weights, as numbers.")
    try:
        codes, values = pd.factorize(pd.concat([frame.iloc[:, 0], frame.iloc[:, 1]]))
    except TypeError:
        raise ModelValidationError("The nodes in a table of edges must be names or numbers.") from None
    merged, labels = pd.factorize(np.array([as_text(value) for value in values], dtype=object))
    weights = frame.iloc[:, 2].to_numpy(np.float64) if frame.shape[1] == 3 else np.ones(len(frame))
    rows, cols = merged[codes].reshape(2, -1)
    return _assembled(list(labels), rows, cols, weights, is_edge_table=True)


def _from_mapping(graph: Mapping[Any, Any]) -> Graph:
    labels = Graph.labels_of(graph)
    place = {label: index for index, label in enumerate(labels)}
    rows, cols, weights = [], [], []
    for row, node in enumerate(graph):
        for neighbour, weight in _neighbours(graph, node):
            if (col := place.get(as_text(neighbour))) is None:
                raise ModelValidationError(
                    f"The node '{node}' has the neighbour '{neighbour}', which is not a node of the graph. "
                    "Give it an entry, or remove the link."
                )
            if isinstance(weight, bool) or not isinstance(weight, int | float | Real):
                raise ModelValidationError(f"The link from '{node}' to '{neighbour}' has the weight {weight!r:.30}.")
            rows.append(row)
            cols.append(col)
            weights.append(weight)
    try:
        floats = np.array(weights, np.float64)
    except OverflowError:
        raise ModelValidationError("The weights of a graph must be finite.") from None
    return _assembled(labels, np.array(rows, np.int64), np.array(cols, np.int64), floats)


def _neighbours(graph: Mapping[Any, Any], node: object) -> Iterator[tuple[object, Any]]:
    listed = graph[node]
    if isinstance(listed, Mapping):
        yield from listed.items()
        return
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise ModelValidationError(f"The neighbours of '{node}' must be a list or a mapping, not {listed!r}.")
    for item in listed:
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        is_node = is_pair and isinstance(item, tuple) and isinstance(node, tuple) and item in graph  # a grid's cell
        yield (item[0], item[1]) if is_pair and not is_node else (item, 1)


def _assembled(labels: Sequence[str], rows: Ints, cols: Ints, weights: Floats, is_edge_table: bool = False) -> Graph:
    """Return the graph with the links `rows`, `cols` and `weights` (links,), after checking them.

    A link from a node to itself is dropped, and a link that is listed twice counts once.
    """
    nodes, size = pd.Index(labels), len(labels)
    if not size:
        raise ModelValidationError("The graph has no nodes.")
    if not nodes.is_unique:
        raise ModelValidationError(f"The graph has two nodes that both read {listing(nodes[nodes.duplicated()], 1)}.")
    order, between = nodes.argsort(), rows != cols
    place = np.argsort(order)
    nodes, keys, weights = nodes[order], place[rows[between]] * size + place[cols[between]], weights[between]
    distinct, first, link_of = np.unique(keys, return_index=True, return_inverse=True)
    for is_wrong, problem in (
        (~(np.isfinite(weights) & (weights > 0)), "must have a finite, positive weight, not"),
        (weights != weights[first][link_of], "is listed twice with different weights, one of them"),
    ):
        for at in np.flatnonzero(is_wrong):
            a, b = divmod(keys[at], size)
            raise ModelValidationError(f"The link from '{nodes[a]}' to '{nodes[b]}' {problem} {weights[at]:g}.")
    return Graph(nodes, sparse.csr_array((weights[first], np.divmod(distinct, size)), (size, size)), is_edge_table)
