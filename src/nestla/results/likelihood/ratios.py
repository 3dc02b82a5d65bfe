"""`nestla.anova` tests nested models against each other by their likelihood ratios."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import binom, chdtrc

from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.ml import Maximum
from nestla.errors import ModelValidationError, warn
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.comparison import on_shared_rows
from nestla.results.likelihood.maximum import maximum_of
from nestla.results.likelihood.nesting import boundary_count, why_not_nested
from nestla.results.questions.coefficients import coefficients

# A smaller statistic is zero but for the searches' tolerance. It matters since the null distribution has an atom there.
_ZERO = 1e-4
# With fewer degrees of freedom, a 5% test of fixed effects by χ² rejects over 7%. A higher limit warns of less harm.
_FEWEST_DF = 20


def anova(*models: BaseResult | Mapping[str, BaseResult], data: Any = None) -> pd.DataFrame:
    """Test each model against the one before it, smallest first, by the ratio of their maximised likelihoods.

    The table has `n_parameters`, `log_likelihood`, `aic`, `bic`, `statistic`, `df` and `p_value`. Each model is
    refitted by maximum likelihood. Where the smaller puts a variance at zero, the reference is a mixture of χ²
    distributions (Self and Liang 1987; Stram and Lee 1994).

    Args:
        models: Two or more nested models of the same responses, or one mapping from their names to them.
        data: The training table, which only loaded models need.
    """
    with running(None):
        named, rows, _ = on_shared_rows(models, data, "anova")
        for name, model in named.items():
            if model._fit.record.has_sandwich:
                raise ModelValidationError(
                    f"'{name}' has sandwich errors, under which a likelihood ratio is not χ². Test its terms with "
                    "model.anova()."
                )
        maxima = {name: maximum_of(model._fit, rows[name]) for name, model in named.items()}
        problems = {name: rows[name].problem(model._fit) for name, model in named.items()}
        order = _nested_order(problems, maxima)
        for small, large in pairwise(order):
            _warn_of_few_degrees(named[small]._fit, named[large]._fit, large)
    tests = [
        _test(maxima[small], maxima[large], boundary_count(problems[small].structure, problems[large].structure))
        for small, large in pairwise(order)
    ]
    table = [
        [own.parameter_count, own.log_likelihood, own.aic, own.bic(problems[name].totals.frequency), *test]
        for name, own, test in zip(order, map(maxima.__getitem__, order), [(np.nan,) * 3, *tests], strict=True)
    ]
    columns = ["n_parameters", "log_likelihood", "aic", "bic", "statistic", "df", "p_value"]
    return pd.DataFrame(table, pd.Index(order, name="model"), columns)


def _nested_order(problems: Mapping[str, Problem], maxima: Mapping[str, Maximum]) -> list[str]:
    """Return the names from the smallest model to the largest. Smooths can make a larger one count fewer parameters."""

    def objection(order: list[str]) -> str:
        for small, large in pairwise(order):
            reasons = list(why_not_nested(problems[small], problems[large]))
            has_smooth = any(not placed.block.is_random for placed in problems[large].structure.in_role("smooth"))
            is_larger = maxima[large].parameter_count > maxima[small].parameter_count
            if not (is_larger or (has_smooth and any(why_not_nested(problems[large], problems[small])))):
                reasons.append("it has no fewer parameters")
            if reasons:
                return f"'{small}' is not nested in '{large}': {reasons[0]}."
        return ""

    by_size = sorted(problems, key=lambda name: maxima[name].parameter_count)
    for order in (by_size, list(problems), list(problems)[::-1]):
        if not objection(order):
            return order
    can_compare = all(problem.response.family.has_independent_rows for problem in problems.values())
    raise ModelValidationError(objection(by_size) + " nestla.compare() ranks models that are not nested." * can_compare)


def _warn_of_few_degrees(small: Fit, large: Fit, name: str) -> None:
    """Warn if the fixed effects that the larger model adds rest on too few rows or groups for a χ² reference."""
    shared, df = (coefficients(fit, False, 0.95)["df"] for fit in (small, large))
    added = df.drop(shared.index, errors="ignore")
    if len(df) > len(shared) and added.min() < _FEWEST_DF:
        warn(
            f"'{added.idxmin()}' in '{name}' rests on only {added.min():.0f} degrees of freedom, so the likelihood "
            "ratio's p-value is too small. That model's own anova() allows for them."
        )


def _test(small: Maximum, large: Maximum, on_boundary: int) -> tuple[float, float, float]:
    """Return the statistic, its degrees of freedom and the p-value.

    Each parameter on its boundary is estimated there half of the time, and then spends no degree of freedom.
    """
    statistic = max(2 * (large.log_likelihood - small.log_likelihood), 0.0)
    df = max(large.parameter_count - small.parameter_count, on_boundary, 1)
    stuck = np.arange(on_boundary + 1)
    tails = np.where(df > stuck, chdtrc(df - stuck, statistic), 0)
    return statistic, df, float(binom(on_boundary, stuck) @ tails / 2**on_boundary) if statistic > _ZERO else 1.0
