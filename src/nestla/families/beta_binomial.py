"""This module defines the beta-binomial family."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.binomial import Binomial, TrialFamily, WithTrials
from nestla.families.negative_binomial import SIZE, size_from
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.counts import beta_binomial_cdf
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import log_rising
from nestla.parameters.declared import Setting


@dataclass(frozen=True)
class BetaBinomial(TrialFamily, WithTrials):
    """Successes among `trials`, whose chance is beta with mean μ and precision `phi`.

    The variance is the binomial's times 1 + (trials - 1)/(1 + phi).
    """

    trials: str | Node | None = None
    phi: Setting = 1.0

    key, label = "beta-binomial", "Beta-Binomial"
    special_cases = (("binomial", 1),)
    links = ("logit", "probit", "cloglog")
    auxiliaries = (SIZE._replace(at_zero="no extra dispersion was found, so the counts are binomial"),)
    support, is_concave = Binomial.support, False

    @cached_property
    def _binomial(self) -> Binomial:
        if self.trials is None:
            raise ModelValidationError(
                "The beta-binomial family needs the number of trials in each row. Write cbind(successes, failures), "
                "pass trials=, or give proportions their trials as weights=."
            )
        return Binomial(self.trials, link=self.link)

    def read_trials(self, table: Table) -> Floats | float:
        return self._binomial.read_trials(table)

    def log_constant(self, rows: Observations) -> Value:
        return self._binomial.log_constant(rows)

    def pilot(self, rows: Observations, phi: Value) -> tuple[Value, Value]:
        targets, weights = self._binomial.pilot(rows)
        return targets, weights * (1 + phi) / (rows.trials + phi)

    def log_density(self, rows: Observations, eta: Value, phi: Value) -> Value:  # type: ignore[override]
        a, b = self._shapes(eta, phi)
        extra = log_rising(a, rows.y) + log_rising(b, rows.trials - rows.y) - log_rising(phi, rows.trials)
        return super().log_density(rows, eta) + extra

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, phi: Value) -> Value:  # type: ignore[override]
        return rng.binomial(np.asarray(rows.trials, dtype=np.int64), rng.beta(*self._shapes(eta, phi)))

    def cdf(self, rows: Observations, eta: Floats, phi: Value) -> Value:  # type: ignore[override]
        log_first = self.log_density(rows._replace(y=np.zeros(1)), eta, phi)
        return beta_binomial_cdf(rows.y, rows.trials, *self._shapes(eta, phi), log_first)

    def _shapes(self, eta: Value, phi: Value) -> tuple[Value, Value]:
        """Return the beta's two shapes. They stay above where their derivatives would overflow."""
        link = self.link_function
        return link.mean(eta) * phi + 1e-60, np.exp(link.log_complement(eta)) * phi + 1e-60

    def perfect_mean(self, rows: Observations) -> Floats:
        return super().perfect_mean(rows).clip(1e-15)

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (5.0,)

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return size_from(eta)

    def deviance(self, rows: Observations, eta: Floats, phi: Value) -> Value:
        """Return the absolute deviance. The observed share does not quite maximise this density."""
        return np.abs(super().deviance(rows, eta, phi))

    @property
    def title(self) -> str:
        return f"{self.label} {self.link.capitalize()}"
