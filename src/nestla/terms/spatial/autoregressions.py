"""These are the proper autoregressions on a graph: conditional (Besag 1974) and simultaneous (Whittle 1954)."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
from scipy import sparse

from nestla.formula.tree import Node
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import CORRELATION, Interval
from nestla.terms.base import Block
from nestla.terms.precisions.factorised import PowerSeries, SharedPattern
from nestla.terms.spatial.areal import GraphBlock, GraphTerm, learn_areas, refuse_islands
from nestla.terms.spatial.graph import Graph
from nestla.terms.training import Training


@dataclass(frozen=True)
class ProperCAR(GraphTerm):
    """Given the rest, a node's mean is `rho` times that of its neighbours: Q = precision · (D - rho W).

    W holds the weights of the links, and D its row sums. There can be no islands. `rho` lies between 1 and the
    reciprocal of the lowest eigenvalue of D⁻¹W.
    """

    rho: Setting
    precision: Setting = 1.0

    functions = ("proper_car",)
    estimated = ("precision", "rho")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.rho, f"The rho of '{self.name}'", -np.inf)  # its range depends on the graph

    def bind_one(self, data: Training) -> Block:
        return ProperCARBlock.learn(self, data)


@dataclass(frozen=True)
class SAR(GraphTerm):
    """Each node is `rho` times the weighted mean of those that it lists, plus N(0, 1/precision) noise.

    The graph is directed, and in a table of edges the second column influences the first. The precision matrix is
    `precision · (I - rho W)ᵀ(I - rho W)`, where the rows of the weights W are scaled to sum to 1.
    """

    rho: Setting
    precision: Setting = 1.0

    functions = ("sar",)
    estimated = ("precision", "rho")
    is_directed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.rho, f"The rho of '{self.name}'", -1, 1)

    def bind_one(self, data: Training) -> Block:
        return SARBlock.learn(self, data)


class ProperCARBlock(GraphBlock):
    def __init__(self, name: str, graph: Graph, expression: Node, variance: Parameter, rho: Parameter) -> None:
        super().__init__(name, graph, expression, variance, rho)
        self.precision = PowerSeries(_degrees_and_links(graph), (0, 1), rho)

    @classmethod
    def learn(cls, term: ProperCAR, data: Training) -> Self:
        expression, degrees = learn_areas(term, data), term.graph.undirected().sum(axis=1)
        refuse_islands(term, degrees, "Link them, or use a Besag or BYM2 effect.")
        is_always_valid = isinstance(term.rho, Real) and -1 < float(term.rho) < 1
        scale = CORRELATION if is_always_valid else Interval(_lowest_rho(_degrees_and_links(term.graph)), 1)
        rho = data.settings.bind(term.rho, f"rho({term.name})", scale, scale.working(0.5))
        variance = data.variance(term.precision, term.name, 0.25 * float(np.median(degrees)))
        return cls(term.name, term.graph, expression, variance, rho)


def _degrees_and_links(graph: Graph) -> SharedPattern:
    """Return the matrices D and -W."""
    weights = graph.undirected()
    return SharedPattern([sparse.diags_array(weights.sum(axis=1)), -weights])


def _lowest_rho(matrices: SharedPattern) -> float:
    """Return the lowest rho for which D - rho W is positive definite, by bisection.

    Its reciprocal is the smallest eigenvalue of D⁻¹W, which lies in [-1, 0).
    """

    def is_below_every_eigenvalue(value: float) -> bool:
        try:
            matrices.factorise(np.array([1, 1 / value]))
        except NotPositiveDefinite:
            return False
        return True

    low, high = -1 + 1e-9, 0.0
    if not is_below_every_eigenvalue(low):  # a component is bipartite, as a grid is
        return -1.0
    while high - low > 1e-8:
        middle = (low + high) / 2
        low, high = (middle, high) if is_below_every_eigenvalue(middle) else (low, middle)
    return 1 / low


class SARBlock(GraphBlock):
    def __init__(self, name: str, graph: Graph, expression: Node, variance: Parameter, rho: Parameter) -> None:
        super().__init__(name, graph, expression, variance, rho)
        means = graph.means_among(graph.nodes)
        matrices = SharedPattern([sparse.eye_array(self.size), -(means + means.T), means.T @ means])
        self.precision = PowerSeries(matrices, (0, 1, 2), rho)

    @classmethod
    def learn(cls, term: SAR, data: Training) -> Self:
        expression = learn_areas(term, data)
        rho = data.settings.bind(term.rho, f"rho({term.name})", CORRELATION, CORRELATION.working(0.5))
        return cls(term.name, term.graph, expression, data.variance(term.precision, term.name), rho)
