"""This module estimates the difference or ratio of two tables' average predictions.

Both averages are taken as jointly normal on the scale of the link, by the delta method. So the interval is exact for
single rows, and respects the range of the mean.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import ndtri

from nestla.arguments import check_choice, check_name, check_number
from nestla.data.table import Table, existing_columns, select
from nestla.engines.fitting.fit import Fit
from nestla.errors import plural, warn
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats, covariance_root
from nestla.numerics.calculus.jet import Jet
from nestla.results.effects.averages import Averages, averages, row_weights
from nestla.results.estimates import DrawnEstimates, Linearised, t_quantile, tails
from nestla.results.posterior.averages import drawn_averages
from nestla.results.posterior.joint import JointDraws
from nestla.results.prediction.readings import Readings

_KINDS = {"difference": np.subtract, "ratio": np.divide}
_POINTS = 10_946  # more give limits with more digits, and take longer to sort
_GOLDEN = 6765  # the Fibonacci number before `_POINTS`, which makes the lattice even
_NORMAL_POINTS = ndtri((np.outer([1, _GOLDEN], np.arange(_POINTS)) % _POINTS + 0.5) / _POINTS)


def contrast(
    fit: Fit, new_a: Any, new_b: Any, kind: str, level: float, weights: str | None, readings: Readings | None
) -> pd.DataFrame:
    check_choice(kind, "kind", _KINDS)
    level = check_number(level, "level", 0, 1)
    table, shares = stacked(fit, new_a, new_b, weights)
    parts = averages(fit, table, shares, readings, _integrated_out(fit, table, shares))

    def of_one(pair: slice) -> dict[str, float]:
        return _compared(fit, [part.take(pair) for part in parts], kind, level)

    records = [of_one(slice(2 * j, 2 * j + 2)) for j in range(len(parts[0].names))]
    return pd.DataFrame(records, pd.Index(parts[0].names, name=None if readings is None else "time"))


def drawn_contrast(
    fit: Fit,
    joint_of: Callable[[Fit, Table], JointDraws],
    new_a: Any,
    new_b: Any,
    kind: str,
    level: float,
    weights: str | None,
    readings: Readings | None,
) -> pd.DataFrame:
    """Return the same table from joint draws. Its estimate is the posterior mean of the difference or ratio."""
    check_choice(kind, "kind", _KINDS)
    level = check_number(level, "level", 0, 1)
    table, shares = stacked(fit, new_a, new_b, weights)
    integrated_out = _integrated_out(fit, table, shares)
    joint = joint_of(fit.without({*fit.structure.description.excluded, *integrated_out}), table)
    names, draws = drawn_averages(fit, table, sparse.csr_array(shares), joint, readings, integrated_out)
    (mean_a, mean_b), found = (
        draws.mean(axis=2).T,
        DrawnEstimates(_KINDS[kind](draws[:, 0], draws[:, 1])).columns(level),
    )
    index = pd.Index(names, name=None if readings is None else "time")
    return pd.DataFrame({"mean_a": mean_a, "mean_b": mean_b} | found, index).drop(columns=["df", "p_value"])


def stacked(fit: Fit, new_a: Any, new_b: Any, weights: str | None) -> tuple[Table, Floats]:
    """Return both tables as one, so that they share any new group or time, and weights of shape (2, rows)."""
    names, frequencies = fit.covariate_names, fit.structure.description.frequencies
    counted = names_in(frequencies) if frequencies else []
    if weights is not None:
        check_name(weights, "weights, the name of a column,")
    optional = set() if weights else set(counted) - set(names)
    counted = [weights] if weights else counted
    selected = [select(data, existing_columns(data, names + counted, optional)) for data in (new_a, new_b)]
    series = [columns for columns, _ in selected]
    tables = [replace(Table.read(columns, columns), positions=np.arange(length)) for columns, length in selected]
    lacking = [table.missing(table.columns) for table in tables]
    if len(tables[0]) == len(tables[1]):  # the rows are paired
        lacking = [lacking[0] | lacking[1]] * 2
    if count := max(int(each.sum()) for each in lacking):
        warn(f"{plural(count, 'row')} with a missing value will be left out of the averages.")
    tables = [table.take(~each) for table, each in zip(tables, lacking, strict=True)]
    own = [row_weights(table, counted, label) for table, label in zip(tables, ("new_a", "new_b"), strict=True)]
    joined = {
        name: pd.concat([each[name].iloc[table.positions] for each, table in zip(series, tables, strict=True)])
        for name in names
    }
    both = fit.read(joined, names)
    positions = np.concatenate([table.positions for table in tables])
    return replace(both, positions=positions), block_diag(*(each / each.sum() for each in own))


def _integrated_out(fit: Fit, table: Table, shares: Floats) -> list[str]:
    """Return the random terms that read a column which differs between the tables and has an effect of its own.

    Such a term is noise about that effect, as a whole plot is about its treatment.
    """
    description = fit.structure.description
    random = {placed.block.name for placed in fit.structure.blocks if placed.block.is_random}
    reads = {
        name: set(names_in(*nodes))
        for predictor in description.predictors
        for term in predictor.terms
        for name, nodes in term.components().items()
        if name not in description.excluded
    }

    def differs(name: str) -> bool:
        codes = pd.factorize(table[name].values)[0]
        return bool(np.abs(np.bincount(codes, shares[0] - shares[1])).max() > 1e-9)

    with_effects = {column for name, columns in reads.items() if name not in random for column in columns}
    found = (
        name
        for name in reads
        if name in random and any(map(differs, reads[name] & with_effects & table.columns.keys()))
    )
    return [] if fit.record.conventions.holds_random_effects else list(found)


def _compared(fit: Fit, parts: list[Averages], kind: str, level: float) -> dict[str, float]:
    """Return the contrast's row. Its degrees of freedom are those of the difference on the scale of the link."""
    means, link = np.array([part.means for part in parts]), parts[0].link
    is_median = len(parts) > 1 and not (parts[0].are_posterior_means or isinstance(fit.family, CurveFamily))
    a, b = link.mean(fit.weights @ link.eta(means)) if is_median else fit.weights @ means  # as in a prediction
    df = _linked_difference(parts[0]).df
    weights, ends = fit.weights.repeat(_POINTS) / _POINTS, tails(level)

    def spread(widening: float) -> Floats:
        return np.concatenate([_KINDS[kind](*_spread(part, kind, widening)) for part in parts])

    values = spread(float(t_quantile(df, ends[1])[0] / ndtri(ends[1])))
    order = np.argsort(values)
    lower, upper = np.interp(ends, (weights[order].cumsum() - weights[order] / 2), values[order])
    values = spread(1 / _NORMAL_POINTS[0].std())
    return {
        "mean_a": a,
        "mean_b": b,
        "estimate": _KINDS[kind](a, b),
        "std_error": np.sqrt(weights @ np.square(values - weights @ values)),
        "ci_lower": lower,
        "ci_upper": upper,
    }


def _linked_difference(averages: Averages) -> Linearised:
    dmean_deta = averages.link.mean(Jet.variable(averages.link.eta(averages.means), 0, 1))[0]
    return averages.linearised(np.array([[1.0, -1.0]]) / dmean_deta)


def _spread(averages: Averages, kind: str, widening: float) -> Floats:
    """Return lattice points of the two averages' distribution, finest in the direction that moves the contrast."""
    _, means, covariance, _, link, are_posterior_means = averages
    centre = target = link.eta(means)
    dmean_deta = np.broadcast_to(link.averaged_mean(Jet.variable(centre, 0, 1), None)[0], 2)
    for _ in range(20 * are_posterior_means):  # to the normal whose inverse link has that mean and slope
        mean = link.averaged_mean(Jet.variable(centre, 0, 1), np.sqrt(covariance.diagonal().clip(0)) / dmean_deta)
        centre, dmean_deta = centre + target - link.eta(mean.value), np.broadcast_to(mean[0], 2)
    root = covariance_root(np.nan_to_num(covariance / dmean_deta / dmean_deta[:, None], posinf=0, neginf=0))
    x, y = (dmean_deta * [1, -1] / (means if kind == "ratio" else 1)) @ root
    angle = np.nan_to_num(np.arctan2(y, x))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return np.asarray(link.mean(centre[:, None] + widening * root @ rotation @ _NORMAL_POINTS))
