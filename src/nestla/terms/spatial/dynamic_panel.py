"""A dynamic spatial panel is an autoregression in space and time whose graph can change (Yu, de Jong and Lee 2008)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import ArgumentTypeError, DataContractError, ModelValidationError, listing
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import CORRELATION, Unbounded
from nestla.terms.base import Block
from nestla.terms.precisions.factorised import PowerSeries, SharedPattern
from nestla.terms.spatial.areal import graph_name, named_entry, nodes_of
from nestla.terms.spatial.graph import Graph, read_graph
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.view import Dimension


def read_periods(graphs: Any, what: str) -> dict[str, Graph]:
    """Return the graph of each period, in the order of the periods' numbers if all have one, or else of their text."""
    if not isinstance(graphs, Mapping) or not graphs:
        raise ArgumentTypeError(f"{what} must map each period to its graph, as in {{2020: ..., 2021: ...}}.")
    read = dict(zip(Graph.labels_of(graphs), map(read_graph, graphs.values()), strict=True))
    if len(read) < len(graphs):
        raise ModelValidationError(f"{what} list a period twice.")
    return {period: read[period] for period in Graph.unlinked(read).in_natural_order().nodes}


@dataclass(frozen=True)
class DynamicSpatialPanel(StructuredTerm):
    """The effects xₜ = rho Wₜxₜ + gamma xₜ₋₁ + eta Wₜxₜ₋₁ + N(0, 1/precision) of each `unit` at each `time`.

    `graphs` maps each period to a directed graph, whose weights Wₜ are scaled to sum to 1 for each unit.

    The periods are consecutive, and labels read `unit@period`.
    """

    unit: str | Node
    time: str | Node
    graphs: Any
    rho: Setting
    gamma: Setting = 0.0
    eta: Setting = 0.0
    precision: Setting = 1.0

    functions = ("dynamic_spatial_panel",)
    takes = "two columns, the unit and the time"
    column_fields = ("unit", "time")
    options: ClassVar = {"graphs": graph_name}
    required = ("graphs",)
    estimated = ("precision", "rho", "gamma", "eta")

    def __post_init__(self) -> None:
        super().__post_init__()
        for slot, limit in (("rho", 1), ("gamma", np.inf), ("eta", np.inf)):
            check_setting(getattr(self, slot), f"The {slot} of '{self.name}'", -limit, limit)
        if not isinstance(self.graphs, Node):
            object.__setattr__(self, "graphs", read_periods(self.graphs, f"The graphs of '{self.name}'"))

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs

    def with_graphs(self, graphs: Mapping[str, Any]) -> Self:
        is_named = isinstance(self.graphs, Node)
        return replace(self, graphs=named_entry(self.graphs, graphs, "graph")) if is_named else self

    def bind(self, data: Training) -> Block:
        rho = data.settings.bind(self.rho, f"rho({self.name})", CORRELATION, CORRELATION.working(0.3))
        lagged = (
            data.settings.bind(setting, f"{own}({self.name})", Unbounded(), start)
            for own, setting, start in (("gamma", self.gamma, 0.3), ("eta", self.eta, 0.0))
        )
        variance = data.variance(self.precision, self.name)
        return PanelBlock(self, list(map(data.settled, self.inputs)), [variance, rho, *lagged])


class PanelBlock(Block):
    """The block has the precision MᵀM / variance, where Mx are the innovations. The unit varies fastest."""

    role = "random"

    def __init__(self, term: DynamicSpatialPanel, expressions: Sequence[Node], parameters: Sequence[Parameter]) -> None:
        require(len(expressions) == 2 and len(parameters) == 4, "it needs two columns and four hyperparameters")
        self.name, self.expressions, self.parameters = term.name, expressions, tuple(parameters)
        self.units = Graph.unlinked({node for graph in term.graphs.values() for node in graph.nodes})
        self.periods, count = Graph.unlinked(term.graphs).in_natural_order(), len(self.units.nodes)
        self.size = count * len(term.graphs)
        means = sparse.block_diag([graph.means_among(self.units.nodes) for graph in term.graphs.values()], "csr")
        earlier = sparse.eye_array(self.size, k=-count, format="csr")
        # These are the parts of M that 1, rho, gamma and eta multiply.
        parts, powers = [sparse.eye_array(self.size), -means, -earlier, -means @ earlier], np.eye(4)[:, 1:]
        used = [0, *(j for j in (1, 2, 3) if parameters[j].is_free or parameters[j].start)]
        pairs = list(combinations_with_replacement(used, 2))
        matrices = [(parts[j].T @ parts[k] + parts[k].T @ parts[j]) / (1 + (j == k)) for j, k in pairs]
        self.precision = PowerSeries(SharedPattern(matrices), powers[np.array(pairs)].sum(axis=1), *parameters[1:])

    def encode(self, table: Table) -> list[Strip]:
        units = nodes_of(self.name, self.units, self.expressions[0], table, DataContractError)
        periods = self.periods.match(times := evaluate(self.expressions[1], table))
        need = f"'{self.name}' has graphs for the periods {listing(self.periods.nodes, 5)}"
        table.require(periods >= 0, times, need, "Add a graph for each, or use forecast_dynamic_spatial_panel.")
        return [Strip(periods * len(self.units.nodes) + units, np.ones((len(table), 1)))]

    def labels(self) -> list[str]:
        return [f"{unit}@{period}" for period in self.periods.nodes for unit in self.units.nodes]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        unit, time = self.expressions
        return [
            Dimension(time.text, "time", self.periods.nodes, time),
            Dimension(unit.text, "area", self.units.nodes, unit),
        ]

    def forecast(self, theta: Floats, mean: Floats, covariance: Floats, graphs: Sequence[Graph]) -> Floats:
        """Return the means and variances (2, graphs, units) that follow the last period's `mean` and `covariance`."""
        (rho, gamma, eta), identity, moments = self.estimates(theta)[1:], np.eye(mean.size), []
        for graph in graphs:
            means = graph.means_among(self.units.nodes).toarray()
            spillover, lagged = np.linalg.inv(identity - rho * means), gamma * identity + eta * means
            mean = spillover @ lagged @ mean
            covariance = spillover @ (lagged @ covariance @ lagged.T + np.exp(theta[0]) * identity) @ spillover.T
            moments.append([mean, covariance.diagonal()])
        return np.stack(moments, axis=1)
