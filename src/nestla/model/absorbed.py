"""Finds the fixed effects that a free baseline absorbs, since they are the same in all rows of each risk set."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from nestla.model.aliasing import Aliasing, find_aliasing
from nestla.model.structure import Structure
from nestla.numerics.design.design import Rows
from nestla.numerics.design.risk_sets import RiskSets
from nestla.numerics.linalg.arrow import ArrowPattern


def with_absorbed(
    plain: Aliasing, structure: Structure, pattern: ArrowPattern, chunks: Sequence[Rows], sets: RiskSets
) -> Aliasing:
    """Return the aliasing among the columns once they are centred within each segment of the risk sets.

    An absorbed column leaves a curve estimable, so new rows are still tested by the `plain` aliasing alone.
    """
    segments, columns = sets.segments, structure.columns.at(np.zeros(pattern.size))
    if segments.min() == segments.max():
        return plain
    border = np.concatenate([rows.dense(columns.sparse_size, columns.raw_size) for rows in chunks])
    border = (
        border @ columns.to_raw(np.eye(pattern.size, pattern.border_size, -pattern.sparse_size))[pattern.sparse_size :]
    )
    squares, every = np.square(border).sum(axis=0), np.arange(segments.size)
    border -= (sparse.csr_array((1 / np.bincount(segments)[segments], (segments, every))) @ border)[segments]
    border[segments == 0] = 0
    border[:, np.square(border).sum(axis=0) <= 1e-20 * squares] = 0  # so that rounding is not taken for variation
    gram = np.zeros(pattern.length)
    pattern.split(gram)[1][pattern.sparse_size :] = border.T @ border
    found = find_aliasing(structure, pattern, lambda _: gram)
    in_border = found.coefficients[found.coefficients >= pattern.sparse_size]
    return found._replace(coefficients=np.union1d(in_border, plain.coefficients), probe=plain.probe)
