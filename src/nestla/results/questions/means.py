"""This module tabulates marginal means, their differences and their slopes (Lenth 2016)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nestla.arguments import as_names, check_choice
from nestla.data.column import Column
from nestla.errors import ModelValidationError, listing, plural, warn
from nestla.families.curves import CurveFamily
from nestla.families.links import LINKS, Link
from nestla.formula.expressions import names_in
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.memory import require_memory
from nestla.results.effects.terms import stratum_offsets
from nestla.results.estimates import ESTIMATE_COLUMNS, estimate_table, tails
from nestla.results.questions.average import by_response_level
from nestla.results.questions.estimands import Estimand, Family, Posterior
from nestla.results.questions.multiplicity import ADJUSTMENTS, adjusted
from nestla.results.questions.reference_grid import ReferenceGrid, Variables
from nestla.results.summaries.summarise import ratio_name

_SCALES = ("response", "link")
# A slope is a central difference over this many sds of its covariate. A longer one suffers less from rounding, and
# more from truncation.
_SPACING = 1e-5
_BATCH = 64  # More means share the overhead of a solve, and their unused covariances grow as the square.


@dataclass(frozen=True)
class MarginalMeans:
    variables: Variables
    posterior: Posterior

    def means(self, factor: Any, by: Any, at: Any, scale: str, level: float) -> pd.DataFrame:
        grid, functions = self._grid(by, self._named(factor, "factor"), at), self._functions(scale)
        link = self.variables.fit.family.link_function if scale == "response" else None
        estimands = {name: Estimand(self.variables.fit, own, [(1.0, grid)]) for name, own in functions.items()}
        return self._table(grid.labels, estimands, level, link)

    def slopes(self, covariate: str, by: Any, at: Any, scale: str, level: float) -> pd.DataFrame:
        grid, link = self._grid(by, [], at), self.variables.fit.family.link_function

        def on_scale(function: Callable[..., Value]) -> Callable[..., Value]:
            return function if scale == "link" else lambda *values: link.mean(function(*values))

        estimands = {name: self._slope(on_scale(own), grid, covariate) for name, own in self._functions(scale).items()}
        return self._table(grid.labels, estimands, level, None)

    def comparisons(
        self,
        factor: Any,
        by: Any,
        at: Any,
        control: Any,
        adjust: str,
        exponentiate: bool,
        slope: str | None,
        level: float,
    ) -> pd.DataFrame:
        check_choice(adjust, "adjust", ADJUSTMENTS)
        tails(level)
        fit, focal = self.variables.fit, self._named(factor, "factor")
        link, [function] = LINKS["log"] if ratio_name(fit, exponentiate) else None, self._functions("link").values()
        self._refuse_strata(focal if slope is None else [])
        grid = self._grid(by, focal, at)
        estimand = Estimand(fit, function, [(1.0, grid)]) if slope is None else self._slope(function, grid, slope)
        families, labels = self._pairs(grid.labels, focal, control, " / " if link else " - ")
        parts = []
        for (some, weights), (found, covariance) in zip(
            families, self.posterior.estimates(estimand, families), strict=True
        ):
            is_known = estimand.is_estimable(some, weights)
            # Each comparison is a combination of the differences from the first mean, which have full rank.
            differences = np.eye(some.size)[1:] - np.eye(some.size)[0]
            loadings = weights[is_known, 1:] @ _symmetric_root(differences @ covariance @ differences.T)
            p_values, levels = found.p_value, np.full(len(weights), level)
            is_tested = is_known & ~np.isnan(p_values)
            p_values[is_tested], levels[is_tested] = adjusted(
                adjust, p_values[is_tested], found.df[is_tested], loadings[is_tested[is_known]], level
            )
            parts.append(_blanked(found.columns(levels, link) | {"p_value": p_values}, is_known))
        return self._finished(labels, parts, "comparison")

    def _named(self, names: Any, what: str) -> list[str]:
        return [self.variables.find(name) for name in as_names(names, what)]

    def _grid(self, by: Any, focal: Sequence[str], at: Any) -> ReferenceGrid:
        grid = self.variables.grid(self._named(by, "by"), focal, at)
        self.variables.fit.structure.warn_about(grid.table)
        return grid

    def _functions(self, scale: str) -> dict[str, Callable[..., Value]]:
        """Return what is reported, by name, as functions of η and the auxiliary parameters on the link's scale."""
        check_choice(scale, "scale", _SCALES)
        fit = self.variables.fit
        family, response = fit.family, fit.structure.response
        if isinstance(family, CurveFamily):
            if scale == "response":
                raise ModelValidationError(
                    f"A {family.label} model predicts a curve, and not a mean. Give scale='link' for its "
                    f"{family.predictor_scale}, or use average() for the curve."
                )
            return {"eta": family.index}
        names = family.predictands(np.zeros(1), *response.auxiliaries(np.zeros((response.predictors, 1)), fit.theta))
        if scale == "link" and len(names) > 1:
            return {"eta": family.index}
        return {name: lambda *values, name=name: family.predictands(*values)[name] for name in names}

    def _slope(self, function: Callable[..., Value], grid: ReferenceGrid, covariate: str) -> Estimand:
        name = self.variables.find(covariate)
        if (summary := self.variables.summary(name)) is None:
            raise ModelValidationError(f"'{name}' is a factor, so it has no slope. Use comparisons().")
        unit = summary.sd or abs(summary.mean) or 1.0
        # A power of two is added exactly, however far the covariate's origin is.
        step = 2.0 ** round(math.log2(_SPACING * unit))
        ends = [(sign / (2 * step), grid.shifted(name, sign * step)) for sign in (1, -1)]
        return Estimand(self.variables.fit, function, ends, unit)

    def _refuse_strata(self, focal: Sequence[str]) -> None:
        strata = {name for own in stratum_offsets(self.variables.fit) for name in names_in(*own.inputs)}
        for name in strata.intersection(focal):
            raise ModelValidationError(
                f"Each level of '{name}' has a baseline of its own, so no one number compares them. "
                "Compare their curves with contrast(times=)."
            )

    def _pairs(
        self, labels: pd.DataFrame, focal: list[str], control: Any, operator: str
    ) -> tuple[list[Family], pd.DataFrame]:
        """Return a family of comparisons for each combination of the other labels, and the labels of them all."""
        if not focal:
            raise ModelValidationError(f"Name a factor to compare. The choices are {listing(self.variables.names)}.")
        others = labels.drop(columns=focal)
        spelled = [" ".join(map(_spelled, row)) for row in zip(*(labels[name] for name in focal), strict=True)]
        is_control = None if control is None else self._is_control(labels[focal], control)
        numbers = others.groupby(list(others), sort=False).ngroup().to_numpy() if others.size else 0 * labels.index
        families, pairs = list[Family](), list[tuple[int, int]]()
        for some in np.split(np.arange(len(labels)), np.flatnonzero(np.diff(numbers)) + 1):
            later, earlier = np.tril_indices(some.size, -1)
            if is_control is not None:
                later, earlier = np.nonzero(~is_control[some, None] & is_control[some])
            require_memory(8 * later.size * some.size, f"A family of {later.size:,} comparisons")
            if later.size:
                families.append((some, np.eye(some.size)[later] - np.eye(some.size)[earlier]))
                pairs += zip(some[later], some[earlier], strict=True)
        if not pairs:
            raise ModelValidationError(
                f"There is only one value of {listing(focal)} to compare. For a number give several in at=, or use "
                "slopes()."
            )
        shown = others.iloc[[later for later, _ in pairs]].reset_index(drop=True)
        shown = shown.rename(columns={"contrast": "contrast_"})
        return families, shown.assign(contrast=[spelled[a] + operator + spelled[b] for a, b in pairs])

    def _is_control(self, labels: pd.DataFrame, control: Any) -> Mask:
        wanted = list(control) if isinstance(control, list | tuple) else [control]
        if len(wanted) != labels.shape[1]:
            raise ModelValidationError(f"control needs one level for each of {listing(labels)}, not {control!r}.")
        is_control = np.ones(len(labels), dtype=bool)
        for name, level in zip(labels, wanted, strict=True):
            codes, levels = labels[name].factorize()
            is_control &= codes == self.variables.codes(Column.from_series(name, pd.Series([level])), levels)[0]
        return is_control

    def _table(
        self, labels: pd.DataFrame, estimands: dict[str, Estimand], level: float, link: Link | None
    ) -> pd.DataFrame:
        """Return a row for each label. A response with several levels has all those rows for each."""
        tails(level)
        batches = np.array_split(np.arange(len(labels)), -(-len(labels) // _BATCH))
        families = [(some, np.eye(some.size)) for some in batches]
        parts = [
            _blanked(found.columns(level, link), estimand.is_estimable(*family))
            for estimand in estimands.values()
            for family, (found, _) in zip(families, self.posterior.estimates(estimand, families), strict=True)
        ]
        return self._finished(by_response_level(self.variables.fit, list(estimands), labels), parts, "row")

    def _finished(self, labels: pd.DataFrame, parts: list[dict[str, Floats]], noun: str) -> pd.DataFrame:
        table = estimate_table(
            labels, {name: np.concatenate([own[name] for own in parts]) for name in ESTIMATE_COLUMNS}
        )
        if lost := int(table["estimate"].isna().sum()):
            warn(
                f"{plural(lost, noun)} of {len(table):,} cannot be estimated and will be NaN, because of empty cells "
                f"or aliased columns: {listing(self.variables.fit.aliased_names())}. Choose levels with at= or by=."
            )
        return table


def _blanked(columns: dict[str, Floats], is_known: Mask) -> dict[str, Floats]:
    return {name: np.where(is_known, values, np.nan) for name, values in columns.items()}


def _symmetric_root(covariance: Floats) -> Floats:
    """Return the symmetric square root. Unlike eigenvectors, it changes little where the matrix does."""
    variances, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(variances.clip(0)) @ vectors.T)


def _spelled(level: object) -> str:
    return f"{level:.15g}" if isinstance(level, float) else str(level)
