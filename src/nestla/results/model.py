"""The fitted model of the formula API."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from nestla.arrays import Floats
from nestla.data.output import as_table, row_index, table_type
from nestla.data.table import Table, select
from nestla.errors import ModelValidationError, listing, suggestion
from nestla.parameters.declared import check_number
from nestla.results.fit import Fit
from nestla.results.marginals import GaussianMarginals, block_marginals
from nestla.results.prediction import predict
from nestla.results.summarise import summarise
from nestla.results.summary import Summary
from nestla.runtime.threads import running


class Model:
    """What `nestla.fit` returns."""

    def __init__(self, fit: Fit, formula: str, trained_on: str, notes: list[str], terms: dict[str, str]) -> None:
        """`terms` maps each term's text in the formula to its short name."""
        self._fit, self._formula, self._trained_on, self._notes, self._terms = (fit, formula, trained_on, notes, terms)

    def __repr__(self) -> str:
        return f"Model(formula={self.formula!r}, family_name={self.family_name!r})"

    @property
    def formula(self) -> str:
        return self._formula

    @property
    def family_name(self) -> str:
        return self._fit.family.title

    @property
    def model_class(self) -> str:
        return self._fit.structure.response.model_class

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Dispersions, standard deviations, correlations and smoothing parameters, by name."""
        return dict(self._fit.hyperparameters)

    @property
    def log_marginal_likelihood(self) -> float:
        return self._fit.mode.log_evidence

    def summary(self) -> Summary:
        return summarise(self._fit, self.formula, self._notes)

    def covariance(self) -> pd.DataFrame:
        """The posterior covariance of the fixed effects, given the hyperparameters."""
        fixed = [placed for placed in self._fit.structure.blocks if placed.block.role == "fixed"]
        names = [name for placed in fixed for name in placed.block.coefficient_names()]
        return pd.DataFrame(self._fit.covariance(self._fit.report(fixed)) if fixed else None, names, names)

    def latent_marginals(self, term: str | None = None) -> GaussianMarginals:
        """The marginals of one term's coefficients, or of all. The fixed effects are "fixed"."""
        return block_marginals(self._fit, term and self._terms.get("".join(term.split()), term))

    def hyperparameter_marginals(self) -> dict[str, Any]:
        """Empty, because REML gives the hyperparameters point estimates."""
        return {}

    def random_effects(self, group: str) -> pd.DataFrame:
        """The estimated effects of a grouping: a row for each level and a column for each effect."""
        random = [placed for placed in self._fit.structure.blocks if placed.block.role == "random"]
        chosen = [placed for placed in random if placed.block.grouping == group]
        if not chosen:
            known = dict.fromkeys(placed.block.grouping for placed in random)
            raise KeyError(f"The model has no random effects of '{group}'. {suggestion(group, known)}")
        return pd.concat([placed.block.by_level(self._fit.means([placed])) for placed in chosen], axis=1)

    def predict(
        self, data: Any, *, interval: float | None = None, return_type: str | None = None, id_column: str | None = None
    ) -> Any:
        """A table of the linear predictor `eta` and the `mean`, which for a binomial is a
        probability.

        `interval` adds the standard error of `eta` and limits for the mean at that level. The table
        is of the same kind as `data` unless `return_type` names another, and `id_column` is copied
        to its front.
        """
        if interval is not None:
            check_number(interval, "interval", 0, 1)
        table = Table.read(data, [*self._fit.covariate_names, *filter(None, [id_column])])
        with running(self._fit.threads):
            columns: dict[str, Any] = self._columns(table, interval)
        if id_column is not None:
            if id_column in columns:
                raise ModelValidationError(f"id_column cannot be one of the output's own, {listing(columns)}.")
            columns = {id_column: select(data, [id_column])[0][id_column].array} | columns
        return as_table(columns, return_type or table_type(data) or self._trained_on, row_index(data, len(table)))

    def _columns(self, table: Table, interval: float | None) -> dict[str, Floats]:
        fit, mean = self._fit, self._fit.family.response_mean
        eta, variance = predict(fit, table, with_variance=interval is not None)
        columns = {"eta": eta[0], "mean": np.array(mean(eta[0]))}
        if interval is not None:
            error = np.sqrt(variance[0])
            margin = ndtri(0.5 + interval / 2) * error
            columns |= {"effective_se": error, "mean_lower": mean(eta[0] - margin), "mean_upper": mean(eta[0] + margin)}
        if len(eta) > 1:
            name, dispersion = (fit.family.dispersions[0].name, fit.structure.response.predicted_dispersion(eta[1]))
            if interval is not None:
                columns[f"log_{name}_se"] = np.sqrt(variance[1]) * dispersion[0] / dispersion.value
            columns[name] = dispersion.value
        return columns
