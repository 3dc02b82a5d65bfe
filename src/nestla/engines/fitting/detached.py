"""A fit without its rows, as it is saved or sent to Spark's executors: its structure, and its sums over them."""

from dataclasses import replace
from typing import Any

from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.laplace.newton import gaussian_mode
from nestla.model.problem import System
from nestla.numerics.arrays import require_within
from nestla.numerics.runtime.threads import running


def fit_content(fit: Fit) -> dict[str, Any]:
    system, mixed = fit.problem, {}
    if isinstance(fit, IntegratedFit):
        mixed = {"mixture": fit.mixture, "label_thirds": fit.label_thirds}
    return mixed | {
        "structure": system.structure,
        "pattern": system.pattern,
        "aliasing": system.aliasing,
        "totals": system.totals,
        "theta": fit.theta,
        "expansion": fit.mode.point.quadratic,
        "iterations": fit.mode.iterations,
        "record": fit.record,
        "deviance": fit.deviance,
    }


def restore_fit(content: dict[str, Any]) -> Fit:
    """The factor is computed afresh, so the file does not depend on how it is stored."""
    structure, pattern, quadratic = content["structure"], content["pattern"], content["expansion"]
    require_within(pattern.sparse_size, pattern.rows, pattern.cols.reshape(pattern.rows.shape))
    require_within(len(structure.description.predictors) + 1, structure.response.predictors)
    with running(None):
        system = System(structure, pattern, content["aliasing"], content["totals"])
        mode = gaussian_mode(system, quadratic, content["theta"])
        mode = replace(mode, iterations=content["iterations"])
    fit = Fit(mode, content["record"])
    if "mixture" in content:
        fit = IntegratedFit(mode, content["record"], content["mixture"])
        fit.label_thirds = content["label_thirds"]
    fit.deviance = content["deviance"]
    return fit


def detached(fit: Fit, threads: int | None) -> Fit:
    light = restore_fit(fit_content(fit))
    light.threads = threads
    return light
