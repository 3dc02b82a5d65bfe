"""The map from a joint model's coefficients and hyperparameters to those of one submodel.

A submodel is an ordinary model with its own p′ coefficients x′ = T(θ)x. Each is one of the joint model's p, times a
number. That is 1 for most, a unit for a tagged effect, and a hyperparameter for a copy.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import ArrowPattern


class Multiplied(NamedTuple):
    """The coefficients of the submodel's block number `block` are multiplied by the joint model's θ at `parameter`."""

    block: int
    coefficients: slice
    parameter: int
    is_free: bool


class Embedding:
    """The map T(θ), and the place of each of a submodel's m′ hyperparameters among the joint model's m."""

    def __init__(
        self, size: int, places: Ints, factors: Floats, parameters: Ints, copies: Sequence[Multiplied]
    ) -> None:
        """Take p, the `places` (p′,) in x with their constant `factors` (p′,), and the `parameters` (m′,) in θ."""
        self.places, self.factors, self.parameters, self.copies = places, factors, parameters, copies
        self.free_copies = [own for own in copies if own.is_free]
        self._selection = sparse.eye_array(size, format="csr")[places]

    def scales(self, theta: Floats) -> Floats:
        """Return each coefficient's factor: (p′,) for θ of shape (m,), and (p′, k) for θ of shape (m, k)."""
        scales = np.multiply.outer(self.factors, np.ones(theta.shape[1:]))
        for own in self.copies:
            scales[own.coefficients] *= theta[own.parameter]
        return scales

    def rates(self, copy: Multiplied) -> Floats:
        """Return the derivative of the `scales` in a copy's multiplier, (p′,)."""
        rates = np.zeros(self.factors.size)
        rates[copy.coefficients] = self.factors[copy.coefficients]
        return rates

    def matrix(self, scales: Floats) -> sparse.csr_array:
        """Return T, of shape (p′, p)."""
        return sparse.csr_array((scales, self.places, np.arange(scales.size + 1)), self._selection.shape)

    def local(self, x: Floats, scales: Floats) -> Floats:
        """Return Tx, for x of shape (p,) or (p, k)."""
        return (x[self.places].T * scales.T).T

    def pulled_back(self, gradient: Floats, scales: Floats) -> Floats:
        """Return Tᵀg, for g of shape (p′,) or (p′, k)."""
        return np.asarray(self._transposed @ (gradient.T * scales.T).T)

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        return sparse.csr_array(self._selection.T)

    def entries_of(self, pattern: ArrowPattern) -> tuple[Ints, Ints]:
        """Return the row and the column in the joint model of each stored entry of a submodel's pattern."""
        rows, cols = np.indices((pattern.size, pattern.border_size)).reshape(2, -1)
        return self.places[np.append(pattern.rows, rows)], self.places[
            np.append(pattern.cols, cols + pattern.sparse_size)
        ]


class EntryMap:
    """Takes symmetric matrices between a submodel's pattern and a pattern of the joint model that holds its entries."""

    def __init__(self, embedding: Embedding, own: ArrowPattern, whole: ArrowPattern) -> None:
        rows, cols = embedding.entries_of(own)
        self._own, self._whole, self._places = own, whole, whole.locate(rows, cols)
        # An entry that is stored once stands for its mirror image too, and both can fall on the joint diagonal.
        counts = np.full(own.length, 2.0)
        counts[np.flatnonzero(own.rows == own.cols)] = counts[own.length - own.border_size**2 :] = 1
        self._shares = counts / np.where(rows == cols, 1, 2)

    def gathered(self, covariance: Floats) -> Floats:
        """Return the entries of the joint model's Σ that lie on the submodel's pattern, without any scales."""
        return covariance[self._places]

    def local(self, covariance: Floats, scales: Floats) -> Floats:
        """Return TΣTᵀ on the submodel's pattern."""
        return self._own.scaled(self.gathered(covariance), scales)

    def pulled_back(self, hessian: Floats, scales: Floats) -> Floats:
        """Return TᵀHT on the joint model's pattern."""
        whole = self._whole
        matrix = np.asarray(
            np.bincount(self._places, self._own.scaled(hessian, scales) * self._shares, whole.length), np.float64
        )
        corner = whole.split(matrix)[1][whole.sparse_size :]
        corner += np.triu(corner, 1).T
        return matrix
