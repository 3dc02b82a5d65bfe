"""This module estimates the average or total of the expected response over a table's rows."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.arguments import as_names, check_flag, check_name
from nestla.data.table import Table, existing_columns, select
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, plural, warn
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.results.effects.averages import Averages, averages, expectations, link_of_averages, row_weights
from nestla.results.estimates import ESTIMATE_COLUMNS, DrawnEstimates, Estimates, Linearised, estimate_table, tails
from nestla.results.posterior.averages import drawn_averages
from nestla.results.posterior.joint import JointDraws
from nestla.results.prediction.predictors import warn_of_new_groups
from nestla.results.prediction.readings import Readings

_BATCH = 16  # More groups share the cost of a selected inverse, and each adds a column of weights to every row.
_NODES = 24  # More Gauss-Hermite nodes give a standard error more digits where it is very large.


class Groups(NamedTuple):
    """These are the complete rows of a table, and how they make up q averages or totals."""

    labels: pd.DataFrame  # (q rows)
    table: Table
    shares: sparse.csr_array  # (q, n): each row is in one group, whose shares add up to 1
    scales: Floats  # (q,): what turns each average into the number that was asked for

    @classmethod
    def read(cls, fit: Fit, data: Any, by: Any, weights: str | None, total: bool) -> "Groups":
        """Read the rows. Without `weights` they count by the model's `frequencies`, if the table has those."""
        check_flag(total, "total")
        by, frequencies = as_names(by, "by"), fit.structure.description.frequencies
        for name in [*by, *([] if weights is None else [weights])]:
            check_name(name, "by or weights, the name of a column,")
        counted = [weights] if weights else names_in(frequencies) if frequencies else []
        needed = [*fit.covariate_names, *by, *counted[: bool(weights)]]
        whole = fit.read(data, needed + counted, set(counted) - set(needed))
        table = whole.take(~whole.missing(whole.columns))
        if lacking := len(whole) - len(table):
            warn(f"{plural(lacking, 'row')} with a missing value will be left out.")
        warn_of_new_groups(fit, table)
        own = row_weights(table, counted, "The table")
        keys = pd.DataFrame({name: each.array for name, each in select(data, existing_columns(data, by))[0].items()})
        codes = np.zeros(len(table), dtype=np.int64)
        if by:
            codes = keys.iloc[table.positions].groupby(by, observed=True).ngroup().to_numpy()
        first, sums = np.unique(codes, return_index=True)[1], np.bincount(codes, own)
        labels = keys[by].iloc[table.positions[first]] if by else pd.DataFrame(index=[0])
        if not sums.all():
            raise DataContractError(f"No row has any weight in the group {labels.iloc[sums.argmin()].to_dict()}.")
        shares = sparse.csr_array((own / sums[codes], (codes, np.arange(len(table)))))
        return cls(labels.reset_index(drop=True), table, shares, 1.0 * sums if total else np.ones(sums.size))

    def batches(self) -> Iterator[tuple[Table, Floats]]:
        """Yield the rows of a few groups at a time, with their shares (groups, rows)."""
        for start in range(0, len(self.labels), _BATCH):
            shares = self.shares[start : start + _BATCH]
            rows = np.sort(shares.indices)
            yield self.table.take(rows), shares[:, rows].toarray()


def average(fit: Fit, groups: Groups, readings: Readings | None, level: float) -> pd.DataFrame:
    """Return the posterior expectation of each group's average, with limits on the scale of the link."""
    tails(level)
    pieces = []
    # Under separation a coefficient's normal posterior is so wide that its expectation means nothing.
    is_expected = not (fit.record.separation or isinstance(fit.family, CurveFamily))
    for table, shares in groups.batches():
        parts = averages(fit, table, shares, readings, spreads_all_terms=is_expected)
        columns = _columns(fit, parts, level)
        if is_expected:
            columns["estimate"] = fit.weights @ fit.map_mixture(partial(expectations, table, shares))
        pieces.append(np.reshape([columns[name] for name in ESTIMATE_COLUMNS], (len(columns), -1, len(shares))))
    found = dict(zip(ESTIMATE_COLUMNS, np.concatenate(pieces, axis=2), strict=True))
    return _table(fit, groups, parts[0].names, found, readings is not None)


def _columns(fit: Fit, parts: list[Averages], level: float) -> dict[str, Floats]:
    """Return the estimate table's columns, taking each average as normal on the scale of the link."""
    link = parts[0].link

    def linked(part: Averages) -> Linearised:
        centres = link.eta(part.means)
        dmean_deta = np.broadcast_to(link.mean(Jet.variable(centres, 0, 1))[0], centres.shape)
        weights = np.divide(1, dmean_deta, out=np.zeros(dmean_deta.size), where=np.abs(dmean_deta) > 0)
        return part.linearised(np.diag(weights))._replace(value=centres.clip(-1e300, 1e300))

    found, (nodes, log_weights) = Estimates.of(fit.weights, list(map(linked, parts))), normal_nodes(_NODES)
    columns = found.columns(level, link)
    if not fit.record.separation:
        values, weights = link.mean(found.estimate + nodes[:, None] * found.std_error), np.exp(log_weights)
        columns["std_error"] = np.sqrt(weights @ np.square(values - weights @ values))
    columns["ci_lower"], columns["ci_upper"] = np.sort([columns["ci_lower"], columns["ci_upper"]], axis=0)
    return columns


def drawn_average(fit: Fit, groups: Groups, joint: JointDraws, readings: Readings | None, level: float) -> pd.DataFrame:
    """Return the same table from joint draws of the groups' rows."""
    tails(level)
    names, draws = drawn_averages(fit, groups.table, groups.shares, joint, readings)
    draws = draws.reshape(-1, draws.shape[-1])
    columns = DrawnEstimates(draws).columns(level)
    columns["p_value"] = DrawnEstimates(link_of_averages(fit, readings).eta(draws)).p_value
    return _table(fit, groups, names, {k: v.reshape(len(names), -1) for k, v in columns.items()}, readings is not None)


def _table(
    fit: Fit, groups: Groups, names: list[Hashable], columns: dict[str, Floats], are_times: bool
) -> pd.DataFrame:
    """Return the table of some columns (names, groups), where the names are times or the levels of a response."""
    labels = groups.labels
    labels = (
        pd.DataFrame({"time": names}).merge(labels, "cross") if are_times else by_response_level(fit, names, labels)
    )
    unscaled = ("df", "p_value")
    return estimate_table(labels, {k: (v if k in unscaled else v * groups.scales).ravel() for k, v in columns.items()})


def by_response_level(fit: Fit, names: Sequence[Hashable], labels: pd.DataFrame) -> pd.DataFrame:
    """Return the labels once for each predicted quantity. Several are the probabilities of the response's levels."""
    if len(names) == 1:
        return labels
    levels = [str(name).removeprefix("p_") for name in names]
    return pd.DataFrame({fit.structure.description.response.text: levels}).merge(labels, "cross")
