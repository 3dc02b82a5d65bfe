"""This module finds the orders and places along which residuals could be correlated, and tests them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr

from nestla.arguments import as_names, check_name
from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.curves import Survival
from nestla.formula.expressions import evaluate, names_in
from nestla.numerics.arrays import Floats, Ints
from nestla.results.checking.statistics import Test
from nestla.results.effects.terms import components_of
from nestla.terms.view import Dimension

_FEWEST_PAIRS = 15  # With fewer neighbours the normal approximation of a test is poor.
_SHORTEST_SERIES = 3  # Groups need this many rows on average, since two can be in only one order.
# A number is taken for a time if this share of its steps are its commonest one. A lower share admits more series with
# gaps, and more measurements that were merely rounded.
_REGULAR = 0.5
_NEIGHBOURS = 4  # More neighbours of each site find longer ranges, with less power for short ones.
_COORDINATES = (("lon", "lat"), ("long", "lat"), ("longitude", "latitude"), ("easting", "northing"), ("x", "y"))


class Series(NamedTuple):
    """This is an order of n rows: by group, and then by time or else as in the table."""

    time: str | None
    group: str | None
    order: Ints  # (n,)
    groups: Ints  # (n,), in the table's order

    @property
    def name(self) -> str:
        return f"Serial correlation along {self.time or 'the rows'}" + f" within {self.group}" * bool(self.group)


class Sites(NamedTuple):
    """These are the s places of n rows. Those at different times are not neighbours."""

    columns: list[str]  # two coordinates, or the areas of a graph
    places: Ints  # (n,)
    links: sparse.csr_array  # (s, s)
    times: Ints  # (n,)
    term: str | None  # that which already models them

    @property
    def name(self) -> str:
        return f"Spatial correlation over {', '.join(self.columns)}"


def suspected(
    fit: Fit, rows: Table, data: Any, time: str | None, coordinates: Any
) -> tuple[Column | None, list[Column]]:
    """Return the columns that a user has named for a time and for coordinates, in the rows that are checked."""
    coordinates = as_names(coordinates, "coordinates")
    if len(coordinates) not in (0, 2):
        raise ModelValidationError(f"coordinates takes the names of two columns, not {coordinates}.")
    names = [*([] if time is None else [time]), *coordinates]
    for name in names:
        check_name(name, "time or a coordinate, the name of a column,")
        if data is None and name not in rows.columns:
            raise DataContractError(f"The model does not read '{name}', so pass the table that has it as data=.")
    table = rows if data is None or not names else fit.read(data, names).take(rows.positions)
    for name in names:
        table.require(~table[name].missing, table[name], "A time or a coordinate cannot be missing")
    return None if time is None else table[time].as_quantity(), [table[name] for name in coordinates]


def _dimensions(fit: Fit, table: Table, *kinds: str) -> list[Dimension]:
    views = (component.view for component in components_of(fit, table, 0))
    found = (each for view in views for each in view.dimensions if each.kind in kinds and each.expression)
    return list({each.name: each for each in found}.values())


def _codes(table: Table, names: Sequence[str]) -> Ints:
    """Return a number (n,) for each combination of some columns' values."""
    codes = np.zeros(len(table), dtype=np.int64)
    for name in names:
        own, distinct = pd.factorize(table[name].values)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes


def series_in(fit: Fit, table: Table, time: Column | None) -> Iterator[Series]:
    """Yield the orders to test, for each grouping of the random or absorbed effects, or else for the whole table.

    Unless the `time` is given, it is a column that has no ties within a group, and is a date, the index of a series, or
    evenly spaced. Without one the table's own order is tested, unless that is the order of the responses. Tables of
    survival are so often sorted by outcome, in one way or another, that theirs never is.
    """
    terms = {term.name: term for predictor in fit.structure.description.predictors for term in predictor.terms}
    indices = {each.expression.text for each in _dimensions(fit, table, "time") if each.expression}
    blocks = (placed.block for placed in fit.structure.blocks if placed.block.is_random or placed.block.is_absorbed)
    labels = ([name for name in names_in(*terms[block.name].label_inputs) if name not in indices] for block in blocks)
    groupings = [list(names) for names in dict.fromkeys(map(tuple, labels)) if names]
    grouped = {name for names in groupings for name in names}
    columns = (table[name].as_quantity() for name in fit.covariate_names if name not in grouped)
    times = [time] if time else [column for column in columns if not column.is_factor or column.name in indices]
    response = evaluate(fit.structure.description.response, table).values
    for names in groupings or [[]]:
        groups, group = _codes(table, names), ":".join(names) or None
        if len(table) < _SHORTEST_SERIES * (groups.max() + 1):
            continue
        for column in times:
            order = np.lexsort([column.values, groups])
            steps = np.diff(column.values[order])[np.diff(groups[order]) == 0].astype(np.float64)
            is_time = column.kind == "date" or column.name in indices or _is_regular(steps)
            if time or (steps.all() and is_time):
                yield Series(column.name, group, order, groups)
                break
        else:
            if isinstance(fit.family, Survival):
                continue
            order = np.argsort(groups, kind="stable")
            rises = np.diff(response[order].astype(np.float64))[np.diff(groups[order]) == 0]
            if np.count_nonzero(np.diff(groups)) == groups.max() and (rises > 0).any() and (rises < 0).any():
                yield Series(None, group, order, groups)


def _is_regular(steps: Floats) -> bool:
    return bool(np.isclose(steps, np.median(steps), rtol=1e-6, atol=0).mean() >= _REGULAR)


def serial_test(z: Floats, groups: Ints) -> Test | None:
    """Test whether neighbours among the residuals `z` (n,) are alike, given `groups` (n,) whose rows are adjacent.

    The null distribution is that of shuffling each group (Wald and Wolfowitz 1943), so it allows for the group's own
    mean. The statistic is the lag-one correlation beyond what shuffling gives.
    """
    groups = pd.factorize(groups)[0]
    sizes, is_pair = np.bincount(groups), groups[1:] == groups[:-1]
    z = z - (np.bincount(groups, z) / sizes)[groups]
    squares, fourths = np.bincount(groups, z**2), np.bincount(groups, z**4)
    moments = (squares**2 - fourths + (squares**2 - 2 * fourths) / np.maximum(sizes - 1, 1)) / sizes
    excess, variance = (z[1:] * z[:-1]) @ is_pair + np.sum(squares / sizes), np.sum(moments - (squares / sizes) ** 2)
    if np.sum(np.maximum(sizes - 2, 0)) < _FEWEST_PAIRS:
        return None
    return Test(float(excess / (squares @ (1 - 1 / sizes))), float(ndtr(-excess / np.sqrt(variance))))


def sites_in(fit: Fit, table: Table, coordinates: Sequence[Column]) -> Iterator[Sites]:
    """Yield the places to test: those given, each graph's areas, and each pair of coordinates.

    Coordinates are the two covariates of a field or a surface, or any two with their usual names.
    """
    indices = [
        name for each in _dimensions(fit, table, "time") if each.expression for name in names_in(each.expression)
    ]
    times = _codes(table, [name for name in indices[:1] if name in table.columns])
    for area in _dimensions(fit, table, "area"):
        assert area.expression and area.values is not None
        yield Sites([area.name], evaluate(area.expression, table).match(area.values), area.links, times, area.name)
    known = {name.lower(): table[name] for name in fit.covariate_names if not table[name].is_factor}
    pairs: list[tuple[Sequence[Column], str | None]] = [
        ([evaluate(each.expression, table) for each in numbers if each.expression], component.view.name)
        for component in components_of(fit, table, 0)
        if len(numbers := [each for each in component.view.dimensions if each.kind == "number"]) == 2
    ]
    pairs += [([known[name] for name in names], None) for names in _COORDINATES if known.keys() >= set(names)]
    seen = set()
    for columns, term in [*pairs, (coordinates, None)]:
        if len(columns) == 2 and (key := frozenset(column.name for column in columns)) not in seen:
            seen.add(key)
            points = np.column_stack([column.numbers() for column in columns])
            yield Sites([column.name for column in columns], *_nearest(points), times, term)


def _nearest(points: Floats) -> tuple[Ints, sparse.csr_array]:
    """Return each row's site (n,), and links from each site to its nearest, with both coordinates standardised."""
    from scipy.spatial import KDTree

    sites, places = np.unique(points, axis=0, return_inverse=True)
    sites, count = sites / sites.std(axis=0).clip(1e-300), min(_NEIGHBOURS + 1, len(sites))
    nearest = KDTree(sites).query(sites, list(range(1, count + 1)))[1][:, 1:]
    pairs = np.arange(len(sites)).repeat(count - 1), nearest.ravel()
    return places.ravel(), sparse.csr_array((np.ones(nearest.size), pairs), shape=(len(sites),) * 2)


def spatial_test(z: Floats, sites: Sites) -> Test | None:
    """Test whether the residuals `z` (n,) of neighbouring sites are alike, by the I of Moran (1950).

    The rows of a site and time are pooled first. The variance is that of random signs, so spreads may differ.
    """
    cells = sites.places, sites.times
    shape, links = (sites.links.shape[0], sites.times.max() + 1), 1.0 * (sites.links + sites.links.T > 0)
    counts = sparse.csr_array((np.ones(z.size), cells), shape=shape)
    pooled = sparse.csr_array((z - z.mean(), cells), shape=shape).multiply(counts.power(-0.5))
    total, variance, pairs = (
        (links @ own).multiply(own).sum() for own in (pooled, pooled.power(2), 1.0 * (counts > 0))
    )
    if pairs < 2 * _FEWEST_PAIRS:
        return None
    return Test(float(total / pairs / np.mean(pooled.data**2)), float(ndtr(-total / np.sqrt(2 * variance))))
