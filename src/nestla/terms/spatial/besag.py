"""The intrinsic autoregression of Besag, York and Mollié (1991) stands alone or in BYM2 (Riebler et al. 2016)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, log_expit

from nestla.arguments import check_flag
from nestla.data.table import Table
from nestla.errors import CompilationError, plural
from nestla.formula.options import flag
from nestla.numerics.arrays import Floats
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.solver import Constraints, require_room_for_constraints
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.scales import Interval
from nestla.priors import PCBYM2Phi
from nestla.terms.base import Block
from nestla.terms.precisions.base import Scaled, Stacked
from nestla.terms.prior_covariance import PriorCovariance
from nestla.terms.spatial.areal import GraphBlock, GraphTerm
from nestla.terms.spatial.mixing_prior import MixingPrior
from nestla.terms.training import Training


@dataclass(frozen=True)
class Besag(GraphTerm):
    """A field in which neighbours differ by N(0, 1/precision), and each connected component sums to zero.

    With `scale`, the marginal variances of each component have a geometric mean of 1/precision (Sørbye and Rue 2014).
    An island is N(0, 1/precision).
    """

    precision: Setting = 1.0
    scale: bool = True

    functions = ("besag",)
    options: ClassVar = {**GraphTerm.options, "scale": flag}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag(self.scale, "scale")

    def bind_one(self, data: Training) -> Block:
        return BesagBlock(self, data)


@dataclass(frozen=True)
class BYM2(GraphTerm):
    """A scaled `Besag` field plus independent noise. The field has a share `phi` of the variance 1/precision."""

    precision: Setting = 1.0
    phi: Setting = 0.5

    functions = ("bym2",)
    estimated = ("precision", "phi")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.phi, f"The phi of '{self.name}'", 0, 1)

    def bind_one(self, data: Training) -> Block:
        return BYM2Block(self, data)


class IntrinsicField:
    """The structure D - W of a graph, with a sum-to-zero constraint on each component of two or more nodes."""

    def __init__(self, term: GraphTerm, scale: bool, parts: int = 1) -> None:
        """Build the structure for a term that has `parts` coefficients for each node."""
        weights = term.graph.undirected()
        self.degrees, size = weights.sum(axis=1), weights.shape[0]
        count, component = connected_components(weights, directed=False)
        _, firsts, sizes = np.unique(component, return_index=True, return_counts=True)
        linked = np.flatnonzero(sizes > 1)
        require_room_for_constraints(linked.size, parts * size, term.name)
        self.constraints = Constraints(
            sparse.csr_array((np.ones(size), (component, np.arange(size))))[linked], firsts[linked]
        )
        self.note = (
            f"The graph of '{term.name}' has {plural(size, 'node')} in {plural(count, 'piece')}, with "
            f"{plural(count - linked.size, 'island')}."
        )
        structure, rank = sparse.diags_array(self.degrees + (self.degrees == 0)) - weights, size - linked.size
        try:
            unscaled = PriorCovariance(size, Scaled(structure, rank, 0.0), np.zeros(1), self.constraints)
        except NotPositiveDefinite:
            raise CompilationError(
                f"The weights of the graph of '{term.name}' run from {weights.data.min():.3g} to "
                f"{weights.data.max():.3g}, and rounding hides some. Drop the negligible links, or rescale them all."
            ) from None
        log_scales = np.bincount(component, np.log(unscaled.diagonal())) / sizes if scale else np.zeros(count)
        self.matrix = sparse.diags_array(np.exp(log_scales)[component]) @ structure
        self.precision = Scaled(self.matrix, rank, unscaled.log_det + float(log_scales @ (sizes - 1)))


class BesagBlock(GraphBlock):
    def __init__(self, term: Besag, data: Training, advice_on_islands: str | None = None) -> None:
        """If `advice_on_islands` is given, an island is an error whose message ends with that advice."""
        super().__init__(term, data)
        field = IntrinsicField(term, term.scale)
        if advice_on_islands:
            self._refuse_islands(field.degrees, advice_on_islands)
        self.precision, self.constraints, self.notes = field.precision, field.constraints, [field.note]
        share = 0.25 if term.scale else 0.25 * float(np.median(field.matrix.diagonal()))
        self.parameters = (data.variance(term.precision, term.name, share),)


class BYM2Block(GraphBlock):
    """The block of a BYM2 term, whose coefficients are the independent noise and then the structured field.

    Users see their sum. They are kept apart because the precision of the sum is dense.
    """

    def __init__(self, term: BYM2, data: Training) -> None:
        super().__init__(term, data)
        field, nodes = IntrinsicField(term, scale=True, parts=2), self.size
        identity = sparse.eye_array(nodes, format="csr")
        self.size, self.notes, self.report = 2 * nodes, [field.note], sparse.hstack([identity, identity], format="csr")
        self.precision = Mixture([Scaled(identity, nodes, 0.0), field.precision])
        self.constraints = Constraints.joined(self.size, [(nodes, field.constraints)])
        phi = data.settings.bind(term.phi, f"phi({term.name})", Interval(0, 1), 0.0)
        if isinstance(phi.prior, PCBYM2Phi):
            phi = replace(phi, prior=MixingPrior(phi.prior, field.matrix, field.constraints, term.name))
        self.parameters = (data.variance(term.precision, term.name), phi)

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
