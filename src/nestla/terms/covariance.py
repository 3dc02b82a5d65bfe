"""The precision I ⊗ Σ⁻¹ of correlated effects in independent groups."""

from itertools import combinations

import numpy as np

from nestla.arrays import Floats
from nestla.calculus.jet import Jet, Value
from nestla.parameters.scales import CORRELATION
from nestla.terms.precision import Precision, PrecisionValue


class Unstructured(Precision):
    """θ holds the log variances and then the partial correlations, so every θ gives a valid Σ.

    Partial correlation (i, j) is that of effects i and j given those before i.
    """

    def __init__(self, groups: int, width: int) -> None:
        self._groups, self._width = groups, width
        self._triangle = np.tril_indices(width)
        starts = width * np.arange(groups)[:, None]
        self.rows, self.cols = ((starts + index).ravel() for index in self._triangle)

    def root(self, theta: Floats) -> tuple[Floats, Floats]:
        """The Cholesky factor of Σ, and its derivative in each parameter."""
        width = self._width
        variables = [Jet.variable(value, index, 1) for index, value in enumerate(theta)]
        unexplained: list[Value] = [np.exp(variable * 0.5) for variable in variables[:width]]
        entries = {}
        for (col, row), variable in zip(combinations(range(width), 2), variables[width:], strict=True):
            partial = CORRELATION.natural(variable)
            entries[row, col] = unexplained[row] * partial
            unexplained[row] = unexplained[row] * np.sqrt(1 - partial * partial)
        entries |= {(row, row): unexplained[row] for row in range(width)}
        root, slopes = np.zeros((width, width)), np.zeros((theta.size, width, width))
        for (row, col), entry in entries.items():
            root[row, col] = entry.value
            slopes[:, row, col] = [entry[index] for index in range(theta.size)]
        return root, slopes

    def at(self, theta: Floats) -> PrecisionValue:
        root, root_slopes = self.root(theta)
        inverse = np.linalg.inv(root)
        relative = inverse @ root_slopes
        slopes = -inverse.T @ (relative + relative.mT) @ inverse
        return PrecisionValue(
            np.tile((inverse.T @ inverse)[self._triangle], self._groups),
            np.tile(slopes[:, *self._triangle], self._groups),
            -2 * self._groups * np.log(root.diagonal()).sum(),
            -2 * self._groups * np.trace(relative, axis1=1, axis2=2),
        )

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        root, _ = self.root(theta)
        return (forces.reshape(-1, self._width) @ root @ root.T).reshape(forces.shape)
