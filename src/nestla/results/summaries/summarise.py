"""This module collects the fields, tables and notes of a fit's summary."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.inla.integration import SCORES
from nestla.errors import listing
from nestla.numerics.runtime.threads import running
from nestla.results.summaries.smooth_test import SmoothTest, smooth_test
from nestla.results.summaries.summary import Section, Summary

Fields = dict[str, Any]


def summarise(fit: Fit, formula: str, notes: Sequence[str] = ()) -> Summary:
    response, edf = fit.structure.response, float(fit.edf.sum())
    # An estimated variance turns z and χ² into t and F, as in lm and mgcv.
    has_variance = fit.family.weights_divide_dispersion and any(p.is_free for p in response.parameters)
    has_variance &= not isinstance(fit, IntegratedFit)
    residual_df = max(fit.problem.totals.frequency - edf, 1.0) if has_variance else np.inf
    with running(fit.threads):
        coefficients, fixed = _coefficients(fit, residual_df)
        smooths = list(_smooths(fit, residual_df))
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
        "coefficients": coefficients,
        "fixed_effects": fixed,
        "smooth_terms": smooths,
        "notes": [*notes, *_notes(fit)],
    }
    score, sections = f"REML score: {-fit.log_marginal_likelihood:,.2f}", _sections(fit, fixed, smooths, has_variance)
    if isinstance(fit, IntegratedFit):
        score, sections = (
            f"Log marginal likelihood: {fit.log_marginal_likelihood:,.2f}",
            posterior_sections(fit, fixed, smooths),
        )
    heading = [
        f"Formula: {formula}",
        f"Family: {fit.family.title}" + ("" if response.model_class == "standard" else f" ({response.model_class})"),
        f"Rows: {fit.problem.totals.rows:,}   {score}   "
        f"Log-likelihood: {fit.log_likelihood:,.2f}   Deviance: {fit.deviance:,.6g}   Total edf: "
        f"{edf:,.2f}",
    ]
    return Summary(fields, heading, sections, fields["notes"])


def _coefficients(fit: Fit, residual_df: float) -> tuple[list[Fields], list[Fields]]:
    """Return a record for every coefficient, and a fuller one for each fixed effect."""
    every: list[Fields] = []
    marginals, fixed = fit.marginals(is_quick=True), []
    pairs = zip(marginals.mean.tolist(), marginals.std.tolist(), strict=True)
    separated, quantile = (
        set(fit.record.separation.names if fit.record.separation else ()),
        float(stdtrit(residual_df, 0.975)),
    )
    for placed in fit.structure.blocks:
        for name, aliased in zip(placed.block.coefficient_names(), fit.is_aliased(placed), strict=True):
            estimate, error = next(pairs)
            if aliased and placed.block.role == "fixed":
                estimate = error = np.nan
            error = np.nan if name in separated else error
            every.append({"index": len(every), "name": name, "estimate": estimate, "std_error": error})
            if placed.block.role == "fixed":
                statistic = float(np.divide(estimate, error))
                inference = {
                    "ci_lower": estimate - quantile * error,
                    "ci_upper": estimate + quantile * error,
                    "statistic": statistic,
                    "p_value": float(2 * stdtr(residual_df, -abs(statistic))),
                    "status": "aliased" if aliased else "separated" if name in separated else "",
                }
                fixed.append(every[-1] | inference)
    return every, with_posterior_limits(fit, fixed) if isinstance(fit, IntegratedFit) else fixed


def _smooths(fit: Fit, residual_df: float) -> Iterator[Fields]:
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
    columns = ("name", "estimate", "std_error", "ci_lower", "ci_upper", "statistic", "p_value", "status")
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
            ["", "Estimate", "Std. error", "2.5%", "97.5%", "t" if has_variance else "z", "p-value", ""],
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
        if block.role == "random":
            sizes: list[Any] = [block.level_count, max(float(fit.edf[coefficients].sum()), 0.0)]
            for parameter, theta in zip(block.parameters, fit.theta[parameters], strict=True):
                remarks = [] if parameter.is_free else ["fixed"]
                if parameter.is_precision:
                    remarks.append(f"sd {np.exp(theta / 2):.5g}")
                yield [parameter.name, fit.hyperparameters[parameter.name], *sizes, ", ".join(remarks)]
                sizes = [None, None]


def _notes(fit: Fit) -> Iterator[str]:
    if aliased := fit.aliased_names():
        yield f"{listing(aliased)}: aliased with earlier columns, and left out."
    yield from fit.record.cautions
    response = fit.structure.response
    for j, (parameter, auxiliary) in enumerate(zip(response.parameters, response.estimated, strict=True)):
        if fit.record.at_boundary[j]:
            vanished = fit.theta[j] < parameter.start and not parameter.given_limits
            yield f"'{parameter.name}' is on the boundary of its range" + (
                f": {auxiliary.at_zero}." if vanished else "."
            )
    for block, _, _, parameters in fit.structure.blocks:
        yield from block.notes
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


def _smoothing_parameters(fit: Fit) -> list[str]:
    return [parameter.name for placed in fit.structure.in_role("smooth") for parameter in placed.block.parameters]


_LEVELS = (0.5, 0.025, 0.975)


def with_posterior_limits(fit: IntegratedFit, fixed: list[Fields]) -> list[Fields]:
    """Return the fixed effects' records with posterior quantiles in place of Wald limits."""
    blocks = [placed.block for placed in fit.structure.in_role("fixed")]
    marginals = [fit.marginals(block.name, is_quick=True) for block in blocks]
    limits = [
        pair for m in marginals for pair in zip(m.quantile(0.025).tolist(), m.quantile(0.975).tolist(), strict=True)
    ]
    return [
        record if record["status"] else record | {"ci_lower": low, "ci_upper": high}
        for record, (low, high) in zip(fixed, limits, strict=True)
    ]


def posterior_sections(fit: IntegratedFit, fixed: list[Fields], smooths: list[Fields]) -> list[Section]:
    columns = ("name", "estimate", "std_error", "ci_lower", "ci_upper", "status")
    return [
        Section("Fixed effects", ["", "Mean", "Sd", "2.5%", "97.5%", ""], [[r[c] for c in columns] for r in fixed]),
        Section("Smooth terms", ["", "k", "edf"], [[r["name"], r["k"], r["edf"]] for r in smooths]),
        Section("Hyperparameters", ["", "Median", "2.5%", "97.5%", ""], list(_hyperparameter_rows(fit))),
    ]


def _hyperparameter_rows(fit: IntegratedFit) -> Iterator[list[Any]]:
    random = [p for placed in fit.structure.in_role("random") for p in placed.block.parameters]
    for parameter, thetas in zip(fit.problem.parameters, fit.mixture.quantiles.T, strict=True):
        theta = np.interp(ndtri(_LEVELS), SCORES, thetas)
        median, *limits = parameter.scale.natural(theta).tolist()
        yield [
            parameter.name,
            median,
            *(sorted(limits) if parameter.is_free else [None, None]),
            "" if parameter.is_free else "fixed",
        ]
        if parameter.is_precision and parameter.is_free and parameter in random:
            yield [f"{parameter.name}, as an sd", *np.exp(theta / 2).tolist(), ""]
