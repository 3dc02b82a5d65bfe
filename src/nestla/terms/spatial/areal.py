"""The effects on the nodes of a graph share their arguments and their design."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError, NestlaError, listing
from nestla.formula.expressions import evaluate
from nestla.formula.options import entry_name, entry_of
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block
from nestla.terms.precisions.base import Scaled
from nestla.terms.products.copies import GroupableTerm
from nestla.terms.spatial.graph import Graph, read_graph
from nestla.terms.training import Training
from nestla.terms.view import Dimension

graph_name, named_entry = partial(entry_name, "graphs"), partial(entry_of, "graphs")


def named_graph(node: Node, graphs: Mapping[str, Any]) -> Graph:
    """Return the graph that a formula names, with numbered nodes in the order of their numbers."""
    return read_graph(named_entry(node, graphs, "graph")).in_natural_order()


def checked_graph(graph: Any, is_directed: bool = False) -> Graph | Node:
    """Return a user's graph as a checked `Graph`. A name from a formula is returned as it is."""
    if isinstance(graph, Node):
        return graph
    read = read_graph(graph)
    if not is_directed:
        read.undirected()
    return read


@dataclass(frozen=True)
class GraphTerm(GroupableTerm):
    """A term with an effect for each node of a graph. `index` gives each row's node."""

    index: str | Node
    graph: Any

    options: ClassVar = {**GroupableTerm.options, "graph": graph_name}
    required = ("graph",)
    is_directed: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "graph", checked_graph(self.graph, self.is_directed))

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs[0], *super().label_inputs

    def with_graphs(self, graphs: Mapping[str, Any]) -> Self:
        return replace(self, graph=named_graph(self.graph, graphs))

    def main_effect(self) -> tuple[str, Node] | None:
        return None if self.is_directed or self.by else ("space", self.inputs[0])


class GraphBlock(Block):
    """A block with a coefficient for every node, whether or not it has rows. A subclass sets the prior."""

    is_indicator = True
    role = "random"

    def __init__(self, name: str, graph: Graph, expression: Node, *parameters: Parameter) -> None:
        self.name, self.size, self.parameters = name, len(graph.nodes), parameters
        self._graph, self.expression = graph, expression

    def encode(self, table: Table) -> list[Strip]:
        nodes = nodes_of(self.name, self._graph, self.expression, table, DataContractError)
        return [Strip(nodes, np.ones((len(table), 1)))]

    def labels(self) -> list[str]:
        return list(self._graph.nodes)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [Dimension(self.expression.text, "area", self._graph.nodes, self.expression, links=self._graph.weights)]

    def by_level(self, values: Floats) -> pd.DataFrame:
        return super().by_level(values).rename_axis(self.expression.text)


class IndependentAreasBlock(GraphBlock):
    """A block of independent effects on the nodes, which ignores their links."""

    def __init__(self, name: str, graph: Graph, expression: Node, variance: Parameter) -> None:
        super().__init__(name, graph, expression, variance)
        self.precision = Scaled(sparse.eye_array(self.size), self.size, 0.0)


def learn_areas(term: GraphTerm, data: Training) -> Node:
    """Return the expression that gives each row's node, after checking the training rows against the graph."""
    expression = data.settled(term.inputs[0])
    nodes_of(term.name, term.graph, expression, data.examples(expression), CompilationError)
    if not term.is_directed:
        data.settings.warnings += term.graph.one_way_warnings(term.name)
    return expression


def refuse_islands(term: GraphTerm, degrees: Floats, advice: str) -> None:
    """Raise an error that ends with `advice` if any of the nodes' `degrees` (nodes,) is zero."""
    if not degrees.all():
        raise CompilationError(
            f"'{term.name}' needs every node of '{term.inputs[0].text}' to have a neighbour, but these are "
            f"isolated: {listing(term.graph.nodes[degrees == 0])}. {advice}"
        )


def nodes_of(term: str, graph: Graph, expression: Node, table: Table, error: type[NestlaError]) -> Ints:
    """Return each row's node (n,), or raise the `error` for one that is not in the graph."""
    column = evaluate(expression, table)
    nodes = graph.match(column)
    if (outside := nodes < 0).any():
        raise error(
            f"'{column.name}' has values that are not in the graph of '{term}': "
            f"{listing(column.take(outside).distinct())} (first in row {table.positions[outside][0]}). Its nodes "
            f"are {listing(graph.nodes, 5)}."
            + " In a table of edges, an island needs a row that links it to itself."
            * graph.is_edge_table
        )
    return nodes
