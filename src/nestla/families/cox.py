"""Proportional hazards with a baseline that is left free (Cox 1972)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.families.base import Observations, check_column
from nestla.families.curves import FollowUp, Survival
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import finite_exp


@dataclass(frozen=True)
class CoxSurv(Survival):
    """A time whose hazard is exp(η) times any baseline, fitted by the partial likelihood with Efron's ties.

    `event` and `entry` are as in `WeibullSurv`. `strata` names a column whose levels have baselines of their own.
    """

    entry: str | Node | None = None
    strata: str | Node | None = None

    key = "coxsurv"
    label = "Cox"
    dependence_label = "survival_likelihood='cox'"
    predictor_scale = "log hazard"
    has_intercept, allows_event_at_zero, is_partial = False, True, True
    shape_advice = "Look for a missing term, such as a frailty."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strata is not None:
            check_column(self.strata, "strata")
        if self.is_interval_censored or self.background_hazard:
            what = "background_hazard" if self.background_hazard else "interval or left censoring"
            raise ModelValidationError(
                f"The partial likelihood of a Cox model cannot allow for {what}. Leave out survival_likelihood: the "
                "default has proportional hazards and a flexible baseline too."
            )

    @property
    def stratum(self) -> Node | None:
        """Return the expression whose levels are the strata, if there are any."""
        return name(self.strata) if isinstance(self.strata, str) else self.strata

    def dependence_in(self, rows: Observations, table: Table) -> FollowUp:
        strata = pd.factorize(evaluate(self.stratum, table).values, sort=True)[0] if self.stratum else None
        return FollowUp.of(rows, table, strata)

    def standardised(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return eta

    def log_likelihood(self, u: Floats, event: Value, exposure: Value, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return it for an `eta` that includes the log of the baseline, or of its cumulative hazard."""
        return eta * event - finite_exp(eta) * exposure

    def log_constant(self, rows: Observations) -> Value:
        return 0.0

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        return 0.0, 0.05 + 0.95 * rows.event

    def fitted_mean(self, eta: Floats, variance: Floats, /, *auxiliaries: Value) -> Value:
        """Return the hazard relative to the baseline."""
        return np.exp(eta)
