"""Penalised splines: `s(x)`, and the tensor product `te(x, z)` of which it is the simplest case."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.data.table import Table
from nestla.design.kernels import add_column_sums
from nestla.design.strips import Strip
from nestla.errors import CompilationError
from nestla.parameters.declared import ESTIMATE
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import PRECISION
from nestla.syntax.expressions import gives_factor
from nestla.syntax.options import Options, flag
from nestla.syntax.tree import Node, name
from nestla.terms.base import VAGUE_SD, Block, Term
from nestla.terms.margin import MAX_BASIS, OPTIONS, Axis, Margin
from nestla.terms.precision import Diagonal
from nestla.terms.random_effects import RandomEffects
from nestla.terms.training import Training
from nestla.terms.variables import FACTOR_FUNCTIONS, Covariate, Factor, underlying

MAX_COEFFICIENTS = 10_000
_DEFAULT_K = {"s": 20, "te": 5}
# A default basis doubles, up to this size, while the fit uses more than this share of it or leaves a pattern.
_CLEAR_PATTERN, _CELLS_PER_INTERVAL = 2.5, 12
_LARGEST_DEFAULT_K, _CRAMPED_SHARE = 160, 0.75


@dataclass(frozen=True)
class Smooth(Term):
    """A P-spline with a penalty for each margin, and one on what those leave free."""

    name: str
    margins: tuple[Margin, ...]
    by: Node | None = None
    double_penalty: bool = True

    functions = ("s", "te")

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        options = Options(call, (*OPTIONS, "by", "double_penalty"))
        if "bs" in options.given and options.given["bs"].value == "re":
            return RandomEffects.from_call(call, prefix)
        variables = ", ".join(node.text for node in call.positional)
        if not 1 <= len(call.positional) <= 4:
            raise call.error("A smooth takes from one to four covariates.")
        if call.function == "s" and len(call.positional) > 1:
            raise call.error(f"s() takes one covariate. For a surface write te({variables}).")
        by = options.given.get("by")
        by = name(str(by.value)) if by and by.kind == "string" else by
        return cls(
            f"{prefix}{call.function}({variables})" + (f":{underlying(by).text}" if by else ""),
            Margin.from_options(options, _DEFAULT_K[str(call.function)]),
            by,
            options.get("double_penalty", flag, True),
        )

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(underlying(node) for node in (*(margin.node for margin in self.margins), self.by) if node)

    def factor_needing_means(self, table: Table) -> Node | None:
        is_factor = self.by and (self.by.function in FACTOR_FUNCTIONS or gives_factor(self.inputs[-1], table))
        return self.by if is_factor else None

    def bind(self, data: Training) -> Block | None:
        axes = [axis for margin in self.margins if (axis := Axis.learn(margin, data, self.name))]
        return SmoothBlock(self, axes, data) if axes else None


class SmoothBlock(Block):
    """The coefficients are those of the margins' spectra, in which every penalty is diagonal.

    A factor `by` repeats them for each level, with parameters of its own.
    """

    role = "smooth"

    def __init__(self, term: Smooth, axes: Sequence[Axis], data: Training) -> None:
        self.name, self._term, self._axes = term.name, term, axes
        self._factor = self._multiplier = None
        if term.by and term.factor_needing_means(data.observed):
            self._factor = Factor.learn(term.by, data)
            self.closed_factors = [self._factor]
        elif term.by:
            self._multiplier = Covariate.learn(term.by, data)
        self._curves = [f"{self.name}[{level}]" for level in self._factor.labels()] if self._factor else [self.name]
        self._raw_size = math.prod(axis.spline.size for axis in axes)
        self.basis_size = math.prod(axis.k for axis in axes)
        self._check_size()

        spectra = [axis.spectrum() for axis in axes]
        vectors = reduce(np.kron, [spectrum.vectors for spectrum in spectra])
        penalties = np.reshape(np.meshgrid(*(s.penalties for s in spectra), indexing="ij"), (len(axes), -1))
        if self._multiplier:
            self.basis = [vectors / (math.hypot(*data.moments(self._multiplier.expression)) or 1)]
        else:
            # Penalties ignore a constant, so subtracting each function's mean leaves them diagonal.
            vectors, penalties = vectors[:, 1:], penalties[:, 1:]
            self.basis = [vectors - means @ vectors for means in self._mean_rows(data)]
        self.size = len(self._curves) * vectors.shape[1]
        self._set_prior(penalties, data)

    def _check_size(self) -> None:
        size = self.basis_size
        if size > MAX_BASIS or size * len(self._curves) > MAX_COEFFICIENTS:
            raise CompilationError(
                f"{self.name} would have {len(self._curves):,} × {size:,} coefficients. The limits "
                f"are {MAX_BASIS:,} for one curve or surface and {MAX_COEFFICIENTS:,} for a term. "
                "Give a smaller k."
            )

    def _mean_rows(self, data: Training) -> Floats:
        """The mean of the raw basis over the rows of each curve."""

        def column_sums(rows: Table, counts: Floats) -> Floats:
            sums = np.zeros(len(self._curves) * self._raw_size)
            for first, values in self.encode(rows):
                add_column_sums(values.shape[1], values.reshape(-1), np.asarray(first), counts, sums)
            return sums

        sums = data.sum(column_sums).reshape(len(self._curves), -1)
        return sums / sums.sum(axis=1, keepdims=True)  # B-splines add up to one

    def _set_prior(self, penalties: Floats, data: Training) -> None:
        is_free = ~penalties.any(axis=0)
        parts = {
            f", {axis.covariate.name}" if len(self._axes) > 1 else "": part
            for axis, part in zip(self._axes, penalties, strict=True)
            if part.any()
        }
        if self._term.double_penalty and parts and is_free.any():
            parts[", null"] = is_free * 1.0
        else:
            self.flat = np.flatnonzero(np.tile(is_free, len(self._curves)))
        self.parameters = tuple(
            self._smoothing_parameter(f"lambda({curve}{suffix})", part, part @ is_free > 0, data)
            for curve in self._curves
            for suffix, part in parts.items()
        )
        per_curve = np.reshape(list(parts.values()), (len(parts), is_free.size))
        self.precision = Diagonal(np.kron(np.eye(len(self._curves)), per_curve) if self._factor else per_curve)
        self.notes = [
            self._describe(axis) for axis in self._axes if axis.k < axis.margin.k and not axis.margin.k_is_given
        ]

    def _smoothing_parameter(self, name: str, penalty: Floats, is_null: bool, data: Training) -> Parameter:
        """It starts where penalty and data weigh the same, a third of the way up the spectrum.

        It never gets vaguer there than the prior of a fixed effect, which keeps H well conditioned.
        """
        rough = np.sort(penalty[penalty > 0])
        middle = rough[rough.size // 3]
        typical = 0.25 * data.unit**2 if is_null else middle * len(self._curves) / data.information
        parameter = data.settings.bind(ESTIMATE, name, PRECISION, math.log(typical))
        parameter = replace(parameter, marginal_share=float((1 / rough).sum() / penalty.size))
        if not is_null:
            parameter = replace(parameter, rough=math.log(rough[int(0.9 * rough.size)] * data.unit**2 / rough.size))
        return parameter.within(high=math.log(middle * (VAGUE_SD * data.unit) ** 2))

    def _describe(self, axis: Axis) -> str:
        outcome = "is linear in it" if axis.k == 2 else f"has a basis of k={axis.k} in it"
        joined = " once its ends are joined (give period= if they should not be)" * (
            axis.margin.is_cyclic and not axis.margin.period
        )
        return f"'{axis.covariate.name}' has {axis.supported} values{joined}, so {self.name} {outcome}."

    def encode(self, table: Table) -> list[Strip]:
        """A strip along the last margin, for each combination of the other margins' functions."""
        *outer, last = self._axes
        first, values = last.spline.evaluate(last.covariate.values(table))
        if self._factor:
            first += self._factor.codes(table) * self._raw_size
        if self._multiplier:
            values *= self._multiplier.values(table)[:, None]
        strips, stride = [Strip(first, values)], last.spline.size
        for axis in reversed(outer):
            first, values = axis.spline.evaluate(axis.covariate.values(table))
            strips = [
                Strip(strip.first + (first + j) * stride, strip.values * values[:, j, None])
                for j in range(values.shape[1])
                for strip in strips
            ]
            stride *= axis.spline.size
        return strips

    def labels(self) -> list[str]:
        return [str(index) for index in range(1, self.size + 1)]

    def coefficient_names(self) -> list[str]:
        return [f"{curve}.{index + 1}" for curve in self._curves for index in range(self.size // len(self._curves))]

    def parts(self) -> dict[str, slice]:
        each = self.size // len(self._curves)
        return {curve: slice(index * each, (index + 1) * each) for index, curve in enumerate(self._curves)}

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        return []  # it is routine for a smooth, and the edf show it

    def enlarged(self, edf: Floats, table: Table, scores: Callable[[], Floats]) -> Term | None:
        axis = self._axes[0]
        k = min(2 * axis.k, axis.supported)
        if len(self._term.margins) > 1 or axis.margin.k_is_given or k == axis.k:
            return None
        if k > _LARGEST_DEFAULT_K or k * len(self._curves) > MAX_BASIS:
            return None
        used = max(edf[part].mean() for part in self.parts().values())
        is_cramped = used > _CRAMPED_SHARE or self._residual_pattern(table, scores()) > _CLEAR_PATTERN
        return replace(self._term, margins=(replace(axis.margin, k=k),)) if is_cramped else None

    def _residual_pattern(self, table: Table, scores: Floats) -> float:
        """A z-score for neighbouring stretches of the covariate erring the same way, as they do under a
        wave too fine.
        """
        axis = self._axes[0]
        cell, cells = axis.spline.cells(axis.covariate.values(table), _CELLS_PER_INTERVAL)
        if self._factor:
            cell += cells * self._factor.codes(table)
        sums = np.bincount(cell, scores * self._multiplier.values(table) if self._multiplier else scores)
        sums = sums[np.bincount(cell) > 0]
        products = sums[1:] * sums[:-1]
        return float(products.sum() / np.linalg.norm(products))
