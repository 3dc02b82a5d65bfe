"""This module estimates a term's part in its predictor, with its band."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtri

from nestla.arguments import check_count, check_flag, check_number
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, approximate_draws
from nestla.errors import ModelValidationError, warn
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import names_in
from nestla.formula.tree import Node
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats, Ints, covariance_root
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.design.strips import Strip
from nestla.numerics.runtime.memory import require_memory
from nestla.results.effects.grid import Grid
from nestla.results.estimates import Estimates, Linearised, label_estimates, t_quantile
from nestla.results.prediction.predictors import RowCovariance
from nestla.terms.base import Projection
from nestla.terms.follow_up import TimeVarying
from nestla.terms.view import View

_COLUMNS = ("estimate", "std_error", "ci_lower", "ci_upper")
_BAND_DRAWS = 4000  # more make a simultaneous band's width more precise, and take longer
_DF_POINTS = 5  # that width is interpolated between this many degrees of freedom, which each cost a sort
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

    def width(self, covariance: Floats, df: Floats) -> Floats:
        """Return the half-width (q,) in standard errors, for points with a covariance (q, q) and degrees of freedom."""
        varies = covariance.diagonal() > 0
        if not self.simultaneous or not varies.any():
            return t_quantile(df, 0.5 + self.level / 2)
        sd = np.sqrt(covariance.diagonal()[varies])
        root = covariance_root(covariance[np.ix_(varies, varies)] / sd / sd[:, None])
        draws = root @ np.random.default_rng(0).standard_normal((sd.size, _BAND_DRAWS))
        return self.width_holding(np.abs(draws).max(axis=0), df)

    def width_holding(self, farthest: Floats, df: Floats) -> Floats:
        """Return the half-width (q,) that holds its share of draws, given each normal one's largest absolute score.

        As in a multivariate t, all the scores of a draw are divided by one estimate of their sd.
        """
        grid, ranks = np.unique(np.linspace(1 / df.max(), 1 / df.min(), _DF_POINTS)), np.arange(farthest.size)
        sds = (np.sqrt(chdtri(1 / each, (ranks + 0.5) / ranks.size) * each) if each else 1.0 for each in grid)
        widths = np.interp(1 / df, grid, np.log([np.quantile(farthest / sd, self.level) for sd in sds]))
        return np.maximum(np.exp(widths), t_quantile(df, 0.5 + self.level / 2))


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


def stratum_offsets(fit: Fit) -> list[Component]:
    """Return the main effects of a factor whose levels have baselines of their own.

    They set those baselines apart at one time only, if at all, so they are no hazard ratios, and are not shown.
    """
    if not isinstance(fit.family, CurveFamily) or fit.record.conventions.shows_stratum_offsets:
        return []
    of_spline = [placed for placed in fit.structure.blocks if fit.family.spline and placed.predictor == 1][:1]
    baselines = (placed.block for placed in of_spline or fit.structure.in_role("nuisance"))
    strata = {name for block in baselines for factor in block.closed_factors for name in names_in(factor.expression)}
    fixed = (own for own in (components_of(fit, None) if strata else ()) if own.placed.block.role == "fixed")
    return [own for own in fixed if not own.placed.predictor and set() < set(names_in(*own.inputs)) <= strata]


def shown_components(fit: Fit, rows: Table | None, horizon: int | None, names: Sequence[str] = ()) -> list[Component]:
    """Return the components with these names, or else all that are worth showing."""
    offsets, components = {own.view.name for own in stratum_offsets(fit)}, components_of(fit, rows, horizon)
    for name in offsets.intersection(names):
        raise ModelValidationError(
            f"Each level of '{name}' has a baseline of its own, so its effect changes with time and is no one number. "
            "Compare the levels' curves with contrast(times=) or plot()."
        )
    if names:
        return _chosen(components, names)
    return _worth_showing([own for own in components if own.view.name not in offsets])


def _worth_showing(components: Sequence[Component]) -> list[Component]:
    """Return the components that vary between rows, with the parametric ones last."""
    return sorted(
        (component for component in components if component.inputs),
        key=lambda component: component.placed.block.role == "fixed",
    )


def _chosen(components: Sequence[Component], names: Sequence[str]) -> list[Component]:
    by_name = {component.view.name: component for component in components}
    for name in names:
        if name not in by_name:
            raise ModelValidationError(f"'{name}' adds no effect of its own to a predictor, so there is none to show.")
    return [by_name[name] for name in names]


def effects_on(fit: Fit, laid_out: Sequence[tuple[Component, Grid]], rows: Table | None, band: Band) -> list[Effect]:
    projected = [
        _Projected(component, grid.table(), rows) for component, grid in laid_out if component.view.labels is None
    ]
    numbers = (
        np.where(own.component.placed.block.is_undefined(own.table), np.nan, found)
        for own, found in zip(projected, _projected_numbers(fit, projected, band), strict=True)
    )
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
    if isinstance(component.placed.block, TimeVarying):
        raise ModelValidationError(f"{component.view.name} changes with time. For given rows use hazard_ratio().")
    complete, numbers = table.take(~table.missing(table.columns)), np.full((len(_COLUMNS), len(table)), np.nan)
    complete.require_finite()
    for message in component.placed.block.warnings(complete):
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
    return _Projected(component, table, None).design(fit, fit.theta)[0].matrix(0, fit.structure.columns.raw_size)


class _Projected(NamedTuple):
    """This is a term in some rows. A relative term is measured from the median `training` row, if those are given."""

    component: Component
    table: Table
    training: Table | None

    def design(self, fit: Fit, theta: Floats) -> tuple[Rows, Floats]:
        """Return the term's rows as the design of a model with one predictor, and the variance (1, n) of new levels."""
        strips, variance = self._project(theta, self.table)
        if self.component.view.is_relative and self.training is not None:
            [name] = self.table.columns
            values = self.training[name].values
            middle = np.full(len(self.table), np.argpartition(values, values.size // 2)[values.size // 2])
            there = self._project(theta, Table({name: self.training[name].take(middle)}, self.table.positions)).strips
            strips = [Strip(a.first, a.values - b.values) for a, b in zip(strips, there, strict=True)]
        blocks = [
            (range(1), strips if placed.block is self.component.placed.block else []) for placed in fit.structure.blocks
        ]
        columns = fit.structure.columns
        return Rows.pack(columns, len(self.table), blocks).checked(columns, 1), np.broadcast_to(
            variance, (1, len(self.table))
        )

    def linearised(self, fit: Fit) -> Linearised:
        (rows, of_new), columns = self.design(fit, fit.uncertainty.widening.theta), fit.structure.columns
        design = Design(columns, 1, [rows])
        forms = RowCovariance(fit, design, with_df=True).forms(rows, of_new, lambda theta: self.design(fit, theta)[1])
        return Linearised(design.multiply(rows, columns.to_raw(fit.x))[0], forms[0, 0], forms[1:, 0])

    def _project(self, theta: Floats, table: Table) -> Projection:
        placed = self.component.placed
        if self.component.siblings:
            return Projection(placed.block.project_without(table, self.component.siblings))
        return placed.block.project(table, theta[placed.parameters])

    def drawn(self, fit: Fit) -> _Drawn:
        columns, placed = fit.structure.columns, self.component.placed
        matrix = self.design(fit, fit.theta)[0].matrix(0, columns.raw_size)
        new = placed.block.new_level_covariance(self.table, fit.uncertainty.widening.theta[placed.parameters])

        def values(x: Floats, rng: np.random.Generator) -> Floats:
            of_new = new.loadings @ (new.root @ rng.standard_normal((new.root.shape[1], x.shape[1]))) if new else 0
            return matrix @ columns.at(fit.x).to_raw(x) + of_new

        return values


def _projected_numbers(fit: Fit, terms: Sequence[_Projected], band: Band) -> Iterator[Floats]:
    """Yield an array of shape (4, points) for each term, factorising each mixture component only once."""
    parts = fit.map_mixture(lambda own: [term.linearised(own) for term in terms])
    for term, *linearised in zip(terms, *parts, strict=True):
        limits = _limits(fit, Estimates.of(fit.weights, linearised), lambda values: values, term.drawn, band)
        # A line has no doubt at all only if it is aliased, and so held at zero.
        is_certain = limits[1].max() < 1e-10 * fit.structure.units[term.component.placed.coefficients.start]
        yield np.where(term.component.view.is_relative and term.training is not None and is_certain, np.nan, limits)


def _labelled(fit: Fit, component: Component, labels: Ints, band: Band) -> Floats:
    placed = component.placed

    def picked(values: Floats) -> Floats:
        return np.concatenate([values, np.zeros_like(values[:1])])[labels]

    def drawn(_: Fit) -> _Drawn:
        report = fit.report([placed])
        return lambda x, _: picked(report @ x)

    numbers = _limits(fit, label_estimates(fit, placed), picked, drawn, band)
    return np.where(picked(1.0 * fit.is_aliased(placed)), np.nan, numbers) if placed.block.role == "fixed" else numbers


def _limits(
    fit: Fit, found: Estimates, picked: Callable[[Floats], Floats], drawn: Callable[[Fit], _Drawn], band: Band
) -> Floats:
    """Return the estimate, the standard error and both limits, (4, points), at the points that are `picked`."""
    mean, sd = picked(found.estimate), picked(found.std_error)
    if not band.simultaneous:
        return np.array([mean, sd, *map(picked, found.limits(band.level))])
    # The band is as many standard errors wide as hold that share of whole draws (Ruppert, Wand and Carroll 2003).
    values, rng = drawn(fit), np.random.default_rng(0)
    scale = None if fit.record.sandwich or fit.record.adjustment else picked(found.std_error)
    count = min(_BAND_DRAWS, 1 + _BATCH_NUMBERS // max(mean.size, fit.x.size))
    centre = (fit.weights @ np.array(fit.map_mixture(lambda own: own.x)))[:, None]

    def farthest(seed: int) -> Floats:
        errors = values(approximate_draws(fit, count, seed)[0] - centre, rng)
        own = errors.std(axis=1) if scale is None else scale  # Draws lack a sandwich's excess.
        return np.asarray((np.abs(errors) / np.where(own > 1e-8 * own.max(), own, np.inf)[:, None]).max(axis=0))

    scores = np.concatenate([farthest(seed) for seed in range(1, 1 + _BAND_DRAWS // count)])
    width = picked(band.width_holding(scores, found.df)) * sd
    return np.array([mean, sd, mean - width, mean + width])
