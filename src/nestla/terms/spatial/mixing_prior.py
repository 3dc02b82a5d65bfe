"""Compute the penalised-complexity prior of BYM2's φ on a given graph (Riebler et al. 2016)."""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from nestla.errors import CompilationError
from nestla.numerics.arrays import Floats, require_shape
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Constraints, Solver
from nestla.priors import PCBYM2Phi
from nestla.terms.precisions.factorised import SharedPattern

# The table covers logits up to this size, so φ to within 1e-6 of its ends, which is as far as the search goes.
_REACH = 14
# Each point of the table costs a factorisation, and more points interpolate better.
_LOGITS = np.linspace(-_REACH, _REACH, 57)


class MixingPrior:
    """The prior of φ under which its distance d from the unstructured model is a truncated exponential.

    For the scaled structure R*, d² = Σ φ(g - 1) - log(1 + φ(g - 1)) over the positive eigenvalues g of R*⁺. No
    eigenvalue is needed: the derivative of d² is t(0) - t(φ), with t(φ) = tr(((1 - φ)R* + φI)⁻¹(I - R*)) on the
    constraint set. That is tabulated and integrated, which also avoids cancellation in d² near zero.
    """

    def __init__(self, declared: PCBYM2Phi, log_derivatives: Floats, farthest: float, rate: float) -> None:
        """Take the table of the log derivative of d², the distance of φ = 1, and the exponential's rate."""
        require_shape(log_derivatives, _LOGITS.size)
        self.declared, self.log_derivatives, self.farthest, self.rate = declared, log_derivatives, farthest, rate

    @classmethod
    def learn(cls, declared: PCBYM2Phi, structure: Any, constraints: Constraints, term: str) -> Self:
        from scipy.optimize import brentq

        if not constraints.pins.size:
            raise CompilationError(f"The graph of '{term}' has no links, so its phi can have no PCBYM2Phi prior.")
        traces = _traces(structure, constraints, np.append(0, expit(_LOGITS)))
        table = cls(declared, np.log(traces[0] - traces[1:]), math.nan, math.nan)
        (upper, _), (farthest, _) = table._distance(declared.upper), table._distance(1.0)
        share = upper / farthest
        if declared.alpha <= share + 1e-9:
            raise CompilationError(
                f"On the graph of '{term}', PCBYM2Phi needs an alpha above {share:.4g} for upper={declared.upper:g}."
            )
        highest = -2 * math.log1p(-declared.alpha) / share
        exponent = brentq(lambda rate: math.expm1(-rate * share) / math.expm1(-rate) - declared.alpha, 1e-12, highest)
        return cls(declared, table.log_derivatives, farthest, exponent / farthest)

    def __repr__(self) -> str:
        return repr(self.declared)

    @cached_property
    def _splines(self) -> tuple[Any, Any]:
        """Return two splines in logit φ: the log of the derivative of d², and the increase of d² along the table."""
        from scipy.interpolate import make_interp_spline

        log_derivative, fine = make_interp_spline(_LOGITS, self.log_derivatives, k=7), np.linspace(-_REACH, _REACH, 561)
        growth = np.exp(log_derivative(fine)) * expit(fine) * expit(-fine)
        return log_derivative, make_interp_spline(fine, growth, k=5).antiderivative()

    def _distance(self, phi: float) -> tuple[float, float]:
        """Return d and its derivative at φ. Beyond the table d is extended linearly."""
        (log_derivative, growth), at = self._splines, np.clip(logit(phi), -_REACH, _REACH)
        distance = math.sqrt(math.exp(self.log_derivatives[0]) * expit(_LOGITS[0]) / 2 + growth(at))
        derivative = math.exp(log_derivative(at)) / (2 * distance)
        return distance + derivative * (phi - expit(at)), derivative

    def logpdf(self, value: float) -> float:
        if not 0 <= value <= 1:
            return -math.inf
        distance, derivative = self._distance(value)
        return math.log(self.rate * derivative / -math.expm1(-self.rate * self.farthest)) - self.rate * distance


def _traces(structure: Any, constraints: Constraints, phis: Floats) -> Floats:
    """Return t(φ), as defined in `MixingPrior`, for each of `phis` (k,)."""
    matrices = SharedPattern([structure, sparse.eye_array(structure.shape[0])])
    pattern = ArrowPattern.holding(matrices.size, 0, matrices.rows, matrices.cols)
    field, identity = matrices.entries[:, np.argsort(pattern.locate(matrices.rows, matrices.cols))]
    solver = Solver(pattern, constraints)
    inverses = (solver.factorise((1 - phi) * field + phi * identity).inverse(pattern) for phi in phis)
    return np.array([pattern.trace(inverse, identity - field) for inverse in inverses])
