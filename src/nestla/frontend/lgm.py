"""This module defines `LGM`, which states a model as objects rather than as a formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nestla.arguments import as_names, check_name
from nestla.data.output import row_index
from nestla.data.source import Source
from nestla.data.spark.reading import opened, within_reach
from nestla.data.spark_frames import MAX_DRIVER_ROWS, is_spark, require_keys
from nestla.data.table import Table, column_names, existing_columns, select
from nestla.engines.fitting.integrating import choose_strategy, require_integrable
from nestla.engines.fitting.stages import fit_model
from nestla.errors import (
    ArgumentTypeError,
    CompilationError,
    DataContractError,
    ModelValidationError,
    UnsupportedEngineError,
    listing,
    suggestion,
)
from nestla.families.base import Family
from nestla.formula.expressions import constants_among, names_in, on_one_clock
from nestla.formula.tree import Node, name
from nestla.frontend.request import column as expression_of
from nestla.frontend.residuals import ResidualOptions
from nestla.frontend.sides import require_apart
from nestla.frontend.survival import with_free_baseline
from nestla.model.constraints import read_equations
from nestla.model.description import Description, LinearPredictor
from nestla.model.estimator import Estimator
from nestla.model.learning import learn_structure
from nestla.model.problem import Problem
from nestla.model.usable_rows import usable_rows
from nestla.numerics.runtime.threads import running
from nestla.parameters.declared import Hyperparameter
from nestla.parameters.parameter import Settings, checked_priors
from nestla.results.declarative import Result, conditional_engine, result_class
from nestla.results.direct import CompiledModel
from nestla.terms.base import Predictor, Term, marked


class MissingIndexError(CompilationError, DataContractError):
    """The table lacks a column that an effect needs. Callers may catch this as either of its base classes."""


@dataclass(frozen=True)
class LGM:
    """A latent Gaussian model: a response, its likelihood, and a sum of effects.

    A row without a response is predicted like any other. `panel` and `time` are key columns that
    add no effect; with `time` set, they must identify each row. `offset` names a column that
    enters the predictor with coefficient 1. Each of `constraints` is `{label: coefficient}`, whose
    sum is held at zero, or a pair of such a mapping and the sum's value. `priors` is as in `fit`: it gives
    priors to fixed effects by name, and to all of them but the intercept as "slopes".
    `correlation` and `known_sd` are as in `fit`, for a `Gaussian` likelihood.

    The prior is conditioned on the constraints and on the effects' own, and they add no term to the marginal
    likelihood. A redundant one is harmless. An unknown label, an aliased fixed effect or a contradiction raises
    `CompilationError`.
    """

    response: str
    likelihood: Family
    predictor: Predictor | Term
    panel: tuple[str, ...] = ()
    time: str | None = None
    offset: str | None = None
    constraints: Sequence[Any] = ()
    priors: Mapping[str, object] | None = None
    correlation: str | None = None
    known_sd: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Family):
            raise ArgumentTypeError(f"likelihood must be one such as Gaussian() or Poisson(), not {self.likelihood!r}.")
        if not isinstance(self.predictor, Predictor):
            object.__setattr__(self, "predictor", Predictor((self.predictor,)))
        object.__setattr__(self, "panel", tuple(as_names(self.panel, "panel")))
        object.__setattr__(self, "constraints", read_equations(self.constraints))
        checked_priors(self.priors)
        roles = [self.response, *self._keys]
        for column in roles + ([] if self.offset is None else [self.offset]):
            check_name(column, "The name of a column")
        _require_unique(roles, "The column '{}' holds two of the roles response, time and panel.")
        require_apart(name(self.response), [node for effect in self._effects for node in effect.inputs])
        slots = [value for part in (self.likelihood, *self._effects) for value in vars(part).values()]
        _require_unique(
            [slot.name for slot in slots if isinstance(slot, Hyperparameter)],
            "Two hyperparameters are both named '{}'.",
        )

    @property
    def _keys(self) -> list[str]:
        return [*self.panel, *([] if self.time is None else [self.time])]

    @property
    def _effects(self) -> tuple[Term, ...]:
        assert isinstance(self.predictor, Predictor)
        return self.predictor.effects

    @property
    def _inputs(self) -> list[Node]:
        """Return every expression that the model evaluates on a table, apart from its keys."""
        family, terms = self.likelihood, self._description.predictors[0].terms
        covariates, own = (node for term in terms for node in term.inputs), self._residuals.inputs
        return [name(self.response), *family.outcomes, *covariates, *self._offsets, *family.inputs, *own]

    @property
    def _columns(self) -> dict[str, bool]:
        """Return the columns to read from a file, and for each whether it holds labels."""
        return marked(names_in(*self._inputs) + self._keys, self._effects) | dict.fromkeys(self.panel, True)

    @property
    def _residuals(self) -> ResidualOptions:
        return ResidualOptions.read(self.correlation, self.known_sd)

    @property
    def _offsets(self) -> tuple[Node, ...]:
        return () if self.offset is None else (name(self.offset),)

    @property
    def _description(self) -> Description:
        predictors = (LinearPredictor(self._effects, self._offsets),)
        description = Description(
            name(self.response),
            self.likelihood,
            predictors,
            priors=checked_priors(self.priors),
            constraints=tuple(self.constraints),
        )
        return with_free_baseline(description)

    def fit(
        self,
        frame: Any,
        engine: str | None = None,
        *,
        hyperparameters: str = "optimize",
        latent_strategy: str | None = None,
        method: str | None = None,
        ddf: str | None = None,
        cluster: str | None = None,
        robust: bool = False,
        max_driver_rows: int = MAX_DRIVER_ROWS,
        threads: int | None = None,
    ) -> Result:
        """Fit the model. Parameters given as plain numbers are conditioned on.

        Args:
            frame: The table.
            engine: "exact_gaussian" for `Gaussian` and "laplace" otherwise; None picks the right one. With a named one,
                standard errors take the hyperparameters as known.
            hyperparameters: "optimize" maximises the marginal likelihood times their priors, and
                "integrate" averages over their posterior.
            latent_strategy: The marginals after integration. "simplified_laplace", the default, gives
                `SkewNormalMarginals` with corrected means and variances. "gaussian" gives `GaussianMarginals`, with the
                moments of a mixture of Gaussians at the modes. "laplace" gives `TabulatedMarginals`, from each row's
                true density given the element. Those are computed for a block when it is asked for, at a cost of rows
                times elements, and not after loading.
            method: "reml" or "ml", as in `nestla.fit`.
            ddf: "satterthwaite" or "kenward-roger", as in `nestla.fit`.
            cluster: A column of clusters, for sandwich standard errors.
            robust: Whether to give sandwich standard errors with each row as a cluster.
            max_driver_rows: A Spark frame with more rows than this is fitted by the executors, where it lies. A
                smaller one is collected, in the order of its keys, which the result has as `prediction_keys`.
            threads: The most cores to use.
        """
        if engine is not None and str(engine) != (needed := conditional_engine(self.likelihood)):
            raise UnsupportedEngineError(f"A {self.likelihood.title} model needs engine='{needed}', not {engine!r}.")
        strategy = choose_strategy(hyperparameters, latent_strategy)
        estimator = Estimator.read(bool(strategy), method, ddf, expression_of(cluster, "cluster"), robust)
        is_plain = engine is not None and estimator == Estimator()
        names = existing_columns(frame, self._columns_in(frame) + names_in(*estimator.inputs))
        data = within_reach(frame, names + self._keys, (), max_driver_rows, self._keys)
        with running(threads), opened(data, names, (), max_driver_rows) as rows:
            table = on_one_clock(rows, self._inputs)
            if strategy:
                require_integrable(table, self.likelihood)
            description = replace(self._description, is_corrected=not is_plain, estimator=estimator)
            observed, with_targets = self._usable(data, table)
            description = self._residuals.applied_to(description, observed, [])
            fit = fit_model(description, observed, with_targets, threads, strategy, at_joint_mode=is_plain)
        fit.input_rows, fit.max_driver_rows = len(table), max_driver_rows
        if not isinstance(table, Table):
            return result_class(fit)(fit)
        index = row_index(data, len(table))
        keys = None if data is frame else pd.DataFrame(select(data, self._keys)[0], index)
        return result_class(fit)(fit, table, index, prediction_keys=keys)

    def compile(self, frame: Any) -> CompiledModel:
        """Bind the model to a table for `fit_gaussian` or `fit_laplace`, holding each `Hyperparameter` at `initial`."""
        held = replace(self, likelihood=_held(self.likelihood), predictor=Predictor(tuple(map(_held, self._effects))))
        with running(None):
            observed, with_targets = self._usable(frame, table := Table.read(frame, self._columns_in(frame)))
            description = self._residuals.applied_to(held._description, observed, []).learned_from(observed)
            description.family.require_independent_rows("A compiled model", "Use fit.")
            structure = learn_structure(
                description, observed, with_targets, {}, settings := Settings(description.priors)
            )
            settings.require_all_claimed()
            for mixture in (mixture for placed in structure.blocks for mixture in placed.block.mixtures):
                raise CompilationError(
                    f"A compiled model has normal priors, so it cannot have {mixture.prior!r}. Use fit."
                )
            return CompiledModel(Problem(structure, observed), table, row_index(frame, len(table)))

    def _usable(self, frame: Any, table: Source) -> tuple[Source, Source]:
        """Return the rows that can be fitted, and those rows together with the ones that are only predicted."""
        self._check_keys(frame)
        observed, with_targets = usable_rows(table, [name(self.response), *self.likelihood.outcomes])
        if (family := self.likelihood).inputs:
            with_targets.gather(lambda part: np.size(family.read_trials(part)), max)
        return observed, with_targets

    def _columns_in(self, frame: Any) -> list[str]:
        """Return the columns that the model reads, or raise if the table lacks one."""
        available, constants = column_names(frame), constants_among(*self._inputs)
        for effect in self._effects:
            for column in names_in(*effect.inputs):
                if column not in available and column not in constants:
                    raise MissingIndexError(
                        f"The effect '{effect.name}' needs the column '{column}', which the table "
                        f"lacks. {suggestion(column, available)}"
                    )
        return existing_columns(frame, names_in(*self._inputs), constants)

    def _check_keys(self, frame: Any) -> None:
        existing_columns(frame, self._keys)
        if self.time is not None and is_spark(frame):
            require_keys(frame, self._keys)
        elif self.time is not None:
            keys = Table.read(frame, self._keys)
            for key in keys.columns.values():
                if key.missing.any():
                    raise DataContractError(f"The key '{key.name}' is missing in row {key.missing.argmax()}.")
            repeated = pd.DataFrame({key: keys[key].values for key in self._keys}).duplicated().to_numpy()
            if repeated.any():
                raise DataContractError(
                    f"The keys {listing(self._keys)} must identify each row, but row "
                    f"{repeated.argmax()} repeats an earlier one."
                )


def _held(part: Any) -> Any:
    slots = {key: value.initial for key, value in vars(part).items() if isinstance(value, Hyperparameter)}
    return replace(part, **slots) if slots else part


def _require_unique(names: list[str], message: str) -> None:
    for repeated in (each for each in names if names.count(each) > 1):
        raise ModelValidationError(message.format(repeated))
