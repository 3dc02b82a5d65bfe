"""The results of the declarative API are immutable views of one fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.output import row_index
from nestla.data.spark.prediction import with_columns
from nestla.data.spark_frames import is_spark
from nestla.data.table import Table
from nestla.engines.fitting.detached import detached
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.laplace.newton import TOLERANCE
from nestla.errors import ArgumentTypeError, DataContractError, ModelValidationError, plural, warn
from nestla.families.base import Family
from nestla.numerics.arrays import Floats, read_only
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.marginals.gaussian import GaussianMarginals, NormalMixture
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.prediction.predictors import predict, read_with_trials, unobserved, warn_of_new_groups
from nestla.results.summaries.summarise import summarise
from nestla.results.summaries.summary import Summary


@dataclass(frozen=True, eq=False)
class Prediction:
    """The mean and variance of η in each row, without observation noise, and the fitted response."""

    predictive_mean: Floats
    predictive_variance: Floats
    fitted_mean: Floats
    keys: pd.Index

    def to_frame(self) -> pd.DataFrame:
        """Return a table of `predictive_mean`, `predictive_sd` and `fitted_mean`, with the index of the rows."""
        columns = {
            "predictive_mean": self.predictive_mean,
            "predictive_sd": np.sqrt(self.predictive_variance),
            "fitted_mean": self.fitted_mean,
        }
        return pd.DataFrame(columns, index=self.keys)


@dataclass(frozen=True, eq=False, repr=False)
class Result(BaseResult):
    """What `LGM.fit` returns. It is immutable, and each array is computed when it is first read.

    It can be pickled. Its `log_marginal_likelihood` has every constant but the hyperparameters' priors, and is
    normalised on the constraints, so values compare across models.
    """

    _fit: Fit
    _table: Table | None = None  # a loaded or distributed result has no rows
    _index: pd.Index | None = None
    _allows_large_dense: bool = False
    prediction_keys: pd.DataFrame | None = None  # of the rows of a Spark frame that was collected

    engine: ClassVar[str]
    converged: ClassVar[bool] = True  # a failed fit raises

    def _refitted(self, index: pd.Index, fit: Fit, table: Table) -> Self:
        return type(self)(fit, table, index, self._allows_large_dense, self.prediction_keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._fit, self._table, self._index, self._allows_large_dense, self.prediction_keys)

    def __repr__(self) -> str:
        labels = self.labels if len(self.labels) <= 20 else (*self.labels[:20], "...")
        return (
            f"{type(self).__name__}(labels={labels}, "
            f"log_marginal_likelihood={self.log_marginal_likelihood}, "
            f"block_slices={dict(self.block_slices)}, diagnostics={dict(self.diagnostics)}, "
            f"hyperparameters={self.hyperparameters and dict(self.hyperparameters)}, "
            f"link_name={self.link_name!r}, observation_variance={self.observation_variance})"
        )

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Return the name of each latent element, as `effect:level`."""
        blocks = (placed.block for placed in self._fit.structure.blocks)
        return tuple(f"{block.name}:{label}" for block in blocks for label in block.labels())

    @property
    def block_slices(self) -> Mapping[str, slice]:
        """Return where each effect's elements lie among the labels."""
        return MappingProxyType({p.block.name: self._fit.labels_of(p.block.name) for p in self._fit.structure.blocks})

    @cached_property
    def mean(self) -> Floats:
        """Return the posterior mean of each element."""
        return read_only(self._fit.means(self._fit.structure.blocks))

    @cached_property
    def covariance(self) -> Floats:
        """Return the dense posterior covariance of the latent elements, by default for at most 4,096."""
        return read_only(self._fit.covariance(self._fit.report(self._fit.structure.blocks), self._allows_large_dense))

    @cached_property
    def _fitted(self) -> Prediction:
        if self._table is None:
            raise DataContractError(
                "A saved or distributed result holds none of its rows. Pass them to predict(data) for these values."
            )
        return self._predict(self._table, self._index)

    @property
    def predictive_mean(self) -> Floats:
        """Return the posterior mean of the linear predictor, in every row of the table."""
        return self._fitted.predictive_mean

    @property
    def predictive_variance(self) -> Floats:
        """Return the posterior variance of the linear predictor in every row, without observation noise."""
        return self._fitted.predictive_variance

    @property
    def fitted_mean(self) -> Floats:
        """Return each row's expected response: `exp(m + v/2)` under a log link, or else the inverse link of `m`.

        For a survival likelihood it is the expected time to the event, or for `CoxSurv` the relative hazard.
        """
        return self._fitted.fitted_mean

    @property
    def observation_variance(self) -> float | None:
        """Return `sigma²` for a Gaussian likelihood, and otherwise None."""
        return float(self._fit.weights @ np.exp(self._fit.thetas[:, 0])) if self._fit.family.is_least_squares else None

    @property
    def link_name(self) -> str:
        """Return the link, such as "log"."""
        return self._fit.family.link

    @property
    def hyperparameters(self) -> Mapping[str, float] | None:
        """Return the estimated hyperparameters by name, or None if the model declares none to estimate."""
        free = [parameter.name for parameter in self._fit.problem.parameters if parameter.is_free]
        return MappingProxyType({name: self._fit.hyperparameters[name] for name in free}) if free else None

    @property
    def _sizes(self) -> dict[str, Any]:
        return {
            "latent_dimension": self._fit.label_count,
            "observed_count": self._fit.problem.totals.rows,
            "constraint_count": self._fit.problem.solver.constraint_count,
        }

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        """Return the model's sizes, and the record of the searches for the mode and the hyperparameters.

        `hyperparameters_at_bound` names those that reached a limit.
        """
        fit, mode, parameters, found = self._fit, self._fit.mode, self._fit.problem.parameters, self._sizes
        if self.engine == "laplace":
            found["newton_iterations"], found["final_gradient_norm"] = (mode.iterations, mode.gradient_norm)
            found["newton_decrement"] = None if mode.gradient_norm < TOLERANCE else mode.decrement
        if self.hyperparameters:
            stuck = sorted(parameters[j].name for j in np.flatnonzero(fit.record.at_boundary))
            found["empirical_bayes_converged"], found["empirical_bayes_evaluations"] = (True, fit.record.evaluations)
            found["hyperparameter_penalized"] = any(parameter.prior for parameter in parameters)
            found["hyperparameters_at_bound"] = ", ".join(stuck)
        return MappingProxyType(found)

    def latent_marginals(self, block: str | None = None) -> LatentMarginals:
        """Return the posterior marginals of one effect, or of all latent elements."""
        return self._fit.marginals(block)

    def linear_combinations(self, weights: Any) -> GaussianMarginals:
        """Return the marginals of `weights @ x`, for an array or sparse matrix (combinations, labels)."""
        try:
            matrix = weights if sparse.issparse(weights) else np.asarray(weights, dtype=np.float64)
        except (TypeError, ValueError):
            raise ArgumentTypeError("weights must be a matrix of numbers, with a column for each label.") from None
        if matrix.ndim != 2 or matrix.shape[1] != self.mean.size:
            raise ModelValidationError(
                f"weights must be a matrix of {self.mean.size} columns, not of shape {matrix.shape}."
            )
        matrix = sparse.csr_array(matrix)
        if not np.isfinite(matrix.data).all():
            raise ModelValidationError("weights must be finite.")
        return GaussianMarginals(
            matrix @ self.mean, self._fit.variances(matrix @ self._fit.report(self._fit.structure.blocks))
        )

    def summary(self, exponentiate: bool = False) -> Summary:
        """Return tables of the effects and hyperparameters, with notes. `exponentiate` gives the effects as ratios."""
        return summarise(self._fit, self._title, (), exponentiate)

    def predict(self, new_data: Any) -> Any:
        """Return a `Prediction` for any rows, new groups and future times included, without refitting.

        For a Spark frame, return a lazy Spark frame with its own columns and those of `Prediction.to_frame`.
        """
        if is_spark(new_data):
            light = type(self)(detached(self._fit, threads=1))
            return with_columns(
                new_data, self._fit.record.column_names, lambda rows: light.predict(rows).to_frame(), new_data.columns
            )
        table = read_with_trials(self._fit, new_data)
        warn_of_new_groups(self._fit, table)
        return self._predict(table, row_index(new_data, len(table)))

    def _predict(self, table: Table, keys: pd.Index) -> Prediction:
        def moments(fit: Fit) -> tuple[Floats, Floats, Floats]:
            predictors, response = predict(fit, table), fit.structure.response
            eta, jets = predictors.mean, predictors.jets()
            index = predictors.linearised(fit.family.index(jets[0], *response.auxiliaries(jets, fit.theta_jets)))
            fitted = fit.family.fitted_mean(eta[0], index.variance, *response.auxiliaries(eta, fit.theta))
            return index.value, index.variance, fitted

        with running(self._fit.threads):
            trials = unobserved(self._fit, table).trials
            means, variances, fitteds = np.stack(self._fit.map_mixture(moments), axis=1)
            mixed = NormalMixture(self._fit.weights, means, np.sqrt(variances))
            mean, variance = mixed.mean, mixed.variance
            fitted = trials * (self._fit.weights @ fitteds)
        if overflowed := int(np.isinf(fitted).sum()):
            warn(
                f"fitted_mean overflows in {plural(overflowed, 'row')}, because the predictor is "
                "so large or so uncertain there."
            )
        mean[np.isnan(trials)] = variance[np.isnan(trials)] = np.nan
        return Prediction(read_only(mean), read_only(variance), read_only(fitted), keys)


@dataclass(frozen=True, eq=False, repr=False)
class GaussianResult(Result):
    """The exact posterior of a Gaussian model, given its hyperparameters."""

    engine = "exact_gaussian"


@dataclass(frozen=True, eq=False, repr=False)
class LaplaceResult(Result):
    """The Laplace approximation (Tierney and Kadane 1986), given the hyperparameters. Its `mean` is the mode."""

    engine = "laplace"


@dataclass(frozen=True, eq=False, repr=False)
class INLAResult(Result):
    """The posterior with the hyperparameters integrated out, by INLA (Rue, Martino and Chopin 2009)."""

    _fit: IntegratedFit

    engine = "inla"

    @property
    def hyperparameters(self) -> None:
        """Return None, since integrated hyperparameters have no single value. See `hyperparameter_marginals()`."""
        return None

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        """Return the model's sizes, and the record of the integration."""
        fit, mixture = self._fit, self._fit.mixture
        found = {
            "inla_grid_points": fit.weights.size,
            "inla_effective_weight": float(1 / (fit.weights @ fit.weights)),
            "inla_conditional_engine": conditional_engine(fit.family),
            "inla_active_bounds": ",".join(mixture.active_bounds),
            "inla_collapsed": fit.weights.size == 1,
        }
        return MappingProxyType(self._sizes | found | {f"inla_mode_{k}": v for k, v in mixture.optimised.items()})


def conditional_engine(family: Family) -> str:
    """Return the name of the engine that fits this family at fixed hyperparameters."""
    return (GaussianResult if family.is_least_squares else LaplaceResult).engine


def result_class(fit: Fit) -> type[Result]:
    return next(kind for kind in (GaussianResult, LaplaceResult, INLAResult) if kind.engine == fit.engine)
