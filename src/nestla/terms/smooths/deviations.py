"""The term `s(x, f, bs="sz")` gives each level of a factor a curve, and the curves add up to zero at every x."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.options import Options, flag
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, Term
from nestla.terms.contrasts import CONTRASTS
from nestla.terms.precisions.base import Diagonal
from nestla.terms.smooths.axis import Axis, learn_axis
from nestla.terms.smooths.blocks import PenalisedBlock
from nestla.terms.smooths.margin import MAX_BASIS, OPTIONS, Margin, read_single
from nestla.terms.smooths.smoothing import smooth_name, smoothing_parameter
from nestla.terms.training import Training
from nestla.terms.variables import Factor, declared_factors, is_factor, underlying
from nestla.terms.view import Dimension

# The basis size of each curve. More functions follow finer detail, and every level pays for them.
_DEFAULT_K = 10


@dataclass(frozen=True)
class Deviations(Term):
    """The levels' deviations from their mean curve. They share a smoothing parameter, and their heights are free."""

    name: str
    margin: Margin
    factor: Node
    double_penalty: bool = True

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        options = Options(call, (*OPTIONS, "double_penalty"))
        if not 2 <= len(call.positional) <= 5:
            raise call.error("bs='sz' takes from one to four covariates and a factor, as in s(x, f, bs='sz').")
        *covariates, factor = call.positional
        underlying(factor)
        margin = read_single(options, covariates, _DEFAULT_K, None)
        return cls(smooth_name(options, prefix), margin, factor, options.get("double_penalty", flag, True))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(map(underlying, (*self.margin.nodes, self.factor)))

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return declared_factors(*self.margin.nodes, self.factor)

    def bind(self, data: Training) -> Block | None:
        """Take the factor from any place among the arguments, as mgcv does. If none holds labels, it is the last."""
        nodes = (*self.margin.nodes, self.factor)
        group, *others = [node for node in nodes if is_factor(node, data.observed.head)] or [self.factor]
        if others:
            raise CompilationError(f"{self.name} takes one factor, so '{others[0].text}' must hold numbers.")
        margin = replace(self.margin, nodes=tuple(node for node in nodes if node is not group))
        factor, axis = Factor.learn(group, data), learn_axis(margin, data, self.name)
        return DeviationsBlock.learn(self, axis, factor, data) if axis and len(factor.levels) > 1 else None


class DeviationsBlock(PenalisedBlock):
    """The block of deviations. Its coefficients are a curve for each of the orthonormal contrasts among the levels."""

    def __init__(
        self, name: str, axis: Axis, factor: Factor, vectors: Floats, penalties: Floats, parameters: Sequence[Parameter]
    ) -> None:
        """Take each curve's functions `vectors` (raw columns, k), and the diagonals (m, k) of their `penalties`."""
        require_shape(vectors, axis.size, axis.k)
        require_shape(penalties, len(parameters), axis.k)
        require(1 < (count := len(factor.levels)) <= 1 + MAX_BASIS // axis.k, "it has too few or too many levels")
        self.name, self.axis, self.factor, self.closed_factors = name, axis, factor, [factor]
        self.vectors, self.penalties, self.parameters = vectors, penalties, tuple(parameters)
        self.basis_size, self.size, self.notes = axis.k, axis.k * (count - 1), axis.notes(name)
        contrasts = CONTRASTS["helmert"].matrix(count)
        self.basis = [np.kron(contrasts / np.linalg.norm(contrasts, axis=0), vectors)]
        self.flat = np.flatnonzero(np.tile(~penalties.any(axis=0), count - 1))
        self.precision = Diagonal(np.tile(penalties, count - 1))

    @classmethod
    def learn(cls, term: Deviations, axis: Axis, factor: Factor, data: Training) -> Self:
        if (size := axis.k * (len(factor.levels) - 1)) > MAX_BASIS:
            raise CompilationError(
                f"{term.name} would have {size:,} coefficients, and the limit is {MAX_BASIS:,}. Give a smaller k, or "
                "use random curves, bs='fs'."
            )
        vectors, penalties = axis.spectrum()
        is_free = (penalties == 0) & (np.arange(axis.k) > 0)
        parts = {"": penalties} if penalties.any() else {}
        if term.double_penalty and parts and is_free.any():
            parts[", null"] = is_free * 1.0
        parameters = [
            smoothing_parameter(f"lambda({term.name}{suffix})", part, bool(suffix), len(factor.levels), data)
            for suffix, part in parts.items()
        ]
        return cls(term.name, axis, factor, vectors, np.reshape(list(parts.values()), (-1, axis.k)), parameters)

    def encode(self, table: Table) -> list[Strip]:
        first, values = self.axis.evaluate(table)
        return [Strip(first + self.factor.codes(table) * self.axis.size, values)]

    def coefficient_names(self) -> list[str]:
        return [f"{self.name}.{label}" for label in self.labels()]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [self.factor.dimension(), *self.axis.dimensions()]
