"""The prior of a model that has constraints beyond those of its effects."""

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.errors import InferenceConvergenceError
from nestla.linalg.cholesky import NotPositiveDefinite
from nestla.linalg.solver import Solver
from nestla.model.prior import CoefficientPrior, PriorSlopes, PriorValue
from nestla.model.structure import Structure


class ConditionedPrior(CoefficientPrior):
    """Such constraints tie blocks together, so the determinant comes from a factor of the whole of Q."""

    def __init__(self, structure: Structure, solver: Solver, aliased: Ints) -> None:
        super().__init__(structure.prior_pattern, solver.pattern, structure.units, aliased)
        self.solver, self.origin = solver, structure.origin

    def at(self, theta: Floats) -> PriorValue:
        return ConditionedValue(self, theta)


class ConditionedValue(PriorValue):
    """The coefficients are measured from an origin on the constraint set, so the prior's mean moves with θ."""

    def __init__(self, prior: ConditionedPrior, theta: Floats) -> None:
        super().__init__(prior, theta)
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

    def slopes(self, x: Floats, covariance: Floats) -> PriorSlopes:
        prior, stop = self._prior, 0
        learned = (covariance - self._factor.inverse(prior.pattern))[prior.positions] * prior.multiplicity
        (from_mean, of_mean), expected = np.zeros((2, self._theta.size, x.size)), np.zeros(self._theta.size)
        surprise, away = np.zeros(self._theta.size), x - self._mean
        for (precision, own, parameters), value in zip(self._layout.pieces, self._values, strict=True):
            entries = slice(stop, stop := stop + value.entries.size)
            if parameters.size:
                from_mean[parameters, own] = precision.multiply(value.slopes, away[own])
                of_mean[parameters, own] = precision.multiply(value.slopes, (self._origin + self._mean)[own])
                expected[parameters] = 0.5 * value.slopes @ learned[entries]
        forces = from_mean + of_mean
        observed, information = -(0.5 * from_mean + of_mean) @ away, forces @ self._factor.solve(forces.T)
        return PriorSlopes(forces, observed, expected, information, surprise, np.zeros_like(information))
