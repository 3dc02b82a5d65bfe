"""A smooth can be constrained to be monotone, convex or concave, by giving a spline positive slopes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nestla.data.source import Ranked
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.options import Options, whole, word
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require_shape
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.smooths.axis import varying_covariate
from nestla.terms.smooths.blocks import MonotoneBlock
from nestla.terms.smooths.bspline import choose_breaks, quantile_breaks
from nestla.terms.smooths.roughness import Roughness, Wiggle
from nestla.terms.smooths.smoothing import read_by, smooth_name
from nestla.terms.training import Training
from nestla.terms.variables import Covariate, Factor, declared_factors, is_factor, underlying
from nestla.terms.view import Dimension

# The sign of each shape, and how many times it integrates a positive function
_SHAPES = {"monotone_increasing": (1, 1), "monotone_decreasing": (-1, 1), "convex": (1, 2), "concave": (-1, 2)}
# The default basis size. A larger one follows sharper bends, but the design is dense, so every row pays for it.
_DEFAULT_K = 20
# The largest size that a formula may ask for, for the same reason.
_LARGEST_K = 200
# The prior sd of the mean log slope. The likelihood levels off as the slopes vanish, so a vaguer prior would shrink
# less but leave the posterior far from normal.
_LEVEL_SD = 3.0


@dataclass(frozen=True)
class ShapedSmooth(Term):
    """The term `s(x, shape=...)`."""

    name: str
    covariate: Node
    shape: str
    k: int = _DEFAULT_K
    by: Node | None = None

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        options = Options(call, ("shape", "k", "knots", "by"))
        options.exclusive("k", "knots")
        if call.function != "s" or len(call.positional) != 1:
            raise call.error("A shape needs s() of one covariate.")
        k = options.get("k", whole(2, _LARGEST_K), options.get("knots", whole(0, _LARGEST_K), _DEFAULT_K - 2) + 2)
        return cls(
            smooth_name(options, prefix),
            call.positional[0],
            options.get("shape", word(_SHAPES), ""),
            k,
            read_by(options),
        )

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(underlying(node) for node in (self.covariate, self.by) if node)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return declared_factors(self.by)

    def factor_needing_means(self, table: Table) -> Node | None:
        if self.by and not is_factor(self.by, table):
            raise CompilationError(f"With a shape, by= must be a factor. For levels write by=C({self.by.text}).")
        return self.by

    def bind(self, data: Training) -> Block | None:
        found = varying_covariate(self.covariate, data, self.name)
        return ShapedBlock.learn(self, *found, data) if found else None


class ShapedBlock(MonotoneBlock):
    """The block of ±M(x) for an increasing spline M, or of ±∫M plus a free slope. The free slopes come last."""

    def __init__(
        self,
        term: ShapedSmooth,
        covariate: Covariate,
        spline: MonotoneSpline,
        factor: Factor | None,
        roughness: Roughness,
        slope: float,
        means: Floats,
    ) -> None:
        """Build the block, subtracting `means` (curves, functions) from the functions to centre each curve."""
        super().__init__(term.name, spline, factor, roughness, slope)
        self.covariate, self.means, (self._sign, self._integrals) = covariate, means, _SHAPES[term.shape]
        curves, self._bounded, self._range = len(self._curves), self.size, spline.knots[-1] - spline.knots[0]
        require_shape(means, curves, spline.size + self._integrals - 1)
        if self._integrals == 2:
            self.flat, self.size = self.size + np.arange(curves), self.size + curves
            self.basis = [np.eye(self.size)]

    @classmethod
    def learn(cls, term: ShapedSmooth, covariate: Covariate, distinct: Ranked, data: Training) -> Self:
        knots, integrals = choose_breaks(distinct, min(term.k, len(distinct)) - 1), _SHAPES[term.shape][1]
        spline = MonotoneSpline(knots, float(quantile_breaks(distinct, 2)[1]))
        total_rise = np.ptp(spline.functions(np.append(knots, spline.anchor), integrals).sum(axis=1))
        roughness = Roughness.of(term.name, spline.size, Wiggle(), data.settings, _LEVEL_SD)
        factor = Factor.learn(term.by, data) if term.by else None
        curves = len(factor.levels) if factor else 1
        uncentred = np.zeros((curves, spline.size + integrals - 1))
        block = cls(term, covariate, spline, factor, roughness, data.unit / total_rise, uncentred)

        def sums(rows: Table, counts: Floats) -> Floats:
            membership = np.equal.outer(np.arange(curves), np.broadcast_to(block._curve_of(rows), len(rows))) * counts
            return np.column_stack([membership.sum(axis=1), membership @ block._functions(rows)])

        totals = data.sum(sums)
        block.means = totals[:, 1:] / totals[:, :1]
        return block

    def _functions(self, table: Table) -> Floats:
        """Return the uncentred design (n, functions) within each row's own curve."""
        x = self.covariate.values(table)
        functions = self._sign * self.spline.functions(x, self._integrals)
        return (
            functions if self._integrals == 1 else np.column_stack([functions, (x - self.spline.anchor) / self._range])
        )

    def encode(self, table: Table) -> list[Strip]:
        curve, width = self._curve_of(table), self.spline.size
        centred = self._functions(table) - self.means[curve]
        return [Strip(curve * width, centred[:, :width]), Strip(curve + self._bounded, centred[:, width:])][
            : self._integrals
        ]

    def coefficient_names(self) -> list[str]:
        return super().coefficient_names() + [f"{curve}.slope" for curve in self._curves[: self.flat.size]]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return [factor.dimension() for factor in self.closed_factors] + [self.covariate.dimension(self.spline.knots)]
