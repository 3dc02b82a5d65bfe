"""This module holds the methods by which every fitted model answers from its likelihood."""

from typing import Any

import pandas as pd

from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.submodels import SubmodelFit
from nestla.errors import DataContractError
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running
from nestla.results.likelihood.intervals import hyperparameter_intervals, icc_intervals, submodel_intervals
from nestla.results.likelihood.maximum import maximum_of
from nestla.results.prediction.given_rows import GivenRows


class LikelihoodMethods:
    _fit: Fit

    @property
    def aic(self) -> float:
        """Return Akaike's criterion, from the maximised likelihood with the random effects integrated out.

        It does not depend on the fit's `method`. A smooth counts its corrected effective degrees of freedom.
        """
        return maximum_of(self._fit).aic

    @property
    def bic(self) -> float:
        """Return Schwarz's criterion, which is `aic` with the log of the number of rows in place of 2."""
        return maximum_of(self._fit).bic(self._fit.problem.totals.frequency)

    def confint(self, level: float = 0.95, *, data: Any = None, icc: bool = False) -> pd.DataFrame:
        """Return `estimate`, `ci_lower` and `ci_upper` of each hyperparameter that was estimated, by name.

        The limits are those of the profile of the criterion that was maximised, or after integration posterior
        quantiles. `data` is the training table, which a loaded model needs unless it is a Gaussian one. With `icc` the
        rows are the intraclass correlations, such as a heritability.

        A limit that the data do not set is the end of the range, such as zero. The correlations between later visits of
        `us`, and an anisotropic field's ranges and angle, get Wald limits.
        """
        with running(self._fit.threads):
            if icc:
                return icc_intervals(self._fit, level, lambda: self._icc(data))
            if isinstance(fit := self._fit, SubmodelFit):
                return submodel_intervals(fit, level, lambda: self._training_rows(data, "a profile").table)
            return hyperparameter_intervals(fit, level, lambda: self._problem(data, "a profile"))

    def _icc(self, data: Any) -> dict[str, float]:
        raise NotImplementedError

    def _rows(self, data: Any, purpose: str) -> GivenRows:
        raise NotImplementedError

    def _training_rows(self, data: Any, purpose: str) -> GivenRows:
        given = self._rows(data, purpose)
        if not given.are_fitted(self._fit):
            raise DataContractError(f"The model was not fitted to the rows of data=, and {purpose} needs those.")
        return given

    def _problem(self, data: Any, purpose: str) -> Problem:
        return self._training_rows(data, purpose).problem(self._fit)
