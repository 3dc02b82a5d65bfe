"""This module holds the methods by which posterior draws answer the questions that a fit does."""

from typing import Any

import pandas as pd

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.numerics.runtime.threads import running
from nestla.results.effects.averages import checked_readings
from nestla.results.effects.contrast import drawn_contrast
from nestla.results.posterior.joint import JointDraws, draws_for
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.questions.average import Groups, drawn_average
from nestla.results.questions.methods import MeansQuestions, Names


class DrawnQuestions(MeansQuestions):
    """Each estimate is the mean of the draws of its estimand, and its limits are their quantiles."""

    def _model(self) -> Fit:
        raise NotImplementedError

    def _joint(self, table: Table, kind: Any, fit: Fit | None = None) -> Any:
        raise NotImplementedError

    def _any_rows(self, data: Any) -> Table | None:
        return None if data is None else GivenRows.read(self._model(), data).table

    def _draws_of(self, fit: Fit, table: Table) -> JointDraws:
        return self._joint(table, draws_for(fit.family), fit)

    def average(
        self,
        table: Any,
        by: Names = None,
        weights: str | None = None,
        total: bool = False,
        *,
        times: Any = None,
        restricted_mean: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return the table of `Model.average`, from the draws. The effects of new groups are drawn from their prior."""
        fit = self._model()
        with running(fit.threads):
            readings, groups = (
                checked_readings(fit, times, restricted_mean),
                Groups.read(fit, table, by, weights, total),
            )
            return drawn_average(fit, groups, self._draws_of(fit, groups.table), readings, level)

    def contrast(
        self,
        new_a: Any,
        new_b: Any,
        *,
        kind: str = "difference",
        level: float = 0.95,
        weights: str | None = None,
        times: Any = None,
        restricted_mean: Any = None,
    ) -> pd.DataFrame:
        """Return the table of `Model.contrast`, from the draws."""
        fit = self._model()
        with running(fit.threads):
            readings = checked_readings(fit, times, restricted_mean)
            return drawn_contrast(fit, self._draws_of, new_a, new_b, kind, level, weights, readings)
