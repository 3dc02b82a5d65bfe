"""The parametric bootstrap draws responses from the fitted model, and fits the model to each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nestla.arguments import check_count
from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import Precedent
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.fitting.stages import fit_model
from nestla.engines.laplace.newton import Subset, gaussian_mode
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.errors import (
    ArgumentTypeError,
    DataContractError,
    InferenceError,
    UnsupportedEngineError,
    held_warnings,
    plural,
    warn,
)
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import INTERVAL, names_in
from nestla.formula.tree import Node, name
from nestla.model.description import Description
from nestla.model.prior import refusal_alone
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws
from nestla.results.posterior.simulation import new_responses
from nestla.results.posterior.streams import simulation_seed
from nestla.results.prediction.given_rows import GivenRows
from nestla.terms.base import VAGUE_SD

# A coefficient whose prior sd is above this, in units of its predictor, is unpenalised, even within a random term.
_VAGUE = VAGUE_SD / 30


def bootstrap(
    fit: Fit, table: Table, given: GivenRows, result_of: Callable[[Fit, Table], Any], statistic: Any, n: int, seed: Any
) -> Floats:
    """Return the statistic (n, ...) of each refit's result. `given` are the rows of the `table` that were fitted."""
    if not callable(statistic):
        raise ArgumentTypeError("statistic must be a function of a fitted model, such as lambda m: m.icc['subject'].")
    n, stream = check_count(n, "n", 1), simulation_seed(seed, fit)
    _require_resamples(fit)
    description, problem = _of_resamples(fit.structure.description), given.problem(fit)
    precedent, [column] = Precedent(problem, fit.structure.blocks), names_in(description.response)
    strategy = fit.mixture.strategy if isinstance(fit, IntegratedFit) else None
    at_joint_mode, positions = bool(fit.record.estimator_notes), given.table.positions
    values: dict[int, Floats] = {}
    failures, cautions = list[InferenceError | DataContractError](), list[str]()
    with progress("Resampling", n) as tick:
        for index, y in enumerate(_resamples(fit, problem, given.table, n, stream)):
            tick()
            response = Column.from_series(column, pd.Series(y, positions).reindex(table.positions))
            whole = Table({**table.columns, column: response}, table.positions)
            rows = whole.take(~response.missing)
            try:
                with held_warnings() as held:
                    refit = fit_model(description, rows, rows, fit.threads, strategy, at_joint_mode, precedent)
            except (InferenceError, DataContractError) as error:
                failures.append(error)
                continue
            cautions += [message for message in held if message not in fit.record.warnings][:1]
            refit.input_rows = len(table)
            values[index] = np.asarray(statistic(result_of(refit, whole)), dtype=float)
    if not values:
        raise failures[0]
    if failures:
        warn(
            f"{plural(len(failures), 'resample')} of {n:,} could not be fitted, and gave NaN. The first: {failures[0]}"
        )
    if cautions:
        warn(f"{plural(len(cautions), 'refit')} of {n:,} warned. The first: {cautions[0]}")
    missing = np.full_like(next(iter(values.values())), np.nan)
    return np.array([values.get(index, missing) for index in range(n)])


def _require_resamples(fit: Fit) -> None:
    """Refuse a model that does not say how its rows came about."""
    description, family = fit.structure.description, fit.family
    if fit.joint:
        raise refusal_alone(description.submodel or "")
    if family.outcomes or description.response.function == INTERVAL:
        reason = "has no model of its censoring"
    elif isinstance(family, CurveFamily):
        reason = "learns a transformation of its responses"
    elif description.frequencies or (description.weights and not family.weights_divide_dispersion):
        reason = "has rows that count more or less than once"
    else:
        return
    raise UnsupportedEngineError(
        f"A parametric bootstrap cannot resample this {family.label} model, which {reason}. Resample its rows instead."
    )


def _of_resamples(description: Description) -> Description:
    """Return the description that reads a drawn response. That replaces its column only if nothing else needs it."""
    response, others = description.response, names_in(*description.family.inputs) + description.covariate_names
    if response.kind != "name" or response.value in others:
        response = Node("learned", (name(f"{response.text}*"),), response.text)
    return replace(description, response=response, vanished=frozenset())


def _resamples(fit: Fit, problem: Problem, rows: Table, count: int, seed: int) -> Iterator[Any]:
    """Yield new responses (n,). Random effects are drawn afresh, and all else is held at its estimate."""
    size, step, family = fit.x.size, max(BATCH_NUMBERS // len(rows), 1), fit.family
    precision = fit.mode.prior.added_to(zeros := np.zeros(problem.pattern.length))
    is_drawn = precision[problem.pattern.locate(*np.diag_indices(size))] > (_VAGUE * fit.structure.units) ** -2
    for placed in fit.structure.blocks:
        is_drawn[placed.coefficients] &= placed.block.is_random
    nothing = QuadraticApproximation(fit.mode.x, 0.0, np.zeros(size), zeros)
    prior, rng = gaussian_mode(problem, nothing, fit.theta, Subset(problem, is_drawn)), np.random.default_rng(seed)
    for start in range(0, count, step):
        draws, own = min(step, count - start), int(rng.integers(2**62))
        errors = prior.factor.multiply_root(rng.standard_normal((size, draws))) * is_drawn[:, None]
        joint = JointDraws(fit, rows, (prior.x + fit.structure.center)[:, None] + errors, own)
        yield from map(family.as_response, new_responses(fit, rows, lambda _: joint, draws, None, own))  # noqa: B023
