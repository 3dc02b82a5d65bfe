"""Conjugate gradients (Hestenes and Stiefel 1952), and the functions of a matrix that its Lanczos process gives."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nestla.errors import InferenceConvergenceError
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.cholesky import NotPositiveDefinite

# The relative residual at which a column is solved. Results are differenced over relative steps of 1e-5.
_TOLERANCE = 1e-9
# Ten steps are usual, and a design whose groups are barely linked takes some hundreds.
_MOST_STEPS = 2_000

Product = Callable[[Floats], Floats]  # a symmetric matrix M times the columns of another, (size, k)


class NotSolved(NotPositiveDefinite, InferenceConvergenceError):
    """The matrix is indefinite or nearly singular. Unlike a factor, an iteration can find that at any solve."""

    def __init__(self) -> None:
        super().__init__(
            "The levels of the crossed factors are too weakly linked for their effects to be told apart. Remove a "
            "factor, or fit each well-linked part of the data on its own."
        )


class Step(NamedTuple):
    """One step of conjugate gradients for k columns. A column that is already solved has zeros and a length of 1."""

    residual: Floats  # (size, k), before the step
    norm: Floats  # (k,), of that residual
    direction: Floats  # (size, k)
    length: Floats  # (k,)


def conjugate_gradients(multiply: Product, right: Floats) -> Iterator[Step]:
    """Yield the steps that solve Mx = b for each column of a matrix, (size, k). The columns do not interact."""
    residual = direction = right
    squares = np.einsum("ij,ij->j", right, right)
    enough = _TOLERANCE**2 * squares
    for _ in range(_MOST_STEPS):
        if not (is_open := squares > enough).any():
            return
        if not is_open.all():
            residual, direction = residual * is_open, direction * is_open
        product = multiply(direction)
        length = np.divide(squares, np.einsum("ij,ij->j", direction, product), np.ones(len(squares)), where=is_open)
        if not (length > 0).all() or not np.isfinite(length).all():
            break
        yield Step(residual, np.sqrt(squares) * is_open, direction, length)
        residual = residual - length * product
        squares, before = np.einsum("ij,ij->j", residual, residual), squares
        direction = residual + np.divide(squares, before, np.zeros(len(squares)), where=is_open) * direction
    raise NotSolved


def solve(multiply: Product, right: Floats) -> Floats:
    """Return M⁻¹ times a matrix, (size, k)."""
    solved = np.zeros(right.shape)
    for step in conjugate_gradients(multiply, right):
        solved += step.length * step.direction
    return solved


class Lanczos:
    """The tridiagonal form of M on the Krylov space of each column b, from the steps of conjugate gradients.

    Its eigenvalues are the nodes of a Gauss quadrature for bᵀf(M)b (Golub and Meurant 2010).
    """

    def __init__(self, multiply: Product, right: Floats) -> None:
        steps, count = list(conjugate_gradients(multiply, right)), right.shape[1]
        self._residuals, self._shape = [step.residual for step in steps] or [right], right.shape
        self._norms = np.transpose([step.norm for step in steps] or [np.zeros(count)])
        lengths = np.transpose([step.length for step in steps] or [np.ones(count)])
        self._inverse_norms = np.divide(1, self._norms, np.zeros(lengths.shape), where=self._norms > 0)
        ratios, at = self._norms[:, 1:] * self._inverse_norms[:, :-1], np.arange(lengths.shape[1])
        tridiagonal = np.zeros((count, at.size, at.size))
        tridiagonal[:, at, at] = 1 / lengths
        tridiagonal[:, at[1:], at[1:]] += ratios**2 / lengths[:, :-1]
        tridiagonal[:, at[1:], at[:-1]] = -ratios / lengths[:, :-1]
        self._nodes, self._vectors = np.linalg.eigh(tridiagonal)
        if self._nodes.min() <= 0:
            raise NotSolved

    def form(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return bᵀf(M)b for each column, (k,)."""
        return np.asarray(np.vecdot(np.square(self._vectors[:, 0] * self._norms[:, :1]), function(self._nodes)))

    def apply(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return f(M)b for each column, (size, k)."""
        shares = np.matvec(self._vectors, function(self._nodes) * self._vectors[:, 0] * self._norms[:, :1])
        applied = np.zeros(self._shape)
        for residual, share in zip(self._residuals, (shares * self._inverse_norms).T, strict=True):
            applied += share * residual
        return applied
