"""This module holds the terms and blocks of fixed effects, with or without an intercept."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.arguments import check_name, check_number
from nestla.data.table import Table
from nestla.errors import listing
from nestla.formula.algebra import Product, expand
from nestla.formula.expressions import names_in
from nestla.formula.parser import parse_right_side
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats, Ints, Mask, require, require_shape, require_within
from nestla.numerics.design.bounds import Bounds
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import Constraints
from nestla.parameters.mixture import ScaleMixture
from nestla.priors import GaussianPrior
from nestla.terms.base import Block, Term, TermHypotheses
from nestla.terms.parametric.coding import Coding, term_name
from nestla.terms.parametric.given_priors import CoefficientPrior, given_priors, normal_prior, reweighted
from nestla.terms.parametric.hypotheses import term_hypotheses
from nestla.terms.precisions.base import Constant, Diagonal
from nestla.terms.training import Training
from nestla.terms.variables import declared_factors, slope_limits, underlying
from nestla.terms.view import Dimension, View

# Without an intercept, covariates are counted from their means if a standardised column exceeds this at their zero.
# A larger value keeps the user's origin more often, but H loses digits as its square.
_FARTHEST_EXTRAPOLATION = 1e6


@dataclass(frozen=True)
class Fixed(Term):
    """The columns of a right-hand side such as `"1 + x + C(g)"`.

    `prior_precision` gives every coefficient a N(0, 1/prior_precision) prior in the user's units.
    Without it the prior is N(0, 1000²) on a standardised scale, and wider where that would move an estimate.

    On that scale covariates are scaled and centred, as is a response under the identity link. Nearly collinear
    covariates, such as powers of a calendar year, are orthogonalised first. A covariate is dropped as aliased only if
    earlier covariates reproduce it to 3e-7 of its standard deviation, or to 1e-5 with the help of factors or priors.
    """

    formula: str | tuple[Product, ...]
    prior_precision: float | None = None
    prefix: str = field(default="", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.formula, tuple):
            check_name(self.formula, "The formula of Fixed")
        if self.prior_precision is not None:
            check_number(self.prior_precision, "prior_precision", 0)
        _ = self.inputs  # a bad formula is refused now
        for node in (node for product in self.products if product[1:] for node in product if slope_limits(node)):
            raise node.error("A slope with limits cannot be part of an interaction.")

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.prefix}fixed"

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return self.formula if isinstance(self.formula, tuple) else tuple(expand(parse_right_side(self.formula)))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(underlying(node) for product in self.products for node in product)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return declared_factors(*chain(*self.products))

    @property
    def has_free_intercept(self) -> bool:
        return () in self.products and self.prior_precision is None

    def without_intercept(self, keeps_origins: float = np.inf) -> Term:
        products = ((), *filter(None, self.products))
        return Slopes(products, self.prior_precision, prefix=self.prefix, keeps_origins=keeps_origins)

    def components(self) -> dict[str, tuple[Node, ...]]:
        return {self.prefix + term_name(product): tuple(map(underlying, product)) for product in self.products}

    def bind(self, data: Training) -> Block | None:
        coding = Coding.learn(self.products, data)
        return FixedBlock.learn(self, coding, data) if coding.size else None


@dataclass(frozen=True)
class Slopes(Fixed):
    """Fixed effects that are coded and checked for aliasing beside an intercept, which is then held at zero.

    If any covariate is more than `keeps_origins` standard deviations from zero, all are counted from their means.
    """

    keeps_origins: float = np.inf

    def bind(self, data: Training) -> Block | None:
        coding = Coding.learn(self.products, data)
        if coding.size <= 1:
            return None
        whole = FixedBlock.learn(self, coding, data)
        is_remote = coding.remoteness > self.keeps_origins**2 or abs(whole.report[:1]).max() > _FARTHEST_EXTRAPOLATION
        return SlopesBlock(whole, bool(is_remote))


class FixedBlock(Block):
    """The block of fixed effects. Its coefficients multiply the standardised columns of a `Coding`."""

    role = "fixed"

    def __init__(
        self,
        term: Fixed,
        coding: Coding,
        center: Floats,
        flat: Ints,
        precision: Constant | None,
        bounds: Bounds | None,
        mixtures: Sequence[ScaleMixture] = (),
    ) -> None:
        """Take the prior mean (p,), the coefficients with the vague prior, and the `precision` of any others."""
        require_shape(center, coding.size)
        require(set(coding.terms) <= set(map(term_name, term.products)), "a column belongs to none of the terms")
        require((np.diff(flat) > 0).all(), "the coefficients with the vague prior must be in order")
        self.name, self.size = term.name, coding.size
        self._prefix, self._products, self.coding = term.prefix, term.products, coding
        self.closed_factors = coding.factors
        self.is_intercept = term.products == ((),)
        self.center, self.flat, self.precision = center, flat, precision or Diagonal(np.zeros((0, self.size)))
        if precision:
            require_shape(precision, self.size, self.size)
        if bounds:
            self._set_bounds(bounds)
        self.mixtures = mixtures
        for mixture in mixtures:
            require(precision, "a scale mixture needs the precision that stands in for it")
            require_shape(mixture.rows, len(mixture.names), self.size)
            require_shape(mixture.variances, len(mixture.names))
        self.notes = [
            f"'{covariate.name}' is a date, counted in days since 1970-01-01, so its slope is per day."
            for covariate in coding.covariates.values()
            if covariate.is_date
        ] + [
            f"'{f.name}' has only the level '{f.levels[0]}', so it has no contrasts."
            for f in coding.factors
            if len(f.levels) == 1
        ]

    @classmethod
    def learn(cls, term: Fixed, coding: Coding, data: Training) -> Self:
        shared = None if term.prior_precision is None else GaussianPrior(0, term.prior_precision)
        priors = given_priors(coding.names, term.prefix, data.settings, shared)
        flat = np.flatnonzero([column not in priors for column in range(coding.size)])
        block = cls(term, coding, data.center * coding.constant(), flat, None, None)
        limited = [node for product in term.products for node in product if slope_limits(node)]
        if priors:
            block._inform(priors, data.information)
        elif not limited:  # priors and limits apply to single columns, so those must not be mixed
            coding.orthogonalise(data)
        block._confine(limited, data.unit)
        return block

    def _set_bounds(self, bounds: Bounds) -> None:
        require_within(self.size, bounds.places)
        self.bounds, self.basis = bounds, [np.eye(self.size)]

    def _confine(self, slopes: list[Node], unit: float) -> None:
        """Bound the slopes that have limits, with a flat prior on each range. A one-sided slope starts small."""
        if not slopes:
            return
        places = np.array([self.coding.terms.index(node.text) for node in slopes])
        for node, place in zip(slopes, places, strict=True):
            if self.report[[place]].nnz > 1:
                raise node.error("A slope with limits cannot also be in a product or a power of covariates.")
            if np.delete(self.report[:, [place]].toarray(), self.flat).any():
                raise node.error("A slope with limits has a flat prior, and so must the intercept that it moves.")
        low, high = np.transpose([slope_limits(node) or () for node in slopes]) / self.report.diagonal()[places]
        has_low, is_interval = np.isfinite(low), np.isfinite(high - low)
        scale = np.where(is_interval, high - low, np.where(has_low, 0.3, -0.3) * unit)
        self._set_bounds(Bounds.uniform(places, np.where(has_low, low, high), scale, is_interval))

    def _inform(self, priors: dict[int, CoefficientPrior], information: float) -> None:
        """Convert priors on the user's coefficients, keyed by index, to a precision and a mean for the block's own."""
        from scipy.sparse.linalg import spsolve

        means, self.precision, self.mixtures = normal_prior(priors, self.coefficient_names(), self.report, information)
        named, rows, center = list(priors), self.report[list(priors)], np.array(self.center)
        center[named] = 0
        center[named] = spsolve(rows[:, named].tocsc(), means - rows @ center)
        self.center = center

    def with_mixtures(self, mixtures: Sequence[ScaleMixture]) -> "FixedBlock":
        assert isinstance(self.precision, Constant)
        changed = copy(self)
        changed.precision, changed.mixtures = reweighted(self.precision, self.mixtures, mixtures), mixtures
        return changed

    def flat_names(self) -> list[str]:
        names = self.coefficient_names()
        return [names[j] for j in self.flat]

    @cached_property
    def report(self) -> sparse.csr_array:
        return self.coding.report()

    @property
    def parametric(self) -> Ints:
        return np.arange(self.size)

    def encode(self, table: Table) -> list[Strip]:
        return self.coding.strips(table)

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        """Zero the columns of the user's coefficients, since centring mixes the terms in the block's own."""
        [(_, design)] = self.coding.strips(table, all_dense=True)
        is_kept = [self._prefix + term not in components for term in self.coding.terms]
        return [Strip(0, self.label_design(design) * is_kept @ self.report)]

    def labels(self) -> list[str]:
        return self.coding.names

    def coefficient_names(self) -> list[str]:
        return [self._prefix + name for name in self.coding.names]

    def hypotheses(self) -> dict[str, TermHypotheses]:
        return {self._prefix + term: own for term, own in term_hypotheses(self.coding, self._products).items()}

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return [self._view(term, rows) for term in dict.fromkeys(self.coding.terms)]

    def _view(self, term: str, rows: Table | None) -> View:
        """Return a view of a factor's levels, of a curve in a single covariate, or else of the term's coefficients."""
        title, labels = self._prefix + term, np.flatnonzero(np.array(self.coding.terms) == term)
        runs = [run for run in self.coding.runs if self.coding.terms[run.first] == term]
        contrasts = [contrast for run in runs for contrast in run.contrasts]
        columns = set(names_in(*(node for run in runs for node, _ in run.powers)))
        if len(contrasts) == 1 and not columns:
            if not contrasts[0].is_indicators:
                return View(title, [contrasts[0].factor.dimension()])
            by_level = np.full(len(contrasts[0].factor.levels), -1)
            by_level[contrasts[0].levels] = labels
            return View(title, [contrasts[0].factor.dimension()], by_level)
        if rows is not None and not contrasts and len(held := list(columns & rows.columns.keys())) == 1:
            values = rows[held[0]].values
            if not rows[held[0]].is_factor and ((values > values.min()) & (values < values.max())).any():
                return View(title, [Dimension(held[0], "number", None, name(held[0]))], is_relative=True)
        return View(title, [Dimension("coefficient", "level", pd.Index(self.coding.names)[labels])], labels)

    def unsupported_levels(self, table: Table, lost: Mask) -> list[str]:
        phrases = []
        for factor in self.coding.factors:
            codes, count = factor.codes(table), len(factor.levels)
            emptied = (np.bincount(codes[~lost], minlength=count) == 0) & (np.bincount(codes, minlength=count) > 0)
            if emptied.any() and not emptied.all():
                phrases.append(f"level {listing(factor.levels[emptied])} of '{factor.expression.text}'")
        return phrases


class SlopesBlock(Block):
    """The block of fixed effects whose intercept is constrained to zero and is not reported."""

    role = "fixed"

    def __init__(self, whole: FixedBlock, is_centred: bool) -> None:
        """Wrap the block `whole`, whose first coefficient must be its intercept."""
        self.whole, self.name, self.size, self.notes = whole, whole.name, whole.size, whole.notes
        self.precision, self.closed_factors = whole.precision, whole.closed_factors
        self.flat, self.report = whole.flat[whole.flat > 0], whole.report[1:]
        self.bounds, self.basis, self.mixtures = whole.bounds, whole.basis, whole.mixtures
        is_centred |= bool(self.bounds)  # a linear constraint cannot involve a bounded slope
        self.is_centred = is_centred
        intercept = np.eye(1, self.size) if is_centred else whole.report[:1].toarray()
        if is_centred:
            self.notes = [*self.notes, f"The covariates in '{self.name}' are counted from their means."]
        self.constraints = Constraints(intercept, np.zeros(1, dtype=np.int64))
        self.center = np.array(whole.center)
        self.center[0] -= intercept[0] @ self.center

    @property
    def parametric(self) -> Ints:
        return self.whole.parametric

    def with_mixtures(self, mixtures: Sequence[ScaleMixture]) -> Block:
        return SlopesBlock(self.whole.with_mixtures(mixtures), self.is_centred)

    def flat_names(self) -> list[str]:
        names = self.whole.coefficient_names()
        return [names[j] for j in self.flat]

    def encode(self, table: Table) -> list[Strip]:
        return self.whole.encode(table)

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        return self.whole.project_without(table, components)

    def label_design(self, design: Floats) -> Floats:
        return self.whole.label_design(design)[:, 1:]

    def labels(self) -> list[str]:
        return self.whole.labels()[1:]

    def coefficient_names(self) -> list[str]:
        return self.whole.coefficient_names()[1:]

    def hypotheses(self) -> dict[str, TermHypotheses]:
        return {term: TermHypotheses(*(each[:, 1:] for each in own)) for term, own in self.whole.hypotheses().items()}

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        _, *slopes = self.whole.views(horizon, rows)
        return [view if view.labels is None else view._replace(labels=(view.labels - 1).clip(-1)) for view in slopes]

    def unsupported_levels(self, table: Table, lost: Mask) -> list[str]:
        return self.whole.unsupported_levels(table, lost)
