"""A parametric MIDAS term weighs a covariate's lags by a kernel with two shapes (Ghysels, Sinko and Valkanov 2007)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import softmax

from nestla.arguments import check_choice, check_count, check_number
from nestla.data.table import Table
from nestla.errors import ModelValidationError
from nestla.formula.expressions import numbers
from nestla.formula.options import word
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance, Unbounded
from nestla.priors import GaussianPrior
from nestla.terms.base import Block
from nestla.terms.precisions.base import Precision, PrecisionValue
from nestla.terms.temporal.midas import LagTerm
from nestla.terms.training import Training

KERNELS = ("beta", "exp_almon")
# The precision of the lags' departures from the kernel, for a predictor with a unit of 1. A higher one holds them
# closer, and leaves more rounding in the marginal likelihood.
_STIFFNESS = 1e9
# The prior sd and the limit of a shape, as the change that it makes to the log weights. Higher ones allow a kernel that
# is more nearly a single lag, where the likelihood is flat.
_SHAPE_SD, _LARGEST_SHAPE = 10.0, 1000.0


def _log_weight_basis(kernel: str, lags: int) -> tuple[Floats, float]:
    """Return B (lags, 2) and the c for which the log weights are B(shapes - c), up to a constant."""
    j = np.arange(lags, dtype=np.float64)
    check_choice(kernel, "kernel", KERNELS)
    if kernel == "exp_almon":
        return np.column_stack([j, j**2]), 0.0
    return np.log(np.column_stack([j + 1, lags - j])), 1.0


def midas_weights(kernel: str, lags: int, shapes: Sequence[float]) -> Floats:
    """Return the weights (lags,) that a `MIDASParametric` gives its columns at two `shapes`. They sum to 1."""
    basis, origin = _log_weight_basis(kernel, check_count(lags, "lags", 1))
    if np.shape(shapes) != (2,):
        raise ModelValidationError(f"A kernel has two shapes, not {shapes!r}.")
    return softmax(basis @ [check_number(shape, "A shape") - origin for shape in shapes])


@dataclass(frozen=True)
class MIDASParametric(LagTerm):
    """One coefficient, on a weighted mean of `columns`, a covariate's lags. The weights follow a `kernel`.

    Lag j of K has a weight in proportion to z^(shape1 - 1) (1 - z)^(shape2 - 1) for "beta", with z = (j + 1)/(K + 1),
    and to exp(shape1 j + shape2 j²) for "exp_almon". A shape that is None is estimated.

    Lags count from 0. The shapes are named `<name>.shape1` and `<name>.shape2`, and standard errors allow for them.
    `latent_marginals(name)` gives the coefficient, and `"<name>.lags"` each lag's share of it.
    """

    kernel: str = "beta"
    shape1: Setting | None = None
    shape2: Setting | None = None
    prior_precision: float = 1e-6

    functions = ("midas_parametric",)
    options: ClassVar = {"kernel": word(KERNELS)}
    estimated = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.kernel, "kernel", KERNELS)
        check_number(self.prior_precision, f"The prior_precision of '{self.name}'", 0)
        for shape in self.shapes:
            check_setting(shape, f"A shape of '{self.name}'", 0 if self.kernel == "beta" else -math.inf)
        if len(self.columns) <= max(self.shapes.count(ESTIMATE), 1):
            raise ModelValidationError(f"'{self.name}' needs two columns or more, and three to estimate both shapes.")

    @property
    def shapes(self) -> list[Setting]:
        return [ESTIMATE if shape is None else shape for shape in (self.shape1, self.shape2)]

    def bind(self, data: Training) -> Block:
        return KernelBlock.learn(self, data)


class KernelBlock(Block):
    """The block has a coefficient for each lag, which its prior holds to the kernel, so the design never changes."""

    role, is_random, is_testable, shapes_the_mean = "random", False, False, True
    precision: "KernelPrecision"

    def __init__(
        self, term: MIDASParametric, lags: Sequence[Node], spread: float, unit: float, shapes: Sequence[Parameter]
    ) -> None:
        """Take the `spread` by which the lags are divided, and the `unit` of the predictor."""
        require(len(lags) == len(term.columns) and len(shapes) == 2, "it needs its lags and two shapes")
        self.name, self.size, self.parameters = term.name, len(lags), tuple(shapes)
        self.expressions, self.spread, self.unit = lags, spread, unit
        self.report = sparse.csr_array(np.full((1, self.size), 1 / spread))
        along, across = term.prior_precision / spread**2, _STIFFNESS / unit**2
        self.precision = KernelPrecision(*_log_weight_basis(term.kernel, self.size), shapes, along, across)

    @classmethod
    def learn(cls, term: MIDASParametric, data: Training) -> Self:
        (lags, spread), shapes = term.learn_lags(data), []
        for power, setting in enumerate(term.shapes, 1):
            name = f"{term.name}.shape{power}"
            if term.kernel == "beta":
                shape = data.settings.bind(setting, name, LogVariance(1, steps_in_logs=True), math.log(2))
                shape, unit = shape.within(-math.log(_LARGEST_SHAPE), math.log(_LARGEST_SHAPE)), 1.0
            else:
                scale = Unbounded(unit := 1 / len(lags) ** (power - 1))
                shape = data.settings.bind(setting, name, scale, scale.working(-0.1 * (power - 1)))
                shape = shape.within(-_LARGEST_SHAPE, _LARGEST_SHAPE)
            shapes.append(replace(shape, default_prior=GaussianPrior(0, (_SHAPE_SD * unit) ** -2)))
        return cls(term, lags, spread, data.unit, shapes)

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(0, np.column_stack([numbers(node, table) for node in self.expressions]) / self.spread)]

    def labels(self) -> list[str]:
        return [self.name]

    def flat_names(self) -> list[str]:
        return [self.name]

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        return sparse.eye_array(self.size, format="csr") / self.spread if name == "lags" else None

    def label_design(self, design: Floats) -> Floats:
        if any(shape.is_free for shape in self.parameters):
            raise ModelValidationError(f"'{self.name}' has no one design, since its shapes are estimated.")
        weights, _ = self.precision.weights(np.array([shape.start for shape in self.parameters]))
        return design @ weights[:, None] * self.spread


class KernelPrecision(Precision):
    """The precision of x = bw + δ, where b has the precision `along`, and δ ⟂ w has the far higher one `across`."""

    def __init__(self, basis: Floats, origin: float, shapes: Sequence[Parameter], along: float, across: float) -> None:
        self._basis, self._origin, self._shapes, self._along, self._across = basis, origin, shapes, along, across
        self.rank, (self.rows, self.cols) = len(basis), np.tril_indices(len(basis))

    def weights(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return the weights w (p,), and their derivatives (2, p) in θ."""
        shapes = [own.scale.natural(Jet.variable(value, 0, 1)) for own, value in zip(self._shapes, theta, strict=True)]
        weights = softmax(self._basis @ [shape.value - self._origin for shape in shapes])
        slopes = (self._basis - weights @ self._basis) * [shape[0] for shape in shapes]
        return weights, weights * slopes.T

    def at(self, theta: Floats) -> PrecisionValue:
        (weights, slopes), i, j = self.weights(theta), self.rows, self.cols
        length = np.linalg.norm(weights)
        unit, along = weights / length, self._along / length**2
        growth = slopes @ unit / length  # of the log length
        turns, outer = slopes / length - np.outer(growth, unit), unit[i] * unit[j]
        entries = self._across * ((i == j) - outer) + along * outer
        derivatives = (along - self._across) * (turns[:, i] * unit[j] + unit[i] * turns[:, j])
        log_det = (self.rank - 1) * math.log(self._across) + math.log(along)
        return PrecisionValue(entries, derivatives - 2 * along * np.outer(growth, outer), log_det, -2 * growth, unit)

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        # The part along w is left out, as in Gauss and Newton's method. It is zero at the optimum, and huge elsewhere.
        return (mixed - np.outer(mixed @ value.workings, value.workings)) / self._across

    def surprise(self, value: PrecisionValue, x: Floats, observed: Floats, expected: Floats, shrunk: float) -> float:
        return 1.0
