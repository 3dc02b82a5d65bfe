"""The precision of a Matérn field on a mesh (Lindgren, Rue and Lindström 2011), and its ranges and angle."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.linalg.cholesky import SparseCholesky
from nestla.numerics.runtime.threads import parallel_map
from nestla.parameters.parameter import Parameter
from nestla.terms.precisions.base import Precision, PrecisionValue
from nestla.terms.precisions.factorised import SharedPattern
from nestla.terms.spatial.mesh import Mesh

# The identity and the two symmetric tensors with no trace, which stretch along an axis and along a diagonal
_TENSORS = np.array([[[1.0, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]]])


class Ellipse(NamedTuple):
    """A field's geometric mean `range`, and how it depends on direction.

    (`along_axis`, `along_diagonal`) is a vector whose length is the log of the longest range over the shortest, and
    whose angle is twice that of the longest. Unlike that ratio and angle, it is smooth where the ranges are equal.
    """

    range: Value
    along_axis: Value = 0.0
    along_diagonal: Value = 0.0

    @classmethod
    def of(cls, major: float, minor: float, degrees: float) -> "Ellipse":
        """Return the ellipse with the range `major` in the direction `degrees`, and `minor` across it."""
        log_ratio, doubled = math.log(major / minor), math.radians(2 * degrees)
        return cls(math.sqrt(major * minor), log_ratio * math.cos(doubled), log_ratio * math.sin(doubled))

    @classmethod
    def at(cls, range_: Parameter, working: Sequence[Value]) -> "Ellipse":
        """Return the ellipse for the `working` values of a field's hyperparameters after its variance."""
        return cls(range_.scale.natural(working[0]), *working[1:])

    def axes(self) -> tuple[Value, Value, Value]:
        """Return the longest range, the shortest, and the angle of the longest from the first axis, in degrees."""
        root = np.exp(np.hypot(self.along_axis, self.along_diagonal) / 2)
        return self.range * root, self.range / root, np.degrees(np.arctan2(self.along_diagonal, self.along_axis)) / 2

    def stretch(self, power: float) -> list[Value]:
        """Return the weights of `_TENSORS` in the matrix that takes a circle to the ellipse, raised to a `power`."""
        a, b = self.along_axis * (power / 2), self.along_diagonal * (power / 2)
        length = np.sqrt(a * a + b * b + 1e-12)  # Its derivatives stay finite at a circle.
        grown, shrunk = np.exp(length), np.exp(-length)
        return [(grown + shrunk) / 2, *((grown - shrunk) / (2 * length) * each for each in (a, b))]

    def rounded(self, points: Floats, power: float = -1) -> Floats:
        """Return `points` (n, coordinates) mapped so that the ellipse is a circle, or with a `power` of 1 back."""
        is_circle = not (self.along_axis or self.along_diagonal)
        return points if is_circle else points @ np.tensordot(self.stretch(power), _TENSORS, 1)


class _Root(NamedTuple):
    """What depends on the factor of K, at the working values `shape`."""

    shape: tuple[float, ...]
    factor: SparseCholesky
    log_det: float
    gradient: Floats


class MaternPrecision(Precision):
    """The precision Q ∝ K(C⁻¹K)^(α - 1), for the mass C, K = C + Σ hⱼGⱼ and the stiffness matrices Gⱼ.

    θ is the log variance, the working value of the range and, if the field is anisotropic, the two components of its
    `Ellipse`. Only K is factorised, since it is far sparser than Q.
    """

    is_scaled_by_first = True

    def __init__(self, mesh: Mesh, nu: float, range_: Parameter, is_anisotropic: bool) -> None:
        self._nu, self._dimension, self._range = nu, mesh.dimension, range_
        self._alpha, self._mass = round(nu + mesh.dimension / 2), mesh.mass()
        stiffness = list(map(mesh.stiffness, _TENSORS)) if is_anisotropic else [mesh.stiffness()]
        parts = [sparse.diags_array(self._mass, format="csr"), *stiffness]

        def of_precision() -> tuple[list[tuple[int, ...]], SharedPattern]:
            products = _expanded(parts, self._alpha)
            mesh.prepare_search()  # The rows are located next, and this thread has time to spare.
            return list(products), SharedPattern(list(products.values()))

        jobs: list[Callable[[], Any]] = [of_precision, lambda: SharedPattern(parts, mesh.vertices).analysed()]
        (self._factors, self._of_q), self._of_k = parallel_map(lambda job: job(), jobs)
        self.rows, self.cols, self.rank = self._of_q.rows, self._of_q.cols, self._mass.size
        self.points = mesh.vertices
        self._latest: _Root | None = None

    def at(self, theta: Floats) -> PrecisionValue:
        count, half = theta.size, self._dimension / 2
        log_variance, *shape = (Jet.variable(value, j, 1) for j, value in enumerate(theta))
        ellipse = Ellipse.at(self._range, shape)
        reach = ellipse.range**2 / (8 * self._nu)
        weights = [1.0, *(reach * each for each in (ellipse.stretch(2) if shape[1:] else [1.0]))]
        constant = math.gamma(self._nu) / math.gamma(self._alpha) * (2 * self._nu / math.pi) ** half
        scale = constant * np.exp(-log_variance) * ellipse.range**-self._dimension
        monomials = [math.prod((weights[j] for j in factors), start=scale) for factors in self._factors]
        entries = _with_derivatives(monomials, count) @ self._of_q.entries
        root = self._root(theta, _with_derivatives(weights, count))
        log_scale = _with_derivatives([np.log(scale)], count)[:, 0] * self.rank
        log_det = log_scale[0] + self._alpha * root.log_det - (self._alpha - 1) * np.log(self._mass).sum()
        gradient = log_scale[1:] + self._alpha * root.gradient
        return PrecisionValue(entries[0], entries[1:], float(log_det), gradient, (root.factor, scale.value))

    def _root(self, theta: Floats, weights: Floats) -> _Root:
        """Factorise K, unless only the variance has changed since the last time."""
        if (root := self._latest) is None or root.shape != tuple(theta[1:]):
            factor = self._of_k.factorise_prior(weights[0], [self._range], theta[1:])
            log_det, gradient = 2 * float(np.log(factor.pivots).sum()), weights[1:] @ self._of_k.traces(factor)
            root = self._latest = _Root(tuple(theta[1:]), factor, log_det, gradient)
        return root

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        factor, scale = value.workings
        solved = factor.solve(np.moveaxis(mixed[1:], 0, -1).reshape(self.rank, -1))
        for _ in range(self._alpha - 1):
            solved = factor.solve(self._mass[:, None] * solved)
        return np.concatenate([-x[None], np.moveaxis(solved.reshape(*x.shape, -1), -1, 0) / scale])


def _expanded(parts: Sequence[Any], power: int) -> dict[tuple[int, ...], Any]:
    """Return the matrix that multiplies each product of weights in K(C⁻¹K)^(power - 1), where C is the first part."""
    steps = [sparse.diags_array(1 / parts[0].diagonal()) @ part for part in parts]
    products: dict[tuple[int, ...], Any] = {(j,): part for j, part in enumerate(parts)}
    for _ in range(power - 1):
        longer = defaultdict(list)
        for factors, product in products.items():
            for j, step in enumerate(steps):
                longer[tuple(sorted((*factors, j)))].append(product @ step if j else product)
        products = {factors: sum(terms[1:], terms[0]) for factors, terms in longer.items()}
    return products


def _with_derivatives(values: Sequence[Value], count: int) -> Floats:
    """Return k numbers or Jets, and their derivatives in `count` variables, with shape (1 + count, k)."""
    jets = (each if isinstance(each, Jet) else Jet(each, {}, 1) for each in values)
    return np.array([[jet.value, *(jet[j] for j in range(count))] for jet in jets]).T
