"""Warnings about variances that the data cannot determine, or that the Laplace approximation misplaces."""

from collections.abc import Iterator

import numpy as np

from nestla.errors import listing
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
