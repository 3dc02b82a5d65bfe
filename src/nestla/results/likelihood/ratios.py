"""`nestla.anova` tests nested models against each other by their likelihood ratios."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import binom, chdtrc

from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.ml import Maximum
from nestla.errors import ModelValidationError
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.comparison import on_shared_rows
from nestla.results.likelihood.maximum import maximum_of
from nestla.results.likelihood.nesting import boundary_count, why_not_nested

# A smaller statistic is zero but for the searches' tolerance. It matters since the null distribution has an atom there.
_ZERO = 1e-4
# Up to this factor the plain χ² test stands, as other software prints it, and at 5% it rejects up to about 8%.
_LEAST_BARTLETT = 1.2


def anova(*models: BaseResult | Mapping[str, BaseResult], data: Any = None) -> pd.DataFrame:
    """Test each model against the one before it, smallest first, by the ratio of their maximised likelihoods.

    The table has `n_parameters`, `log_likelihood`, `aic`, `bic`, `statistic`, `df` and `p_value`. Each model is
    refitted by maximum likelihood. Where the smaller puts a variance at zero, the reference is a mixture of χ²
    distributions (Self and Liang 1987; Stram and Lee 1994). Where added fixed effects rest on few rows or groups, the
    p-value has Bartlett's correction.

    That correction applies where the statistic's null mean is over 1.2 times its `df`, and never to a model with
    integrated hyperparameters. Models that are not nested, or have other rows, are refused.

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
        tests = [
            _test(
                maxima[small],
                maxima[large],
                boundary_count(problems[small].structure, problems[large].structure),
                _bartlett_factor(named[small]._fit, named[large]._fit),
            )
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


def _bartlett_factor(small: Fit, large: Fit) -> float:
    """Return the null mean of the statistic over its degrees of freedom, for the fixed effects that `large` adds.

    Maximum likelihood takes a variance with ν degrees of freedom for one with ν + p, where p counts the fixed effects
    that rest on it. For q effects of a balanced design the factor is (ν + p) / (ν + q/2 - 1), by Bartlett (1937).
    Here ν is Satterthwaite's, and p is the slope of the fixed effects' log determinant on one effect's log variance.
    """
    shared, names = (
        [name for placed in fit.structure.in_role("fixed") for name in placed.block.coefficient_names()]
        for fit in (small, large)
    )
    count = len(names) - len(large.aliased_names()) - len(shared) + len(small.aliased_names())
    added = np.flatnonzero(~np.isin(names, [*shared, *large.aliased_names()]))
    if not (count > 0 and added.size and large.uncertainty.directions.size):
        return 1.0
    gradients = large.report(list(large.structure.in_role("fixed")))[added]
    variances, layers = large.uncertainty.variances(gradients, np.zeros((added.size, large.theta.size)), True)
    in_log_det = large.uncertainty.log_det_derivatives()
    in_logs = layers[1 : 1 + in_log_det.size] / (variances - layers[0])
    lost, inverse_df = 0.5 * in_log_det @ in_logs, 0.5 * np.square(in_logs).sum(axis=0)  # p / ν and 1 / ν
    if large.structure.description.estimator.method == "ml":  # Those then have ν + p in place of ν.
        lost, inverse_df = lost / (1 - lost), inverse_df / (1 - lost)
    return float(np.mean((1 + lost) / (1 + (count / 2 - 1) * inverse_df)))


def _test(small: Maximum, large: Maximum, on_boundary: int, bartlett: float) -> tuple[float, float, float]:
    """Return the statistic, its degrees of freedom and the p-value.

    Each parameter on its boundary is estimated there half of the time, and then spends no degree of freedom.
    """
    statistic = max(2 * (large.log_likelihood - small.log_likelihood), 0.0)
    df = max(large.parameter_count - small.parameter_count, on_boundary, 1)
    stuck = np.arange(on_boundary + 1)
    tails = np.where(df > stuck, chdtrc(df - stuck, statistic / (bartlett if bartlett > _LEAST_BARTLETT else 1)), 0)
    return statistic, df, float(binom(on_boundary, stuck) @ tails / 2**on_boundary) if statistic > _ZERO else 1.0
