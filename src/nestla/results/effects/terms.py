"""This module estimates a term's part in its predictor, with its band."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from nestla.arguments import check_count, check_flag, check_number
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, approximate_draws
from nestla.errors import ModelValidationError, warn
from nestla.formula.expressions import names_in
from nestla.formula.tree import Node
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats, Ints, covariance_root
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.design.strips import Strip
from nestla.numerics.marginals.gaussian import NormalMixture
from nestla.numerics.runtime.memory import require_memory
from nestla.results.effects.grid import Grid
from nestla.terms.base import Projection
from nestla.terms.view import View

_COLUMNS = ("estimate", "std_error", "ci_lower", "ci_upper")
_BAND_DRAWS = 4000  # more make a simultaneous band's width more precise, and take longer
_BATCH_NUMBERS = 2**23  # larger batches of draws are quicker, and take more memory

# How far the term moves at each point, for a column of small changes in the coefficients per draw
_Drawn = Callable[[Floats, np.random.Generator], Floats]


@dataclass(frozen=True)
class Band:
    level: float = 0.95
    simultaneous: bool = False

    def __post_init__(self) -> None:
        check_number(self.level, "level", 0, 1)
        check_flag(self.simultaneous, "simultaneous")

    def width(self, covariance: Floats) -> float:
        """Return the band's half-width in standard errors, for normal points with a covariance of shape (q, q)."""
        pointwise, varies = float(ndtri(0.5 + self.level / 2)), covariance.diagonal() > 0
        if not self.simultaneous or not varies.any():
            return pointwise
        sd = np.sqrt(covariance.diagonal()[varies])
        root = covariance_root(covariance[np.ix_(varies, varies)] / sd / sd[:, None])
        draws = root @ np.random.default_rng(0).standard_normal((sd.size, _BAND_DRAWS))
        return max(float(np.quantile(np.abs(draws).max(axis=0), self.level)), pointwise)


class Component(NamedTuple):
    """A component is a term as users name it. All parametric terms of a predictor share one block."""

    placed: Placed
    view: View
    inputs: tuple[Node, ...]
    siblings: frozenset[str]


class Effect(NamedTuple):
    component: Component
    grid: Grid
    numbers: Floats  # the estimate, its standard error and its limits, a row each


def components_of(fit: Fit, rows: Table | None, horizon: int | None = None) -> list[Component]:
    if horizon is not None:
        horizon = check_count(horizon, "horizon", 0)
        require_memory(40 * horizon, f"A forecast of {horizon:,} steps")
    terms = {
        term.name: term.components() for predictor in fit.structure.description.predictors for term in predictor.terms
    }
    return [
        Component(placed, view, own.get(view.name, ()), frozenset(own) - {view.name})
        for placed in fit.structure.blocks
        for own in [terms.get(placed.block.name, {})]
        for view in placed.block.views(horizon, rows)
    ]


def worth_showing(components: Sequence[Component]) -> list[Component]:
    """Return the components that vary between rows, with the parametric ones last."""
    return sorted(
        (component for component in components if component.inputs),
        key=lambda component: component.placed.block.role == "fixed",
    )


def chosen_components(components: Sequence[Component], names: Sequence[str]) -> list[Component]:
    by_name = {component.view.name: component for component in components}
    for name in names:
        if name not in by_name:
            raise ModelValidationError(f"'{name}' adds no effect of its own to a predictor, so there is none to show.")
    return [by_name[name] for name in names]


def effects_on(fit: Fit, laid_out: Sequence[tuple[Component, Grid]], rows: Table | None, band: Band) -> list[Effect]:
    projected = [
        _Projected(component, grid.table(), rows) for component, grid in laid_out if component.view.labels is None
    ]
    numbers = _projected_numbers(fit, projected, band)
    return [
        Effect(
            component,
            grid,
            next(numbers) if component.view.labels is None else _labelled(fit, component, component.view.labels, band),
        )
        for component, grid in laid_out
    ]


def as_frame(fit: Fit, effect: Effect) -> pd.DataFrame:
    grid, numbers = effect.grid, dict(zip(_COLUMNS, effect.numbers, strict=True))
    if any(dimension.last_observed is not None for dimension in grid.dimensions):
        numbers["forecast"] = grid.is_forecast()
    places = grid.columns(fit.record.zones)
    return pd.DataFrame({name + "_" * (name in numbers): values for name, values in places.items()} | numbers)


def columns_read(fit: Fit, component: Component) -> list[str]:
    return [name for name in names_in(*component.inputs) if name in fit.record.column_names]


def effect_in_rows(fit: Fit, component: Component, table: Table, index: pd.Index, band: Band) -> pd.DataFrame:
    complete, numbers = table.take(~table.missing(table.columns)), np.full((len(_COLUMNS), len(table)), np.nan)
    complete.require_finite()
    for message in component.placed.block.cautions(complete):
        warn(message)
    if (
        not component.inputs and component.view.labels is not None
    ):  # an intercept, which a family may report in its own way
        numbers[:] = _labelled(fit, component, component.view.labels, band)
    elif len(complete):
        [numbers[:, complete.positions]] = _projected_numbers(fit, [_Projected(component, complete, None)], band)
    return pd.DataFrame(numbers.T, index, _COLUMNS)


def columns_in_rows(fit: Fit, component: Component, table: Table) -> sparse.csr_array:
    """Return the model's raw design for these rows, with zeros in the columns of all other terms."""
    return _Projected(component, table, None).design(fit)[0].matrix(0, fit.structure.columns.raw_size)


class _Projected(NamedTuple):
    """This is a term in some rows. A relative term is measured from the median `training` row, if those are given."""

    component: Component
    table: Table
    training: Table | None

    def design(self, fit: Fit) -> tuple[Rows, Floats | float]:
        """Return the term's rows as the design of a model with one predictor, and the variance of new levels."""
        strips, variance = self._project(fit, self.table)
        if self.component.view.is_relative and self.training is not None:
            [name] = self.table.columns
            values = self.training[name].values
            middle = np.full(len(self.table), np.argpartition(values, values.size // 2)[values.size // 2])
            there = self._project(fit, Table({name: self.training[name].take(middle)}, self.table.positions)).strips
            strips = [Strip(a.first, a.values - b.values) for a, b in zip(strips, there, strict=True)]
        blocks = [
            (range(1), strips if placed.block is self.component.placed.block else []) for placed in fit.structure.blocks
        ]
        columns = fit.structure.columns
        return Rows.pack(columns, len(self.table), blocks).checked(columns, 1), variance

    def moments(self, fit: Fit) -> Floats:
        (rows, novel), columns = self.design(fit), fit.structure.columns
        design = Design(columns, 1, [rows])
        [variance] = design.quadratic_forms(rows, design.at(fit.x).spread(fit.mode.factor.inverse(design.pattern)))
        if fit.correction:
            variance += np.square(rows.matrix(0, columns.raw_size) @ columns.at(fit.x).to_raw(fit.correction.x)).sum(
                axis=1
            )
        return np.array([design.multiply(rows, columns.to_raw(fit.x))[0], np.maximum(variance, 0) + novel])

    def _project(self, fit: Fit, table: Table) -> Projection:
        placed = self.component.placed
        if self.component.siblings:
            return Projection(placed.block.project_without(table, self.component.siblings))
        return placed.block.project(table, fit.theta[placed.parameters])

    def drawn(self, fit: Fit) -> _Drawn:
        columns, placed = fit.structure.columns, self.component.placed
        matrix = self.design(fit)[0].matrix(0, columns.raw_size)
        new = placed.block.new_level_covariance(self.table, fit.theta[placed.parameters])

        def values(x: Floats, rng: np.random.Generator) -> Floats:
            novel = new.loadings @ (new.root @ rng.standard_normal((new.root.shape[1], x.shape[1]))) if new else 0
            return matrix @ columns.at(fit.x).to_raw(x) + novel

        return values


def _projected_numbers(fit: Fit, terms: Sequence[_Projected], band: Band) -> Iterator[Floats]:
    """Yield an array of shape (4, points) for each term, factorising each mixture component only once."""
    parts = fit.map_mixture(lambda own: [term.moments(own) for term in terms])
    for term, *moments in zip(terms, *parts, strict=True):
        means, variances = np.stack(moments, axis=1)
        mixture = NormalMixture(fit.weights, means, np.sqrt(variances))
        limits = _limits(fit, mixture.mean, np.sqrt(mixture.variance), mixture.quantile, term.drawn, band)
        # A line has no doubt at all only if it is aliased, and so held at zero.
        is_certain = limits[1].max() < 1e-10 * fit.structure.units[term.component.placed.coefficients.start]
        yield np.where(term.component.view.is_relative and term.training is not None and is_certain, np.nan, limits)


def _labelled(fit: Fit, component: Component, labels: Ints, band: Band) -> Floats:
    placed, marginals = component.placed, fit.marginals(component.placed.block.name, is_quick=True)

    def picked(values: Floats) -> Floats:
        return np.concatenate([values, np.zeros_like(values[:1])])[labels]

    def drawn(_: Fit) -> _Drawn:
        report = fit.report([placed])
        return lambda x, _: picked(report @ x)

    mean, sd = picked(marginals.mean), picked(marginals.std)
    numbers = _limits(fit, mean, sd, lambda p: picked(marginals.quantile(p)), drawn, band)
    return np.where(picked(1.0 * fit.is_aliased(placed)), np.nan, numbers) if placed.block.role == "fixed" else numbers


def _limits(
    fit: Fit, mean: Floats, sd: Floats, quantile: Callable[[float], Floats], drawn: Callable[[Fit], _Drawn], band: Band
) -> Floats:
    if not band.simultaneous:
        return np.array([mean, sd, quantile(0.5 - band.level / 2), quantile(0.5 + band.level / 2)])
    # The band is as many standard errors wide as hold that share of whole draws (Ruppert, Wand and Carroll 2003).
    values, rng, scale = drawn(fit), np.random.default_rng(0), np.where(sd > 1e-8 * sd.max(), sd, np.inf)[:, None]
    count = min(_BAND_DRAWS, 1 + _BATCH_NUMBERS // max(mean.size, fit.x.size))
    centre = (fit.weights @ np.array(fit.map_mixture(lambda own: own.x)))[:, None]
    batches = (approximate_draws(fit, count, seed)[0] - centre for seed in range(1, 1 + _BAND_DRAWS // count))
    farthest = np.concatenate([(np.abs(values(x, rng)) / scale).max(axis=0) for x in batches])
    width = max(np.quantile(farthest, band.level), ndtri(0.5 + band.level / 2)) * sd
    return np.array([mean, sd, mean - width, mean + width])
