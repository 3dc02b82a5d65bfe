"""This module collects the fields, tables and notes of a fit's summary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtri

from nestla.arguments import check_flag
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.inla.integration import SCORES
from nestla.errors import ModelValidationError, listing
from nestla.families.links import LINKS
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.threads import running
from nestla.results.effects.terms import Component, stratum_offsets
from nestla.results.estimates import label_estimates
from nestla.results.summaries.copies import copy_records, copy_section
from nestla.results.summaries.smooth_test import SmoothTest, smooth_test
from nestla.results.summaries.summary import Section, Summary

Fields = dict[str, Any]

_RATIOS = {"log odds": "Odds ratio", "log mean": "Rate ratio", "log hazard": "Hazard ratio", "cloglog": "Hazard ratio"}


def summarise(fit: Fit, formula: str, notes: Sequence[str] = (), exponentiate: bool = False) -> Summary:
    response, edf, df = fit.structure.response, float(fit.edf.sum()), residual_df(fit)
    has_variance, ratio = bool(np.isfinite(df)), ratio_name(fit, exponentiate)
    with running(fit.threads):
        fixed = list(fixed_records(fit, 0.95, exponentiate))
        smooths = list(smooth_records(fit, df))
    fields: Fields = {
        "formula": formula,
        "family_name": fit.family.title,
        "model_class": response.model_class,
        "n_rows": fit.problem.totals.rows,
        "deviance": fit.deviance,
        "log_likelihood": fit.log_likelihood,
        "reml_score": -fit.log_marginal_likelihood,
        "iterations": fit.record.evaluations or fit.mode.iterations,
        "edf_total": edf,
        "lambdas": [fit.hyperparameters[name] for name in _smoothing_parameters(fit)],
        "hyperparameters": dict(fit.hyperparameters),
        "coefficients": partial(_coefficients, fit),
        "fixed_effects": fixed,
        "smooth_terms": smooths,
        "copies": list(copy_records(fit)),
        "notes": [*notes, *_notes(fit)],
    }
    if isinstance(fit, IntegratedFit):
        score = f"Log marginal likelihood: {fit.log_marginal_likelihood:,.2f}"
        sections = _posterior_sections(fit, fixed, smooths)
    else:
        score = f"REML score: {-fit.log_marginal_likelihood:,.2f}"
        sections = [*_sections(fit, fixed, smooths, has_variance), copy_section(fields["copies"])]
    if fit.maximum and fit.structure.description.estimator.method == "ml":
        score = f"AIC by maximum likelihood: {fit.maximum.aic:,.2f}"
    if ratio:
        first = sections[0]
        sections[0] = first._replace(title=f"{first.title}, exponentiated", headings=["", ratio, *first.headings[2:]])
    given = " (conditional)" if fit.structure.in_role("random") else ""
    heading = [
        f"Formula: {formula}",
        f"Family: {fit.family.title}" + ("" if response.model_class == "standard" else f" ({response.model_class})"),
        f"Rows: {fit.problem.totals.rows:,}   {score}   "
        f"Log-likelihood: {fit.log_likelihood:,.2f}{given}   Deviance: {fit.deviance:,.6g}   Total edf: {edf:,.2f}",
    ]
    return Summary(fields, heading, sections, fields["notes"])


def residual_df(fit: Fit) -> float:
    """Return the residual degrees of freedom. They are finite if a variance is estimated, as in lm and mgcv."""
    has_variance = fit.family.weights_divide_dispersion and any(p.is_free for p in fit.structure.response.parameters)
    if not has_variance or isinstance(fit, IntegratedFit) or fit.structure.description.estimator.has_sandwich:
        return np.inf
    return max(fit.problem.totals.frequency - float(fit.edf.sum()), 1.0)


def ratio_name(fit: Fit, exponentiate: bool) -> str | None:
    """Return what an exponentiated effect is called, if one is asked for. Refuse a predictor that is not a log."""
    check_flag(exponentiate, "exponentiate")
    if not exponentiate:
        return None
    scale, response = fit.family.predictor_scale, fit.structure.description.response
    if scale in _RATIOS:
        return _RATIOS[scale] if scale != "log mean" or fit.family.support.is_discrete else "Ratio"
    if (fit.family.link in ("log", "logit") and "probit" not in scale) or (scale, response.function) == ("mean", "log"):
        return "Ratio"
    raise ModelValidationError(
        f"exponentiate=True needs effects on the scale of a log or of log odds, but those of this {fit.family.label} "
        f"model are on the {scale}."
    )


def _coefficients(fit: Fit) -> list[Fields]:
    """Return a record for every coefficient. Few readers want those of a large term, so this is put off till asked."""
    marginals = fit.marginals(is_quick=True)
    columns = {"estimate": marginals.mean, "std_error": marginals.std}
    return [
        record
        for placed in fit.structure.blocks
        for record in _records(
            fit, placed, {key: own[fit.labels_of(placed.block.name)] for key, own in columns.items()}
        )[0]
    ]


def fixed_records(fit: Fit, level: float, exponentiate: bool) -> Iterator[Fields]:
    """Yield a record for each fixed effect that a summary shows."""
    offsets = stratum_offsets(fit)
    # Beside absorbed effects the intercept is only the effect of their first levels.
    absorbing = {placed.predictor for placed in fit.structure.blocks if placed.block.is_absorbed}
    for placed in fit.structure.shown_fixed:
        found = label_estimates(fit, placed)
        if fit.uncertainty.is_conditional:
            found = found._replace(df=np.full(found.df.size, residual_df(fit)))
        columns = found.columns(level, LINKS["log"] if exponentiate else None) | {"statistic": found.statistic}
        hidden = _labels_among(offsets, placed)
        hidden |= {0} if placed.predictor in absorbing and placed.block.labels()[0] == "Intercept" else set()
        for j, (record, status) in enumerate(zip(*_records(fit, placed, columns), strict=True)):
            if j not in hidden:
                yield record | {"status": status}


def _labels_among(components: Iterable[Component], placed: Placed) -> set[int]:
    """Return the positions of a block's labels that belong to some components."""
    return {j for own in components if own.placed is placed and own.view.labels is not None for j in own.view.labels}


def _records(fit: Fit, placed: Placed, columns: Mapping[str, Floats]) -> tuple[list[Fields], list[str]]:
    """Return a record and a status for each of a block's labels, with NaN for the numbers that mean nothing."""
    separated = set(fit.record.separation.names if fit.record.separation else ())
    names, start = placed.block.coefficient_names(), fit.labels_of(placed.block.name).start
    is_aliased = fit.is_aliased(placed) & (placed.block.role == "fixed")
    is_separated = np.array([name in separated for name in names], dtype=bool)
    numbers = (
        np.where(is_aliased | (is_separated & (key != "estimate")), np.nan, own).tolist()
        for key, own in columns.items()
    )
    rows = zip(range(start, start + len(names)), names, *numbers, strict=True)
    records = [dict(zip(("index", "name", *columns), row, strict=True)) for row in rows]
    return records, np.where(is_aliased, "aliased", np.where(is_separated, "separated", "")).tolist()


def smooth_records(fit: Fit, residual_df: float) -> Iterator[Fields]:
    """Yield a record for each curve of each smooth, with its test."""
    for block, _, coefficients, _ in fit.structure.blocks:
        if block.role == "smooth":
            for name, part in block.parts().items():
                own = slice(coefficients.start + part.start, coefficients.start + part.stop)
                edf = max(float(fit.edf[own].sum()), 0.0)
                test = smooth_test(fit, own, residual_df) if block.is_testable else SmoothTest(np.nan, np.nan, np.nan)
                if fit.record.separation and block.name in fit.record.separation.names:
                    test = test._replace(statistic=np.nan, p_value=np.nan)
                yield {"name": name, "k": block.basis_size, "edf": edf, **test._asdict()}


def _sections(fit: Fit, fixed: list[Fields], smooths: list[Fields], has_variance: bool) -> list[Section]:
    has_df = any(np.isfinite(record["df"]) for record in fixed)
    columns = (
        "name",
        "estimate",
        "std_error",
        "ci_lower",
        "ci_upper",
        "statistic",
        *["df"] * has_df,
        "p_value",
        "status",
    )
    smooth_rows = [
        [
            r["name"],
            r["k"],
            r["edf"],
            r["reference_df"],
            r["statistic"] / (r["reference_df"] if has_variance else 1),
            r["p_value"],
        ]
        for r in smooths
    ]
    return [
        Section(
            "Fixed effects",
            ["", "Estimate", "Std. error", "2.5%", "97.5%", *(["t", "df"] if has_df else ["z"]), "p-value", ""],
            [[record[column] for column in columns] for record in fixed],
        ),
        Section("Smooth terms", ["", "k", "edf", "Ref. df", "F" if has_variance else "Chi-sq", "p-value"], smooth_rows),
        Section("Random effects", ["", "Estimate", "Levels", "edf", ""], list(_random_rows(fit))),
        Section(
            "Dispersion",
            ["", "Estimate", ""],
            [
                [p.name, fit.hyperparameters[p.name], "" if p.is_free else "fixed"]
                for p in fit.structure.response.parameters
            ],
        ),
    ]


def _random_rows(fit: Fit) -> Iterator[list[Any]]:
    for block, _, coefficients, parameters in fit.structure.blocks:
        if block.role == "random" and not block.is_copy:
            sizes: list[Any] = [block.level_count, max(float(fit.edf[coefficients].sum()), 0.0)]
            for parameter, theta in zip(block.parameters, fit.theta[parameters], strict=True):
                if parameter.is_borrowed:
                    continue
                remarks = [] if parameter.is_free else ["fixed"]
                if parameter.is_precision:
                    remarks.append(f"sd {parameter.scale.natural(theta) ** -0.5:.5g}")
                yield [parameter.name, fit.hyperparameters[parameter.name], *sizes, ", ".join(remarks)]
                sizes = [None, None]


def _notes(fit: Fit) -> Iterator[str]:
    offsets = stratum_offsets(fit)
    hidden = {
        own.placed.block.coefficient_names()[j] for own in offsets for j in _labels_among([own], own.placed) - {-1}
    }
    if aliased := [name for name in fit.aliased_names() if name not in hidden]:
        yield f"{listing(aliased)}: aliased with earlier columns, and left out."
    yield from fit.record.warnings
    if offsets:
        yield (
            f"Each level of {listing(own.view.name for own in offsets)} has a baseline of its own, so it has no one "
            "hazard ratio, and is not among the fixed effects. Compare the levels with contrast(times=) or plot()."
        )
    yield from _adjustment_notes(fit)
    if fit.structure.description.sampling_scale and (weights := fit.structure.description.weights):
        yield (
            f"'{weights.text}' is not all whole numbers, so it is read as sampling weights. Standard errors are "
            f"sandwich ones, and the weights are scaled to {fit.problem.totals.frequency:,.1f} effective rows."
        )
    response = fit.structure.response
    for j, (parameter, auxiliary) in enumerate(zip(response.parameters, response.estimated, strict=True)):
        if fit.record.at_boundary[j]:
            vanished = fit.theta[j] < parameter.start and not parameter.given_limits
            yield f"'{parameter.name}' is on the boundary of its range" + (
                f": {auxiliary.at_zero}." if vanished else "."
            )
    for block, _, _, parameters in fit.structure.blocks:
        yield from block.notes
        yield from (mixture.note for mixture in block.mixtures)
        yield from block.boundary_notes(fit.record.at_boundary[parameters])
    priors = {parameter.name: repr(parameter.prior) for parameter in fit.problem.parameters if parameter.prior}
    for name, prior in (fit.mixture.priors if isinstance(fit, IntegratedFit) else priors).items():
        yield f"'{name}' has the prior {prior}."
    yield from fit.record.estimator_notes
    if not fit.record.is_exact_optimum:
        yield (
            "The posterior has more than one mode near these smoothing parameters, where the Laplace approximation "
            "breaks down. So they are not its optimum, but the best that was found short of there."
        )


def _adjustment_notes(fit: Fit) -> Iterator[str]:
    estimator, adjustment = fit.structure.description.estimator, fit.record.adjustment
    if estimator.is_kenward_roger:
        yield "Standard errors and degrees of freedom are Kenward and Roger's."
    elif estimator.cluster and adjustment:
        clusters = f"{adjustment.clusters:,} clusters of '{estimator.cluster.text}'"
        yield f"Standard errors are sandwich ones (CR2), over {clusters}."
    elif estimator.is_robust:
        yield "Standard errors are sandwich ones (HC2), with each row as a cluster."


def _smoothing_parameters(fit: Fit) -> list[str]:
    return [parameter.name for placed in fit.structure.in_role("smooth") for parameter in placed.block.parameters]


_LEVELS = (0.5, 0.025, 0.975)


def _posterior_sections(fit: IntegratedFit, fixed: list[Fields], smooths: list[Fields]) -> list[Section]:
    columns = ("name", "estimate", "std_error", "ci_lower", "ci_upper", "status")
    return [
        Section("Fixed effects", ["", "Mean", "Sd", "2.5%", "97.5%", ""], [[r[c] for c in columns] for r in fixed]),
        Section("Smooth terms", ["", "k", "edf"], [[r["name"], r["k"], r["edf"]] for r in smooths]),
        Section("Hyperparameters", ["", "Median", "2.5%", "97.5%", ""], list(_hyperparameter_rows(fit))),
    ]


def _hyperparameter_rows(fit: IntegratedFit) -> Iterator[list[Any]]:
    random = [p for placed in fit.structure.in_role("random") for p in placed.block.parameters]
    for parameter, thetas in zip(fit.problem.parameters, fit.mixture.quantiles.T, strict=True):
        if parameter.is_borrowed:
            continue
        theta = np.interp(ndtri(_LEVELS), SCORES, thetas)
        median, *limits = parameter.scale.natural(theta).tolist()
        yield [
            parameter.name,
            median,
            *(sorted(limits) if parameter.is_free else [None, None]),
            "" if parameter.is_free else "fixed",
        ]
        if parameter.is_precision and parameter.is_free and parameter in random:
            yield [f"{parameter.name}, as an sd", *(parameter.scale.natural(theta) ** -0.5).tolist(), ""]
