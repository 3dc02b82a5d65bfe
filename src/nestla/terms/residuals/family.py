"""The Gaussian family of `correlation=` and `known_sd=`."""

from dataclasses import dataclass, field

import numpy as np

from nestla.data.column import Column
from nestla.data.table import Table
from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.gaussian import SIGMA, Gaussian
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.probabilities import Tails
from nestla.parameters.declared import ESTIMATE, Setting
from nestla.terms.residuals.base import CorrelatedRows, Correlation, WithCorrelation


@dataclass(frozen=True)
class StructuredGaussian(Gaussian, WithCorrelation):
    """Normal errors with a `correlation` within subjects, or with standard deviations that a column gives, or both.

    Its auxiliary parameters are sigma, which multiplies a `known_sd`, and then those of the correlation. The methods of
    a row describe its marginal distribution.
    """

    correlation: Correlation | None = field(default=None, kw_only=True)
    known_sd: Node | None = field(default=None, kw_only=True)

    shape_advice = "No other family has such residuals, so transform the response, or use robust=True."

    @property
    def label(self) -> str:
        return "Gaussian"

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:  # type: ignore[override]
        return SIGMA, *(self.correlation.parameters if self.correlation else ())

    def setting(self, name: str) -> Setting:
        return self.sigma if name == SIGMA.name else ESTIMATE

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *super().initial_auxiliaries(moments), *(self.correlation.initial if self.correlation else ())

    def reported_thetas(self, thetas: Floats) -> Floats:
        if not self.correlation:
            return thetas
        count = len(self.correlation.parameters)
        return np.hstack([thetas[:, :-count], self.correlation.reported_thetas(thetas[:, -count:])])

    @property
    def inputs(self) -> tuple[Node, ...]:
        visit = self.correlation.panel.visit if self.correlation and self.correlation.has_variances else None
        return tuple(filter(None, (self.known_sd, visit)))

    def with_inputs(self, rows: Observations, table: Table) -> Observations:
        if self.known_sd:
            column = evaluate(self.known_sd, table)
            table.require(column.numbers() > 0, column, "known_sd needs standard deviations above zero")
            rows = rows._replace(weight=column.numbers() ** -2)
        if self.correlation and self.correlation.has_variances:
            rows = rows._replace(visit=self.correlation.visits(table))
        return rows

    def completed(self, rows: Observations, response: Column, table: Table) -> Observations:
        return self.with_inputs(rows, table)

    @property
    def dependence_label(self) -> str:
        return f"correlation='{self.correlation.panel.name}'" if self.correlation else ""

    @property
    def dependence_inputs(self) -> tuple[Node, ...]:
        return self.correlation.panel.inputs if self.correlation else ()

    def dependence_in(self, rows: Observations, table: Table) -> CorrelatedRows:
        assert self.correlation
        return self.correlation.rows_of(table)

    def marginal_sigma(self, rows: Observations, sigma: Value, *own: Value) -> Value:
        """Return each row's sd at a weight of 1."""
        return sigma * self.correlation.sd_ratio(rows.visit, own) if self.correlation else sigma

    def log_density(self, rows: Observations, eta: Value, sigma: Value, *own: Value) -> Value:
        return super().log_density(rows, eta, self.marginal_sigma(rows, sigma, *own))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value, *own: Value) -> Value:
        return super().draw(rng, rows, eta, self.marginal_sigma(rows, sigma, *own))

    def cdf(self, rows: Observations, eta: Floats, sigma: Value, *own: Value) -> Value:
        return super().cdf(rows, eta, self.marginal_sigma(rows, sigma, *own))

    def log_tails(self, rows: Observations, eta: Value, sigma: Value, *own: Value) -> Tails:
        return super().log_tails(rows, eta, self.marginal_sigma(rows, sigma, *own))

    def deviance(self, rows: Observations, eta: Floats, sigma: Value, *own: Value) -> Value:
        return super().deviance(rows, eta, sigma)
