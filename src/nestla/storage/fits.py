"""What is saved of a fit: its structure and its sums over the rows, but none of the rows."""

from dataclasses import replace
from typing import Any

from nestla.arrays import require_within
from nestla.laplace.likelihood import WorkingModel
from nestla.laplace.mode import Newton
from nestla.model.system import System
from nestla.results.fit import Fit
from nestla.runtime.threads import running


def fit_content(fit: Fit) -> dict[str, Any]:
    system = fit.problem
    return {
        "structure": system.structure,
        "pattern": system.pattern,
        "aliasing": system.aliasing,
        "totals": system.totals,
        "theta": fit.theta,
        "expansion": fit.mode.point.expansion,
        "iterations": fit.mode.iterations,
        "record": fit.record,
        "deviance": fit.deviance,
    }


def restore_fit(content: dict[str, Any]) -> Fit:
    """The factor is computed afresh, so the file does not depend on how it is stored."""
    pattern, expansion = content["pattern"], content["expansion"]
    require_within(pattern.sparse_size, pattern.rows, pattern.cols.reshape(pattern.rows.shape))
    with running(None):
        system = System(content["structure"], pattern, content["aliasing"], content["totals"])
        mode = Newton(system, WorkingModel(system, expansion), content["theta"]).mode_from(expansion)
        fit = Fit(replace(mode, iterations=content["iterations"]), content["record"])
    fit.deviance = content["deviance"]
    return fit
