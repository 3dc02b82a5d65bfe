"""The intrinsic autoregression of Besag, York and Mollié (1991) stands alone or in BYM2 (Riebler et al. 2016)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit

from nestla.arguments import check_flag
from nestla.data.table import Table
from nestla.errors import CompilationError, plural
from nestla.formula.options import flag
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require_shape
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Constraints, require_room_for_constraints
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Interval
from nestla.priors import PCBYM2Phi
from nestla.terms.base import Block
from nestla.terms.precisions.base import Scaled, Stacked
from nestla.terms.prior_covariance import PriorCovariance
from nestla.terms.spatial.areal import GraphBlock, GraphTerm, learn_areas, refuse_islands
from nestla.terms.spatial.graph import Graph
from nestla.terms.spatial.mixing_prior import MixingPrior
from nestla.terms.training import Training


@dataclass(frozen=True)
class Besag(GraphTerm):
    """A field in which neighbours differ by N(0, 1/precision), and each connected component sums to zero.

    With `scale`, the marginal variances of each component have a geometric mean of 1/precision (Sørbye and Rue 2014).
    An island is N(0, 1/precision).

    The precision matrix is `precision · (D - W)` before scaling, where W holds the weights of the links and D its row
    sums. Nodes sort as strings, but a formula reports numbered areas in the order of their numbers.
    """

    precision: Setting = 1.0
    scale: bool = True

    functions = ("besag",)
    options: ClassVar = {**GraphTerm.options, "scale": flag}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag(self.scale, "scale")

    def bind_one(self, data: Training) -> Block:
        return BesagBlock.learn(self, data)


@dataclass(frozen=True)
class BYM2(GraphTerm):
    """A scaled `Besag` field plus independent noise. The field has a share `phi` of the variance 1/precision.

    The labels hold the total effect, and `latent_marginals("<name>.structured")` is the Besag field at that
    `precision`. `PCBYM2Phi` is the usual prior of `phi`.
    """

    precision: Setting = 1.0
    phi: Setting = 0.5

    functions = ("bym2",)
    estimated = ("precision", "phi")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.phi, f"The phi of '{self.name}'", 0, 1)

    def bind_one(self, data: Training) -> Block:
        return BYM2Block.learn(self, data)


class IntrinsicField:
    """The structure D - W of a graph, with a sum-to-zero constraint on each component of two or more nodes."""

    def __init__(self, term: str, graph: Graph, scaling: Floats, log_det: float, parts: int = 1) -> None:
        """Multiply the structure's rows by `scaling` (nodes,), which gives it the log determinant `log_det`.

        The term has `parts` coefficients for each node.
        """
        self.graph, self.scaling, self.log_det, weights = graph, scaling, log_det, graph.undirected()
        self.degrees, size = weights.sum(axis=1), weights.shape[0]
        require_shape(scaling, size)
        count, self._component = sparse.csgraph.connected_components(weights, directed=False)
        _, firsts, self._sizes = np.unique(self._component, return_index=True, return_counts=True)
        linked = np.flatnonzero(self._sizes > 1)
        require_room_for_constraints(linked.size, parts * size, term)
        self.constraints = Constraints(
            sparse.csr_array((np.ones(size), (self._component, np.arange(size))))[linked], firsts[linked]
        )
        self.note = (
            f"The graph of '{term}' has {plural(size, 'node')} in {plural(count, 'piece')}, with "
            f"{plural(count - linked.size, 'island')}."
        )
        self.matrix = sparse.diags_array(scaling) @ (sparse.diags_array(self.degrees + (self.degrees == 0)) - weights)
        self.precision = Scaled(self.matrix, size - linked.size, log_det)

    @classmethod
    def learn(cls, term: GraphTerm, scale: bool, parts: int = 1) -> Self:
        size = len(term.graph.nodes)
        plain = cls(term.name, term.graph, np.ones(size), 0.0, parts)
        try:
            unscaled = PriorCovariance(size, plain.precision, np.zeros(1), plain.constraints)
        except NotPositiveDefinite:
            weights = term.graph.weights.data
            raise CompilationError(
                f"The weights of the graph of '{term.name}' run from {weights.min():.3g} to "
                f"{weights.max():.3g}, and rounding hides some. Drop the negligible links, or rescale them all."
            ) from None
        component, sizes = plain._component, plain._sizes
        log_scales = np.bincount(component, np.log(unscaled.diagonal())) / sizes if scale else np.zeros(sizes.size)
        log_det = unscaled.log_det + float(log_scales @ (sizes - 1))
        return cls(term.name, term.graph, np.exp(log_scales)[component], log_det, parts)


class BesagBlock(GraphBlock):
    def __init__(self, name: str, expression: Node, field: IntrinsicField, variance: Parameter) -> None:
        super().__init__(name, field.graph, expression, variance)
        self.scaling, self.log_det, self.notes = field.scaling, field.log_det, [field.note]
        self.precision, self.constraints = field.precision, field.constraints

    @classmethod
    def learn(cls, term: Besag, data: Training, advice_on_islands: str | None = None) -> Self:
        """Learn the block. If `advice_on_islands` is given, an island is an error that ends with that advice."""
        expression, field = learn_areas(term, data), IntrinsicField.learn(term, term.scale)
        if advice_on_islands:
            refuse_islands(term, field.degrees, advice_on_islands)
        share = 0.25 if term.scale else 0.25 * float(np.median(field.matrix.diagonal()))
        return cls(term.name, expression, field, data.variance(term.precision, term.name, share))


class BYM2Block(GraphBlock):
    """The block of a BYM2 term, whose coefficients are the independent noise and then the structured field.

    Users see their sum. They are kept apart because the precision of the sum is dense.
    """

    is_indicator = False

    def __init__(self, name: str, expression: Node, field: IntrinsicField, variance: Parameter, phi: Parameter) -> None:
        super().__init__(name, field.graph, expression, variance, phi)
        self.scaling, self.log_det, nodes = field.scaling, field.log_det, self.size
        identity = sparse.eye_array(nodes, format="csr")
        self.size, self.notes, self.report = 2 * nodes, [field.note], sparse.hstack([identity, identity], format="csr")
        self.precision = Mixture([Scaled(identity, nodes, 0.0), field.precision])
        self.constraints = Constraints.joined(self.size, [(nodes, field.constraints)])

    @classmethod
    def learn(cls, term: BYM2, data: Training) -> Self:
        expression, field = learn_areas(term, data), IntrinsicField.learn(term, scale=True, parts=2)
        phi = data.settings.bind(term.phi, f"phi({term.name})", Interval(0, 1), 0.0)
        if isinstance(phi.prior, PCBYM2Phi):
            phi = replace(phi, prior=MixingPrior.learn(phi.prior, field.matrix, field.constraints, term.name))
        return cls(term.name, expression, field, data.variance(term.precision, term.name), phi)

    def encode(self, table: Table) -> list[Strip]:
        [noise] = super().encode(table)
        return [noise, noise._replace(first=noise.first + self.label_count)]

    def label_design(self, design: Floats) -> Floats:
        return design[:, : self.label_count]

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        if name != "structured":
            return None
        nodes = self.label_count
        return sparse.eye_array(nodes, self.size, k=nodes, format="csr") / math.sqrt(expit(theta[1]))


class Mixture(Stacked):
    """The precision of two runs that share a variance, the second taking φ of it. θ is (log variance, logit φ)."""

    def log_variances(self, theta: Floats) -> tuple[Floats, Floats]:
        signs = np.array([-1.0, 1.0])
        return theta[0] + log_expit(signs * theta[1]), np.stack([np.ones(2), signs * expit(-signs * theta[1])])
