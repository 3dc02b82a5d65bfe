"""Noticing coefficients that only the vague prior keeps finite."""

from typing import NamedTuple

import numpy as np

from nestla.arrays import Mask
from nestla.data.table import Table
from nestla.errors import listing, plural
from nestla.laplace.mode import Mode
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.terms.base import VAGUE_SD

# With the vague prior gone, one Newton step moves a separated row's predictor by 0.05 to 1, and
# any other by about a millionth.
_RUNAWAY = 0.01


class Separation(NamedTuple):
    names: list[str]  # the coefficients with no valid Wald interval
    message: str


def find_separation(problem: Problem, mode: Mode, observed: Table) -> Separation | None:
    flat = problem.prior.layout.flat
    structure, design = problem.structure, problem.design
    if problem.response.is_least_squares:
        return None
    force = np.zeros(mode.x.size)
    force[flat] = problem.prior.vague * mode.x[flat]
    drift = mode.factor.solve(force) / structure.units
    if np.abs(drift).max() < 0.1 * _RUNAWAY:
        return None
    raw = structure.columns.to_raw(drift)
    lost = np.concatenate(problem.each(lambda chunk: np.abs(design.multiply(chunk.rows, raw)).max(axis=0) > _RUNAWAY))
    if not lost.any():
        return None

    def runaway(placed: Placed) -> Mask:
        own = placed.coefficients.start + np.arange(placed.block.size)
        sd = np.sqrt(mode.covariance[design.pattern.locate(own, own)]) / structure.units[own]
        moving = (np.abs(drift[own]) > 0.1 * _RUNAWAY) & (sd > 5) | (sd > VAGUE_SD / 30)
        return np.asarray(abs(placed.block.report) @ moving > 0)

    fixed = [placed for placed in structure.blocks if placed.block.role == "fixed"]
    names = [placed.block.coefficient_names()[i] for placed in fixed for i in np.flatnonzero(runaway(placed))]
    levels = [phrase for placed in fixed for phrase in placed.block.unsupported_levels(observed, lost)]
    among = f", among them all those of {' and of '.join(levels)}" if levels else ""
    return Separation(
        names,
        f"The data show separation: the model predicts {plural(int(lost.sum()), 'row')} "
        f"perfectly{among}. So there is no finite estimate of "
        f"{listing(names) or 'its unpenalised part'}, and no valid interval or p-value. Give them "
        "a GaussianPrior, merge levels, or use a random effect.",
    )
