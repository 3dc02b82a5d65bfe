from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from scipy.special import betainc, gammaln

from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError
from nestla.families.base import Family, Observations, Support, check_column, expressions
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, snapped
from nestla.numerics.calculus.jet import Value


class TrialsError(CompilationError, DataContractError):
    """The number of trials is invalid. This is an error both in the data and in building the model."""


class WithTrials(Family):
    """A mixin for a family whose field `trials` names a column. It goes last among the bases, or it resets `link`."""

    trials: str | Node | None
    has_whole_trials: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trials is not None:
            check_column(self.trials, "trials")

    @property
    def inputs(self) -> tuple[Node, ...]:
        return expressions(self.trials)

    def with_trials(self, trials: str | Node) -> Family:
        return super().with_trials(trials) if self.trials else replace(self, trials=trials)  # type: ignore[call-arg]

    def read_trials(self, table: Table) -> Floats | float:
        if self.trials is None:
            return 1.0
        column, is_whole = evaluate(self.inputs[0], table), self.has_whole_trials
        trials = snapped(column.numbers())
        valid = trials >= 0 if isinstance(self.trials, Node) else trials > 0  # cbind(0, 0) is an empty cell of a table
        need = f"Binomial needs {'whole, ' * is_whole}positive numbers of trials"
        table.require(valid & (trials == np.rint(trials)) if is_whole else valid, column, need, error=TrialsError)
        return trials


@dataclass(frozen=True)
class TrialFamily(Family):
    """The base class of the families that count successes among trials."""

    link: str = field(default="logit", kw_only=True)

    links: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog", "log", "identity")
    means = (0, 1)

    def log_density(self, rows: Observations, eta: Value) -> Value:
        return self.link_function.log_sequence(eta, rows.y, rows.trials)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats) -> Value:
        return rng.binomial(np.asarray(rows.trials, dtype=np.int64), self.response_mean(eta).clip(0, 1))

    def cdf(self, rows: Observations, eta: Floats) -> Value:
        failures = rows.trials - rows.y
        return np.where(failures > 0, betainc(failures, rows.y + 1, 1 - self.response_mean(eta).clip(0, 1)), 1.0)

    def highest(self, rows: Observations) -> Value:
        return rows.trials

    def initial_mean(self, rows: Observations) -> Floats:
        return (rows.y + 0.15) / (rows.trials + 0.3)

    def perfect_mean(self, rows: Observations) -> Floats:
        return np.clip(rows.y / np.maximum(rows.trials, 1), 1e-300, 1 - 1e-15)

    @property
    def title(self) -> str:
        return f"Binomial {self.link.capitalize()}"


@dataclass(frozen=True)
class Bernoulli(TrialFamily):
    """A yes-or-no outcome."""

    key = "bernoulli"
    support = Support(
        "0 or 1",
        lambda rows: (rows.y == 0) | (rows.y == 1),
        "For counts of successes give their trials, for proportions of them give the trials as weights=, "
        "and for continuous proportions use the beta or quasibinomial family. For more than two categories use the "
        "ordinal or multinomial.",
        (0, np.inf),
        is_discrete=True,
    )

    def with_trials(self, trials: str | Node) -> Family:
        return Binomial(trials, link=self.link)


@dataclass(frozen=True)
class Binomial(TrialFamily, WithTrials):
    """The number of successes among the trials that the column `trials` counts."""

    trials: str | Node

    key = "binomial"
    support = Support(
        "whole numbers of successes from 0 to the number of trials",
        lambda rows: (rows.y >= 0) & (rows.y <= rows.trials) & (rows.y == np.rint(rows.y)),
        "If these are proportions, multiply them by the trials. For fractional successes use the quasibinomial family.",
        (0, np.inf),
        is_discrete=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_column(self.trials, "trials")  # The mixin also allows None.

    def log_constant(self, rows: Observations) -> Value:
        return gammaln(rows.trials + 1) - gammaln(rows.y + 1) - gammaln(rows.trials - rows.y + 1)
