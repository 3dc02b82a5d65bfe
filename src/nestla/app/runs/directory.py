"""Writing the directory of results of a run."""

import hashlib
import json
import math
import operator
import platform
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from nestla import __version__
from nestla.app.runs.predictions import as_csv, predicted
from nestla.app.runs.report import report_html
from nestla.data.files.atomic import require_new, staged, write_npz
from nestla.data.output import frame_of
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DenseReferenceLimitError
from nestla.numerics.runtime.threads import parallel_map
from nestla.results.declarative import Result
from nestla.results.joint import JointModel
from nestla.results.model import Model

SCHEMA_VERSION = 1
_PACKAGES = ("numba", "numpy", "pandas", "pyarrow", "scipy")


def write_run(output: Path, model: Model | Result, data: Any, config: dict[str, Any], keys: Sequence[str]) -> None:
    """Write the directory of a model of one response. `keys` are the columns to copy beside its predictions."""
    fit, summary = model._fit, model.summary()
    frame = frame_of(data, list(dict.fromkeys([*keys, *fit.record.column_names])))
    table = Table.read(frame, fit.record.column_names)
    described = _described(model) | {
        "labels": model.labels if isinstance(model, Result) else [record["name"] for record in summary.coefficients],
        "data_fingerprint": _fingerprint(table),
    }
    # A row that the fit left out may be one that it cannot predict either.
    predictions = predicted(model, frame[fit.structure.can_predict(table)])
    # Plotting holds the GIL and Arrow's CSV writer releases it, so the two run well in parallel.
    jobs: list[Callable[[], Any]] = [lambda: report_html(model, summary), lambda: as_csv(frame, keys, predictions)]
    posterior, (report, lines) = _posterior(fit), parallel_map(operator.call, jobs)
    with staged(output) as draft:
        draft.mkdir()
        write_npz(draft / "posterior.npz", posterior)
        model.save(draft / "model.npz")
        (draft / "predictions.csv").write_bytes(lines)
        (draft / "summary.txt").write_text(f"{summary}\n", encoding="utf-8")
        (draft / "report.html").write_text(report, encoding="utf-8")
        write_records(draft, config, summary=described)
        require_new(output)


def write_joint_run(output: Path, joint: JointModel, tables: Mapping[str, Any], config: dict[str, Any]) -> None:
    """Write the directory of a joint model, which holds that of each submodel under its name."""
    with staged(output) as draft:
        for name, model in joint.items():
            write_run(draft / name, model, tables[name], config, [])
        joint.save(draft / "model.npz")
        (draft / "summary.txt").write_text(f"{joint.summary()}\n", encoding="utf-8")
        write_records(draft, config, summary=_described(joint) | {"submodels": list(joint)})
        require_new(output)


def _described(model: Model | Result | JointModel) -> dict[str, Any]:
    return {
        "artifact_schema_version": SCHEMA_VERSION,
        "engine": model._fit.engine,
        "conditional_on_fixed_hyperparameters": not any(own.is_free for own in model._fit.structure.parameters),
        "hyperparameters": dict(model.hyperparameters or {}),
        "log_marginal_likelihood": model.log_marginal_likelihood,
    }


def write_records(directory: Path, config: dict[str, Any], **others: dict[str, Any]) -> None:
    """Write the configuration, the environment and any others, each as a JSON file."""
    environment = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "dependencies": {"nestla": __version__} | {package: metadata.version(package) for package in _PACKAGES},
    }
    for name, content in ({"resolved_config": config, "environment": environment} | others).items():
        (directory / f"{name}.json").write_text(json.dumps(_finite(content), indent=2, sort_keys=True) + "\n")


def _posterior(fit: Fit) -> dict[str, Any]:
    blocks = fit.structure.blocks
    try:
        return {"mean": fit.means(blocks), "covariance": fit.covariance(fit.report(blocks))}
    except DenseReferenceLimitError:
        return {"mean": fit.means(blocks), "variance": fit.marginals().variance}


def _fingerprint(table: Table) -> str:
    """Return a SHA-256 digest of the values that the model read, which does not depend on how they were stored."""
    digest = hashlib.sha256()
    for name, column in sorted(table.columns.items()):
        present = column.take(~column.missing)
        levels = present.distinct() if column.levels is not None else None
        digest.update(json.dumps([name, None if levels is None else list(map(str, levels))]).encode())
        digest.update(column.missing.tobytes())
        digest.update(np.asarray(present.numbers() if levels is None else present.match(levels), "<f8").tobytes())
    return digest.hexdigest()


def _finite(value: Any) -> Any:
    """Return a value in a form that JSON can hold, with None for NaN and infinity, and with text for keys."""
    if isinstance(value, dict):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
