"""Running an experiment: each candidate model is fitted and scored at each forecast origin."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from nestla.app.documents.reader import DocumentSection
from nestla.app.experiments.forecasts import decide, forecast, metrics_of, persistence
from nestla.app.experiments.plan import BENCHMARK, Plan, read_plan
from nestla.app.runs.directory import write_records
from nestla.arguments import as_path
from nestla.data.column import Column
from nestla.data.files.atomic import require_new, staged
from nestla.data.output import frame_of
from nestla.data.table import Table, existing_columns
from nestla.errors import DataContractError, NestlaError, plural
from nestla.formula.expressions import constants_among
from nestla.numerics.arrays import Ints

_OWN_COLUMNS = ("candidate", "origin", "horizon", "actual", "mean", "variance", "log_predictive_density")


@dataclass(frozen=True, eq=False)
class Comparison:
    """The forecasts of an experiment's candidates, their `metrics`, and the name of the one `selected`, if any."""

    candidates: tuple[str, ...]
    selected: str | None
    decision: dict[str, Any]
    failures: list[dict[str, Any]]
    predictions: pd.DataFrame
    metrics: pd.DataFrame


@dataclass(frozen=True)
class Experiment:
    """Candidate models, compared by their forecasts from a series of origins."""

    plan: Plan

    @classmethod
    def from_yaml(cls, path: str | PathLike[str]) -> "Experiment":
        """Read an experiment document."""
        return cls(read_plan(DocumentSection.read(path)))

    def columns(self) -> dict[str, bool]:
        """Return the columns that the candidates read, each mapped to whether it holds group labels."""
        each = [model._columns for model in self.plan.candidates.values()]
        return {name: any(other.get(name) for other in each) for columns in each for name in columns}

    def compare(self, frame: Any, output: str | PathLike[str] | None = None) -> Comparison:
        """Score every candidate and choose one. `output` names a new directory for the results.

        The result has `candidates`, `selected` (or None), `decision`, `failures`, `predictions` and `metrics`, in which
        a missing `horizon` stands for all. `output` receives `predictions.parquet`, `metrics.parquet`, `decision.json`,
        `resolved_config.json` and `environment.json`.

        The benchmark `persistence` repeats each unit's last response, and is never eligible. Outside the Gaussian
        family, a forecast's `variance` comes from 4,000 seeded draws, and no metric uses it. Intervals for small counts
        cover more than their level, so they may need a larger `max_abs_coverage_error`. The ordinal and survival
        families are not scored.
        """
        if output is not None:
            require_new(as_path(output))
        plan, names = self.plan, tuple(self.plan.candidates)
        predictions, failures = self._forecasts(frame)
        metrics = metrics_of(predictions, plan.evaluation.interval_levels)
        decision = decide(metrics, names, failures, plan.evaluation)
        if output is not None:
            with staged(as_path(output)) as draft:
                draft.mkdir()
                predictions.to_parquet(draft / "predictions.parquet")
                metrics.to_parquet(draft / "metrics.parquet")
                write_records(draft, plan.config, decision=decision)
                require_new(as_path(output))
        return Comparison(names, decision["selected"], decision, failures, predictions, metrics)

    def _forecasts(self, data: Any) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
        evaluation, first = self.plan.evaluation, next(iter(self.plan.candidates.values()))
        inputs = (node for model in self.plan.candidates.values() for node in model._inputs)
        frame = frame_of(data, existing_columns(data, self.columns(), constants_among(*inputs)))
        first._check_keys(frame)
        time, levels = str(first.time), evaluation.interval_levels
        table = Table.read(frame, [time, first.response])
        for key in (key for key in first._keys if key in _OWN_COLUMNS):
            raise DataContractError(f"The key '{key}' has the name of a column of the predictions. Rename it.")
        times = _times(table[time])
        steps, actual = table[time].match(times), table[first.response].numbers()
        units = frame.groupby(list(first.panel), observed=True).ngroup().to_numpy() if first.panel else 0 * steps
        is_observed = ~table[first.response].missing
        responses = pd.Series(actual, pd.MultiIndex.from_arrays([units, steps]))
        scored, failures = [], []
        for origin in self._origins(times):
            label = frame[time].iloc[np.argmax(steps == origin)]
            is_past = (steps <= origin) & (steps > origin - evaluation.window.get("length", len(times)))
            is_target = is_observed & np.isin(steps - origin, evaluation.horizons)
            if not is_target.any():
                continue
            targets, horizons, outcomes = frame[is_target], steps[is_target] - origin, actual[is_target]
            self._check_foresight(targets, label)
            known = targets[first._keys].assign(candidate=BENCHMARK, origin=label, horizon=horizons, actual=outcomes)
            for name, model in self.plan.candidates.items():
                try:
                    scored.append(
                        known.assign(
                            candidate=name,
                            **forecast(model.fit(frame[is_past], self.plan.engine), targets, outcomes, levels),
                        )
                    )
                except NestlaError as error:
                    failures.append({"candidate": name, "origin": label, "message": str(error)})
            for horizon in np.unique(horizons):
                at, history = horizons == horizon, responses[is_observed & (steps <= origin)]
                columns = persistence(history, units[is_target][at], outcomes[at], horizon, levels)
                scored.append(known[at].assign(**columns).dropna(subset="mean"))
        if not scored:
            raise DataContractError(f"No time that is to be forecast has an observed '{first.response}'.")
        return pd.concat(scored, ignore_index=True), failures

    def _origins(self, times: pd.Index) -> Ints:
        origins, longest = self.plan.evaluation.origins, max(self.plan.evaluation.horizons)
        room = max(len(times) - longest, 0)
        if "last" in origins:
            if origins["last"] > room:
                raise DataContractError(
                    f"The table's {plural(len(times), 'time')} leave room for {plural(room, 'origin')} before a "
                    f"horizon of {longest}, not {origins['last']}."
                )
            return np.arange(room - origins["last"], room)
        places = Table.read({"origins": origins["values"]}, ["origins"])["origins"].match(times)
        for wrong in np.flatnonzero((places < 0) | (places >= room)):
            raise DataContractError(
                f"The origin '{origins['values'][wrong]}' must be a time of the table with {longest} more after it."
            )
        return np.unique(places)

    def _check_foresight(self, targets: pd.DataFrame, origin: Any) -> None:
        longest = max(self.plan.evaluation.horizons)
        for name, reach in self.plan.foresight.items():
            if reach < longest:
                raise DataContractError(f"The covariate '{name}' is not available at a horizon of {longest}.")
            if targets[name].isna().any():
                raise DataContractError(f"The covariate '{name}' is missing in a row to be forecast from {origin}.")


def _times(column: Column) -> pd.Index:
    """Return the distinct times in order. Numbers that are held as text sort by value."""
    times = column.distinct()
    numbers = pd.Index(pd.to_numeric(times, errors="coerce")) if column.kind == "text" else None
    return times if numbers is None or numbers.hasnans else times[numbers.argsort()]
