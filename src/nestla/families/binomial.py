from dataclasses import dataclass, field

import numpy as np
from scipy.special import betainc, gammaln

from nestla.arguments import check_name
from nestla.data.table import Table
from nestla.errors import CompilationError, DataContractError
from nestla.families.base import Family, Observations, Support
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats, snapped
from nestla.numerics.calculus.jet import Value


class TrialsError(CompilationError, DataContractError):
    """The number of trials is invalid. This is an error both in the data and in building the model."""


@dataclass(frozen=True)
class TrialFamily(Family):
    """The base class of the families that count successes among trials."""

    link: str = field(default="logit", kw_only=True)

    links = ("logit", "probit", "cloglog", "log", "identity")
    means = (0, 1)

    def log_density(self, rows: Observations, eta: Value) -> Value:
        return self.link_function.log_sequence(eta, rows.y, rows.trials)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats) -> Value:
        return rng.binomial(np.asarray(rows.trials, dtype=np.int64), self.response_mean(eta).clip(0, 1))

    def cdf(self, rows: Observations, eta: Floats) -> Value:
        failures = rows.trials - rows.y
        return np.where(failures > 0, betainc(failures, rows.y + 1, 1 - self.response_mean(eta).clip(0, 1)), 1.0)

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
        "and for continuous proportions use the beta family.",
        (0, np.inf),
        is_discrete=True,
    )


@dataclass(frozen=True)
class Binomial(TrialFamily):
    """The number of successes among the trials that the column `trials` counts."""

    trials: str | Node

    key = "binomial"
    support = Support(
        "whole numbers of successes from 0 to the number of trials",
        lambda rows: (rows.y >= 0) & (rows.y <= rows.trials) & (rows.y == np.rint(rows.y)),
        "If these are proportions, multiply them by the trials.",
        (0, np.inf),
        is_discrete=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.trials, Node):
            check_name(self.trials, "trials, the name of a column,")

    def log_constant(self, rows: Observations) -> Value:
        return gammaln(rows.trials + 1) - gammaln(rows.y + 1) - gammaln(rows.trials - rows.y + 1)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.trials if isinstance(self.trials, Node) else name(self.trials),)

    def read_trials(self, table: Table) -> Floats:
        column = evaluate(self.inputs[0], table)
        trials = snapped(column.numbers())
        fewest = 0 if isinstance(self.trials, Node) else 1  # cbind(0, 0) is an empty cell of a table
        valid = (trials >= fewest) & (trials == np.rint(trials))
        table.require(valid, column, "Binomial needs whole, positive numbers of trials", error=TrialsError)
        return trials
