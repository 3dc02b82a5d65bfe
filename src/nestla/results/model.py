"""This module defines the fitted model of the formula API."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import pandas as pd

from nestla.arguments import as_names, check_flag, check_name, check_number
from nestla.data.output import as_table, row_index, table_type
from nestla.data.spark.prediction import with_columns
from nestla.data.spark_frames import is_spark, on_driver
from nestla.data.table import Table, existing_columns, select
from nestla.engines.fitting.detached import detached
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, ModelValidationError, UnknownNameError, listing, suggestion
from nestla.families.curves import CurveFamily, Survival
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.correlated.conditional import conditional_columns
from nestla.results.estimates import label_estimates
from nestla.results.posterior.paired import PairedPosteriorSamples, sample_paired
from nestla.results.posterior.simulation import simulate
from nestla.results.prediction.columns import prediction_columns
from nestla.results.prediction.curves import read_with_response
from nestla.results.prediction.predictors import design_matrix, read_with_trials, warn_of_new_groups
from nestla.results.prediction.quantiles import response_quantiles
from nestla.results.prediction.scores import score_columns
from nestla.results.prediction.survival import SurvivalPrediction
from nestla.results.summaries.summarise import summarise
from nestla.results.summaries.summary import Summary
from nestla.storage.model import Formula, SavedModel


class Model(BaseResult):
    """This is a model that `nestla.fit` has fitted, or that `nestla.load` has opened."""

    _table = _index = None

    def __init__(self, fit: Fit, formula: str, trained_on: str, notes: list[str], terms: dict[str, list[str]]) -> None:
        """Wrap a fit. `terms` maps each term's text in the formula to the short names that it gives."""
        self._fit, self._formula, self._trained_on, self._notes, self._terms = (fit, formula, trained_on, notes, terms)

    def _holding(self, table: Table, index: pd.Index) -> Self:
        self._table, self._index = table, index
        return self

    def _refitted(self, index: pd.Index, fit: Fit, table: Table) -> Self:
        return type(self)(fit, self._formula, self._trained_on, self._notes, self._terms)._holding(table, index)

    def __repr__(self) -> str:
        return f"Model(formula={self.formula!r}, family_name={self.family_name!r})"

    @property
    def formula(self) -> str:
        """Return the formula, as it was given."""
        return self._formula

    @property
    def family_name(self) -> str:
        """Return the family and its link, such as "Poisson Log"."""
        return self._fit.family.title

    @property
    def model_class(self) -> str:
        """Return the class, such as "standard" or "survival", which sets the default sampler.

        A GLM, with or without a flexible link, is "standard", and a Royston-Parmar, Weibull or exponential model is
        "survival". The others are "gaussian location-scale", "binomial location-scale", "bernoulli marginal-slope",
        "transformation-normal", "survival location-scale", "survival marginal-slope", "latent survival" and "latent
        binary".
        """
        return self._fit.structure.response.model_class

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Return the dispersions, standard deviations, correlations and smoothing parameters.

        They are estimates, or after integration posterior medians.
        """
        return dict(self._fit.hyperparameters)

    @property
    def _saved(self) -> SavedModel:
        return SavedModel(self._fit, Formula(self._formula, self._trained_on, self._terms), tuple(self._notes))

    @classmethod
    def _of(cls, saved: SavedModel) -> "Model":
        assert saved.formula
        return cls(saved.fit, saved.formula.text, saved.formula.trained_on, list(saved.notes), saved.formula.terms)

    @property
    def _title(self) -> str:
        return self._formula

    @property
    def _spellings(self) -> dict[str, list[str]]:
        return self._terms

    def summary(self, exponentiate: bool = False) -> Summary:
        """Return tables of the fixed effects, smooths, random effects and dispersions, with notes on the fit.

        `exponentiate` gives the fixed effects as odds, rate or hazard ratios.

        A smooth's p-value is for the whole term being zero. It is the tail of the printed statistic, which is a χ² on
        the reference df, or with an estimated variance an F on those and `n - edf`. A term with an unpenalised part has
        a Wald test at the rank that the fit uses (Wood 2013).

        A fully penalised term has the sum of two independent χ², in the working Gaussian model with the other terms'
        parameters held fixed. One is the score test of its line or plane. The other is a restricted likelihood ratio
        test for the variance of the rest (Crainiceanu and Ruppert 2004), in at most the 600 smoothest functions, turned
        into a χ² on 1 degree of freedom.
        """
        return summarise(self._fit, self.formula, self._notes, exponentiate)

    def covariance(self) -> pd.DataFrame:
        """Return the covariance matrix of the fixed effects."""
        fixed = self._fit.structure.shown_fixed
        names = [name for placed in fixed for name in placed.block.coefficient_names()]
        return pd.DataFrame(self._fit.covariance(self._fit.report(fixed)) if fixed else None, names, names)

    def latent_marginals(self, term: str | None = None) -> LatentMarginals:
        """Return the marginals of one term's coefficients, or of all. The fixed effects are "fixed".

        They are in the order of the summary's `coefficients`, which names them. `term_effects` gives a labelled table.
        """
        if term is None:
            return self._fit.marginals()
        name = str(term)
        with suppress(UnknownNameError):  # It may still name a block or a hidden part, and the fit lists those.
            name = self._named(name)[0]
        return self._fit.marginals(name)

    def random_effects(self, group: str, std_error: bool = False) -> pd.DataFrame:
        """Return the estimated effects of a grouping, with a row for each level and a column for each effect.

        `std_error` adds a column `<effect>_se` for each effect, which is its posterior sd as in `term_effects`.
        """
        check_name(group, "group")
        check_flag(std_error, "std_error")
        random = self._fit.structure.in_role("random")
        chosen = [placed for placed in random if placed.block.grouping == group]
        if not chosen:
            known = dict.fromkeys(placed.block.grouping for placed in random)
            raise UnknownNameError(f"The model has no random effects of '{group}'. {suggestion(group, known)}")
        tables = [placed.block.by_level(self._fit.means([placed])) for placed in chosen]
        for placed in chosen if std_error else ():
            tables.append(placed.block.by_level(label_estimates(self._fit, placed).std_error).add_suffix("_se"))
        return pd.concat(tables, axis=1)

    def predict(
        self,
        data: Any,
        *,
        interval: float | None = None,
        return_type: str | None = None,
        id_column: str | None = None,
        observation: bool = False,
        exclude: Iterable[str] | str = (),
        exceed: float | None = None,
        given: Any = None,
        marginal: bool = False,
    ) -> Any:
        """Return a table of the linear predictor `eta` and the `mean`, which for a binomial is a probability.

        `interval` adds `effective_se`, the standard error of `eta`, and `mean_lower` and `mean_upper`. The table
        is of the same kind as `data` unless `return_type` is "dict", "numpy", "pandas", "polars" or "pyarrow", and
        `id_column` is copied to its front. `exclude` names terms to leave out, whose columns are then not needed. A
        Spark frame gives a lazy one, which keeps `id_column`, or without that all of its columns.

        `observation` adds `y_lower` and `y_upper`, the limits for a new response, at the level of `interval` or
        else 0.95. `exceed` adds `p_exceed`, the probability that the mean, or with `observation` a new response,
        is above that number. With `correlation=`, `given` is a table of observed rows, on which each subject's
        predictions are then conditional.

        A survival model gives a `SurvivalPrediction` in place of the table, or for a Spark frame the columns of its
        `at_own_times`. Its curves are conditional on surviving to any time that is `given`, as a number or the name of
        a column. With `marginal` they are averaged over the effects of groups, whose columns are then not needed.
        """
        if interval is not None:
            check_number(interval, "interval", 0, 1)
        exceed = exceed if exceed is None else check_number(exceed, "exceed")
        for value, what in ((id_column, "id_column"), (return_type, "return_type")):
            if value is not None:
                check_name(value, what)
        check_flag(observation, "observation")
        check_flag(marginal, "marginal")
        exclude, ids = as_names(exclude, "exclude"), list(filter(None, [id_column]))
        if is_spark(data):
            if return_type is None and given is None and not marginal:
                options = {"interval": interval, "observation": observation, "exclude": exclude, "exceed": exceed}
                light = Model._of(self._saved._replace(fit=detached(self._fit, threads=1)))
                return with_columns(
                    data, self._fit.record.column_names, partial(light._predicted, options), ids or data.columns
                )
            names = self._fit.record.column_names + [given] * isinstance(given, str)
            data = on_driver(data, existing_columns(data, ids + names, set(names) - set(ids)))
        fit = self._without(exclude)
        if not marginal:
            _require_groups(fit, data)
        kind = return_type or table_type(data) or self._trained_on
        keys = {name: select(data, existing_columns(data, ids))[0][name].array for name in ids}
        if isinstance(fit.family, Survival):
            if observation or exceed is not None:
                raise ModelValidationError(
                    "A survival model predicts curves. For limits of a new time use their quantile(), and for "
                    "the chance of exceeding one their survival_at()."
                )
            with running(self._fit.threads):
                return SurvivalPrediction(fit, data, interval, kind, keys, given, marginal)
        if marginal:
            raise ModelValidationError("marginal= is for survival curves. For a mean over groups use average().")
        if isinstance(fit.family, CurveFamily) and given is None:
            table, columns_of = read_with_response(fit, data, ids), score_columns
        elif given is not None:
            table = read_with_trials(fit, data, ids + names_in(*fit.family.dependence_inputs))
            columns_of = partial(conditional_columns, given)
        else:
            table = read_with_trials(fit, data, ids) if observation else fit.read(data, [*fit.covariate_names, *ids])
            columns_of = prediction_columns
        warn_of_new_groups(fit, table)
        with running(self._fit.threads):
            columns = columns_of(fit, table, interval, observation, exceed)
        if id_column in columns:
            raise ModelValidationError(f"id_column cannot be one of the output's own, {listing(columns)}.")
        return as_table(keys | columns, kind, row_index(data, len(table)))

    def quantiles(
        self,
        data: Any,
        probabilities: Iterable[float] | float,
        *,
        exclude: Iterable[str] | str = (),
        return_type: str | None = None,
    ) -> Any:
        """Return a table of the quantiles of a new response, with a column such as "0.97" for each probability.

        Like the limits of `predict(observation=True)`, they allow for the uncertainty of the fit. Those of a survival
        model are the times by which each share has failed. The other arguments are as in `predict`.

        They come from quadrature, to about 10⁻⁴ in probability, and not from random draws. A new response's normal
        score is read as a t, on the degrees of freedom of the predictor's variance and the noise's together. Quantiles
        of counts are whole numbers, so limits cover at least their level. A binomial needs the new rows' trials, and
        its quantiles count successes. Precision weights are read if the table has them.
        """
        with running(self._fit.threads):
            columns = response_quantiles(self._without(exclude), data, probabilities)
        index = row_index(data, len(next(iter(columns.values()))))
        return as_table(columns, return_type or table_type(data) or self._trained_on, index)

    def _predicted(self, options: dict[str, Any], rows: Any) -> dict[str, Any]:
        found = self.predict(rows, return_type="dict", **options)
        return found.at_own_times() if isinstance(found, SurvivalPrediction) else found

    def sample_paired(
        self, competing: "Model", data: Any, competing_data: Any = None, **options: Any
    ) -> PairedPosteriorSamples:
        """Return matched draws of this cause-specific survival model and of the one for all `competing` causes.

        Each treats the other's events as censoring. `competing_data` defaults to `data`, and `options` are those of
        `sample`.
        """
        if not isinstance(competing, Model):
            raise ModelValidationError(f"competing must be a fitted model, not a {type(competing).__name__}.")
        tables = data, data if competing_data is None else competing_data
        return sample_paired((self._fit, competing._fit), tables, **options)

    def simulate(
        self,
        data: Any,
        draws: int = 1000,
        *,
        by: str | None = None,
        exclude: Iterable[str] | str = (),
        seed: int | None = None,
    ) -> Floats:
        """Return joint draws of new responses, a row per draw, with coefficients from the Laplace approximation.

        There is a column for each row of `data`, or with `by` for the total of each of that column's levels, in order.
        Without a `seed`, every call gives new draws.

        The dispersions are drawn too, but the variance between groups is held, so with few groups the spread is
        narrower than the limits of `predict(observation=True)`. A binomial needs its trials, and a precision weight is
        used if `data` has that column. A survival model draws uncensored event times.
        """
        return simulate(self._without(exclude), data, draws, by, seed)

    def design_matrix(self, data: Any) -> Floats:
        """Return the matrix X for which `posterior.samples @ X.T` is the linear predictor, without its offset."""
        with running(self._fit.threads):
            return design_matrix(self._fit, self._fit.read(data, self._fit.covariate_names))


def _require_groups(fit: Fit, data: Any) -> None:
    """Refuse a table without the column of a random effect's groups, and say how to predict without them."""
    needed = fit.covariate_names
    for block in (placed.block for placed in fit.structure.in_role("random") if placed.block.grouping in needed):
        try:
            existing_columns(data, [block.grouping])
        except DataContractError as error:
            raise DataContractError(f"{error} For a typical group, pass exclude='{block.name}'.") from None
