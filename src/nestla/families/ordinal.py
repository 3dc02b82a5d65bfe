from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from nestla.data.column import Column
from nestla.data.source import Source
from nestla.errors import DataContractError, ModelValidationError, listing
from nestla.families.base import AuxiliaryParameter, Family, Moments, Observations, Support
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value, in_rows, piecewise
from nestla.numerics.calculus.special import softplus

MAX_LEVELS = 30  # each cutpoint is a predictor, so the cost grows with the square of this


@dataclass(frozen=True)
class Ordinal(Family):
    """Ordered categories with proportional odds, P(y ≤ k) = expit(cₖ - η) (McCullagh 1980).

    The cutpoints cₖ take the place of the intercept. `levels` gives the order of the categories, lowest first. Numbers
    and ordered categoricals have one already.
    """

    levels: Sequence[Hashable] | None = None
    link: str = field(default="logit", kw_only=True)
    counts: tuple[int, ...] = field(default=(), kw_only=True, repr=False)  # training rows in each level

    key = "ordinal"
    links = ("logit",)
    support = Support(
        "one of the levels that it was given or fitted to", lambda rows: rows.y >= 0, "", (0, np.inf), True
    )
    is_jointly_concave, has_intercept, cdf_reads_one_auxiliary = True, False, True

    def __post_init__(self) -> None:
        if self.levels is not None:
            if isinstance(self.levels, str) or not np.iterable(self.levels) or pd.Index(self.levels).has_duplicates:
                raise ModelValidationError(f"levels must be a list without repeats, not {self.levels!r}.")
            object.__setattr__(self, "levels", tuple(self.levels))
        super().__post_init__()

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        names = (f"{low}|{high}" for low, high in pairwise(self._labels))
        return tuple(
            AuxiliaryParameter(name, None, "it is not bounded by the data", None, "identity") for name in names
        )

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        """Return a copy with the levels that occur. An empty level would have two equal cutpoints."""
        column = evaluate(response, observed.representatives(lambda part: [evaluate(response, part).values]))
        levels = _own_order(column) if self.levels is None else pd.Index(self.levels)
        counts = observed.gather(
            lambda part: np.bincount(evaluate(response, part).match(levels) + 1, minlength=len(levels) + 1)[1:], np.add
        )
        if not 2 <= np.count_nonzero(counts) <= MAX_LEVELS:
            raise DataContractError(
                f"An ordinal response needs 2 to {MAX_LEVELS} levels, but '{column.name}' has "
                f"{np.count_nonzero(counts):,}" + ("." if self.levels is None else f" of {listing(levels)}.")
            )
        return replace(self, levels=levels[counts > 0].tolist(), counts=tuple(counts[counts > 0].tolist()))

    def read_response(self, response: Column) -> Floats:
        return response.match(pd.Index(self.levels)).astype(np.float64)

    def log_density(self, rows: Observations, eta: Value, *cuts: Value) -> Value:
        def of_level(k: int) -> tuple[np.ndarray, Value]:
            own = np.flatnonzero(rows.y == k)
            ends = (in_rows(cuts[j], own) if 0 <= j < len(cuts) else None for j in (k - 1, k))
            return own, _log_between(in_rows(eta, own), *ends)

        return piecewise(rows.y.size, map(of_level, range(len(cuts) + 1)))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, *cuts: Value) -> Value:
        latent = rng.logistic(eta)
        return self.scores[sum(latent > cut for cut in cuts)]

    def cdf(self, rows: Observations, eta: Floats, *cuts: Value) -> Value:
        return expit(self.turning_point(rows, *cuts)[0] - eta)

    def turning_point(self, rows: Observations, *cuts: Value) -> tuple[Value, Value]:
        return np.select([rows.y == k for k in range(len(cuts))], cuts, np.inf), 1.0

    def initial_mean(self, rows: Observations) -> Floats:
        return np.full(rows.y.size, 0.5)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(logit(np.cumsum(self.counts)[:-1] / sum(self.counts)).tolist())

    def deviance(self, rows: Observations, eta: Floats, *cuts: Value) -> Value:
        return -2 * self.log_density(rows, eta, *cuts)

    def predictands(self, eta: Value, /, *cuts: Value) -> dict[str, Value]:
        def log_odds(low: Value, high: Value) -> Value:
            if low is None or high is None:
                return high - eta if low is None else eta - low
            below, above = _log_between(eta, None, low), _log_between(eta, high, None)
            return _log_between(eta, low, high) - below - softplus(above - below)

        intervals = pairwise((None, *cuts, None))
        return {f"p_{label}": log_odds(*ends) for label, ends in zip(self._labels, intervals, strict=True)}

    def expectation(self, eta: Floats, /, *cuts: Value) -> Value:
        steps = zip(np.diff(self.scores), cuts, strict=True)
        return self.scores[0] + sum(step * expit(eta - cut) for step, cut in steps)

    def fitted_mean(self, eta: Floats, variance: Floats, /, *cuts: Value) -> Value:
        return self.expectation(eta, *cuts)

    @property
    def _labels(self) -> list[str]:
        return [str(level).removesuffix(".0" * isinstance(level, float)) for level in self.levels or ()]

    @property
    def scores(self) -> Floats:
        """Return the numbers that stand for the levels: their own values, or else 1, 2, 3 and so on."""
        levels = np.asarray(self.levels)
        return levels.astype(np.float64) if levels.dtype.kind in "biuf" else np.arange(1.0, levels.size + 1)


def _log_between(eta: Value, low: Value, high: Value) -> Value:
    """Return the log probability that η plus a logistic error lies between two cutpoints. None means infinite."""
    if low is None or high is None:
        return -softplus(eta - high if low is None else low - eta)
    return np.log(-np.expm1(low - high)) - softplus(eta - high) - softplus(low - eta)


def _own_order(response: Column) -> pd.Index:
    """Return the response's levels in their natural order, or raise an error if they have none."""
    levels = response.distinct()
    if response.kind not in ("text", "category"):
        return levels
    numbers = response.levels_as_numbers()[np.unique(response.values)]
    if np.isnan(numbers).any():
        raise DataContractError(
            f"The levels of '{response.name}' ({listing(levels)}) have no order. Number them, make the column an "
            "ordered categorical, or pass family=Ordinal(levels=[lowest, ..., highest])."
        )
    return levels[np.argsort(numbers)]
