"""A fit keeps a summary of each numeric covariate, so that marginal means need none of its rows."""

from typing import NamedTuple

import numpy as np

from nestla.data.source import Source, Spread
from nestla.data.table import Table
from nestla.formula.expressions import names_in
from nestla.model.structure import Structure


class CovariateSummary(NamedTuple):
    """This describes a column of numbers over the training rows. Dates are counted in days."""

    mean: float
    sd: float  # with the number of rows as its divisor
    low: float
    high: float
    is_date: bool

    @property
    def has_two_values(self) -> bool:
        """Return whether every row is at one end of the range, as only then is the variance the greatest possible."""
        return self.sd > 0 and bool(np.isclose(self.sd**2 / (self.high - self.mean), self.mean - self.low, 1e-9, 0))


class _Extent(NamedTuple):
    spread: Spread
    low: float
    high: float

    def merged(self, other: "_Extent") -> "_Extent":
        return _Extent(self.spread.merged(other.spread), min(self.low, other.low), max(self.high, other.high))


def population_components(structure: Structure) -> dict[str, list[str]]:
    """Return the columns that each term and offset reads, for all but the random terms."""
    random = {placed.block.name for placed in structure.blocks if placed.block.is_random}
    components = (each for predictor in structure.description.predictors for each in predictor.components().items())
    return {name: names_in(*nodes) for name, nodes in components if name not in random}


def summarise_covariates(structure: Structure, rows: Source) -> dict[str, CovariateSummary]:
    """Return a summary of each column of numbers or dates that the `population_components` read."""
    head = rows.head
    factors = {factor.expression.text for placed in structure.blocks for factor in placed.block.closed_factors}
    read = dict.fromkeys(name for names in population_components(structure).values() for name in names)
    kinds = {name: head[name].as_quantity() for name in read if name in head.columns and name not in factors}
    names = [name for name, column in kinds.items() if not column.is_factor]

    def extents(part: Table) -> list[_Extent]:
        counts, columns = structure.description.frequencies_in(part), (part[name].numbers() for name in names)
        return [_Extent(Spread.of(values, counts), float(values.min()), float(values.max())) for values in columns]

    found = rows.gather(extents, lambda a, b: list(map(_Extent.merged, a, b))) if names else []
    return {
        name: CovariateSummary(
            spread.mean, (spread.squares / spread.total) ** 0.5, low, high, kinds[name].kind == "date"
        )
        for name, (spread, low, high) in zip(names, found, strict=True)
    }
