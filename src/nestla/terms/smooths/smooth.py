"""These are the penalised splines `s(x)`, and the tensor products `te(x, z)` and `ti(x, z)` (Wood 2006)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError
from nestla.formula.expressions import evaluate
from nestla.formula.options import Options, flag
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.design.kernels import add_column_sums
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, Term
from nestla.terms.precisions.base import Diagonal, LocalDiagonal
from nestla.terms.random.random_effects import RandomEffects
from nestla.terms.smooths.axis import Axis, Curve, learn_axis
from nestla.terms.smooths.blocks import CurvesBlock, curve_names
from nestla.terms.smooths.deviations import Deviations
from nestla.terms.smooths.factor_smooth import FactorSmooth
from nestla.terms.smooths.margin import MAX_BASIS, OPTIONS, Margin, read_basis, read_product, read_single
from nestla.terms.smooths.shaped import ShapedSmooth
from nestla.terms.smooths.smoothing import read_by, smooth_name, smoothing_parameter
from nestla.terms.training import Training
from nestla.terms.variables import Factor, Multiplier, declared_factors, is_factor, underlying
from nestla.terms.view import Dimension

# The most coefficients in a term. More are nearly always a mistake, and would take minutes to factorise.
MAX_COEFFICIENTS = 10_000
# The first basis size of each margin. A larger one needs fewer refits, and slows every fit that did not need it.
_DEFAULT_K = {"s": 20, "te": 5, "ti": 5}
_OTHER_TERMS: dict[str, type[Term]] = {"re": RandomEffects, "fs": FactorSmooth, "sz": Deviations}
# The basis size of a smooth with no penalty, which is mgcv's. It never grows, since every function costs a whole df.
_UNPENALISED_K = {"s": 10, "te": 5, "ti": 5}
# A default basis doubles up to this size. A larger one follows finer detail, at a cost that grows as its cube.
_LARGEST_DEFAULT_K = 160
# The same for all the coefficients of a product. Twice as many would take some seconds for each fit.
_LARGEST_DEFAULT_PRODUCT = 500
# A margin doubles if its edf exceed this share of its size. A lower share leaves less bias, and refits more often.
_MOST_USED_SHARE = 0.75
# It also doubles if the residuals' autocorrelation has a z-score above this, which trades the same two things.
_CLEAR_PATTERN = 2.5
# Under overdispersion a basis is cut to this many functions for each degree of freedom that the quasi-likelihood
# supports. More leave less bias, and fit more noise.
_ROOM = 2.0
# It is never cut below this size, which can still follow a peak.
_SMALLEST_DEFAULT_K = 5
# Residuals are summed in this many cells between two knots. More cells see finer waves, but each sum is noisier.
_CELLS_PER_INTERVAL = 12
# A product in a row costs as much as this many units of the cube of the dense border's size. A higher value keeps more
# terms of a factor `by` in that border, where their rows are quicker and their factorisation is slower.
_ROW_COST = 15
# Up to this many coefficients always stay there, where the search also has their exact information.
_SMALL_TERM = 300


@dataclass(frozen=True)
class Smooth(Term):
    """A spline with a penalty for each margin, and one on their joint null space (Marra and Wood 2011)."""

    name: str
    margins: tuple[Margin, ...]
    by: Node | None = None
    double_penalty: bool = True
    is_interaction: bool = False  # whether the margins' main effects are left out, as in ti()
    is_penalised: bool = True

    functions = tuple(_DEFAULT_K)

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        if any(arg.kind == "keyword" and arg.value == "shape" for arg in call.args):
            return ShapedSmooth.from_call(call, prefix)
        options = Options(call, (*OPTIONS, "by", "double_penalty", "shape", "fx"))
        is_penalised = not options.get("fx", flag, False)
        default_k = (_DEFAULT_K if is_penalised else _UNPENALISED_K)[str(call.function)]
        basis = read_basis(options) if call.function == "s" else None
        if basis in _OTHER_TERMS:
            return _OTHER_TERMS[basis].from_call(call, prefix)
        if not 1 <= len(call.positional) <= 4:
            raise call.error("A smooth takes from one to four covariates.")
        margins = (
            (read_single(options, call.positional, default_k, basis),)
            if call.function == "s"
            else read_product(options, default_k)
        )
        double_penalty = options.get("double_penalty", flag, True)
        name, is_interaction = smooth_name(options, prefix), call.function == "ti"
        return cls(name, margins, read_by(options), double_penalty, is_interaction, is_penalised)

    @property
    def inputs(self) -> tuple[Node, ...]:
        nodes = (node for margin in self.margins for node in margin.nodes)
        return tuple(underlying(node) for node in (*nodes, self.by) if node)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return declared_factors(self.by)

    def factor_needing_means(self, table: Table) -> Node | None:
        return self.by if self.by and is_factor(self.by, table) else None

    def gives_differences(self, table: Table) -> bool:
        """Return whether `by` is an ordered factor, whose first level has no curve, as in mgcv. `C()` has no order."""
        by = self.factor_needing_means(table)
        return bool(by and by.function != "C" and evaluate(underlying(by), table).kind == "ordered")

    def bind(self, data: Training) -> Block | None:
        is_alone = len(self.margins) == 1
        axes = [axis for margin in self.margins if (axis := learn_axis(margin, data, self.name, is_alone))]
        # An interaction vanishes if any of its margins is constant.
        return (
            SmoothBlock.learn(self, axes, data)
            if len(axes) >= (len(self.margins) if self.is_interaction else 1)
            else None
        )


class SmoothBlock(CurvesBlock):
    """The block of a smooth. Its coefficients multiply the margins' spectra, in which every penalty is diagonal.

    A factor `by` repeats them for each level, with smoothing parameters of its own.
    """

    def __init__(
        self,
        term: Smooth,
        axes: Sequence[Axis],
        factor: Factor | None,
        multiplier: Multiplier | None,
        functions: Sequence[Floats],
        penalties: Floats,
        parameters: Sequence[Parameter],
        first_level: int = 0,
        is_sparse: bool = False,
    ) -> None:
        """Take each curve's `functions` (raw columns, k), and the diagonals (j, k) of its `penalties`.

        Each curve has j of the `parameters`. A function that no penalty covers is flat. If the block `is_sparse`, a row
        holds the functions of its own curve, and H has a small block for each. Otherwise it holds the raw columns.
        """
        super().__init__(term.name, factor, first_level)
        curves, self._run = len(self._curves), penalties.shape[1]
        require(len(functions) == curves and self._run, "each curve needs a basis")
        require(len(parameters) == curves * len(penalties), "each penalty of each curve needs a smoothing parameter")
        require(not is_sparse or factor is not None, "only the curves of a factor can be sparse")
        for own in functions:
            require_shape(own, math.prod(axis.size for axis in axes), self._run)
        self._term, self.axes, self.multiplier = term, axes, multiplier
        self.functions, self.penalties, self.parameters = functions, penalties, tuple(parameters)
        self.is_sparse, self.basis = is_sparse, () if is_sparse else functions
        self.size, self.basis_size = curves * self._run, math.prod(axis.k for axis in axes)
        self.flat = np.flatnonzero(np.tile(~penalties.any(axis=0), curves))
        parts = np.kron(np.eye(curves), penalties) if factor else penalties
        self.precision = LocalDiagonal(parts) if is_sparse else Diagonal(parts)
        self.notes = [note for axis in axes for note in axis.notes(self.name)]

    @classmethod
    def learn(cls, term: Smooth, axes: Sequence[Axis], data: Training) -> Self:
        by_factor = term.factor_needing_means(data.observed.head)
        factor = Factor.learn_unless_quantity(by_factor, data) if by_factor else None
        if by_factor and not factor:
            raise DataContractError(
                f"In {term.name}, '{by_factor.text}' holds a quantity as text. Write by=linear({by_factor.text}) to "
                f"multiply the smooth by it, or by=C({by_factor.text}) for a curve in each level."
            )
        multiplier = Multiplier.learn(term.by, data) if term.by and not factor else None
        first_level = int(term.gives_differences(data.observed.head))
        if not (curves := curve_names(term.name, factor)[first_level:]):
            raise CompilationError(f"{term.name} gives differences between ordered levels, but there is only one.")
        _check_size(term.name, len(curves), math.prod(axis.k for axis in axes))

        spectra = [axis.spectrum() for axis in axes]
        basis = _functions(term, axes, factor, [spectrum.vectors for spectrum in spectra], data)[first_level:]
        own = [spectrum.penalties[int(term.is_interaction) :] for spectrum in spectra]
        penalties = np.reshape(np.meshgrid(*own, indexing="ij"), (len(axes), -1))
        penalties = penalties[:, -basis[0].shape[1] :]  # without the constant, if the functions lack it
        is_free = ~penalties.any(axis=0)
        parts: dict[str, Any] = {
            (f", {axis.name}" if len(axes) > 1 else "") + suffix: part * weights
            for axis, part in zip(axes, penalties, strict=True)
            if part.any() and term.is_penalised
            for suffix, weights in axis.weights(part.size).items()
        }
        if term.double_penalty and parts and is_free.any():
            parts[", null"] = is_free * 1.0
        parameters = [
            smoothing_parameter(f"lambda({curve}{suffix})", part, part @ is_free > 0, len(curves), data)
            for curve in curves
            for suffix, part in parts.items()
        ]
        if multiplier and ", null" in parts:
            parameters[-1] = multiplier.with_second_start(parameters[-1])
        per_curve = np.reshape(list(parts.values()), (len(parts), is_free.size))
        size, row_products = len(curves) * is_free.size, len(data.observed) * is_free.size**2
        is_large = len(curves) > 1 and size > _SMALL_TERM and size**3 > _ROW_COST * row_products
        is_sparse = is_large and bool(per_curve.any(axis=0).all())  # The test of a flat function needs the border.
        return cls(term, axes, factor, multiplier, basis, per_curve, parameters, first_level, is_sparse)

    def encode(self, table: Table) -> list[Strip]:
        strips = _strips(self.axes, self.factor, table)
        if skipped := self.first_level * len(self.functions[0]):
            strips = [
                Strip(np.maximum(at - skipped, 0), own * np.asarray(at >= skipped)[:, None]) for at, own in strips
            ]
        if self.is_sparse:
            stacked, curves = np.vstack(self.functions), strips[0].first // len(self.functions[0])
            return [Strip(curves * self._run, np.asarray(sum(strip.times(stacked) for strip in strips)))]
        if self.multiplier is None:
            return strips
        multipliers = self.multiplier.values(table)[:, None]
        return [Strip(first, values * multipliers) for first, values in strips]

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        by = [variable.dimension() for variable in (self.factor, self.multiplier) if variable]
        if self.factor:
            by[0] = by[0]._replace(values=self.factor.levels[self.first_level :])
        return by + [dimension for axis in self.axes for dimension in axis.dimensions()]

    @property
    def is_resizable(self) -> bool:  # type: ignore[override]
        return self._term.is_penalised and any(axis.is_resizable for axis in self.axes)

    def score_sums(self, table: Table, scores: Floats) -> Floats:
        """Return the sum of the scores and the number of rows in a grid of small cells, as (2, curves, *cells)."""
        if not self.is_resizable:
            return np.zeros(0)
        curves = [axis for axis in self.axes if isinstance(axis, Curve)]
        cell, shape = self.factor.codes(table) if self.factor else 0, [self.first_level + len(self._curves)]
        for axis in curves:
            own, count = axis.spline.cells(axis.covariate.values(table), _CELLS_PER_INTERVAL // len(curves))
            cell, shape = cell * count + own, [*shape, count]
        weights = scores * self.multiplier.values(table) if self.multiplier else scores
        sums = [np.bincount(cell, each, math.prod(shape)).reshape(shape) for each in (weights, None)]
        return np.array(sums, dtype=np.float64)[:, self.first_level :]

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        """Double each margin that the fit nearly fills, or every margin if the residuals show a pattern."""
        if not self.is_resizable:
            return None
        has_pattern, sizes = _residual_pattern(*score_sums) > _CLEAR_PATTERN, [axis.k for axis in self.axes]
        shares, most = self._shares_used(edf), _LARGEST_DEFAULT_PRODUCT if len(sizes) > 1 else MAX_BASIS
        for j in np.argsort(shares)[::-1]:
            axis, k = self.axes[j], min(2 * sizes[j], self.axes[j].supported)
            fits = k <= _LARGEST_DEFAULT_K and math.prod(sizes) // sizes[j] * k * len(self._curves) <= most
            if axis.is_resizable and fits and (has_pattern or shares[j] > _MOST_USED_SHARE):
                sizes[j] = k
        return self._with_sizes(sizes)

    def smaller(self, edf: Floats) -> Term | None:
        if not self.is_resizable:
            return None
        sizes = []
        for axis, share in zip(self.axes, self._shares_used(edf), strict=True):
            needed = max(math.ceil(_ROOM * share * axis.k), _SMALLEST_DEFAULT_K)
            sizes.append(min(needed, axis.k) if axis.is_resizable else axis.k)
        return self._with_sizes(sizes)

    def _shares_used(self, edf: Floats) -> list[float]:
        """Return the mean of `edf` (p,) along each margin, at the curve and other functions where it is highest."""
        shape = [axis.k - self._term.is_interaction for axis in self.axes]
        by_curve = edf.reshape(len(self._curves), -1)
        # The constant, if it was left out, comes first.
        grid = np.pad(by_curve, ((0, 0), (math.prod(shape) - self._run, 0)), constant_values=np.nan).reshape(-1, *shape)
        return [float(np.nanmean(grid, axis=1 + j).max()) for j in range(len(shape))]

    def _with_sizes(self, sizes: Sequence[int]) -> Term | None:
        """Return the term with these sizes for its axes, or None if it has them already."""
        # An axis may have completed its margin with a period, so margins are told apart by their covariates.
        changed = {axis.margin.nodes: k for axis, k in zip(self.axes, sizes, strict=True) if k != axis.k}
        margins = tuple(replace(margin, k=changed.get(margin.nodes, margin.k)) for margin in self._term.margins)
        return replace(self._term, margins=margins) if changed else None


def _functions(
    term: Smooth, axes: Sequence[Axis], factor: Factor | None, margins: Sequence[Floats], data: Training
) -> list[Floats]:
    """Return each curve's functions (raw columns, functions), given those of the `margins` (size, k).

    The penalties ignore a constant, so subtracting each function's mean leaves them diagonal.
    """
    is_centred = factor is not None or term.by is None  # a numeric `by` gives the constant a meaning
    constant = reduce(np.kron, [vectors[:, 0] for vectors in margins])
    if term.is_interaction:
        centred = [
            [_centred(vectors[:, 1:], vectors[:, 0], sums) for sums in _column_sums([axis], factor, data)]
            for axis, vectors in zip(axes, margins, strict=True)
        ]
        products = [reduce(np.kron, factors) for factors in zip(*centred, strict=True)]
    else:
        products = [reduce(np.kron, margins)[:, int(is_centred) :]] * (len(factor.levels) if factor else 1)
    if not is_centred:
        return products
    totals = _column_sums(axes, factor, data)
    return [_centred(vectors, constant, sums) for vectors, sums in zip(products, totals, strict=True)]


def _check_size(name: str, curves: int, size: int) -> None:
    if size > MAX_BASIS or size * curves > MAX_COEFFICIENTS:
        raise CompilationError(
            f"{name} would have {curves:,} × {size:,} coefficients. The limits "
            f"are {MAX_BASIS:,} for one curve or surface and {MAX_COEFFICIENTS:,} for a term. "
            "Give a smaller k."
        )


def _column_sums(axes: Sequence[Axis], factor: Factor | None, data: Training) -> Floats:
    """Return the sums (curves, raw columns) of the product of some margins over the rows of each curve."""
    curves = len(factor.levels) if factor else 1

    def on_chunk(rows: Table, counts: Floats) -> Floats:
        sums = np.zeros(curves * math.prod(axis.size for axis in axes))
        for first, values in _strips(axes, factor, rows):
            starts = np.full(len(rows), first) if isinstance(first, int) else first
            add_column_sums(values.shape[1], values.reshape(-1), starts, counts, sums)
        return sums

    return data.sum(on_chunk).reshape(curves, -1)


def _strips(axes: Sequence[Axis], factor: Factor | None, table: Table) -> list[Strip]:
    """Return the raw design, as a strip along the last margin for each combination of the others' functions."""
    *outer, last = axes
    strips, stride = [last.evaluate(table)], last.size
    if factor:
        start = factor.codes(table) * math.prod(axis.size for axis in axes)
        strips = [Strip(first + start, values) for first, values in strips]
    for axis in reversed(outer):
        first, values = axis.evaluate(table)
        strips = [
            Strip(strip.first + (first + j) * stride, strip.values * values[:, j, None])
            for j in range(values.shape[1])
            for strip in strips
        ]
        stride *= axis.size
    return strips


def _residual_pattern(sums: Floats, counts: Floats) -> float:
    """Return a z-score for the correlation of neighbouring cells' `sums`, which detail beyond the basis causes.

    Both arrays have shape (curves, *cells). Along each axis, cells with no rows are skipped.
    """
    by_axis = (np.moveaxis(sums, j, -1)[np.moveaxis(counts, j, -1) > 0] for j in range(1, sums.ndim))
    products = np.concatenate([filled[1:] * filled[:-1] for filled in by_axis])
    return float(products.sum() / np.linalg.norm(products))


def _centred(vectors: Floats, constant: Floats, sums: Floats) -> Floats:
    """Return the functions `vectors` (raw columns, k) less their means over the rows.

    `constant` (raw columns,) holds the coefficients of the function 1, and `sums` the sums of the raw columns.
    """
    return vectors - np.outer(constant, sums @ vectors / (sums @ constant))
