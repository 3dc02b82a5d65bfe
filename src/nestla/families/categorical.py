"""The base class of the families whose response is one of a few levels."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from nestla.data.column import Column
from nestla.data.source import Source
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.families.base import Family, Observations, Support
from nestla.families.links import LINKS, Link
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value


@dataclass(frozen=True)
class Categorical(Family):
    """A family whose y is the position of a row's level, from 0. It predicts the probability of each level."""

    levels: Sequence[Hashable] | None = None
    link: str = field(default="logit", kw_only=True)
    counts: tuple[int, ...] = field(default=(), kw_only=True, repr=False)  # training rows in each level

    most_levels: ClassVar[int]
    support = Support(
        "one of the levels that it was given or fitted to", lambda rows: rows.y >= 0, "", (0, np.inf), True
    )
    is_jointly_concave = True

    def __post_init__(self) -> None:
        if self.levels is not None:
            # A set of strings would have another order in each run.
            is_list = np.iterable(self.levels) and not isinstance(self.levels, str | set | frozenset)
            levels = tuple(self.levels) if is_list else ()
            if not (is_list and all(isinstance(each, Hashable) for each in levels)) or len(set(levels)) < len(levels):
                raise ModelValidationError(f"levels must be a list without repeats, not {self.levels!r}.")
            object.__setattr__(self, "levels", levels)
        super().__post_init__()

    @abstractmethod
    def own_order(self, response: Column) -> pd.Index:
        """Return the response's levels, in the order that they have if none is given."""

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        """Return a copy with the levels that occur. An empty level would have no finite coefficient."""
        column = evaluate(response, observed.representatives(lambda part: [evaluate(response, part).values]))
        levels = self.own_order(column) if self.levels is None else pd.Index(self.levels)
        counts = observed.gather(
            lambda part: np.bincount(evaluate(response, part).match(levels) + 1, minlength=len(levels) + 1)[1:], np.add
        )
        if not 2 <= np.count_nonzero(counts) <= self.most_levels:
            raise DataContractError(
                f"The {self.key} family needs 2 to {self.most_levels} levels, but '{column.name}' has "
                f"{np.count_nonzero(counts):,}" + ("." if self.levels is None else f" of {listing(levels)}.")
            )
        return replace(self, levels=levels[counts > 0].tolist(), counts=tuple(counts[counts > 0].tolist()))

    def read_response(self, response: Column) -> Floats:
        return response.match(pd.Index(self.levels)).astype(np.float64)

    def as_response(self, drawn: Floats) -> pd.Categorical:
        return pd.Categorical.from_codes(pd.Index(self.scores).get_indexer(drawn), self.levels, ordered=True)

    def highest(self, rows: Observations) -> Value:
        return len(self.labels) - 1.0

    def initial_mean(self, rows: Observations) -> Floats:
        return np.full(rows.y.size, 0.5)

    deviance = Family.minus_twice_log_likelihood

    def fitted_mean(self, eta: Floats, variance: Floats, /, *auxiliaries: Value) -> Value:
        return self.expectation(eta, *auxiliaries)

    @property
    def link_function(self) -> Link:
        """Return the logit, on whose scale the probabilities are predicted, whatever the model's own link."""
        return LINKS["logit"]

    @property
    def labels(self) -> list[str]:
        return [str(level).removesuffix(".0" * isinstance(level, float)) for level in self.levels or ()]

    @property
    def scores(self) -> Floats:
        """Return the numbers that stand for the levels: their own values, or else 1, 2, 3 and so on."""
        levels = np.asarray(self.levels)
        return levels.astype(np.float64) if levels.dtype.kind in "biuf" else np.arange(1.0, levels.size + 1)
