"""Joint draws for the families that predict a curve."""

import numpy as np

from nestla.arrays import Floats, Ints
from nestla.calculus.jet import Value
from nestla.data.table import Table
from nestla.families.base import Family, Observations
from nestla.families.curves import CurveFamily, Survival
from nestla.fitting.fit import Fit
from nestla.posterior.joint import JointDraws, Outcome
from nestla.prediction.curves import BaselineSlopes, Curves, own_responses
from nestla.syntax.expressions import names_in


class JointCurves(JointDraws):
    """A curve is read at each row's own response."""

    def __init__(self, fit: Fit, table: Table, coefficients: Floats, seed: int, thetas: Floats | None = None) -> None:
        super().__init__(fit, table, coefficients, seed, thetas)
        self._baseline = BaselineSlopes.of(fit, table, coefficients)

    def curves(self, places: Ints, eta: Floats) -> Curves:
        """Those of a batch, by row and draw."""
        return Curves(self._fit.structure.response, eta, self.theta, self._baseline and self._baseline.slopes(places))

    @staticmethod
    def outcome_columns(fit: Fit) -> list[str]:
        return names_in(fit.structure.description.response)

    def outcome(self, table: Table) -> Outcome:
        y = own_responses(self._fit, table)

        def of_curves(places: Ints, eta: Floats) -> tuple[Floats, Floats]:
            curves, own = self.curves(places, eta), y[places, None]
            index = curves.at(curves.family.linear_predictor, own)
            return index, self._mean(curves, own, index)

        return of_curves

    def responses(self, rng: np.random.Generator, rows: Observations, places: Ints, eta: Floats) -> Value:
        return self.curves(places, eta).quantile(rng.random(eta[0].shape))

    def _mean(self, curves: Curves, y: Floats, index: Floats) -> Floats:
        return index.copy()


class JointSurvival(JointCurves):
    def _mean(self, curves: Curves, y: Floats, index: Floats) -> Floats:
        return np.exp(curves.log_survival(y))


def draws_for(family: Family) -> type[JointDraws]:
    if isinstance(family, Survival):
        return JointSurvival
    return JointCurves if isinstance(family, CurveFamily) else JointDraws
