"""Rewrite a series in a banded basis of its constraint set, so that its many copies need no constraints."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.numerics.arrays import Floats, Ints, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import FEW_CONSTRAINTS
from nestla.terms.base import Block, NewLevelCovariance, Projection, WrappingBlock
from nestla.terms.precisions.base import Precision, PrecisionValue

# The longest series that is rebased. Rebasing saves constraints, but is itself dense work in the series' length.
_LONGEST = 500
# The basis squares the prior's condition number. Above this, accuracy matters more than the constraints saved.
_WORST_CONDITION = 1e10


def without_constraints(block: Block, copies: int) -> Block:
    """Return an equivalent block with no constraints, if it is a short series whose `copies` would have many.

    Any other block is returned as it is.
    """
    if block.constraints is None or block.size > _LONGEST:
        return block
    count, bandwidth = block.constraints.matrix.shape[0], np.abs(block.precision.rows - block.precision.cols).max()
    if (
        count * copies <= FEW_CONSTRAINTS
        or bandwidth > count
        or (basis := _local_basis(block.constraints.dense)) is None
    ):
        return block
    rebased = RebasedBlock(block, basis)
    return rebased if rebased.precision.condition(len(block.parameters)) < _WORST_CONDITION else block


def _local_basis(constraints: Floats) -> Floats | None:
    """Return a banded basis (p, p - k) of the null space of `constraints` (k, p), or None if this fails.

    Each column is a contrast of k + 1 neighbours. For a sum-to-zero constraint that is a first difference.
    """
    count, size = constraints.shape
    bound = np.flatnonzero(constraints.any(axis=0))
    windows = sliding_window_view(bound, count + 1)
    contrasts = np.linalg.svd(constraints[:, windows].transpose(1, 0, 2))[2][:, -1]
    if np.abs(contrasts[:, 0]).min() < 1e-6:  # the columns might not be independent
        return None
    basis = np.eye(size)
    basis[windows, windows[:, :1]] = contrasts
    return np.delete(basis, bound[-count:], axis=1)


class Congruent(Precision):
    """The precision TᵀQT, where the columns of T are a basis of the constraint set of Q."""

    is_scaled_by_first = True

    def __init__(self, precision: Precision, basis: Floats) -> None:
        self._precision, self._basis, self.rank = precision, sparse.csr_array(basis), precision.rank
        self._inverse, self._log_volume = np.linalg.pinv(basis), float(np.linalg.slogdet(basis.T @ basis)[1])
        linked = self._transformed(np.ones(precision.rows.size), abs(self._basis))
        self.rows, self.cols = np.nonzero(np.tril(linked))

    def _transformed(self, entries: Floats, basis: sparse.csr_array) -> Floats:
        matrix, rows, cols = np.zeros((basis.shape[0],) * 2), self._precision.rows, self._precision.cols
        matrix[rows, cols] = matrix[cols, rows] = entries
        return np.asarray(basis.T @ matrix @ basis)

    def condition(self, parameter_count: int) -> float:
        """Return the condition number of TᵀQT at θ = 0, after scaling its diagonal to 1."""
        matrix = self._transformed(self._precision.at(np.zeros(parameter_count)).entries, self._basis)
        kept = np.unique(self.rows)
        scale = np.sqrt(matrix.diagonal()[kept])
        return float(np.linalg.cond(matrix[np.ix_(kept, kept)] / scale / scale[:, None]))

    def at(self, theta: Floats) -> PrecisionValue:
        own = self._precision.at(theta)
        both = np.array(
            [self._transformed(each, self._basis)[self.rows, self.cols] for each in (own.entries, *own.derivatives)]
        )
        return PrecisionValue(both[0], both[1:], own.log_det + self._log_volume, own.log_det_gradient, own)

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        own, original = value.workings, self._basis @ x
        shifts = self._precision.solve_mixed(theta, own, original, self._precision.multiply(own.derivatives, original))
        return np.array([self._inverse @ shift for shift in shifts])


class RebasedBlock(WrappingBlock):
    """A constrained block, rewritten in a `basis` (p, p - k) in which its k constraints always hold."""

    role = "random"
    precision: Congruent

    def __init__(self, block: Block, basis: Floats) -> None:
        require(block.constraints, "it has no constraints to remove")
        require_shape(basis, block.size, block.precision.rank + block.flat.size)
        self.original, self.size, self.precision = block, basis.shape[1], Congruent(block.precision, basis)
        self.name, self.parameters, self.notes = block.name, block.parameters, block.notes
        self.local_basis, self.flat = sparse.csr_array(basis), basis[block.flat].argmax(axis=1)
        self.report = self.local_basis if block.report is None else sparse.csr_array(block.report @ self.local_basis)
        # Each row of the basis is a strip.
        first, stop = (basis != 0).argmax(axis=1), self.size - (basis != 0)[:, ::-1].argmax(axis=1)
        width = int((stop - first).max())
        self._first: Ints = np.minimum(first, self.size - width)
        self._band = np.take_along_axis(basis, self._first[:, None] + np.arange(width), axis=1)

    def _rebased(self, strips: list[Strip]) -> list[Strip]:
        rebased = []
        for first, values in strips:
            if isinstance(first, int):  # such a strip holds patterns, which no constraint touches
                at = self.local_basis[[first]].indices[0]
                rebased.append(Strip(int(at), values))
            else:
                rebased += [
                    Strip(self._first[first + k], w[:, None] * self._band[first + k]) for k, w in enumerate(values.T)
                ]
        return rebased

    def encode(self, table: Table) -> list[Strip]:
        return self._rebased(self.original.encode(table))

    def project(self, table: Table, theta: Floats) -> Projection:
        strips, variance = self.original.project(table, theta)
        return Projection(self._rebased(strips), variance)

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        return self.original.new_level_covariance(table, theta)

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        found = self.original.hidden_part(name, theta)
        return None if found is None else found @ self.local_basis

    def label_design(self, design: Floats) -> Floats:
        """Return the design for the labels. It is exact for any values that satisfy the constraints."""
        on_labels = design @ np.linalg.pinv(self.report.toarray())
        if not np.allclose(on_labels @ self.report, design):
            raise DataContractError(
                f"Some of these times of '{self.name}' depend on skipped steps, which have no label."
            )
        return np.asarray(on_labels)
