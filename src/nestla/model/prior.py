"""The prior precision of all coefficients: the blocks' own, and the vague prior of the flat ones."""

from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.linalg.arrow import ArrowPattern, add_symmetric_product
from nestla.model.structure import Structure
from nestla.terms.precision import Diagonal, Precision, PrecisionValue

VAGUE_SD = 1000.0
# An aliased coefficient is held at zero by a precision that swamps all else, and so cancels from
# the evidence to the last digit.
_HELD_AT_ZERO = 1e60


class Piece(NamedTuple):
    precision: Precision
    coefficients: slice
    parameters: slice | Ints


class PriorPattern:
    """Where Q has entries. The diagonal blocks of the border are merged into one last piece."""

    def __init__(self, structure: Structure) -> None:
        edge, size = structure.columns.sparse_size, structure.columns.size
        self.pieces: list[Piece] = []
        parts = np.zeros((len(structure.parameters), size - edge))
        for block, _, coefficients, parameters in structure.blocks:
            precision = block.precision
            if isinstance(precision, Diagonal) and coefficients.start >= edge:
                parts[parameters, coefficients.start - edge + precision.rows] = precision.parts
            else:
                self.pieces.append(Piece(precision, coefficients, parameters))
        merged = np.flatnonzero(parts.any(axis=1))
        self.border = Piece(Diagonal(parts[merged]), slice(edge, size), merged)
        self.pieces.append(self.border)
        self.flat = np.concatenate([placed.coefficients.start + placed.block.flat for placed in structure.blocks])
        self.rows = np.concatenate([piece.coefficients.start + piece.precision.rows for piece in self.pieces] + [self.flat])
        self.cols = np.concatenate([piece.coefficients.start + piece.precision.cols for piece in self.pieces] + [self.flat])


class CoefficientPrior:
    def __init__(self, layout: PriorPattern, pattern: ArrowPattern, units: Floats, aliased: Ints) -> None:
        self.layout, self.size = layout, pattern.size
        self.positions = pattern.locate(layout.rows, layout.cols)
        self.multiplicity = np.where(layout.rows == layout.cols, 1.0, 2.0)
        vague = np.zeros(self.size)
        vague[layout.flat] = (VAGUE_SD * units[layout.flat]) ** -2
        vague[aliased] *= _HELD_AT_ZERO
        self.vague = vague[layout.flat]
        self.vague_log_det = float(np.log(self.vague).sum())

    def at(self, theta: Floats) -> "PriorValue":
        return PriorValue(self, theta)


class PriorSlopes(NamedTuple):
    """With Qⱼ = ∂Q/∂θⱼ, for each hyperparameter j."""

    forces: Floats  # Qⱼx
    expected: Floats  # ½ tr(ΣQⱼ) - ½ ∂log|Q|/∂θⱼ: for a variance, half its term's degrees of freedom
    information: Floats  # xᵀQⱼQ⁻¹Qₖx


class PriorValue:
    """Q at one θ."""

    def __init__(self, prior: CoefficientPrior, theta: Floats) -> None:
        self._prior, self._layout, self._theta = prior, prior.layout, theta
        self._values: list[PrecisionValue] = [piece.precision.at(theta[piece.parameters]) for piece in prior.layout.pieces]
        self.entries = np.concatenate([value.entries for value in self._values] + [prior.vague])
        self.log_det = prior.vague_log_det + sum(value.log_det for value in self._values)

    def multiply(self, x: Floats) -> Floats:
        product = np.zeros(x.size)
        add_symmetric_product(self._layout.rows, self._layout.cols, self.entries, x, product)
        return product

    def added_to(self, matrix: Floats) -> Floats:
        total = matrix.copy()
        np.add.at(total, self._prior.positions, self.entries)
        return total

    def shrinkage(self, covariance: Floats) -> Floats:
        """The diagonal of ΣQ: the share of each coefficient that the prior determines."""
        products, rows, cols = covariance[self._prior.positions] * self.entries, self._layout.rows, self._layout.cols
        size = self._prior.size
        return np.bincount(rows, products, size) + np.bincount(cols, products * (rows != cols), size)

    def slopes(self, x: Floats, covariance: Floats) -> PriorSlopes:
        count, start = self._theta.size, 0
        forces, expected, information = np.zeros((count, x.size)), np.zeros(count), np.zeros((count, count))
        paired = covariance[self._prior.positions] * self._prior.multiplicity
        for (precision, coefficients, parameters), value in zip(self._layout.pieces, self._values, strict=True):
            own, stop = np.zeros((len(value.slopes), coefficients.stop - coefficients.start)), start + value.entries.size
            if len(own):
                for slope, force in zip(value.slopes, own, strict=True):
                    add_symmetric_product(precision.rows, precision.cols, np.ascontiguousarray(slope), x[coefficients], force)
                forces[parameters, coefficients] = own
                expected[parameters] = 0.5 * (value.slopes @ paired[start:stop] - value.log_det_slopes)
                places = np.arange(count)[parameters]
                moved = precision.displacements(self._theta[parameters], value, x[coefficients], own)
                information[places[:, None], places] = own @ moved.T
            start = stop
        return PriorSlopes(forces, expected, information)

    def border_fisher(self, corner: Floats) -> Floats:
        """The Fisher information about the parameters of the border's piece, from Σ's corner."""
        value, rows = self._values[-1], self._layout.border.precision.rows
        root = np.sqrt(value.entries)
        learned = corner.take(rows, axis=0).take(rows, axis=1) * root * -root[:, None]
        learned.ravel()[:: rows.size + 1] += 1
        shares = value.slopes / value.entries
        return 0.5 * shares @ np.square(learned) @ shares.T
