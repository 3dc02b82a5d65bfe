"""`nestla.compare` ranks models by how well they predict each row from the others."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd

from nestla.arguments import check_name
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import (
    ArgumentTypeError,
    DataContractError,
    InferenceError,
    ModelValidationError,
    UnsupportedEngineError,
    listing,
    plural,
    warn,
)
from nestla.formula.expressions import names_in
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.checking.criteria import model_criteria
from nestla.results.checking.left_out import left_out_groups
from nestla.results.checking.optimism import optimism_of_rows
from nestla.results.joint import JointModel
from nestla.results.likelihood.maximum import maximum_of
from nestla.results.prediction.given_rows import GivenRows


class _WholeTable(pd.DataFrame):
    """A table that prints all its columns. pandas would hide the middle ones, which matter most here."""

    def __repr__(self) -> str:
        return "\n".join([self.to_string(float_format="{:.2f}".format), *self.attrs.get("notes", ())])


def compare(*models: BaseResult | Mapping[str, BaseResult], by: str | None = None, data: Any = None) -> pd.DataFrame:
    """Return a table of the models, best first by leave-one-out prediction (Vehtari, Gelman and Gabry 2017).

    `elpd_loo` sums the log density of each row given the others. `elpd_diff` is its shortfall from the best, and
    `diff_se` is the standard error of that. A lower `waic` or `aic` is better, and so is a higher
    `log_marginal_likelihood`, which is NaN unless the models have the same coefficients with vague priors.

    Leaving out a row cannot judge a predictor that random effects stand in for, such as a treatment of whole groups.
    Models that differ in one are ranked by `aic`, which has the random effects integrated out.

    That `aic` is taken at each fit's own estimates, and has the smooths integrated out too. With `correlation=`, a row
    is predicted from all others, its subject's included.

    The table also has `elpd_se`, the standard error of `elpd_loo`, and `p_waic`, the effective number of parameters.
    Dispersions, shapes and variances follow each omission to first order. So they are charged for, as they are not in
    the `criteria` of a model that was not integrated.

    Args:
        models: Two or more that were fitted to the same responses, or one mapping from their names to them.
        by: A column whose groups are left out whole. Each row is then predicted from the other groups, the standard
            errors are over groups, and the ranking is always by `elpd_loo`. With fewer than about ten groups this
            flatters a model that has more variances.
        data: The training table, which is needed for loaded models, or if no model reads the column `by`.
    """
    with running(None):
        named, rows, count = on_shared_rows(models, data, "compare")
        criteria = {
            name: model.criteria if rows[name].are_held else model_criteria(model._fit, rows[name].problem(model._fit))
            for name, model in named.items()
        }
        charges = {
            name: optimism_of_rows(model._fit, rows[name].problem(model._fit)) + 0 * count
            for name, model in named.items()
        }
        extra = {name: charge @ count for name, charge in charges.items()}
        aic = {name: _aic(model._fit, rows[name]) for name, model in named.items()}
        if by is None:
            scores = {name: own._log_cpo - charges[name] for name, own in criteria.items()}
            failures = {name: own.cpo_failures for name, own in criteria.items()}
            hidden = _hidden_by_groups([(named[name]._fit, given.table) for name, given in rows.items()])
        else:
            groups, scores, failures, hidden = _groups(by, list(rows.values()), data), {}, {}, []
            for name, model in named.items():
                found = left_out_groups(model._fit, rows[name].problem(model._fit), groups)
                scores[name] = np.bincount(groups, count * found.log_density).astype(float)
                failures[name] = int(np.count_nonzero(~(found.is_informed & np.isfinite(found.log_density))))
            count = np.ones(groups.max() + 1)
    order = sorted(named, key=lambda name: np.nan_to_num(aic[name] if hidden else -scores[name] @ count, nan=np.inf))
    best, has_same_priors = scores[order[0]], len({_vague_names(model._fit) for model in named.values()}) == 1
    table = {
        name: {
            "elpd_loo": scores[name] @ count,
            "elpd_se": _error_of_sum(scores[name], count),
            "elpd_diff": (scores[name] - best) @ count,
            "diff_se": _error_of_sum(scores[name] - best, count),
            "waic": own.waic + 2 * extra[name],
            "p_waic": own.waic_effective_parameters + extra[name],
            "aic": aic[name],
            "log_marginal_likelihood": named[name].log_marginal_likelihood if has_same_priors else np.nan,
        }
        for name, own in criteria.items()
    }
    for name in filter(failures.__getitem__, named):
        others = (
            "rows cannot predict, such as the only one" if by is None else "groups cannot predict, such as all those"
        )
        warn(
            f"'{name}' has {plural(failures[name], 'row')} that the other {others} of a level. Its leave-one-out score "
            "is unreliable there."
        )
    frame = _WholeTable(pd.DataFrame.from_dict(table, "index").rename_axis("model").loc[order])
    note = f"Ranked by aic: random effects stand in for {listing(hidden)} when a single row is left out."
    frame.attrs["notes"] = [note] if hidden else [f"Each row is predicted from the other groups of '{by}'."] * bool(by)
    return frame


def _groups(by: str, rows: Sequence[GivenRows], data: Any) -> Ints:
    """Return the number of each fitted row's group (n,)."""
    check_name(by, "by, the name of a column,")
    if not (table := next((given.table for given in rows if by in given.table.columns), None)):
        if data is None:
            raise DataContractError(
                f"No model reads a column '{by}'. To leave out its groups, pass the table as data=."
            )
        if len(whole := Table.read(data, [by])) != len(rows[0].index):
            raise DataContractError(f"data= has {len(whole):,} rows, but the models' table had {len(rows[0].index):,}.")
        table = whole.take(rows[0].table.positions)
    table.require(~table[by].missing, table[by], "Leaving out groups needs a group for every row")
    if len(levels := table[by].distinct()) < 2:
        raise DataContractError(f"Leaving out groups needs two or more, but '{by}' has only one.")
    return table[by].match(levels).astype(np.int64)


def on_shared_rows(
    models: Sequence[Any], data: Any, caller: str
) -> tuple[dict[str, BaseResult], dict[str, GivenRows], Floats]:
    """Return the models by name, their training rows, and each row's frequency (n,), if all have the same responses."""
    named = _named(models, caller)
    for model in named.values():
        model._fit.family.require_likelihood(f"nestla.{caller}()")
    rows = {name: _fitted_rows(name, model, data) for name, model in named.items()}
    return named, rows, _shared_counts({name: (named[name]._fit, given) for name, given in rows.items()})


def _aic(fit: Fit, rows: GivenRows) -> float:
    """Return the AIC, or NaN if the likelihood has no maximum that can be found."""
    try:
        return maximum_of(fit, rows).aic
    except (InferenceError, UnsupportedEngineError) as error:
        warn(f"A model has no aic. {error}")
        return np.nan


def _vague_names(fit: Fit) -> frozenset[str]:
    """Return the names of the fixed effects, and of other terms that have coefficients with a vague prior."""
    blocks = [placed.block for placed in fit.structure.blocks if placed.block.flat.size]
    return frozenset(
        name for block in blocks for name in (block.coefficient_names() if block.role == "fixed" else [block.name])
    )


def _hidden_by_groups(fits: Sequence[tuple[Fit, Table]]) -> list[str]:
    """Return the terms that only some of the fits have, and whose effect a random term of another fit can take up.

    That term's columns are constant within the groups, or have random slopes.
    """
    effects, hidden = [], set()
    for fit, table in fits:
        random = {placed.block.name for placed in fit.structure.blocks if placed.block.is_random}
        terms = [term for predictor in fit.structure.description.predictors for term in predictor.terms]
        own = {name: nodes for term in terms if term.name not in random for name, nodes in term.components().items()}
        effects.append((own, [term for term in terms if term.name in random and term.label_inputs], table))
    for (own, _, table), (other, random_terms, rows) in permutations(effects, 2):
        for term, name in product(random_terms, own.keys() - other.keys()):
            keys = [rows[key].values for key in names_in(*term.label_inputs) if key in rows.columns]
            read = [key for key in names_in(*own[name]) if key in table.columns]
            others = pd.DataFrame({key: table[key].values for key in set(read) - set(names_in(*term.inputs))})
            if keys and read and (others.empty or (others.groupby(keys).nunique() == 1).all(axis=None)):
                hidden.add(name)
    return sorted(hidden)


def _named(models: Sequence[Any], caller: str) -> dict[str, BaseResult]:
    """Name the models by their formulas, adding the family and then the position where two names are equal."""
    given = models[0] if len(models) == 1 and isinstance(models[0], Mapping) else None
    for model in (models := models if given is None else list(given.values())):
        if isinstance(model, JointModel):
            raise ArgumentTypeError(
                f"{caller} takes models of one response. Compare joint models by their aic, or one response of each as "
                f"in compare(a['{next(iter(model))}'], b['{next(iter(model))}'])."
            )
        if not isinstance(model, BaseResult):
            raise ArgumentTypeError(
                f"{caller} takes fitted models, as in {caller}(a, b), not a {type(model).__name__}."
            )
    if len(models) < 2:
        raise ModelValidationError(f"{caller} needs two or more models.")
    names = [model._title for model in models]
    for details in ([model._fit.family.key for model in models], range(1, len(models) + 1)):
        counts, alike = Counter(names), Counter(zip(names, details, strict=True))
        pairs = zip(names, details, strict=True)
        names = [f"{name} [{detail}]" if counts[name] > alike[name, detail] else name for name, detail in pairs]
    return dict(zip(names if given is None else given, models, strict=True))


def _fitted_rows(name: str, model: BaseResult, data: Any) -> GivenRows:
    given = model._rows(data if model._table is None else None, "a comparison")
    if not given.are_fitted(model._fit):
        raise DataContractError(f"'{name}' was not fitted to the rows of data=, so it cannot be compared on them.")
    return given


def _shared_counts(fits: Mapping[str, tuple[Fit, GivenRows]]) -> Floats:
    """Check that all models were fitted to the same responses, and return each row's frequency (n,)."""
    (first, (fit, given)), *others = fits.items()
    responses = _responses(fit, given)
    for name, (other, own) in others:
        if len(own.table) != len(given.table):
            raise DataContractError(
                f"Only models of the same rows compare, but '{first}' was fitted to {len(given.table):,} and '{name}' "
                f"to {len(own.table):,}. If a column has missing values, drop those rows before fitting either."
            )
        if (differ := np.flatnonzero((_responses(other, own) != responses).any(axis=0))).size:
            raise DataContractError(
                f"Only models of the same rows compare, but '{first}' and '{name}' differ in the outcome, trials or "
                f"counts of {plural(differ.size, 'row')} (first: row {given.table.positions[differ[0]]}). The rows "
                "must be in the same order, and the response on the same scale."
            )
        if other.family.gives_probabilities != fit.family.gives_probabilities:
            warn(
                f"Of '{first}' and '{name}', one gives probabilities and the other densities. These compare only if "
                "the response spreads over many whole numbers."
            )
    return np.broadcast_to(observe(fit.structure.description, given.table).copies, len(given.table))


def _responses(fit: Fit, given: GivenRows) -> Floats:
    """Return each row's response, trials, frequency, event, entry time and any interval's ends (7, n)."""
    rows, scores = observe(fit.structure.description, given.table), fit.family.scores
    y = rows.y if scores is None else scores[rows.y.astype(np.int64)]
    return np.array(np.broadcast_arrays(y, rows.trials, rows.frequency, rows.event, rows.entry, rows.lower, rows.upper))


def _error_of_sum(values: Floats, count: Floats) -> float:
    """Return the standard error of the sum of `values` (n,), each of which occurs `count` (n,) times."""
    total = count.sum()
    return float(np.sqrt(count @ np.square(values - count @ values / total) * total / max(total - 1, 1)))
