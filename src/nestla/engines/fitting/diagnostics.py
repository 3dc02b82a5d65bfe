"""Warnings about variances that the data cannot determine, or that the Laplace approximation misplaces."""

from collections.abc import Iterator

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.inla.conditional import with_sites
from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.likelihood import WorkingModel
from nestla.errors import listing
from nestla.model.problem import Problem
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Mask


def unidentified(
    structure: Structure, theta: Floats, edf: Floats, information: Floats, at_boundary: Mask
) -> Iterator[str]:
    """A message for each. `information` is the average information at the optimum."""
    is_open = np.array([p.is_free and not p.prior for p in structure.parameters], dtype=bool)
    for block, _, coefficients, parameters in structure.blocks:
        if block.role != "random":
            is_open[parameters] = False
        elif is_open[parameters].all() and block.parameters and edf[coefficients].sum() < 1e-4:
            # A variance that is truly zero falls much further before its term stops mattering.
            variance = theta[parameters][0] if block.parameters[0].matrix else np.exp(theta[parameters][0])
            if (
                variance * block.size > 1e-3 * structure.units[coefficients.start] ** 2
                and not block.parameters[0].given_limits
            ):
                yield (
                    f"The data say nothing of the variance of {block.name}, because the fixed effects already account "
                    "for each of its levels. Remove one or the other."
                )
    chosen = np.flatnonzero(is_open & ~at_boundary & (information.diagonal() > 1e-4))
    if chosen.size > 1:
        scale = np.sqrt(information.diagonal()[chosen])
        values, vectors = np.linalg.eigh(information[np.ix_(chosen, chosen)] / scale / scale[:, None])
        if abs(values[0]) < 1e-6:
            names = listing(structure.parameters[j].name for j in chosen[np.abs(vectors[:, 0]) > 1e-3])
            yield (
                f"The data cannot tell {names} apart, so their split is arbitrary. This happens when groups have no "
                "more rows than effects, or two terms have the same groups. Remove a term, or fix one of these."
            )


_WIDE_POSTERIOR = 0.7  # a variance of single effects on the link's scale, across which a density is not quadratic
_TELLING_SHIFT = 0.04  # of one scoring step in the log variance, which understates the whole bias several times


def too_small(fit: Fit, problem: Problem) -> Iterator[str]:
    """Expectation propagation has next to none of that bias, so its slope at the estimate measures it."""
    if problem.response.is_least_squares or not fit.record.is_joint_mode or fit.record.separation:
        return
    every = np.arange(fit.x.size)
    variances = fit.mode.covariance[problem.pattern.locate(every, every)] / fit.structure.units**2
    # A block's first parameter is its variance.
    suspects = [
        (block, parameters.start)
        for block, _, coefficients, parameters in fit.structure.blocks
        if block.role == "random" and block.parameters and variances[coefficients].mean() > _WIDE_POSTERIOR
        if block.parameters[0].is_free
        and not block.parameters[0].prior
        and not fit.record.at_boundary[parameters.start]
    ]
    if not suspects:
        return
    if problem.is_streamed:  # propagation keeps numbers for each row, so the bias cannot be measured
        for block, j in suspects:
            yield (
                f"The groups of '{block.grouping}' hold little information each, so the Laplace approximation may "
                f"bias '{problem.parameters[j].name}'. To check, fit some whole groups in memory."
            )
        return
    mode, sites = with_sites(problem, fit.mode)
    slopes = objective_derivatives(mode, WorkingModel(problem, mode.point.quadratic))
    for block, j in suspects if sites else ():
        if abs(slopes.gradient[j]) > _TELLING_SHIFT * abs(slopes.information[j, j]):
            yield (
                f"The groups of '{block.grouping}' are too small for the Laplace approximation, so "
                f"'{problem.parameters[j].name}' is biased. hyperparameters=\"integrate\" corrects that, and "
                'sample(hyperparameters="integrate") is exact.'
            )
