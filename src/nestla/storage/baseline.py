"""The saved form of a Cox model's baseline."""

import numpy as np

from nestla.engines.fitting.breslow import StepBaseline
from nestla.model.structure import Structure
from nestla.numerics.arrays import require, require_shape, require_within
from nestla.storage.ordering import TermOrder
from nestla.storage.schema import INDICES, MATRIX, POSITIVES, VECTOR, Fields, section

STEP_BASELINE = section(
    "step_baseline",
    "The jumps of a Cox model's cumulative hazard, in order of stratum and time. The log of each is `log_jumps` at the "
    "coefficients `point`, and has `gradients` in those that `columns` lists for each stratum in turn. Effects that "
    "change with time are taken at the `log_times`. `periods` gives each jump's level, if the baseline has any.",
    strata=INDICES(lambda fit: fit.record.baseline.strata),
    times=VECTOR(lambda fit: fit.record.baseline.times),
    log_times=VECTOR(lambda fit: fit.record.baseline.clocks),
    log_jumps=VECTOR(lambda fit: fit.record.baseline.log_jumps),
    variances=POSITIVES(lambda fit: fit.record.baseline.variances),
    periods=INDICES(lambda fit: fit.record.baseline.periods),
    gradients=MATRIX(lambda fit: fit.record.baseline.gradients),
    columns=INDICES(lambda fit: TermOrder(fit.structure).ranks[fit.record.baseline.places].ravel()),
    point=VECTOR(lambda fit: fit.record.baseline.x[TermOrder(fit.structure).places]),
)


def read_baseline(structure: Structure, f: Fields | None) -> StepBaseline | None:
    """Return the baseline that a section describes, once it is known to suit the structure."""
    blocks, order = [placed.block for placed in structure.in_role("nuisance")], TermOrder(structure)
    require(bool(blocks) == bool(f), "a Cox model needs a step baseline, and no other model has one")
    if not f:
        return None
    count, (jumps, width) = sum(len(factor.levels) for factor in blocks[0].closed_factors) or 1, f["gradients"].shape
    vectors = [f[name] for name in ("strata", "times", "log_times", "log_jumps", "variances")]
    for vector in vectors + [f["periods"]] * bool(f["periods"].size):
        require_shape(vector, jumps)
    require_shape(f["columns"], count * width)
    require_within(count, f["strata"])
    is_later, is_next = (np.diff(f["times"]) > 0) & (np.diff(f["log_times"]) >= 0), np.diff(f["strata"])
    require(jumps > 0 and np.where(is_next, is_next > 0, is_later).all(), "the baseline's jumps must be in order")
    places = order.places[f["columns"]].reshape(count, width)
    return StepBaseline(*vectors, f["periods"], f["gradients"], places, order.in_engine(f["point"]))  # type: ignore[call-arg]
