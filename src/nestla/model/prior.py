"""The prior precision Q of all coefficients: each block's own, and a vague prior on the unpenalised ones."""

from typing import NamedTuple, NoReturn

import numpy as np

from nestla.errors import InferenceConvergenceError, UnsupportedEngineError
from nestla.model.aliasing import Aliasing
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.entries import symmetric_product
from nestla.numerics.linalg.solver import Solver
from nestla.terms.precisions.base import PrecisionValue

# An aliased coefficient is held at zero by a precision that dominates the likelihood. It then cancels exactly from the
# log marginal likelihood.
_HELD_AT_ZERO = 1e60


class CoefficientPrior:
    """The Gaussian prior of the coefficients, as a function of θ."""

    def __init__(self, structure: Structure, pattern: ArrowPattern, aliasing: Aliasing) -> None:
        layout, units = structure.prior_pattern, structure.units
        self.layout, self.pattern, self.size = layout, pattern, pattern.size
        self.positions = pattern.locate(layout.rows, layout.cols)
        self.multiplicity = np.where(layout.rows == layout.cols, 1.0, 2.0)
        # The size of a large but ordinary coefficient, of which the vague prior's sd is a multiple
        self.units = units if aliasing.inflation is None else units * np.sqrt(aliasing.inflation)
        vague = np.zeros(self.size)
        vague[layout.flat] = (structure.vague_sd * self.units[layout.flat]) ** -2
        vague[aliasing.coefficients] *= _HELD_AT_ZERO
        self.vague = vague[layout.flat]
        self.vague_log_det = float(np.log(self.vague).sum())

    def at(self, theta: Floats, with_derivatives: bool = True) -> "PriorValue":
        return PriorValue(self, theta, with_derivatives)

    def at_each(self, thetas: Floats) -> tuple[Floats, Floats]:
        """Return the entries (k, nnz) and the log determinant (k,) of Q at each θ (k, m), before any conditioning."""
        values = [precision.at_each(thetas[:, own]) for precision, _, own in self.layout.parts]
        entries, log_dets = zip(*values, strict=True)
        return np.hstack([*entries, np.tile(self.vague, (len(thetas), 1))]), self.vague_log_det + np.sum(log_dets, 0)


class NoPrior(CoefficientPrior):
    """A submodel's coefficients have no prior of their own, so whatever would refit it alone is refused."""

    def __init__(self, submodel: str) -> None:
        self._submodel = submodel

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal_alone(self._submodel)


def refusal_alone(submodel: str) -> UnsupportedEngineError:
    """Return the error for a method that treats a submodel as a model of its own."""
    if not submodel:
        return UnsupportedEngineError("This is not available for a model with tagged effects, such as (1|p|g).")
    return UnsupportedEngineError(
        f"This needs the likelihood of '{submodel}' alone, but it shares terms with other responses. Ask the joint "
        "model, or fit this response by itself."
    )


class PriorDerivatives(NamedTuple):
    """The derivatives of the prior in θ, where Qⱼ = ∂Q/∂θⱼ.

    `mixed` is (m, p), `information` and `fisher` are (m, m), and the others are (m,).
    """

    mixed: Floats  # Qⱼx, the mixed derivative of ½ xᵀQx in θⱼ and x
    observed: Floats  # -½ xᵀQⱼx
    expected: Floats  # ½ tr(ΣQⱼ) - ½ ∂log|Q|/∂θⱼ: for a variance, half its term's degrees of freedom
    information: Floats  # xᵀQⱼQ⁻¹Qₖx
    surprise: Floats  # xᵀQx over its expectation, for the part of Q that the parameter governs
    fisher: Floats  # the Fisher information, or zero where a term does not supply it


class PriorValue:
    """The prior precision Q at one θ. A `covariance` argument holds the entries of Σ on the pattern of H."""

    def __init__(self, prior: CoefficientPrior, theta: Floats, with_derivatives: bool) -> None:
        self._prior, self._layout, self._theta = prior, prior.layout, theta
        self._values: list[PrecisionValue] = [
            (precision.at if with_derivatives else precision.value_at)(theta[own])
            for precision, _, own in prior.layout.parts
        ]
        self.entries = np.concatenate([value.entries for value in self._values] + [prior.vague]).reshape(
            prior.positions.size
        )
        self.log_det = prior.vague_log_det + sum(value.log_det for value in self._values)

    def multiply(self, x: Floats) -> Floats:
        """Return Qx, for x of shape (p,) or (p, k)."""
        return symmetric_product(self._layout.rows, self._layout.cols, self.entries, x, self._prior.size)

    def penalty(self, x: Floats) -> tuple[Floats, Floats]:
        """Return ½ xᵀQx and its gradient Qx, for a vector (p,) or for each column of a matrix (p, k)."""
        gradient = self.multiply(x)
        return 0.5 * np.vecdot(gradient.T, x.T), gradient

    def added_to(self, matrix: Floats) -> Floats:
        """Return Q plus a matrix, both stored on the pattern of H."""
        total = matrix.copy()
        np.add.at(total, self._prior.positions, self.entries)
        return total

    def with_derivative(self, matrix: Floats, direction: Floats) -> Floats:
        """Return a symmetric matrix on the pattern plus the derivative of Q along a direction (m,) in θ."""
        parts, pattern, total = zip(self._layout.parts, self._values, strict=True), self._prior.pattern, matrix * 0
        entries = np.concatenate([direction[part.parameters] @ value.derivatives for part, value in parts])
        np.add.at(total, self._prior.positions[: entries.size], entries)
        corner = pattern.split(total)[1][pattern.sparse_size :]
        corner += np.triu(corner, 1).T
        return total + matrix

    def solved_derivatives(self, x: Floats) -> Floats:
        """Return Q⁻¹Qⱼx for each hyperparameter j, with shape (m, p)."""
        found = np.zeros((self._theta.size, x.size))
        for (precision, own, parameters), value in zip(self._layout.parts, self._values, strict=True):
            if parameters.size:
                mixed = precision.multiply(value.derivatives, x[own])
                found[parameters, own] = precision.solve_mixed(self._theta[parameters], value, x[own], mixed)
        return found

    def shrinkage(self, covariance: Floats) -> Floats:
        """Return the diagonal of ΣQ, (p,), which is the share of each coefficient that the prior determines."""
        products, rows, cols = (covariance[self._prior.positions] * self.entries, self._layout.rows, self._layout.cols)
        size = self._prior.size
        return np.asarray(
            np.bincount(rows, products, size) + np.bincount(cols, products * (rows != cols), size), dtype=np.float64
        )

    def derivatives(self, x: Floats, covariance: Floats) -> PriorDerivatives:
        """Return the derivatives in θ at the coefficients x, of shape (p,)."""
        count, stop = self._theta.size, 0
        mixed, (expected, surprise) = np.zeros((count, x.size)), np.zeros((2, count))
        information, fisher = np.zeros((2, count, count))
        posterior = covariance[self._prior.positions]
        paired = posterior * self._prior.multiplicity
        for (precision, coefficients, parameters), value in zip(self._layout.parts, self._values, strict=True):
            entries, theta, own = (
                slice(stop, stop := stop + value.entries.size),
                self._theta[parameters],
                x[coefficients],
            )
            if not theta.size:
                continue
            among = parameters[:, None], parameters
            mixed[parameters, coefficients] = own_mixed = precision.multiply(value.derivatives, own)
            expected[parameters] = own_expected = 0.5 * (value.derivatives @ paired[entries] - value.log_det_gradient)
            information[among] = own_mixed @ precision.solve_mixed(theta, value, own, own_mixed).T
            if precision.is_local and coefficients.stop <= self._prior.pattern.sparse_size:
                fisher[among] = self._local_fisher(value, coefficients, covariance)
            elif (known := precision.information(value, posterior[entries])) is not None:
                fisher[among] = known
            else:
                shrunk = float(value.entries @ paired[entries])
                surprise[parameters] = precision.surprise(value, own, -0.5 * (own_mixed @ own), own_expected, shrunk)
        if (border := self._layout.border.parameters).size:
            fisher[border[:, None], border] = self._border_fisher(covariance)
        return PriorDerivatives(mixed, -0.5 * (mixed @ x), expected, information, surprise, fisher)

    def _local_fisher(self, value: PrecisionValue, own: slice, covariance: Floats) -> Floats:
        """Return the Fisher information of a sparse block with a full diagonal, from Σ's entries on the pattern."""
        pattern, root = self._prior.pattern, np.sqrt(value.entries)
        within = np.flatnonzero((pattern.cols >= own.start) & (pattern.rows < own.stop))
        rows, cols = pattern.rows[within] - own.start, pattern.cols[within] - own.start
        learned = (rows == cols) - covariance[within] * root[rows] * root[cols]
        shares = value.derivatives / value.entries
        return 0.5 * shares @ symmetric_product(rows, cols, np.square(learned), shares.T, root.size)

    def _border_fisher(self, covariance: Floats) -> Floats:
        """Return the exact Fisher information of the border's hyperparameters, which uses the dense corner of Σ."""
        corner = self._prior.pattern.split(covariance)[1][self._prior.pattern.sparse_size :]
        value, rows = self._values[-1], self._layout.border.precision.rows
        root = np.sqrt(value.entries)
        learned = corner.take(rows, axis=0).take(rows, axis=1) * root * -root[:, None]
        learned.ravel()[:: rows.size + 1] += 1
        shares = value.derivatives / value.entries
        return 0.5 * shares @ np.square(learned) @ shares.T


class ConditionedPrior(CoefficientPrior):
    """The prior given a user's constraints. They couple the blocks, so log|Q| needs a factor of the whole of Q."""

    def __init__(self, structure: Structure, solver: Solver, aliasing: Aliasing) -> None:
        super().__init__(structure, solver.pattern, aliasing)
        self.solver, self.origin = solver, structure.origin

    def at(self, theta: Floats, with_derivatives: bool = True) -> PriorValue:
        return ConditionedValue(self, theta, with_derivatives)


class ConditionedValue(PriorValue):
    """The constrained prior at one θ. Its mean depends on θ, as x is measured from a point on the constraint set."""

    def __init__(self, prior: ConditionedPrior, theta: Floats, with_derivatives: bool) -> None:
        super().__init__(prior, theta, with_derivatives)
        self._origin = prior.origin
        try:
            self._factor = prior.solver.factorise(self.added_to(np.zeros(prior.pattern.length)))
        except NotPositiveDefinite:
            raise InferenceConvergenceError(
                "The constraints tie together effects whose precisions differ so much that rounding hides the answer."
            ) from None
        self.log_det = self._factor.log_det
        self._mean = -prior.solver.project(self._factor.solve(self.multiply(prior.origin)))

    def penalty(self, x: Floats) -> tuple[Floats, Floats]:
        return super().penalty((x.T - self._mean).T)

    def derivatives(self, x: Floats, covariance: Floats) -> PriorDerivatives:
        prior, stop = self._prior, 0
        learned = (covariance - self._factor.inverse(prior.pattern))[prior.positions] * prior.multiplicity
        (from_mean, of_mean), expected = np.zeros((2, self._theta.size, x.size)), np.zeros(self._theta.size)
        surprise, away = np.zeros(self._theta.size), x - self._mean
        for (precision, own, parameters), value in zip(self._layout.parts, self._values, strict=True):
            entries = slice(stop, stop := stop + value.entries.size)
            if parameters.size:
                from_mean[parameters, own] = precision.multiply(value.derivatives, away[own])
                of_mean[parameters, own] = precision.multiply(value.derivatives, (self._origin + self._mean)[own])
                expected[parameters] = 0.5 * value.derivatives @ learned[entries]
        mixed = from_mean + of_mean
        observed, information = -(0.5 * from_mean + of_mean) @ away, mixed @ self._factor.solve(mixed.T)
        return PriorDerivatives(mixed, observed, expected, information, surprise, np.zeros_like(information))
