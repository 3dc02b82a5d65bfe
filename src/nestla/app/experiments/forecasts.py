"""Scoring the forecasts of held-out rows, and choosing a candidate by those scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from scipy.special import logsumexp

from nestla.app.experiments.plan import Evaluation
from nestla.arguments import DEFAULT_SEED
from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.numerics.runtime.threads import running
from nestla.results.declarative import Result
from nestla.results.prediction.columns import prediction_columns

_LEAST_VARIANCE = 1e-12  # This floor keeps a log density finite, and overstates any smaller variance.
_DRAWS = 4000  # More draws make the predictive variance less noisy, and take longer.
_Z_GRID = np.linspace(-8, 8, 161)[:, None]  # A finer grid makes the predictive density more accurate, and slower.


def forecast(result: Result, targets: pd.DataFrame, actual: Floats, levels: Sequence[float]) -> dict[str, Floats]:
    """Return the predictive mean, variance, log density of `actual` and interval limits of each target row."""
    fit, prediction = result._fit, result.predict(targets)
    eta, variance = prediction.predictive_mean, prediction.predictive_variance
    if np.isnan(eta).any():
        raise DataContractError("A row to be forecast lacks a value that the model reads.")
    if result.observation_variance is not None:
        return _normal(actual, eta, variance + result.observation_variance, levels)
    family, sd = fit.family, np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
    if family.scores is not None:
        raise DataContractError(f"The {family.key} family has no mean response to score.")
    with running(fit.threads):
        table = Table.read(targets, fit.record.column_names)
        rows, auxiliaries = (
            observe(fit.structure.description, table),
            fit.structure.response.auxiliaries([eta], fit.theta),
        )
        # Either the posterior of η or the likelihood may be the narrower, so the quadrature has nodes for both.
        peak, width = family.turning_point(rows, *auxiliaries)
        near = np.nan_to_num(peak + 2 * width * _Z_GRID).clip(eta - 40 * sd, eta + 40 * sd)
        nodes = np.sort(np.vstack([eta + sd * _Z_GRID, near]), axis=0)
        joint = family.log_density(rows, nodes, *auxiliaries) + scipy.stats.norm.logpdf(nodes, eta, sd)
        log_density = logsumexp(np.fmax(joint, -np.inf), b=np.gradient(nodes, axis=0), axis=0)
        z, log_weights = normal_nodes(21)
        rng = np.random.default_rng(DEFAULT_SEED)
        draws = family.draw(rng, rows, rng.normal(eta, sd, (_DRAWS, eta.size)), *auxiliaries)
        columns = {
            "mean": rows.trials * (np.exp(log_weights) @ family.expectation(eta + sd * z[:, None], *auxiliaries)),
            "variance": np.var(draws, axis=0),
            "log_predictive_density": log_density + family.log_constant(rows),
        }
        for level in levels:
            limits = prediction_columns(fit, table, level, observation=True)
            columns |= {f"lower_{level}": limits["y_lower"], f"upper_{level}": limits["y_upper"]}
    return columns


def persistence(
    history: pd.Series, units: Ints, actual: Floats, horizon: int, levels: Sequence[float]
) -> dict[str, Floats]:
    """Return the scores of the naive forecast, which repeats each unit's last observed response.

    `history` holds the observed responses, indexed by unit and step. A unit with no history gets NaN.
    """
    wide = history.unstack()
    changes = (wide - wide.rename(columns=lambda step: step + horizon)).to_numpy()
    known = changes[~np.isnan(changes)]
    variance = max(float(np.square(known).mean()) if known.size else 0.0, _LEAST_VARIANCE)
    last = history.sort_index().groupby(level=0).last().reindex(units).to_numpy()
    return _normal(actual, last, np.full(last.size, variance), levels)


def _normal(actual: Floats, mean: Floats, variance: Floats, levels: Sequence[float]) -> dict[str, Floats]:
    normal = scipy.stats.norm(mean, np.sqrt(variance))
    columns = {"mean": mean, "variance": variance, "log_predictive_density": normal.logpdf(actual)}
    for level in levels:
        columns[f"lower_{level}"], columns[f"upper_{level}"] = normal.interval(level)
    return columns


def metrics_of(predictions: pd.DataFrame, levels: Sequence[float]) -> pd.DataFrame:
    """Return the mean scores for each candidate and horizon, then for each candidate over all horizons."""
    actual = predictions["actual"]
    error = predictions["mean"] - actual
    scores = {"rmse": error**2, "mae": error.abs(), "bias": error}
    scores["mean_log_predictive_density"] = predictions["log_predictive_density"]
    for level in levels:
        lower, upper = predictions[f"lower_{level}"], predictions[f"upper_{level}"]
        scores |= {f"coverage_{level}": actual.between(lower, upper), f"width_{level}": upper - lower}
    rows = predictions[["candidate", "horizon"]].assign(**scores)
    means = [
        rows.groupby(keys, as_index=False)[list(scores)].mean() for keys in (["candidate", "horizon"], "candidate")
    ]
    metrics = pd.concat(means, ignore_index=True).astype({"horizon": "Int64"})
    return metrics.assign(rmse=np.sqrt(metrics["rmse"]))


def decide(
    metrics: pd.DataFrame, candidates: Iterable[str], failures: Sequence[dict[str, Any]], evaluation: Evaluation
) -> dict[str, Any]:
    """Rank the eligible candidates from best to worst, and give the reasons why each of the others is not eligible."""
    overall = metrics[metrics["horizon"].isna()].set_index("candidate")
    reasons: dict[str, list[str]] = {name: [] for name in candidates}
    for failure in failures:
        reasons[failure["candidate"]].append(f"It failed at origin {failure['origin']}: {failure['message']}")
    for name in overall.index.intersection(list(reasons)):
        for level in evaluation.interval_levels:
            coverage = overall.at[name, f"coverage_{level}"]
            if round(abs(coverage - level), 12) > evaluation.max_abs_coverage_error:
                reasons[name].append(f"Its {100 * level:g}% intervals cover {coverage:.1%} of the responses.")
    left, ranking = overall.loc[[name for name, against in reasons.items() if not against]], []
    while len(left):
        best = left[left["mean_log_predictive_density"] == left["mean_log_predictive_density"].max()]
        ranking.append(min(best.index[best["rmse"] <= best["rmse"].min() + evaluation.rmse_tie_tolerance]))
        left = left.drop(ranking[-1])
    return {
        "selected": next(iter(ranking), None),
        "ranking": ranking,
        "reasons": {n: r for n, r in reasons.items() if r},
    }
