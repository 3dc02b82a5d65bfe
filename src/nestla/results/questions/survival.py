"""This module holds the questions that only a survival model answers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.curves import Survival
from nestla.families.links import LINKS
from nestla.numerics.runtime.threads import running
from nestla.results.checking.outcomes import concordance, strata_in
from nestla.results.effects.averages import averages, checked_readings
from nestla.results.effects.contrast import stacked
from nestla.results.estimates import Estimates, estimate_table, tails
from nestla.results.prediction.curves import baseline_of
from nestla.results.prediction.fitted_curves import warn_of_repairs
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.prediction.readings import Readings


class SurvivalQuestions:
    _fit: Fit

    def _rows(self, data: Any, purpose: str) -> GivenRows:
        raise NotImplementedError

    def _without(self, exclude: Iterable[str] | str) -> Fit:
        raise NotImplementedError

    def hazard_ratio(
        self, a: Any, b: Any, times: Any, *, level: float = 0.95, exclude: Iterable[str] | str = ()
    ) -> pd.DataFrame:
        """Return an estimate table of the hazard of the one-row table `a` over that of `b`, with a row for each time.

        The limits are symmetric in the log, and the test is of a ratio of 1. `exclude` is as in `predict`.
        """
        tails(level)
        fit = _of_survival(self._without(exclude), "hazard_ratio")
        readings = checked_readings(fit, times)
        assert readings
        with running(fit.threads):
            table, shares = stacked(fit, a, b, None)
            _require_comparable(fit, table, shares)
            unique, places = np.unique(readings.times, return_inverse=True)
            parts = averages(fit, table, shares, Readings.log_hazards(unique))
        differences = np.kron(np.eye(unique.size)[places], [1, -1])
        found = Estimates.of(fit.weights, [part.linearised(differences) for part in parts])
        return estimate_table(pd.DataFrame({"time": readings.times}), found.columns(level, LINKS["log"]))

    @property
    def concordance(self) -> float:
        """Return Harrell's C of the training rows: how often the row of a pair that failed first had the higher risk.

        Pairs are within strata, and a tie in risk counts as a half. An effect that changes is taken at a typical time.
        """
        fit = _of_survival(self._fit, "concordance")
        if fit.record.concordance is None:
            with running(fit.threads):
                fit.record = fit.record._replace(concordance=concordance(fit, self._rows(None, "concordance").table))
        assert fit.record.concordance is not None
        return fit.record.concordance


def _of_survival(fit: Fit, question: str) -> Fit:
    if not isinstance(fit.family, Survival):
        raise ModelValidationError(f"{question} is only for survival models, whose response is Surv(time, event).")
    return fit


def _require_comparable(fit: Fit, table: Table, shares: Any) -> None:
    if (counts := np.count_nonzero(shares, axis=1)).max() > 1:
        raise DataContractError(
            f"A hazard ratio compares one row with one other, but a has {counts[0]:,} and b has {counts[1]:,}. "
            "For averages over many rows use contrast()."
        )
    if fit.record.baseline and np.ptp(strata_in(fit, table)):
        raise DataContractError(
            "a and b are in different strata, whose baselines a Cox model leaves free, so they have no hazard ratio. "
            "Compare their curves with contrast(times=)."
        )
    warn_of_repairs(baseline_of(fit, table, fit.x), table)
