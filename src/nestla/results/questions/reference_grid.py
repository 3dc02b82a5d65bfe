"""This module lays out the reference grid over which marginal means are averaged (Searle, Speed and Milliken 1980).

The grid is every combination of the factors' levels, and is never formed. A predictor is a sum of terms, so factors
that share no term are averaged over one group at a time, with the others held at their first levels.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import ArgumentTypeError, DataContractError, ModelValidationError, UnknownNameError, listing
from nestla.formula.expressions import standing_for
from nestla.model.covariates import CovariateSummary, population_components, summarise_covariates
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.memory import require_memory
from nestla.results.prediction.given_rows import no_rows

_MICROSECONDS_IN_A_DAY = 86_400e6


class ReferenceGrid(NamedTuple):
    """Each of q means is a weighted sum over the n rows of a table."""

    labels: pd.DataFrame  # a row for each mean; the last column varies fastest
    table: Table
    weights: sparse.csr_array  # (q, n)

    def shifted(self, name: str, step: float) -> "ReferenceGrid":
        """Return the grid with a step added to a column of numbers, or that many days to one of dates."""
        column = self.table[name].as_quantity()
        moved = _column_of(name, column.numbers() + step, column.kind == "date")
        return self._replace(table=Table({**self.table.columns, name: moved}, self.table.positions))


class Variables:
    """These are the columns that a model's terms read, but for those that only random terms do."""

    def __init__(self, fit: Fit, rows: Table | None, are_given: bool) -> None:
        """Take any training rows. If they `are_given` by the user, numbers are held at the means of those."""
        structure, self._rows, components = fit.structure, rows, population_components(fit.structure)
        random = {placed.block.name for placed in structure.blocks if placed.block.is_random}
        self.fit, self._all_columns = fit.without(random), fit.covariate_names
        self._terms = [set(names) & set(self._all_columns) for names in components.values()]
        self.names = self.fit.covariate_names
        factors = [factor for p in structure.blocks if not p.block.is_random for factor in p.block.closed_factors]
        self._levels = {factor.expression.text: factor.levels for factor in factors}
        self._spellings = {factor.name: factor.expression.text for factor in factors}
        # A factor that is computed from columns, such as cut(x, 3), can be given its levels directly.
        self._keys = {f.expression.text: standing_for(f.expression) for f in factors if f.expression.kind != "name"}
        self._summaries = summarise_covariates(structure, rows) if rows and are_given else fit.record.covariates

    def find(self, name: object) -> str:
        """Return the variable that a user has named, with or without its `C()`."""
        known = {each: each for each in (*self.names, *self._levels)}
        for spelling, found in (known | self._spellings).items():
            if isinstance(name, str) and spelling.replace(" ", "") == name.replace(" ", ""):
                return found
        choices = f"The choices are {listing(known, 30)}." if known else "The model has none."
        if name in self._all_columns:
            raise UnknownNameError(
                f"Only random effects read '{name}', and marginal means set those to zero. {choices}"
            )
        raise UnknownNameError(f"The model has no factor or covariate '{name}'. {choices}")

    def summary(self, name: str) -> CovariateSummary | None:
        """Return the summary of a covariate, or None for a factor."""
        if name in self._levels or name in self._summaries:
            return self._summaries.get(name)
        return summarise_covariates(self.fit.structure, self._training(f"the values of '{name}'")).get(name)

    def grid(self, by: Sequence[str], focal: Sequence[str], at: Any) -> ReferenceGrid:
        """Return a mean for each combination of `by` and `focal` variables, and of any numbers in `at`.

        A factor that is nested in others is also labelled by those, and has only the combinations that occur.
        """
        given, nests = self._read(at), self._nests()
        named = [*by, *focal]
        if len(set(named)) < len(named):
            raise ModelValidationError(f"Each variable can be named once, but the call has {listing(named)}.")
        outer = [parent for name in named for parent in nests.get(name, ())]
        outer += [name for name in given if name in self._keys or not self._is_factor(name, given[name])]
        labelled = [*dict.fromkeys(name for name in outer if name not in named), *named]
        values = {
            name: given[name] if name in given else self._default(name, name in labelled)
            for name in dict.fromkeys((*self.names, *labelled))
        }
        sizes = {name: len(column.values) for name, column in values.items()}
        shown = _combinations({name: sizes[name] for name in labelled})
        for name in nests.keys() & labelled:
            shown = shown[self._occurs(shown, [name, *nests[name]], values)].reset_index(drop=True)

        averaged = [name for name in values if name not in labelled and sizes[name] > 1]
        groups = _connected(averaged, [*self._terms, *({name, *parents} for name, parents in nests.items())])
        pieces = [self._averaged_over(group, shown, values, nests) for group in groups]
        pieces.append((shown.assign(**{"": shown.index}), np.full(len(shown), 1.0 - len(groups))))
        codes, weights = pd.concat([piece for piece, _ in pieces]), np.concatenate([weight for _, weight in pieces])
        codes, positions = codes.reindex(columns=["", *values]).fillna(0).astype(np.int64), np.arange(weights.size)
        columns = {self._keys.get(name, name): column.take(codes[name].to_numpy()) for name, column in values.items()}
        labels = {name: _as_shown(values[name])[shown[name].to_numpy()] for name in labelled}
        matrix = sparse.csr_array((weights, (codes[""], positions)), shape=(len(shown), weights.size))
        return ReferenceGrid(pd.DataFrame(labels, shown.index), Table(columns, positions), matrix)

    def _averaged_over(
        self, group: list[str], shown: pd.DataFrame, values: dict[str, Column], nests: dict[str, list[str]]
    ) -> tuple[pd.DataFrame, Floats]:
        """Return the codes and weights of the rows that average over a group. The column "" numbers their means."""
        cells = _combinations({name: len(values[name].values) for name in group})
        require_memory(20 * len(shown) * len(cells) * len(values), f"A reference grid over {listing(group)}")
        codes = shown.assign(**{"": shown.index}).merge(cells, how="cross")
        weights = np.full(len(codes), 1 / len(cells))
        for name in nests.keys() & group:
            with_parents = codes.reindex(columns=[name, *nests[name]], fill_value=0)
            occurs = pd.Series(self._occurs(with_parents, [name, *nests[name]], values))
            share = occurs.groupby([with_parents[parent] for parent in nests[name]]).transform("mean")
            weights *= (occurs / share).fillna(1).to_numpy()
        return codes[weights > 0], weights[weights > 0]

    def _nests(self) -> dict[str, list[str]]:
        """Return the factors that each nested one lies within, by the formula as in `a/b`, or by the data."""
        nests, aliased = dict[str, list[str]](), self.fit.problem.aliasing.coefficients.size
        terms = {name: [term for term in self._terms if name in term] for name in self.names if name in self._levels}
        for inner, outer in permutations(terms, 2):
            together = [term for term in terms[inner] if outer in term]
            if together:
                is_nested = len(together) == len(terms[inner]) < len(terms[outer])
            elif is_nested := 0 < len(self._levels[outer]) - 1 <= min(aliased, len(self._levels[inner]) - 2):
                is_nested = len(self._cells([inner, outer])) == len(self._levels[inner])
            if is_nested:
                nests.setdefault(inner, []).append(outer)
        return nests

    def _cells(self, factors: list[str]) -> pd.MultiIndex:
        """Return the combinations of some factors' codes that occur in the training rows."""
        rows = self._training(f"the nesting of {listing(factors)}")
        return pd.MultiIndex.from_arrays([rows[name].match(self._levels[name]) for name in factors]).unique()

    def _occurs(self, codes: pd.DataFrame, factors: list[str], values: dict[str, Column]) -> np.ndarray:
        if self.fit.problem.aliasing.probe is None:  # No cell is empty.
            return np.ones(len(codes), dtype=bool)
        levels = [values[name].match(self._levels[name])[codes[name].to_numpy()] for name in factors]
        return np.asarray(pd.MultiIndex.from_arrays(levels).isin(self._cells(factors)))

    def _training(self, purpose: str) -> Table:
        if self._rows is None:
            raise no_rows(f"finding {purpose}")
        return self._rows

    def _is_factor(self, name: str, column: Column) -> bool:
        return name in self._levels or column.as_quantity().is_factor

    def _default(self, name: str, is_labelled: bool) -> Column:
        """Return a factor's levels, or a covariate's mean. One that labels the means shows its values if it has two."""
        if name in self._levels:
            return Column.from_series(name, pd.Series(self._levels[name]))
        if (summary := self.summary(name)) is None:
            column = self._training(f"the levels of '{name}'")[name]
            return column.take(np.unique(column.values, return_index=True)[1])
        points = [summary.low, summary.high] if is_labelled and summary.has_two_values else [summary.mean]
        return replace(_column_of(name, np.array(points), summary.is_date), zone=self.fit.record.zones.get(name))

    def _read(self, at: Any) -> dict[str, Column]:
        """Return the distinct values that `at` gives each variable, in the user's order."""
        if not isinstance(at, Mapping | pd.DataFrame | None):
            raise ArgumentTypeError(f'at must map names to values, as in at={{"x": [1, 2]}}, not {at!r:.80}.')
        given = {}
        for key, wanted in () if at is None else at.items():
            name = self.find(key)
            table = self.fit.read({name: wanted if np.ndim(wanted) else [wanted]}, [name])
            if not len(table) or table[name].missing.any():
                raise DataContractError(f"at= needs at least one value of '{name}', and none may be missing.")
            table.require_finite()
            column = table[name].take(np.sort(np.unique(table[name].values, return_index=True)[1]))
            given[name] = self._default(name, True).take(self.codes(column)) if name in self._levels else column
        return given

    def codes(self, column: Column, levels: pd.Index | None = None) -> Ints:
        """Return the place of each of a user's values among a factor's levels, or among these."""
        levels = self._levels[column.name] if levels is None else levels
        if ((codes := column.match(levels)) < 0).any():
            raise UnknownNameError(
                f"'{column.name}' has no level {listing(column.labels()[codes < 0])}. "
                f"The choices are {listing(levels, 30)}."
            )
        return codes


def _column_of(name: str, values: Floats, is_date: bool) -> Column:
    dated = (values * _MICROSECONDS_IN_A_DAY).round().astype("datetime64[us]") if is_date else values
    return Column.from_series(name, pd.Series(dated))


def _as_shown(column: Column) -> pd.Index:
    labels = column.labels()
    return labels.tz_localize("UTC").tz_convert(column.zone) if column.zone else labels


def _combinations(sizes: Mapping[str, int]) -> pd.DataFrame:
    """Return every combination of some variables' codes. The last varies fastest."""
    count = math.prod(sizes.values())
    require_memory(20 * count * len(sizes), f"A reference grid over {listing(sizes)}")
    return pd.DataFrame(np.indices(list(sizes.values())).reshape(len(sizes), count).T, columns=list(sizes))


def _connected(names: Sequence[str], links: Iterable[set[str]]) -> list[list[str]]:
    """Return the groups into which some names are joined by sets that hold several of them."""
    groups = [{name} for name in names]
    for link in links:
        joined = [group for group in groups if group & link]
        groups = [group for group in groups if not group & link] + [set[str]().union(*joined)] * bool(joined)
    return [[name for name in names if name in group] for group in groups]
