"""The sums over the rows, between the engines' order of the coefficients and a file's, which is that of the terms.

A file has the information XᵀWX as some whole columns and a list of other entries. Which columns are whole is the
writer's choice, so the engines are free to choose their border in another way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints, require, require_shape, require_within
from nestla.numerics.linalg.arrow import ArrowPattern


class Sparsity(NamedTuple):
    """The d `whole` columns of a symmetric matrix, and the places of e other entries, each in either triangle."""

    whole: Ints
    rows: Ints
    cols: Ints


class Sums(NamedTuple):
    """The log-likelihood to second order, in the order of the terms."""

    point: Floats  # (p,)
    value: float
    gradient: Floats  # (p,)
    columns: Floats  # (p, d)
    entries: Floats  # (e,)


class TermOrder:
    """`places` gives each coefficient's place in the engines, in the order of the terms. `ranks` is its inverse."""

    def __init__(self, structure: Structure) -> None:
        self._structure, numbers = structure, np.arange(structure.columns.size)
        self.places = np.concatenate([numbers[placed.coefficients] for placed in structure.blocks])
        self.ranks = np.empty_like(numbers)
        self.ranks[self.places] = numbers

    def sparsity(self, pattern: ArrowPattern) -> Sparsity:
        return Sparsity(self.ranks[pattern.sparse_size :], self.ranks[pattern.rows], self.ranks[pattern.cols])

    def sums(self, pattern: ArrowPattern, quadratic: QuadraticApproximation) -> Sums:
        (entries, panel), places = pattern.split(quadratic.hessian), self.places
        return Sums(quadratic.x[places], quadratic.value, quadratic.gradient[places], panel[places], entries)

    def in_engine(self, values: Floats) -> Floats:
        """Return an array that has a row for each coefficient, in the engines' order."""
        require_shape(values, self.places.size, *values.shape[1:])
        return values[self.ranks]

    def quadratics(self, sparsity: Sparsity, sums: Sequence[Sums]) -> tuple[ArrowPattern, list[QuadraticApproximation]]:
        """Return the engines' pattern, which also holds the prior's entries, and each of the sums on it."""
        size, edge = self.places.size, self._structure.columns.sparse_size
        self._check(sparsity, sums)
        if is_same_layout := self._is_engines_own(sparsity):
            pattern = ArrowPattern(edge, size - edge, self.places[sparsity.rows], self.places[sparsity.cols])
        else:
            sparsity, sums = _as_entries(sparsity, sums)
            rows, cols, prior = self.places[sparsity.rows], self.places[sparsity.cols], self._structure.prior_pattern
            pattern = ArrowPattern.holding(edge, size - edge, np.append(rows, prior.rows), np.append(cols, prior.cols))
            positions = pattern.locate(rows, cols)
            require(np.bincount(positions).max(initial=0) <= 1, "an entry of the information is listed twice")

        def arranged(own: Sums) -> QuadraticApproximation:
            entries, panel = pattern.split(hessian := np.zeros(pattern.length))
            if is_same_layout:
                entries[:] = own.entries
                np.take(own.columns, self.ranks, axis=0, out=panel, mode="clip")  # the one mode that needs no buffer
            else:
                hessian[positions] = own.entries
                panel[edge:] += np.triu(panel[edge:], 1).T
            return QuadraticApproximation(self.in_engine(own.point), own.value, self.in_engine(own.gradient), hessian)

        return pattern, list(map(arranged, sums))

    def _is_engines_own(self, sparsity: Sparsity) -> bool:
        """Return whether the whole columns are the border, and the entries are in order and include the prior's."""
        edge, prior = self._structure.columns.sparse_size, self._structure.prior_pattern
        rows, cols = self.places[sparsity.rows], self.places[sparsity.cols]
        keys, high = cols * edge + rows, np.maximum(prior.rows, prior.cols)
        needed = (np.minimum(prior.rows, prior.cols) * edge + high)[high < edge]
        return bool(
            np.array_equal(self.places[sparsity.whole], np.arange(edge, self.places.size))
            and (rows >= cols).all()
            and (keys[1:] > keys[:-1]).all()
            and (np.append(keys, -1)[np.searchsorted(keys, needed)] == needed).all()
        )

    def _check(self, sparsity: Sparsity, sums: Sequence[Sums]) -> None:
        require_within(self.places.size, *sparsity)
        require_shape(sparsity.cols, sparsity.rows.size)
        counts = np.bincount(sparsity.whole, minlength=self.places.size)
        is_repeated = counts.max() > 1 or counts[sparsity.rows].any() or counts[sparsity.cols].any()
        require(not is_repeated, "an entry of the information is listed twice")
        for own in sums:
            require_shape(own.columns, self.places.size, sparsity.whole.size)
            require_shape(own.entries, sparsity.rows.size)


def _as_entries(sparsity: Sparsity, sums: Sequence[Sums]) -> tuple[Sparsity, list[Sums]]:
    """Return the same matrices with no whole columns."""
    whole, is_kept = sparsity.whole, np.any([own.columns != 0 for own in sums], axis=0)
    is_kept[whole] = np.triu(is_kept[whole])
    rows, columns = is_kept.nonzero()
    listed = Sparsity(whole[:0], np.append(sparsity.rows, rows), np.append(sparsity.cols, whole[columns]))
    return listed, [own._replace(entries=np.append(own.entries, own.columns[is_kept])) for own in sums]
