"""The Kronecker product of two effects has a copy of the inner effect for each level of the outer one."""

from typing import Self

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import FEW_CONSTRAINTS, Constraints, require_room_for_constraints
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.base import Block, NewLevelCovariance, Projection, Term
from nestla.terms.precisions.base import Precision, PrecisionValue
from nestla.terms.prior_covariance import PriorCovariance
from nestla.terms.products.rebased import without_constraints
from nestla.terms.view import Dimension


class Kronecker(Precision):
    """The precision Q = outer ⊗ inner.

    θ holds the inner block's hyperparameters and then the outer block's. The outer variance is left out and held fixed,
    since only the product of the two variances is identified.
    """

    is_scaled_by_first = True

    def __init__(self, outer: Block, inner: Block) -> None:
        self._outer, self._inner, self._shape = outer.precision, inner.precision, (outer.size, inner.size)
        self._inner_count, self._held = len(inner.parameters), outer.parameters[0].start
        a, b = self._outer, self._inner
        require_memory(40 * a.rows.size * b.rows.size, f"The prior of '{inner.name}'")
        self.rank = a.rank * b.rank
        # An entry off the outer diagonal takes both triangles of the inner matrix.
        left, right = np.divmod(np.arange(a.rows.size * b.rows.size), b.rows.size)
        twice = (a.rows != a.cols)[left] & (b.rows != b.cols)[right]
        self._left, self._right = np.append(left, left[twice]), np.append(right, right[twice])
        self.rows = a.rows[self._left] * inner.size + np.append(b.rows[right], b.cols[right[twice]])
        self.cols = a.cols[self._left] * inner.size + np.append(b.cols[right], b.rows[right[twice]])

    def split(self, theta: Floats) -> tuple[Floats, Floats]:
        """Split `theta` (m,) into the outer block's hyperparameters and the inner block's."""
        return np.append(self._held, theta[self._inner_count :]), theta[: self._inner_count]

    def at(self, theta: Floats) -> PrecisionValue:
        outer, inner = self.split(theta)
        a, b, copies, levels = self._outer.at(outer), self._inner.at(inner), self._outer.rank, self._inner.rank
        left, right = a.entries[self._left], b.entries[self._right]
        return PrecisionValue(
            left * right,
            np.vstack([left * b.derivatives[:, self._right], a.derivatives[1:, self._left] * right]),
            copies * b.log_det + levels * a.log_det,
            np.append(copies * b.log_det_gradient, levels * a.log_det_gradient[1:]),
            (a, b),
        )

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        """Arrange x as an (outer, inner) table. Each hyperparameter then acts along one of its axes."""
        table = x.reshape(self._shape)
        outer, inner = (
            precision.solve_mixed(own, part, side, precision.multiply(part.derivatives, side))
            for precision, own, part, side in zip(
                (self._outer, self._inner), self.split(theta), value.workings, (table, table.T.copy()), strict=True
            )
        )
        return np.concatenate([inner.transpose(0, 2, 1), outer[1:]]).reshape(theta.size, x.size)


class ProductBlock(Block):
    """The Kronecker product of two blocks. The outer block's levels vary slowest, and its variance is fixed."""

    role = "random"
    precision: Kronecker

    def __init__(self, outer: Block, inner: Block, separator: str) -> None:
        self.outer, self.inner, self.separator = outer, inner, separator
        self.name, self.size, self.notes = inner.name, outer.size * inner.size, [*inner.notes, *outer.notes]
        self.parameters, self.precision = inner.parameters + outer.parameters[1:], Kronecker(outer, inner)
        self.flat = self._cells(np.arange(outer.size), inner.flat)
        if inner.report is not None or outer.report is not None:
            self.report = self._for_each_copy(_report(inner))
        self.constraints = self._joint_constraints()

    @classmethod
    def of(cls, outer: Block, inner: Block, separator: str) -> Self:
        """Return the product, with each side in whichever basis makes it cheaper."""
        # A local basis removes constraints but widens the band. If both sides have constraints, they are cheaper kept.
        if not (outer.constraints and without_constraints(outer, inner.size) is outer and inner.size > FEW_CONSTRAINTS):
            inner = without_constraints(inner, outer.size)
        if not inner.flat.size:  # flat coefficients are free in every copy, whatever the outer constraints
            outer = without_constraints(outer, inner.size)
        return cls(outer, inner, separator)

    def _cells(self, outer: Ints, inner: Ints) -> Ints:
        return (outer[:, None] * self.inner.size + inner).ravel()

    def _for_each_copy(self, matrix: sparse.csr_array) -> sparse.csr_array:
        return sparse.csr_array(sparse.kron(_report(self.outer), matrix, format="csr"))

    def _joint_constraints(self) -> Constraints | None:
        """Return each side's constraints at every level of the other side, without those that the rest imply."""
        a, b = (block.constraints or Constraints.none(block.size) for block in (self.outer, self.inner))
        copies = np.setdiff1d(np.arange(self.outer.size), a.pins)
        levels = np.setdiff1d(np.arange(self.inner.size), self.inner.flat)
        pins = np.append(self._cells(a.pins, levels), self._cells(copies, b.pins))
        if not pins.size:
            return None
        require_room_for_constraints(pins.size, self.size, self.name)
        across = sparse.kron(a.matrix, sparse.eye_array(self.inner.size, format="csr")[levels])
        within = sparse.kron(sparse.eye_array(self.outer.size, format="csr")[copies], b.matrix)
        return Constraints(sparse.csr_array(sparse.vstack([across, within])), pins)

    def encode(self, table: Table) -> list[Strip]:
        return self._crossed(self.outer.encode(table), self.inner.encode(table))

    def _crossed(self, outer: list[Strip], inner: list[Strip]) -> list[Strip]:
        return [
            Strip((a.first + k) * self.inner.size + b.first, weights[:, None] * b.values)
            for a in outer
            for k, weights in enumerate(a.values.T)
            for b in inner
        ]

    def project(self, table: Table, theta: Floats) -> Projection:
        """Return the design and the variance of new cells.

        Each side is the sum of a part that its coefficients explain and a new part. Of the four products of those
        parts, three involve a new one and so add variance.
        """
        outer, inner = self.precision.split(theta)
        a, b = self.outer.project(table, outer), self.inner.project(table, inner)
        variance = np.zeros(len(table)) + a.variance * b.variance
        if np.any(a.variance):
            self._require_proper(table, np.asarray(a.variance) > 0)
            variance += a.variance * PriorCovariance.of(self.inner, inner).variances(b.strips)
        if np.any(b.variance):
            variance += b.variance * PriorCovariance.of(self.outer, outer).variances(a.strips)
        return Projection(self._crossed(a.strips, b.strips), variance)

    def _require_proper(self, table: Table, is_new: Mask) -> None:
        if self.inner.flat.size:
            raise DataContractError(
                f"Row {table.positions[is_new][0]} has a group that the fit never saw. Each group of '{self.name}' "
                "has a free slope, so a new one cannot be predicted."
            )

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        sides = list(zip((self.outer, self.inner), self.precision.split(theta), strict=True))
        a, b = (block.new_level_covariance(table, own) for block, own in sides)
        purpose = f"Drawing new groups or times of '{self.name}' jointly"
        products = [_product(a, b, purpose)] if a and b else []
        for (block, own), new in zip(sides, (b, a), strict=True):
            if new:
                known = PriorCovariance.of(block, own).root(block.project(table, own).strips, purpose)
                products.append(_product(NewLevelCovariance(*known), new, purpose))
        if not products:
            return None
        loadings, roots = zip(*products, strict=True)
        return NewLevelCovariance(sparse.csr_array(sparse.hstack(loadings)), sparse.csr_array(sparse.block_diag(roots)))

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return self.outer.new_groups(table) | self.inner.new_groups(table)

    @property
    def is_discretised(self) -> bool:  # type: ignore[override]
        return self.inner.is_discretised

    @property
    def is_resizable(self) -> bool:  # type: ignore[override]
        return self.inner.is_resizable

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        """All copies share a size, so it must suit the one that has the most degrees of freedom."""
        by_copy = edf.reshape(self.outer.size, -1)
        return self.inner.larger(by_copy[by_copy.sum(axis=1).argmax()], score_sums, self.precision.split(theta)[1])

    def reported_thetas(self, thetas: Floats) -> Floats:
        count = len(self.inner.parameters)
        return np.hstack([self.inner.reported_thetas(thetas[:, :count]), thetas[:, count:]])

    def warnings(self, table: Table) -> list[str]:
        return self.inner.warnings(table)

    def is_undefined(self, table: Table) -> Mask:
        return self.inner.is_undefined(table)

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        found = self.inner.hidden_part(name, self.precision.split(theta)[1])
        return None if found is None else self._for_each_copy(found)

    def label_design(self, design: Floats) -> Floats:
        outer, inner = self.outer, self.inner
        table = inner.label_design(design.reshape(-1, inner.size)).reshape(-1, outer.size, inner.label_count)
        table = outer.label_design(table.transpose(0, 2, 1).reshape(-1, outer.size))
        return table.reshape(-1, inner.label_count, outer.label_count).transpose(0, 2, 1).reshape(-1, self.label_count)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return self.outer.dimensions(horizon) + self.inner.dimensions(horizon)

    def labels(self) -> list[str]:
        inner = self.inner.labels()
        return [f"{a}{self.separator}{b}" for a in self.outer.labels() for b in inner]


def _report(block: Block) -> sparse.csr_array:
    return sparse.eye_array(block.size, format="csr") if block.report is None else block.report


def _product(first: NewLevelCovariance, second: NewLevelCovariance, purpose: str) -> NewLevelCovariance:
    """Return the effects whose covariance between rows is the elementwise product of two such covariances."""
    left, right = first.loadings, sparse.csr_array(second.loadings @ second.root)
    width, left_counts, right_counts = right.shape[1], np.diff(left.indptr), np.diff(right.indptr)
    counts = left_counts.astype(np.int64) * right_counts
    require_memory(8 * (float(counts.sum()) + first.root.nnz * width), purpose)
    rows = np.repeat(np.arange(counts.size), counts)
    i, j = np.divmod(np.arange(rows.size) - np.searchsorted(rows, rows), right_counts[rows])
    i, j = left.indptr[rows] + i, right.indptr[rows] + j
    cols = left.indices[i].astype(np.int64) * width + right.indices[j]
    loadings = sparse.csr_array((left.data[i] * right.data[j], (rows, cols)), (counts.size, left.shape[1] * width))
    return NewLevelCovariance(
        loadings, sparse.csr_array(sparse.kron(first.root, sparse.eye_array(width), format="csr"))
    )
