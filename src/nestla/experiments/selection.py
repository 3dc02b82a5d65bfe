"""From scored forecasts to metrics and a choice."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nestla.experiments.plan import Evaluation


def metrics_of(predictions: pd.DataFrame, levels: Sequence[float]) -> pd.DataFrame:
    """A row per candidate and horizon, and then one per candidate, whose horizon is missing."""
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
    """The eligible candidates from best to worst, and the reasons against each of the others."""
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
